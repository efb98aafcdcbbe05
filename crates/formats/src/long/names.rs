//! What historians and brokers call the columns of a long table. The lists are in [loose](crate::values::text::loose) spelling.

use crate::time::parts::has_time_word;
use crate::time::spelling::{ParsedTime, epoch_seconds};
use crate::values::text::{is_among, number, words};

/// Names of the tag's column, the likeliest first.
pub const TAGS: &str = "tag tagname tagpath field varname variable series metric metricname metric.name measurename \
    signal channel parameter point pointname sensor messstelle name key target entityid";
/// These name a tag by its number.
pub const TAG_NUMBERS: &str = "tagid tagindex pointid itemid";
pub const VALUES: &str = "value varvalue tagvalue val reading wert messwert";
pub const QUALITIES: &str = "quality opcquality validity statuscode qualität dataintegrity isgood questionable qc";
pub const UNITS: &str =
    "unit units uom engunit engunits engineeringunit engineeringunits unitofmeasure unitofmeasurement einheit";

const NUMBER_TYPES: &str = "float double dbl real numeric num number int integer long bigint bool boolean";
const TEXT_TYPES: &str = "string str text varchar date";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ValueType {
    Number,
    Text,
}

/// The type of a column that holds the values of one type only: `floatvalue`, `dbl_v` or `value.stringValue`.
pub fn value_type(name: &str) -> Option<ValueType> {
    let letters = words(name).concat();
    let rest = letters.replace("measurevalue", "").replace("value", "");
    let short = || ["val", "v"].iter().find_map(|word| letters.strip_suffix(word));
    let rest = if rest.len() < letters.len() { rest.as_str() } else { short()? };
    let types = [(NUMBER_TYPES, ValueType::Number), (TEXT_TYPES, ValueType::Text)];
    types.into_iter().find(|(names, _)| is_among(rest, names)).map(|(_, kind)| kind)
}

pub fn is_value(name: &str) -> bool {
    is_among(name, VALUES) || value_type(name).is_some()
}

pub fn is_tag(name: &str) -> bool {
    is_among(name, TAGS) || is_among(name, TAG_NUMBERS)
}

pub fn is_time(name: &str) -> bool {
    has_time_word(&words(name)) || is_among(name, "t ts times timestamps") || name.ends_with("_at")
}

/// Whether the text is a date, or a count since 1970.
pub fn is_dated(text: &str) -> bool {
    match number(text, false) {
        Some(count) => epoch_seconds(count).is_some(),
        None => ParsedTime::read(text).is_some_and(|parsed| parsed.has_date() && parsed.is_valid()),
    }
}
