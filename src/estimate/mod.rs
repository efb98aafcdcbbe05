//! Prior + belief + rows → posterior.
//!
//! The posterior over a group of channels is a mixture of [stories](story), each a Gaussian over
//! the few numbers that it leaves open. The [filter] carries them from segment to segment:
//! [sequels] predicts, [update] weighs a story against a [measurement], [births] proposes the
//! faults that would explain a surprise, and [search] decides which are worth weighing.
//! [attribution] then asks whether the sensors or the process are to blame, and [readout] gives
//! the answer.

mod attribution;
mod births;
mod filter;
mod gaussian;
mod marginal;
mod measurement;
mod memory;
mod readout;
mod search;
mod sequels;
mod solve;
mod story;
mod update;

pub use filter::{Boundary, Filter, Reading};
pub use marginal::Marginal;

#[cfg(all(test, feature = "cli"))]
mod tests;
