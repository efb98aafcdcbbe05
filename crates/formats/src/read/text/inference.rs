//! Finds each column's type and decimal mark. It reads every cell, since a guess from the first rows
//! would misread the later ones.

use std::collections::BTreeSet;

use arrow::datatypes::DataType;

use super::grid::CellGrid;
use crate::ambiguity::hidden_numbers::FEWEST_LEVELS;
use crate::text_values::{boolean, is_digits, is_missing, number, plain_integer, stands_for_nothing, truth};
use crate::units::{self, Quantity};

const MOST_UNITS: usize = 16;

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
    /// Those that need a decimal point, and a decimal comma.
    marked: [u64; 2],
    /// Those like `1.234`, and like `1,234`.
    either: [u64; 2],
    /// Those like `1.234.567`, which may as well be addresses.
    dotted: u64,
    truths: u64,
    switches: u64,
    words: u64,
    /// The line and the text of the first like `1,234`.
    pub doubtful: Option<(u64, String)>,
    /// Some number is like `1.10`, which a float would not tell from `1.1`.
    pub has_trailing_zeros: bool,
    /// Numbers with a unit, which are also counted as numbers, and their units.
    quantities: u64,
    units: BTreeSet<String>,
    /// They are measurements, and no labels such as `2.1a` or `3 West`: a known unit stands apart from its number, or
    /// the numbers with decimals come in many kinds.
    has_measurement: bool,
    levels: BTreeSet<String>,
}

/// Has the top bit of the first byte that is no digit, and of none before. A byte is a digit if neither adding
/// 0x46 nor taking 0x30 sets that bit.
#[inline(always)]
fn others(eight: &[u8]) -> u64 {
    let word = eight.first_chunk().map_or(0, |&bytes| u64::from_le_bytes(bytes));
    (word.wrapping_add(0x4646_4646_4646_4646) | word.wrapping_sub(0x3030_3030_3030_3030)) & 0x8080_8080_8080_8080
}

/// The count of a cell's first bytes that are digits.
#[inline(always)]
fn digits(cell: &[u8]) -> usize {
    match others(cell) {
        others if others != 0 && cell.len() >= 8 => others.trailing_zeros() as usize / 8,
        _ => cell.iter().take_while(|byte| byte.is_ascii_digit()).count(),
    }
}

/// Three words cover a long fraction whatever its length, which spares the processor a guess.
#[inline(always)]
fn is_all_digits(cell: &[u8]) -> bool {
    match cell.len() {
        length @ 8..=24 => others(cell) | others(&cell[length / 2 - 4..]) | others(&cell[length - 8..]) == 0,
        _ => cell.iter().all(u8::is_ascii_digit),
    }
}

#[inline(always)]
fn has_trailing_zero(fraction: &[u8]) -> bool {
    fraction.last() == Some(&b'0') && fraction.iter().any(|&digit| digit != b'0')
}

impl TypeInference {
    /// `own` are the user's words for a missing value.
    pub fn add(&mut self, grid: &CellGrid, place: usize, own: &[String]) {
        for (cell, (line, _)) in grid.column(place).zip(&grid.lines).filter(|(cell, _)| !cell.is_empty()) {
            let unsigned = cell.strip_prefix(b"-").unwrap_or(cell);
            let whole = digits(unsigned);
            let is_padded = whole == 0 || unsigned[0] == b'0' && whole > 1;
            match &unsigned[whole..] {
                [] if !is_padded && whole < 19 && cell != b"-0" => self.integers += 1,
                [b'.', fraction @ ..] if !is_padded && is_all_digits(fraction) => {
                    self.has_trailing_zeros = self.has_trailing_zeros || has_trailing_zero(fraction);
                    let may_group = fraction.len() == 3 && whole <= 3 && unsigned[0] != b'0';
                    *if may_group { &mut self.either[0] } else { &mut self.marked[0] } += 1;
                }
                // Dates and times.
                [b'-' | b'/' | b':', b'0'..=b'9', ..] if whole > 0 => self.words += 1,
                // Once words far outnumber all else, their kind no longer matters.
                _ if whole == 0 && self.words > 1000 && self.words > 100 * self.numbers() && unsigned.len() > 20 => {
                    self.words += 1
                }
                _ => self.add_other(str::from_utf8(cell).unwrap_or(""), *line, own),
            }
        }
    }

    fn add_other(&mut self, cell: &str, line: u64, own: &[String]) {
        let is_named = cell.starts_with(|mark: char| mark.is_alphabetic() && !"iI".contains(mark));
        let readings = if is_named { [None; 2] } else { [false, true].map(|comma| number(cell, comma)) };
        if !is_named
            && readings == [None; 2]
            && let Some(quantity) = Quantity::read(cell)
            && !stands_for_nothing(cell, own)
        {
            return self.add_quantity(cell, &quantity, line, own);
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
            [Some(_), Some(_)] if cell.contains('.') => &mut self.either[0],
            [Some(_), Some(_)] => {
                self.doubtful.get_or_insert_with(|| (line, cell.to_owned()));
                &mut self.either[1]
            }
            [Some(_), None] => &mut self.marked[0],
            [None, Some(_)] if cell.contains(',') => &mut self.marked[1],
            [None, Some(_)] => &mut self.dotted,
            _ if truth(cell).is_some() => &mut self.truths,
            _ if boolean(cell).is_some() => &mut self.switches,
            _ if (!is_named || !own.is_empty() || cell.bytes().all(|byte| !byte.is_ascii_digit()))
                && stands_for_nothing(cell, own) =>
            {
                &mut self.error_texts
            }
            _ => &mut self.words,
        } += 1;
    }

    fn add_quantity(&mut self, cell: &str, &Quantity { number, unit }: &Quantity<'_>, line: u64, own: &[String]) {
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
        self.add_other(number, line, own);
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
        self.integers + self.floats + self.codes + self.marked.iter().chain(&self.either).sum::<u64>()
    }

    pub fn is_empty(&self) -> bool {
        self.numbers() + self.missing_words + self.error_texts + self.dotted + self.truths + self.switches + self.words
            == 0
    }

    /// Whether its own numbers show that the decimal mark is a comma, or is not.
    pub fn decimal_comma(&self) -> Option<bool> {
        (self.marked != [0, 0] && self.numbers() >= self.words).then_some(self.marked[1] > self.marked[0])
    }

    /// Whether it has numbers like `1.234`, and like `1,234`.
    pub fn has_either(&self) -> [bool; 2] {
        self.either.map(|count| count > 0 && self.numbers() >= self.words)
    }

    /// The type of all cells, and that of most.
    pub fn types(&self, decimal_comma: bool) -> (DataType, DataType) {
        let (misfits, booleans) = (self.marked[usize::from(!decimal_comma)], self.truths + self.switches);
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
        (if others + self.error_texts == 0 { mostly.clone() } else { DataType::Utf8 }, mostly)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_other_byte_at_any_place_ends_the_digits() {
        for (length, other) in (1..30).flat_map(|length| (0..=255u8).map(move |other| (length, other))) {
            for place in 0..length {
                let mut cell = Vec::from_iter((b'0'..=b'9').cycle().take(length));
                cell[place] = other;
                let expected = if other.is_ascii_digit() { length } else { place };
                assert_eq!((digits(&cell), is_all_digits(&cell)), (expected, expected == length));
            }
        }
    }
}
