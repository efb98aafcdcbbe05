//! Brings one column to its type, and takes out the values that are none.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Float64Array, Int64Array};
use arrow::compute::{cast, nullif};
use arrow::datatypes::DataType;

use crate::text_values::{boolean, is_missing, number};
use undrift_core::error::Result;
use undrift_core::model::special_values::Validity;

/// Text that should be a number or a boolean and is neither becomes null, and goes to `other`.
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
    let texts = cast(&column, &DataType::Utf8)?;
    let cells =
        texts.as_string::<i32>().iter().map(|cell| cell.map(str::trim).filter(|cell| !cell.is_empty())).enumerate();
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

/// On and off are 1 and 0.
pub fn real(text: &str, decimal_comma: bool) -> Option<f64> {
    number(text, decimal_comma).filter(|_| !is_missing(text)).or_else(|| boolean(text).map(f64::from))
}

/// Makes the values null that are not finite or not valid, and notes them by row.
pub fn valid_only(
    column: ArrayRef,
    name: &str,
    validity: &Validity,
    marks: &mut BTreeMap<usize, Vec<String>>,
) -> Result<ArrayRef> {
    let values = crate::floats(&column)?;
    if *validity == Validity::default() && values.iter().fold(true, |finite, value| finite & value.is_finite()) {
        return Ok(column);
    }
    let is_bad =
        |row: usize| Some(column.is_valid(row) && (!values[row].is_finite() || validity.excludes(values[row])));
    let bad: BooleanArray = (0..values.len()).map(is_bad).collect();
    bad.values().set_indices().for_each(|row| marks.entry(row).or_default().push(format!("{name}={}", values[row])));
    Ok(nullif(&column, &bad)?)
}
