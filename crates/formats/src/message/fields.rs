//! One row of a message, whatever its format: a flat list of paths and values.

use std::ops::Range;

use crate::rejects::{Parsed, flaw};

/// How deep objects and lists may lie in one another.
pub const MOST_DEPTH: usize = 32;
const MOST_FIELDS: usize = 4096;
const MOST_PATH_BYTES: usize = 512;

/// Ranges are of [`Fields::text`].
#[derive(Clone, Debug)]
pub enum FieldValue {
    Null,
    Flag(bool),
    Whole(i64),
    Real(f64),
    /// In nanoseconds since 1970.
    Instant(i64),
    Text(Range<usize>),
    /// A list, or a number too long for the others, as JSON spells it.
    Json(Range<usize>),
}

#[derive(Default)]
pub struct Fields {
    pub text: String,
    /// A path joins the names of the objects round a field, and its own, with dots.
    pub cells: Vec<(Range<usize>, FieldValue)>,
    /// For each [`FieldValue::Real`] that came as text: where its path begins, in rising order, and that text. A cell keeps
    /// its path when lists are unfolded, but not its place.
    numerals: Vec<(usize, Range<usize>)>,
    next_numeral: Option<Range<usize>>,
}

pub fn too_deep<T>() -> Parsed<T> {
    Err(flaw(format!("the message is nested more than {MOST_DEPTH} deep")))
}

impl Fields {
    pub fn clear(&mut self) {
        self.text.clear();
        self.cells.clear();
        self.numerals.clear();
        self.next_numeral = None;
    }

    /// Keeps how the number of the next cell is written.
    #[inline]
    pub fn keep_numeral(&mut self, text: &str) {
        self.next_numeral = Some(self.keep(text));
    }

    /// The value at this place as its producer wrote it, which tells `1.10` from `1.1`.
    pub fn written(&self, place: usize) -> std::borrow::Cow<'_, str> {
        let (path, cell) = &self.cells[place];
        match (cell, self.numerals.binary_search_by_key(&path.start, |(start, _)| *start)) {
            (FieldValue::Real(_), Ok(found)) => self.at(&self.numerals[found].1).into(),
            _ => self.spell(cell),
        }
    }

    /// The value at this place as the name of a device or an episode. It is the same whether its producer writes
    /// 7 or 7.0, and an empty one is none.
    pub fn name(&self, place: usize) -> Option<std::borrow::Cow<'_, str>> {
        match &self.cells[place].1 {
            FieldValue::Null => None,
            FieldValue::Json(text) if self.at(text).starts_with(['[', '{']) => None,
            &FieldValue::Real(value) if value.fract() == 0.0 && value.abs() <= (1u64 << 53) as f64 => {
                Some((value as i64).to_string().into())
            }
            _ => Some(self.written(place)).filter(|text| !text.is_empty()),
        }
    }

    pub fn keep(&mut self, text: &str) -> Range<usize> {
        self.text.push_str(text);
        self.text.len() - text.len()..self.text.len()
    }

    /// The path of the field `name` of the object at `parent`, which is empty for the message itself.
    #[inline]
    pub fn path(&mut self, parent: &Range<usize>, name: &str) -> Parsed<Range<usize>> {
        if parent.len() + name.len() > MOST_PATH_BYTES {
            return Err(flaw(format!("a field's path is longer than {MOST_PATH_BYTES} bytes")));
        }
        let start = self.text.len();
        if !parent.is_empty() {
            self.text.extend_from_within(parent.clone());
            self.text.push('.');
        }
        Ok(start..self.keep(name).end)
    }

    #[inline]
    pub fn add(&mut self, path: Range<usize>, cell: FieldValue) -> Parsed<()> {
        if let Some(numeral) = self.next_numeral.take() {
            self.numerals.push((path.start, numeral));
        }
        if self.cells.len() == MOST_FIELDS {
            return Err(flaw(format!("the message has more than {MOST_FIELDS} fields")));
        }
        self.cells.push((path, cell));
        Ok(())
    }

    #[inline]
    pub fn at(&self, range: &Range<usize>) -> &str {
        &self.text[range.clone()]
    }

    /// The value as text, without quotes.
    pub fn spell(&self, cell: &FieldValue) -> std::borrow::Cow<'_, str> {
        match cell {
            FieldValue::Null => "null".into(),
            FieldValue::Flag(flag) => flag.to_string().into(),
            FieldValue::Whole(number) => number.to_string().into(),
            FieldValue::Real(number) => format!("{number:?}").into(),
            &FieldValue::Instant(nanoseconds) => {
                let time = chrono::DateTime::from_timestamp_nanos(nanoseconds);
                time.to_rfc3339_opts(chrono::SecondsFormat::AutoSi, true).into()
            }
            FieldValue::Text(range) | FieldValue::Json(range) => self.at(range).into(),
        }
    }

    /// The cells at these places as one JSON object.
    pub fn object(&self, places: &[usize]) -> String {
        let quoted = |text: &str| serde_json::Value::from(text).to_string();
        let member = |&place: &usize| {
            let (path, cell) = &self.cells[place];
            let is_text = matches!(cell, FieldValue::Text(_) | FieldValue::Instant(_))
                || matches!(cell, FieldValue::Real(number) if !number.is_finite());
            let value = if is_text { self.spell(cell) } else { self.written(place) };
            format!("{}:{}", quoted(self.at(path)), if is_text { quoted(&value).into() } else { value })
        };
        format!("{{{}}}", places.iter().map(member).collect::<Vec<_>>().join(","))
    }
}
