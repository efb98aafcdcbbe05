//! Columns that are spelled in a file's path, as in `device=pump-7/part-0.parquet`.

use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::DataType;

use super::Column;
use crate::error::Result;
use crate::io::text_values::plain_integer;

/// What Hive, Spark and pyarrow call a missing value.
const MISSING: &str = "__HIVE_DEFAULT_PARTITION__";

#[derive(Clone, Default)]
pub struct Partitions(Vec<(String, Option<String>)>);

impl Partitions {
    /// A column that the file has itself is taken from the file; of two folders, the inner counts.
    pub fn of(path: &Path, columns: &[Column]) -> Self {
        let decode = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
        let mut found: Vec<(String, Option<String>)> = Vec::new();
        for (name, value) in path.iter().rev().skip(1).filter_map(|folder| folder.to_str()?.split_once('=')) {
            let name = decode(name);
            if !name.is_empty()
                && columns
                    .iter()
                    .map(|column| &column.name)
                    .chain(found.iter().map(|other| &other.0))
                    .all(|other| *other != name)
            {
                found.insert(0, (name, (value != MISSING).then(|| decode(value))));
            }
        }
        Self(found)
    }

    /// They are never taken for channels, though they may be numbers.
    pub fn columns(&self) -> impl Iterator<Item = Column> {
        self.0.iter().map(|(name, value)| {
            let of_value =
                |value: &String| if plain_integer(value).is_some() { DataType::Int64 } else { DataType::Utf8 };
            Column {
                name: name.clone(),
                data_type: value.as_ref().map_or(DataType::Null, of_value),
                mostly: DataType::Utf8,
            }
        })
    }

    pub fn add_to(&self, batch: RecordBatch) -> Result<RecordBatch> {
        if self.0.is_empty() {
            return Ok(batch);
        }
        let repeated = |value: &Option<String>| {
            Arc::new(std::iter::repeat_n(value.as_deref(), batch.num_rows()).collect::<StringArray>()) as ArrayRef
        };
        let own = batch.schema_ref().fields().iter().map(|field| field.name()).zip(batch.columns().iter().cloned());
        Ok(RecordBatch::try_from_iter(own.chain(self.0.iter().map(|(name, value)| (name, repeated(value)))))?)
    }
}
