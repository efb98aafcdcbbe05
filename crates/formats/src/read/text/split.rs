//! Splits one record of delimited text into cells.
//!
//! `csv_core` splits the records that follow RFC 4180. It would misread the others without an error, so a lenient
//! splitter takes those: cells between runs of blanks, padding before a quote, and stray or unclosed quotes.

use csv_core::{ReadRecordResult, Reader, ReaderBuilder};
use memchr::{memchr, memchr_iter, memchr2};

use super::grid::{CellSpan, Cells};
use crate::read::limits::MOST_COLUMNS;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Separator {
    Byte(u8),
    /// A run of at least `least` blanks. With `joins_times`, a time of day belongs to the date before it.
    Blanks {
        least: usize,
        joins_times: bool,
    },
}

pub enum SplitResult {
    /// The record ends at `end`, the next one begins at `next`, and its quoted cells hold `breaks` line ends.
    Record {
        end: usize,
        next: usize,
        breaks: u64,
    },
    /// The text ends before the record does.
    Unfinished,
    NeverClosed,
}

pub struct Splitter {
    separator: Separator,
    reader: Reader,
    /// The reader's output: one record's cells, and where each ends. A larger record is split leniently.
    output: Vec<u8>,
    ends: Vec<usize>,
}

impl Splitter {
    pub fn new(separator: Separator) -> Self {
        let delimiter = if let Separator::Byte(byte) = separator { byte } else { b' ' };
        let reader = ReaderBuilder::new().delimiter(delimiter).build();
        Self { separator, reader, output: vec![0; 1 << 17], ends: vec![0; MOST_COLUMNS] }
    }

    /// Adds the cells of the record at `from`. If the text `is_last`, the file ends with it.
    pub fn split(&mut self, text: &[u8], from: usize, is_last: bool, cells: &mut Cells) -> SplitResult {
        // The reader would skip an empty line without counting it, and drop a byte-order mark.
        if let Separator::Byte(separator) = self.separator
            && !matches!(text[from..], [b'\n' | b'\r', ..] | [0xef, 0xbb, 0xbf, ..])
        {
            self.reader.reset();
            let (result, read, written, count) =
                self.reader.read_record(&text[from..], &mut self.output, &mut self.ends);
            if result == ReadRecordResult::Record && has_regular_quotes(&text[from..from + read - 1], separator) {
                let base = cells.store(&self.output[..written]).from;
                let mut start = base;
                for until in self.ends[..count].iter().map(|&end| base + end as u32) {
                    push_trimmed(cells, CellSpan { from: std::mem::replace(&mut start, until), until });
                }
                let end = from + read - 1;
                return ended(text, end, self.reader.line() - 1 - u64::from(text[end] == b'\n'), is_last);
            }
        }
        self.separator.split_leniently(text, from, is_last, cells)
    }
}

/// Whether each opening quote begins a cell and each closing quote ends one, unless it is doubled.
fn has_regular_quotes(record: &[u8], separator: u8) -> bool {
    memchr_iter(b'"', record).enumerate().all(|(count, at)| {
        let outside = if count % 2 == 0 { record[..at].last() } else { record.get(at + 1) };
        outside.is_none_or(|&byte| byte == separator || byte == b'"')
    })
}

#[inline(always)]
fn push_trimmed(cells: &mut Cells, mut span: CellSpan) {
    while span.from < span.until && cells.bytes[span.from as usize] <= b' ' {
        span.from += 1;
    }
    while span.from < span.until && cells.bytes[span.until as usize - 1] <= b' ' {
        span.until -= 1;
    }
    cells.spans.push(span);
}

fn is_line_end(byte: u8) -> bool {
    byte == b'\n' || byte == b'\r'
}

fn ended(text: &[u8], end: usize, breaks: u64, is_last: bool) -> SplitResult {
    match text[end..] {
        [] | [b'\r'] if !is_last => SplitResult::Unfinished,
        [] => SplitResult::Record { end, next: end, breaks },
        [b'\r', b'\n', ..] => SplitResult::Record { end, next: end + 2, breaks },
        // Python's csv module on Windows writes this.
        [b'\r', b'\r', b'\n', ..] => SplitResult::Record { end, next: end + 3, breaks },
        _ => SplitResult::Record { end, next: end + 1, breaks },
    }
}

impl Separator {
    fn is_padding(self, byte: u8) -> bool {
        (byte == b' ' || byte == b'\t') && self != Self::Byte(byte)
    }

    /// Whether a cell that began at `from` ends at `at`.
    fn ends_cell(self, text: &[u8], from: usize, at: usize) -> bool {
        match (text.get(at).filter(|&&byte| !is_line_end(byte)), self) {
            (None, _) => true,
            (Some(&byte), Self::Byte(separator)) => byte == separator,
            (Some(&byte), Self::Blanks { least, joins_times }) => {
                let is_clock = matches!(text[at + 1..], [b'0'..=b'9', b':', ..] | [b'0'..=b'9', _, b':', ..]);
                let is_joined = joins_times && is_clock && at - from <= 11 && !text[from..at].contains(&b':');
                byte == b'\t' || !is_joined && text[at..].iter().take(least).all(|&byte| self.is_padding(byte))
            }
        }
    }

    fn split_leniently(self, text: &[u8], mut at: usize, is_last: bool, cells: &mut Cells) -> SplitResult {
        let past_padding = |at: usize| at + text[at..].iter().take_while(|&&byte| self.is_padding(byte)).count();
        let mut breaks = 0;
        loop {
            at = past_padding(at);
            let mut quoted = None;
            if text.get(at) == Some(&b'"') {
                let Some(close) = closing_quote(text, at + 1).filter(|close| is_last || close + 1 < text.len()) else {
                    return if is_last { SplitResult::NeverClosed } else { SplitResult::Unfinished };
                };
                let inside = &text[at + 1..close];
                // A quote with more after it on the same line, as in `"5" pipe`, is part of an unquoted cell.
                if self.ends_cell(text, at, close + 1) || self.ends_cell(text, at, past_padding(close + 1)) {
                    quoted = Some(inside);
                } else if memchr2(b'\n', b'\r', inside).is_some() {
                    return SplitResult::NeverClosed;
                }
            }
            let (span, end) = if let Some(inside) = quoted {
                breaks += memchr_iter(b'\n', inside).count() as u64;
                (store_unescaped(cells, inside), at + inside.len() + 2)
            } else {
                let end = (at..text.len()).find(|&end| self.ends_cell(text, at, end)).unwrap_or(text.len());
                (cells.store(&text[at..end]), end)
            };
            push_trimmed(cells, span);
            at = past_padding(end);
            if text.get(at).is_none_or(|&byte| is_line_end(byte)) {
                return ended(text, at, breaks, is_last);
            }
            at += usize::from(matches!(self, Self::Byte(_)));
        }
    }
}

fn closing_quote(text: &[u8], mut from: usize) -> Option<usize> {
    loop {
        let quote = from + memchr(b'"', &text[from..])?;
        if text.get(quote + 1) != Some(&b'"') {
            return Some(quote);
        }
        from = quote + 2;
    }
}

/// Quotes inside a quoted cell come in pairs, so every other piece is just the second quote of a pair.
fn store_unescaped(cells: &mut Cells, inside: &[u8]) -> CellSpan {
    let from = cells.bytes.len() as u32;
    cells.bytes.extend(inside.split_inclusive(|&byte| byte == b'"').step_by(2).flatten());
    CellSpan { from, until: cells.bytes.len() as u32 }
}

impl std::fmt::Display for Separator {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Byte(b',') => "commas".fmt(formatter),
            Self::Byte(b';') => "semicolons".fmt(formatter),
            Self::Byte(b'\t') => "tabs".fmt(formatter),
            Self::Byte(0) => "line ends".fmt(formatter),
            &Self::Byte(other) => write!(formatter, "`{}`", char::from(other)),
            Self::Blanks { .. } => "spaces".fmt(formatter),
        }
    }
}
