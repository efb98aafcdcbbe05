//! Finds the Avro schema that a message was written with.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use super::avro::Writer;
use super::fields::Fields;
use crate::error::{Error, Result};
use crate::io::connector::{Connector, Endpoint};
use crate::io::records::{Parsed, flaw, flaw_in};

const SETTING: &str = "stream.schema_registry";
/// Any message that starts with a zero byte names an id, so what is remembered of them is bounded.
const MOST_SCHEMAS: usize = 4096;
const MOST_REFERENCES: usize = 64;
/// A registry's replica may be behind, so its "no" counts only so long.
const REFUSAL_LASTS: Duration = Duration::from_secs(2);

pub enum Schemas {
    None,
    /// Avro does not name its fields, so a message with another id than the first would be misread.
    Local {
        writer: Writer,
        digest: u64,
        id: Option<u32>,
    },
    Registry(Box<Registry>),
}

pub struct Registry {
    endpoint: Endpoint,
    connector: Connector,
    known: HashMap<u32, (Parsed<Writer>, Instant)>,
}

#[derive(Deserialize)]
struct Registered {
    schema: String,
    /// Absent for Avro.
    #[serde(rename = "schemaType")]
    kind: Option<String>,
    #[serde(default)]
    references: Vec<Reference>,
}

#[derive(Deserialize)]
struct Reference {
    subject: String,
    version: i64,
}

impl Schemas {
    pub fn new(connector: &Connector, earlier: Option<(u64, u32)>) -> Result<Self> {
        if let Some(path) = &connector.stream.avro_schema {
            let text = std::fs::read_to_string(path).map_err(|cause| Error::reading(path, cause))?;
            let digest = crate::io::digest::of_value(&text);
            let local =
                |writer| Self::Local { writer, digest, id: earlier.filter(|old| old.0 == digest).map(|old| old.1) };
            return Writer::parse(text.trim_start_matches('\u{feff}'), &[]).map(local).map_err(|why| {
                Error::failure(format!("{} is no Avro schema: {why}. Give the producer's .avsc file.", path.display()))
            });
        }
        let Some(url) = &connector.stream.schema_registry else { return Ok(Self::None) };
        let registry =
            Registry { endpoint: Endpoint::new(url, SETTING)?, connector: connector.clone(), known: HashMap::new() };
        match registry.get("schemas/ids/1")? {
            Ok(_) => Ok(Self::Registry(Box::new(registry))),
            Err(why) => Err(Error::failure(format!(
                "the schema registry at {} does not answer: {why}. Check `{SETTING}`.",
                registry.endpoint.host
            ))),
        }
    }

    /// An outage of the registry is waited out, since it is no fault of the message.
    pub fn read(&mut self, id: u32, body: &[u8], fields: &mut Fields) -> Result<Parsed<()>> {
        Ok(match self {
            Self::None => {
                Err(flaw("the message may be Avro, which needs stream.schema_registry or stream.avro_schema"))
            }
            _ if i32::try_from(id).is_err() => Err(flaw("the message begins as Avro does, but not with a schema's id")),
            Self::Local { id: Some(own), .. } if *own != id => Err(flaw_in(
                "the message has another schema's id than the first ones, so it needs stream.schema_registry",
                &id.to_string(),
            )),
            Self::Local { writer, id: own, .. } => writer.read(body, fields).map(|()| *own = Some(id)),
            Self::Registry(registry) => {
                if registry
                    .known
                    .get(&id)
                    .is_none_or(|(writer, asked)| writer.is_err() && asked.elapsed() > REFUSAL_LASTS)
                {
                    if registry.known.len() == MOST_SCHEMAS {
                        registry.known.clear();
                    }
                    let writer = registry.fetch(id)?;
                    registry.known.insert(id, (writer, Instant::now()));
                }
                registry.known[&id].0.as_ref().map_err(Clone::clone).and_then(|writer| writer.read(body, fields))
            }
        })
    }
}

impl Registry {
    /// The inner error is an outage, and `None` is an answer that there is no such schema.
    fn get(&self, path: &str) -> Result<std::result::Result<Option<Registered>, String>> {
        let Endpoint { agent, url, host } = &self.endpoint;
        let mut response = match agent.get(format!("{}/{path}", url.trim_end_matches('/'))).call() {
            Ok(response) => response,
            Err(cause) => return Ok(Err(self.endpoint.trouble(&cause))),
        };
        let (status, body) = (response.status().as_u16(), response.body_mut().read_to_vec().unwrap_or_default());
        // A registry's own "not found" has a code such as 40403; a wrong path or a proxy's has none.
        let is_unknown =
            || serde_json::from_slice::<serde_json::Value>(&body).is_ok_and(|error| error["error_code"] != 404);
        Ok(match status {
            200 => serde_json::from_slice(&body).map(Some).map_err(|_| "its answer is not a schema".to_owned()),
            404 | 422 if is_unknown() => Ok(None),
            401 | 403 => {
                return Err(Error::failure(format!(
                    "the schema registry at {host} refuses access ({status}). Check the user and the password in `{SETTING}`."
                )));
            }
            _ => Err(format!("its status is {status}")),
        })
    }

    fn await_answer(&self, path: &str) -> Result<Option<Registered>> {
        let (what, is_away) =
            (format!("the schema registry at {}", self.endpoint.host), &self.connector.monitor.registry_is_away);
        loop {
            match self.get(path)? {
                Ok(answer) => {
                    is_away.store(false, Ordering::Relaxed);
                    return Ok(answer);
                }
                Err(why) if !is_away.swap(true, Ordering::Relaxed) => {
                    self.connector.progress.warn("outage", &format!("{what} does not answer: {why}. Trying again."));
                }
                Err(_) => self.connector.halt.wait_for(&what, Duration::from_secs(1))?,
            }
        }
    }

    fn fetch(&self, id: u32) -> Result<Parsed<Writer>> {
        let unusable = |kind: &str| Ok(Err(flaw_in(kind, &id.to_string())));
        let (mut paths, mut schemas) = (vec![format!("schemas/ids/{id}")], Vec::new());
        while let Some(path) = paths.get(schemas.len()).filter(|_| paths.len() <= MOST_REFERENCES) {
            let Some(Registered { schema, kind, references }) = self.await_answer(path)? else {
                return unusable("the registry has no schema of this id");
            };
            if kind.is_some_and(|kind| kind != "AVRO") {
                return unusable("the schema of this id is not Avro");
            }
            schemas.push(schema);
            for Reference { subject, version } in references {
                let path = format!("subjects/{}/versions/{version}", utf8_percent_encode(&subject, NON_ALPHANUMERIC));
                paths.extend(Some(path).filter(|path| !paths.contains(path)));
            }
        }
        schemas[1..].reverse();
        Ok(Writer::parse(&schemas[0], &schemas[1..])
            .map_err(|why| flaw_in("the message's schema cannot be read", &why)))
    }
}
