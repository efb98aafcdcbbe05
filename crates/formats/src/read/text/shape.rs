//! Finds the header and the rows among the first records of a file.
//!
//! Most records are rows, so they show which columns hold values. A record *fits* if it has values
//! there. The header is the best of the wide records that do not fit, above the first run that does.

use std::collections::HashSet;

use super::encoding::BOM;
use super::grid::Cells;
use super::source::SAMPLE_BYTES;
use super::split::{Separator, SplitResult, Splitter};
use crate::read::limits::MOST_COLUMNS;
use crate::time::spelling::is_date_or_time;
use crate::values::text::{is_missing, loose, number, stands_for_nothing, words};

const MOST_RECORDS: usize = 1000;
const MOST_SAMPLED_CELLS: usize = 1 << 15;
const UNITS: &str = "s ms us µs sec min h hz v mv a ma w kw mw wh kwh k c degc degf deg pa hpa kpa bar mbar psi m mm cm \
    km kg g l n nm rpm ppm % unit units";

#[derive(Clone, Copy, PartialEq)]
pub enum CellKind {
    Empty,
    /// `NA` and its like.
    Missing,
    Number,
    Time,
    Word,
}

pub struct SampledRecord {
    pub line: u64,
    pub bytes: std::ops::Range<usize>,
    pub cells: Vec<String>,
    kinds: Vec<CellKind>,
}

pub struct TableShape {
    pub separator: Separator,
    pub records: Vec<SampledRecord>,
    /// What each column mostly holds.
    pub columns: Vec<CellKind>,
    /// The first column that nearly always holds a value.
    pub key: Option<usize>,
    pub header: Option<usize>,
    /// How many digits are read as values. The separator that gives the most is preferred.
    pub digits: usize,
}

impl CellKind {
    pub fn of(cell: &str) -> Self {
        let has_digit = cell.bytes().any(|byte| byte.is_ascii_digit());
        match () {
            () if cell.is_empty() => Self::Empty,
            () if has_digit && number(cell, false).or_else(|| number(cell, true)).is_some() => Self::Number,
            () if has_digit && is_date_or_time(cell) => Self::Time,
            () if stands_for_nothing(cell, &[]) || number(cell, false).is_some() => Self::Missing,
            () => Self::Word,
        }
    }

    pub fn is_value(self) -> bool {
        matches!(self, Self::Number | Self::Time)
    }
}

impl SampledRecord {
    /// The number of cells, not counting empty ones at the end.
    pub fn filled(&self) -> usize {
        self.kinds.iter().rposition(|&kind| kind != CellKind::Empty).map_or(0, |last| last + 1)
    }

    pub fn kind(&self, column: usize) -> CellKind {
        self.kinds.get(column).copied().unwrap_or(CellKind::Empty)
    }

    pub fn has_values(&self) -> bool {
        self.kinds.iter().any(|kind| kind.is_value())
    }

    /// An error word counts as a name, since a column may be called `error`.
    fn is_name(&self, column: usize) -> bool {
        self.kind(column) == CellKind::Word
            || self.kind(column) == CellKind::Missing && !is_missing(&self.cells[column])
    }
}

/// The first records that are not empty. In a sheet, line breaks within cells do not count as lines.
fn records(text: &[u8], separator: Separator, is_sheet: bool) -> Vec<SampledRecord> {
    let mut splitter = Splitter::new(separator);
    let mut records = Vec::new();
    let mut at = if text.starts_with(BOM) { BOM.len() } else { 0 };
    let mut line = 1;
    let mut count = 0;
    while at < text.len() && records.len() < MOST_RECORDS && (count < MOST_SAMPLED_CELLS || records.len() < 64) {
        let mut cells = Cells::default();
        let SplitResult::Record { end, next, breaks } = splitter.split(text, at, text.len() < SAMPLE_BYTES, &mut cells)
        else {
            // A title may hold a lone quote.
            let Some(length) = text[at..].iter().position(|&byte| byte == b'\n') else { break };
            at += length + 1;
            line += 1;
            count += MOST_SAMPLED_CELLS / 64;
            if count > MOST_SAMPLED_CELLS { break } else { continue }
        };
        let spans = cells.spans.iter().take(MOST_COLUMNS + 1);
        let cells = Vec::from_iter(spans.map(|&span| String::from_utf8_lossy(cells.get(span)).trim().to_owned()));
        let mut record =
            SampledRecord { line, bytes: at..end, kinds: cells.iter().map(|cell| CellKind::of(cell)).collect(), cells };
        if matches!(separator, Separator::Blanks { .. }) && record.cells[0] == "#" {
            record.cells.remove(0);
            record.kinds.remove(0);
        }
        count += record.filled();
        if record.filled() > 0 {
            records.push(record);
        }
        at = next;
        line += 1 + if is_sheet { 0 } else { breaks };
    }
    records
}

impl TableShape {
    /// `header` is the header's line if the user gave it, or 0 if the user said that there is none.
    pub fn of(sample: &[u8], separator: Separator, is_sheet: bool, header: Option<u64>) -> Self {
        let records = records(sample, separator, is_sheet);
        let rows = records.iter().filter(|record| record.has_values() && record.line > header.unwrap_or(0));
        let (columns, key) = usual_kinds(rows.collect());
        let mut shape = Self { separator, records, key, columns, header: None, digits: 0 };
        shape.header = match header {
            Some(line) => shape.records.iter().position(|record| record.line == line),
            None => shape.find_header(),
        };
        let rows = shape.records.iter().filter(|record| shape.fits(record)).take(32);
        let values = rows.flat_map(|record| record.cells.iter().zip(&record.kinds)).filter(|(_, kind)| kind.is_value());
        shape.digits = values.map(|(cell, _)| cell.bytes().filter(u8::is_ascii_digit).count()).sum();
        shape
    }

    fn valued(&self) -> impl Iterator<Item = usize> {
        (0..self.columns.len()).filter(|&column| self.columns[column].is_value())
    }

    pub fn fits(&self, record: &SampledRecord) -> bool {
        let values = self.valued().filter(|&column| record.kind(column).is_value()).count();
        let strays = (0..self.columns.len())
            .filter(|&column| self.columns[column] != CellKind::Word && record.kind(column) == CellKind::Word)
            .count();
        let is_labelled = self.columns.first() == Some(&CellKind::Empty) && record.kind(0) == CellKind::Word;
        values > 2 * strays
            && !is_labelled
            && self.key.is_none_or(|key| record.kind(key) == self.columns[key])
            && 2 * record.cells.len() > self.columns.len()
    }

    fn may_be_header(&self, record: &SampledRecord) -> bool {
        let named = self.valued().filter(|&column| record.kind(column) != CellKind::Empty).count();
        let names = self.valued().filter(|&column| record.is_name(column)).count();
        let is_dated =
            self.valued().any(|column| self.columns[column] == CellKind::Time && record.kind(column) == CellKind::Time);
        let is_aligned = matches!(self.separator, Separator::Blanks { .. });
        let is_wide =
            if is_aligned { record.filled() == self.columns.len() } else { 2 * record.filled() > self.columns.len() };
        is_wide
            && 2 * named >= self.valued().count()
            && !is_dated
            && (2 * names >= named || self.key.is_some_and(|key| record.is_name(key)))
            && !self.fits(record)
    }

    /// Ranks candidates for the header by their distinct names that are not units, then by whether one names a time.
    fn header_score(&self, record: &SampledRecord) -> (isize, bool) {
        let is_unit = |cell: &&String| {
            cell.starts_with(['[', '(', '°'])
                || cell.len() <= 6 && cell.contains('/')
                || UNITS.split(' ').any(|unit| unit == loose(cell))
        };
        let within =
            (0..self.columns.len()).filter(|&column| record.is_name(column)).map(|column| &record.cells[column]);
        let names: HashSet<&String> = within.collect();
        let beyond = record.filled().saturating_sub(self.columns.len());
        let names_time = names.iter().any(|name| crate::time::parts::has_time_word(&words(name)));
        (2 * names.len() as isize - (names.iter().copied().filter(is_unit).count() + beyond) as isize, names_time)
    }

    fn find_header(&self) -> Option<usize> {
        let records = &self.records;
        if self.valued().count() == 0 {
            let widest = records.iter().map(SampledRecord::filled).max()?;
            return records.iter().position(|record| record.filled() == widest);
        }
        let fits = Vec::from_iter(records.iter().map(|record| self.fits(record)));
        let is_run = |from: usize| {
            fits[from] && 2 * fits[from..].iter().take(8).filter(|&&fits| fits).count() > fits[from..].len().min(8)
        };
        // pandas numbers the columns that have no names.
        let is_numbering = |record: &SampledRecord| {
            let cells = record.cells.iter().skip(usize::from(record.kind(0) == CellKind::Empty));
            record.filled() > 2 && cells.enumerate().all(|(place, cell)| *cell == place.to_string())
        };
        let Some(first) =
            records.iter().position(|record| self.may_be_header(record)).filter(|&first| fits[first..].contains(&true))
        else {
            return records.first().filter(|record| is_numbering(record)).map(|_| 0);
        };
        let start = (first..records.len())
            .find(|&from| is_run(from))
            .or_else(|| (first..records.len()).find(|&at| fits[at]))?;
        (first..start).filter(|&at| self.may_be_header(&records[at])).max_by_key(|&at| self.header_score(&records[at]))
    }
}

/// The usual kind of each column, and the key column. Later records count most, since a preamble may be long.
fn usual_kinds(mut rows: Vec<&SampledRecord>) -> (Vec<CellKind>, Option<usize>) {
    let mut widths = Vec::from_iter(rows.iter().map(|record| record.filled()));
    widths.sort_unstable();
    let Some(&wide) = widths.get(widths.len() - widths.len().div_ceil(4)) else { return Default::default() };
    let last = rows.iter().rev().take(3).map(|record| record.filled()).max().unwrap_or(0);
    let width = if widths.len() < 100 { last } else { wide };
    rows.retain(|record| 2 * record.cells.len() > width && 3 * record.filled() >= width.min(6));
    rows.drain(..rows.len() / 3);
    let count = |column: usize, kind: CellKind| rows.iter().filter(|record| record.kind(column) == kind).count();
    let usual = |column: usize| {
        let counts = [CellKind::Word, CellKind::Number, CellKind::Time].map(|kind| (count(column, kind), kind));
        // A column that mixes words and numbers, as a long table's does, takes either.
        let is_mixed = 8 * counts[0].0 > counts[1].0 + counts[2].0 && counts[0].0 > 1;
        let most = counts.into_iter().max_by_key(|(count, _)| *count).filter(|(count, _)| *count > 0);
        most.map_or(CellKind::Empty, |(_, kind)| if is_mixed { CellKind::Word } else { kind })
    };
    let columns = Vec::from_iter((0..width).map(usual));
    let is_steady = |kind: CellKind| {
        (0..width).find(|&column| columns[column] == kind && 10 * count(column, kind) >= 7 * rows.len())
    };
    let key = is_steady(CellKind::Time).or_else(|| is_steady(CellKind::Number));
    (columns, key)
}
