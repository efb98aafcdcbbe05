//! What every connection to the outside needs: its settings, and ways to report and to give up.

use std::sync::Arc;
use std::time::Duration;

use ureq::tls::{RootCerts, TlsConfig, TlsProvider};

use super::settings::{InputSettings, KafkaSettings, StreamSettings};
use crate::error::{Error, Result};
use crate::halt::Halt;
use crate::model::Model;
use crate::monitor::Monitor;
use crate::progress::Progress;

const HTTP_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Connector {
    pub input: InputSettings,
    /// The columns that other settings than the input's name.
    pub names: Vec<String>,
    pub stream: StreamSettings,
    pub kafka: KafkaSettings,
    pub halt: Halt,
    pub progress: Progress,
    pub monitor: Arc<Monitor>,
}

impl Connector {
    /// For files that need no settings.
    pub fn plain() -> Self {
        let (input, names, stream, kafka, halt, monitor) = Default::default();
        Self { input, names, stream, kafka, halt, progress: Progress::silent(), monitor }
    }

    /// With what the model remembers of how its reference was read.
    pub fn for_model(mut self, model: &Model) -> Result<Self> {
        self.names.extend(model.roles().values().cloned().chain(model.roles().peers().map(str::to_owned)));
        Ok(Self { input: self.input.over(model)?, ..self })
    }
}

/// A setting's value, or with `file:PATH` that file's contents.
pub fn revealed(value: &str, setting: &str) -> Result<String> {
    let Some(path) = value.strip_prefix("file:") else { return Ok(value.to_owned()) };
    let unreadable = |cause| Error::failure(format!("`{setting}`: cannot read {path}: {cause}. Check the path."));
    Ok(std::fs::read_to_string(path).map_err(unreadable)?.trim_end_matches(['\r', '\n']).to_owned())
}

/// An HTTP address, which may hold a password or a token.
#[derive(Clone)]
pub struct Endpoint {
    pub agent: ureq::Agent,
    pub url: String,
    /// All of it that may be printed.
    pub host: String,
}

impl Endpoint {
    pub fn new(value: &str, setting: &str) -> Result<Self> {
        let url = revealed(value, setting)?;
        let uri = url.parse::<ureq::http::Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        let host = uri.as_ref().and_then(|uri| uri.authority()?.as_str().rsplit('@').next()).map(str::to_owned);
        let host = host.ok_or_else(|| {
            Error::usage(format!("the setting `{setting}` must be an address that starts with http:// or https://."))
        })?;
        let tls = TlsConfig::builder().provider(TlsProvider::NativeTls).root_certs(RootCerts::PlatformVerifier).build();
        let config = ureq::Agent::config_builder().tls_config(tls).timeout_global(Some(HTTP_TIMEOUT));
        Ok(Self { agent: config.http_status_as_error(false).max_redirects(0).build().into(), url, host })
    }

    /// Why a request failed, without the address.
    pub fn trouble(&self, cause: &ureq::Error) -> String {
        match cause {
            ureq::Error::BadUri(_) | ureq::Error::Http(_) => "the address is not valid".to_owned(),
            other => other.to_string().replace(&self.url, &self.host),
        }
    }
}
