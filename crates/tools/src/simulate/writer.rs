//! A simulated row, and the Parquet tables that such rows are written to.

use std::path::Path;
use std::sync::Arc;

use arrow_array::builder::{ArrayBuilder, Float64Builder, Int64Builder, StringBuilder, TimestampMillisecondBuilder};
use arrow_array::{ArrayRef, RecordBatch};

use super::machine::Names;
use undrift_core::calibration::Calibration;
use undrift_core::error::Result;
use undrift_formats::write::parquet::{ParquetFile, ROW_GROUP_BYTES};

const BATCH_ROWS: usize = 16_384;

pub struct SimulatedRow<'a> {
    pub device: &'a str,
    pub episode: usize,
    pub millisecond: i64,
    pub is_last: bool,
    /// What healthy sensors would read, noise included; then the actions and the weather.
    pub truth: &'a [f64],
    pub calibrations: &'a [Calibration],
}

impl SimulatedRow<'_> {
    /// What the drifted sensors read.
    pub fn observe(&self, observed: &mut Vec<f64>) {
        self.truth.clone_into(observed);
        for (value, calibration) in observed.iter_mut().zip(self.calibrations) {
            *value = calibration.gain * *value + calibration.offset;
        }
    }
}

/// A table of a device, an episode, one more key, and some floats.
pub struct TableWriter<Key> {
    file: Option<ParquetFile>,
    names: Vec<String>,
    devices: StringBuilder,
    episodes: Int64Builder,
    keys: Key,
    values: Vec<Float64Builder>,
}

impl<Key: ArrayBuilder> TableWriter<Key> {
    fn create(path: &Path, key: &str, keys: Key, values: Vec<String>) -> Result<Self> {
        let names = ["device", "episode", key].map(str::to_owned).into_iter().chain(values.iter().cloned()).collect();
        let values = values.iter().map(|_| Float64Builder::new()).collect();
        let mut table =
            Self { file: None, names, devices: StringBuilder::new(), episodes: Int64Builder::new(), keys, values };
        table.file = Some(ParquetFile::create(path, table.batch()?.schema(), ROW_GROUP_BYTES)?);
        Ok(table)
    }

    fn batch(&mut self) -> Result<RecordBatch> {
        let keys = [Arc::new(self.devices.finish()) as ArrayRef, Arc::new(self.episodes.finish()), self.keys.finish()];
        let columns = keys.into_iter().chain(self.values.iter_mut().map(ArrayBuilder::finish));
        Ok(RecordBatch::try_from_iter(self.names.iter().zip(columns))?)
    }

    /// Completes a row whose key has just been appended.
    fn append(&mut self, row: &SimulatedRow<'_>, values: &[f64]) -> Result<()> {
        self.devices.append_value(row.device);
        self.episodes.append_value(row.episode as i64);
        self.values.iter_mut().zip(values).for_each(|(column, &value)| column.append_value(value));
        if self.devices.len() < BATCH_ROWS { Ok(()) } else { self.flush() }
    }

    fn flush(&mut self) -> Result<()> {
        let batch = self.batch()?;
        self.file.as_mut().map_or(Ok(()), |file| file.write(&batch))
    }

    pub fn close(mut self) -> Result<()> {
        self.flush()?;
        self.file.map_or(Ok(()), ParquetFile::close)
    }
}

impl TableWriter<TimestampMillisecondBuilder> {
    pub fn log(path: &Path, names: &Names) -> Result<Self> {
        let values = [names.channels.as_slice(), &names.actions, &names.trusted].concat();
        Self::create(path, "time", TimestampMillisecondBuilder::new().with_timezone("UTC"), values)
    }

    pub fn add(&mut self, row: &SimulatedRow<'_>, values: &[f64]) -> Result<()> {
        self.keys.append_value(row.millisecond);
        self.append(row, values)
    }
}

impl TableWriter<StringBuilder> {
    /// Each channel's calibration at the end of each episode.
    pub fn drift(path: &Path) -> Result<Self> {
        Self::create(path, "channel", StringBuilder::new(), vec!["gain".to_owned(), "offset".to_owned()])
    }

    pub fn add(&mut self, row: &SimulatedRow<'_>, channels: &[String]) -> Result<()> {
        channels.iter().zip(row.calibrations).try_for_each(|(channel, calibration)| {
            self.keys.append_value(channel);
            self.append(row, &[calibration.gain, calibration.offset])
        })
    }
}
