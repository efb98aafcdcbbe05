//! Logs in long form, with a row for each reading of a tag.
//!
//! Its columns are [detected](detection) by their [names], after [lists] of readings in JSON have become rows. Each row
//! is parsed as a [reading](readings). A file's readings are [surveyed](survey) for their tags, and for columns that
//! must not be `dropped`. In time order, they are then [aligned](aligner) and [pivoted](pivot) to wide rows.

pub mod aligner;
pub mod detection;
mod dropped;
pub mod lists;
pub mod names;
pub mod pivot;
pub mod readings;
pub mod survey;
