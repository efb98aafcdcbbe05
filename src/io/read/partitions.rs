//! Columns that are spelled in a file's path, as in `device=pump-7/part-0.parquet` or by `input.path_pattern`.

use std::path::{MAIN_SEPARATOR, Path};
use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray};
use arrow::datatypes::DataType;

use super::Column;
use crate::error::{Error, Result};
use crate::io::listing::InputFile;
use crate::io::template::Template;
use crate::io::text_values::{loose, plain_integer};

/// What Hive, Spark and pyarrow call a missing value.
const MISSING: &str = "__HIVE_DEFAULT_PARTITION__";

#[derive(Clone, Default)]
pub struct Partitions(Vec<(String, Option<String>)>);

impl Partitions {
    /// A column that the file has itself is taken from the file; of two folders, the inner counts.
    pub fn of(file: &InputFile, columns: &[Column], pattern: Option<&str>) -> Result<Self> {
        let decode = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
        let is_own = |name: &str| columns.iter().any(|column| loose(&column.name) == loose(name));
        let mut found: Vec<(String, Option<String>)> = Vec::new();
        let template = pattern.filter(|pattern| !pattern.is_empty()).map(Template::for_paths).transpose()?;
        if let Some(template) = template.filter(|template| !template.names().all(is_own)) {
            let whole = std::path::absolute(&file.name).ok().filter(|_| file.spooled.is_none());
            let path = whole
                .map_or_else(|| file.name.clone(), |whole| whole.display().to_string().replace(MAIN_SEPARATOR, "/"));
            let parts = template.split(&path).ok_or_else(|| {
                Error::failure(format!(
                    "the path of {} does not end as input.path_pattern `{}` says. Change the pattern, or leave the file out.",
                    file.name,
                    pattern.unwrap_or("")
                ))
            })?;
            found.extend(
                parts
                    .into_iter()
                    .filter(|(name, _)| !is_own(name))
                    .map(|(name, part)| (name.to_owned(), Some(part.to_owned()))),
            );
        }
        for (name, value) in
            Path::new(&file.name).iter().rev().skip(1).filter_map(|folder| folder.to_str()?.split_once('='))
        {
            let name = decode(name);
            if !name.is_empty() && !is_own(&name) && found.iter().all(|(other, _)| *other != name) {
                found.insert(0, (name, (value != MISSING).then(|| decode(value))));
            }
        }
        Ok(Self(found))
    }

    /// They are never taken for channels, though they may be numbers.
    pub fn columns(&self) -> impl Iterator<Item = Column> {
        self.0.iter().map(|(name, value)| {
            let of_value =
                |value: &String| if plain_integer(value).is_some() { DataType::Int64 } else { DataType::Utf8 };
            Column { data_type: value.as_ref().map_or(DataType::Null, of_value), ..Column::new(name, DataType::Utf8) }
        })
    }

    pub fn column(&self, place: usize, rows: usize) -> ArrayRef {
        Arc::new(std::iter::repeat_n(self.0[place].1.as_deref(), rows).collect::<StringArray>())
    }
}
