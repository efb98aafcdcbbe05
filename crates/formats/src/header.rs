//! What must be known of a file or a stream to make sense of its rows.

use std::collections::{HashMap, HashSet};

use arrow::datatypes::DataType;

use crate::text_values::loose;
use crate::time::spelling::stated_offset;

#[derive(Clone, Default)]
pub struct Header {
    pub name: String,
    pub columns: Vec<Column>,
    /// What the lines under a column's name say.
    pub units: HashMap<String, String>,
    /// A name that several columns had, and the one that a later of them was given.
    pub twins: Vec<(String, String)>,
    /// A line above the header that names a zone other than UTC.
    pub line_about_zone: Option<String>,
    pub doubts: Vec<Ambiguity>,
    /// Those that arise if another file of the input has decimal commas.
    pub assumed_points: Vec<Ambiguity>,
    pub notes: Vec<String>,
}

#[derive(Clone)]
pub struct Column {
    pub name: String,
    /// For text, the narrowest type that holds every cell.
    pub data_type: DataType,
    /// The type that holds most cells; it differs where a few cells of a text file's column are bad.
    pub mostly: DataType,
    pub decimal_comma: bool,
    /// If its cells carry their units, as `1.02 kW` does: the one that they are read in.
    pub unit_in_cells: Option<String>,
    /// Some cell of text is like `1.10`, so its numbers would not do as names.
    pub has_trailing_zeros: bool,
    /// The seconds east of UTC that its name or its unit gives for its times.
    pub utc_offset: Option<i64>,
}

/// There are two readings, and the user must choose. `check` goes on with one of them.
#[derive(Clone, PartialEq)]
pub struct Ambiguity {
    /// One answer, as `--set` takes it.
    pub setting: String,
    pub question: String,
    /// If it matters only where this column is used.
    pub column: Option<String>,
}

impl Ambiguity {
    pub fn new(setting: impl Into<String>, question: String) -> Self {
        Self { setting: setting.into(), question, column: None }
    }
}

impl Column {
    pub fn new(name: &str, data_type: DataType) -> Self {
        Self {
            name: name.to_owned(),
            mostly: data_type.clone(),
            data_type,
            decimal_comma: false,
            unit_in_cells: None,
            has_trailing_zeros: false,
            utc_offset: None,
        }
    }
}

impl Header {
    pub fn new(name: &str, columns: Vec<Column>) -> Self {
        Self { name: name.to_owned(), columns, ..Self::default() }
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// The first of these that a column is called, but for case and spacing.
    pub fn find<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Option<&Column> {
        let alike = |name: &str| self.columns.iter().find(|column| loose(&column.name) == loose(name));
        names.into_iter().find_map(|name| self.column(name).or_else(|| alike(name)))
    }

    pub fn decimal_comma(&self, name: &str) -> bool {
        self.column(name).is_some_and(|column| column.decimal_comma)
    }

    /// Of the time that these columns spell.
    pub fn utc_offset(&self, time: &[String]) -> Option<i64> {
        time.iter().find_map(|name| self.column(name)?.utc_offset)
    }

    pub fn names(&self) -> Vec<&str> {
        self.columns.iter().map(|column| column.name.as_str()).collect()
    }
}

/// The names that the settings, the model and earlier files use, so that another case or spacing is the same column.
#[derive(Clone, Default)]
pub struct Spellings(HashMap<String, HashSet<String>>);

impl Spellings {
    /// A logger that names its offset from UTC in the time's header changes it twice a year.
    fn key(name: &str) -> String {
        loose(&stated_offset(name).map_or_else(|| name.to_owned(), |stated| name.replace(stated.text, "")))
    }

    pub fn learn(&mut self, name: &str) {
        self.0.entry(Self::key(name)).or_default().insert(name.to_owned());
    }

    /// The one known name that this is a spelling of, or else itself.
    pub fn of<'a>(&'a self, name: &'a str) -> &'a str {
        self.0
            .get(&Self::key(name))
            .filter(|known| known.len() == 1)
            .and_then(|known| known.iter().next())
            .map_or(name, String::as_str)
    }

    /// Columns that differ from one another only so, as `MM` and `mm` do, keep their names.
    pub fn impose(&mut self, header: &mut Header) {
        let mut own = Self::default();
        header.columns.iter().for_each(|column| own.learn(&column.name));
        let spelled = |name: &str| {
            if own.0.get(&Self::key(name)).is_some_and(|alike| alike.len() == 1) {
                self.of(name).to_owned()
            } else {
                name.to_owned()
            }
        };
        let doubted =
            header.doubts.iter_mut().chain(&mut header.assumed_points).filter_map(|doubt| doubt.column.as_mut());
        let twins = header.twins.iter_mut().flat_map(|(first, later)| [first, later]);
        header
            .columns
            .iter_mut()
            .map(|column| &mut column.name)
            .chain(doubted)
            .chain(twins)
            .for_each(|name| *name = spelled(name));
        header.units = header.units.drain().map(|(name, unit)| (spelled(&name), unit)).collect();
        header.columns.iter().for_each(|column| self.learn(&column.name));
    }
}
