//! Fits the drift to a segment's steps, by the prediction-error method.
//!
//! The latest steps are kept, and refitted by Gauss-Newton with Student-t weights. Older ones are folded into normal
//! equations, so the time and the memory for a row are bounded.

use serde::{Deserialize, Serialize};

use super::plant::{DriftedPlant, NormalEquations, StepWeights};
use crate::calibration::Drift;
use crate::numeric::kernels::{Cholesky, Whitener, dots, product};
use crate::numeric::{Matrix, Vector};
use crate::observation::dynamics::{Dynamics, failure_bar};

/// The model error of an actuator's log gain and offset.
pub const ACTUATOR_ERROR: f64 = 0.003;
/// An actuator has changed if its log gain is beyond this.
const CHANGED_ACTUATOR: f64 = 0.15;
/// When twice this many steps are kept, the older half is folded.
const FOLDED_AT_ONCE: usize = 32;
const MOST_ROUNDS: usize = 12;
/// No round moves a parameter by more than this, and the rounds end when none moves by more than `SETTLED`.
const LONGEST_STRIDE: f64 = 0.4;
const SETTLED: f64 = 0.01;
/// With this share of the kept steps failing, the fit may be in a wrong minimum, so a fresh start is tried too.
const DOUBTFUL: f64 = 0.15;

/// The standard deviations of a prior that steadies the fit. The likelihood leaves it out.
#[derive(Clone, Copy)]
struct FitPrior {
    drift: Drift,
    actuator: Drift,
}

/// The sensors' gains and the actuators' may trade off, and a fit that does so wrongly puts each kink of the dynamics in
/// the wrong place. So it holds the actuators, unless they have clearly changed; and then it holds the sensors' gains.
const SAME_ACTUATORS: FitPrior = FitPrior {
    drift: Drift { bias: 2.0, log_gain: 0.15 },
    actuator: Drift { bias: ACTUATOR_ERROR, log_gain: ACTUATOR_ERROR },
};
const CHANGED_ACTUATORS: FitPrior =
    FitPrior { drift: Drift { bias: 2.0, log_gain: 0.03 }, actuator: Drift { bias: 0.2, log_gain: 0.15 } };
/// In judging whether a step fails, either is possible.
const EITHER: FitPrior = FitPrior { actuator: CHANGED_ACTUATORS.actuator, ..SAME_ACTUATORS };

#[derive(Clone, Serialize, Deserialize)]
pub struct StepFit {
    prior_mean: Vector,
    free_gain: Vec<bool>,
    /// Whether the actuators were found to have changed before this segment.
    expects_change: bool,
    best: FitMinimum,
    /// Under the prior [`EITHER`].
    covariance: Matrix,
    kept: Vec<Vec<f64>>,
    folded: NormalEquations,
    /// Whether the dynamics held for the last step.
    has_held: bool,
    /// The unexpected steps since the last fold.
    surprises: usize,
}

#[derive(Clone, Serialize, Deserialize)]
struct FitMinimum {
    point: Vector,
    /// That of the steps alone.
    precision: Matrix,
    /// The largest size of an actuator's log gain, if they were free to change.
    actuator_change: f64,
}

impl StepFit {
    /// `expected` is each channel's drift as far as it is known before the segment.
    pub fn new(dynamics: &Dynamics, expected: &[Drift], free_gain: &[bool], expects_change: bool) -> Self {
        let means = expected.iter().map(|drift| drift.bias).chain(expected.iter().map(|drift| drift.log_gain));
        let prior_mean = Vector::from_vec(means.chain(vec![0.0; 2 * dynamics.actuators.len()]).collect());
        let folded = NormalEquations::none(prior_mean.len());
        let mut fit = Self {
            best: FitMinimum { point: prior_mean.clone(), precision: folded.precision.clone(), actuator_change: 0.0 },
            covariance: Matrix::zeros(0, 0),
            free_gain: free_gain.to_vec(),
            kept: Vec::new(),
            has_held: true,
            surprises: 0,
            expects_change,
            prior_mean,
            folded,
        };
        fit.covariance = fit.posterior_covariance(&fit.best.precision, EITHER);
        fit
    }

    fn prior_precision(&self, FitPrior { drift, actuator }: FitPrior) -> Vector {
        let channels = self.free_gain.len();
        let actuators = self.prior_mean.len() / 2 - channels;
        let size = |at: usize| match at.checked_sub(2 * channels) {
            None if at < channels => drift.bias,
            None if self.free_gain[at - channels] => drift.log_gain,
            None => 1e-6,
            Some(own) if own < actuators => actuator.log_gain,
            Some(_) => actuator.bias,
        };
        Vector::from_fn(self.prior_mean.len(), |at, _| size(at).powi(-2))
    }

    fn posterior_covariance(&self, precision: &Matrix, prior: FitPrior) -> Matrix {
        Whitener::new(precision + Matrix::from_diagonal(&self.prior_precision(prior))).precision()
    }

    fn posterior_mean(&self, sums: &NormalEquations, prior: FitPrior) -> Vector {
        let precision = self.prior_precision(prior);
        let root = Whitener::new(&sums.precision + Matrix::from_diagonal(&precision)).inverse_root;
        let pull = &sums.pull + precision.component_mul(&self.prior_mean);
        Vector::from_vec(dots(&root, (&root * pull).as_slice()))
    }

    fn prior_for(&self, actuator_change: f64) -> FitPrior {
        if self.expects_change || actuator_change > CHANGED_ACTUATOR { CHANGED_ACTUATORS } else { SAME_ACTUATORS }
    }

    /// Whether the steps are as they would be if an actuator had clearly changed.
    pub fn suggests_changed_actuator(&self) -> bool {
        self.best.actuator_change > CHANGED_ACTUATOR
    }

    pub fn plant<'a>(&'a self, dynamics: &'a Dynamics) -> DriftedPlant<'a> {
        DriftedPlant::new(dynamics, &self.best.point)
    }

    /// Takes a step, and returns whether the dynamics hold for it. One that fails is kept only if it `is_new`, since a
    /// plant that is stuck repeats its failure.
    pub fn take(&mut self, dynamics: &Dynamics, step: &[f64], is_new: bool) -> bool {
        let bar = failure_bar(dynamics.channels());
        let is_expected = self.plant(dynamics).misfit(step) <= bar;
        self.has_held = is_expected
            || self.innovation(dynamics, &self.best.point, step) <= bar
            || self.has_held && self.moves_to_explain(dynamics, step);
        if self.has_held || is_new {
            self.kept.push(step.to_vec());
            self.surprises += usize::from(!is_expected);
            // Refits come at counts that double, which bounds their cost where the dynamics always fail.
            let is_young = self.folded.steps == 0.0 && self.kept.len().is_power_of_two();
            if is_young || !is_expected && self.surprises.is_power_of_two() || self.kept.len() == 2 * FOLDED_AT_ONCE {
                self.refit(dynamics);
            }
        }
        if self.kept.len() == 2 * FOLDED_AT_ONCE {
            let oldest = &self.kept[..FOLDED_AT_ONCE];
            DriftedPlant::new(dynamics, &self.best.point).add(oldest, StepWeights::Holding, &mut self.folded);
            self.kept.drain(..FOLDED_AT_ONCE);
            self.surprises = 0;
        }
        self.has_held
    }

    /// A linearisation cannot see past a kink, such as a speed limit. So this tries a failing step at sigma points of
    /// the fit's uncertainty, and moves the fit to the one at which it holds best, if there is one.
    fn moves_to_explain(&mut self, dynamics: &Dynamics, step: &[f64]) -> bool {
        let root = Cholesky::new(self.covariance.clone()).lower.lower_triangle();
        let tried = (0..2 * dynamics.channels()).flat_map(|axis| [-2.0, -1.0, 1.0, 2.0].map(|reach| (axis, reach)));
        let scored = tried.map(|(axis, reach)| {
            let point = &self.best.point + root.column(axis) * reach;
            (self.innovation(dynamics, &point, step) + reach * reach, point)
        });
        // Among so many trials, one may pass by chance, so the bar is lower.
        let passing = scored.filter(|(cost, _)| *cost < 0.5 * failure_bar(dynamics.channels()));
        let Some((_, point)) = passing.min_by(|a, b| a.0.total_cmp(&b.0)) else { return false };
        (self.best.point, self.surprises) = (point, 0);
        true
    }

    /// A step's squared error at a point, whitened by the noise and the fit's uncertainty together.
    fn innovation(&self, dynamics: &Dynamics, point: &Vector, step: &[f64]) -> f64 {
        let channels = dynamics.channels();
        let mut jacobian = Matrix::zeros(channels, point.len());
        let error = DriftedPlant::new(dynamics, point).error(step, &mut jacobian);
        let uncertainty = product(&product(&jacobian, &self.covariance), &jacobian.transpose());
        Cholesky::new(uncertainty + Matrix::identity(channels, channels)).squared_distance(error.into_vec())
    }

    fn refit(&mut self, dynamics: &Dynamics) {
        let mut best = self.descend(dynamics, self.best.point.clone(), StepWeights::StudentT);
        let plant = DriftedPlant::new(dynamics, &best.point);
        let failures = self.kept.iter().filter(|step| plant.misfit(step) > failure_bar(dynamics.channels())).count();
        drop(plant);
        if failures as f64 > DOUBTFUL * self.kept.len() as f64 {
            let rough = self.descend(dynamics, self.prior_mean.clone(), StepWeights::Equal);
            let fresh = self.descend(dynamics, rough.point, StepWeights::StudentT);
            if self.cost(dynamics, &fresh) < self.cost(dynamics, &best) {
                best = fresh;
            }
        }
        let covariance = self.posterior_covariance(&best.precision, EITHER);
        if best.point.iter().chain(&covariance).all(|value| value.is_finite()) {
            (self.best, self.covariance) = (best, covariance);
        }
    }

    /// Gauss-Newton from a point.
    fn descend(&self, dynamics: &Dynamics, mut point: Vector, weights: StepWeights) -> FitMinimum {
        let mut round = 0;
        loop {
            round += 1;
            let mut sums = self.folded.clone();
            DriftedPlant::new(dynamics, &point).add(&self.kept, weights, &mut sums);
            let if_changed = self.posterior_mean(&sums, CHANGED_ACTUATORS);
            let actuator_change = if_changed.rows(2 * dynamics.channels(), dynamics.actuators.len()).amax();
            let stride = self.posterior_mean(&sums, self.prior_for(actuator_change)) - &point;
            point += &stride * (LONGEST_STRIDE / stride.amax()).min(1.0);
            if stride.amax() < SETTLED || round == MOST_ROUNDS {
                return FitMinimum { point, precision: sums.precision, actuator_change };
            }
        }
    }

    /// Twice the negative log posterior, in which a failure costs no more than a step at the bar.
    fn cost(&self, dynamics: &Dynamics, FitMinimum { point, actuator_change, .. }: &FitMinimum) -> f64 {
        let plant = DriftedPlant::new(dynamics, point);
        let kept: f64 = self.kept.iter().map(|step| plant.misfit(step).min(failure_bar(dynamics.channels()))).sum();
        let precision = self.prior_precision(self.prior_for(*actuator_change));
        let prior = (point - &self.prior_mean).map(|apart| apart * apart).dot(&precision);
        kept + prior + (&self.folded.precision * point - 2.0 * &self.folded.pull).dot(point)
    }

    /// The normal equations of all steps that hold, without the prior.
    pub fn equations(&mut self, dynamics: &Dynamics) -> NormalEquations {
        self.refit(dynamics);
        let mut sums = self.folded.clone();
        self.plant(dynamics).add(&self.kept, StepWeights::Holding, &mut sums);
        sums
    }
}
