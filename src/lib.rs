//! Estimates and corrects sensor drift, from healthy logs alone.
//!
//! Sensors report `gain × true + offset`, and both change from one episode to the next. The
//! command `undrift train` learns how healthy machines behave, and writes a [`Model`]. A
//! [`Corrector`] then follows one device: push a row, and get the corrected row and the
//! [`Posterior`] of each channel.
//!
//! ```no_run
//! use undrift::{Corrector, Model};
//!
//! # fn main() -> Result<(), undrift::Error> {
//! let model = Model::load("pumps.model")?;
//! let mut corrector = Corrector::new(&model);
//! # let trip: Vec<(f64, Vec<f64>)> = Vec::new();
//! for (seconds, row) in &trip {
//!     // `row` is in the order of `model.columns()`.
//!     println!("{:?}", corrector.push(*seconds, row)?.values);
//! }
//! corrector.end_episode();
//! for (name, posterior) in model.channels().iter().zip(corrector.posterior()) {
//!     println!("{name}: {:?}, bias {}", posterior.verdict, posterior.bias.mean);
//! }
//! # Ok(())
//! # }
//! ```
//!
//! With `default-features = false`, the crate builds without the command line, Arrow and timely.
//! Some types implement serde's traits for undrift's own files; their serialised form is no part of the API, and
//! neither is anything that these pages hide.

#![deny(missing_docs)]
// Without the command line, nothing calls the parts that only training and the tables need.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

mod calibration;
mod compact;
mod corrector;
mod decision;
mod device;
mod error;
mod estimate;
mod files;
mod forecast;
mod model;
mod numeric;
mod observation;
mod settings_text;
mod store;
mod text;
mod tuning;

#[cfg(feature = "cli")]
mod allocator;
#[cfg(feature = "cli")]
mod check;
#[cfg(feature = "cli")]
mod cli;
#[cfg(feature = "cli")]
mod dataflow;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod embedding;
#[cfg(feature = "cli")]
mod evaluate;
#[cfg(feature = "cli")]
mod halt;
#[cfg(feature = "cli")]
mod interrupt;
#[cfg(feature = "cli")]
mod io;
#[cfg(feature = "cli")]
mod monitor;
#[cfg(feature = "cli")]
mod pipeline;
#[cfg(feature = "cli")]
mod progress;
#[cfg(feature = "cli")]
mod report;
#[cfg(feature = "cli")]
mod simulate;
#[cfg(feature = "cli")]
mod train;

/// The binary's allocator, which is no part of the API.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use allocator::Allocator;
pub use calibration::anchor::Anchor;
pub use calibration::{Interval, Posterior, Status, Verdict};
/// The binary's entry point, which is no part of the API.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use cli::main as command_line;
pub use corrector::{Corrected, Corrector};
pub use device::{Alarm, AlarmKind};
pub use error::Error;
pub use model::Model;
