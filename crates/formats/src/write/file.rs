//! Writes, merges and reads back the files of an output table, in any of the formats.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow_array::{RecordBatch, RecordBatchReader};
use arrow_cast::cast;
use arrow_ipc::reader::FileReader;
use arrow_ipc::writer::FileWriter;
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use arrow_select::coalesce::BatchCoalescer;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use parquet::file::metadata::ParquetMetaDataReader;

use super::csv;
use super::parquet::{FORMAT, FORMAT_KEY, ParquetFile, ROW_GROUP_BYTES};
use super::tables::OutputTable;
use crate::settings::FileFormat;
use undrift_core::error::{Error, Result};
use undrift_core::files::{close, close_buffered};

const BATCH_ROWS: usize = 8192;

pub enum TableFile {
    Parquet(Box<ParquetFile>),
    Arrow(Box<FileWriter<BufWriter<File>>>, PathBuf),
    Csv(File, PathBuf),
}

impl FileFormat {
    pub fn extension(self) -> &'static str {
        ["parquet", "arrow", "csv"][self as usize]
    }

    /// The format of this table. CSV applies only to `corrected`, since the others have lists and bytes.
    pub fn for_table(self, table: OutputTable) -> Self {
        if self == Self::Csv && table != OutputTable::Corrected { Self::Parquet } else { self }
    }
}

/// Adds the format's version, and unpacks dictionaries, since they may not change within an IPC file.
pub fn ipc_schema(schema: &Schema) -> SchemaRef {
    let plain = |field: &Arc<Field>| match field.data_type() {
        DataType::Dictionary(_, values) => Field::clone(field).with_data_type(DataType::clone(values)),
        _ => Field::clone(field),
    };
    let version = HashMap::from([(FORMAT_KEY.to_owned(), FORMAT.to_string())]);
    Arc::new(Schema::new_with_metadata(Vec::from_iter(schema.fields().iter().map(plain)), version))
}

pub fn cast_to_schema(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let columns = batch.columns().iter().zip(schema.fields()).map(|(column, field)| cast(column, field.data_type()));
    Ok(RecordBatch::try_new(schema.clone(), columns.collect::<std::result::Result<_, _>>()?)?)
}

impl TableFile {
    pub fn create(path: &Path, schema: SchemaRef, format: FileFormat) -> Result<Self> {
        Self::with_group_bytes(path, schema, format, ROW_GROUP_BYTES)
    }

    pub fn with_group_bytes(path: &Path, schema: SchemaRef, format: FileFormat, group_bytes: usize) -> Result<Self> {
        if format == FileFormat::Parquet {
            return ParquetFile::create(path, schema, group_bytes).map(|file| Self::Parquet(file.into()));
        }
        let mut file = File::create(path).map_err(|cause| Error::writing(path, cause))?;
        if format == FileFormat::Csv {
            file.write_all(&csv::lines(&RecordBatch::new_empty(schema), true)?)
                .map_err(|cause| Error::writing(path, cause))?;
            return Ok(Self::Csv(file, path.to_owned()));
        }
        let writer =
            FileWriter::try_new_buffered(file, &ipc_schema(&schema)).map_err(|cause| Error::writing(path, cause))?;
        Ok(Self::Arrow(writer.into(), path.to_owned()))
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        match self {
            Self::Parquet(file) => file.write(batch),
            Self::Csv(file, path) => {
                file.write_all(&csv::lines(batch, false)?).map_err(|cause| Error::writing(path, cause))
            }
            Self::Arrow(writer, path) => {
                writer.write(&cast_to_schema(batch, writer.schema())?).map_err(|cause| Error::writing(path, cause))
            }
        }
    }

    pub fn bytes(&self) -> u64 {
        match self {
            Self::Parquet(file) => file.bytes(),
            Self::Csv(file, _) => file.metadata().map_or(0, |metadata| metadata.len()),
            Self::Arrow(writer, _) => writer.get_ref().get_ref().metadata().map_or(0, |metadata| metadata.len()),
        }
    }

    pub fn close(self) -> Result<()> {
        match self {
            Self::Parquet(file) => file.close(),
            Self::Csv(file, path) => close(file).map_err(|cause| Error::writing(&path, cause)),
            Self::Arrow(writer, path) => {
                let buffer = writer.into_inner().map_err(|cause| Error::writing(&path, cause))?;
                close_buffered(buffer).map_err(|cause| Error::writing(&path, cause))
            }
        }
    }
}

/// Joins small files into one, in order. It holds one batch at a time, since decoded rows are far larger than a file.
pub fn merge(parts: &[PathBuf], whole: &Path, format: FileFormat) -> Result<()> {
    if format == FileFormat::Csv {
        return csv::merge(parts, whole);
    }
    let schema = Arc::new(Schema::new(reader(&parts[0], format)?.schema().fields().clone()));
    let mut file = TableFile::create(whole, schema.clone(), format)?;
    let mut coalescer = BatchCoalescer::new(schema.clone(), BATCH_ROWS);
    for path in parts {
        for batch in reader(path, format)? {
            // The coalescer does not check types.
            let batch = batch.and_then(|batch| RecordBatch::try_new(schema.clone(), batch.columns().to_vec()));
            coalescer.push_batch(batch.map_err(|cause| Error::reading(path, cause))?)?;
            while let Some(full) = coalescer.next_completed_batch() {
                file.write(&full)?;
            }
        }
    }
    coalescer.finish_buffered_batch()?;
    coalescer.next_completed_batch().map_or(Ok(()), |rest| file.write(&rest))?;
    file.close()
}

/// Reads back a Parquet or Arrow file of a table.
pub fn reader(path: &Path, format: FileFormat) -> Result<Box<dyn RecordBatchReader>> {
    let file = File::open(path).map_err(|cause| Error::reading(path, cause))?;
    Ok(if format == FileFormat::Parquet {
        Box::new(ParquetRecordBatchReader::try_new(file, BATCH_ROWS).map_err(|cause| Error::reading(path, cause))?)
    } else {
        Box::new(FileReader::try_new_buffered(file, None).map_err(|cause| Error::reading(path, cause))?)
    })
}

/// Whether the file's metadata has [`FORMAT_KEY`]. `None` if the file is CSV or is damaged.
pub fn is_written_by_undrift(path: &Path) -> Option<bool> {
    let file = File::open(path).ok()?;
    match path.extension()?.to_str()? {
        "parquet" => {
            let footer = ParquetMetaDataReader::new().parse_and_finish(&file).ok()?;
            Some(footer.file_metadata().key_value_metadata().into_iter().flatten().any(|pair| pair.key == FORMAT_KEY))
        }
        "arrow" => Some(FileReader::try_new(file, None).ok()?.schema().metadata().contains_key(FORMAT_KEY)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use arrow_array::cast::AsArray;
    use arrow_array::types::Int32Type;
    use arrow_array::{ArrayRef, DictionaryArray};

    use super::*;

    #[test]
    fn a_merge_keeps_every_row_in_order_and_goes_a_batch_at_a_time() {
        let names = Vec::from_iter((0..2 * BATCH_ROWS + 5).map(|row| format!("row {row}")));
        for format in [FileFormat::Parquet, FileFormat::Arrow] {
            let (folder, mut parts) = (tempfile::tempdir().unwrap(), Vec::new());
            for rows in [&names[..3], &names[3..7], &names[7..]] {
                let column = DictionaryArray::<Int32Type>::from_iter(rows.iter().map(String::as_str));
                let batch = RecordBatch::try_from_iter([("name", Arc::new(column) as ArrayRef)]).unwrap();
                let path = folder.path().join(&rows[0]);
                let mut file = TableFile::create(&path, batch.schema(), format).unwrap();
                file.write(&batch).and_then(|()| file.close()).unwrap();
                parts.push(path);
            }
            let whole = folder.path().join("whole");
            merge(&parts, &whole, format).unwrap();
            let texts = |batch: RecordBatch| cast(batch.column(0), &DataType::Utf8).unwrap();
            let read = Vec::from_iter(reader(&whole, format).unwrap().map(|batch| texts(batch.unwrap())));
            assert_eq!(Vec::from_iter(read.iter().map(|column| column.len())), [BATCH_ROWS, BATCH_ROWS, 5]);
            assert!(read.iter().flat_map(|column| column.as_string::<i32>().iter().flatten()).eq(&names));
        }
    }
}
