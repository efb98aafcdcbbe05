//! The interface between the filter and a source of evidence about one segment.
//!
//! A source is a mixture of candidate models `k`, each of which maps the state `θ` to a whitened residual `r_k(θ)`:
//! `p(data | θ) = J(θ) Σ_k π_k Σ_m π_km t_ν(r_k(θ) − c_km) / √|S_k|`, with `t_ν` the Student-t density of unit scale.
//! To add a source, implement [`Likelihood`] and list it in [`further`](super::segment::SegmentInput::further).

use super::solve::Jacobian;
use crate::numeric::Vector;
use crate::observation::residual::ResidualModel;

pub const NEGLIGIBLE_SHARE: f64 = 1e-3;

/// `r(θ) ≈ residual + jacobian × (θ − point)`.
pub struct Linearisation {
    pub residual: Vector,
    pub jacobian: Jacobian,
}

pub trait Likelihood {
    /// The number of candidate models, at least one.
    fn candidates(&self) -> usize;

    /// The noise of a candidate: the modes' centres `c_km` and weights `π_km`, `ν`, and `|S_k|`.
    fn model(&self, candidate: usize) -> &ResidualModel;

    /// `ln π_k`.
    fn log_prior(&self, candidate: usize) -> f64;

    /// Linearises `r_k` at the state `point`, in the uncertain entries `free`.
    fn linearise(&self, candidate: usize, free: &[usize], point: &[f64]) -> Linearisation;

    /// Fills two zeroed columns with `∂r_k/∂bias` and `∂r_k/∂log_gain` of a healthy channel, to screen it for faults.
    fn drift_jacobian(&self, candidate: usize, channel: usize, by_bias: &mut [f64], by_log_gain: &mut [f64]);

    /// Whether `r_k` is linear in the state, so that the update needs no iteration.
    fn is_linear(&self) -> bool;

    /// Whether `J(θ)` has a factor `exp(−log_gain)` for this channel, because its data are divided by its gain.
    fn has_gain_factor(&self, _channel: usize) -> bool {
        false
    }

    /// A candidate with a smaller share is left out of the covariance.
    fn negligible_share(&self) -> f64 {
        NEGLIGIBLE_SHARE
    }

    /// Whether an update keeps only the likeliest candidate, instead of their mixture.
    fn keeps_best_only(&self) -> bool {
        false
    }
}
