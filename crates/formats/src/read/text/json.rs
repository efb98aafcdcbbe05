//! Reads JSON objects as rows: one on each line, one after another, or in a list.

use std::collections::HashMap;
use std::sync::Arc;

use memchr::{memchr, memchr_iter};

use super::encoding::BOM;
use super::grid::{CellGrid, CellSpan, MOST_CELLS};
use super::source::{LONGEST_ROW, TOO_LONG, TextBlocks, TextPosition, TextSource};
use crate::context::IoContext;
use crate::long::lists::{Lists, holds_series};
use crate::message::fields::{FieldValue, Fields};
use crate::message::json;
use crate::message::layout::Naming;
use crate::read::chunk::RowLine;
use crate::read::limits::check_width;
use crate::table::header::{Header, Spellings};
use undrift_core::error::{Error, Result};

/// The number of objects that decide whether a file's lists hold readings.
const SAMPLED_OBJECTS: usize = 256;
/// The most cells that the rows of one block may have, once their lists are unfolded.
const MOST_UNFOLDED_CELLS: usize = 16 * MOST_CELLS;

#[derive(Clone, Copy, PartialEq)]
pub enum JsonForm {
    Lines,
    Objects,
    List,
}

/// Where the object or the list at the text's start ends.
fn end_of_value(text: &[u8]) -> Option<usize> {
    let mut nesting = json::Nesting::default();
    text.iter().position(|&byte| nesting.step(byte.into()) == 0).map(|last| last + 1)
}

/// The place after the bracket that opens the first list of objects.
fn list_in(text: &[u8]) -> Option<usize> {
    memchr_iter(b'[', text).map(|at| at + 1).find(|&at| text[at..].trim_ascii_start().starts_with(b"{"))
}

/// The form, and the byte at which the rows begin. `None` if the text is not JSON.
fn detect_form(sample: &[u8], name: &str) -> Result<Option<(JsonForm, usize)>> {
    let text = sample.strip_prefix(BOM).unwrap_or(sample).trim_ascii_start();
    let from = sample.len() - text.len();
    let second = text.get(1..).unwrap_or(&[]).trim_ascii_start().first();
    let no_rows = || {
        Error::failure(format!(
            "{name} is JSON, but no list of objects. Write an object for each row; in pandas, that is orient=\"records\"."
        ))
    };
    let mut lines = text.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii).filter(|line| !line.is_empty());
    let has_lines = lines.by_ref().take(16).skip(1).any(|line| line.starts_with(b"{\"") && line.ends_with(b"}"));
    Ok(match (text.first(), second) {
        (Some(b'['), Some(b'{')) => Some((JsonForm::List, from + 1)),
        (Some(b'['), Some(b'[' | b']')) => return Err(no_rows()),
        (Some(b'{'), Some(b'"' | b'}')) => match end_of_value(text) {
            Some(end) if !text[end..].trim_ascii().is_empty() => {
                let fills_line = !text[..end].contains(&b'\n')
                    && matches!(text[end..].iter().find(|byte| !b" \t\r".contains(byte)), Some(b'\n'));
                Some((if fills_line { JsonForm::Lines } else { JsonForm::Objects }, from))
            }
            Some(end) if holds_series(&text[..end]) => Some((JsonForm::Objects, from)),
            end => match list_in(text) {
                Some(at)
                    if !has_lines || !text[..at].contains(&b'\n') && end.is_some() || !text[..at].contains(&b'}') =>
                {
                    Some((JsonForm::List, from + at))
                }
                _ if has_lines => Some((JsonForm::Lines, from)),
                _ if holds_columns(&text[..end.unwrap_or(text.len())]) => return Err(no_rows()),
                _ => Some((JsonForm::Objects, from)),
            },
        },
        _ => has_lines.then_some((JsonForm::Lines, from)),
    })
}

/// Whether the object has an object or a list for each column, as pandas writes by default.
fn holds_columns(object: &[u8]) -> bool {
    let mut fields = Fields::default();
    let _ = json::read(object, &mut fields);
    let is_column =
        |(path, cell): &(_, FieldValue)| matches!(cell, FieldValue::Json(_)) || fields.at(path).contains('.');
    !fields.cells.is_empty() && fields.cells.iter().all(is_column)
}

/// Where a file's objects are, and how their fields become rows and columns.
#[derive(Clone)]
pub struct JsonLayout {
    pub form: JsonForm,
    start: TextPosition,
    naming: Naming,
    lists: Lists,
    /// The columns. The scan adds to them as it meets new fields.
    pub names: Vec<String>,
}

impl JsonLayout {
    /// `None` if the text is not JSON. Adds its questions and notes to the file's `header`.
    pub fn detect(sample: &[u8], io: &IoContext, header: &mut Header) -> Result<Option<Self>> {
        let name = &header.name;
        let Some((form, offset)) = detect_form(sample, name)? else { return Ok(None) };
        let (before, mut sample) = sample.split_at(offset);
        if form == JsonForm::List && before.contains(&b'{') {
            header.notes.push(format!("{name}: only its list is read, and not the fields round it."));
        }
        let start = TextPosition { offset, line: 1 + memchr_iter(b'\n', before).count() as u64 };
        let naming = Naming::new(&io.stream);
        let objects = std::iter::from_fn(|| {
            let rest = &sample[memchr(b'{', sample)?..];
            let object;
            (object, sample) = rest.split_at(end_of_value(rest)?);
            Some(object)
        });
        let is_needed = |path: &str| {
            let (column, _) = naming.column(path);
            io.names.iter().any(|name| name == column) || io.input.value.as_deref() == Some(column)
        };
        let lists = Lists::of_file(header, objects.take(SAMPLED_OBJECTS), &io.input, is_needed);
        Ok(Some(Self { form, start, naming, lists, names: Vec::new() }))
    }
}

struct FoundCell {
    row: usize,
    place: usize,
    span: CellSpan,
}

pub struct JsonRows {
    blocks: TextBlocks,
    layout: JsonLayout,
    places: HashMap<String, usize>,
    spellings: Spellings,
    line: u64,
    /// The list has been closed.
    is_closed: bool,
}

impl JsonRows {
    pub fn open(source: &Arc<TextSource>, layout: &JsonLayout) -> Result<Self> {
        let mut spellings = Spellings::default();
        layout.names.iter().for_each(|name| spellings.learn(name));
        Ok(Self {
            blocks: TextBlocks::open(source, layout.start.offset)?,
            line: layout.start.line,
            places: layout.names.iter().cloned().zip(0..).collect(),
            layout: layout.clone(),
            spellings,
            is_closed: false,
        })
    }

    pub fn next(&mut self, most_rows: usize) -> Result<Option<CellGrid>> {
        let lists = self.layout.lists.clone();
        let mut is_stuck = false;
        loop {
            let text = self.blocks.next(self.line, is_stuck)?;
            if text.is_empty() && self.layout.form == JsonForm::List && !self.is_closed {
                return Err(self.blocks.broken(self.line, "the file ends before its list does"));
            }
            if text.is_empty() {
                return Ok(None);
            }
            let mut grid = CellGrid::default();
            let mut fields = Fields::default();
            let mut found = Vec::new();
            let mut at = 0;
            while grid.lines.len() + grid.malformed.len() < most_rows
                && grid.lines.len() * self.layout.names.len() < MOST_CELLS
            {
                let Some(end) = self.next_object(&text, &mut at)? else { break };
                fields.clear();
                let mut outcome = Ok(());
                let take = |fields: &mut Fields, _| {
                    if outcome.is_ok() {
                        outcome = self.take(fields, &mut grid, &mut found);
                        grid.lines.push(RowLine { number: self.line, bytes: at..end });
                    }
                };
                let read = json::read(&text[at..end], &mut fields).and_then(|()| lists.each_row(&mut fields, take));
                outcome?;
                if let Err(mut reason) = read {
                    reason.kind = reason.kind.replace("message", "row");
                    grid.reject(self.line, reason, &text[at..end]);
                }
                self.line += memchr_iter(b'\n', &text[at..end]).count() as u64;
                at = end;
            }
            self.blocks.rest = text[at..].to_vec();
            is_stuck = at == 0;
            if !is_stuck {
                grid.width = self.layout.names.len().max(1);
                grid.cells.spans = vec![CellSpan::default(); grid.width * grid.lines.len()];
                found.into_iter().for_each(|cell| grid.cells.spans[cell.row * grid.width + cell.place] = cell.span);
                return Ok(Some(CellGrid { text, names: self.layout.names.clone(), ..grid }));
            }
        }
    }

    /// Moves `at` to the start of the next object, and returns its end.
    fn next_object(&mut self, text: &[u8], at: &mut usize) -> Result<Option<usize>> {
        while let Some(&byte) = text.get(*at).filter(|&&byte| byte <= b' ' || b",]".contains(&byte) || self.is_closed) {
            self.line += u64::from(byte == b'\n');
            self.is_closed |= byte == b']' && self.layout.form == JsonForm::List;
            if byte == b'[' && text[*at + 1..].trim_ascii_start().starts_with(b"{") {
                return Err(Error::failure(format!(
                    "{}:{}: a second list of objects begins here. Put each list in a file of its own; they can be read together.",
                    self.blocks.source.name, self.line
                )));
            }
            *at += 1;
        }
        let rest = &text[*at..];
        let length = match (self.layout.form, rest.first()) {
            (_, None) => return Ok(None),
            (JsonForm::Lines, _) => memchr(b'\n', rest),
            (_, Some(b'{' | b'[')) => end_of_value(rest),
            _ => rest.iter().position(|byte| b",]\n".contains(byte)),
        };
        match length {
            Some(length) if length > LONGEST_ROW => Err(self.blocks.broken(self.line, TOO_LONG)),
            None if self.blocks.has_ended && self.layout.form != JsonForm::Lines => {
                Err(self.blocks.broken(self.line, "the object that begins here is never closed"))
            }
            _ => Ok(length
                .or(self.blocks.has_ended.then_some(rest.len()))
                .map(|length| *at + rest[..length].trim_ascii_end().len())),
        }
    }

    /// Adds one row's cells. If two fields give the same column, the one of higher rank comes last and so wins.
    fn take(&mut self, fields: &Fields, grid: &mut CellGrid, found: &mut Vec<FoundCell>) -> Result<()> {
        if grid.lines.len() * self.layout.names.len() > MOST_UNFOLDED_CELLS {
            return Err(self.blocks.broken(self.line, "its lists hold too many different fields"));
        }
        let column = |(at, (path, _)): (usize, &(_, FieldValue))| (self.layout.naming.column(fields.at(path)), at);
        let mut named = Vec::from_iter(fields.cells.iter().enumerate().map(column));
        named.sort_by_key(|((_, rank), _)| *rank);
        for &((name, _), at) in &named {
            // Another case or spacing is the same column, unless one object has both.
            let respelled = || {
                let known = self.spellings.of(name);
                self.places.get(known).filter(|_| named.iter().all(|((other, _), _)| *other != known))
            };
            let place = self.places.get(name).or_else(respelled).copied().unwrap_or(self.layout.names.len());
            if place == self.layout.names.len() {
                check_width(&self.blocks.source.name, place + 1)?;
                self.places.insert(name.to_owned(), place);
                self.layout.names.push(name.to_owned());
                self.spellings.learn(name);
            }
            if !matches!(fields.cells[at].1, FieldValue::Null) {
                let span = grid.cells.store(fields.as_written(at).trim().as_bytes());
                found.push(FoundCell { row: grid.lines.len(), place, span });
            }
        }
        Ok(())
    }
}
