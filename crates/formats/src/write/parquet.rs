//! Writes one Parquet file, with the settings that are fastest for noisy floats.

use std::fs::File;
use std::path::{Path, PathBuf};

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::schema::types::ColumnPath;

use undrift_core::error::{Error, Result};

/// The version of the output tables, and the key under which each file stores it.
pub const FORMAT: u32 = 1;
pub const FORMAT_KEY: &str = "undrift.format";
/// A writer holds a whole row group in memory.
pub const ROW_GROUP_BYTES: usize = 24 << 20;

pub struct ParquetFile {
    writer: ArrowWriter<File>,
    path: PathBuf,
}

impl ParquetFile {
    pub fn create(path: &Path, schema: SchemaRef, group_bytes: usize) -> Result<Self> {
        let mut properties = WriterProperties::builder()
            .set_compression(Compression::SNAPPY)
            .set_max_row_group_bytes(Some(group_bytes))
            .set_key_value_metadata(Some(vec![KeyValue::new(FORMAT_KEY.to_owned(), FORMAT.to_string())]));
        for field in schema.fields() {
            let path = ColumnPath::new(vec![field.name().clone()]);
            let is_float = field.data_type().is_floating();
            if is_float {
                properties = properties.set_column_dictionary_enabled(path.clone(), false);
            }
            // Nearly every page spans the whole range of these columns, so statistics would let a reader skip nothing.
            if is_float && field.name() != "time" || field.name() == "status" {
                properties = properties.set_column_statistics_enabled(path, EnabledStatistics::None);
            }
        }
        let file = File::create(path).map_err(|cause| Error::writing(path, cause))?;
        let writer = ArrowWriter::try_new(file, schema, Some(properties.build()))
            .map_err(|cause| Error::writing(path, cause))?;
        Ok(Self { writer, path: path.to_owned() })
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        self.writer.write(batch).map_err(|cause| Error::writing(&self.path, cause))
    }

    /// An estimate of the file's size if it were closed now.
    pub fn bytes(&self) -> u64 {
        (self.writer.bytes_written() + self.writer.in_progress_size()) as u64
    }

    /// The encoded size of the row group that it holds in memory.
    pub fn buffered_bytes(&self) -> usize {
        self.writer.in_progress_size()
    }

    pub fn end_group(&mut self) -> Result<()> {
        self.writer.flush().map_err(|cause| Error::writing(&self.path, cause))
    }

    pub fn close(self) -> Result<()> {
        let file = self.writer.into_inner().map_err(|cause| Error::writing(&self.path, cause))?;
        undrift_core::files::close(file).map_err(|cause| Error::writing(&self.path, cause))
    }
}
