//! The inputs and the diagnostics of one update of a network's likelihood.

use serde::{Deserialize, Serialize};

use super::proposal::InitialProposal;
use super::settings::{AforlSettings, ParticleSettings};
use crate::forecast::conformal::MvNormal;
use crate::observation::network::CalibratedNetwork;

/// What the `episodes` table says of the last update. Each method fills its own fields.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Diagnostics {
    pub effective_size: Option<f64>,
    pub modes: Option<u64>,
    pub mean_map_gap: Option<f64>,
    pub flat_directions: Option<u64>,
    pub score_gap: Option<f64>,
    pub excitation: Option<f64>,
}

impl Diagnostics {
    /// The worse of two groups' values in each field.
    pub fn and(self, other: Self) -> Self {
        fn join<T>(first: Option<T>, second: Option<T>, by: fn(T, T) -> T) -> Option<T> {
            first.into_iter().chain(second).reduce(by)
        }
        Self {
            effective_size: join(self.effective_size, other.effective_size, f64::min),
            modes: join(self.modes, other.modes, u64::max),
            mean_map_gap: join(self.mean_map_gap, other.mean_map_gap, f64::max),
            flat_directions: join(self.flat_directions, other.flat_directions, u64::saturating_add),
            score_gap: join(self.score_gap, other.score_gap, f64::min),
            excitation: join(self.excitation, other.excitation, f64::min),
        }
    }
}

/// Everything that an update uses, apart from the rows.
pub struct SmcContext<'a> {
    pub nonlinear: &'a CalibratedNetwork,
    pub free_gain: &'a [bool],
    pub particles: &'a ParticleSettings,
    pub aforl: &'a AforlSettings,
    /// The posterior as of the last update, or the forecast before the first.
    pub estimate: MvNormal,
    /// Computes, at some cost, the posterior without the network, mixed with the same under a broad prior.
    pub linear: &'a dyn Fn() -> InitialProposal,
    /// The forecast and the radius of its conformal set, if the prior is truncated.
    pub set: &'a dyn Fn() -> Option<(MvNormal, f64)>,
}
