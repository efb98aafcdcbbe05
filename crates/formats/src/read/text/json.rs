//! Reads JSON objects as rows: one on each line, one after another, or in a list.

use std::collections::HashMap;

use memchr::{memchr, memchr_iter};

use super::decode::MARK;
use super::grid::{CellGrid, CellSpan, LONGEST_ROW, MOST_CELLS, TOO_LONG, TextBlocks};
use crate::context::IoContext;
use crate::header::{Ambiguity, Spellings};
use crate::long::lists::{Lists, holds_series};
use crate::message::fields::{FieldValue, Fields};
use crate::message::json;
use crate::message::layout::Naming;
use crate::read::check_width;
use crate::read::unpack::FileContents;
use undrift_core::error::{Error, Result};

/// So many objects show whether a file's lists hold readings.
const SAMPLED_OBJECTS: usize = 256;
/// The rows of one block may have so many cells, once their lists are unfolded.
const MOST_UNFOLDED_CELLS: usize = 16 * MOST_CELLS;

#[derive(Clone, Copy, PartialEq)]
pub enum JsonForm {
    Lines,
    Objects,
    List,
}

/// Where the object or the list at the text's start ends.
fn end_of_value(text: &[u8]) -> Option<usize> {
    let (mut depth, mut is_quoted, mut is_escaped) = (0usize, false, false);
    let is_end = |&byte: &u8| {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' if is_quoted => is_escaped = true,
            b'"' => is_quoted = !is_quoted,
            b'{' | b'[' if !is_quoted => depth += 1,
            b'}' | b']' if !is_quoted => depth = depth.saturating_sub(1),
            _ => {}
        }
        depth == 0
    };
    text.iter().position(is_end).map(|last| last + 1)
}

/// The place after the bracket that opens the first list of objects.
fn list_in(text: &[u8]) -> Option<usize> {
    memchr_iter(b'[', text).map(|at| at + 1).find(|&at| text[at..].trim_ascii_start().starts_with(b"{"))
}

/// With the byte at which the rows begin. `None` for what is no JSON.
pub fn detect(sample: &[u8], name: &str) -> Result<Option<(JsonForm, usize)>> {
    let text = sample.strip_prefix(MARK).unwrap_or(sample).trim_ascii_start();
    let (from, second) = (sample.len() - text.len(), text.get(1..).unwrap_or(&[]).trim_ascii_start().first());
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
                    if !has_lines
                        || text[..at].iter().filter(|&&byte| byte == b'\n').count() < 1 && end.is_some()
                        || !text[..at].contains(&b'}') =>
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

/// As pandas writes by default: an object or a list for each column.
fn holds_columns(object: &[u8]) -> bool {
    let mut fields = Fields::default();
    let _ = json::read(object, &mut fields);
    let is_column =
        |(path, cell): &(_, FieldValue)| matches!(cell, FieldValue::Json(_)) || fields.at(path).contains('.');
    !fields.cells.is_empty() && fields.cells.iter().all(is_column)
}

/// How an object's fields become rows and columns.
#[derive(Clone)]
pub struct Mapping {
    naming: Naming,
    lists: Lists,
}

impl Mapping {
    /// `sample` is the file's start, from where its rows begin.
    pub fn new(mut sample: &[u8], name: &str, connector: &IoContext, doubts: &mut Vec<Ambiguity>) -> Self {
        let naming = Naming::new(&connector.stream);
        let objects = std::iter::from_fn(|| {
            let rest = &sample[memchr(b'{', sample)?..];
            let object;
            (object, sample) = rest.split_at(end_of_value(rest)?);
            Some(object)
        });
        let is_needed = |path: &str| {
            let (column, _) = naming.column(path);
            connector.names.iter().any(|name| name == column) || connector.input.value.as_deref() == Some(column)
        };
        let (lists, doubt) = Lists::of_file(name, objects.take(SAMPLED_OBJECTS), &connector.input, is_needed);
        doubts.extend(doubt);
        Self { naming, lists }
    }
}

pub struct JsonRows {
    blocks: TextBlocks,
    form: JsonForm,
    mapping: Mapping,
    /// It grows as new fields turn up.
    pub names: Vec<String>,
    places: HashMap<String, usize>,
    spellings: Spellings,
    line: u64,
    /// The list has been closed.
    is_closed: bool,
}

impl JsonRows {
    pub fn open(
        contents: &FileContents,
        name: &str,
        (form, from): (JsonForm, usize),
        mapping: &Mapping,
        names: &[String],
    ) -> Result<Self> {
        let mut spellings = Spellings::default();
        names.iter().for_each(|name| spellings.learn(name));
        Ok(Self {
            line: 1 + memchr_iter(b'\n', &contents.head(from)?).count() as u64,
            blocks: TextBlocks::open(contents, name, from)?,
            form,
            mapping: mapping.clone(),
            names: names.to_vec(),
            places: names.iter().cloned().zip(0..).collect(),
            spellings,
            is_closed: false,
        })
    }

    pub fn next(&mut self, most_rows: usize) -> Result<Option<CellGrid>> {
        let lists = self.mapping.lists.clone();
        let mut is_stuck = false;
        loop {
            let text = self.blocks.next(self.line, is_stuck)?;
            if text.is_empty() && self.form == JsonForm::List && !self.is_closed {
                return Err(self.blocks.broken(self.line, "the file ends before its list does"));
            }
            if text.is_empty() {
                return Ok(None);
            }
            let (mut grid, mut fields, mut found, mut at) = (CellGrid::default(), Fields::default(), Vec::new(), 0);
            while grid.lines.len() + grid.malformed.len() < most_rows
                && grid.lines.len() * self.names.len() < MOST_CELLS
            {
                let Some(end) = self.next_object(&text, &mut at)? else { break };
                fields.clear();
                let mut outcome = Ok(());
                let take = |fields: &mut Fields, _| {
                    if outcome.is_ok() {
                        outcome = self.take(fields, &mut grid, &mut found);
                        grid.lines.push((self.line, at..end));
                    }
                };
                let read = json::read(&text[at..end], &mut fields).and_then(|()| lists.each_row(&mut fields, take));
                outcome?;
                if let Err(mut flaw) = read {
                    flaw.kind = flaw.kind.replace("message", "row");
                    grid.reject(self.line, flaw, &text[at..end]);
                }
                (self.line, at) = (self.line + memchr_iter(b'\n', &text[at..end]).count() as u64, end);
            }
            self.blocks.leave(&text[at..]);
            is_stuck = at == 0;
            if !is_stuck {
                grid.width = self.names.len().max(1);
                grid.cells.spans = vec![[0, 0]; grid.width * grid.lines.len()];
                found.into_iter().for_each(|(row, place, span)| grid.cells.spans[row * grid.width + place] = span);
                return Ok(Some(CellGrid { text, ..grid }));
            }
        }
    }

    /// Moves `at` to its start, and returns its end.
    fn next_object(&mut self, text: &[u8], at: &mut usize) -> Result<Option<usize>> {
        while let Some(&byte) = text.get(*at).filter(|&&byte| byte <= b' ' || b",]".contains(&byte) || self.is_closed) {
            self.line += u64::from(byte == b'\n');
            self.is_closed |= byte == b']' && self.form == JsonForm::List;
            if byte == b'[' && text[*at + 1..].trim_ascii_start().starts_with(b"{") {
                return Err(Error::failure(format!(
                    "{}:{}: a second list of objects begins here. Put each list in a file of its own; they can be read together.",
                    self.blocks.name, self.line
                )));
            }
            *at += 1;
        }
        let rest = &text[*at..];
        let length = match (self.form, rest.first()) {
            (_, None) => return Ok(None),
            (JsonForm::Lines, _) => memchr(b'\n', rest),
            (_, Some(b'{' | b'[')) => end_of_value(rest),
            _ => rest.iter().position(|byte| b",]\n".contains(byte)),
        };
        match length {
            Some(length) if length > LONGEST_ROW => Err(self.blocks.broken(self.line, TOO_LONG)),
            None if self.blocks.has_ended && self.form != JsonForm::Lines => {
                Err(self.blocks.broken(self.line, "the object that begins here is never closed"))
            }
            _ => Ok(length
                .or(self.blocks.has_ended.then_some(rest.len()))
                .map(|length| *at + rest[..length].trim_ascii_end().len())),
        }
    }

    /// Of two fields that give one column, the one whose claim is stronger goes last.
    fn take(&mut self, fields: &Fields, grid: &mut CellGrid, found: &mut Vec<(usize, usize, CellSpan)>) -> Result<()> {
        if grid.lines.len() * self.names.len() > MOST_UNFOLDED_CELLS {
            return Err(self.blocks.broken(self.line, "its lists hold too many different fields"));
        }
        let column = |(at, (path, _)): (usize, &(_, FieldValue))| (self.mapping.naming.column(fields.at(path)), at);
        let mut named = Vec::from_iter(fields.cells.iter().enumerate().map(column));
        named.sort_by_key(|((_, rank), _)| *rank);
        for &((name, _), at) in &named {
            // Another case or spacing is the same column, unless one object has both.
            let respelled = || {
                let known = self.spellings.of(name);
                self.places.get(known).filter(|_| named.iter().all(|((other, _), _)| *other != known))
            };
            let place = self.places.get(name).or_else(respelled).copied().unwrap_or(self.names.len());
            if place == self.names.len() {
                check_width(&self.blocks.name, place + 1)?;
                self.places.insert(name.to_owned(), place);
                self.names.push(name.to_owned());
                self.spellings.learn(name);
            }
            if !matches!(fields.cells[at].1, FieldValue::Null) {
                found.push((grid.lines.len(), place, grid.cells.keep(fields.written(at).trim().as_bytes())));
            }
        }
        Ok(())
    }
}
