//! One account of how a device's sensors have drifted.

use serde::{Deserialize, Serialize};

use super::gaussian::Gaussian;
use crate::belief::Group;
use crate::belief::features::MEMORIES;
use crate::calibration::Drift;
use crate::forecast::{ByRegime, Regime};

// A story's state has these slots for each channel. The memories are of the true values, which
// each story reconstructs in its own way.
pub const BIAS: usize = 0;
pub const LOG_GAIN: usize = 1;
pub const BIAS_RATE: usize = 2;
pub const GAIN_RATE: usize = 3;
pub const MEMORY: usize = 4;
pub const SLOTS: usize = MEMORY + MEMORIES;

pub fn entry(channel: usize, slot: usize) -> usize {
    channel * SLOTS + slot
}

/// What is the matter with one channel in a sparse story.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Fault {
    Jumped,
    Creeping,
    /// A passing oddity of the process that looks like drift for one segment.
    Oddity,
    /// Just put right: only its memories are still uncertain.
    Repaired,
}

impl Fault {
    pub fn is_drift(self) -> bool {
        matches!(self, Self::Jumped | Self::Creeping)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Story {
    pub regime: Regime,
    /// By rising channel. Empty unless the regime is sparse.
    pub faults: Vec<(usize, Fault)>,
    pub weight: f64,
    pub state: Gaussian,
    /// The chance that it came from each regime.
    pub origin: ByRegime,
    /// The factor on the variance of the step by which a wandering story got here, else zero.
    pub stride: f64,
}

impl Story {
    pub fn healthy(channels: usize) -> Self {
        let state = Gaussian::certain(vec![0.0; channels * SLOTS]);
        Self { regime: Regime::Sparse, faults: Vec::new(), weight: 1.0, state, origin: [0.0; 4], stride: 0.0 }
    }

    pub fn channels(&self) -> usize {
        self.state.mean.len() / SLOTS
    }

    pub fn fault(&self, channel: usize) -> Option<Fault> {
        self.faults.iter().find(|(faulty, _)| *faulty == channel).map(|&(_, fault)| fault)
    }

    pub fn set_fault(&mut self, channel: usize, fault: Fault) {
        self.faults.retain(|(faulty, _)| *faulty != channel);
        self.faults.push((channel, fault));
        self.faults.sort_unstable();
    }

    /// The channels whose sensors this story holds to be off.
    pub fn drifted(&self) -> impl Iterator<Item = usize> + '_ {
        let all = if self.regime == Regime::Sparse { 0 } else { self.channels() };
        (0..all).chain(self.faults.iter().filter(|(_, fault)| fault.is_drift()).map(|&(channel, _)| channel))
    }

    /// Adds independent variance to a channel's drift, or with `slot` at [`BIAS_RATE`] to its rate.
    pub fn loosen(&mut self, group: &Group, channel: usize, slot: usize, size: Drift) {
        let (bias, log_gain) = (entry(channel, slot), entry(channel, slot + 1));
        self.state.release([bias].into_iter().chain(group.free_gain[channel].then_some(log_gain)));
        self.state.widen(bias, bias, size.bias * size.bias);
        self.state.widen(log_gain, log_gain, size.log_gain * size.log_gain);
    }

    /// Makes these channels exactly healthy. Their memories stay as they are.
    pub fn heal(&mut self, healed: impl Fn(usize) -> bool) {
        self.state.pin(|entry| healed(entry / SLOTS) && entry % SLOTS < MEMORY);
        for channel in (0..self.channels()).filter(|&channel| healed(channel)) {
            self.state.mean[entry(channel, BIAS)..entry(channel, MEMORY)].fill(0.0);
        }
    }
}

pub fn drift_in(mean: &[f64], channel: usize) -> Drift {
    Drift { bias: mean[entry(channel, BIAS)], log_gain: mean[entry(channel, LOG_GAIN)] }
}

/// Joins stories that differ only in their past; the likeliest comes first.
pub fn merge(mut stories: Vec<Story>) -> Vec<Story> {
    stories.retain(|story| story.weight > 0.0);
    let order =
        |a: &Story, b: &Story| (a.regime, &a.faults).cmp(&(b.regime, &b.faults)).then(a.stride.total_cmp(&b.stride));
    stories.sort_by(order);
    let mut merged = Vec::new();
    while let Some(mut story) = stories.pop() {
        let alike = stories.split_off(stories.partition_point(|other| order(other, &story).is_lt()));
        if !alike.is_empty() {
            let all = || alike.iter().chain([&story]);
            let weight: f64 = all().map(|part| part.weight).sum();
            let state = Gaussian::merge(&all().map(|part| (part.weight / weight, &part.state)).collect::<Vec<_>>());
            let origin = std::array::from_fn(|from| all().map(|part| part.weight / weight * part.origin[from]).sum());
            (story.weight, story.state, story.origin) = (weight, state, origin);
        }
        merged.push(story);
    }
    merged.sort_by(|a, b| b.weight.total_cmp(&a.weight));
    merged
}
