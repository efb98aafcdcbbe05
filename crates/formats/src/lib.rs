//! Formats and connectors.
//!
//! [`files`] is the way in: it [finds](listing) the files, [reads](read) each in its own format, and settles
//! what they leave open. A [source] [normalises](normalise) them to one [schema](columns), merges them into
//! time [order], and makes [long] ones wide.
//! A stream, from [kafka] or of [lines], gives [messages](message), whose rows are normalised the same
//! way. [`write`] is the way out.

pub mod ambiguity;
mod cells;
pub mod columns;
pub mod context;
pub mod digest;
pub mod endpoint;
pub mod episode_id;
pub mod header;
pub mod long;
pub mod message;
pub mod normalise;
pub mod observations;
pub mod order;
pub mod peers;
mod quality;
pub mod read;
pub mod rejects;
pub mod settings;
pub mod sort;
mod template;
pub mod text_values;
pub mod time;
pub mod units;
pub mod wide_quality;
pub mod wire;
pub mod write;
pub mod zone;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::{DataType, Float64Type};

use undrift_core::error::Result;

/// A numeric column as floats, with NaN where it is null. Shares the column's memory if it can.
pub fn floats(column: &ArrayRef) -> Result<ScalarBuffer<f64>> {
    let column = arrow::compute::cast(column, &DataType::Float64)?;
    let column = column.as_primitive::<Float64Type>();
    Ok(if column.null_count() == 0 {
        column.values().clone()
    } else {
        column.iter().map(|value| value.unwrap_or(f64::NAN)).collect()
    })
}
