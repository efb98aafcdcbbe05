//! Follows one group of one device through a segment with its network, and says when to look again.

use serde::{Deserialize, Serialize};

use super::proposal::InitialProposal;
use super::search::ModeSearch;
use super::selector::AforlSelector;
use super::settings::{AforlSettings, ParticleSettings, PointEstimate};
use super::windows::WindowSample;
use crate::estimate::network::{LikelihoodComponent, NetworkLikelihood};
use crate::forecast::conformal::MvNormal;
use crate::numeric::Random;
use crate::observation::network::{CalibratedNetwork, Method};

/// What the `episodes` table says of the last look. Each method fills its own.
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
    /// The worse of two groups' in each.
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

/// All that a look draws on, beside the rows.
pub struct SmcContext<'a> {
    pub nonlinear: &'a CalibratedNetwork,
    pub free_gain: &'a [bool],
    pub particles: &'a ParticleSettings,
    pub aforl: &'a AforlSettings,
    /// The posterior as of the last look, or before the first the forecast.
    pub believed: MvNormal,
    /// The posterior under the linear belief alone, mixed with the same under a broad prior. It takes time to work out.
    pub linear: &'a dyn Fn() -> InitialProposal,
    /// The forecast and the radius of its conformal set, if the prior is truncated.
    pub set: &'a dyn Fn() -> Option<(MvNormal, f64)>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SmcState {
    pub trail: WindowSample,
    search: ModeSearch,
    selector: AforlSelector,
    /// What AFORL selects with: the first look's posterior, which its own selections have not moved.
    prior: Option<InitialProposal>,
    /// The rows that there were at the last look.
    looked_at: u64,
}

impl SmcState {
    /// Whether the rows have reached another rung since the last look.
    pub fn is_due(&self, nonlinear: &CalibratedNetwork) -> bool {
        nonlinear.rung(self.trail.rows as f64).rows > self.looked_at as f64 && self.trail.rows > self.looked_at
    }

    /// `None` if the network has nothing to say, which leaves the linear path.
    pub fn look(&mut self, look: &SmcContext<'_>, random: &mut Random) -> Option<(NetworkLikelihood, Diagnostics)> {
        let earlier = std::mem::replace(&mut self.looked_at, self.trail.rows);
        if self.trail.glimpses.is_empty() {
            return None;
        }
        if look.nonlinear.method != Method::Aforl {
            return self.search.sound(look, &self.trail, random);
        }
        let network = &look.nonlinear.network;
        let prior = self.prior.get_or_insert_with(look.linear);
        for glimpse in self.trail.glimpses.iter().filter(|glimpse| glimpse.row >= earlier) {
            self.selector.select(network, glimpse, (prior, look.free_gain), look.aforl, random);
        }
        let rung = look.nonlinear.rung(self.trail.rows as f64);
        let component =
            LikelihoodComponent { drift: self.selector.estimate()?, covariance: rung.error.clone(), log_mass: 0.0 };
        let (score_gap, excitation) = (Some(self.selector.score_gap), Some(self.selector.excitation));
        let network = NetworkLikelihood::new(
            vec![component],
            look.particles.temperature,
            rung.degrees_of_freedom,
            PointEstimate::Mean,
        )?;
        Some((network, Diagnostics { score_gap, excitation, ..Diagnostics::default() }))
    }
}
