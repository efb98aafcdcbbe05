//! Parquet and Arrow IPC files.

use std::fmt::Display;

use arrow::array::RecordBatchReader;
use arrow::ipc::reader::{FileReader, StreamReader};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use super::local::LocalFile;
use super::unpack::FileContents;
use super::{Chunk, ChunkOrigin, Chunks, Projection, int96};
use crate::header::Column;
use undrift_core::error::{Error, Result};

#[derive(Clone, Copy)]
pub enum BinaryFormat {
    Parquet,
    IpcFile,
    IpcStream,
}

pub fn damaged(name: &str, cause: impl Display) -> Error {
    Error::failure(format!(
        "{name} is truncated or damaged ({cause}). Copy or export it again; if it is still being written, wait until it is closed."
    ))
}

impl BinaryFormat {
    /// `None` for what may be text.
    pub fn detect(name: &str, head: &[u8]) -> Result<Option<Self>> {
        let ending = name.rsplit('.').next().unwrap_or("").to_lowercase();
        let refuse = |what: &str, remedy: &str| {
            Err(Error::failure(format!("{name} is {what}, which undrift does not read. {remedy}.")))
        };
        match head {
            [b'P', b'A', b'R', b'1', ..] => Ok(Some(Self::Parquet)),
            [b'A', b'R', b'R', b'O', b'W', b'1', ..] => Ok(Some(Self::IpcFile)),
            [0xff, 0xff, 0xff, 0xff, ..] => Ok(Some(Self::IpcStream)),
            [0xd0, 0xcf, 0x11, 0xe0, ..] => {
                refuse("an old or encrypted workbook", "Save it as xlsx without a password, or as CSV")
            }
            [b'B', b'Z', b'h', b'1'..=b'9', b'1', ..]
            | [0xfd, b'7', b'z', ..]
            | [b'7', b'z', 0xbc, ..]
            | [0x1f, 0x8b, ..] => refuse("compressed twice, or not with gzip or zstd", "Unpack it"),
            _ if ["parquet", "arrow", "feather"].contains(&ending.as_str()) => {
                Err(damaged(name, format_args!("it does not begin as {ending} files do")))
            }
            _ => Ok(None),
        }
    }
}

/// The reader, and the number of rows if the file states it.
fn open(
    contents: &FileContents,
    name: &str,
    format: BinaryFormat,
    wishes: &[Projection],
    batch_rows: usize,
) -> Result<(Box<dyn RecordBatchReader + Send>, Option<u64>)> {
    let opened = contents.open()?;
    let broken = |cause: &dyn Display| damaged(name, cause);
    Ok(match format {
        BinaryFormat::Parquet => {
            let metadata = int96::metadata(&opened).map_err(|cause| broken(&cause))?;
            let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(opened, metadata);
            let wanted =
                (0..builder.schema().fields().len()).filter(|&place| wishes.get(place) != Some(&Projection::Nothing));
            let mask = ProjectionMask::roots(builder.parquet_schema(), wanted);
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
        BinaryFormat::IpcFile => {
            (Box::new(FileReader::try_new_buffered(opened, None).map_err(|cause| broken(&cause))?), None)
        }
        BinaryFormat::IpcStream => {
            (Box::new(StreamReader::try_new_buffered(opened, None).map_err(|cause| broken(&cause))?), None)
        }
    })
}

pub fn describe(contents: &FileContents, file: &LocalFile, format: BinaryFormat) -> Result<(Vec<Column>, Option<u64>)> {
    let (reader, rows) = open(contents, &file.name, format, &[], 1)?;
    let schema = reader.schema();
    let mut columns = Vec::from_iter(schema.fields().iter().map(|it| Column::new(it.name(), it.data_type().clone())));
    if let (BinaryFormat::Parquet, Some(earlier)) = (format, &file.earlier) {
        int96::follow(&contents.open()?, &mut columns, earlier).map_err(|cause| damaged(&file.name, cause))?;
    }
    Ok((columns, rows))
}

pub fn read(
    contents: &FileContents,
    name: &str,
    format: BinaryFormat,
    wishes: &[Projection],
    batch_rows: usize,
) -> Result<Chunks> {
    let (reader, _) = open(contents, name, format, wishes, batch_rows)?;
    let (name, mut rows) = (name.to_owned(), 0);
    // An IPC file's batches are as large as its writer liked.
    let pieces = reader.flat_map(move |batch| match batch {
        Ok(batch) => (0..batch.num_rows())
            .step_by(batch_rows)
            .map(|from| Ok(batch.slice(from, batch_rows.min(batch.num_rows() - from))))
            .collect(),
        Err(cause) => vec![Err(damaged(&name, cause))],
    });
    Ok(Box::new(pieces.map(move |batch| {
        let (batch, origin) = (batch?, ChunkOrigin::Rows(rows));
        rows += batch.num_rows() as u64;
        Ok(Chunk { batch, origin, flaws: Default::default(), malformed: Vec::new() })
    })))
}
