//! Works out from a table's names and rows what the settings leave open.

pub mod quality_columns;
pub mod time_column;
pub mod time_spelling;
pub mod unit_columns;
