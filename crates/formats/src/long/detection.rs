//! Whether a table is in long form, and which of its columns make it so.

use std::collections::HashMap;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::DataType;

use super::names::{QUALITIES, TAG_NUMBERS, TAGS, VALUES, is_among, is_value, value_type};
use crate::columns::missing_column;
use crate::header::{Ambiguity, Column, Header};
use crate::quality::is_opc_word;
use crate::read::{InputTable, Projection};
use crate::settings::input::InputSettings;
use crate::text_values::words;
use crate::time::choice::speaks_of_time;
use crate::time::parts::parts;
use undrift_core::error::Result;
use undrift_core::text::listed;

const FIRST_ROWS: usize = 256;

/// The column of a usual name, and then those that hold the values of one type each. An entity's value is its state.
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

/// The tag's column and the first of the values', if both have usual names.
pub fn usual(header: &Header) -> Option<[&Column; 2]> {
    let is_text = |column: &&Column| !column.mostly.is_numeric() && !column.mostly.is_null();
    let named = TAGS.split(' ').filter_map(|name| header.find([name]).filter(is_text));
    let mut tags = named.chain(header.find(TAG_NUMBERS.split(' ')));
    tags.find_map(|tag| Some([tag, *usual_values(header, &tag.name).first()?]))
}

/// The columns that would be the tag's and the values', were the table read in long form.
pub fn tag_and_values(header: &Header, tag: Option<&str>, value: Option<&str>) -> Vec<String> {
    let Some(tag) = tag.or_else(|| Some(&usual(header)?[0].name)) else { return Vec::new() };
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

/// A column of Parquet or Arrow that holds lists of readings, in a table that has no channels beside it.
fn nested_doubt(header: &Header) -> Option<Ambiguity> {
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

/// Afterwards `tag` is set, if only to nothing. A table that has a column for one of `values` is wide.
pub fn settle(
    header: &Header,
    settings: &mut InputSettings,
    values: &[String],
    notes: &mut Vec<String>,
) -> Option<Ambiguity> {
    let (is_wide, usual) = (values.iter().any(|name| header.column(name).is_some()), usual(header));
    let is_keyed =
        |tag: &Column| [&settings.device, &settings.episode].iter().any(|key| key.as_ref() == Some(&tag.name));
    let (asked, found) = (settings.tag.replace(String::new()), usual.filter(|[tag, _]| !is_wide && !is_keyed(tag)));
    let tag = match (asked.as_deref(), found) {
        (Some(tag), _) if header.column(tag).is_some() => tag,
        (None, None) if !is_wide => return nested_doubt(header),
        (Some(""), _) | (None, None) => return None,
        (_, Some([tag, _])) => &tag.name,
        (Some(_), None) if is_wide => return None,
        (Some(tag), None) => {
            return Some(Ambiguity::new(
                "input.tag=",
                missing_column(header, tag, "Name the tags' column with input.tag, or set it to '' for a wide table."),
            ));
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
            return Some(Ambiguity::new(
                format!("input.{key}="),
                missing_column(header, name, &format!("Name that column with input.{key}.")),
            ));
        }
    }
    let is_measured = |column: &&Column| {
        // A wide table may well have a `state`, so beside that any number is a rival.
        (column.mostly.is_floating() || column.mostly.is_numeric() && is_among(&value, "state"))
            && !value_columns.contains(&column.name)
            && ![tag, &quality].contains(&column.name.as_str())
            && !speaks_of_time(&words(&column.name))
    };
    let measured = Vec::from_iter(
        header
            .columns
            .iter()
            .filter(is_measured)
            .map(|column| &column.name)
            .filter(|name| !settings.named_columns().any(|known| known == *name)),
    );
    if !is_own && !measured.is_empty() {
        let question = format!(
            "{}: `{tag}` and `{value}` look like long form, but {} look like channels. Set input.tag to {tag} for the first, or to '' for the second.",
            header.name,
            listed(&measured)
        );
        return Some(Ambiguity::new(format!("input.tag={tag}"), question));
    }
    notes.extend((!is_own).then(|| format!("The input is in long form, with the tags in `{tag}` and the values in `{value}`; input.tag='' reads it as it is.")));
    (settings.tag, settings.value, settings.quality) = (Some(tag.to_owned()), Some(value), Some(quality));
    None
}

/// By the first table's first rows.
pub fn find_quality(tables: &[InputTable], settings: &mut InputSettings, notes: &mut Vec<String>) -> Result<()> {
    let Some(table) = tables.first() else { return Ok(()) };
    if let Some(chunk) = table.read(|_| Projection::AsWritten, FIRST_ROWS)?.next().transpose()? {
        find_quality_in(&chunk.batch, settings, notes);
    }
    Ok(())
}

/// Whatever its name, a column that mostly says `Good`, `Bad` or `Uncertain` is the quality.
pub fn find_quality_in(rows: &RecordBatch, settings: &mut InputSettings, notes: &mut Vec<String>) {
    if settings.quality.as_deref() != Some("") {
        return;
    }
    for (field, column) in rows.schema_ref().fields().iter().zip(rows.columns()) {
        let is_taken = settings.named_columns().any(|name| name == field.name());
        let Ok(texts) = cast(column, &DataType::Utf8) else { continue };
        let is_quality = |cell: &&str| is_opc_word(cell.trim()) || *cell == "192" && is_among(field.name(), "q status");
        let qualities = texts.as_string::<i32>().iter().flatten().filter(is_quality);
        if !is_taken && 2 * qualities.count() > texts.len() {
            notes.push(format!("`{}` is read as the quality; input.quality='' ignores it.", field.name()));
            settings.quality = Some(field.name().clone());
            break;
        }
    }
}
