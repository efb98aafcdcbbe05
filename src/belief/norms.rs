//! What is ordinary for each column by itself, and for the clock.

use serde::{Deserialize, Serialize};

/// One entry per column. Kept as parallel arrays so that a row is handled with vector instructions.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Norms {
    pub mean: Vec<f64>,
    pub sigma: Vec<f64>,
    /// The root mean square step between rows, in sigmas.
    pub step: Vec<f64>,
    /// The largest believable step between rows, in sigmas.
    pub step_limit: Vec<f64>,
    /// The largest believable move when the last value is old, in sigmas.
    pub reach: Vec<f64>,
    /// How many times in a row the reference repeated a value, with a margin.
    pub flat_limit: Vec<f64>,
    /// How many rows usually lack a value between two that have one.
    pub usual_gap: Vec<f64>,
    /// Added to the roughness and the spread before their logarithms, since either can be zero.
    pub rough_floor: Vec<f64>,
    pub spread_floor: Vec<f64>,
    pub pace: Pace,
}

/// The time between rows in the reference.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Pace {
    pub typical: f64,
    pub shortest: f64,
    pub longest: f64,
}

/// How much one row counts.
#[derive(Clone, Copy)]
pub struct Tick {
    /// The time since the last row, in typical rows.
    pub weight: f64,
    /// The step since the last row can be compared with the reference's steps.
    pub regular: bool,
}

impl Tick {
    pub const REGULAR: Self = Self { weight: 1.0, regular: true };
}

impl Pace {
    /// A row after a hole stands for no more than this many rows.
    const HEAVIEST: f64 = 8.0;
    /// A stalled clock must not stall the estimate.
    const LIGHTEST: f64 = 0.01;

    pub fn tick(self, elapsed: f64) -> Tick {
        if self.typical <= 0.0 || (self.shortest..=self.longest).contains(&elapsed) {
            return Tick::REGULAR;
        }
        let weight = (elapsed / self.typical).clamp(Self::LIGHTEST, Self::HEAVIEST);
        Tick { weight, regular: false }
    }
}
