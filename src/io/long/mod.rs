//! Logs in long form, with a row for each reading of a tag.
//!
//! Its columns are [detected](detection), each row is taken apart as a [reading](readings), and a
//! file's are [surveyed](survey) for their tags. In order of time, they are then [aligned](aligner) and
//! made [wide](pivot), and from there on they are rows like any others.

pub mod aligner;
pub mod detection;
pub mod pivot;
pub mod readings;
pub mod survey;
