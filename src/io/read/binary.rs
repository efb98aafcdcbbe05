//! Parquet and Arrow IPC files.

use std::fmt::Display;
use std::fs::File;

use arrow::array::RecordBatchReader;
use arrow::ipc::reader::{FileReader, StreamReader};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use super::{Chunk, Chunks, Column, Origin};
use crate::error::{Error, Result};
use crate::io::listing::InputFile;

#[derive(Clone, Copy)]
pub enum Format {
    Parquet,
    IpcFile,
    IpcStream,
}

pub fn damaged(name: &str, cause: impl Display) -> Error {
    Error::failure(format!(
        "{name} is truncated or damaged ({cause}). Copy or export it again; if it is still being written, wait until it is closed."
    ))
}

impl Format {
    /// `None` for what may be text.
    pub fn detect(file: &InputFile, head: &[u8]) -> Result<Option<Self>> {
        let ending = file.path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let refuse = |what: &str| {
            Err(Error::failure(format!(
                "{} is {what}, which undrift does not read. Unpack it, or save it as CSV, Parquet or Arrow IPC.",
                file.name
            )))
        };
        match head {
            [b'P', b'A', b'R', b'1', ..] => Ok(Some(Self::Parquet)),
            [b'A', b'R', b'R', b'O', b'W', b'1', ..] => Ok(Some(Self::IpcFile)),
            [0xff, 0xff, 0xff, 0xff, ..] => Ok(Some(Self::IpcStream)),
            [b'P', b'K', 3, 4, ..] | [0xd0, 0xcf, 0x11, 0xe0, ..] => refuse("a spreadsheet or a zip archive"),
            [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] => refuse("compressed"),
            [b'{', ..] => refuse("JSON in a file (JSON Lines can be given on standard input, with -)"),
            [b'[', b'{' | b'\n', ..] => refuse("a JSON list"),
            _ if ["parquet", "arrow", "feather"].contains(&ending.as_str()) => {
                Err(damaged(&file.name, format_args!("it does not begin as {ending} files do")))
            }
            _ => Ok(None),
        }
    }
}

/// The reader, and the number of rows if the file states it.
fn open(
    file: &InputFile,
    format: Format,
    only: Option<&[&str]>,
    batch_rows: usize,
) -> Result<(Box<dyn RecordBatchReader + Send>, Option<u64>)> {
    let opened = File::open(&file.path).map_err(|cause| Error::reading(&file.path, cause))?;
    let broken = |cause: &dyn Display| damaged(&file.name, cause);
    Ok(match format {
        Format::Parquet => {
            let builder = ParquetRecordBatchReaderBuilder::try_new(opened).map_err(|cause| broken(&cause))?;
            let fields = builder.schema().fields().iter().enumerate();
            let wanted = fields.filter(|(_, field)| only.is_none_or(|names| names.contains(&field.name().as_str())));
            let mask = ProjectionMask::roots(builder.parquet_schema(), wanted.map(|(index, _)| index));
            let rows = u64::try_from(builder.metadata().file_metadata().num_rows()).ok();
            (
                Box::new(
                    builder
                        .with_projection(mask)
                        .with_batch_size(batch_rows)
                        .build()
                        .map_err(|cause| broken(&cause))?,
                ),
                rows,
            )
        }
        Format::IpcFile => {
            (Box::new(FileReader::try_new_buffered(opened, None).map_err(|cause| broken(&cause))?), None)
        }
        Format::IpcStream => {
            (Box::new(StreamReader::try_new_buffered(opened, None).map_err(|cause| broken(&cause))?), None)
        }
    })
}

pub fn describe(file: &InputFile, format: Format) -> Result<(Vec<Column>, Option<u64>)> {
    let (reader, rows) = open(file, format, None, 1)?;
    let schema = reader.schema();
    let columns = schema.fields().iter().map(|field| Column {
        name: field.name().clone(),
        data_type: field.data_type().clone(),
        mostly: field.data_type().clone(),
    });
    Ok((columns.collect(), rows))
}

pub fn read(file: &InputFile, format: Format, only: Option<&[&str]>, batch_rows: usize) -> Result<Chunks> {
    let (reader, _) = open(file, format, only, batch_rows)?;
    let (name, mut rows) = (file.name.clone(), 0);
    // An IPC file's batches are as large as its writer liked.
    let pieces = reader.flat_map(move |batch| match batch {
        Ok(batch) => (0..batch.num_rows())
            .step_by(batch_rows)
            .map(|from| Ok(batch.slice(from, batch_rows.min(batch.num_rows() - from))))
            .collect(),
        Err(cause) => vec![Err(damaged(&name, cause))],
    });
    Ok(Box::new(pieces.map(move |batch| {
        let (batch, origin) = (batch?, Origin::Rows(rows));
        rows += batch.num_rows() as u64;
        Ok(Chunk { batch, origin, malformed: Vec::new() })
    })))
}
