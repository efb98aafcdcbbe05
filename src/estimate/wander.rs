//! The sequels in which every channel takes a step of the fleet's autoregression.

use super::sequels::loosen_all;
use super::story::{BIAS, Story, Turn, entries};
use crate::belief::Group;
use crate::calibration::Drift;
use crate::forecast::Regime;
use crate::forecast::conformal::Spread;
use crate::forecast::var::Var;
use crate::numeric::{Matrix, Vector};

/// Steps have heavy tails: one in so many has this many times the variance.
const SHOCK_CHANCE: f64 = 0.1;
pub const SHOCK: f64 = 8.0;

pub struct Wander<'a> {
    pub var: &'a Var,
    /// The covariance of this device's steps.
    pub step: Matrix,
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
    pub fn on(&self, mut story: Story, group: &Group, gap: f64, by_clock: f64, sequels: &mut Vec<Story>) {
        if !self.has_last {
            story.keep_last();
        }
        let drifts = entries(story.channels(), BIAS);
        let moved = |mut story: Story, weights: &Matrix| {
            story.state.transform(&drifts, weights);
            (
                loosen_all(story, group, Regime::Wander, Drift::NONE),
                weights.columns(drifts.len(), self.rest.len()) * &self.rest,
            )
        };
        let mut add = |(mut story, shift): (Story, Vector), turn: Turn, chance: f64, step: &Matrix| {
            story.state.add(&drifts, &shift, step, if turn == Turn::Shock { SHOCK } else { 1.0 });
            sequels.push(Story { weight: story.weight * chance, turn, ..story });
        };
        if by_clock > 0.0 {
            let (weights, step) = self.var.over(gap, &self.step);
            add(moved(story.clone(), &weights), Turn::ByClock, by_clock, &step);
        }
        let story = moved(story, &self.var.weights);
        add(story.clone(), Turn::Shock, (1.0 - by_clock) * SHOCK_CHANCE, &self.step);
        add(story, Turn::Step, (1.0 - by_clock) * (1.0 - SHOCK_CHANCE), &self.step);
    }
}
