//! Numbers within text, such as `950 W` or `T=48.1`. Each test is as strict as its use needs: a [`Quantity`] is
//! converted, and the others only raise a question.

use super::text::number;
use crate::time::spelling::is_date_or_time;

/// A measurement has at least this many distinct values. Labels such as `v1.2` or `Room 1.01` have fewer.
pub const FEWEST_LEVELS: usize = 12;
const LONGEST_CELL: usize = 32;

/// With either decimal mark.
fn is_number(text: &str) -> bool {
    number(text, false).or_else(|| number(text, true)).is_some()
}

/// A cell such as `1.02 kW` or `48,1°C`.
pub struct Quantity<'a> {
    pub number: &'a str,
    pub unit: &'a str,
}

impl<'a> Quantity<'a> {
    pub fn read(cell: &'a str) -> Option<Self> {
        let (digits, unit) =
            cell.split_at(cell.find(|symbol: char| symbol.is_alphabetic() || "°%‰℃℉".contains(symbol))?);
        let has_more_numbers = unit.as_bytes().windows(2).any(|pair| pair.iter().all(u8::is_ascii_digit));
        let is_unit =
            unit.chars().count() <= 10 && !has_more_numbers && !["am", "pm"].contains(&unit.to_lowercase().as_str());
        let digits = digits.trim_end();
        (is_unit && is_number(digits)).then_some(Self { number: digits, unit })
    }
}

/// Whether the text has one number, and that has decimals, as `T=48.1` and `[48,1]` do.
pub fn holds_a_measurement(cell: &str) -> bool {
    let pieces = cell.split(|symbol: char| !symbol.is_ascii_digit() && !".,".contains(symbol));
    let mut numbers = pieces.map(|piece| piece.trim_matches(['.', ','])).filter(|piece| !piece.is_empty());
    let is_decimal = |piece: &str| piece.contains(['.', ',']) && is_number(piece);
    cell.len() <= LONGEST_CELL
        && numbers.next().is_some_and(is_decimal)
        && numbers.next().is_none()
        && !is_date_or_time(cell)
}

/// Whether the word begins with a number, as `950 W` does, or `48,1` where the decimal mark is a point.
pub fn hides_number(word: &str) -> bool {
    let end = word.find(|symbol: char| !symbol.is_ascii_digit() && !"+-.,".contains(symbol)).unwrap_or(word.len());
    let (digits, unit) = word.split_at(end);
    is_number(digits) && unit.bytes().filter(u8::is_ascii_digit).count() <= 1 && !is_date_or_time(word)
}
