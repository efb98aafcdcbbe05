//! Reads what single cells say: numbers, missing values, units and qualities.

pub mod embedded;
pub mod quality;
pub mod text;
pub mod units;
