//! The plant's dynamics: the density of the channels' next step, given their values and the actions.
//!
//! It has no term for the policy, so it holds whatever chooses the actions. That matters in closed loop. A policy acts
//! on what it is shown, so a model of its habits confirms whatever correction is in force.
//!
//! The dynamics ignore some channels, such as a position. These are *blind*, and the evidence about their offsets
//! comes from the [region] in which the plant can move.

pub mod region;
pub mod splines;

use serde::{Deserialize, Serialize};

use crate::numeric::{Matrix, Vector};
use region::Region;
use splines::StepModel;

/// Channels and actions are numbered by their place in the group's columns.
#[derive(Clone, Serialize, Deserialize)]
pub struct Dynamics {
    pub steps: StepModel,
    /// Whitens the error of a predicted step.
    pub whitener: Matrix,
    /// The mean squared whitened error of a healthy step. The noise allows for the fit's worst regions, so this may be
    /// well below the number of channels.
    pub usual_misfit: f64,
    pub actuators: Vec<Actuator>,
    pub timing: ActionTiming,
    pub circles: Vec<Circle>,
    /// `None` if no channel is blind.
    pub region: Option<Region>,
    /// By rising number of steps, from zero.
    pub fit_errors: Vec<FitError>,
    /// The variance of each bias's discrepancy while the dynamics give no likelihood.
    pub unaided: Vec<f64>,
}

/// On healthy segments, the estimated drift had the covariance `widening × the fit's own + diag(model_error²)`.
#[derive(Clone, Serialize, Deserialize)]
pub struct FitError {
    /// It holds from this many steps on.
    pub steps: f64,
    pub widening: f64,
    /// Of each bias, and then of each log gain.
    pub model_error: Vector,
}

/// A channel that is an angle, with its range in sigmas.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Circle {
    pub place: usize,
    pub low: f64,
    pub turn: f64,
}

impl Circle {
    /// The same angle within the range.
    pub fn wrap(self, angle: f64) -> f64 {
        self.low + (angle - self.low).rem_euclid(self.turn)
    }
}

/// Which step a row's actions cause.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ActionTiming {
    /// They were taken after the row's readings, as in a log.
    Next,
    /// They led to the row's readings, as in a stream whose next action waits for the corrected row.
    Previous,
}

impl ActionTiming {
    /// The step between two rows: the first with the actions that caused the step, and then the second's channels.
    pub fn step(
        self,
        before: &[f64],
        after: &[f64],
        channels: usize,
        actions: impl Iterator<Item = usize>,
    ) -> Vec<f64> {
        let mut step = [before, &after[..channels]].concat();
        if self == Self::Previous {
            actions.for_each(|place| step[place] = after[place]);
        }
        step
    }
}

/// An action that moves the channels.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Actuator {
    pub place: usize,
    /// The action zero, in sigmas from the mean. A weaker actuator scales its action about this.
    pub zero: f64,
}

impl Dynamics {
    pub fn channels(&self) -> usize {
        self.whitener.nrows()
    }

    pub fn blind(&self) -> &[usize] {
        self.region.as_ref().map_or(&[], |region| &region.channels)
    }
}

/// A step *fails* if its squared whitened error exceeds this, which is far out in the tail of the χ² distribution.
pub fn failure_bar(channels: usize) -> f64 {
    let mean = channels as f64;
    mean + 6.0 * (2.0 * mean).sqrt() + 12.0
}
