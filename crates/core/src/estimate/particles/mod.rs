//! Inference under a nonlinear belief: Bayes-FORL and AFORL.
//!
//! The [potential] is a stretch's mean energy as a function of the drift. A [cloud] of particles, drawn
//! from a [start], finds its modes, and each is [climbed](climb) to its peak. A [scout] does that as
//! the rows come, or lets AFORL [select](selector) among generated windows. Either way the result is a
//! [sounding](super::network), which the filter's hypotheses are weighed against.

pub mod cloud;
pub mod newton;
pub mod potential;
pub mod proposal;
mod search;
pub mod selector;
pub mod settings;
pub mod smc;
#[cfg(test)]
mod tests;
pub mod windows;
