//! The posterior as it is reported: for each channel by itself.

use serde::{Deserialize, Serialize};

use crate::calibration::{Drift, Interval};
use crate::numeric::normal_cdf;

/// One channel's posterior: exactly healthy, or a mixture of Gaussians.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Marginal {
    pub parts: Vec<Part>,
    /// The standard deviation of a drift that would have gone unseen, given that none was seen.
    pub unseen: Drift,
    /// The factor on a hypothesis's own variance.
    pub scale: f64,
    /// The variance that lasting model error adds to a drift that was seen.
    pub discrepancy: Drift,
    /// The standard deviation that a device which has had few episodes adds to the interval of "healthy".
    pub unmet: Drift,
    /// An outside fact shows a drift, so even a small one is worth correcting.
    pub vouched: bool,
    /// How much likelier a fault is than in a fleet that has had none.
    pub suspicion: f64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Part {
    pub weight: f64,
    /// The chance that the sensor, and not the process, is to blame.
    pub blame: f64,
    pub mean: Drift,
    pub deviation: Drift,
    /// How fast the bias creeps per episode, and the standard deviation of that.
    pub rate: [f64; 2],
}

impl Marginal {
    /// For a channel about which nothing can be learned.
    pub fn ignorant() -> Self {
        Self {
            parts: Vec::new(),
            unseen: crate::calibration::FRESH_SIZE,
            scale: 1.0,
            discrepancy: Drift::NONE,
            unmet: Drift::NONE,
            vouched: false,
            suspicion: 1.0,
        }
    }

    pub fn p_drift(&self) -> f64 {
        self.parts.iter().map(|part| part.weight * part.blame).sum::<f64>().clamp(0.0, 1.0).abs()
    }

    pub fn mean(&self) -> Drift {
        let of = |pick: fn(Drift) -> f64| {
            self.parts.iter().map(|part| part.weight * part.blame * pick(part.mean)).sum::<f64>() + 0.0
        };
        Drift { bias: of(|drift| drift.bias), log_gain: of(|drift| drift.log_gain) }
    }

    /// The root mean square distance from [`Marginal::mean`].
    pub fn deviation(&self) -> Drift {
        let centre = self.mean();
        let of = |pick: fn(Drift) -> f64| {
            self.components(pick)
                .iter()
                .map(|(weight, mean, deviation)| weight * ((mean - pick(centre)).powi(2) + deviation * deviation))
                .sum::<f64>()
                .sqrt()
        };
        Drift { bias: of(|drift| drift.bias), log_gain: of(|drift| drift.log_gain) }
    }

    /// The error that the uncertain calibration leaves in a reading; all in sigmas.
    pub fn standard_error((mean, deviation): (Drift, Drift), reading: f64) -> f64 {
        let shrink = (-mean.log_gain).exp();
        (deviation.bias * shrink).hypot(deviation.log_gain * (reading - mean.bias) * shrink)
    }

    /// The chance that the sensor's bias is further from zero than `tolerance`.
    pub fn beyond(&self, tolerance: f64) -> f64 {
        self.parts
            .iter()
            .map(|part| part.weight * part.blame * tails(part.mean.bias, part.deviation.bias, tolerance))
            .sum()
    }

    /// The chance that creep has taken the bias past `tolerance` so many episodes from now.
    pub fn beyond_after(&self, tolerance: f64, episodes: f64) -> f64 {
        let of = |part: &Part| {
            let (mean, deviation) =
                (part.mean.bias + episodes * part.rate[0], part.deviation.bias.hypot(episodes * part.rate[1]));
            part.weight * part.blame * tails(mean, deviation, tolerance)
        };
        self.parts.iter().map(of).sum()
    }

    /// As [`Marginal::beyond`], counting also the drift that cannot be ruled out.
    pub fn may_be_beyond(&self, tolerance: f64) -> f64 {
        self.components(|drift| drift.bias)
            .iter()
            .map(|&(weight, mean, deviation)| weight * tails(mean, deviation, tolerance))
            .sum()
    }

    /// The central interval that holds `level` of the mass, widened to hold the mean.
    pub fn interval(&self, level: f64, pick: fn(Drift) -> f64) -> Interval {
        let (mut components, mean, tail) = (self.components(pick), pick(self.mean()), 0.5 * (1.0 - level));
        components.last_mut().into_iter().for_each(|healthy| healthy.2 = healthy.2.hypot(pick(self.unmet)));
        Interval { mean, low: quantile(&components, tail).min(mean), high: quantile(&components, 1.0 - tail).max(mean) }
    }

    /// The mixture as (weight, mean, deviation). What may be the process's doing may also be the
    /// sensor's, so it keeps at least half its weight.
    fn components(&self, pick: fn(Drift) -> f64) -> Vec<(f64, f64, f64)> {
        let drifted =
            self.parts.iter().map(|part| (part.weight * part.blame.max(0.5), pick(part.mean), pick(part.deviation)));
        let mut components: Vec<(f64, f64, f64)> = drifted.collect();
        components.push((
            (1.0 - components.iter().map(|component| component.0).sum::<f64>()).max(0.0),
            0.0,
            pick(self.unseen),
        ));
        components
    }
}

fn tails(mean: f64, deviation: f64, bound: f64) -> f64 {
    normal_cdf((mean - bound) / deviation) + normal_cdf((-mean - bound) / deviation)
}

/// Of a mixture of (weight, mean, deviation), by Newton's method inside a shrinking bracket.
fn quantile(components: &[(f64, f64, f64)], share: f64) -> f64 {
    let ends = |side: f64| components.iter().map(move |&(_, mean, deviation)| mean + side * deviation);
    let (mut low, mut high) = (ends(-6.0).fold(f64::MAX, f64::min), ends(6.0).fold(f64::MIN, f64::max));
    let heaviest =
        components.iter().fold(components[0], |best, &component| if component.0 > best.0 { component } else { best });
    let mut value = heaviest.1 + (share - 0.5) * 3.6 * heaviest.2;
    for _ in 0..60 {
        let (mut excess, mut density) = (-share, 0.0);
        for &(weight, mean, deviation) in components {
            let score = (value - mean) / deviation.max(1e-300);
            excess += weight * normal_cdf(score);
            density += weight * (-0.5 * score * score).exp() / (deviation.max(1e-300) * std::f64::consts::TAU.sqrt());
        }
        if excess.abs() < 1e-6 || high == low {
            break;
        }
        *(if excess < 0.0 { &mut low } else { &mut high }) = value;
        let step = value - excess / density;
        value = if step > low && step < high { step } else { 0.5 * (low + high) };
    }
    value
}
