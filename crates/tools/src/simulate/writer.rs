//! Writes simulated rows to Parquet, a batch at a time.

use std::path::Path;
use std::sync::Arc;

use arrow::array::{
    ArrayBuilder, ArrayRef, Float64Builder, Int64Builder, RecordBatch, StringBuilder, TimestampMillisecondBuilder,
};

use super::SimulatedRow;
use super::machine::Names;
use undrift_core::error::Result;
use undrift_formats::write::parquet::{ParquetFile, ROW_GROUP_BYTES};

const BATCH_ROWS: usize = 16_384;

/// A table of a device, an episode, one more key, and some floats.
struct TableWriter<Key> {
    file: Option<ParquetFile>,
    names: Vec<String>,
    devices: StringBuilder,
    episodes: Int64Builder,
    keys: Key,
    values: Vec<Float64Builder>,
}

impl<Key: ArrayBuilder> TableWriter<Key> {
    fn create(path: &Path, key: &str, keys: Key, values: Vec<String>) -> Result<Self> {
        let builders = values.iter().map(|_| Float64Builder::new()).collect();
        let names = ["device", "episode", key].map(str::to_owned).into_iter().chain(values).collect();
        let mut table = Self {
            file: None,
            names,
            devices: StringBuilder::new(),
            episodes: Int64Builder::new(),
            keys,
            values: builders,
        };
        table.file = Some(ParquetFile::create(path, table.batch()?.schema(), ROW_GROUP_BYTES)?);
        Ok(table)
    }

    fn batch(&mut self) -> Result<RecordBatch> {
        let keys = [Arc::new(self.devices.finish()) as ArrayRef, Arc::new(self.episodes.finish()), self.keys.finish()];
        let columns = keys.into_iter().chain(self.values.iter_mut().map(ArrayBuilder::finish));
        Ok(RecordBatch::try_from_iter(self.names.iter().zip(columns))?)
    }

    /// The row's key must have been added.
    fn add(&mut self, row: &SimulatedRow<'_>, values: &[f64]) -> Result<()> {
        self.devices.append_value(row.device);
        self.episodes.append_value(row.episode as i64);
        self.values.iter_mut().zip(values).for_each(|(column, &value)| column.append_value(value));
        if self.devices.len() < BATCH_ROWS { Ok(()) } else { self.flush() }
    }

    fn flush(&mut self) -> Result<()> {
        let batch = self.batch()?;
        self.file.as_mut().map_or(Ok(()), |file| file.write(&batch))
    }

    fn close(mut self) -> Result<()> {
        self.flush()?;
        self.file.map_or(Ok(()), ParquetFile::close)
    }
}

pub struct LogTable(TableWriter<TimestampMillisecondBuilder>);

impl LogTable {
    pub fn create(path: &Path, names: &Names) -> Result<Self> {
        let values = [names.channels.as_slice(), &names.actions, &names.trusted].concat();
        TableWriter::create(path, "time", TimestampMillisecondBuilder::new().with_timezone("UTC"), values).map(Self)
    }

    pub fn add(&mut self, row: &SimulatedRow<'_>, values: &[f64]) -> Result<()> {
        self.0.keys.append_value(row.millisecond);
        self.0.add(row, values)
    }

    pub fn close(self) -> Result<()> {
        self.0.close()
    }
}

/// Each channel's calibration at the end of each episode.
pub struct DriftTable(TableWriter<StringBuilder>, Vec<String>);

impl DriftTable {
    pub fn create(path: &Path, names: &Names) -> Result<Self> {
        Ok(Self(
            TableWriter::create(path, "channel", StringBuilder::new(), vec!["gain".to_owned(), "offset".to_owned()])?,
            names.channels.clone(),
        ))
    }

    pub fn add(&mut self, row: &SimulatedRow<'_>) -> Result<()> {
        self.1.iter().zip(row.calibrations).try_for_each(|(channel, calibration)| {
            self.0.keys.append_value(channel);
            self.0.add(row, &[calibration.gain, calibration.offset])
        })
    }

    pub fn close(self) -> Result<()> {
        self.0.close()
    }
}
