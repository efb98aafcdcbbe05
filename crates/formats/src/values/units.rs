//! Units, under a column's name or in its cells. They are compared between files and with the model's.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, StringArray};

use super::embedded::Quantity;
use super::text::{loose, number};
use crate::settings::input::InputSettings;
use crate::table::header::{Ambiguity, Column, Header};

/// How the name of a column ends that holds another column's unit.
pub const SUFFIXES: [&str; 3] = ["unit", "units", "uom"];
/// The units that take a prefix, and those that do not, in canonical spelling.
const SCALABLE: &str = "w wh v a ah va var pa bar hz j g m l n s ohm";
const PLAIN: &str = "c f k % min h rpm ppm ppb psi";
const PREFIXES: [(char, i32); 9] =
    [('n', -9), ('u', -6), ('m', -3), ('c', -2), ('h', 2), ('k', 3), ('K', 3), ('M', 6), ('G', 9)];
/// Dashboards shorten large numbers with these suffixes, and leave small numbers bare.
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
        let plain = |symbol: char| match symbol {
            'µ' | 'μ' => Some('u'),
            '℃' => Some('C'),
            '℉' => Some('F'),
            '²' => Some('2'),
            '³' => Some('3'),
            _ => (!symbol.is_whitespace() && !"[]()°º^_".contains(symbol)).then_some(symbol),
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

/// Converts cells such as `1.03 kW` to bare numbers in the column's unit. Other cells stay as they are.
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

/// The name without the unit that ends it, as in `temp (°C)` and `Temp, °C`.
fn stem(name: &str) -> Option<String> {
    let (stem, unit) = name.rsplit_once(['(', '[', ','])?;
    is_known(unit).then(|| loose(stem))
}

/// The unit that each column is expected to be in.
pub struct ExpectedUnits<'a> {
    units: BTreeMap<String, ExpectedUnit>,
    /// The first column with a unit in its name, by the rest of that name.
    stems: BTreeMap<String, String>,
    settings: &'a InputSettings,
}

impl<'a> ExpectedUnits<'a> {
    pub fn new(trained: Option<&BTreeMap<String, String>>, settings: &'a InputSettings) -> Self {
        let trained = trained.into_iter().flatten().map(|(name, unit)| (name, unit, "the model"));
        let stated = settings.columns.iter().filter_map(|(name, own)| Some((name, own.unit.as_ref()?, "the settings")));
        let units = stated
            .chain(trained)
            .map(|(name, unit, source)| (name.clone(), ExpectedUnit { unit: unit.clone(), source: source.to_owned() }));
        Self { units: units.collect(), stems: BTreeMap::new(), settings }
    }

    /// Cells that carry their unit are converted to the expected one. Any other difference raises a question.
    pub fn impose(&mut self, header: &mut Header) -> Vec<Ambiguity> {
        let mut ambiguities = Vec::new();
        for Column { name, .. } in header.columns.iter().filter(|column| column.mostly.is_numeric()) {
            let Some(stem) = stem(name) else { continue };
            let earlier = self.stems.entry(stem).or_insert_with(|| name.clone());
            if header.column(earlier).is_none() {
                let question = format!(
                    "{} has `{name}` where an earlier file has `{earlier}`. Convert the values to one unit, and name the columns alike; or set input.columns.{name}.ignore=true.",
                    header.name
                );
                ambiguities.push(Ambiguity::in_column(name, question));
            }
        }
        let has_numbers = |column: &&mut Column| column.mostly.is_numeric() || column.unit_in_cells.is_some();
        for column in header.columns.iter_mut().filter(has_numbers) {
            let name = &column.name;
            let stated = self.settings.columns.get(name).and_then(|own| own.unit.as_ref());
            let own = column.unit_in_cells.as_ref().or(stated).or(header.units.get(name));
            let Some(own) = own.filter(|unit| unit.chars().any(|symbol| !"[]()- ".contains(symbol))).cloned() else {
                continue;
            };
            let first = || ExpectedUnit { unit: own.clone(), source: header.name.clone() };
            let ExpectedUnit { unit: expected, source } = self.units.entry(name.clone()).or_insert_with(first);
            let (unit, wanted) = (Unit::read(&own), Unit::read(expected));
            if column.unit_in_cells.is_some() && unit.base == wanted.base {
                column.unit_in_cells = Some(expected.clone());
            } else if unit != wanted {
                let question = format!(
                    "{}: column `{name}` is in `{own}`, but in `{expected}` in {source}. Convert the values to one unit; if these are two names for one, set input.columns.{name}.unit='{expected}'.",
                    header.name
                );
                ambiguities.push(Ambiguity::in_column(name, question));
                continue;
            }
            header.units.insert(name.clone(), expected.clone());
        }
        ambiguities
    }

    pub fn into_units(self) -> BTreeMap<String, String> {
        self.units.into_iter().map(|(name, expected)| (name, expected.unit)).collect()
    }
}

struct ExpectedUnit {
    unit: String,
    /// The model, the settings, or the first file that stated it.
    source: String,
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
