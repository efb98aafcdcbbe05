//! Splits a CSV file into rows of text, and keeps each row's bytes in case it is rejected.

use std::io::{self, Read};
use std::sync::Arc;

use ::csv::{ByteRecord, Reader};
use arrow::array::{ArrayRef, RecordBatch, StringBuilder};

use super::dialect::{Dialect, filled, records};
use super::{Chunk, Chunks, Origin};
use crate::error::{Error, Result};
use crate::io::listing::InputFile;
use crate::io::rejects::{Flaw, Reject};

pub const LONGEST_ROW: usize = 1 << 20;
/// A chunk ends early once its text is this long.
const LONGEST_CHUNK: usize = 16 << 20;

/// Remembers what has been read through it.
struct Tee<R> {
    inner: R,
    kept: Vec<u8>,
    /// The bytes that came before `kept`.
    dropped: u64,
    /// Where the current row starts in `kept`.
    row_start: usize,
}

impl<R: Read> Read for Tee<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.kept.len() - self.row_start > LONGEST_ROW {
            return Err(io::Error::other(
                "the row is longer than the limit of 1 MiB, or has a quote that is never closed",
            ));
        }
        let count = self.inner.read(buffer)?;
        self.kept.extend_from_slice(&buffer[..count]);
        Ok(count)
    }
}

struct Rows<R> {
    reader: Reader<Tee<R>>,
    name: String,
    dialect: Dialect,
    records: usize,
    /// The line on which the next record's bytes start.
    line: u64,
}

pub fn read(file: &InputFile, dialect: &Dialect, batch_rows: usize) -> Result<Chunks> {
    let tee = Tee { inner: dialect.text(file)?, kept: Vec::new(), dropped: 0, row_start: 0 };
    let mut rows = Rows {
        reader: records(tee, dialect.separator),
        name: file.name.clone(),
        dialect: dialect.clone(),
        records: 0,
        line: 1,
    };
    Ok(Box::new(std::iter::from_fn(move || rows.chunk(batch_rows).transpose())))
}

/// The csv crate forgives stray quotes, and so joins all the lines between two of them. A field
/// that truly spans lines has its closing quote just before a separator or the row's end.
fn is_well_quoted(row: &[u8], separator: u8) -> bool {
    let pieces: Vec<&[u8]> = row.split(|&byte| byte == b'"').collect();
    let mut after_closing = pieces.iter().skip(2).step_by(2);
    pieces.len() % 2 == 1 && after_closing.all(|piece| piece.first().is_none_or(|&byte| byte == separator))
}

impl<R: Read> Rows<R> {
    /// The next record's line, and its bytes' place, without line ends.
    fn next(&mut self, record: &mut ByteRecord) -> Result<Option<(u64, std::ops::Range<usize>)>> {
        let broken = |line: u64, cause: &dyn std::fmt::Display| {
            Error::failure(format!("{}:{line}: {cause}. Mend that line.", self.name))
        };
        if !self.reader.read_byte_record(record).map_err(|cause| broken(self.line, &cause))? {
            return Ok(None);
        }
        let end = (self.reader.position().byte() - self.reader.get_ref().dropped) as usize;
        let tee = self.reader.get_mut();
        let start = std::mem::replace(&mut tee.row_start, end);
        let is_end = |byte: &&u8| matches!(byte, b'\r' | b'\n');
        let breaks = |bytes: &[u8]| bytes.iter().filter(|&&byte| byte == b'\n').count() as u64;
        let bytes = &tee.kept[start..end];
        let (before, after) = (bytes.iter().take_while(is_end).count(), bytes.iter().rev().take_while(is_end).count());
        let (line, inside) = (self.line + breaks(&bytes[..before]), &bytes[before..bytes.len() - after]);
        if breaks(inside) > 0 && !is_well_quoted(inside, self.dialect.separator) {
            return Err(broken(line, &"a quote is opened and never closed"));
        }
        self.line += breaks(bytes);
        self.records += 1;
        Ok(Some((line, start + before..end - after)))
    }

    fn chunk(&mut self, batch_rows: usize) -> Result<Option<Chunk>> {
        let width = self.dialect.names.len();
        let mut columns: Vec<StringBuilder> = (0..width).map(|_| StringBuilder::new()).collect();
        let (mut record, mut lines, mut malformed) = (ByteRecord::new(), Vec::new(), Vec::new());
        while lines.len() + malformed.len() < batch_rows && self.reader.get_ref().row_start < LONGEST_CHUNK {
            let Some((line, place)) = self.next(&mut record)? else { break };
            if self.records <= self.dialect.preamble || filled(&record) == 0 {
                continue;
            }
            let cells: std::result::Result<Vec<&str>, _> =
                record.iter().take(width).map(|cell| str::from_utf8(cell).map(str::trim)).collect();
            let flaw = match cells {
                Err(_) => "the line is not UTF-8 text (see input.encoding)".to_owned(),
                Ok(_) if record.len() < width => format!("the line has fewer than the header's {width} fields"),
                Ok(_) if filled(&record) > width => format!("the line has more than the header's {width} fields"),
                Ok(cells) if cells == self.dialect.names => "the line repeats the header".to_owned(),
                Ok(cells) => {
                    columns
                        .iter_mut()
                        .zip(cells)
                        .for_each(|(column, cell)| column.append_option((!cell.is_empty()).then_some(cell)));
                    lines.push((line, place));
                    continue;
                }
            };
            malformed.push(Reject {
                partition: None,
                position: line,
                flaw: Flaw { kind: flaw, value: None },
                original: self.reader.get_ref().kept[place].to_vec(),
            });
        }
        let tee = self.reader.get_mut();
        if tee.row_start == 0 {
            return Ok(None);
        }
        let ahead = tee.kept.split_off(tee.row_start);
        let text = std::mem::replace(&mut tee.kept, ahead);
        (tee.dropped, tee.row_start) = (tee.dropped + text.len() as u64, 0);
        let columns = self
            .dialect
            .names
            .iter()
            .zip(columns)
            .map(|(name, mut column)| (name, Arc::new(column.finish()) as ArrayRef));
        Ok(Some(Chunk {
            batch: RecordBatch::try_from_iter(columns)?,
            origin: Origin::Lines { lines, text },
            malformed,
        }))
    }
}
