//! Reads one file, in whichever format its first bytes announce.

mod binary;
mod int96;
pub mod local;
mod partitions;
pub mod spool;
#[cfg(test)]
mod tests;
mod text;
mod unpack;
mod xlsx;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Field, Schema};

use crate::context::IoContext;
use crate::header::{Ambiguity, Column, Header};
use crate::message::layout::StreamLayout;
use crate::message::{Message, Messages};
use crate::rejects::{Reject, RejectReason};
use local::LocalFile;
use partitions::PathColumns;
use text::TextFile;
use undrift_core::error::{Error, Result};
use undrift_core::text::listed;
use unpack::{FileContents, UnpackLimit};

/// The most columns that an input may have.
pub const MOST_COLUMNS: usize = 4096;

pub struct InputTable {
    pub file: LocalFile,
    pub header: Header,
    pub rows: Option<u64>,
    format: InputFormat,
    partitions: PathColumns,
}

enum InputFormat {
    Binary(binary::BinaryFormat, FileContents),
    Text(Box<TextFile>),
    Messages(StreamLayout, Box<IoContext>),
}

/// How a column of a text file is wanted. Other formats have their own types.
#[derive(Clone, Copy, PartialEq)]
pub enum Projection {
    Nothing,
    AsWritten,
    /// As written, and the rest of each line is not looked at.
    Skim,
    /// As floats, in the chunks where it holds nothing else.
    Numbers,
}

/// Rows as the file has them.
pub struct Chunk {
    pub batch: RecordBatch,
    pub origin: ChunkOrigin,
    /// What is known to be wrong with some rows.
    pub flaws: BTreeMap<usize, RejectReason>,
    /// Lines that are no rows.
    pub malformed: Vec<Reject>,
}

pub enum ChunkOrigin {
    /// The batch follows this many rows.
    Rows(u64),
    /// Each row's line number, and where its bytes lie in `text`.
    Lines { lines: Vec<(u64, std::ops::Range<usize>)>, text: Vec<u8> },
    /// Each row's message, and whether it is all of that; and how many messages held nothing new.
    Messages { messages: Messages, rows: Vec<(usize, bool)>, skipped: u64 },
}

impl ChunkOrigin {
    /// A row of a binary file or of a batch has no bytes of its own, so `spell` gives it some.
    pub fn reject(&self, row: usize, flaw: RejectReason, spell: impl FnOnce() -> Vec<u8>) -> Reject {
        match self {
            Self::Rows(_) => Reject { partition: None, position: self.position(row), flaw, original: spell() },
            Self::Lines { lines, text } => {
                Reject { partition: None, position: lines[row].0, flaw, original: text[lines[row].1.clone()].to_vec() }
            }
            Self::Messages { messages, rows, .. } => match (messages.get(rows[row].0), rows[row].1) {
                (message, true) => message.reject(flaw),
                (message, false) => Message { payload: &spell(), ..message }.reject(flaw),
            },
        }
    }

    pub fn position(&self, row: usize) -> u64 {
        match self {
            Self::Rows(before) => before + row as u64 + 1,
            Self::Lines { lines, .. } => lines[row].0,
            Self::Messages { messages, rows, .. } => messages.get(rows[row].0).envelope.offset as u64,
        }
    }
}

pub type Chunks = Box<dyn Iterator<Item = Result<Chunk>> + Send>;

impl InputTable {
    pub fn open(mut file: LocalFile, connector: &IoContext) -> Result<Self> {
        if let Some(layout) = file.layout.take() {
            let (header, partitions) = (Header::new(&file.name, layout.columns()), PathColumns::default());
            return Ok(Self {
                file,
                header,
                rows: None,
                format: InputFormat::Messages(layout, connector.clone().into()),
                partitions,
            });
        }
        let (format, mut header, rows) = guarded(&file.name, || describe(&file, connector))?;
        let mut names = std::collections::HashSet::new();
        if let Some(Column { name, .. }) = header.columns.iter().find(|column| !names.insert(&column.name)) {
            return Err(Error::failure(format!("{} has two columns named `{name}`. Rename one of them.", file.name)));
        }
        check_width(&file.name, header.columns.len())?;
        let partitions = PathColumns::of(&file, &header.columns, connector.input.path_pattern.as_deref())?;
        header.columns.extend(partitions.columns());
        Ok(Self { header, file, rows, format, partitions })
    }

    /// In words.
    pub fn format(&self) -> &str {
        match &self.format {
            InputFormat::Binary(binary::BinaryFormat::Parquet, _) => "Parquet",
            InputFormat::Binary(..) => "Arrow IPC",
            InputFormat::Text(text) => &text.description,
            InputFormat::Messages(..) => "a stream of messages",
        }
    }

    /// The columns that are wished for, under the header's names.
    pub fn read(&self, wish: impl Fn(&str) -> Projection, batch_rows: usize) -> Result<Chunks> {
        let columns = &self.header.columns;
        let wishes = Vec::from_iter(columns.iter().map(|column| wish(&column.name)));
        let own = columns.len() - self.partitions.columns().count();
        let (name, partitions) = (self.file.name.clone(), self.partitions.clone());
        let mut chunks = match &self.format {
            InputFormat::Binary(format, contents) => {
                guarded(&name, || binary::read(contents, &name, *format, &wishes[..own], batch_rows))?
            }
            InputFormat::Text(text) => text.read(columns, &wishes[..own], batch_rows)?,
            InputFormat::Messages(layout, connector) => spool::read(&self.file.path, layout, connector)?,
        };
        let wanted = Vec::from_iter((0..columns.len()).filter(|&place| wishes[place] != Projection::Nothing));
        let names = Vec::from_iter(wanted.iter().map(|&place| columns[place].name.clone()));
        let complete = move |chunk: Chunk| {
            undrift_runtime::interrupt::point();
            let (given, rows) = (chunk.batch.columns(), chunk.batch.num_rows());
            // Some formats cannot leave columns out.
            let column = |(at, &place): (usize, &usize)| match place.checked_sub(own) {
                Some(partition) => partitions.column(partition, rows),
                None => given[if given.len() == own { place } else { at }].clone(),
            };
            let cells = Vec::from_iter(wanted.iter().enumerate().map(column));
            let fields =
                names.iter().zip(&cells).map(|(name, cells)| Field::new(name, cells.data_type().clone(), true));
            let (schema, options) =
                (Schema::new(Vec::from_iter(fields)), RecordBatchOptions::new().with_row_count(Some(rows)));
            Ok(Chunk { batch: RecordBatch::try_new_with_options(Arc::new(schema), cells, &options)?, ..chunk })
        };
        let chunks = std::iter::from_fn(move || guarded(&name, || chunks.next().transpose()).transpose());
        Ok(Box::new(chunks.map(move |chunk| complete(chunk?))))
    }

    /// For a quick look: a line with too many fields may pass for a row.
    pub fn skim(&self, names: &[impl AsRef<str>], batch_rows: usize) -> Result<Chunks> {
        self.read(
            |name| {
                if names.iter().any(|wanted| wanted.as_ref() == name) { Projection::Skim } else { Projection::Nothing }
            },
            batch_rows,
        )
    }
}

fn describe(file: &LocalFile, connector: &IoContext) -> Result<(InputFormat, Header, Option<u64>)> {
    let (name, limit) = (&file.name, UnpackLimit::of(&file.path, &connector.input));
    let contents = FileContents::at(&file.path).unpacked(name, limit)?;
    let head = contents.head(8)?;
    if let Some(format) = binary::BinaryFormat::detect(name, &head)? {
        let (columns, rows) = binary::describe(&contents, file, format)?;
        return Ok((InputFormat::Binary(format, contents), Header::new(name, columns), rows));
    }
    let (text, header, rows) = if head.starts_with(b"PK\x03\x04") {
        let sheet = xlsx::read(&contents, name, limit, &connector.input)?;
        let (text, mut header, rows) = TextFile::open(sheet.contents, name, Some(&sheet.name), connector)?;
        let question = format!(
            "{name} has data in the sheets {} and {}. Name one with input.sheet.",
            sheet.name,
            listed(&sheet.rivals)
        );
        header.doubts.extend(
            (!sheet.rivals.is_empty()).then(|| Ambiguity::new(format!("input.sheet={}", sheet.name), question)),
        );
        (text, header, rows)
    } else {
        TextFile::open(contents, name, None, connector)?
    };
    Ok((InputFormat::Text(text.into()), header, Some(rows)))
}

pub fn check_width(name: &str, columns: usize) -> Result<()> {
    if columns > MOST_COLUMNS {
        return Err(Error::failure(format!(
            "{name} has too many columns: the limit is {MOST_COLUMNS}. Leave out those that are not needed."
        )));
    }
    Ok(())
}

/// The decoders panic on some damaged files.
fn guarded<T>(name: &str, read: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| Err(binary::damaged(name, "its contents make no sense")))
}
