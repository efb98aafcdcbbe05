//! The six output [tables], and where they go.
//!
//! A [sink] writes rows to staged [files](file). A checkpoint puts those on the [shelf], which
//! decides when they are published in the output [folder]. [Outlets](outlets) send rows on at once.

pub mod csv;
pub mod file;
pub mod json;
pub mod parquet;
pub mod style;
pub mod tables;
