//! The mathematics of undrift, free of Arrow, Kafka and timely. Start with [`estimate`], the filter, and [`device`].

pub mod calibration;
pub mod corrector;
pub mod decision;
pub mod device;
pub mod error;
pub mod estimate;
pub mod files;
pub mod forecast;
pub mod model;
pub mod numeric;
pub mod observation;
mod packed;
pub mod settings_text;
pub mod store;
pub mod text;
pub mod tuning;
