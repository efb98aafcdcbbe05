//! An input's columns, and the conversion of its rows to the one schema that the rest of undrift works on.

pub mod cells;
pub mod columns;
pub mod episode_id;
pub mod header;
pub mod normalise;
pub mod observations;
pub mod rejects;
pub mod wire;
