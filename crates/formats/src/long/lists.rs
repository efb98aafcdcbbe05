//! JSON objects that hold many readings in lists. Each item becomes a row, with the fields round its list.
//!
//! The items are objects, such as `{"name": "flow", "value": 9.5}`, or pairs of a time and a value. A list of times
//! beside lists of values is read too.

use std::ops::Range;

use super::names::{is_dated, is_tag, is_time, is_value};
use crate::message::fields::{FieldValue, Fields};
use crate::message::json;
use crate::settings::input::InputSettings;
use crate::table::header::{Ambiguity, Header};
use crate::table::rejects::{Parsed, rejection};
use crate::values::text::{is_among, words};
use undrift_core::text::listed;

/// A list of this name says nothing about what was measured.
const GENERIC: &str = "value values data datapoints points samples readings history series measurements";
/// The items of these lists have a key and a value, but are not readings.
const METADATA: &str = "attributes properties labels dimensions headers metadata alarms alerts events errors";
/// The most bytes that the rows of one object may hold together.
const MOST_BYTES: usize = 256 << 20;
/// Whole numbers beside a list are channels if there are this many; otherwise they are counters or ids.
const FEWEST_WHOLE_CHANNELS: usize = 3;

type ListField = (Range<usize>, FieldValue);
type ListRow = Vec<ListField>;

/// Which lists become rows.
#[derive(Clone)]
pub enum Lists {
    None,
    /// Those that look like readings.
    Found,
    Named(Vec<String>),
}

/// The items of a list that is valid JSON.
fn items(list: &str) -> Vec<&str> {
    let mut nesting = json::Nesting::default();
    let is_between = |symbol: char| nesting.step(symbol) == 0 && !nesting.is_quoted && symbol == ',';
    let inner = list.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or("");
    inner.split(is_between).map(str::trim).filter(|item| !item.is_empty()).collect()
}

fn list_in<'a>(fields: &'a Fields, (_, cell): &ListField) -> Option<&'a str> {
    if let FieldValue::Json(text) = cell { Some(fields.at(text)).filter(|text| text.starts_with('[')) } else { None }
}

fn spells_date(item: &str) -> bool {
    is_dated(item.trim_matches('"'))
}

fn holds_date(fields: &Fields, (path, cell): &ListField) -> bool {
    is_time(fields.at(path)) && is_dated(&fields.to_text(cell))
}

fn has(fields: &Fields, row: &[ListField], is_wanted: fn(&str) -> bool) -> bool {
    row.iter().any(|field| list_in(fields, field).is_none() && is_wanted(fields.at(&field.0)))
}

fn numbers<'a>(fields: &'a Fields, row: &'a [ListField]) -> impl Iterator<Item = &'a FieldValue> {
    let is_number = |(path, cell): &&ListField| {
        matches!(cell, FieldValue::Real(_) | FieldValue::Whole(_)) && !is_time(fields.at(path))
    };
    row.iter().filter(is_number).map(|(_, cell)| cell)
}

fn has_channels(fields: &Fields, row: &[ListField]) -> bool {
    numbers(fields, row).any(|cell| matches!(cell, FieldValue::Real(_)))
        || numbers(fields, row).count() >= FEWEST_WHOLE_CHANNELS
}

fn read(object: &str, fields: &mut Fields) -> Parsed<ListRow> {
    fields.cells.clear();
    json::read(object.as_bytes(), fields)?;
    Ok(std::mem::take(&mut fields.cells))
}

/// Pairs of a time and a value, in either order and perhaps with a quality, as objects.
fn pairs_as_objects(pairs: &[&str], is_named: bool) -> Option<Vec<String>> {
    let pairs = Vec::from_iter(pairs.iter().map(|pair| items(pair)));
    if !pairs.iter().all(|pair| (2..=3).contains(&pair.len())) {
        return None;
    }
    let is_time = |&place: &usize| pairs.iter().all(|pair| spells_date(pair[place]));
    // A counter may be as large as a time, but does not advance as evenly.
    let even_steps = |&place: &usize| {
        let counts = Vec::from_iter(pairs.iter().filter_map(|pair| pair[place].parse::<f64>().ok()));
        counts.windows(3).filter(|three| three[0] != three[1] && three[1] - three[0] == three[2] - three[1]).count()
    };
    let time = [1, 0].into_iter().filter(is_time).max_by_key(even_steps).or(is_named.then_some(0))?;
    let object = |pair: &Vec<&str>| {
        let quality = pair.get(2).map_or(String::new(), |quality| format!(r#","quality":{quality}"#));
        format!(r#"{{"time":{},"value":{}{quality}}}"#, pair[time], pair[1 - time])
    };
    Some(pairs.iter().map(object).collect())
}

/// The rows of the list at `path`. `None` if it does not hold readings.
fn rows_of(path: &str, list: &str, is_named: bool, fields: &mut Fields) -> Parsed<Option<Vec<ListRow>>> {
    let items = items(list);
    let objects = if items.iter().all(|item| item.starts_with('{')) {
        Some(Vec::from_iter(items.iter().map(|&item| item.to_owned())))
    } else {
        pairs_as_objects(&items, is_named)
    };
    let is_metadata = words(path).last().is_some_and(|word| is_among(word, METADATA));
    let Some(objects) = objects.filter(|objects| !objects.is_empty() && (is_named || !is_metadata)) else {
        return Ok(None);
    };
    let mut rows = Vec::new();
    for object in objects {
        let row = read(&object, fields)?;
        let inner = if has_channels(fields, &row) { None } else { Lists::Found.unfold(&row, fields)? };
        rows.extend(inner.unwrap_or_else(|| vec![row]));
    }
    let is_reading = |row: &ListRow| {
        let is_timed = row.iter().any(|field| holds_date(fields, field)) && numbers(fields, row).next().is_some();
        is_timed || has(fields, row, is_value) && (has(fields, row, is_tag) || has(fields, row, is_time))
    };
    Ok((is_named || rows.iter().any(is_reading)).then_some(rows))
}

/// The tag of the readings in the list at `path`, if only the list's name gives one.
fn tag_of<'a>(path: &'a str, fields: &Fields, own: &[ListField]) -> Option<&'a str> {
    let (parent, name) = path.rsplit_once('.').unwrap_or(("", path));
    match is_among(name, GENERIC) {
        true if parent.is_empty() || has(fields, own, is_tag) => None,
        true => Some(parent),
        false => Some(path),
    }
}

/// Zips a list of times with the lists of the same length into rows, and removes those lists from `own`.
fn zipped(own: &mut ListRow, fields: &mut Fields) -> Parsed<Vec<ListRow>> {
    let holds_times = |field: &&ListField| {
        is_time(fields.at(&field.0))
            && list_in(fields, field).is_some_and(|list| items(list).first().is_some_and(|item| spells_date(item)))
    };
    let Some(times) = own.iter().find(holds_times).cloned() else { return Ok(Vec::new()) };
    let length = |field: &ListField| list_in(fields, field).map(|list| items(list).len());
    let count = length(&times);
    let mut objects = vec![Vec::new(); count.unwrap_or(0)];
    for field in own.extract_if(.., |field| length(field) == count) {
        let name = match fields.at(&field.0) {
            _ if field.0 == times.0 => "time",
            name if is_among(name, "values") => "value",
            name => name,
        };
        let name = serde_json::Value::from(name);
        for (members, item) in objects.iter_mut().zip(items(list_in(fields, &field).unwrap_or(""))) {
            members.push(format!("{name}:{item}"));
        }
    }
    objects.iter().map(|members| read(&format!("{{{}}}", members.join(",")), fields)).collect()
}

/// Adds the fields round the lists to each row. An item's own time replaces theirs; any other field that has the
/// name of an item's is called `parent.NAME`.
fn surround(rows: &mut [ListRow], around: &[ListField], fields: &mut Fields) -> Parsed<()> {
    let bytes = |(_, cell): &ListField| size_of::<ListField>() + fields.to_text(cell).len();
    if around.iter().map(bytes).sum::<usize>().saturating_mul(rows.len()) > MOST_BYTES {
        return Err(rejection("the message holds too many readings; split its lists"));
    }
    let renamed = Vec::from_iter(around.iter().map(|(path, _)| format!("parent.{}", fields.at(path))));
    let renamed = Vec::from_iter(renamed.iter().map(|name| fields.push_text(name)));
    let are_dates = Vec::from_iter(around.iter().map(|field| holds_date(fields, field)));
    for row in rows {
        let is_timed = row.iter().any(|field| holds_date(fields, field));
        let own = row.len();
        for (((path, cell), renamed), &is_date) in around.iter().zip(&renamed).zip(&are_dates) {
            let is_taken = row[..own].iter().any(|(other, _)| fields.at(other) == fields.at(path));
            if !(is_timed && is_date) {
                row.push((if is_taken { renamed.clone() } else { path.clone() }, cell.clone()));
            }
        }
    }
    Ok(())
}

impl Lists {
    /// `None` if the settings leave it open.
    fn asked(settings: &InputSettings) -> Option<Self> {
        let names = settings.list.as_ref()?.split(',').map(str::trim).filter(|name| !name.is_empty());
        let names = Vec::from_iter(names.map(str::to_owned));
        Some(if names.is_empty() { Self::None } else { Self::Named(names) })
    }

    pub fn of_stream(settings: &InputSettings) -> Self {
        Self::asked(settings).unwrap_or(if settings.is_long() { Self::Found } else { Self::None })
    }

    /// Decides by a file's first objects. If one has a field that `is_needed`, the objects are rows themselves.
    pub fn of_file<'a>(
        header: &mut Header,
        objects: impl Iterator<Item = &'a [u8]>,
        settings: &InputSettings,
        is_needed: impl Fn(&str) -> bool,
    ) -> Self {
        if let Some(asked) = Self::asked(settings) {
            return asked;
        }
        let (mut readings, mut others) = (Vec::new(), Vec::new());
        let mut is_wide = false;
        for object in objects {
            let fields = &mut Fields::default();
            let Ok(own) = read(&String::from_utf8_lossy(object), fields) else { continue };
            if own.iter().any(|field| list_in(fields, field).is_none() && is_needed(fields.at(&field.0)))
                || has(fields, &own, is_value)
            {
                return Self::None;
            }
            is_wide |= has_channels(fields, &own);
            let is_unfolded = matches!(Self::Found.unfold(&own, fields), Ok(Some(_)));
            for field in &own {
                let Some(list) = list_in(fields, field).map(str::to_owned) else { continue };
                let path = fields.at(&field.0).to_owned();
                let is_readings = matches!(rows_of(&path, &list, false, fields), Ok(Some(_)));
                let rows = rows_of(&path, &list, true, fields).ok().flatten().unwrap_or_default();
                let has_numbers = rows.iter().any(|row| numbers(fields, row).next().is_some());
                let is_times = is_unfolded && is_time(&path);
                let paths = if is_readings || is_times { &mut readings } else { &mut others };
                if (is_readings || is_times || has_numbers) && !paths.contains(&path) {
                    paths.push(path);
                }
            }
        }
        let (lists, unclear) = match (is_wide, readings.is_empty()) {
            (true, _) => (Self::None, readings),
            (false, true) => (Self::Found, others),
            (false, false) => (Self::Found, Vec::new()),
        };
        let setting = format!("input.list={}", unclear.join(","));
        let question = format!(
            "{}: the items of {} may be readings. Set {setting} to read each as a row, or input.list to '' to read each object as one.",
            header.name,
            listed(&unclear)
        );
        if !unclear.is_empty() {
            header.ambiguities.push(Ambiguity::new(setting, question));
        }
        lists
    }

    /// The rows in an object with these fields. `None` if the object is a row itself.
    fn unfold(&self, own: &[ListField], fields: &mut Fields) -> Parsed<Option<Vec<ListRow>>> {
        let is_open = |field: &ListField| match self {
            Self::None => false,
            Self::Found => true,
            Self::Named(names) => names.iter().any(|name| name == fields.at(&field.0)),
        };
        let is_named = matches!(self, Self::Named(_));
        let are_open = Vec::from_iter(own.iter().map(|field| list_in(fields, field).is_some() && is_open(field)));
        if !are_open.contains(&true) || !is_named && has(fields, own, is_value) {
            return Ok(None);
        }
        let (mut rows, mut around) = (Vec::new(), Vec::new());
        for (field, is_open) in own.iter().zip(are_open) {
            let list = list_in(fields, field).unwrap_or("").to_owned();
            let path = fields.at(&field.0).to_owned();
            let Some(mut found) = (if is_open { rows_of(&path, &list, is_named, fields)? } else { None }) else {
                if list != "[]" {
                    around.push(field.clone());
                }
                continue;
            };
            let is_untagged = |row: &ListRow| has(fields, row, is_value) && !has(fields, row, is_tag);
            if let Some(tag) = tag_of(&path, fields, own)
                && found.iter().all(is_untagged)
            {
                let tag = (fields.push_text("tag"), FieldValue::Text(fields.push_text(tag)));
                found.iter_mut().for_each(|row| row.push(tag.clone()));
            }
            rows.append(&mut found);
        }
        if rows.is_empty() {
            rows = zipped(&mut around, fields)?;
        }
        surround(&mut rows, &around, fields)?;
        Ok((!rows.is_empty()).then_some(rows))
    }

    /// Calls `take` for each row of the object in `fields`, with its number if it is from a list. Rejection precedes
    /// any call.
    pub fn each_row(&self, fields: &mut Fields, mut take: impl FnMut(&mut Fields, Option<usize>)) -> Parsed<()> {
        let has_lists =
            !matches!(self, Self::None) && fields.cells.iter().any(|field| list_in(fields, field).is_some());
        let own = std::mem::take(&mut fields.cells);
        let Some(rows) = (if has_lists { self.unfold(&own, fields)? } else { None }) else {
            fields.cells = own;
            take(fields, None);
            return Ok(());
        };
        for (number, row) in rows.into_iter().enumerate() {
            fields.cells = row;
            take(fields, Some(number));
        }
        Ok(())
    }
}

/// Whether an object holds readings in some other way than as one list of objects.
pub fn holds_series(object: &[u8]) -> bool {
    let fields = &mut Fields::default();
    let Ok(own) = read(&String::from_utf8_lossy(object), fields) else { return false };
    let lists = Vec::from_iter(own.iter().filter_map(|field| list_in(fields, field)));
    let of_objects = lists.iter().filter(|list| list[1..].trim_start().starts_with('{')).count();
    of_objects != 1 && matches!(Lists::Found.unfold(&own, fields), Ok(Some(_)))
}
