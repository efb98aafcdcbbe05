//! Turns a network's energies into a [likelihood](super::network) for the filter, by Bayes-FORL or AFORL.
//!
//! The likelihood is `exp(−β U(θ))`, where the [potential] `U` is the mean energy of a segment's corrected [windows],
//! and `β` is an inverse temperature. A [cloud] of particles, drawn from a [proposal], finds its modes, and [newton]
//! refines each. AFORL instead runs a [selector] on generated windows. [smc] does either as the rows arrive.

pub mod cloud;
pub mod context;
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
