//! Prior + belief + rows → posterior.
//!
//! The posterior over a group of channels is a mixture of [hypotheses](hypothesis), each a Gaussian over
//! the few numbers that it leaves open. The [filter] carries a [beam] of them from segment to segment:
//! [predict] predicts, [update] weighs a hypothesis against a [measurement], [proposals] proposes the
//! faults that would explain a surprise, and [search] decides which are worth weighing.
//! [significance] then asks whether a drift is more than lasting model error, and [readout] gives
//! the answer. Outside facts revise the hypotheses by [anchoring], and each channel's [track] of them
//! stands wherever the rows are not convincing. [e_step] says what a segment adds to the
//! forecast, and [links] keeps what hindsight needs. A nonlinear belief is searched by [particles], and its
//! [network] is weighed beside the measurement.

pub mod anchor_filter;
mod anchor_state;
pub mod anchoring;
mod autoregression;
mod beam;
pub mod censored;
mod e_step;
pub mod filter;
pub mod forecasting;
mod gaussian;
mod hypothesis;
pub mod marginal;
mod measurement;
mod memory;
pub mod mixing;
pub mod network;
pub mod particles;
mod predict;
mod proposals;
pub mod readout;
mod search;
pub mod significance;
pub mod smoother;
mod solve;
mod update;

#[cfg(test)]
mod tests;
