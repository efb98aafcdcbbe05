//! Prior + belief + rows → posterior.
//!
//! The posterior over a group of channels is a mixture of [stories](story), each a Gaussian over
//! the few numbers that it leaves open. The [filter] carries a [beam] of them from segment to segment:
//! [sequels] predicts, [update] weighs a story against a [measurement], [births] proposes the
//! faults that would explain a surprise, and [search] decides which are worth weighing.
//! [attribution] then asks whether the sensors or the process are to blame, and [readout] gives
//! the answer. Outside facts revise the stories by [anchoring], and each channel's [track] of them
//! stands wherever the rows are not convincing. [teaching] says what a segment adds to the
//! forecast, and [links] keeps what hindsight needs. A nonlinear belief is searched by [particles], and its
//! [sounding] is weighed beside the measurement.

mod anchoring;
mod attribution;
mod beam;
mod births;
pub mod censored;
mod filter;
mod gaussian;
pub mod links;
mod marginal;
mod measurement;
mod memory;
pub mod mixing;
mod outlook;
mod outside;
pub mod particles;
mod readout;
mod search;
mod sequels;
mod solve;
mod sounding;
mod story;
mod teaching;
pub mod track;
mod update;
mod wander;

pub use anchoring::Sighting;
pub use attribution::blame;
pub use filter::{Boundary, Filter, Measured, Moment, Reading, STALE_EPISODES};
pub use marginal::Marginal;
pub use outlook::Outlook;
pub use readout::{Vouch, healthy};
pub use sounding::{OVERLAP, Soundings};

#[cfg(all(test, feature = "cli"))]
mod tests;
