//! The six output tables, and the folder that holds them.

pub mod folder;
pub mod parquet;
pub mod tables;
