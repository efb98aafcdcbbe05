//! Finds each column's type and decimal mark. It reads every cell, since a guess from the first rows
//! would misread the later ones.

use std::collections::BTreeSet;

use arrow_schema::DataType;

use super::grid::CellGrid;
use crate::table::header::Column;
use crate::values::embedded::{FEWEST_LEVELS, Quantity};
use crate::values::text::{boolean, is_digits, is_missing, number, plain_integer, stands_for_nothing, truth};
use crate::values::units;

const MOST_UNITS: usize = 16;

#[derive(Clone, Copy, Default)]
pub struct ByMark<T> {
    pub point: T,
    pub comma: T,
}

impl<T> ByMark<T> {
    /// The entry of the mark that is not the decimal mark.
    pub fn other_than(self, decimal_comma: bool) -> T {
        if decimal_comma { self.point } else { self.comma }
    }
}

#[derive(Clone, Default)]
pub struct Example {
    pub line: u64,
    pub cell: String,
}

/// How many cells are of each kind.
#[derive(Clone, Default)]
pub struct TypeInference {
    missing_words: u64,
    error_texts: u64,
    integers: u64,
    /// Numbers that are the same with either decimal mark, such as `1e3` or `1 000`.
    floats: u64,
    /// Numbers that would not come back the same, such as `007` or one of twenty digits.
    codes: u64,
    /// Numbers whose mark can only be a decimal mark.
    marked: ByMark<u64>,
    /// Numbers like `1.234` and `1,234`, whose mark may also group thousands.
    ambiguous: ByMark<u64>,
    /// Those like `1.234.567`, which may as well be addresses.
    dotted: u64,
    truths: u64,
    switches: u64,
    words: u64,
    pub first_ambiguous_comma: Example,
    /// Some number is like `1.10`, which a float would not tell from `1.1`.
    has_trailing_zeros: bool,
    /// Numbers with a unit, which are also counted as numbers, and their units.
    quantities: u64,
    units: BTreeSet<String>,
    /// The quantities are measurements, and not labels such as `2.1a` or `3 West`: a known unit is set apart from its
    /// number, or the numbers with decimals have many distinct values (`levels`).
    has_measurement: bool,
    levels: BTreeSet<String>,
}

#[inline(always)]
fn has_trailing_zero(fraction: &[u8]) -> bool {
    fraction.last() == Some(&b'0') && fraction.iter().any(|&digit| digit != b'0')
}

impl TypeInference {
    /// `missing` are the user's words for a missing value.
    pub fn add(&mut self, grid: &CellGrid, place: usize, missing: &[String]) {
        for (cell, line) in grid.column(place).zip(&grid.lines).filter(|(cell, _)| !cell.is_empty()) {
            let unsigned = cell.strip_prefix(b"-").unwrap_or(cell);
            let whole = unsigned.iter().take_while(|byte| byte.is_ascii_digit()).count();
            let is_padded = whole == 0 || unsigned[0] == b'0' && whole > 1;
            match &unsigned[whole..] {
                [] if !is_padded && whole < 19 && cell != b"-0" => self.integers += 1,
                [b'.', fraction @ ..] if !is_padded && fraction.iter().all(u8::is_ascii_digit) => {
                    self.has_trailing_zeros = self.has_trailing_zeros || has_trailing_zero(fraction);
                    let may_group = fraction.len() == 3 && whole <= 3 && unsigned[0] != b'0';
                    *if may_group { &mut self.ambiguous.point } else { &mut self.marked.point } += 1;
                }
                // Dates and times.
                [b'-' | b'/' | b':', b'0'..=b'9', ..] if whole > 0 => self.words += 1,
                // Once words far outnumber all else, their kind no longer matters.
                _ if whole == 0 && self.words > 1000 && self.words > 100 * self.numbers() && unsigned.len() > 20 => {
                    self.words += 1
                }
                _ => self.add_other(str::from_utf8(cell).unwrap_or(""), line.number, missing),
            }
        }
    }

    fn add_other(&mut self, cell: &str, line: u64, missing: &[String]) {
        let is_named = cell.starts_with(|mark: char| mark.is_alphabetic() && !"iI".contains(mark));
        let readings = if is_named { [None; 2] } else { [false, true].map(|comma| number(cell, comma)) };
        if !is_named
            && readings == [None; 2]
            && let Some(quantity) = Quantity::read(cell)
            && !stands_for_nothing(cell, missing)
        {
            return self.add_quantity(cell, &quantity, line, missing);
        }
        if let (Some(_), Some((_, fraction))) = (readings[1], cell.split_once(',')) {
            self.has_trailing_zeros |= has_trailing_zero(fraction.as_bytes());
        }
        let is_padded = matches!(cell.trim_start_matches('-').as_bytes(), [b'0', b'0'..=b'9', ..]);
        *match readings {
            _ if is_missing(cell) => &mut self.missing_words,
            [Some(_), _] if plain_integer(cell).is_some() => &mut self.integers,
            [Some(_), _] if is_padded || is_digits(cell.trim_start_matches('+')) => &mut self.codes,
            [Some(point), Some(comma)] if point == comma => &mut self.floats,
            [Some(_), Some(_)] if cell.contains('.') => &mut self.ambiguous.point,
            [Some(_), Some(_)] => {
                if self.ambiguous.comma == 0 {
                    self.first_ambiguous_comma = Example { line, cell: cell.to_owned() };
                }
                &mut self.ambiguous.comma
            }
            [Some(_), None] => &mut self.marked.point,
            [None, Some(_)] if cell.contains(',') => &mut self.marked.comma,
            [None, Some(_)] => &mut self.dotted,
            _ if truth(cell).is_some() => &mut self.truths,
            _ if boolean(cell).is_some() => &mut self.switches,
            _ if (!is_named || !missing.is_empty() || cell.bytes().all(|byte| !byte.is_ascii_digit()))
                && stands_for_nothing(cell, missing) =>
            {
                &mut self.error_texts
            }
            _ => &mut self.words,
        } += 1;
    }

    fn add_quantity(&mut self, cell: &str, &Quantity { number, unit }: &Quantity<'_>, line: u64, missing: &[String]) {
        if !self.has_measurement {
            let is_set_apart = cell.len() > number.len() + unit.len() || !unit.starts_with(char::is_alphabetic);
            if number.contains(['.', ',']) && !self.levels.contains(number) {
                self.levels.insert(number.to_owned());
            }
            self.has_measurement = self.levels.len() >= FEWEST_LEVELS || is_set_apart && units::is_known(unit);
        }
        if self.units.len() < MOST_UNITS && !self.units.contains(unit) {
            self.units.insert(unit.to_owned());
        }
        self.quantities += 1;
        self.add_other(number, line, missing);
    }

    /// The units in its cells, if most carry one.
    pub fn units(&self) -> Vec<&str> {
        let mut found = Vec::from_iter(self.units.iter().map(String::as_str));
        // Beside `1.2 K`, a bare 950 is on another scale.
        let has_scales = self.quantities < self.numbers() && found.iter().any(|unit| units::is_multiplier(unit));
        if self.numbers() < self.words || 2 * self.quantities <= self.numbers() {
            return Vec::new();
        }
        if has_scales {
            found.push("none");
        }
        found
    }

    fn numbers(&self) -> u64 {
        self.integers + self.floats + self.codes + self.fractions()
    }

    fn fractions(&self) -> u64 {
        self.marked.point + self.marked.comma + self.ambiguous.point + self.ambiguous.comma
    }

    pub fn has_fractions(&self) -> bool {
        self.fractions() > self.words
    }

    pub fn is_empty(&self) -> bool {
        self.numbers() + self.missing_words + self.error_texts + self.dotted + self.truths + self.switches + self.words
            == 0
    }

    /// Whether its own numbers show that the decimal mark is a comma, or is not.
    pub fn decimal_comma(&self) -> Option<bool> {
        (self.marked.point + self.marked.comma > 0 && self.numbers() >= self.words)
            .then_some(self.marked.comma > self.marked.point)
    }

    /// Whether it has numbers like `1.234`, and like `1,234`.
    pub fn has_ambiguous(&self) -> ByMark<bool> {
        let has = |count: u64| count > 0 && self.numbers() >= self.words;
        ByMark { point: has(self.ambiguous.point), comma: has(self.ambiguous.comma) }
    }

    /// The column, with the type of all its cells and that of most.
    pub fn column(&self, name: &str, decimal_comma: bool) -> Column {
        let misfits = self.marked.other_than(decimal_comma);
        let booleans = self.truths + self.switches;
        let (dotted, addresses) = if decimal_comma { (self.dotted, 0) } else { (0, self.dotted) };
        let labels = if !self.has_measurement || self.units().is_empty() { self.quantities } else { 0 };
        let numbers = (self.numbers() + dotted - misfits).saturating_sub(labels);
        let words = self.words + misfits + addresses + labels;
        let (mostly, others) = match () {
            () if numbers + booleans + words == 0 => (DataType::Null, self.missing_words),
            () if booleans > numbers + words => (DataType::Boolean, numbers + words + self.switches),
            () if numbers < words => (DataType::Utf8, 0),
            () if self.quantities > labels => (DataType::Float64, self.quantities),
            () if self.numbers() + dotted - misfits == self.integers && booleans == 0 => (DataType::Int64, words),
            () => (DataType::Float64, self.codes + booleans + words),
        };
        let data_type = if others + self.error_texts == 0 { mostly.clone() } else { DataType::Utf8 };
        Column { mostly, decimal_comma, has_trailing_zeros: self.has_trailing_zeros, ..Column::new(name, data_type) }
    }
}
