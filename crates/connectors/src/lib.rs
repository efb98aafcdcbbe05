//! Sources and sinks.

pub mod anchors;
pub mod files;
pub mod forecasts;
pub mod kafka;
pub mod outlets;
pub mod records;
pub mod stdio;
mod webhook;
