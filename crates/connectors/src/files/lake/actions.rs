//! The entries of a Delta log, as far as a reader needs them. Commits hold them as JSON Lines, and checkpoints as
//! the rows of Parquet files.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::root::FileLocation;
use undrift_core::error::{Error, Result};

/// A checkpoint also has each file's statistics, and the files that were removed.
const COLUMNS: [&str; 9] = [
    "add.path",
    "add.size",
    "add.modificationTime",
    "add.partitionValues",
    "add.dataChange",
    "add.deletionVector",
    "metaData",
    "protocol",
    "sidecar",
];

/// One of the fields is set, or none for a kind of action that does not concern us.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Action {
    pub add: Option<FileAction>,
    pub remove: Option<FileAction>,
    pub meta_data: Option<DeltaMetadata>,
    pub protocol: Option<Protocol>,
    pub sidecar: Option<Sidecar>,
}

/// A file that enters or leaves the table.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FileAction {
    /// Percent-encoded.
    pub path: String,
    pub size: Option<u64>,
    pub modification_time: Option<i64>,
    pub partition_values: Option<BTreeMap<String, Option<String>>>,
    /// False where rows only move between files, as in a compaction.
    pub data_change: bool,
    pub deletion_vector: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeltaMetadata {
    pub id: String,
    pub schema_string: String,
    #[serde(default)]
    pub partition_columns: Vec<String>,
    pub configuration: Option<BTreeMap<String, Option<String>>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Protocol {
    pub min_reader_version: u32,
    pub reader_features: Option<Vec<String>>,
}

/// A further file of a checkpoint.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sidecar {
    pub path: String,
    pub size_in_bytes: u64,
}

/// A file of rows, as a run's checkpoint remembers it.
#[derive(Clone, Serialize, Deserialize)]
pub struct DataFile {
    /// Within the table's folder.
    pub path: String,
    pub bytes: u64,
    pub partition: BTreeMap<String, Option<String>>,
}

fn json_of_parquet(file: File) -> std::result::Result<Vec<u8>, Box<dyn std::error::Error>> {
    let builder = ParquetRecordBatchReaderBuilder::try_new(file)?;
    let mask = ProjectionMask::columns(builder.parquet_schema(), COLUMNS);
    let mut writer = arrow_json::LineDelimitedWriter::new(Vec::new());
    for batch in builder.with_projection(mask).build()? {
        writer.write(&batch?)?;
    }
    writer.finish()?;
    Ok(writer.into_inner())
}

pub fn read(location: &FileLocation) -> Result<Vec<Action>> {
    let name = location.name();
    let mut file = location.open()?;
    let damaged = |cause: &dyn std::fmt::Display| {
        Error::failure(format!(
            "{name}, which is part of a Delta table's log, is truncated or damaged ({cause}). Restore it, or copy the table again."
        ))
    };
    let text = if name.ends_with(".parquet") {
        json_of_parquet(file).map_err(|cause| damaged(&cause))?
    } else {
        let mut text = Vec::new();
        file.read_to_end(&mut text).map_err(|cause| Error::reading(Path::new(&name), cause))?;
        text
    };
    if text.is_empty() && name.ends_with(".json") {
        return Err(damaged(&"it is empty"));
    }
    serde_json::Deserializer::from_slice(&text)
        .into_iter()
        .map(|action| action.map_err(|cause| damaged(&cause)))
        .collect()
}
