//! The six output [tables], and their encodings: [files](mod@file) of Parquet, Arrow or CSV, and [json] lines.

pub mod csv;
pub mod file;
pub mod json;
pub mod parquet;
pub mod style;
pub mod tables;
