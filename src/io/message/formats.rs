//! Reads a message in whichever format its first bytes announce.

use super::fields::Fields;
use super::registry::Schemas;
use super::{MOST_BYTES, ipc, json};
use crate::error::Result;
use crate::io::connector::Connector;
use crate::io::long::lists::Lists;
use crate::io::records::{Parsed, flaw};

pub struct Formats {
    schemas: Schemas,
    fields: Fields,
    lists: Lists,
}

impl Formats {
    /// `avro_id` is an earlier [`Formats::avro_id`].
    pub fn new(connector: &Connector, avro_id: Option<(u64, u32)>) -> Result<Self> {
        let lists = Lists::of_stream(&connector.input);
        Ok(Self { schemas: Schemas::new(connector, avro_id)?, fields: Fields::default(), lists })
    }

    /// The digest of a local schema, and the id that it has been found to have.
    pub fn avro_id(&self) -> Option<(u64, u32)> {
        if let Schemas::Local { digest, id, .. } = self.schemas { Some((digest, id?)) } else { None }
    }

    /// Gives `take` each row, with its number if the message is a batch; or none, if the message is flawed.
    pub fn read(&mut self, payload: &[u8], mut take: impl FnMut(&mut Fields, Option<usize>)) -> Result<Parsed<()>> {
        let fields = &mut self.fields;
        fields.clear();
        let single = match payload {
            _ if payload.len() > MOST_BYTES => {
                Err(flaw(format!("the message is larger than {} MiB", MOST_BYTES >> 20)))
            }
            _ if ipc::announces_itself(payload) => {
                return Ok(ipc::read(payload).map(|batches| {
                    let rows = batches.iter().flat_map(|batch| (0..batch.rows).map(move |row| (batch, row)));
                    for (number, (batch, row)) in rows.enumerate() {
                        batch.row(row, fields);
                        take(fields, Some(number));
                    }
                }));
            }
            &[0, a, b, c, d, ref body @ ..] => self.schemas.read(u32::from_be_bytes([a, b, c, d]), body, fields)?,
            _ => json::read(payload, fields),
        };
        Ok(single.and_then(|()| self.lists.each_row(fields, take)))
    }
}
