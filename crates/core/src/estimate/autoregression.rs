//! The sequels in which every channel takes a step of the fleet's autoregression.

use super::hypothesis::{BIAS, Hypothesis, Transition, entries};
use super::predict::add_process_noise_to_all;
use crate::calibration::Drift;
use crate::forecast::Regime;
use crate::forecast::conformal::MvNormal;
use crate::forecast::var::Var;
use crate::numeric::{Matrix, Vector};
use crate::observation::Group;
use crate::packed::PackedCovariance;

/// Steps have heavy tails: one in so many has this many times the variance.
const SHOCK_CHANCE: f64 = 0.1;
pub const SHOCK: f64 = 8.0;
/// Each size of step, its chance, and the factor on its variance.
pub const STEPS: [(Transition, f64, f64); 2] =
    [(Transition::Step, 1.0 - SHOCK_CHANCE, 1.0), (Transition::Shock, SHOCK_CHANCE, SHOCK)];

pub struct Autoregressive<'a> {
    pub var: &'a Var,
    /// The covariance of this device's steps.
    pub step: &'a PackedCovariance,
    /// What the weights act on beside the latest drift: earlier ones, and a one.
    pub rest: Vector,
    /// The hypothesis has its drift in the slots of the segment before already.
    pub has_last: bool,
}

impl Autoregressive<'_> {
    pub fn usual(&self) -> MvNormal {
        MvNormal { mean: self.var.usual.0.clone(), covariance: self.var.usual.1.clone() }
    }

    /// With the chance `by_clock`, it wanders for `gap` episodes' worth of time instead of one.
    /// The noise of one episode's step is left to the beam, which keeps one state for all sizes of step.
    pub fn on(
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
        let moved = |mut hypothesis: Hypothesis, weights: &Matrix, transition: Transition, chance: f64| {
            hypothesis.state.transform(&drifts, weights);
            hypothesis = add_process_noise_to_all(hypothesis, group, Regime::Autoregressive, Drift::NONE);
            hypothesis.state.shift(&drifts, &(weights.columns(drifts.len(), self.rest.len()) * &self.rest));
            Hypothesis { weight: hypothesis.weight * chance, transition, ..hypothesis }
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
