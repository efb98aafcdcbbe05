//! Reads the rows of a delimited file, and sets aside the lines that are none.

use super::dialect::Dialect;
use super::grid::{CellGrid, CellSpan, LONGEST_ROW, MOST_CELLS, NEVER_CLOSED, TOO_LONG, TextBlocks};
use super::shape::CellKind;
use super::split::{Separator, SplitResult};
use crate::read::unpack::FileContents;
use crate::rejects::flaw;
use crate::text_values::loose;
use undrift_core::error::{Error, Result};

const CUT: &str = "the file seems to end within this line, which has no line end and whose last value is shorter than the other lines'";

pub struct DelimitedRows {
    blocks: TextBlocks,
    dialect: Dialect,
    /// The header's names in loose spelling.
    names: Vec<String>,
    line: u64,
    /// Some row so far had fewer fields than the header.
    has_short_rows: bool,
    /// How many of a row's first fields are wanted.
    wanted: usize,
}

enum LineKind {
    Row,
    Blank,
    Flawed(String),
    OtherTable,
}

impl DelimitedRows {
    /// With fewer columns `wanted` than there are, a row that has too many fields may go unnoticed.
    pub fn open(contents: &FileContents, name: &str, dialect: &Dialect, wanted: usize) -> Result<Self> {
        Ok(Self {
            blocks: TextBlocks::open(contents, name, dialect.start.0)?,
            names: dialect.names.iter().map(|name| loose(name)).collect(),
            line: dialect.start.1,
            has_short_rows: false,
            wanted: dialect.fields.start + wanted,
            dialect: dialect.clone(),
        })
    }

    pub fn next(&mut self, most_rows: usize) -> Result<Option<CellGrid>> {
        let mut is_stuck = false;
        loop {
            let text = self.blocks.next(self.line, is_stuck)?;
            if text.is_empty() {
                return Ok(None);
            }
            let mut grid = CellGrid { width: self.wanted - self.dialect.fields.start, ..CellGrid::default() };
            let used = self.fill(&mut grid, &text, most_rows)?;
            self.blocks.leave(&text[used..]);
            is_stuck = used == 0;
            if !is_stuck {
                return Ok(Some(CellGrid { text, ..grid }));
            }
        }
    }

    /// Returns how many bytes it has used.
    fn fill(&mut self, grid: &mut CellGrid, text: &[u8], most_rows: usize) -> Result<usize> {
        let (Dialect { separator, is_sheet, fields, key, .. }, mut at) = (&self.dialect, 0);
        let is_whole = self.wanted == fields.end;
        let most = if is_whole { usize::MAX } else { self.wanted.max(key.map_or(0, |key| key + 1)) };
        let is_text = str::from_utf8(text).map_or_else(|flaw| flaw.valid_up_to(), str::len);
        while at < text.len()
            && grid.lines.len() + grid.malformed.len() < most_rows
            && grid.cells.spans.len() < MOST_CELLS
        {
            let first = grid.cells.spans.len();
            let (end, next, breaks) = match separator.split(text, at, self.blocks.has_ended, most, &mut grid.cells) {
                SplitResult::Record { end, .. } if end - at > LONGEST_ROW => {
                    return Err(self.blocks.broken(self.line, TOO_LONG));
                }
                SplitResult::Record { end, next, breaks } => (end, next, breaks),
                SplitResult::NeverClosed => return Err(self.blocks.broken(self.line, NEVER_CLOSED)),
                SplitResult::Unfinished => {
                    grid.cells.spans.truncate(first);
                    break;
                }
            };
            let (spans, line) = (&grid.cells.spans[first..], &text[at..end]);
            let is_keyed = |key: usize| {
                spans.get(key).is_some_and(|&span| {
                    matches!(grid.cells.bytes(text, span), [b'0'..=b'9', ..] | [b'-', b'0'..=b'9', ..])
                })
            };
            let is_sized = spans.len() == self.names.len() || !is_whole && spans.len() > most;
            let verdict = match () {
                () if end > is_text && str::from_utf8(line).is_err() => {
                    LineKind::Flawed("the line is not UTF-8 text (see input.encoding)".to_owned())
                }
                () if is_sized && key.is_some_and(is_keyed) && line[0] != b'#' => LineKind::Row,
                () => self.judge(grid, text, spans, line, next == end),
            };
            let verdict = match verdict {
                LineKind::Row if next == end && self.dialect.is_cut => LineKind::Flawed(CUT.to_owned()),
                other => other,
            };
            if let LineKind::Row = verdict {
                grid.short_rows += u64::from(spans.len() < fields.end && !is_sheet);
                self.has_short_rows |= grid.short_rows > 0;
                grid.cells.spans.resize(first + self.wanted, [0, 0]);
                grid.cells.spans.drain(first..first + fields.start);
                grid.lines.push((self.line, at..end));
            } else {
                grid.cells.spans.truncate(first);
            }
            match verdict {
                LineKind::Flawed(kind) => grid.reject(self.line, flaw(kind), line),
                LineKind::OtherTable => {
                    return Err(Error::failure(format!(
                        "{}:{}: another header begins here, with other columns than the first. Put each table in a file of its own; they can be read together.",
                        self.blocks.name, self.line
                    )));
                }
                LineKind::Row | LineKind::Blank => {}
            }
            (at, self.line) = (next, self.line + 1 + if *is_sheet { 0 } else { breaks });
        }
        Ok(at)
    }

    /// For a line that is not plainly a row. One that `is_cut` has no line end.
    fn judge(&self, grid: &CellGrid, text: &[u8], spans: &[CellSpan], line: &[u8], is_cut: bool) -> LineKind {
        let (Dialect { separator, fields, key, preamble, .. }, width) = (&self.dialect, self.names.len());
        let cell = |field: usize| {
            spans.get(field).and_then(|&span| str::from_utf8(grid.cells.bytes(text, span)).ok()).unwrap_or("")
        };
        let filled =
            || fields.clone().take_while(|&field| field < spans.len()).filter(|&field| !cell(field).is_empty());
        let Some(first) = filled().next() else { return LineKind::Blank };
        let is_whole = self.wanted == fields.end;
        let name = |field: usize| loose(cell(field).trim_start_matches(['#', '\u{feff}']));
        if self.dialect.header_line.is_some() && self.names.contains(&name(first))
            || key.is_some_and(|key| !cell(key).is_empty() && self.names.contains(&name(key)))
        {
            if fields
                .clone()
                .all(|field| name(field) == self.names[field] || cell(field).is_empty() && self.names[field].is_empty())
            {
                return LineKind::Flawed("the line repeats the header".to_owned());
            }
            let is_header =
                key.is_some() && filled().count() > 1 && filled().all(|field| !CellKind::of(cell(field)).is_value());
            if is_whole && is_header && !preamble.contains(line) {
                return LineKind::OtherTable;
            }
        }
        let is_short = spans.len() < width;
        let is_lone = fields.len() > 1 && filled().count() == 1 && CellKind::of(cell(first)) == CellKind::Word;
        LineKind::Flawed(match () {
            () if preamble.contains(line) => "the line repeats the header".to_owned(),
            () if is_lone
                || line.starts_with(b"#")
                    && (is_short || line.starts_with(b"# ") || *key == Some(0))
                    && CellKind::of(cell(0)) != CellKind::Void =>
            {
                "the line is a comment or a footer".to_owned()
            }
            () if !is_whole => return LineKind::Row,
            () if fields.end == width && (width..spans.len()).any(|field| !cell(field).is_empty()) => {
                format!("the line has more than the header's {width} fields")
            }
            // Between spaces, nothing shows which field is absent.
            () if is_short && matches!(separator, Separator::Blanks { .. }) => {
                format!("the line has fewer than the header's {width} fields")
            }
            () if is_short && is_cut && !self.has_short_rows => {
                format!("the file ends within this line, before the header's {width} fields do")
            }
            () => return LineKind::Row,
        })
    }
}
