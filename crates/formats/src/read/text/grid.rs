//! Some rows of a text file as cells, whatever its syntax.

use std::sync::Arc;

use arrow_array::builder::{BinaryBuilder, Float64Builder};
use arrow_array::{ArrayRef, StringArray};

use crate::read::chunk::RowLine;
use crate::table::rejects::{Reject, RejectReason};
use crate::values::text::number;
use undrift_core::error::Result;

pub const MOST_CELLS: usize = 1 << 20;

/// The range of a cell in [`Cells::bytes`]. The default is an empty cell.
#[derive(Clone, Copy, Default)]
pub struct CellSpan {
    pub from: u32,
    pub until: u32,
}

#[derive(Default)]
pub struct Cells {
    pub spans: Vec<CellSpan>,
    /// The cells' contents, without quotes and escapes.
    pub bytes: Vec<u8>,
}

impl Cells {
    pub fn store(&mut self, cell: &[u8]) -> CellSpan {
        let from = self.bytes.len() as u32;
        self.bytes.extend_from_slice(cell);
        CellSpan { from, until: self.bytes.len() as u32 }
    }

    #[inline(always)]
    pub fn get(&self, span: CellSpan) -> &[u8] {
        &self.bytes[span.from as usize..span.until as usize]
    }
}

#[derive(Default)]
pub struct CellGrid {
    /// The block of the file that the rows are in.
    pub text: Vec<u8>,
    /// Row after row, each of `width` cells, all of them UTF-8.
    pub cells: Cells,
    pub width: usize,
    pub lines: Vec<RowLine>,
    pub malformed: Vec<Reject>,
    pub short_rows: u64,
    /// For JSON, the names of all the columns so far.
    pub names: Vec<String>,
}

impl CellGrid {
    pub fn reject(&mut self, line: u64, reason: RejectReason, original: &[u8]) {
        self.malformed.push(Reject { partition: None, position: line, reason, original: original.to_vec() });
    }

    #[inline(always)]
    pub fn column(&self, place: usize) -> impl Iterator<Item = &[u8]> {
        let rows = self.cells.spans.chunks_exact(self.width.max(1));
        rows.map(move |row| row.get(place).map_or(&[][..], |&span| self.cells.get(span)))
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
