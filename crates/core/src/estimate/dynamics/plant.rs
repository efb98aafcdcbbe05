//! The errors of a plant's steps, as a function of the drift.
//!
//! With readings `y`, actions `a` and the dynamics `f`, a step's error is
//!
//! ```text
//! e = y′ − y − exp(γ) f((y − b) exp(−γ), a₀ + exp(κ) (a − a₀ + α))
//! ```
//!
//! `κ` and `α` are each actuator's log gain and offset. They belong to the machine, and are there so that a changed
//! actuator is not taken for drift. The parameters `φ` are all of `b`, then all of `γ`, of `κ` and of `α`.
//! A *step* is a whole row followed by the next row's channels. For an angle, whole turns of the true value do not count.

use serde::{Deserialize, Serialize};

use crate::model::special_values::nearest_turn;
use crate::numeric::kernels::{add_columns, add_scaled, column, dot, gram};
use crate::numeric::{Matrix, Vector};
use crate::observation::dynamics::{Circle, Dynamics, failure_bar};
use crate::observation::norms::ByColumn;

const DEGREES_OF_FREEDOM: f64 = 6.0;
const PRIOR_STEPS: f64 = 8.0;
/// The rows over which a failure is followed to find its direction. A contact shows in a speed before a position.
const ROWS_AHEAD: usize = 5;

/// The cost `½ φᵀ precision φ − pullᵀ φ` of some steps, and their count and squared whitened errors.
#[derive(Clone, Serialize, Deserialize)]
pub struct NormalEquations {
    pub precision: Matrix,
    pub pull: Vector,
    pub steps: f64,
    pub squares: f64,
}

impl NormalEquations {
    pub fn none(size: usize) -> Self {
        Self { precision: Matrix::zeros(size, size), pull: Vector::zeros(size), steps: 0.0, squares: 0.0 }
    }

    /// The steps' mean squared error, shrunk to an `expected` one. A few steps fit too well, since the parameters absorb
    /// their errors.
    pub fn mean_square(&self, expected: f64) -> f64 {
        (PRIOR_STEPS * expected + self.squares) / (PRIOR_STEPS + self.steps)
    }
}

#[derive(Clone, Copy)]
pub enum StepWeights {
    Equal,
    StudentT,
    /// One for a step that holds, and zero for one that fails.
    Holding,
}

/// The dynamics, as the readings follow them under one value of the parameters.
pub struct DriftedPlant<'a> {
    dynamics: &'a Dynamics,
    point: &'a [f64],
    /// The channels' gains, and then the actuators'.
    gains: ByColumn,
}

impl<'a> DriftedPlant<'a> {
    pub fn new(dynamics: &'a Dynamics, point: &'a Vector) -> Self {
        let channels = dynamics.channels();
        let log_gains = &point.as_slice()[channels..2 * channels + dynamics.actuators.len()];
        Self { dynamics, point: point.as_slice(), gains: log_gains.iter().map(|gain| gain.exp()).collect() }
    }

    /// The true values and the actions that took effect.
    fn undo(&self, row: &[f64]) -> ByColumn {
        let channels = self.dynamics.channels();
        let mut undone = ByColumn::from_slice(row);
        (0..channels).for_each(|at| undone[at] = (row[at] - self.point[at]) / self.gains[at]);
        self.dynamics.circles.iter().for_each(|circle| undone[circle.place] = circle.wrap(undone[circle.place]));
        let offsets = &self.point[channels + self.gains.len()..];
        for ((actuator, gain), offset) in self.dynamics.actuators.iter().zip(&self.gains[channels..]).zip(offsets) {
            undone[actuator.place] = actuator.zero + gain * (row[actuator.place] - actuator.zero + offset);
        }
        undone
    }

    /// A step's whitened error. Unless `jacobian` is empty, it gets the whitened derivatives of the prediction.
    pub fn error(&self, step: &[f64], jacobian: &mut Matrix) -> ByColumn {
        let Dynamics { steps, whitener, actuators, circles, .. } = self.dynamics;
        let channels = self.dynamics.channels();
        let (before, after) = step.split_at(step.len() - channels);
        let state = self.undo(before);
        let mut expected = ByColumn::from_elem(0.0, channels);
        let mut slopes = ByColumn::from_elem(0.0, if jacobian.is_empty() { 0 } else { channels * before.len() });
        steps.predict(&state, &mut expected, &mut slopes);
        // The noise grows with a gain above one.
        let whiten = |values: &[f64], into: &mut [f64]| {
            let scaled: ByColumn = values.iter().zip(&self.gains).map(|(value, gain)| value * gain.min(1.0)).collect();
            add_columns(into, whitener.as_slice(), &scaled);
        };
        let change = |at: usize| (after[at] - before[at]) / self.gains[at];
        for &Circle { place, turn, .. } in circles {
            expected[place] = nearest_turn(expected[place], change(place), turn);
        }
        let missed: ByColumn = (0..channels).map(|at| change(at) - expected[at]).collect();
        let mut error = ByColumn::from_elem(0.0, channels);
        whiten(&missed, &mut error);
        if jacobian.is_empty() {
            return error;
        }
        jacobian.fill(0.0);
        let mut add = |parameter: usize, factor: f64, values: &[f64]| {
            add_scaled(&mut jacobian.as_mut_slice()[parameter * channels..][..channels], factor, values);
        };
        let by = |place: usize| {
            let mut whitened = ByColumn::from_elem(0.0, channels);
            whiten(&slopes[place * channels..][..channels], &mut whitened);
            whitened
        };
        for at in 0..channels {
            let by_value = by(at);
            add(at, -1.0 / self.gains[at], &by_value);
            add(channels + at, (self.point[at] - before[at]) / self.gains[at], &by_value);
            add(channels + at, self.gains[at].min(1.0) * expected[at], column(whitener, at));
        }
        for (at, actuator) in actuators.iter().enumerate() {
            let by_action = by(actuator.place);
            add(2 * channels + at, state[actuator.place] - actuator.zero, &by_action);
            add(2 * channels + actuators.len() + at, self.gains[channels + at], &by_action);
        }
        error
    }

    pub fn misfit(&self, step: &[f64]) -> f64 {
        let error = self.error(step, &mut Matrix::zeros(0, 0));
        dot(&error, &error)
    }

    pub fn add(&self, steps: &[Vec<f64>], weights: StepWeights, sums: &mut NormalEquations) {
        let channels = self.dynamics.channels();
        let mut jacobian = Matrix::zeros(channels, self.point.len());
        // All steps' weighted rows are stacked, with the errors as a last column, to take one product.
        let mut stacked = Matrix::zeros(channels * steps.len(), self.point.len() + 1);
        for (at, step) in steps.iter().enumerate() {
            let mut error = self.error(step, &mut jacobian);
            let misfit = dot(&error, &error);
            let weight = match weights {
                _ if !misfit.is_finite() => continue,
                StepWeights::Holding if misfit > failure_bar(channels) => continue,
                StepWeights::StudentT => (DEGREES_OF_FREEDOM + channels as f64) / (DEGREES_OF_FREEDOM + misfit),
                _ => 1.0,
            };
            add_columns(&mut error, jacobian.as_slice(), self.point);
            let root = weight.min(1.0).sqrt();
            let columns = jacobian.as_slice().chunks_exact(channels).chain([error.as_slice()]);
            for (into, values) in stacked.as_mut_slice().chunks_exact_mut(channels * steps.len()).zip(columns) {
                add_scaled(&mut into[at * channels..][..channels], root, values);
            }
            sums.steps += 1.0;
            sums.squares += misfit;
        }
        if !steps.is_empty() {
            let size = self.point.len();
            let products = gram(&stacked);
            sums.precision += products.view((0, 0), (size, size));
            sums.pull += products.view((0, size), (size, 1));
        }
    }

    /// For a step that failed: the unit vector, in the blind channels, from where the plant is heading to where the
    /// dynamics would have taken it. `None` if the failure does not move them.
    pub fn blocked_direction(&self, step: &[f64]) -> Option<Vec<f64>> {
        let dynamics = self.dynamics;
        let channels = dynamics.channels();
        let (before, after) = step.split_at(step.len() - channels);
        let follow = |row: &[f64], rows: usize| {
            let mut state = self.undo(row);
            for _ in 0..rows {
                let from = state.clone();
                dynamics.steps.predict(&from, &mut state[..channels], &mut []);
            }
            state
        };
        let free = follow(before, ROWS_AHEAD + 1);
        let blocked = follow(&[after, &before[channels..]].concat(), ROWS_AHEAD);
        let apart = Vector::from_vec(dynamics.blind().iter().map(|&at| free[at] - blocked[at]).collect());
        let noise =
            dynamics.blind().iter().map(|&at| dynamics.whitener.column(at).norm().recip()).fold(0.0, f64::hypot);
        (apart.norm() > 3.0 * noise && apart.norm().is_finite()).then(|| apart.normalize().data.into())
    }
}
