//! Converts one column to its type, and makes its invalid values null.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Float64Type;
use arrow_array::{Array, ArrayRef, BooleanArray, Float64Array, Int64Array, StringArray};
use arrow_buffer::ScalarBuffer;
use arrow_cast::cast;
use arrow_schema::DataType;
use arrow_select::nullif::nullif;

use crate::values::text::{boolean, is_missing, number};
use undrift_core::error::Result;
use undrift_core::model::special_values::Validity;

/// For each row that has any: the values that were made null, as `name=value`.
pub type InvalidValues = BTreeMap<usize, Vec<String>>;

/// A numeric column as floats, with NaN where it is null. Shares the column's memory if it can.
pub fn floats(column: &ArrayRef) -> Result<ScalarBuffer<f64>> {
    let column = cast(column, &DataType::Float64)?;
    let column = column.as_primitive::<Float64Type>();
    Ok(if column.null_count() == 0 {
        column.values().clone()
    } else {
        column.iter().map(|value| value.unwrap_or(f64::NAN)).collect()
    })
}

pub fn strings(column: &dyn Array) -> Result<StringArray> {
    Ok(cast(column, &DataType::Utf8)?.as_string().clone())
}

/// Casts a column. Text that should be a number or a boolean but is not becomes null, and is passed to `other`.
pub fn convert(
    column: &ArrayRef,
    to: &DataType,
    decimal_comma: bool,
    mut other: impl FnMut(usize, &str),
) -> Result<ArrayRef> {
    let column = match column.data_type() {
        DataType::Dictionary(_, values) if column.data_type() != to => cast(column, values)?,
        _ => column.clone(),
    };
    if !column.data_type().is_string() || !(to.is_numeric() || *to == DataType::Boolean) {
        return Ok(cast(&column, to)?);
    }
    let texts = strings(&column)?;
    let cells = texts.iter().map(|cell| cell.map(str::trim).filter(|cell| !cell.is_empty())).enumerate();
    let parsed: ArrayRef = if to.is_integer() {
        let parse = |(row, cell): (usize, Option<&str>)| {
            cell?.parse::<i64>().inspect_err(|_| other(row, cell.unwrap_or(""))).ok()
        };
        Arc::new(cells.map(parse).collect::<Int64Array>())
    } else {
        let parse = |(row, cell): (usize, Option<&str>)| {
            let value = real(cell?, decimal_comma);
            if value.is_none() {
                other(row, cell?);
            }
            value
        };
        Arc::new(cells.map(parse).collect::<Float64Array>())
    };
    Ok(cast(&parsed, to)?)
}

/// A number, or 1 and 0 for words such as `on` and `off`.
pub fn real(text: &str, decimal_comma: bool) -> Option<f64> {
    if is_missing(text) { None } else { number(text, decimal_comma).or_else(|| boolean(text).map(f64::from)) }
}

/// Makes the values null that are not finite or not valid, and notes them by row.
pub fn valid_only(column: ArrayRef, name: &str, validity: &Validity, invalid: &mut InvalidValues) -> Result<ArrayRef> {
    let values = floats(&column)?;
    if *validity == Validity::default() && values.iter().fold(true, |finite, value| finite & value.is_finite()) {
        return Ok(column);
    }
    make_null(&column, &values, name, invalid, |row| !values[row].is_finite() || validity.excludes(values[row]))
}

/// Makes the values null whose quality `codes` are bad, and notes them by row.
pub fn good_only(
    column: ArrayRef,
    name: &str,
    codes: &ArrayRef,
    is_bad: impl Fn(&str) -> bool,
    invalid: &mut InvalidValues,
) -> Result<ArrayRef> {
    let codes = strings(codes)?;
    let is_bad = |code: &str| !is_missing(code) && is_bad(code);
    make_null(&column, &floats(&column)?, name, invalid, |row| codes.is_valid(row) && is_bad(codes.value(row).trim()))
}

fn make_null(
    column: &ArrayRef,
    values: &[f64],
    name: &str,
    invalid: &mut InvalidValues,
    is_bad: impl Fn(usize) -> bool,
) -> Result<ArrayRef> {
    let bad: BooleanArray = (0..values.len()).map(|row| Some(column.is_valid(row) && is_bad(row))).collect();
    bad.values().set_indices().for_each(|row| invalid.entry(row).or_default().push(format!("{name}={}", values[row])));
    Ok(nullif(column, &bad)?)
}
