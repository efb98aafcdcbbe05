//! Reads a message in whichever format its first bytes announce.

use super::fields::Fields;
use super::registry::AvroSchemas;
use super::{MOST_BYTES, ipc, json};
use crate::context::IoContext;
use crate::long::lists::Lists;
use crate::rejects::{Parsed, flaw};
use undrift_core::error::Result;

pub struct MessageParser {
    schemas: AvroSchemas,
    fields: Fields,
    lists: Lists,
}

impl MessageParser {
    /// `avro_id` is an earlier [`MessageParser::avro_id`].
    pub fn new(connector: &IoContext, avro_id: Option<(u64, u32)>) -> Result<Self> {
        let lists = Lists::of_stream(&connector.input);
        Ok(Self { schemas: AvroSchemas::new(connector, avro_id)?, fields: Fields::default(), lists })
    }

    /// The digest of a local schema, and the id that it has been found to have.
    pub fn avro_id(&self) -> Option<(u64, u32)> {
        if let AvroSchemas::Local { digest, id, .. } = self.schemas { Some((digest, id?)) } else { None }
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
