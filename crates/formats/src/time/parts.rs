//! A time that is spread over several columns.

use std::sync::Arc;

use arrow_array::{Array, ArrayRef, RecordBatch, StringArray};

use super::spelling::dotted_clock;
use crate::table::cells::strings;
use crate::table::header::Header;
use crate::values::text::{is_digits, number, words};
use undrift_core::error::Result;

const TIME_WORDS: &str = "time timestamp stamp tstamp datetime date datum zeit zeitstempel uhrzeit heure fecha hora tiempo temps epoch elapsed";

pub fn has_time_word(words: &[String]) -> bool {
    words.iter().any(|word| TIME_WORDS.split(' ').any(|known| known == word))
}

/// Splits a setting into column names at its commas, unless the whole of it names one column.
pub fn parts(time: &str, is_column: impl Fn(&str) -> bool) -> Vec<String> {
    match time {
        "" => Vec::new(),
        _ if is_column(time) => vec![time.to_owned()],
        _ => time.split(',').map(|part| part.trim().to_owned()).collect(),
    }
}

/// How many decimals of a second a column holds whose name ends in `nanosec`, `usec`, `ms` or their like.
pub fn fraction_digits(name: &str) -> Option<usize> {
    let units = [
        (3, "ms msec msecs millis millisec millisecond milliseconds"),
        (6, "us usec usecs micros microsec microsecond microseconds"),
        (9, "ns nsec nsecs nanos nanosec nanosecond nanoseconds"),
    ];
    let last = words(name).pop()?;
    units.into_iter().find(|(_, names)| names.split(' ').any(|name| name == last)).map(|(digits, _)| digits)
}

/// Whether the time is a number: in one column, or as whole seconds and their fraction.
pub fn is_count(parts: &[String], header: &Header) -> bool {
    let is_number = |name: &String| header.column(name).is_some_and(|column| column.mostly.is_numeric());
    match parts {
        [whole] => is_number(whole),
        [whole, fraction] => is_number(whole) && fraction_digits(fraction).is_some(),
        _ => false,
    }
}

/// Joins the parts into one column of text. With `input.time_format`, they are only separated by spaces.
pub fn joined(batch: &RecordBatch, parts: &[String], has_format: bool) -> Result<Option<ArrayRef>> {
    let columns = parts.iter().map(|name| batch.column_by_name(name)).collect::<Option<Vec<_>>>().unwrap_or_default();
    if columns.len() < 2 {
        return Ok(columns.first().copied().cloned());
    }
    let texts = columns.into_iter().map(|column| strings(column)).collect::<Result<Vec<_>>>()?;
    let digits = parts.last().and_then(|name| fraction_digits(name));
    let join = |row: usize| {
        let cells = texts.iter().map(|texts| texts.is_valid(row).then(|| texts.value(row).trim()));
        let cells = cells.collect::<Option<Vec<&str>>>()?;
        Some(if has_format { cells.join(" ") } else { spelled(&cells, digits).unwrap_or_else(|| cells.join(" | ")) })
    };
    Ok(Some(Arc::new((0..batch.num_rows()).map(join).collect::<StringArray>())))
}

/// Spells one time from a date or its three fields, a time of day or its fields, and a fraction of a second. The
/// fraction has `digits` decimals if its column's name says so; otherwise it is below 1, or counts milliseconds.
fn spelled(cells: &[&str], digits: Option<usize>) -> Option<String> {
    let cells = Vec::from_iter(
        cells.iter().map(|cell| cell.strip_suffix(".0").filter(|whole| is_digits(whole)).unwrap_or(cell)),
    );
    if let (Some(digits), [whole @ .., fraction]) = (digits, &cells[..])
        && is_digits(fraction)
        && fraction.len() <= digits
    {
        let seconds = match whole {
            [count] if is_digits(count) => (*count).to_owned(),
            _ => spelled(whole, None)?,
        };
        return Some(with_fraction(&seconds, &format!("{fraction:0>digits$}")));
    }
    let (date, rest) = match &cells[..] {
        [first, month, last, rest @ ..] if first.len() <= 4 && is_digits(first) => {
            (format!("{first}/{month}/{last}"), rest)
        }
        [date, rest @ ..] if date.len() == 8 && is_digits(date) => {
            (format!("{}-{}-{}", &date[..4], &date[4..6], &date[6..]), rest)
        }
        // A lone timestamp keeps its `00:00:00`, since the caller appends a fraction to it.
        [instant] => return Some((*instant).to_owned()),
        [date, rest @ ..] => (date.trim_end_matches("T00:00:00").trim_end_matches(" 00:00:00").to_owned(), rest),
        [] => return None,
    };
    let (clock, rest) = match rest {
        _ if date.contains(':') => (String::new(), rest),
        [] => return Some(date),
        [clock, rest @ ..] if clock.contains(':') => (format!(" {clock}"), rest),
        [clock, rest @ ..] if clock.matches(['.', '-']).count() > 1 => (format!(" {}", dotted_clock(clock)?), rest),
        [hours, rest @ ..] if hours.len() <= 2 => {
            let (own, rest) = rest.split_at(rest.len().min(2));
            (format!(" {hours}:{}:{}", own.first().unwrap_or(&"0"), own.get(1).unwrap_or(&"0")), rest)
        }
        _ => return None,
    };
    match rest {
        [] => Some(date + &clock),
        [more] => Some(match number(more, more.contains(',')) {
            None => format!("{date}{clock} {more}"),
            Some(0.0) => date + &clock,
            Some(fraction @ 0.0..1.0) => format!("{date}{clock}{}", &format!("{fraction:.9}")[1..]),
            Some(milliseconds) if milliseconds < 1000.0 && is_digits(more) => format!("{date}{clock}.{more:0>3}"),
            Some(_) => return None,
        }),
        _ => None,
    }
}

/// The fraction goes after the seconds, and before any zone or `PM`.
fn with_fraction(time: &str, fraction: &str) -> String {
    let from = time.find(':').unwrap_or(0);
    let end =
        time[from..].find(|symbol: char| !symbol.is_ascii_digit() && symbol != ':').map_or(time.len(), |at| from + at);
    format!("{}.{fraction}{}", &time[..end], &time[end..])
}
