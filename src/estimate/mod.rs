//! Prior + belief + rows → posterior.
//!
//! The posterior over a group of channels is a mixture of [stories](story), each a Gaussian over
//! the few numbers that it leaves open. The [filter] carries them from segment to segment:
//! [sequels] predicts, [update] weighs each against a [measurement], and [births] proposes the
//! jumps that would explain a surprise. [attribution] then asks whether the sensors or the
//! process are to blame, and [marginal] gives the answer channel by channel.

mod attribution;
mod births;
mod filter;
mod gaussian;
mod marginal;
mod measurement;
mod sequels;
mod solve;
mod story;
mod update;

pub use filter::{Boundary, Filter, Reading};
pub use marginal::Marginal;
