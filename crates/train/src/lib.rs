//! Fits a model to healthy episodes in memory.

mod baseline;
mod breaks;
pub mod coupling;
mod design;
mod drifted;
pub mod families;
pub mod fit;
mod group;
mod grouping;
mod modes;
pub mod networks;
mod norms;
pub mod plan;
mod regress;
pub mod replay;
mod residuals;
mod row_models;
mod scatter;
pub mod settings;
mod spikes;
pub mod suspects;
mod validate;
