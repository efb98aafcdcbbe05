//! Reads one file, in whichever format its first bytes announce.

mod binary;
mod csv;
mod dialect;
mod infer;
mod partitions;
pub mod spool;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use arrow::array::RecordBatch;
use arrow::datatypes::DataType;

use super::connector::Connector;
use super::listing::InputFile;
use super::message::layout::Layout;
use super::message::{Message, Messages};
use super::rejects::{Flaw, Reject};
use crate::error::{Error, Result};
use partitions::Partitions;

/// The most columns that an input may have.
pub const MOST_COLUMNS: usize = 4096;

pub struct Table {
    pub file: InputFile,
    pub header: Header,
    pub rows: Option<u64>,
    format: Format,
    partitions: Partitions,
}

/// What must be known of a file or a stream to make sense of its rows.
#[derive(Clone)]
pub struct Header {
    pub name: String,
    pub columns: Vec<Column>,
    pub decimal_comma: bool,
}

impl Header {
    pub fn new(name: &str, columns: Vec<Column>) -> Self {
        Self { name: name.to_owned(), columns, decimal_comma: false }
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }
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
    Messages(Layout, Box<Connector>),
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
    /// Each row's message, and whether it is all of that; the rows that did not fit the stream's
    /// layout; and how many messages held nothing new.
    Messages { messages: Messages, rows: Vec<(usize, bool)>, flaws: BTreeMap<usize, Flaw>, skipped: u64 },
}

impl Origin {
    /// A row of a binary file or of a batch has no bytes of its own, so `spell` gives it some.
    pub fn reject(&self, row: usize, flaw: Flaw, spell: impl FnOnce() -> Vec<u8>) -> Reject {
        match self {
            Self::Rows(before) => {
                Reject { partition: None, position: before + row as u64 + 1, flaw, original: spell() }
            }
            Self::Lines { lines, text } => {
                Reject { partition: None, position: lines[row].0, flaw, original: text[lines[row].1.clone()].to_vec() }
            }
            Self::Messages { messages, rows, .. } => match (messages.get(rows[row].0), rows[row].1) {
                (message, true) => message.reject(flaw),
                (message, false) => Message { payload: &spell(), ..message }.reject(flaw),
            },
        }
    }

    pub fn flaws(&self) -> Option<&BTreeMap<usize, Flaw>> {
        if let Self::Messages { flaws, .. } = self { Some(flaws) } else { None }
    }
}

pub type Chunks = Box<dyn Iterator<Item = Result<Chunk>> + Send>;

impl Table {
    pub fn open(mut file: InputFile, connector: &Connector) -> Result<Self> {
        if let Some(layout) = file.layout.take() {
            let (header, partitions) = (Header::new(&file.name, layout.columns()), Partitions::default());
            return Ok(Self {
                file,
                header,
                rows: None,
                format: Format::Messages(layout, connector.clone().into()),
                partitions,
            });
        }
        let mut head = Vec::new();
        File::open(&file.path)
            .and_then(|opened| opened.take(8).read_to_end(&mut head))
            .map_err(|cause| Error::reading(&file.path, cause))?;
        let (format, (mut columns, rows)) = match binary::Format::detect(&file, &head)? {
            Some(format) => (Format::Binary(format), guarded(&file.name, || binary::describe(&file, format))?),
            None => {
                let dialect = dialect::Dialect::detect(&file, &connector.input)?;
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
        let decimal_comma = matches!(&format, Format::Csv(dialect) if dialect.decimal_comma);
        Ok(Self { header: Header { name: file.name.clone(), columns, decimal_comma }, file, rows, format, partitions })
    }

    /// With `only`, a format that can skip the other columns does.
    pub fn read(&self, only: Option<&[&str]>, batch_rows: usize) -> Result<Chunks> {
        let mut chunks = match &self.format {
            Format::Binary(format) => guarded(&self.file.name, || binary::read(&self.file, *format, only, batch_rows))?,
            Format::Csv(dialect) => csv::read(&self.file, dialect, batch_rows)?,
            Format::Messages(layout, connector) => spool::read(&self.file.path, layout, connector)?,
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
