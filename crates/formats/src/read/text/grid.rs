//! Some rows of a text file as cells, whatever its syntax.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryBuilder, Float64Builder, StringArray};

use crate::read::unpack::FileContents;
use crate::rejects::{Reject, RejectReason};
use crate::text_values::number;
use undrift_core::error::{Error, Result};

pub const LONGEST_ROW: usize = 1 << 20;
/// Small enough for the processor's cache, since each column is a pass over it.
const BLOCK_BYTES: usize = 1 << 19;
pub const MOST_CELLS: usize = 1 << 20;

/// Where a cell's bytes begin and end. Those of a cell that had to be unescaped are [kept](Cells::keep) apart.
pub type CellSpan = [u32; 2];
const APART: u32 = 1 << 30;

#[derive(Default)]
pub struct Cells {
    pub spans: Vec<CellSpan>,
    apart: Vec<u8>,
}

impl Cells {
    pub fn keep(&mut self, bytes: &[u8]) -> CellSpan {
        self.apart.extend_from_slice(bytes);
        [self.apart.len() - bytes.len(), self.apart.len()].map(|at| at as u32 + APART)
    }

    #[inline(always)]
    pub fn bytes<'a>(&'a self, text: &'a [u8], [from, until]: CellSpan) -> &'a [u8] {
        if from < APART {
            &text[from as usize..until as usize]
        } else {
            &self.apart[(from - APART) as usize..(until - APART) as usize]
        }
    }
}

#[derive(Default)]
pub struct CellGrid {
    pub text: Vec<u8>,
    /// Row after row, each of `width` cells, all of them UTF-8.
    pub cells: Cells,
    pub width: usize,
    /// Each row's line number, and where it lies in `text`.
    pub lines: Vec<(u64, Range<usize>)>,
    pub malformed: Vec<Reject>,
    pub short_rows: u64,
}

impl CellGrid {
    pub fn reject(&mut self, line: u64, flaw: RejectReason, original: &[u8]) {
        self.malformed.push(Reject { partition: None, position: line, flaw, original: original.to_vec() });
    }

    #[inline(always)]
    pub fn column(&self, place: usize) -> impl Iterator<Item = &[u8]> {
        let spans = self.cells.spans.chunks_exact(self.width.max(1));
        spans.map(move |row| row.get(place).map_or(&[][..], |&span| self.cells.bytes(&self.text, span)))
    }

    pub fn texts(&self, place: usize) -> Result<ArrayRef> {
        let mut texts = BinaryBuilder::with_capacity(self.lines.len(), 16 * self.lines.len());
        self.column(place).for_each(|cell| texts.append_option((!cell.is_empty()).then_some(cell)));
        Ok(Arc::new(StringArray::try_from_binary(texts.finish())?))
    }

    /// `None` unless each cell is a number or empty.
    pub fn numbers(&self, place: usize, decimal_comma: bool) -> Option<ArrayRef> {
        let mut numbers = Float64Builder::with_capacity(self.lines.len());
        for cell in self.column(place) {
            let value = match cell {
                [] => None,
                _ if decimal_comma => Some(number(str::from_utf8(cell).ok()?, true)?),
                _ => Some(fast_float2::parse(cell).ok()?),
            };
            if value.is_some_and(f64::is_nan) {
                return None;
            }
            numbers.append_option(value);
        }
        Some(Arc::new(numbers.finish()))
    }
}

/// A file's text, a block at a time.
pub struct TextBlocks {
    pub name: String,
    file: File,
    rest: Vec<u8>,
    pub has_ended: bool,
}

impl TextBlocks {
    pub fn open(contents: &FileContents, name: &str, from: usize) -> Result<Self> {
        let mut file = contents.open()?;
        file.seek(SeekFrom::Start(from as u64)).map_err(|cause| Error::reading(&contents.path, cause))?;
        Ok(Self { name: name.to_owned(), file, rest: Vec::new(), has_ended: false })
    }

    /// What was left over and some more. `line` is the one that it begins on.
    pub fn next(&mut self, line: u64, is_stuck: bool) -> Result<Vec<u8>> {
        let mut text = std::mem::take(&mut self.rest);
        if is_stuck && text.len() > LONGEST_ROW {
            return Err(self.broken(line, TOO_LONG));
        }
        if !self.has_ended && (is_stuck || text.len() < BLOCK_BYTES) {
            text.reserve(BLOCK_BYTES);
            let count = (&mut self.file).take(BLOCK_BYTES as u64).read_to_end(&mut text);
            self.has_ended = count.map_err(|cause| Error::reading(self.name.as_ref(), cause))? < BLOCK_BYTES;
        }
        Ok(text)
    }

    pub fn leave(&mut self, rest: &[u8]) {
        self.rest = rest.to_vec();
    }

    pub fn broken(&self, line: u64, cause: &str) -> Error {
        Error::failure(format!("{}:{line}: {cause}. Mend that line.", self.name))
    }
}

pub const NEVER_CLOSED: &str = "a quote is opened and never closed";
pub const TOO_LONG: &str = "the row is longer than the limit of 1 MiB, or has a quote that is never closed";
