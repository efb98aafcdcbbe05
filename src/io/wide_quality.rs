//! Columns that say whether a wide table's values are good.

use std::collections::BTreeMap;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray};
use arrow::compute::{cast, nullif};
use arrow::datatypes::DataType;

use super::columns::missing_column;
use super::header::{Column, Doubt, Header};
use super::quality::Qualities;
use super::read::Table;
use super::settings::InputSettings;
use super::text_values::{is_missing, loose};
use crate::error::Result;

const NAMES: [&str; 5] = ["quality", "statuscode", "status", "validity", "qualität"];
/// Of numbers, only OPC's plain "good" marks a column of qualities.
const OPC_GOOD: f64 = 192.0;
const FIRST_ROWS: usize = 1024;

/// Makes the values null whose `codes` are bad, and notes them by row.
pub fn good_only(
    column: ArrayRef,
    name: &str,
    codes: &ArrayRef,
    qualities: &Qualities,
    marks: &mut BTreeMap<usize, Vec<String>>,
) -> Result<ArrayRef> {
    let codes = cast(codes, &DataType::Utf8)?;
    let values = super::floats(&column)?;
    let is_bad = |(row, code): (usize, Option<&str>)| {
        let is_bad = |code: &str| !is_missing(code) && qualities.is_bad(code);
        Some(column.is_valid(row) && code.map(str::trim).is_some_and(is_bad))
    };
    let bad: BooleanArray = codes.as_string::<i32>().iter().enumerate().map(is_bad).collect();
    bad.values().set_indices().for_each(|row| marks.entry(row).or_default().push(format!("{name}={}", values[row])));
    Ok(nullif(&column, &bad)?)
}

/// The column's first codes, from the first file that has it.
fn first_codes(tables: &[Table], name: &str) -> Result<Vec<String>> {
    let Some(table) = tables.iter().find(|table| table.header.column(name).is_some()) else { return Ok(Vec::new()) };
    let Some(chunk) = table.skim(&[name], FIRST_ROWS)?.next().transpose()? else { return Ok(Vec::new()) };
    let Ok(codes) = cast(&chunk.batch[name], &DataType::Utf8) else { return Ok(Vec::new()) };
    let codes = codes.as_string::<i32>().iter().flatten().map(str::trim).filter(|code| !is_missing(code));
    Ok(codes.map(str::to_owned).collect())
}

/// The column that `quality` is about: the one that it is named after, or the only one that holds numbers.
fn subject<'a>(quality: &str, numbers: &[&'a Column]) -> Option<&'a Column> {
    let plain = |name: &str| loose(name).replace(['.', ':', '(', ')'], "");
    let name = plain(quality);
    let stem = NAMES.iter().find_map(|word| name.strip_suffix(word).or_else(|| name.strip_prefix(word)))?;
    let others = Vec::from_iter(numbers.iter().copied().filter(|column| column.name != quality));
    match others[..] {
        [only] if stem.is_empty() => Some(only),
        _ => others.into_iter().find(|column| plain(&column.name) == stem),
    }
}

/// Finds the columns of qualities, and asks about those that the settings name in vain.
///
/// A plain `status` beside several channels may be the machine's or the product's, so it takes a setting.
/// Where a model `remembers` a column of qualities, the field logs may lack it.
pub fn settle(
    tables: &[Table],
    all: &Header,
    settings: &mut InputSettings,
    remembers: bool,
    notes: &mut Vec<String>,
) -> Result<Vec<Doubt>> {
    let mut doubts = Vec::new();
    let asked = settings.quality.iter().chain(settings.columns.values().filter_map(|own| own.quality.as_ref()));
    let mut qualities = Vec::from_iter(asked.filter(|name| !name.is_empty()).cloned());
    qualities.sort();
    qualities.dedup();
    for name in &qualities {
        if all.column(name).is_some() {
            let seen = first_codes(tables, name)?.into_iter().collect();
            doubts.extend(Qualities::new(name.clone(), settings).settle(&seen));
        } else if !remembers {
            doubts.push(Doubt::new("", missing_column(all, name, "Check the setting that names it as a quality.")));
        }
    }
    let keys = Vec::from_iter([&settings.device, &settings.episode, &settings.time].into_iter().flatten().cloned());
    let is_key = |name: &str| keys.iter().any(|key| key == name || key.split(',').any(|part| part.trim() == name));
    let numbers =
        Vec::from_iter(all.columns.iter().filter(|column| column.mostly.is_numeric() && !is_key(&column.name)));
    for Column { name, mostly, .. } in all.columns.iter().filter(|column| !is_key(&column.name)) {
        let Some(subject) = subject(name, &numbers).map(|column| &column.name) else { continue };
        let is_set =
            settings.quality.is_some() || settings.columns.get(subject).is_some_and(|own| own.quality.is_some());
        if is_set || *mostly == DataType::Boolean {
            continue;
        }
        let codes = first_codes(tables, name)?;
        let known = Qualities::new(name.clone(), &InputSettings::default());
        let is_code = |code: &&String| {
            code.parse::<f64>().map_or(known.is_good(code) || known.is_bad(code), |number| number == OPC_GOOD)
        };
        if 2 * codes.iter().filter(is_code).count() > codes.len() {
            notes.push(format!("`{name}` is read as the quality of `{subject}`; input.quality='' ignores it."));
            settings.columns.entry(subject.clone()).or_default().quality = Some(name.clone());
            qualities.push(name.clone());
        }
    }
    for name in qualities.into_iter().filter(|name| all.column(name).is_some_and(|column| column.mostly.is_numeric())) {
        settings.columns.entry(name).or_default().ignore = true;
    }
    Ok(doubts)
}
