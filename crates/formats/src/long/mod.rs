//! Logs in long form, with a row for each reading of a tag.
//!
//! Its columns are [detected](detection) by their [names], after [lists] of readings in JSON have become rows. Each
//! row is taken apart as a [reading](readings) with a [quality], and a file's are [surveyed](survey) for their tags
//! and for columns that must not be [dropped], such as one that tells [series] apart. In order of time, they are
//! then [aligned](aligner) and made [wide](pivot), and from there on they are rows like any others.

pub mod aligner;
pub mod detection;
mod dropped;
pub mod lists;
pub mod names;
pub mod pivot;
pub mod readings;
pub mod series;
pub mod survey;
