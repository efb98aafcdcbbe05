//! Whether all of a device's sensors drift at once, as the papers assume.
//!
//! Any change of a machine's levels can be written as such a drift, so one case proves nothing. But no
//! machine takes a new state in episode after episode, back and forth, and looks healthy each time that it
//! is undone. So each episode is one trial of a sequential probability ratio test.

use serde::{Deserialize, Serialize};

use crate::tuning::Tuning;

/// The share of trials that succeed if all sensors drift, and if they do not.
const RATE_IF_SO: f64 = 0.2;
const RATE_IF_NOT: f64 = 0.02;
/// A change whose cosine with the last departure is above this is one fault growing.
const GROWING: f64 = 0.8;

/// The trials of a cohort's recent episodes.
#[derive(Clone, Copy, Default)]
pub struct Trials {
    pub successes: f64,
    pub count: f64,
}

impl Trials {
    pub fn one(succeeded: bool) -> Self {
        Self { successes: f64::from(succeeded), count: 1.0 }
    }

    fn log_likelihood_ratio(self) -> f64 {
        self.successes * (RATE_IF_SO / RATE_IF_NOT).ln()
            + (self.count - self.successes) * ((1.0 - RATE_IF_SO) / (1.0 - RATE_IF_NOT)).ln()
    }
}

/// Whether so many of a device's channels are most of them. Two may fail together by chance.
pub fn is_most(count: usize, channels: usize) -> bool {
    count >= 3 && 2 * count >= channels
}

/// One device's own trials.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Recurrence {
    /// Page's cumulative sum of their log likelihood ratios.
    evidence: f64,
    /// The round of the last trial, and the biases then; empty unless most were off and the rows were sound.
    round: u64,
    biases: Vec<f64>,
}

impl Recurrence {
    pub fn is_shown(&self, fleet: Trials, tuning: &Tuning) -> bool {
        self.evidence.max(fleet.log_likelihood_ratio()) > tuning.recurrence_bar
    }

    pub fn is_due(&self, round: u64) -> bool {
        round > self.round
    }

    /// Returns the trial, unless it is the device's first round, which has nothing to differ from.
    pub fn try_round(&mut self, round: u64, biases: Vec<f64>, is_sound: bool, tuning: &Tuning) -> Option<Trials> {
        let is_dense = |sizes: &[f64]| {
            is_most(sizes.iter().filter(|size| size.abs() > tuning.recurrence_step).count(), sizes.len())
        };
        let change = Vec::from_iter(biases.iter().zip(&self.biases).map(|(now, before)| now - before));
        let product = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let lengths = (product(&change, &change) * product(&self.biases, &self.biases)).sqrt();
        let grows = product(&change, &self.biases) > GROWING * lengths;
        let counts = is_sound && is_dense(&biases);
        let trial = Trials::one(counts && is_dense(&change) && !grows);
        self.biases = if counts { biases } else { Vec::new() };
        if std::mem::replace(&mut self.round, round) == 0 {
            return None;
        }
        self.evidence = (self.evidence + trial.log_likelihood_ratio()).clamp(0.0, 2.0 * tuning.recurrence_bar);
        Some(trial)
    }
}
