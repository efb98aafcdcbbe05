//! Reads the rows of a delimited file, and sets aside the lines that are not rows.

use std::sync::Arc;

use super::dialect::Dialect;
use super::grid::{CellGrid, CellSpan, Cells, MOST_CELLS};
use super::shape::CellKind;
use super::source::{LONGEST_ROW, NEVER_CLOSED, TOO_LONG, TextBlocks, TextSource};
use super::split::{Separator, SplitResult, Splitter};
use crate::read::chunk::RowLine;
use crate::table::rejects::rejection;
use crate::values::text::loose;
use undrift_core::error::{Error, Result};

const CUT: &str = "the file seems to end within this line, which has no line end and whose last value is shorter than the other lines'";

pub struct DelimitedRows {
    blocks: TextBlocks,
    splitter: Splitter,
    dialect: Dialect,
    /// The header's names in loose spelling.
    names: Vec<String>,
    line: u64,
    /// Some row so far had fewer fields than the header.
    has_short_rows: bool,
}

enum LineKind {
    Row,
    Blank,
    Rejected(String),
    OtherTable,
}

impl DelimitedRows {
    pub fn open(source: &Arc<TextSource>, dialect: &Dialect) -> Result<Self> {
        Ok(Self {
            blocks: TextBlocks::open(source, dialect.start.offset)?,
            splitter: Splitter::new(dialect.separator),
            names: dialect.names.iter().map(|name| loose(name)).collect(),
            line: dialect.start.line,
            has_short_rows: false,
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
            let mut grid = CellGrid { width: self.dialect.fields.len(), ..CellGrid::default() };
            grid.cells.bytes.reserve(text.len());
            let used = self.fill(&mut grid, &text, most_rows)?;
            self.blocks.rest = text[used..].to_vec();
            is_stuck = used == 0;
            if !is_stuck {
                return Ok(Some(CellGrid { text, ..grid }));
            }
        }
    }

    /// Returns how many bytes it has used.
    fn fill(&mut self, grid: &mut CellGrid, text: &[u8], most_rows: usize) -> Result<usize> {
        let Dialect { is_sheet, fields, key, .. } = &self.dialect;
        let valid_until = str::from_utf8(text).map_or_else(|error| error.valid_up_to(), str::len);
        let mut at = 0;
        while at < text.len()
            && grid.lines.len() + grid.malformed.len() < most_rows
            && grid.cells.spans.len() < MOST_CELLS
        {
            let first = grid.cells.spans.len();
            let (end, next, breaks) = match self.splitter.split(text, at, self.blocks.has_ended, &mut grid.cells) {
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
            let spans = &grid.cells.spans[first..];
            let line = &text[at..end];
            let is_keyed = |key: usize| {
                spans
                    .get(key)
                    .is_some_and(|&span| matches!(grid.cells.get(span), [b'0'..=b'9', ..] | [b'-', b'0'..=b'9', ..]))
            };
            let kind = if end > valid_until && str::from_utf8(line).is_err() {
                LineKind::Rejected("the line is not UTF-8 text (see input.encoding)".to_owned())
            } else if spans.len() == self.names.len() && key.is_some_and(is_keyed) && line[0] != b'#' {
                LineKind::Row
            } else {
                self.classify(&grid.cells, spans, line, next == end)
            };
            let mut kept = 0..0;
            match kind {
                LineKind::Row if next == end && self.dialect.is_cut => grid.reject(self.line, rejection(CUT), line),
                LineKind::Row => {
                    grid.short_rows += u64::from(spans.len() < fields.end && !is_sheet);
                    self.has_short_rows |= grid.short_rows > 0;
                    grid.lines.push(RowLine { number: self.line, bytes: at..end });
                    kept = fields.clone();
                }
                LineKind::Rejected(reason) => grid.reject(self.line, rejection(reason), line),
                LineKind::OtherTable => {
                    return Err(Error::failure(format!(
                        "{}:{}: another header begins here, with other columns than the first. Put each table in a file of its own; they can be read together.",
                        self.blocks.source.name, self.line
                    )));
                }
                LineKind::Blank => {}
            }
            grid.cells.spans.resize(first + kept.end, CellSpan::default());
            grid.cells.spans.drain(first..first + kept.start);
            at = next;
            self.line += 1 + if *is_sheet { 0 } else { breaks };
        }
        Ok(at)
    }

    /// Classifies a line that is not obviously a row. A line that `is_cut` has no line end.
    fn classify(&self, cells: &Cells, spans: &[CellSpan], line: &[u8], is_cut: bool) -> LineKind {
        let Dialect { separator, fields, key, preamble, .. } = &self.dialect;
        let width = self.names.len();
        let cell = |field: usize| spans.get(field).and_then(|&span| str::from_utf8(cells.get(span)).ok()).unwrap_or("");
        let filled =
            || fields.clone().take_while(|&field| field < spans.len()).filter(|&field| !cell(field).is_empty());
        let Some(first) = filled().next() else { return LineKind::Blank };
        let name = |field: usize| loose(cell(field).trim_start_matches(['#', '\u{feff}']));
        if self.dialect.header_line.is_some() && self.names.contains(&name(first))
            || key.is_some_and(|key| !cell(key).is_empty() && self.names.contains(&name(key)))
        {
            if fields
                .clone()
                .all(|field| name(field) == self.names[field] || cell(field).is_empty() && self.names[field].is_empty())
            {
                return LineKind::Rejected("the line repeats the header".to_owned());
            }
            let is_header =
                key.is_some() && filled().count() > 1 && filled().all(|field| !CellKind::of(cell(field)).is_value());
            if is_header && !preamble.contains(line) {
                return LineKind::OtherTable;
            }
        }
        let is_short = spans.len() < width;
        let is_lone = fields.len() > 1 && filled().count() == 1 && CellKind::of(cell(first)) == CellKind::Word;
        LineKind::Rejected(match () {
            () if preamble.contains(line) => "the line repeats the header".to_owned(),
            () if is_lone
                || line.starts_with(b"#")
                    && (is_short || line.starts_with(b"# ") || *key == Some(0))
                    && CellKind::of(cell(0)) != CellKind::Missing =>
            {
                "the line is a comment or a footer".to_owned()
            }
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
