//! A time that is spread over several columns.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;

use crate::error::Result;
use crate::io::text_values::{is_digits, number};

/// The columns that a setting names. One whose own name holds a comma stays one.
pub fn parts(time: &str, is_column: impl Fn(&str) -> bool) -> Vec<String> {
    match time {
        "" => Vec::new(),
        _ if is_column(time) => vec![time.to_owned()],
        _ => time.split(',').map(|part| part.trim().to_owned()).collect(),
    }
}

/// As one column. For a format of the user's, the parts just have spaces between them.
pub fn joined(batch: &RecordBatch, parts: &[String], has_format: bool) -> Result<Option<ArrayRef>> {
    let columns = parts.iter().map(|name| batch.column_by_name(name)).collect::<Option<Vec<_>>>().unwrap_or_default();
    if columns.len() < 2 {
        return Ok(columns.first().copied().cloned());
    }
    let texts = columns.into_iter().map(|column| Ok(cast(column, &DataType::Utf8)?)).collect::<Result<Vec<_>>>()?;
    let join = |row: usize| {
        let cells = texts.iter().map(|texts| texts.is_valid(row).then(|| texts.as_string::<i32>().value(row).trim()));
        let cells = cells.collect::<Option<Vec<&str>>>()?;
        Some(if has_format { cells.join(" ") } else { spelled(&cells).unwrap_or_else(|| cells.join(" | ")) })
    };
    Ok(Some(Arc::new((0..batch.num_rows()).map(join).collect::<StringArray>())))
}

/// A date or its three parts, and then a time of day or its parts, down to a fraction or to milliseconds.
fn spelled(cells: &[&str]) -> Option<String> {
    let cells = Vec::from_iter(
        cells.iter().map(|cell| cell.strip_suffix(".0").filter(|whole| is_digits(whole)).unwrap_or(cell)),
    );
    let (date, rest) = match &cells[..] {
        [first, month, last, rest @ ..] if first.len() <= 4 && is_digits(first) => {
            (format!("{first}/{month}/{last}"), rest)
        }
        [date, rest @ ..] if date.len() == 8 && is_digits(date) => {
            (format!("{}-{}-{}", &date[..4], &date[4..6], &date[6..]), rest)
        }
        [date, rest @ ..] => (date.trim_end_matches("T00:00:00").trim_end_matches(" 00:00:00").to_owned(), rest),
        [] => return None,
    };
    let (clock, rest) = match rest {
        _ if date.contains(':') => (String::new(), rest),
        [] => return Some(date),
        [clock, rest @ ..] if clock.contains(':') => (format!(" {clock}"), rest),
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
