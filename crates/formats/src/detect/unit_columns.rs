//! Finds the columns that hold another column's unit.

use crate::read::{InputTable, SCAN_ROWS};
use crate::settings::input::InputSettings;
use crate::table::cells::strings;
use crate::table::header::{Ambiguity, Column};
use crate::values::text::{is_missing, loose};
use crate::values::units::{SUFFIXES, are_same};
use undrift_core::error::Result;

/// A column such as `temp_unit` or `temp.unit` gives the unit of `temp` or `temp.value`, and must keep to one.
pub fn read_unit_columns(table: &mut InputTable, settings: &InputSettings) -> Result<()> {
    let plain = |name: &str| loose(name).replace('.', "");
    let pair = |units: &Column| {
        let name = plain(&units.name);
        let stem = SUFFIXES.iter().find_map(|word| name.strip_suffix(word)).filter(|stem| !stem.is_empty())?;
        let is_subject = |column: &&Column| {
            column.mostly.is_numeric() && [stem, &format!("{stem}value")].contains(&plain(&column.name).as_str())
        };
        Some((table.header.columns.iter().find(is_subject)?.name.clone(), units.name.clone()))
    };
    let texts = table.header.columns.iter().filter(|column| column.mostly.is_string());
    let is_open = |(name, _): &(String, String)| settings.columns.get(name).is_none_or(|own| own.unit.is_none());
    let pairs = Vec::from_iter(texts.filter_map(pair).filter(is_open));
    if pairs.is_empty() {
        return Ok(());
    }
    let mut found = vec![Vec::<String>::new(); pairs.len()];
    for chunk in table.skim(&Vec::from_iter(pairs.iter().map(|(_, units)| units)), SCAN_ROWS)? {
        let batch = chunk?.batch;
        for ((_, units), found) in pairs.iter().zip(&mut found) {
            for unit in strings(&batch[units.as_str()])?.iter().flatten().filter(|unit| !is_missing(unit)) {
                if found.len() < 2 && found.iter().all(|known| known != unit && !are_same(known, unit)) {
                    found.push(unit.to_owned());
                }
            }
        }
    }
    let header = &mut table.header;
    for ((name, units), found) in pairs.into_iter().zip(found) {
        if let [first, second] = &found[..] {
            let question = format!(
                "{}: by column `{units}`, `{name}` is in `{first}` and also in `{second}`. Convert the values to one unit; if these are two names for one, set input.columns.{name}.unit='{first}'.",
                header.name
            );
            header.ambiguities.push(Ambiguity::in_column(&name, question));
        }
        header.units.extend(found.into_iter().next().map(|unit| (name, unit)));
    }
    Ok(())
}
