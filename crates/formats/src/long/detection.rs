//! Whether a table is in long form, and which of its columns make it so.

use std::collections::HashMap;

use arrow_schema::DataType;

use super::names::{QUALITIES, TAG_NUMBERS, TAGS, VALUES, is_value, value_type};
use crate::settings::input::InputSettings;
use crate::table::header::{Ambiguity, Column, Header, missing_column};
use crate::time::parts::{has_time_word, parts};
use crate::values::text::{is_among, words};
use undrift_core::text::listed;

/// The value column with a usual name, and then those for one type each. Beside `entity_id`, `state` is the value.
fn usual_values<'a>(header: &'a Header, tag: &str) -> Vec<&'a Column> {
    let mut typed = Vec::from_iter(header.columns.iter().filter(|column| value_type(&column.name).is_some()));
    // Alone, a name such as `str_v` may well be a channel's.
    if matches!(typed[..], [only] if !only.name.to_lowercase().contains("value")) {
        typed.clear();
    }
    typed.sort_by_key(|column| value_type(&column.name));
    let state = is_among(tag, "entityid").then_some("state");
    header.find(VALUES.split(' ').chain(state)).into_iter().chain(typed).collect()
}

/// The column with a usual name for the tag, if the table also has a value column with a usual name.
fn usual_tag(header: &Header) -> Option<&Column> {
    let is_text = |column: &&Column| !column.mostly.is_numeric() && !column.mostly.is_null();
    let named = TAGS.split(' ').filter_map(|name| header.find([name]).filter(is_text));
    let mut tags = named.chain(header.find(TAG_NUMBERS.split(' ')));
    tags.find(|tag| !usual_values(header, &tag.name).is_empty())
}

/// The columns that would be the tag's and the values', were the table read in long form.
pub fn tag_and_values(header: &Header, tag: Option<&str>, value: Option<&str>) -> Vec<String> {
    let Some(tag) = tag.or_else(|| Some(&usual_tag(header)?.name)) else { return Vec::new() };
    let named = value.into_iter().flat_map(|value| parts(value, |name| header.column(name).is_some()));
    let found = usual_values(header, tag).into_iter().map(|column| column.name.clone());
    [tag.to_owned()].into_iter().chain(named).chain(found).collect()
}

/// The value columns that a stream in long form needs, whether or not they are among the fields `seen` so far.
pub fn stream_values(tag: Option<&str>, value: Option<&str>, seen: &HashMap<String, usize>) -> Vec<String> {
    let header = Header::new("", seen.keys().map(|name| Column::new(name, DataType::Utf8)).collect());
    match (tag, value) {
        (_, Some(value)) => parts(value, |name| seen.contains_key(name)),
        (Some(tag), None) if usual_values(&header, tag).is_empty() => vec!["value".to_owned()],
        _ => Vec::new(),
    }
}

/// Asks about a Parquet or Arrow column that holds lists of readings, in a table without other channels.
fn nested_ambiguity(header: &Header) -> Option<Ambiguity> {
    let holds_readings = |column: &&Column| {
        let (DataType::List(item) | DataType::LargeList(item)) = &column.data_type else { return false };
        matches!(item.data_type(), DataType::Struct(fields) if fields.iter().any(|field| is_value(field.name())))
    };
    let name = &header.columns.iter().find(holds_readings)?.name;
    let question = format!(
        "{}: `{name}` holds lists of readings, which are read only from JSON. Write a row for each reading, or set input.tag to '' to read the table as it is.",
        header.name
    );
    header.columns.iter().all(|column| !column.mostly.is_floating()).then(|| Ambiguity::new("input.tag=", question))
}

/// Decides the form, and sets `tag`: to an empty name for a wide table. One with a column among `values` is wide.
pub fn settle(
    header: &Header,
    settings: &mut InputSettings,
    values: &[String],
    notes: &mut Vec<String>,
) -> Option<Ambiguity> {
    let is_wide = values.iter().any(|name| header.column(name).is_some());
    let usual = usual_tag(header);
    let is_keyed =
        |tag: &Column| [&settings.device, &settings.episode].iter().any(|key| key.as_ref() == Some(&tag.name));
    let asked = settings.tag.replace(String::new());
    let found = usual.filter(|tag| !is_wide && !is_keyed(tag));
    let tag = match (asked.as_deref(), found) {
        (Some(tag), _) if header.column(tag).is_some() => tag,
        (None, None) if !is_wide => return nested_ambiguity(header),
        (Some(""), _) | (None, None) => return None,
        (_, Some(tag)) => &tag.name,
        (Some(_), None) if is_wide => return None,
        (Some(tag), None) => {
            let remedy = "Name the tags' column with input.tag, or set it to '' for a wide table.";
            return Some(Ambiguity::new("input.tag=", missing_column(header, tag, remedy)));
        }
    };
    let is_own = asked.as_deref() == Some(tag);
    let has = |name: &str| header.column(name).is_some();
    let named = |name: &Option<String>| {
        name.clone().filter(|name| is_own || name.is_empty() || parts(name, has).iter().any(|part| has(part)))
    };
    let found = Vec::from_iter(usual_values(header, tag).into_iter().map(|column| column.name.as_str()));
    let value = named(&settings.value).unwrap_or(if found.is_empty() { "value".to_owned() } else { found.join(",") });
    let value_columns = parts(&value, has);
    let quality =
        named(&settings.quality).or_else(|| Some(header.find(QUALITIES.split(' '))?.name.clone())).unwrap_or_default();
    for (name, key) in [(&value, "value"), (&quality, "quality")] {
        if !parts(name, has).iter().any(|part| has(part)) && (key == "value" || !name.is_empty()) {
            let question = missing_column(header, name, &format!("Name that column with input.{key}."));
            return Some(Ambiguity::new(format!("input.{key}="), question));
        }
    }
    let is_measured = |column: &&Column| {
        // A wide table may well have a `state` column, so beside that one even whole numbers count as channels.
        (column.mostly.is_floating() || column.mostly.is_numeric() && is_among(&value, "state"))
            && !value_columns.contains(&column.name)
            && ![tag, &quality].contains(&column.name.as_str())
            && !has_time_word(&words(&column.name))
            && !settings.named_columns().any(|known| known == column.name)
    };
    let measured = Vec::from_iter(header.columns.iter().filter(is_measured).map(|column| &column.name));
    if !is_own && !measured.is_empty() {
        let question = format!(
            "{}: `{tag}` and `{value}` look like long form, but {} look like channels. Set input.tag to {tag} for the first, or to '' for the second.",
            header.name,
            listed(&measured)
        );
        return Some(Ambiguity::new(format!("input.tag={tag}"), question));
    }
    if !is_own {
        notes.push(format!("The input is in long form, with the tags in `{tag}` and the values in `{value}`; input.tag='' reads it as it is."));
    }
    (settings.tag, settings.value, settings.quality) = (Some(tag.to_owned()), Some(value), Some(quality));
    None
}
