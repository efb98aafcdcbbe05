//! One component of the Gaussian sum: a regime, a set of faults, a weight, and a Gaussian over the state.

use serde::{Deserialize, Serialize};

use super::gaussian::Gaussian;
use crate::calibration::Drift;
use crate::forecast::{ByRegime, Regime};
use crate::numeric::Matrix;
use crate::observation::Group;
use crate::observation::features::MEMORIES;

// A hypothesis's state has these slots for each channel. The memories are of the true values, which
// each hypothesis reconstructs in its own way.
pub const BIAS: usize = 0;
pub const LOG_GAIN: usize = 1;
/// How the unit itself differs from the reference's, in a way that looks like drift. Only an anchor
/// can tell the two apart.
pub const NORMAL_BIAS: usize = 2;
pub const NORMAL_GAIN: usize = 3;
pub const BIAS_RATE: usize = 4;
pub const GAIN_RATE: usize = 5;
/// The drift of the segment before, where something needs it.
pub const LAST_BIAS: usize = 6;
pub const LAST_GAIN: usize = 7;
pub const MEMORY: usize = 8;
pub const SLOTS: usize = MEMORY + MEMORIES;

pub fn entry(channel: usize, slot: usize) -> usize {
    channel * SLOTS + slot
}

/// The entries of a pair of slots: each channel's first, and then each one's second.
pub fn entries(channels: usize, slot: usize) -> Vec<usize> {
    (0..2 * channels).map(|k| entry(k % channels, slot + k / channels)).collect()
}

pub fn is_log_gain(entry: usize) -> bool {
    matches!(entry % SLOTS, LOG_GAIN | NORMAL_GAIN)
}

/// How a hypothesis got from the last segment to this one, where the E-step counts that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Transition {
    Plain,
    /// An ordinary autoregressive step, and a much larger one.
    Step,
    Shock,
    /// The process ran for the time that passed on the clock, and not for one episode.
    ByClock,
    /// A return to the earlier calibration with this index.
    Return(usize),
    /// It follows the user's forecast.
    Supplied,
    Jump(usize),
    Ramp,
    Repair(ChannelFault),
}

/// What is the matter with one channel in a sparse hypothesis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ChannelFault {
    Jumped,
    Ramp,
    /// A disturbance of the process that looks like drift for one segment.
    Transient,
    /// Just repaired, or spared by a dense regime: only its memories are still uncertain.
    Repaired,
}

impl ChannelFault {
    pub fn is_drift(self) -> bool {
        matches!(self, Self::Jumped | Self::Ramp)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Hypothesis<State = Gaussian> {
    pub regime: Regime,
    /// By rising channel. In a dense regime, it lists only the channels that are spared.
    pub faults: Vec<(usize, ChannelFault)>,
    pub weight: f64,
    pub state: State,
    /// The probability that it came from each regime.
    pub origin: ByRegime,
    pub transition: Transition,
}

impl<State> Hypothesis<State> {
    pub fn with_state<Other>(&self, state: Other) -> Hypothesis<Other> {
        let Self { regime, weight, origin, transition, .. } = *self;
        Hypothesis { regime, faults: self.faults.clone(), weight, state, origin, transition }
    }

    /// The branch that is taken with this probability.
    pub fn scaled(self, probability: f64) -> Self {
        Self { weight: self.weight * probability, ..self }
    }
}

impl Hypothesis {
    pub fn healthy(channels: usize) -> Self {
        let state = Gaussian::certain(vec![0.0; channels * SLOTS]);
        let transition = Transition::Plain;
        Self { regime: Regime::Sparse, faults: Vec::new(), weight: 1.0, state, origin: [0.0; 4], transition }
    }

    pub fn channels(&self) -> usize {
        self.state.mean.len() / SLOTS
    }

    pub fn fault(&self, channel: usize) -> Option<ChannelFault> {
        self.faults.iter().find(|(faulty, _)| *faulty == channel).map(|&(_, fault)| fault)
    }

    pub fn set_fault(&mut self, channel: usize, fault: ChannelFault) {
        self.faults.retain(|(faulty, _)| *faulty != channel);
        self.faults.push((channel, fault));
        self.faults.sort_unstable();
    }

    /// The channels whose sensors this hypothesis holds to be off.
    pub fn drifted(&self) -> impl Iterator<Item = usize> + '_ {
        let all = if self.regime == Regime::Sparse { 0 } else { self.channels() };
        (0..all).chain(self.faults.iter().filter(|(_, fault)| fault.is_drift()).map(|&(channel, _)| channel))
    }

    pub fn has_fault(&self, kind: ChannelFault) -> bool {
        self.faults.iter().any(|&(_, fault)| fault == kind)
    }

    pub fn holds_off(&self, channel: usize) -> bool {
        self.fault(channel).map_or(self.regime != Regime::Sparse, ChannelFault::is_drift)
    }

    /// The variances of a channel's pair of slots from `slot` on.
    pub fn variance(&self, channel: usize, slot: usize) -> Drift {
        let of = |slot: usize| self.state.variance(entry(channel, slot));
        Drift { bias: of(slot), log_gain: of(slot + 1) }
    }

    /// Adds `size²` to the variances of a channel's pair of slots from `slot` on.
    pub fn add_process_noise(&mut self, group: &Group, channel: usize, slot: usize, size: Drift) {
        let (bias, log_gain) = (entry(channel, slot), entry(channel, slot + 1));
        self.state.augment([bias].into_iter().chain(group.free_gain[channel].then_some(log_gain)));
        self.state.widen(bias, bias, size.bias * size.bias);
        self.state.widen(log_gain, log_gain, size.log_gain * size.log_gain);
    }

    /// Makes these channels exactly healthy. Their memories and their normal stay as they are.
    pub fn reset(&mut self, healed: impl Fn(usize) -> bool) {
        self.state.clear(|at| matches!(at % SLOTS, BIAS | LOG_GAIN | BIAS_RATE | GAIN_RATE) && healed(at / SLOTS));
    }

    /// Resets one channel and marks it as repaired.
    pub fn repaired(mut self, channel: usize) -> Self {
        self.transition =
            self.fault(channel).filter(|fault| fault.is_drift()).map_or(self.transition, Transition::Repair);
        self.reset(|healed| healed == channel);
        self.set_fault(channel, ChannelFault::Repaired);
        self
    }

    pub fn all_repaired(mut self) -> Self {
        self.reset(|_| true);
        self.faults = (0..self.channels()).map(|channel| (channel, ChannelFault::Repaired)).collect();
        Self { regime: Regime::Sparse, ..self }
    }

    /// Enters a regime in which all channels are off: `θ ← θ + N(0, size²)` for each, and slopes are dropped.
    pub fn dense(mut self, group: &Group, regime: Regime, size: Drift) -> Self {
        let channels = self.channels();
        self.state.clear(|entry| matches!(entry % SLOTS, BIAS_RATE | GAIN_RATE));
        let gains = (0..channels).filter(|&channel| group.free_gain[channel]).map(|channel| entry(channel, LOG_GAIN));
        self.state.augment((0..channels).map(|channel| entry(channel, BIAS)).chain(gains));
        if size != Drift::NONE {
            (0..channels).for_each(|channel| self.add_process_noise(group, channel, BIAS, size));
        }
        Self { regime, faults: Vec::new(), ..self }
    }

    /// The same dense hypothesis with no drift but the biases of the `blind` channels.
    pub fn confined_to(mut self, blind: &[usize]) -> Self {
        let is_spared = |channel: usize| !blind.contains(&channel);
        self.reset(is_spared);
        self.state.clear(|entry| entry % SLOTS == LOG_GAIN);
        let spared = (0..self.channels()).filter(|&channel| is_spared(channel));
        Self { faults: spared.map(|channel| (channel, ChannelFault::Repaired)).collect(), ..self }
    }

    /// `θ ~ N(0, size²)` for every channel, whatever it was.
    pub fn redrawn(mut self, group: &Group, size: Drift) -> Self {
        self.reset(|_| true);
        self.dense(group, Regime::Redraw, size)
    }

    /// Drops what mattered only in the last segment: transients, marks of repair, and how it was reached.
    pub fn end_segment(&mut self) {
        let passed = Vec::from_iter(self.faults.extract_if(.., |(_, fault)| !fault.is_drift()).map(|one| one.0));
        if !passed.is_empty() {
            self.reset(|channel| passed.contains(&channel));
            self.state.fix_at_mean(|entry| entry % SLOTS >= MEMORY && passed.contains(&(entry / SLOTS)));
        }
        self.state.clear(|entry| matches!(entry % SLOTS, LAST_BIAS | LAST_GAIN));
        (self.transition, self.origin) = (Transition::Plain, [0.0; 4]);
    }

    /// Gives all free gains one value, as uncertain as each of them was. A single fault is then an offset.
    pub fn share_gain(&mut self, group: &Group) {
        let free = (0..self.channels()).filter(|&channel| group.free_gain[channel]);
        let gains: Vec<usize> = free.map(|channel| entry(channel, LOG_GAIN)).collect();
        if self.regime == Regime::Sparse || gains.is_empty() {
            return self.state.clear(|entry| matches!(entry % SLOTS, LOG_GAIN | GAIN_RATE));
        }
        let each = self.state.block(&gains).covariance;
        let ones = Matrix::repeat(gains.len(), gains.len(), 1.0);
        self.state.transform(&gains, &(&ones / gains.len() as f64));
        self.state.add_noise(&gains, &ones, (each.diagonal().mean() - each.mean()).max(0.0));
    }

    /// Copies the drift to the slots of the segment before.
    pub fn keep_last(&mut self) {
        let drifts: Vec<usize> = self.state.free.iter().copied().filter(|entry| entry % SLOTS <= LOG_GAIN).collect();
        self.state.augment(drifts.iter().map(|entry| entry + LAST_BIAS));
        for entry in drifts {
            self.state.mean[entry + LAST_BIAS] = self.state.mean[entry];
            self.state.mix_covariance(entry + LAST_BIAS, 0.0, &[(entry, 1.0)]);
        }
    }
}

pub fn drift_in(mean: &[f64], channel: usize) -> Drift {
    pair_in(mean, channel, BIAS)
}

pub fn pair_in(mean: &[f64], channel: usize, slot: usize) -> Drift {
    Drift { bias: mean[entry(channel, slot)], log_gain: mean[entry(channel, slot + 1)] }
}

/// What the rows seem to show: the sensor's drift and the unit's own normal together.
pub fn apparent_in(mean: &[f64], channel: usize) -> Drift {
    drift_in(mean, channel) + pair_in(mean, channel, NORMAL_BIAS)
}

/// Merges, by moment matching, the hypotheses with equal regime, faults and transition. The likeliest comes first.
pub fn merge(mut hypotheses: Vec<Hypothesis>) -> Vec<Hypothesis> {
    hypotheses.retain(|hypothesis| hypothesis.weight > 0.0);
    let order =
        |a: &Hypothesis, b: &Hypothesis| (a.regime, &a.faults, a.transition).cmp(&(b.regime, &b.faults, b.transition));
    hypotheses.sort_by(order);
    let mut merged = Vec::new();
    while let Some(mut hypothesis) = hypotheses.pop() {
        let alike = hypotheses.split_off(hypotheses.partition_point(|other| order(other, &hypothesis).is_lt()));
        if !alike.is_empty() {
            let all = || alike.iter().chain([&hypothesis]);
            let weight: f64 = all().map(|part| part.weight).sum();
            let state = Gaussian::merge(&all().map(|part| (part.weight / weight, &part.state)).collect::<Vec<_>>());
            let origin = std::array::from_fn(|from| all().map(|part| part.weight / weight * part.origin[from]).sum());
            (hypothesis.weight, hypothesis.state, hypothesis.origin) = (weight, state, origin);
        }
        merged.push(hypothesis);
    }
    merged.sort_by(|a, b| b.weight.total_cmp(&a.weight));
    merged
}
