//! Measurements in a column of text, which would silently be no channel.

use std::collections::HashSet;

use arrow::array::AsArray;
use arrow::compute::cast;
use arrow::datatypes::DataType;

use crate::header::Ambiguity;
use crate::read::InputTable;
use crate::text_values::{number, stands_for_nothing};
use crate::time::spelling::is_moment;
use undrift_core::error::Result;

const FIRST_ROWS: usize = 256;
/// Labels such as `v1.2` or `Room 1.01` come in few kinds.
pub const FEWEST_LEVELS: usize = 12;
const LONGEST_CELL: usize = 32;

/// Whether the text has one number, and that has decimals, as `T=48.1` and `[48,1]` do.
fn holds_a_measurement(cell: &str) -> bool {
    let pieces = cell.split(|mark: char| !mark.is_ascii_digit() && !".,".contains(mark));
    let mut numbers = pieces.map(|piece| piece.trim_matches(['.', ','])).filter(|piece| !piece.is_empty());
    let is_decimal = |piece: &str| piece.contains(['.', ',']) && number(piece, false).or(number(piece, true)).is_some();
    cell.len() <= LONGEST_CELL && numbers.next().is_some_and(is_decimal) && numbers.next().is_none() && !is_moment(cell)
}

/// By the table's first rows, for the columns that are `free` of a role.
pub fn doubts(table: &InputTable, is_free: impl Fn(&str) -> bool) -> Result<Vec<Ambiguity>> {
    let texts = table.header.columns.iter().filter(|column| column.mostly.is_string() && is_free(&column.name));
    let names = Vec::from_iter(texts.map(|column| column.name.as_str()));
    if names.is_empty() {
        return Ok(Vec::new());
    }
    let Some(chunk) = table.skim(&names, FIRST_ROWS)?.next().transpose()? else { return Ok(Vec::new()) };
    let mut doubts = Vec::new();
    for name in names {
        let column = cast(&chunk.batch[name], &DataType::Utf8)?;
        let cells =
            Vec::from_iter(column.as_string::<i32>().iter().flatten().filter(|cell| !stands_for_nothing(cell, &[])));
        let measured = Vec::from_iter(cells.iter().copied().filter(|cell| holds_a_measurement(cell)));
        if 2 * measured.len() <= cells.len() || HashSet::<&&str>::from_iter(&measured).len() < FEWEST_LEVELS {
            continue;
        }
        let setting = format!("input.columns.{name}.ignore=true");
        let remedy = if number(measured[0].trim(), false).is_some() {
            "name it in --channels"
        } else {
            "export the numbers alone"
        };
        let question = format!(
            "{}: column `{name}` is text, but holds numbers, such as `{}`. If it is a sensor, {remedy}; if not, set {setting}.",
            table.header.name, measured[0]
        );
        doubts.push(Ambiguity::new(setting, question));
    }
    Ok(doubts)
}
