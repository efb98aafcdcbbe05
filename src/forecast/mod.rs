//! The prior for a device's next episode, learned from that device's own past.

pub mod supplied;

use serde::{Deserialize, Serialize};

use crate::calibration::Drift;
use crate::numeric::Matrix;

/// The standard deviation of a new miscalibration of every channel at once.
pub const FRESH_SIZE: Drift = Drift { bias: 1.1, log_gain: 0.15 };

/// How a device's sensors are behaving as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Regime {
    /// All but a few are exactly healthy.
    Sparse,
    /// All are off, and stay as they are.
    Steady,
    /// All move a little from episode to episode.
    Wander,
    /// All have just taken a new calibration.
    Fresh,
}

pub const REGIMES: [Regime; 4] = [Regime::Sparse, Regime::Steady, Regime::Wander, Regime::Fresh];

/// A probability for each of [`REGIMES`].
pub type ByRegime = [f64; 4];

const FIRST_EPISODE: ByRegime = [0.9, 0.0, 0.05, 0.05];

/// Imagined counts of moves from one regime (row) to the next (column). Health is sticky, so that
/// leaving it takes evidence.
const IMAGINED_MOVES: [ByRegime; 4] =
    [[20.0, 0.0, 0.01, 0.01], [0.05, 3.0, 0.05, 0.4], [0.05, 0.05, 6.0, 0.1], [0.03, 0.7, 0.3, 0.7]];

/// The step of a wandering sensor before any was seen, as a share of [`FRESH_SIZE`].
const FIRST_STEP: Drift = Drift { bias: 0.35, log_gain: 0.2 };

/// How many steps that guess is worth.
const IMAGINED_STEPS: f64 = 2.0;

/// What is learned fades by this share per episode, so that a device may change its ways.
const FORGETTING: f64 = 0.01;

#[derive(Clone, Serialize, Deserialize)]
pub struct History {
    moves: [ByRegime; 4],
    /// Sums of the squared wander steps seen, and their number. Empty until there is one.
    bias_steps: Matrix,
    gain_steps: f64,
    steps: f64,
}

/// `next = kept × last + step`, for a wandering device.
pub struct Wander {
    pub kept: Drift,
    pub bias_step: Matrix,
    pub gain_step: f64,
}

impl Default for History {
    fn default() -> Self {
        Self { moves: [[0.0; 4]; 4], bias_steps: Matrix::zeros(0, 0), gain_steps: 0.0, steps: 0.0 }
    }
}

impl History {
    /// The chance of each regime after `from`, or in a device's first episode.
    pub fn chances(&self, from: Option<Regime>) -> ByRegime {
        let Some(from) = from else { return FIRST_EPISODE };
        let counts: ByRegime =
            std::array::from_fn(|to| IMAGINED_MOVES[from as usize][to] + self.moves[from as usize][to]);
        let total: f64 = counts.iter().sum();
        counts.map(|count| count / total)
    }

    pub fn count_moves(&mut self, moves: &[ByRegime; 4]) {
        for (count, seen) in self.moves.as_flattened_mut().iter_mut().zip(moves.as_flattened()) {
            *count = (1.0 - FORGETTING) * *count + seen;
        }
    }

    /// Adds the posterior second moments of one wander step, which happened with chance `weight`.
    pub fn count_step(&mut self, weight: f64, bias: &Matrix, log_gain: f64) {
        if self.bias_steps.is_empty() {
            self.bias_steps = Matrix::zeros(bias.nrows(), bias.ncols());
        }
        let kept = 1.0 - FORGETTING * weight;
        self.bias_steps = kept * &self.bias_steps + weight * bias;
        self.gain_steps = kept * self.gain_steps + weight * log_gain;
        self.steps = kept * self.steps + weight;
    }

    pub fn wander(&self, channels: usize) -> Wander {
        let total = self.steps + IMAGINED_STEPS;
        let first = |share: f64, size: f64| IMAGINED_STEPS * (share * size).powi(2) / total;
        let mut bias_step = Matrix::identity(channels, channels) * first(FIRST_STEP.bias, FRESH_SIZE.bias);
        if !self.bias_steps.is_empty() {
            bias_step += &self.bias_steps / total;
        }
        let gain_step = first(FIRST_STEP.log_gain, FRESH_SIZE.log_gain) + self.gain_steps / total;
        // A stationary walk of the size of a fresh calibration: kept² = 1 − step / size².
        let kept = |step: f64, size: f64| (1.0 - step / (size * size)).max(0.5).sqrt();
        let kept = Drift {
            bias: kept(bias_step.trace() / channels as f64, FRESH_SIZE.bias),
            log_gain: kept(gain_step, FRESH_SIZE.log_gain),
        };
        Wander { kept, bias_step, gain_step }
    }
}
