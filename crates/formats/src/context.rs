//! What every connection to the outside needs: its settings, and ways to report and to give up.

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use ureq::RequestBuilder;
use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig, TlsProvider};

use crate::settings::input::InputSettings;
use crate::settings::{KafkaSettings, StreamSettings};
use undrift_core::error::{Error, Result};
use undrift_core::model::Model;
use undrift_runtime::halt::Halt;
use undrift_runtime::monitor::Monitor;
use undrift_runtime::progress::Progress;

const HTTP_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct IoContext {
    pub input: InputSettings,
    /// The columns that other settings than the input's name.
    pub names: Vec<String>,
    pub stream: StreamSettings,
    pub kafka: KafkaSettings,
    pub halt: Halt,
    pub progress: Progress,
    pub monitor: Arc<Monitor>,
}

impl IoContext {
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
    agent: ureq::Agent,
    /// Without the user and the password.
    url: String,
    authorization: Option<String>,
    /// All of it that may be printed.
    pub host: String,
}

/// Whether this is `HOST` or `HOST:PORT`.
fn is_host(text: &str) -> bool {
    let after_brackets = text.rsplit(']').next().unwrap_or(text);
    !text.is_empty() && after_brackets.split_once(':').is_none_or(|(_, port)| port.parse::<u16>().is_ok())
}

/// The place of the `@` that ends `USER:PASSWORD` in what follows an address's scheme. A password may hold a `/` and a
/// path an `@`, so some addresses have two readings. One of them would send the password to another host.
fn end_of_login(rest: &str) -> std::result::Result<Option<usize>, &'static str> {
    let authority = rest.split(['/', '?', '#']).next().unwrap_or(rest);
    match rest.rfind('@') {
        Some(at) if at > authority.len() => {
            let could_be_login = rest[..at].rsplit(']').next().is_some_and(|text| text.contains(':'));
            if !could_be_login && !authority.contains('@') {
                Ok(None)
            } else if rest.find('@') == Some(at) && !is_host(authority) {
                Ok(Some(at))
            } else {
                Err(
                    "does not show where its password ends and its host begins. Write `/` in a password as %2F, `?` as %3F and `#` as %23, and any `@` but the one before the host as %40",
                )
            }
        }
        at => Ok(at),
    }
}

impl Endpoint {
    pub fn new(value: &str, setting: &str) -> Result<Self> {
        const FORM: &str = "must be an address like https://HOST:PORT/PATH, or https://USER:PASSWORD@HOST:PORT/PATH; http:// will do too";
        let wrong = |why: &str| Error::usage(format!("the setting `{setting}` {why}."));
        let address = revealed(value, setting)?;
        let (scheme, rest) = address.split_once("://").ok_or_else(|| wrong(FORM))?;
        let end = end_of_login(rest).map_err(wrong)?;
        let url = format!("{scheme}://{}", end.map_or(rest, |at| &rest[at + 1..]));
        let uri = url.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        let host = uri.as_ref().and_then(Uri::authority).map(ToString::to_string).filter(|host| is_host(host));
        let host = host.ok_or_else(|| wrong(FORM))?;
        let authorization = end.map(|at| {
            let (user, password) = rest[..at].split_once(':').unwrap_or((&rest[..at], ""));
            let login = Vec::from_iter(percent_decode_str(user).chain(*b":").chain(percent_decode_str(password)));
            format!("Basic {}", BASE64_STANDARD.encode(login))
        });
        let tls = TlsConfig::builder().provider(TlsProvider::NativeTls).root_certs(RootCerts::PlatformVerifier).build();
        let config = ureq::Agent::config_builder().tls_config(tls).timeout_global(Some(HTTP_TIMEOUT));
        Ok(Self { agent: config.http_status_as_error(false).max_redirects(0).build().into(), url, authorization, host })
    }

    fn signed<Body>(&self, request: RequestBuilder<Body>) -> RequestBuilder<Body> {
        match &self.authorization {
            Some(authorization) => request.header("authorization", authorization),
            None => request,
        }
    }

    /// Asks for a path below the address. The error says why there is no answer.
    pub fn get(&self, path: &str) -> std::result::Result<Response<ureq::Body>, String> {
        let request = self.agent.get(format!("{}/{path}", self.url.trim_end_matches('/')));
        self.signed(request).call().map_err(|cause| self.trouble(&cause))
    }

    /// Returns the answer's status, or why there is none.
    pub fn post(&self, json: &str) -> std::result::Result<u16, String> {
        let answer = self.signed(self.agent.post(&self.url)).content_type("application/json").send(json);
        answer.map(|response| response.status().as_u16()).map_err(|cause| self.trouble(&cause))
    }

    /// Why a request failed, without the address.
    fn trouble(&self, cause: &ureq::Error) -> String {
        match cause {
            ureq::Error::BadUri(_) | ureq::Error::Http(_) => "the address is not valid".to_owned(),
            other => other.to_string().replace(&self.url, &self.host),
        }
    }
}
