//! How far a healthy channel moves across a break in the rows: a hole, or the end of an episode. Sensors are serviced
//! and swapped in such breaks, and a process seldom jumps in a short one.

use serde::{Deserialize, Serialize};

use super::jumps::{SMALLEST_JUMP, held};
use crate::calibration::JUMP_SIZE;
use crate::numeric::log_normal;

/// A step counts as far as it still shows in the last of this many rows after the break. That leaves
/// out a spike, a trend, and some of what a sensor does as it settles.
pub const SETTLING_ROWS: usize = 4;
/// A sensor that has been handled errs by this share of its step until it has settled.
const UNSETTLED: f64 = 0.25;
/// The probability of a sharp step of the process, on the scale on which a sensor's jump has 0.005.
const SHARP_PROCESS: f64 = 0.0005;
/// A jump is this many times the largest healthy step.
pub const MARGIN: f64 = 1.25;

/// The step from `before`, given the first value after the break and the last that settles it.
pub fn step(before: f64, first: f64, settled: f64) -> f64 {
    let size = held(first - before, settled - before).copysign(first - before);
    if (before + first + settled).is_nan() { f64::NAN } else { size }
}

/// The class of breaks that share a distribution of steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BreakKind {
    pub between_episodes: bool,
    /// The break lasts up to this power of four typical rows.
    pub length: u8,
}

impl BreakKind {
    pub fn new(between_episodes: bool, rows: f64) -> Self {
        Self { between_episodes, length: (0.5 * (rows - 0.5).log2()).ceil().clamp(0.0, 30.0) as u8 }
    }
}

/// The healthy steps across one kind of break, in sigmas.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct StepDistribution {
    /// The scale of a Student-t with three degrees of freedom.
    pub scale: f64,
    pub largest: f64,
}

/// Each channel's distribution, for the kinds of break that the reference had enough of.
pub type Breaks = std::collections::BTreeMap<BreakKind, Vec<StepDistribution>>;

/// One channel's step across one break, or a [sharp](super::sharp) one anywhere.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct BreakStep {
    pub size: f64,
    pub distribution: StepDistribution,
    pub is_sharp: bool,
}

impl BreakStep {
    /// The scale of the step's error, if the bias changed by this much.
    pub fn std_dev(self, change: f64) -> f64 {
        self.distribution.scale.hypot(UNSETTLED * change)
    }

    /// The step's Student-t log density, given a change of the bias with this mean and variance.
    pub fn log_density(self, change: f64, variance: f64) -> f64 {
        let scale = (self.std_dev(change).powi(2) + variance).sqrt();
        (2.0 / (std::f64::consts::PI * 3f64.sqrt() * scale)).ln()
            - 2.0 * (((self.size - change) / scale).powi(2) / 3.0).ln_1p()
    }

    /// The step's log density, given that the process made it.
    pub fn log_process_density(self) -> f64 {
        // However sharp a step is, a machine can make it.
        let least = if self.is_sharp { SHARP_PROCESS.ln() + self.log_jump_density() } else { f64::MIN };
        self.log_density(0.0, 0.0).max(least)
    }

    /// Whether the step is sharp, or larger by a margin than any in the reference.
    pub fn is_jump(self) -> bool {
        self.is_sharp || self.size.abs() > (MARGIN * self.distribution.largest).max(SMALLEST_JUMP)
    }

    /// The step's log density, given that the sensor jumped. A step that the reference could have made is never a jump.
    pub fn log_jump_density(self) -> f64 {
        if !self.is_jump() {
            return f64::MIN;
        }
        log_normal(self.size, JUMP_SIZE.bias.powi(2) + 0.25 * self.size * self.size)
    }
}
