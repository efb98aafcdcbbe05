//! Units, under a column's name or in its cells. They are compared between files and with the model's.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StringArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;

use crate::header::{Ambiguity, Column, Header};
use crate::read::InputTable;
use crate::settings::input::InputSettings;
use crate::text_values::{is_missing, loose, number};
use undrift_core::error::Result;

const SCAN_ROWS: usize = 65_536;

/// These take a prefix, and those do not. Both are in canonical spelling.
const SCALABLE: &str = "w wh v a ah va var pa bar hz j g m l n s ohm";
const PLAIN: &str = "c f k % min h rpm ppm ppb psi";
const PREFIXES: [(char, i32); 9] =
    [('n', -9), ('u', -6), ('m', -3), ('c', -2), ('h', 2), ('k', 3), ('K', 3), ('M', 6), ('G', 9)];
/// Dashboards shorten large numbers so, and leave the small ones bare.
const MULTIPLIERS: [&str; 9] = ["m", "k", "K", "M", "G", "B", "T", "Mil", "Bil"];
const ALIASES: [(&str, &str); 7] = [
    ("celsius", "c"),
    ("fahrenheit", "f"),
    ("kelvin", "k"),
    ("percent", "%"),
    ("volts", "v"),
    ("watts", "w"),
    ("amps", "a"),
];

/// `10^exponent` of the `base`.
#[derive(Clone, Debug, PartialEq)]
struct Unit {
    base: String,
    exponent: i32,
}

impl Unit {
    /// `°C`, `[degC]` and `Deg C` are one unit, and `mW` and `MW` are two.
    fn read(text: &str) -> Self {
        let plain = |mark: char| match mark {
            'µ' | 'μ' => Some('u'),
            '℃' => Some('C'),
            '℉' => Some('F'),
            '²' => Some('2'),
            '³' => Some('3'),
            _ => (!mark.is_whitespace() && !"[]()°º^_".contains(mark)).then_some(mark),
        };
        let text = String::from_iter(text.replace(['Ω', '\u{2126}'], "ohm").chars().filter_map(plain));
        let lower = text.to_lowercase();
        let scaled = |&(prefix, exponent): &(char, i32)| {
            let base = text.strip_prefix(prefix)?.to_lowercase();
            SCALABLE.split(' ').any(|known| known == base).then_some(Self { base, exponent })
        };
        PREFIXES.iter().find_map(scaled).unwrap_or_else(|| {
            let bare = ["degrees", "degree", "deg"].iter().find_map(|word| lower.strip_prefix(word)).unwrap_or(&lower);
            let base = ALIASES.iter().find(|(alias, _)| *alias == bare).map_or(bare, |(_, base)| base);
            Self { base: base.to_owned(), exponent: 0 }
        })
    }
}

pub fn are_same(one: &str, other: &str) -> bool {
    Unit::read(one) == Unit::read(other)
}

pub fn is_known(text: &str) -> bool {
    let Unit { base, .. } = Unit::read(text);
    SCALABLE.split(' ').chain(PLAIN.split(' ')).any(|known| known == base)
}

pub fn is_multiplier(text: &str) -> bool {
    MULTIPLIERS.contains(&text)
}

/// A cell such as `1.02 kW` or `48,1°C`.
pub struct Quantity<'a> {
    pub number: &'a str,
    pub unit: &'a str,
}

impl<'a> Quantity<'a> {
    pub fn read(cell: &'a str) -> Option<Self> {
        let (digits, unit) = cell.split_at(cell.find(|mark: char| mark.is_alphabetic() || "°%‰℃℉".contains(mark))?);
        let has_more_numbers = unit.as_bytes().windows(2).any(|pair| pair.iter().all(u8::is_ascii_digit));
        let is_unit =
            unit.chars().count() <= 10 && !has_more_numbers && !["am", "pm"].contains(&unit.to_lowercase().as_str());
        let digits = digits.trim_end();
        (is_unit && number(digits, false).or_else(|| number(digits, true)).is_some())
            .then_some(Self { number: digits, unit })
    }
}

/// The unit that all of these can be given in: their own, or without its prefix if those differ.
pub fn common<'a>(units: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let units = Vec::from_iter(units.map(|text| (text, Unit::read(text))));
    let (text, first) = units.first()?;
    if units.iter().any(|(_, unit)| unit.base != first.base) {
        return None;
    }
    if first.exponent == 0 || units.iter().all(|(_, unit)| unit == first) {
        return Some(text);
    }
    text.char_indices().nth(1).map(|(at, _)| &text[at..])
}

/// The cells as bare numbers in the column's unit. Any others stay as they are.
pub fn strip(cells: &ArrayRef, column: &Column) -> ArrayRef {
    let Some((texts, wanted)) = cells.as_string_opt::<i32>().zip(column.unit_in_cells.as_deref().map(Unit::read))
    else {
        return cells.clone();
    };
    let bare = |cell: &str| {
        let quantity = Quantity::read(cell)?;
        let unit = Some(Unit::read(quantity.unit)).filter(|unit| unit.base == wanted.base)?;
        // Moving the decimal point keeps 1.03 kW at exactly 1030 W, which multiplying would not.
        let scaled = format!("{}e{}", number(quantity.number, column.decimal_comma)?, unit.exponent - wanted.exponent);
        let text = scaled.parse::<f64>().ok()?.to_string();
        Some(if column.decimal_comma { text.replace('.', ",") } else { text })
    };
    Arc::new(StringArray::from_iter(
        texts.iter().map(|cell| cell.map(|cell| bare(cell).unwrap_or_else(|| cell.to_owned()))),
    ))
}

/// A column such as `temp_unit` or `temp.unit` gives the unit of `temp` or `temp.value`, and must keep to one.
pub fn read_unit_columns(table: &mut InputTable, settings: &InputSettings) -> Result<()> {
    let plain = |name: &str| loose(name).replace('.', "");
    let pair = |units: &Column| {
        let name = plain(&units.name);
        let stem =
            ["unit", "units", "uom"].iter().find_map(|word| name.strip_suffix(word)).filter(|stem| !stem.is_empty())?;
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
            let cells = cast(&batch[units.as_str()], &DataType::Utf8)?;
            for unit in cells.as_string::<i32>().iter().flatten().filter(|unit| !is_missing(unit)) {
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
            header.doubts.push(Ambiguity { column: Some(name.clone()), ..Ambiguity::new("", question) });
        }
        header.units.extend(found.into_iter().next().map(|unit| (name, unit)));
    }
    Ok(())
}

/// The name without the unit that ends it, as in `temp (°C)` and `Temp, °C`.
fn stem(name: &str) -> Option<String> {
    let (stem, unit) = name.rsplit_once(['(', '[', ','])?;
    is_known(unit).then(|| loose(stem))
}

/// The unit that each column is expected in, and who says so.
pub struct ExpectedUnits<'a> {
    units: BTreeMap<String, (String, String)>,
    /// The first column with a unit in its name, by the rest of that.
    stems: BTreeMap<String, String>,
    settings: &'a InputSettings,
}

impl<'a> ExpectedUnits<'a> {
    pub fn new(trained: Option<&BTreeMap<String, String>>, settings: &'a InputSettings) -> Self {
        let trained = trained.into_iter().flatten().map(|(name, unit)| (name, unit, "the model"));
        let stated = settings.columns.iter().filter_map(|(name, own)| Some((name, own.unit.as_ref()?, "the settings")));
        let units = stated.chain(trained).map(|(name, unit, source)| (name.clone(), (unit.clone(), source.to_owned())));
        Self { units: units.collect(), stems: BTreeMap::new(), settings }
    }

    /// Cells that carry their unit are converted to the expected one. For any other difference there is a doubt.
    pub fn impose(&mut self, header: &mut Header) -> Vec<Ambiguity> {
        let mut doubts = Vec::new();
        for Column { name, .. } in header.columns.iter().filter(|column| column.mostly.is_numeric()) {
            let Some(stem) = stem(name) else { continue };
            let earlier = self.stems.entry(stem).or_insert_with(|| name.clone());
            if header.column(earlier).is_none() {
                let question = format!(
                    "{} has `{name}` where an earlier file has `{earlier}`. Convert the values to one unit, and name the columns alike; or set input.columns.{name}.ignore=true.",
                    header.name
                );
                doubts.push(Ambiguity { column: Some(name.clone()), ..Ambiguity::new("", question) });
            }
        }
        for column in
            header.columns.iter_mut().filter(|column| column.mostly.is_numeric() || column.unit_in_cells.is_some())
        {
            let name = &column.name;
            let stated = self.settings.columns.get(name).and_then(|own| own.unit.as_ref());
            let own = column.unit_in_cells.as_ref().or(stated).or(header.units.get(name));
            let Some(own) = own.filter(|unit| unit.chars().any(|mark| !"[]()- ".contains(mark))).cloned() else {
                continue;
            };
            let (expected, source) =
                self.units.entry(name.clone()).or_insert_with(|| (own.clone(), header.name.clone()));
            let (unit, wanted) = (Unit::read(&own), Unit::read(expected));
            if column.unit_in_cells.is_some() && unit.base == wanted.base {
                column.unit_in_cells = Some(expected.clone());
            } else if unit != wanted {
                let question = format!(
                    "{}: column `{name}` is in `{own}`, but in `{expected}` in {source}. Convert the values to one unit; if these are two names for one, set input.columns.{name}.unit='{expected}'.",
                    header.name
                );
                doubts.push(Ambiguity { column: Some(name.clone()), ..Ambiguity::new("", question) });
                continue;
            }
            header.units.insert(name.clone(), expected.clone());
        }
        doubts
    }

    pub fn into_units(self) -> BTreeMap<String, String> {
        self.units.into_iter().map(|(name, (unit, _))| (name, unit)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_unit_are_equal_and_other_units_are_not() {
        let same =
            ["°C|Deg C|[degC]|℃|Celsius", "°F|Deg F", "kW|KW|kw", "mW", "MW", "m³/h|m3/h|m^3/h", "min", "Pa", "hPa"];
        for (group, spellings) in same.iter().enumerate() {
            for (other_group, others) in same.iter().enumerate() {
                for (one, other) in
                    spellings.split('|').flat_map(|one| others.split('|').map(move |other| (one, other)))
                {
                    assert_eq!(Unit::read(one) == Unit::read(other), group == other_group, "{one} and {other}");
                }
            }
        }
    }
}
