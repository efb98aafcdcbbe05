//! Fits a drift to one segment's residuals by Gauss-Newton, and scores how well it explains them.

use undrift_core::calibration::Drift;
use undrift_core::numeric::kernels::Whitener;
use undrift_core::numeric::{Matrix, Moments, Vector};
use undrift_core::observation::features::{FEATURES, LEVEL, ObservedStats};

/// A healthy segment's mean squared residual is below this. More, with the drift undone, points to the process.
const MOST_MISFIT: f64 = 2.5;
/// Each channel that is suspected of drift needs this many others that are not.
const OTHERS_PER_SUSPECT: usize = 3;
const MOST_SINGLED_OUT: usize = 2;
/// The prior's standard deviations, in sigmas. The gain's is small: a flat or wild channel is usually the process.
const SINGLE_PRIOR: Drift = Drift { bias: 10.0, log_gain: 0.3 };
/// The prior when all channels drift. None is left to compare with, so a wider one would explain anything.
const ALL_PRIOR: Drift = Drift { bias: 1.5, log_gain: 0.15 };
/// A gain of two moves the values as far as a bias of one sigma does.
const LARGE_LOG_GAIN: f64 = std::f64::consts::LN_2;
const NEWTON_STEPS: usize = 4;

/// Drifts, each with its channel's index in the group.
type GroupDrifts = Vec<(usize, Drift)>;

#[derive(Clone)]
pub struct Explanation {
    pub segment: usize,
    /// Each with its column, the most important first.
    pub drifts: Vec<(usize, Drift)>,
    /// `√F × min(1, mean size in sigmas) × min(1, MOST_MISFIT / misfit)`, for the F statistic of the drifts. A small
    /// drift counts less, since it harms the model little and may well be an error of the regression.
    pub strength: f64,
}

/// One segment's whitened residuals under a scorer's regression, and the weights that give them from its features.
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
    pub fn misfit_reduction(&self, place: usize) -> f64 {
        self.errors.norm_squared() - self.step(vec![(place, Drift::NONE)], SINGLE_PRIOR).1
    }

    /// The drifts with the greatest strength, and that strength. Tries a few channels, added greedily, and then all.
    pub fn best(&self) -> (GroupDrifts, f64) {
        let channels = self.observed.len();
        let (mut candidates, mut drifts) = (Vec::new(), Vec::new());
        for _ in 0..(channels / (OTHERS_PER_SUSPECT + 1)).clamp(1, MOST_SINGLED_OUT) {
            let others = (0..channels).filter(|place| drifts.iter().all(|(chosen, _)| chosen != place));
            let trials =
                others.map(|place| self.step([drifts.as_slice(), &[(place, Drift::NONE)]].concat(), SINGLE_PRIOR));
            let Some((trial, _)) = trials.min_by(|a, b| a.1.total_cmp(&b.1)) else { break };
            let candidate = self.converge(trial, SINGLE_PRIOR);
            drifts.clone_from(&candidate.0);
            candidates.push(candidate);
        }
        let is_outlier = self.errors.norm_squared() > MOST_MISFIT * self.errors.len() as f64;
        if self.all_may_drift && channels > OTHERS_PER_SUSPECT && is_outlier {
            candidates.push(self.converge((0..channels).map(|place| (place, Drift::NONE)).collect(), ALL_PRIOR));
        }
        candidates.into_iter().rev().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default()
    }

    /// The drifts of these channels that fit best, and their strength.
    fn converge(&self, drifts: GroupDrifts, prior: Drift) -> (GroupDrifts, f64) {
        let drifts = (0..NEWTON_STEPS).fold(drifts, |drifts, _| self.step(drifts, prior).0);
        let before = self.errors.norm_squared();
        let after = self.linearised(&drifts, prior).0.norm_squared();
        let misfit = after / (self.errors.len() - drifts.len()) as f64;
        // The root of an F statistic.
        let score = ((before - after).max(0.0) / drifts.len() as f64 / misfit.max(1.0)).sqrt();
        let sizes = drifts
            .iter()
            .map(|&(place, drift)| (drift.bias / self.sigmas[place]).hypot(drift.log_gain / LARGE_LOG_GAIN));
        let strength = score * sizes.collect::<Moments>().mean.min(1.0);
        (drifts, strength * (MOST_MISFIT / misfit).min(1.0))
    }

    /// The residuals with the drifts undone, then the prior's; and their Jacobian in each bias and log gain.
    fn linearised(&self, drifts: &GroupDrifts, prior: Drift) -> (Vector, Matrix) {
        let rows = self.errors.len();
        let unknowns = 2 * drifts.len();
        let mut errors = self.errors.clone().resize_vertically(rows + unknowns, 0.0);
        let mut jacobian = Matrix::zeros(rows + unknowns, unknowns);
        for (k, &(place, drift)) in drifts.iter().enumerate() {
            let observed = &self.observed[place];
            let weights = self.weights.columns(place * FEATURES, FEATURES);
            let undone = observed.undo(drift);
            let seen = observed.undo(Drift::NONE);
            for feature in 0..FEATURES {
                let change = undone.features[feature] - seen.features[feature];
                errors.rows_mut(0, rows).axpy(change, &weights.column(feature), 1.0);
                let by_log_gain = if self.free_gain[place] { undone.by_log_gain[feature] } else { 0.0 };
                jacobian.column_mut(2 * k + 1).rows_mut(0, rows).axpy(by_log_gain, &weights.column(feature), 1.0);
            }
            jacobian.column_mut(2 * k).rows_mut(0, rows).axpy(undone.level_by_bias, &weights.column(LEVEL), 1.0);
            for (at, value, spread) in [(2 * k, drift.bias, prior.bias), (2 * k + 1, drift.log_gain, prior.log_gain)] {
                (errors[rows + at], jacobian[(rows + at, at)]) = (value / spread, 1.0 / spread);
            }
        }
        (errors, jacobian)
    }

    /// One Gauss-Newton step, and the squared misfit that the linearisation predicts after it.
    fn step(&self, mut drifts: GroupDrifts, prior: Drift) -> (GroupDrifts, f64) {
        let (errors, jacobian) = self.linearised(&drifts, prior);
        let gradient = jacobian.tr_mul(&errors);
        let change = Whitener::new(jacobian.tr_mul(&jacobian)).precision() * &gradient;
        for (k, (_, drift)) in drifts.iter_mut().enumerate() {
            drift.bias -= change[2 * k];
            drift.log_gain -= change[2 * k + 1].clamp(-1.0, 1.0);
        }
        (drifts, errors.norm_squared() - gradient.dot(&change))
    }
}
