//! The commands other than `run`, a module each. Each returns a result for the caller to print.
//!
//! In the order of use: [`check`] the logs, [`train`] a model, [`evaluate`] it, and [`report`] on a run. [`simulate`]
//! makes logs with known drift to try them on.

mod batches;
pub mod check;
#[cfg(test)]
mod device_tests;
pub mod evaluate;
pub mod report;
pub mod simulate;
pub mod train;
