//! The autoregressive transition: `θ(e) = A₁ θ(e−1) + … + c + w`, with the fleet's weights and a heavy-tailed `w`.

use super::hypothesis::{BIAS, Hypothesis, Transition, entries};
use crate::calibration::Drift;
use crate::forecast::Regime;
use crate::forecast::var::Var;
use crate::numeric::{Matrix, Vector};
use crate::observation::Group;
use crate::packed::PackedCovariance;

/// The step `w` is a scale mixture: with this probability, it has `SHOCK` times the variance.
const SHOCK_PROBABILITY: f64 = 0.1;
pub const SHOCK: f64 = 8.0;
/// Each size of step, its probability, and the factor on its variance.
pub const STEPS: [(Transition, f64, f64); 2] =
    [(Transition::Step, 1.0 - SHOCK_PROBABILITY, 1.0), (Transition::Shock, SHOCK_PROBABILITY, SHOCK)];

pub struct Autoregressive<'a> {
    pub var: &'a Var,
    /// The covariance of this device's steps.
    pub step: &'a PackedCovariance,
    /// The regressors after the latest drift: the earlier drifts, and a one for the intercept.
    pub regressors: Vector,
    /// Whether the hypotheses have copied their drift to the `LAST_BIAS` slots already.
    pub has_last: bool,
}

impl Autoregressive<'_> {
    /// With probability `by_clock`, the process runs for `gap` episodes instead of one. The beam adds the noise of a
    /// one-episode step, so that it can keep one state for all sizes of step.
    pub fn predict(
        &self,
        mut hypothesis: Hypothesis,
        group: &Group,
        gap: f64,
        by_clock: f64,
        branches: &mut Vec<Hypothesis>,
    ) {
        if !self.has_last {
            hypothesis.keep_last();
        }
        let drifts = entries(hypothesis.channels(), BIAS);
        let moved = |mut hypothesis: Hypothesis, weights: &Matrix, transition: Transition, probability: f64| {
            hypothesis.state.transform(&drifts, weights);
            hypothesis = hypothesis.dense(group, Regime::Autoregressive, Drift::NONE);
            hypothesis.state.shift(&drifts, &(weights.columns(drifts.len(), self.regressors.len()) * &self.regressors));
            Hypothesis { transition, ..hypothesis.scaled(probability) }
        };
        if by_clock > 0.0 {
            let (weights, step) = self.var.over(gap, &self.step.unpack());
            let mut hypothesis = moved(hypothesis.clone(), &weights, Transition::ByClock, by_clock);
            hypothesis.state.add_noise(&drifts, &step, 1.0);
            branches.push(hypothesis);
        }
        branches.push(moved(hypothesis, &self.var.weights, Transition::Step, 1.0 - by_clock));
    }
}
