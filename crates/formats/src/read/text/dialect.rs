//! Works out how a delimited file is written, from its first lines.

use std::collections::HashSet;
use std::ops::Range;

use super::encoding::BOM;
use super::shape::{CellKind, SampledRecord, TableShape};
use super::source::{LONGEST_ROW, NEVER_CLOSED, TOO_LONG, TextPosition};
use super::split::Separator;
use crate::read::limits::check_width;
use crate::settings::input::InputSettings;
use crate::table::header::{Ambiguity, Header};
use crate::values::text::loose;
use crate::values::units;
use undrift_core::error::{Error, Result};

/// In order of preference: commas also occur in numbers, and spaces in names. The last stands for a single column.
const SEPARATORS: [Separator; 8] = [
    Separator::Byte(b'\t'),
    Separator::Byte(b';'),
    Separator::Byte(b'|'),
    Separator::Byte(b','),
    Separator::Blanks { least: 1, joins_times: false },
    Separator::Blanks { least: 1, joins_times: true },
    Separator::Blanks { least: 2, joins_times: false },
    Separator::Byte(0),
];

#[derive(Clone)]
pub struct Dialect {
    pub separator: Separator,
    pub is_sheet: bool,
    /// The name of each of a line's fields, or an empty string.
    pub names: Vec<String>,
    /// The unit of each field, from the rows under the header.
    pub units: Vec<String>,
    /// The fields of the table that is read.
    pub fields: Range<usize>,
    /// A field that holds a value in nearly every row.
    pub key: Option<usize>,
    pub header_line: Option<u64>,
    /// Where the rows begin.
    pub start: TextPosition,
    /// The lines above the rows, which a logger may write again.
    pub preamble: HashSet<Vec<u8>>,
    /// The last line [was cut](super::last_line) within its last cell.
    pub is_cut: bool,
}

fn no_table(name: &str) -> Error {
    Error::failure(format!(
        "{name} holds no table. undrift reads CSV and its kin, JSON, xlsx, Parquet and Arrow IPC; for an unusual separator, set input.separator."
    ))
}

/// Excel's `sep=;` on the first line.
fn announced(text: &[u8]) -> Option<u8> {
    let text = text.strip_prefix(BOM).unwrap_or(text);
    match text.strip_prefix(b"\"").unwrap_or(text) {
        &[b's', b'e', b'p', b'=', separator, b'\r' | b'\n' | b'"', ..] => Some(separator),
        _ => None,
    }
}

fn best_shape(sample: &[u8], is_sheet: bool, settings: &InputSettings) -> Option<TableShape> {
    let known = if is_sheet { Some(b',') } else { settings.separator.map(|mark| mark as u8).or(announced(sample)) };
    let separators = match known {
        None => &SEPARATORS[..],
        Some(b' ') => &SEPARATORS[4..7],
        Some(byte) => &[Separator::Byte(byte)],
    };
    let occurs = |separator: &&Separator| !matches!(separator, Separator::Byte(byte @ 1..) if known.is_none() && !sample.contains(byte));
    let shape = |&separator: &Separator| TableShape::of(sample, separator, is_sheet, settings.header);
    let is_table = |shape: &TableShape| {
        let width = shape.header.map_or(shape.columns.len(), |header| shape.records[header].filled());
        let is_single = shape.separator == Separator::Byte(0) || known.is_some();
        (shape.digits > 0 || shape.header.is_some() && matches!(shape.separator, Separator::Byte(1..)))
            && (width > 1 || is_single && shape.digits > 0)
    };
    let mut shapes = Vec::from_iter(separators.iter().filter(occurs).map(shape).filter(is_table));
    // Cells may hold lists or notes with numbers between spaces, but those would leave the header unexplained.
    let is_spaced = |shape: &TableShape| matches!(shape.separator, Separator::Blanks { .. });
    if shapes
        .iter()
        .any(|shape| matches!(shape.separator, Separator::Byte(1..)) && shape.header.is_some() && shape.digits > 0)
    {
        shapes.retain(|shape| !is_spaced(shape) || shape.header.is_some());
    }
    let most = shapes.iter().map(|shape| shape.digits).max()?;
    shapes.into_iter().filter(|shape| 3 * shape.digits >= 2 * most).min_by_key(|shape| shape.header.is_none())
}

impl Dialect {
    /// Adds its questions and notes to the file's `header`.
    pub fn detect(sample: &[u8], is_sheet: bool, settings: &InputSettings, header: &mut Header) -> Result<Self> {
        let name = &header.name;
        if sample.iter().take(4096).skip_while(|&&byte| byte != 0).any(|byte| (1..8).contains(byte)) {
            return Err(no_table(name));
        }
        let Some(shape) = best_shape(sample, is_sheet, settings) else {
            let long = sample.split(|byte| b"\r\n".contains(byte)).position(|line| line.len() > LONGEST_ROW);
            return Err(long.map_or_else(
                || no_table(name),
                |at| Error::failure(format!("{name}:{}: {TOO_LONG}. Mend that line.", at + 1)),
            ));
        };
        if let Some(line) = settings.header.filter(|&line| line > 0 && shape.header.is_none()) {
            return Err(Error::failure(format!(
                "{name}:{line}: input.header names this line, which is empty or not among the first thousand. Count lines from 1."
            )));
        }
        let records = &shape.records;
        let below = shape.header.map_or(0, |header| header + 1);
        let is_row = |record: &SampledRecord| match shape.header {
            Some(_) => record.has_values() || shape.digits == 0,
            None => {
                record.has_values() && 2 * record.cells.len() > shape.columns.len() && !record.cells[0].starts_with('#')
            }
        };
        let first_row = (below..records.len()).find(|&at| is_row(&records[at])).unwrap_or(records.len());
        check_quotes(sample, &records[shape.header.unwrap_or(first_row)..records.len().min(first_row + 1)], name)?;
        let names = names(&shape, &records[first_row..], settings);
        check_width(name, names.len())?;
        // Loggers also give a row of descriptions, or of how each value was averaged.
        let known = |record: &&SampledRecord| record.cells.iter().filter(|cell| units::is_known(cell)).count();
        let row_of_units = records[below..first_row].iter().rev().max_by_key(known);
        let unit = |field: usize| {
            if shape.columns.get(field) != Some(&CellKind::Time) {
                return row_of_units.and_then(|record| record.cells.get(field)).cloned().unwrap_or_default();
            }
            let cells = records[below..first_row].iter().filter_map(|record| record.cells.get(field));
            Vec::from_iter(cells.map(String::as_str)).join(" ")
        };
        let start = match (records.get(first_row), records.last()) {
            (Some(row), _) => TextPosition { offset: row.bytes.start, line: row.line },
            (None, Some(last)) => TextPosition { offset: last.bytes.end, line: last.line },
            (None, None) => TextPosition { offset: 0, line: 1 },
        };
        let mut dialect = Self {
            separator: shape.separator,
            is_sheet,
            units: (0..names.len()).map(unit).collect(),
            fields: 0..names.len(),
            names,
            key: shape.key,
            header_line: shape.header.map(|header| records[header].line),
            start,
            is_cut: false,
            preamble: records[..first_row].iter().map(|record| sample[record.bytes.clone()].to_vec()).collect(),
        };
        header.ambiguities.extend(dialect.choose_table(&records[first_row..], name, settings.table)?);
        if settings.header.is_none() {
            header.ambiguities.extend(rows_above(&shape, name));
        }
        if dialect.header_line.is_none() && settings.names.is_empty() {
            let note = format!(
                "{name} has no header, so its columns are column_1, column_2 and so on; input.names names them."
            );
            header.notes.push(note);
        }
        Ok(dialect)
    }

    /// Tables that lie side by side are separated by an empty column, or begin with the same name.
    fn choose_table(&mut self, rows: &[SampledRecord], name: &str, asked: Option<usize>) -> Result<Option<Ambiguity>> {
        let is_gap =
            |field: usize| self.names[field].is_empty() && rows.iter().all(|row| row.kind(field) == CellKind::Empty);
        let mut tables: Vec<Range<usize>> = Vec::new();
        for field in self.fields.clone().filter(|&field| !is_gap(field)) {
            let repeats =
                |first: usize| !self.names[field].is_empty() && loose(&self.names[field]) == loose(&self.names[first]);
            match tables.last_mut().filter(|table| table.end == field && !repeats(table.start)) {
                Some(table) => table.end += 1,
                None => tables.push(field..field + 1),
            }
        }
        match asked {
            Some(0) => Ok(None),
            None if tables.len() < 2 || self.header_line.is_none() => Ok(None),
            _ => {
                let count = tables.len();
                self.fields = tables.get(asked.unwrap_or(1) - 1).cloned().ok_or_else(|| {
                    Error::failure(format!(
                        "{name} has {count} tables side by side. Give input.table one of their numbers."
                    ))
                })?;
                self.key = self.key.filter(|key| self.fields.contains(key));
                let question = || {
                    format!(
                        "{name}:{}: there are {count} tables side by side, the second from column {}. Set input.table to the number of one, or to 0 if they are one table.",
                        self.header_line.unwrap_or(1),
                        tables[1].start + 1
                    )
                };
                Ok(asked.is_none().then(|| Ambiguity::new("input.table=1", question())))
            }
        }
    }
}

/// The sample skips a line with an unclosed quote. Above the header it is a title, but below it a row would be lost.
fn check_quotes(sample: &[u8], records: &[SampledRecord], name: &str) -> Result<()> {
    for pair in records.windows(2) {
        let between = &sample[pair[0].bytes.end..pair[1].bytes.start];
        if let Some(quote) = memchr::memchr(b'"', between)
            && between.iter().any(u8::is_ascii_alphanumeric)
        {
            let line = pair[0].line + between[..quote].iter().filter(|&&byte| byte == b'\n').count() as u64;
            return Err(Error::failure(format!("{name}:{line}: {NEVER_CLOSED}. Mend that line.")));
        }
    }
    Ok(())
}

fn names(shape: &TableShape, rows: &[SampledRecord], settings: &InputSettings) -> Vec<String> {
    let widest = rows.iter().filter(|row| shape.fits(row)).map(SampledRecord::filled).max().unwrap_or(0);
    let mut names =
        shape.header.map_or_else(|| vec![String::new(); shape.columns.len()], |at| shape.records[at].cells.clone());
    // R writes no header cell for its column of row numbers.
    let counts_rows = || rows.iter().take(8).zip(1..).all(|(row, number)| row.cells[0] == number.to_string());
    if shape.columns.len() == names.len() + 1 && counts_rows() {
        names.insert(0, String::new());
    }
    while names.len() > widest && names.last().is_some_and(String::is_empty) {
        names.pop();
    }
    if let Some(first) = names.first_mut().filter(|first| first.len() > 1) {
        *first = first.trim_start_matches(['#', '\u{feff}']).trim_start().to_owned();
    }
    names.resize(names.len().max(settings.names.len()), String::new());
    names.iter_mut().zip(&settings.names).for_each(|(name, given)| name.clone_from(given));
    names
}

/// Asks if a line above the header looks like a row, because such lines are not read.
fn rows_above(shape: &TableShape, name: &str) -> Option<Ambiguity> {
    let header = shape.header?;
    let is_alike = |record: &&SampledRecord| {
        let is_keyed = shape.key.is_some_and(|key| shape.columns[key] == CellKind::Time) || record.kind(0).is_value();
        shape.fits(record)
            && is_keyed
            && record.filled() >= shape.columns.len()
            && (record.kind(0) != CellKind::Word || shape.columns.len() > 2)
    };
    let row = shape.records[..header].iter().find(is_alike)?.line;
    let line = shape.records[header].line;
    Some(Ambiguity::new(
        format!("input.header={line}"),
        format!(
            "{name}:{row}: this looks like a row, but the header seems to be on line {line}. Set input.header to the header's line, or to 0 if there is none."
        ),
    ))
}
