//! Detects measurements in a column of text, which would otherwise silently fail to become a channel.

use std::collections::HashSet;

use crate::read::InputTable;
use crate::table::cells::strings;
use crate::table::header::Ambiguity;
use crate::values::embedded::{FEWEST_LEVELS, holds_a_measurement};
use crate::values::text::{number, stands_for_nothing};
use undrift_core::error::Result;

const FIRST_ROWS: usize = 256;

/// Judges the columns for which `is_free` holds, those without a role, by the table's first rows.
pub fn detect(table: &InputTable, is_free: impl Fn(&str) -> bool) -> Result<Vec<Ambiguity>> {
    let texts = table.header.columns.iter().filter(|column| column.mostly.is_string() && is_free(&column.name));
    let names = Vec::from_iter(texts.map(|column| column.name.as_str()));
    if names.is_empty() {
        return Ok(Vec::new());
    }
    let Some(chunk) = table.skim(&names, FIRST_ROWS)?.next().transpose()? else { return Ok(Vec::new()) };
    let mut ambiguities = Vec::new();
    for name in names {
        let column = strings(&chunk.batch[name])?;
        let cells = Vec::from_iter(column.iter().flatten().filter(|cell| !stands_for_nothing(cell, &[])));
        let measured = Vec::from_iter(cells.iter().copied().filter(|cell| holds_a_measurement(cell)));
        if 2 * measured.len() <= cells.len() || HashSet::<&&str>::from_iter(&measured).len() < FEWEST_LEVELS {
            continue;
        }
        let setting = format!("input.columns.{name}.ignore=true");
        let is_plain = number(measured[0].trim(), false).is_some();
        let remedy = if is_plain { "name it in --channels" } else { "export the numbers alone" };
        let question = format!(
            "{}: column `{name}` is text, but holds numbers, such as `{}`. If it is a sensor, {remedy}; if not, set {setting}.",
            table.header.name, measured[0]
        );
        ambiguities.push(Ambiguity::new(setting, question));
    }
    Ok(ambiguities)
}
