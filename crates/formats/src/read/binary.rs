//! Parquet and Arrow IPC files.

use arrow_array::RecordBatchReader;
use arrow_ipc::reader::{FileReader, StreamReader};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use super::chunk::{Chunk, ChunkOrigin, Chunks, Projection, sliced};
use super::int96;
use super::local::LocalFile;
use super::unpack::{FileContents, damaged};
use crate::table::header::{Column, Header};
use undrift_core::error::{Error, Result};

#[derive(Clone, Copy)]
pub enum BinaryFormat {
    Parquet,
    IpcFile,
    IpcStream,
}

impl BinaryFormat {
    /// `None` if the file may be text or a workbook.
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

type BatchReader = Box<dyn RecordBatchReader + Send>;

/// Also returns the number of rows, if the file states it. Only Parquet can leave columns out.
fn open(
    file: std::fs::File,
    format: BinaryFormat,
    projections: &[Projection],
    batch_rows: usize,
) -> std::result::Result<(BatchReader, Option<u64>), Box<dyn std::error::Error>> {
    Ok(match format {
        BinaryFormat::Parquet => {
            let metadata = int96::metadata(&file)?;
            let builder = ParquetRecordBatchReaderBuilder::new_with_metadata(file, metadata);
            let is_wanted = |place: &usize| projections.get(*place) != Some(&Projection::Nothing);
            let wanted = (0..builder.schema().fields().len()).filter(is_wanted);
            let mask = ProjectionMask::roots(builder.parquet_schema(), wanted);
            let rows = u64::try_from(builder.metadata().file_metadata().num_rows()).ok();
            (Box::new(builder.with_projection(mask).with_batch_size(batch_rows).build()?), rows)
        }
        BinaryFormat::IpcFile => (Box::new(FileReader::try_new_buffered(file, None)?), None),
        BinaryFormat::IpcStream => (Box::new(StreamReader::try_new_buffered(file, None)?), None),
    })
}

/// Gives the header its columns, and returns the number of rows if the file states it.
pub fn describe(
    contents: &FileContents,
    file: &LocalFile,
    format: BinaryFormat,
    header: &mut Header,
) -> Result<Option<u64>> {
    let (reader, rows) = open(contents.open()?, format, &[], 1).map_err(|cause| damaged(&file.name, cause))?;
    header.columns = reader.schema().fields().iter().map(|it| Column::new(it.name(), it.data_type().clone())).collect();
    if let (BinaryFormat::Parquet, Some(earlier)) = (format, &file.earlier) {
        int96::match_earlier(&contents.open()?, &mut header.columns, earlier)
            .map_err(|cause| damaged(&file.name, cause))?;
    }
    Ok(rows)
}

pub fn read(
    contents: &FileContents,
    name: &str,
    format: BinaryFormat,
    projections: &[Projection],
    batch_rows: usize,
) -> Result<Chunks> {
    let (reader, _) = open(contents.open()?, format, projections, batch_rows).map_err(|cause| damaged(name, cause))?;
    let name = name.to_owned();
    let mut rows = 0;
    // An IPC file's batches have the size that its writer chose, so large ones are sliced.
    let pieces = reader.flat_map(move |batch| sliced(batch.map_err(|cause| damaged(&name, cause)), batch_rows));
    Ok(Box::new(pieces.map(move |batch| {
        let batch = batch?;
        let origin = ChunkOrigin::Rows(rows);
        rows += batch.num_rows() as u64;
        Ok(Chunk::new(batch, origin))
    })))
}
