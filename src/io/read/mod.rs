//! Reads one file, in whichever format its first bytes announce.

mod binary;
mod csv;
mod dialect;
mod infer;
mod partitions;

use std::fs::File;
use std::io::Read;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use arrow::array::RecordBatch;
use arrow::datatypes::DataType;

use super::listing::InputFile;
use super::rejects::Reject;
use super::settings::InputSettings;
use crate::error::{Error, Result};
use partitions::Partitions;

/// The most columns that an input may have.
pub const MOST_COLUMNS: usize = 4096;

pub struct Table {
    pub file: InputFile,
    pub columns: Vec<Column>,
    pub rows: Option<u64>,
    format: Format,
    partitions: Partitions,
}

#[derive(Clone)]
pub struct Column {
    pub name: String,
    /// For CSV, the narrowest type that holds every cell.
    pub data_type: DataType,
    /// The type that holds most cells; it differs where a few cells of a CSV column are bad.
    pub mostly: DataType,
}

enum Format {
    Binary(binary::Format),
    Csv(dialect::Dialect),
}

/// Rows as the file has them. All columns of a CSV file are text.
pub struct Chunk {
    pub batch: RecordBatch,
    pub origin: Origin,
    /// Lines that are no rows.
    pub malformed: Vec<Reject>,
}

pub enum Origin {
    /// The batch follows this many rows.
    Rows(u64),
    /// Each row's line number, and where its bytes lie in `text`.
    Lines { lines: Vec<(u64, std::ops::Range<usize>)>, text: Vec<u8> },
}

impl Origin {
    /// The line of a text file, or else the row; both count from one.
    pub fn position(&self, row: usize) -> u64 {
        match self {
            Self::Rows(before) => before + row as u64 + 1,
            Self::Lines { lines, .. } => lines[row].0,
        }
    }
}

pub type Chunks = Box<dyn Iterator<Item = Result<Chunk>> + Send>;

impl Table {
    pub fn open(file: InputFile, settings: &InputSettings) -> Result<Self> {
        let mut head = Vec::new();
        File::open(&file.path)
            .and_then(|opened| opened.take(8).read_to_end(&mut head))
            .map_err(|cause| Error::reading(&file.path, cause))?;
        let (format, (mut columns, rows)) = match binary::Format::detect(&file, &head)? {
            Some(format) => (Format::Binary(format), guarded(&file.name, || binary::describe(&file, format))?),
            None => {
                let dialect = dialect::Dialect::detect(&file, settings)?;
                let described = infer::describe(&file, &dialect)?;
                (Format::Csv(dialect), described)
            }
        };
        let mut names = std::collections::HashSet::new();
        if let Some(Column { name, .. }) = columns.iter().find(|column| !names.insert(&column.name)) {
            return Err(Error::failure(format!("{} has two columns named `{name}`. Rename one of them.", file.name)));
        }
        check_width(&file, columns.len())?;
        let partitions = Partitions::of(Path::new(&file.name), &columns);
        columns.extend(partitions.columns());
        Ok(Self { file, columns, rows, format, partitions })
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn decimal_comma(&self) -> bool {
        matches!(&self.format, Format::Csv(dialect) if dialect.decimal_comma)
    }

    /// With `only`, a format that can skip the other columns does.
    pub fn read(&self, only: Option<&[&str]>, batch_rows: usize) -> Result<Chunks> {
        let mut chunks = match &self.format {
            Format::Binary(format) => guarded(&self.file.name, || binary::read(&self.file, *format, only, batch_rows))?,
            Format::Csv(dialect) => csv::read(&self.file, dialect, batch_rows)?,
        };
        let (name, partitions) = (self.file.name.clone(), self.partitions.clone());
        let chunks = std::iter::from_fn(move || guarded(&name, || chunks.next().transpose()).transpose());
        Ok(Box::new(
            chunks.map(move |chunk| {
                chunk.and_then(|chunk| Ok(Chunk { batch: partitions.add_to(chunk.batch)?, ..chunk }))
            }),
        ))
    }
}

fn check_width(file: &InputFile, columns: usize) -> Result<()> {
    if columns > MOST_COLUMNS {
        return Err(Error::failure(format!(
            "{} has {columns} columns, and the limit is {MOST_COLUMNS}. Leave out those that are not needed.",
            file.name
        )));
    }
    Ok(())
}

/// The decoders panic on some damaged files.
fn guarded<T>(name: &str, read: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| Err(binary::damaged(name, "its contents make no sense")))
}
