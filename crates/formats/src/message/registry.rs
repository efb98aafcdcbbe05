//! Finds the Avro schema that a message was written with.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use super::avro::WriterSchema;
use super::fields::Fields;
use crate::context::{Endpoint, IoContext};
use crate::rejects::{Parsed, flaw, flaw_in};
use undrift_core::error::{Error, Result};

const SETTING: &str = "stream.schema_registry";
/// Any message that starts with a zero byte names an id, so what is remembered of them is bounded.
const MOST_SCHEMAS: usize = 4096;
const MOST_REFERENCES: usize = 256;
/// A registry's replica may be behind, so its "no" counts only so long.
const REFUSAL_LASTS: Duration = Duration::from_secs(2);

pub enum AvroSchemas {
    None,
    /// Avro does not name its fields, so a message with another id than the first would be misread.
    Local {
        writer: WriterSchema,
        digest: u64,
        id: Option<u32>,
    },
    Registry(Box<SchemaRegistry>),
}

pub struct SchemaRegistry {
    endpoint: Endpoint,
    connector: IoContext,
    known: HashMap<u32, (Parsed<WriterSchema>, Instant)>,
}

#[derive(Deserialize)]
struct RegisteredSchema {
    schema: String,
    /// Absent for Avro.
    #[serde(rename = "schemaType")]
    kind: Option<String>,
    #[serde(default)]
    references: Vec<SchemaReference>,
}

#[derive(Deserialize)]
struct SchemaReference {
    /// Of the type that it defines.
    name: Option<String>,
    subject: String,
    version: i64,
}

enum RegistryAnswer {
    Found(RegisteredSchema),
    Unknown,
    /// The user is known, and may not read this schema.
    Forbidden,
    Outage(String),
}

/// The texts of schemas, each after those that it refers to.
#[derive(Default)]
struct ResolvedSchemas {
    schemas: Vec<String>,
    names: HashSet<String>,
}

impl AvroSchemas {
    pub fn new(connector: &IoContext, earlier: Option<(u64, u32)>) -> Result<Self> {
        if let Some(path) = &connector.stream.avro_schema {
            let text = std::fs::read_to_string(path).map_err(|cause| Error::reading(path, cause))?;
            let digest = crate::digest::of_value(&text);
            let local =
                |writer| Self::Local { writer, digest, id: earlier.filter(|old| old.0 == digest).map(|old| old.1) };
            return WriterSchema::parse(text.trim_start_matches('\u{feff}'), &[]).map(local).map_err(|why| {
                Error::failure(format!("{} is no Avro schema: {why}. Give the producer's .avsc file.", path.display()))
            });
        }
        let Some(url) = &connector.stream.schema_registry else { return Ok(Self::None) };
        let registry = SchemaRegistry {
            endpoint: Endpoint::new(url, SETTING)?,
            connector: connector.clone(),
            known: HashMap::new(),
        };
        // Any answer shows that the address and the password are right. The schema itself may be somebody else's.
        match registry.get("schemas/ids/1")? {
            RegistryAnswer::Found(_) | RegistryAnswer::Unknown | RegistryAnswer::Forbidden => {
                Ok(Self::Registry(Box::new(registry)))
            }
            RegistryAnswer::Outage(why) => Err(Error::failure(format!(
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

impl SchemaRegistry {
    fn get(&self, path: &str) -> Result<RegistryAnswer> {
        let mut response = match self.endpoint.get(path) {
            Ok(response) => response,
            Err(why) => return Ok(RegistryAnswer::Outage(why)),
        };
        let (status, body) = (response.status().as_u16(), response.body_mut().read_to_vec().unwrap_or_default());
        // A registry's own "not found" has a code such as 40403; a wrong path or a proxy's has none.
        let is_unknown =
            || serde_json::from_slice::<serde_json::Value>(&body).is_ok_and(|error| error["error_code"] != 404);
        Ok(match status {
            200 => serde_json::from_slice(&body).map_or_else(
                |_| RegistryAnswer::Outage("its answer is not a schema".to_owned()),
                RegistryAnswer::Found,
            ),
            404 | 422 if is_unknown() => RegistryAnswer::Unknown,
            403 => RegistryAnswer::Forbidden,
            401 => {
                return Err(Error::failure(format!(
                    "the schema registry at {} refuses access (401). Check the user and the password in `{SETTING}`.",
                    self.endpoint.host
                )));
            }
            _ => RegistryAnswer::Outage(format!("its status is {status}")),
        })
    }

    /// The inner error says why the messages of this schema cannot be read.
    fn await_answer(&self, path: &str) -> Result<std::result::Result<RegisteredSchema, &'static str>> {
        let what = format!("the schema registry at {}", self.endpoint.host);
        let is_away = &self.connector.monitor.registry_is_away;
        let answer = loop {
            match self.get(path)? {
                RegistryAnswer::Found(found) if found.kind.as_ref().is_none_or(|kind| kind == "AVRO") => {
                    break Ok(found);
                }
                RegistryAnswer::Found(_) => break Err("the schema of this id is not Avro"),
                RegistryAnswer::Unknown => break Err("the registry has no schema of this id"),
                RegistryAnswer::Forbidden if self.connector.stream.skip_rejected => {
                    break Err("the registry forbids reading the schema of this id");
                }
                RegistryAnswer::Forbidden => {
                    return Err(Error::failure(format!(
                        "{what} refuses access (403) to {path}, which a message needs. Give the user in `{SETTING}` the right to read it, or reject such messages with stream.skip_rejected=true."
                    )));
                }
                RegistryAnswer::Outage(why) if !is_away.swap(true, Ordering::Relaxed) => {
                    self.connector.progress.warn("outage", &format!("{what} does not answer: {why}. Trying again."));
                }
                RegistryAnswer::Outage(_) => self.connector.halt.wait_for(&what, Duration::from_secs(1))?,
            }
        };
        is_away.store(false, Ordering::Relaxed);
        Ok(answer)
    }

    /// Depth first. Of two references to one type the first counts, as it does in the registry.
    fn gather(&self, path: &str, gathered: &mut ResolvedSchemas) -> Result<std::result::Result<(), &'static str>> {
        if gathered.names.len() > MOST_REFERENCES {
            return Ok(Err("the schema of this id refers to too many others"));
        }
        let RegisteredSchema { schema, references, .. } = match self.await_answer(path)? {
            Ok(found) => found,
            Err(why) => return Ok(Err(why)),
        };
        for SchemaReference { name, subject, version } in references {
            let path = format!("subjects/{}/versions/{version}", utf8_percent_encode(&subject, NON_ALPHANUMERIC));
            if gathered.names.insert(name.unwrap_or_else(|| path.clone()))
                && let Err(why) = self.gather(&path, gathered)?
            {
                return Ok(Err(why));
            }
        }
        if !gathered.schemas.contains(&schema) {
            gathered.schemas.push(schema);
        }
        Ok(Ok(()))
    }

    fn fetch(&self, id: u32) -> Result<Parsed<WriterSchema>> {
        let mut gathered = ResolvedSchemas::default();
        if let Err(why) = self.gather(&format!("schemas/ids/{id}"), &mut gathered)? {
            return Ok(Err(flaw_in(why, &id.to_string())));
        }
        let schema = gathered.schemas.pop().unwrap_or_default();
        Ok(WriterSchema::parse(&schema, &gathered.schemas)
            .map_err(|why| flaw_in("the message's schema cannot be read", &why)))
    }
}
