//! The sequels in which every channel takes a step of the fleet's autoregression.

use super::sequels::loosen_all;
use super::story::{BIAS, Story, Turn, entries};
use crate::belief::Group;
use crate::calibration::Drift;
use crate::compact::PackedCovariance;
use crate::forecast::Regime;
use crate::forecast::conformal::Spread;
use crate::forecast::var::Var;
use crate::numeric::{Matrix, Vector};

/// Steps have heavy tails: one in so many has this many times the variance.
const SHOCK_CHANCE: f64 = 0.1;
pub const SHOCK: f64 = 8.0;
/// Each size of step, its chance, and the factor on its variance.
pub const STEPS: [(Turn, f64, f64); 2] = [(Turn::Step, 1.0 - SHOCK_CHANCE, 1.0), (Turn::Shock, SHOCK_CHANCE, SHOCK)];

pub struct Wander<'a> {
    pub var: &'a Var,
    /// The covariance of this device's steps.
    pub step: &'a PackedCovariance,
    /// What the weights act on beside the latest drift: earlier ones, and a one.
    pub rest: Vector,
    /// The story has its drift in the slots of the segment before already.
    pub has_last: bool,
}

impl Wander<'_> {
    pub fn usual(&self) -> Spread {
        Spread { mean: self.var.usual.0.clone(), covariance: self.var.usual.1.clone() }
    }

    /// With the chance `by_clock`, it wanders for `gap` episodes' worth of time instead of one.
    /// The noise of one episode's step is left to the beam, which keeps one state for all sizes of step.
    pub fn on(&self, mut story: Story, group: &Group, gap: f64, by_clock: f64, sequels: &mut Vec<Story>) {
        if !self.has_last {
            story.keep_last();
        }
        let drifts = entries(story.channels(), BIAS);
        let moved = |mut story: Story, weights: &Matrix, turn: Turn, chance: f64| {
            story.state.transform(&drifts, weights);
            story = loosen_all(story, group, Regime::Wander, Drift::NONE);
            story.state.shift(&drifts, &(weights.columns(drifts.len(), self.rest.len()) * &self.rest));
            Story { weight: story.weight * chance, turn, ..story }
        };
        if by_clock > 0.0 {
            let (weights, step) = self.var.over(gap, &self.step.unpack());
            let mut story = moved(story.clone(), &weights, Turn::ByClock, by_clock);
            story.state.add_noise(&drifts, &step, 1.0);
            sequels.push(story);
        }
        sequels.push(moved(story, &self.var.weights, Turn::Step, 1.0 - by_clock));
    }
}
