//! A batch that can be sent to another process, or stored. Threads share it, and only serde turns it
//! into Arrow IPC.

use std::sync::OnceLock;

use arrow_array::RecordBatch;
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::StreamWriter;
use arrow_schema::ArrowError;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

#[derive(Clone)]
pub struct WireBatch {
    pub batch: RecordBatch,
    /// timely serialises each message twice, first for its length.
    encoded: OnceLock<Result<Vec<u8>, String>>,
}

impl From<RecordBatch> for WireBatch {
    fn from(batch: RecordBatch) -> Self {
        Self { batch, encoded: OnceLock::new() }
    }
}

impl Serialize for WireBatch {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let encode = || {
            let mut writer = StreamWriter::try_new(Vec::new(), self.batch.schema_ref())?;
            writer.write(&self.batch)?;
            writer.into_inner()
        };
        let bytes = self.encoded.get_or_init(|| encode().map_err(|cause| cause.to_string()));
        serializer.serialize_bytes(bytes.as_ref().map_err(serde::ser::Error::custom)?)
    }
}

impl<'de> Deserialize<'de> for WireBatch {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = serde_bytes::ByteBuf::deserialize(deserializer)?;
        let empty = || Err(ArrowError::IpcError("there is no batch".to_owned()));
        let batch =
            StreamReader::try_new(bytes.as_slice(), None).and_then(|mut reader| reader.next().unwrap_or_else(empty));
        batch.map(Self::from).map_err(serde::de::Error::custom)
    }
}
