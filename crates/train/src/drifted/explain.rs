//! How well drift explains one segment's departure from the others.

use undrift_core::calibration::Drift;
use undrift_core::numeric::kernels::Whitener;
use undrift_core::numeric::{Matrix, Moments, Vector};
use undrift_core::observation::features::{LEVEL, ObservedStats, VIEWS};

/// A healthy segment's misfit is within this many times the usual. What is left beyond that, with
/// the drift undone, speaks for the process.
const MOST_MISFIT: f64 = 2.5;
/// One more channel may have drifted for every so many that are left to vouch for them.
const WITNESSES: usize = 3;
const MOST_SINGLED_OUT: usize = 2;
/// The prior's standard deviations, in sigmas. A channel that goes flat or wild is more often the
/// process than a gain.
const SINGLE_PRIOR: Drift = Drift { bias: 10.0, log_gain: 0.3 };
/// Drift of all channels has no witness, and with more freedom would explain anything.
const ALL_PRIOR: Drift = Drift { bias: 1.5, log_gain: 0.15 };
/// A gain of two moves the values as far as a bias of one sigma does.
const LARGE_LOG_GAIN: f64 = std::f64::consts::LN_2;
const NEWTON_STEPS: usize = 4;

/// By place in the group.
type GroupDrifts = Vec<(usize, Drift)>;

#[derive(Clone)]
pub struct Explanation {
    pub segment: usize,
    /// By column, the most telling first.
    pub drifts: Vec<(usize, Drift)>,
    /// The standard errors by which each drift stands out. Below a sigma, it is scaled by their
    /// size: a small drift does the belief little harm, and is easily a flaw in the relations.
    pub strength: f64,
}

/// One segment under a judge's relations, whitened.
pub struct WhitenedSegment<'a> {
    pub errors: Vector,
    pub weights: &'a Matrix,
    /// For each channel of the group.
    pub observed: Vec<ObservedStats>,
    pub free_gain: &'a [bool],
    pub sigmas: &'a [f64],
    pub all_may_drift: bool,
}

impl WhitenedSegment<'_> {
    /// How much of the squared misfit a drift of one channel would remove.
    pub fn relief(&self, place: usize) -> f64 {
        self.errors.norm_squared() - self.step(vec![(place, Drift::NONE)], SINGLE_PRIOR).1
    }

    /// The strongest of: a few channels, added greedily; and all channels.
    pub fn best(&self) -> (GroupDrifts, f64) {
        let channels = self.observed.len();
        let (mut candidates, mut drifts) = (Vec::new(), Vec::new());
        for _ in 0..(channels / (WITNESSES + 1)).clamp(1, MOST_SINGLED_OUT) {
            let others = (0..channels).filter(|place| drifts.iter().all(|(chosen, _)| chosen != place));
            let trials =
                others.map(|place| self.step([drifts.as_slice(), &[(place, Drift::NONE)]].concat(), SINGLE_PRIOR));
            let Some((trial, _)) = trials.min_by(|a, b| a.1.total_cmp(&b.1)) else { break };
            let candidate = self.settle(trial, SINGLE_PRIOR);
            drifts.clone_from(&candidate.0);
            candidates.push(candidate);
        }
        let is_odd = self.errors.norm_squared() > MOST_MISFIT * self.errors.len() as f64;
        if self.all_may_drift && channels > WITNESSES && is_odd {
            candidates.push(self.settle((0..channels).map(|place| (place, Drift::NONE)).collect(), ALL_PRIOR));
        }
        candidates.into_iter().rev().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default()
    }

    /// The drifts of these channels that fit best, and their strength.
    fn settle(&self, drifts: GroupDrifts, prior: Drift) -> (GroupDrifts, f64) {
        let drifts = (0..NEWTON_STEPS).fold(drifts, |drifts, _| self.step(drifts, prior).0);
        let (before, after) = (self.errors.norm_squared(), self.linearised(&drifts, prior).0.norm_squared());
        let misfit = after / (self.errors.len() - drifts.len()) as f64;
        // The root of an F statistic.
        let score = ((before - after).max(0.0) / drifts.len() as f64 / misfit.max(1.0)).sqrt();
        let sizes = drifts
            .iter()
            .map(|&(place, drift)| (drift.bias / self.sigmas[place]).hypot(drift.log_gain / LARGE_LOG_GAIN));
        let strength = score * sizes.collect::<Moments>().mean.min(1.0);
        (drifts, strength * (MOST_MISFIT / misfit).min(1.0))
    }

    /// The errors with the drifts undone, followed by the prior's; and how they move with each
    /// bias and log gain.
    fn linearised(&self, drifts: &GroupDrifts, prior: Drift) -> (Vector, Matrix) {
        let (rows, unknowns) = (self.errors.len(), 2 * drifts.len());
        let mut errors = self.errors.clone().resize_vertically(rows + unknowns, 0.0);
        let mut slopes = Matrix::zeros(rows + unknowns, unknowns);
        for (k, &(place, drift)) in drifts.iter().enumerate() {
            let (observed, weights) = (&self.observed[place], self.weights.columns(place * VIEWS, VIEWS));
            let (undone, seen) = (observed.undo(drift), observed.undo(Drift::NONE));
            for view in 0..VIEWS {
                errors.rows_mut(0, rows).axpy(undone.views[view] - seen.views[view], &weights.column(view), 1.0);
                let by_log_gain = if self.free_gain[place] { undone.by_log_gain[view] } else { 0.0 };
                slopes.column_mut(2 * k + 1).rows_mut(0, rows).axpy(by_log_gain, &weights.column(view), 1.0);
            }
            slopes.column_mut(2 * k).rows_mut(0, rows).axpy(undone.level_by_bias, &weights.column(LEVEL), 1.0);
            for (at, value, spread) in [(2 * k, drift.bias, prior.bias), (2 * k + 1, drift.log_gain, prior.log_gain)] {
                (errors[rows + at], slopes[(rows + at, at)]) = (value / spread, 1.0 / spread);
            }
        }
        (errors, slopes)
    }

    /// One Gauss-Newton step, and the squared misfit that it promises.
    fn step(&self, mut drifts: GroupDrifts, prior: Drift) -> (GroupDrifts, f64) {
        let (errors, slopes) = self.linearised(&drifts, prior);
        let pulls = slopes.tr_mul(&errors);
        let change = Whitener::new(slopes.tr_mul(&slopes)).precision() * &pulls;
        for (k, (_, drift)) in drifts.iter_mut().enumerate() {
            drift.bias -= change[2 * k];
            drift.log_gain -= change[2 * k + 1].clamp(-1.0, 1.0);
        }
        (drifts, errors.norm_squared() - pulls.dot(&change))
    }
}
