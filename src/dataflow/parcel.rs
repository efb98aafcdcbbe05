//! The rows of one epoch that go to one worker, sorted by device.

use arrow::array::{AsArray, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use arrow::error::ArrowError;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::error::Result;
use crate::io::columns::DEVICE;
use crate::numeric::stable_hash;

#[derive(Clone, Serialize, Deserialize)]
pub struct Parcel {
    pub worker: usize,
    /// Each device's rows are together and in order; these are where they end.
    pub ends: Vec<usize>,
    /// Threads share the batch. Only between processes is it encoded, as Arrow IPC.
    #[serde(serialize_with = "encode", deserialize_with = "decode")]
    pub rows: RecordBatch,
}

impl Parcel {
    pub fn split(epoch: &[RecordBatch], workers: usize) -> Result<Vec<Self>> {
        let rows = match epoch {
            [] => return Ok(Vec::new()),
            [only] => only.clone(),
            [first, ..] => concat_batches(first.schema_ref(), epoch)?,
        };
        let names = rows.column(DEVICE).as_string::<i32>();
        let mut places: FxHashMap<&str, usize> = FxHashMap::default();
        let mut devices: Vec<(usize, Vec<u32>)> = Vec::new();
        for row in 0..rows.num_rows() {
            let name = names.value(row);
            let place = *places.entry(name).or_insert_with(|| {
                devices.push(((stable_hash(name.as_bytes(), 0) % workers as u64) as usize, Vec::new()));
                devices.len() - 1
            });
            devices[place].1.push(row as u32);
        }
        devices.sort_by_key(|(worker, _)| *worker);
        let parcel = |devices: &[(usize, Vec<u32>)]| {
            let (mut picks, mut ends) = (Vec::new(), Vec::new());
            for (_, own) in devices {
                picks.extend_from_slice(own);
                ends.push(picks.len());
            }
            Ok(Self { worker: devices[0].0, ends, rows: take_record_batch(&rows, &UInt32Array::from(picks))? })
        };
        devices.chunk_by(|a, b| a.0 == b.0).map(parcel).collect()
    }
}

fn encode<S: Serializer>(rows: &RecordBatch, serializer: S) -> std::result::Result<S::Ok, S::Error> {
    let bytes = || {
        let mut writer = StreamWriter::try_new(Vec::new(), rows.schema_ref())?;
        writer.write(rows)?;
        writer.into_inner()
    };
    bytes().map_err(serde::ser::Error::custom)?.serialize(serializer)
}

fn decode<'de, D: Deserializer<'de>>(deserializer: D) -> std::result::Result<RecordBatch, D::Error> {
    let bytes = Vec::<u8>::deserialize(deserializer)?;
    let empty = || Err(ArrowError::IpcError("a parcel holds no batch".to_owned()));
    StreamReader::try_new(bytes.as_slice(), None)
        .and_then(|mut reader| reader.next().unwrap_or_else(empty))
        .map_err(serde::de::Error::custom)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{ArrayRef, StringArray};

    use super::*;

    #[test]
    fn a_parcel_survives_the_trip_between_processes() {
        let devices = Arc::new(StringArray::from(vec!["b", "a", "b"])) as ArrayRef;
        let parcel = Parcel::split(&[RecordBatch::try_from_iter([("device", devices)]).unwrap()], 1).unwrap().remove(0);
        let back: Parcel = postcard::from_bytes(&postcard::to_stdvec(&parcel).unwrap()).unwrap();
        assert_eq!(back.rows.column(DEVICE).as_string::<i32>(), &StringArray::from(vec!["b", "b", "a"]));
        assert_eq!(back.ends, [2, 3]);
    }
}
