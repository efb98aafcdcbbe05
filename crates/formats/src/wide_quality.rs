//! Columns that say whether a wide table's values are good.

use std::collections::{BTreeMap, BTreeSet};

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::compute::{cast, nullif};
use arrow::datatypes::DataType;

use crate::columns::missing_column;
use crate::header::{Ambiguity, Column, Header};
use crate::quality::{Qualities, is_opc_word};
use crate::read::InputTable;
use crate::settings::input::InputSettings;
use crate::text_values::{is_missing, loose};
use undrift_core::error::Result;

/// A column of such a name holds qualities, whatever its codes. One of the vaguer names may hold a machine's state.
const NAMES: [&str; 7] = ["quality", "qualität", "statuscode", "validity", "valid", "questionable", "qc"];
const VAGUE_NAMES: [&str; 3] = ["status", "flag", "q"];
/// Codes come in few kinds, unlike a measured quality.
const MOST_CODES: usize = 8;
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
    let values = crate::floats(&column)?;
    let is_bad = |(row, code): (usize, Option<&str>)| {
        let is_bad = |code: &str| !is_missing(code) && qualities.is_bad(code);
        Some(column.is_valid(row) && code.map(str::trim).is_some_and(is_bad))
    };
    let bad: BooleanArray = codes.as_string::<i32>().iter().enumerate().map(is_bad).collect();
    bad.values().set_indices().for_each(|row| marks.entry(row).or_default().push(format!("{name}={}", values[row])));
    Ok(nullif(&column, &bad)?)
}

/// The codes in a column of these rows.
pub fn codes_in(rows: &RecordBatch, name: &str) -> Vec<String> {
    let Some(Ok(codes)) = rows.column_by_name(name).map(|codes| cast(codes, &DataType::Utf8)) else {
        return Vec::new();
    };
    let codes = codes.as_string::<i32>().iter().flatten().map(str::trim).filter(|code| !is_missing(code));
    codes.map(str::to_owned).collect()
}

/// The column's first codes, from the first file that has it.
pub fn first_codes(tables: &[InputTable], name: &str) -> Result<Vec<String>> {
    let Some(table) = tables.iter().find(|table| table.header.column(name).is_some()) else { return Ok(Vec::new()) };
    let chunk = table.skim(&[name], FIRST_ROWS)?.next().transpose()?;
    Ok(chunk.map_or(Vec::new(), |chunk| codes_in(&chunk.batch, name)))
}

fn plain(name: &str) -> String {
    loose(name).replace(['.', ':', '(', ')'], "")
}

/// The column that `quality` is about, if it has one of these `names`: the one that it is named after, or the only
/// one that holds numbers.
fn subject<'a>(quality: &str, names: &[&str], numbers: &[&'a Column]) -> Option<&'a String> {
    let name = plain(quality);
    let stem = names.iter().find_map(|word| name.strip_suffix(word).or_else(|| name.strip_prefix(word)))?;
    let others = Vec::from_iter(numbers.iter().map(|column| &column.name).filter(|name| *name != quality));
    match others[..] {
        [only] if stem.is_empty() => Some(only),
        _ => others
            .into_iter()
            .find(|name| !stem.is_empty() && [stem, &format!("{stem}value")].contains(&plain(name).as_str())),
    }
}

/// Whether most of the codes are known. Of words, some must be good, unless good rows leave the cell empty.
fn are_known(codes: &[String], known: &Qualities) -> bool {
    let is_known = |code: &&String| match code.parse::<f64>() {
        Ok(number) => number == OPC_GOOD || known.has_convention(),
        Err(_) => known.is_good(code) || known.is_bad(code),
    };
    let has_good = codes.iter().any(|code| known.is_good(code)) || codes.iter().all(|code| is_opc_word(code));
    has_good && 2 * codes.iter().filter(is_known).count() > codes.len()
}

/// Finds the columns of qualities by their `first_codes`, and asks about those that cannot be made out.
/// Where a model `remembers` such a column, the field logs may lack it.
pub fn settle(
    all: &Header,
    first_codes: impl Fn(&str) -> Result<Vec<String>>,
    settings: &mut InputSettings,
    remembers: bool,
    notes: &mut Vec<String>,
) -> Result<Vec<Ambiguity>> {
    let mut doubts = Vec::new();
    if settings.quality.is_none() {
        doubts.extend(find(all, &first_codes, settings, notes)?);
    }
    let own = settings.columns.values().filter_map(|own| own.quality.clone());
    let qualities = match settings.quality.as_deref() {
        Some("") => BTreeSet::new(),
        _ => own.chain(settings.quality.clone()).filter(|name| !name.is_empty()).collect(),
    };
    for name in qualities {
        match all.column(&name) {
            Some(column) => {
                let seen = first_codes(&name)?.into_iter().collect();
                doubts.extend(Qualities::new(name.clone(), settings).settle(&seen));
                if column.mostly.is_numeric() {
                    settings.columns.entry(name).or_default().ignore = true;
                }
            }
            None if remembers => {}
            None => doubts
                .push(Ambiguity::new("", missing_column(all, &name, "Check the setting that names it as a quality."))),
        }
    }
    Ok(doubts)
}

/// A plain `quality` beside several channels may be the product's, so there is a question about it.
fn find(
    all: &Header,
    first_codes: impl Fn(&str) -> Result<Vec<String>>,
    settings: &mut InputSettings,
    notes: &mut Vec<String>,
) -> Result<Option<Ambiguity>> {
    let keys = Vec::from_iter([&settings.device, &settings.episode, &settings.time].into_iter().flatten().cloned());
    let is_key = |name: &str| keys.iter().any(|key| key == name || key.split(',').any(|part| part.trim() == name));
    let free = Vec::from_iter(all.columns.iter().filter(|column| !is_key(&column.name)));
    let numbers = Vec::from_iter(free.iter().copied().filter(|column| column.mostly.is_numeric()));
    let mut doubt = None;
    for Column { name, mostly, .. } in free {
        let known = Qualities::new(name.clone(), &InputSettings::default());
        let named = subject(name, &NAMES, &numbers);
        let Some(subject) = named.or_else(|| subject(name, &VAGUE_NAMES, &numbers)) else {
            if plain(name) == "quality"
                && !settings.columns.contains_key(name)
                && are_known(&first_codes(name)?, &known)
            {
                let question = format!(
                    "{}: `{name}` may say whether each row's values are good. If so, set input.quality={name}, which makes the bad ones null; if it is about something else, set input.quality to ''.",
                    all.name
                );
                doubt = Some(Ambiguity::new(format!("input.quality={name}"), question));
            }
            continue;
        };
        if settings.columns.get(subject).is_some_and(|own| own.quality.is_some())
            || named.is_none() && *mostly == DataType::Boolean
        {
            continue;
        }
        let codes = first_codes(name)?;
        let are_few = !codes.is_empty() && BTreeSet::from_iter(&codes).len() <= MOST_CODES;
        let are_whole = codes.iter().all(|code| code.parse::<f64>().is_ok_and(|number| number.fract() == 0.0));
        let is_meant = named.is_some() && plain(name).len() > plain(subject).len() || !settings.good.is_empty();
        if are_known(&codes, &known) || is_meant && are_few && are_whole {
            notes.push(format!("`{name}` is read as the quality of `{subject}`; input.quality='' ignores it."));
            settings.columns.entry(subject.clone()).or_default().quality = Some(name.clone());
        }
    }
    Ok(doubt)
}
