//! The prediction step: each hypothesis branches into one for each transition, with the weight `w × p(transition)`.
//!
//! ```text
//! sparse          θ ← θ + slope + w on faulty channels, or θ ← 0 on a repair; healthy channels stay at 0
//! steady          θ ← θ + w with a small w
//! autoregressive  θ ← A₁ θ + … + c + w
//! redraw          θ ~ N(0, size²), or θ returns to an earlier calibration
//! ```

use super::autoregression::Autoregressive;
use super::hypothesis::{
    BIAS, BIAS_RATE, ChannelFault, GAIN_RATE, Hypothesis, LAST_BIAS, LAST_GAIN, LOG_GAIN, MEMORY, SLOTS, Transition,
    drift_in, entries, entry, merge,
};
use crate::calibration::{Drift, FRESH_SIZE};
use crate::forecast::conformal::MvNormal;
use crate::forecast::supplied::SuppliedForecast;
use crate::forecast::transitions::{InitialOffset, Rate, TransitionPrior};
use crate::forecast::{REGIMES, Regime};
use crate::observation::Group;
use crate::observation::features::{LAST_LEVEL, USUAL_LEVEL, USUAL_ROUGH};
use crate::observation::jumps::Jump;

/// A hypothesis with less weight than this keeps its regime and its faults.
const BRANCHING: f64 = 0.02;
/// The process makes a sharp step this much less often than another.
const SHARP_BY_PROCESS: f64 = 0.01;

/// Everything that decides the prior of a new episode.
pub struct Prediction<'a> {
    pub group: &'a Group,
    pub transitions: &'a TransitionPrior,
    pub autoregression: Autoregressive<'a>,
    /// The time since the last episode began, as a multiple of the usual; one, unless it is unusual.
    pub gap: f64,
    /// The calibrations that the device has had, other than its present one.
    pub earlier: Vec<MvNormal>,
    /// The channels that new devices often start with off; `None` after the first episode.
    pub arrivals: Option<Vec<InitialOffset>>,
}

impl Prediction<'_> {
    /// A branch whose transition is [`Transition::Step`] has yet to take the step's noise.
    pub fn of(&self, hypotheses: Vec<Hypothesis>) -> Vec<Hypothesis> {
        let first = self.arrivals.is_some();
        let mut branches = Vec::new();
        let Self { group, autoregression: model, .. } = self;
        let lead_sparse = hypotheses.iter().position(|hypothesis| hypothesis.regime == Regime::Sparse);
        for (rank, mut hypothesis) in hypotheses.into_iter().enumerate() {
            let probabilities = self.transitions.regimes((!first).then_some(hypothesis.regime));
            hypothesis.origin = REGIMES.map(|regime| f64::from(!first && regime == hypothesis.regime));
            let from = hypothesis.regime;
            let may_branch = hypothesis.weight > BRANCHING;
            let leaves = |to: Regime| to != from && may_branch && (from != Regime::Sparse || Some(rank) == lead_sparse);
            let mut go_on = |to: Regime, hypothesis: Hypothesis| {
                let branch = hypothesis.scaled(probabilities[to as usize]);
                match to {
                    _ if branch.weight == 0.0 => {}
                    Regime::Sparse if first => self.arrive(branch, &mut branches),
                    Regime::Sparse if from == to => self.sparse(branch, &mut branches),
                    Regime::Sparse => branches.push(branch.all_repaired()),
                    Regime::Steady => branches.push(branch.dense(group, to, FRESH_SIZE * group.tuning.steady_settling)),
                    Regime::Autoregressive if first => branches.push(drawn_from(branch, group, to, &model.var.usual)),
                    Regime::Autoregressive => model.predict(branch, group, self.gap, self.by_clock(), &mut branches),
                    Regime::Redraw => self.redraw(branch, &mut branches),
                }
            };
            REGIMES.into_iter().filter(|&to| leaves(to)).for_each(|to| go_on(to, hypothesis.clone()));
            go_on(from, hypothesis);
        }
        merge(branches)
    }

    fn by_clock(&self) -> f64 {
        if self.gap == 1.0 { 0.0 } else { self.transitions.probability(Rate::ByClock) }
    }

    /// A new device has a branch for each subset of the channels that its cohort often starts with off.
    fn arrive(&self, hypothesis: Hypothesis, branches: &mut Vec<Hypothesis>) {
        let mut hypotheses = vec![hypothesis];
        for arrival in self.arrivals.iter().flatten().take(self.group.tuning.most_arrivals as usize) {
            for at in 0..hypotheses.len() {
                let mut off = hypotheses[at].clone().scaled(arrival.probability);
                hypotheses[at].weight -= off.weight;
                off.set_fault(arrival.channel, ChannelFault::Jumped);
                off.add_process_noise(self.group, arrival.channel, BIAS, arrival.std_dev);
                off.state.mean[entry(arrival.channel, BIAS)] = arrival.mean.bias;
                off.state.mean[entry(arrival.channel, LOG_GAIN)] = arrival.mean.log_gain;
                hypotheses.push(off);
            }
        }
        branches.extend(hypotheses);
    }

    /// All channels take a new calibration, or return to an earlier one.
    fn redraw(&self, hypothesis: Hypothesis, branches: &mut Vec<Hypothesis>) {
        let tuning = &self.group.tuning;
        let can_return = !self.earlier.is_empty() && hypothesis.regime != Regime::Sparse;
        let p_return = if can_return { self.transitions.probability(Rate::Return) } else { 0.0 };
        let size = self.transitions.size(Rate::FreshSize);
        let earlier = if p_return > 0.0 { &self.earlier[..] } else { &[] };
        for (number, MvNormal { mean, covariance }) in earlier.iter().enumerate() {
            let weight = hypothesis.weight * p_return / earlier.len() as f64;
            let back = Hypothesis { weight, transition: Transition::Return(number), ..hypothesis.clone() };
            // The share `recalled` of the precision is the earlier posterior's, and the rest is that of `N(0, size²)`.
            let faded = MvNormal { mean: mean.clone(), covariance: covariance / tuning.recalled };
            let mut back = drawn_from(back, self.group, Regime::Redraw, &faded);
            for entry in entries(hypothesis.channels(), BIAS) {
                let usual = if entry % SLOTS == BIAS { size.bias } else { size.log_gain };
                back.state.condition(&[(entry, 1.0)], -back.state.mean[entry], usual * usual / (1.0 - tuning.recalled));
            }
            branches.push(back.dense(self.group, Regime::Redraw, FRESH_SIZE * tuning.settling));
        }
        branches.push(hypothesis.scaled(1.0 - p_return).redrawn(self.group, size));
    }

    /// Each fault goes on, or is repaired without notice.
    fn sparse(&self, hypothesis: Hypothesis, branches: &mut Vec<Hypothesis>) {
        let by_clock = if hypothesis.has_fault(ChannelFault::Ramp) { self.by_clock() } else { 0.0 };
        if by_clock > 0.0 {
            let branch = Hypothesis { transition: Transition::ByClock, ..hypothesis.clone().scaled(by_clock) };
            branches.push(self.advanced(branch, self.gap));
        }
        let hypothesis = self.advanced(hypothesis.scaled(1.0 - by_clock), 1.0);
        let mut stays = 1.0;
        if hypothesis.weight > BRANCHING {
            for &(channel, fault) in &hypothesis.faults {
                let rate = if fault == ChannelFault::Ramp { Rate::RampRepair } else { Rate::Repair };
                branches.push(hypothesis.clone().scaled(self.transitions.probability(rate)).repaired(channel));
                stays *= 1.0 - self.transitions.probability(rate);
            }
        }
        branches.push(hypothesis.scaled(stays));
    }

    /// `θ ← θ + episodes × slope + w` for each faulty channel. A ramp's slope follows a random walk too.
    fn advanced(&self, mut hypothesis: Hypothesis, episodes: f64) -> Hypothesis {
        let noise = FRESH_SIZE * (self.group.tuning.settling * episodes.sqrt());
        for (channel, fault) in hypothesis.faults.clone() {
            if fault == ChannelFault::Ramp {
                let state = &mut hypothesis.state;
                for (slot, rate) in [(BIAS, BIAS_RATE), (LOG_GAIN, GAIN_RATE)] {
                    state.mean[entry(channel, slot)] += episodes * state.mean[entry(channel, rate)];
                    state.mix_covariance(entry(channel, slot), 1.0, &[(entry(channel, rate), episodes)]);
                }
                let bend = self.transitions.size(Rate::RampSlope) * (self.group.tuning.ramp_bend * episodes.sqrt());
                hypothesis.add_process_noise(self.group, channel, BIAS_RATE, bend);
            }
            hypothesis.add_process_noise(self.group, channel, BIAS, noise);
        }
        hypothesis
    }
}

/// Splits each hypothesis in two: one follows the user's forecast, and one stays as it was, in case that is wrong.
pub fn supplied(hypotheses: Vec<Hypothesis>, group: &Group, forecast: &SuppliedForecast) -> Vec<Hypothesis> {
    let channels = &forecast.channels;
    let places = [BIAS, LOG_GAIN].map(|slot| Vec::from_iter(channels.iter().map(|&at| entry(at, slot)))).concat();
    let mut branches = Vec::new();
    for hypothesis in hypotheses {
        let mut follows = hypothesis.clone().scaled(1.0 - group.tuning.forecast_misleads);
        follows.transition = Transition::Supplied;
        follows.reset(|channel| channels.contains(&channel));
        if channels.len() == follows.channels() {
            follows = follows.dense(group, Regime::Autoregressive, Drift::NONE);
        }
        for &channel in channels {
            follows.add_process_noise(group, channel, BIAS, Drift::NONE);
            if follows.regime == Regime::Sparse {
                follows.set_fault(channel, ChannelFault::Jumped);
            }
        }
        follows.state.add(&places, &forecast.mean, &forecast.covariance);
        branches.extend([follows, hypothesis.scaled(group.tuning.forecast_misleads)]);
    }
    merge(branches)
}

/// The branches after a step in mid-episode: the process caused it, the sensor jumped, it was repaired, or all channels
/// were redrawn. A jump is less likely than not until rows confirm it.
pub fn after_jump(hypotheses: &[Hypothesis], group: &Group, jump: Jump) -> Vec<Hypothesis> {
    let mut branches = Vec::new();
    let channel = jump.channel;
    for hypothesis in hypotheses {
        let branch = |probability: f64| hypothesis.clone().scaled(probability);
        let sparse = hypothesis.regime == Regime::Sparse;
        let before = drift_in(&hypothesis.state.mean, channel);
        branches.push(branch(group.tuning.step_by_process * if jump.is_sharp { SHARP_BY_PROCESS } else { 1.0 }));
        if hypothesis.weight < BRANCHING {
            continue;
        }
        let mut jumped = branch(group.tuning.step_by_jump);
        let gain = before.log_gain.exp().max(1.0);
        // A change of gain moves the reading too, by an amount that is not known yet.
        let std_dev = jump.error.hypot(FRESH_SIZE.log_gain + 0.1 * jump.size.abs());
        jumped.state.mean[entry(channel, BIAS)] += before.log_gain.exp() * jump.size;
        jumped.add_process_noise(group, channel, BIAS, Drift { bias: gain * std_dev, ..FRESH_SIZE });
        if sparse && hypothesis.fault(channel).is_none() {
            jumped.set_fault(channel, ChannelFault::Jumped);
            jumped.transition = Transition::Jump(channel);
        }
        branches.extend([jumped, branch(group.tuning.step_by_redraw).redrawn(group, FRESH_SIZE)]);
        // A step that cancels a known bias is unlikely by coincidence, so a repair outweighs the other branches.
        if sparse && (before.bias + jump.size).abs() < 0.5 * before.bias.abs() {
            branches.push(branch(group.tuning.step_by_repair).repaired(channel));
        }
    }
    branches
}

/// Gives a channel a slope `~ N(0, rate²)`. A ramp shows only after some episodes, so it is backdated.
pub fn begin_ramp(mut hypothesis: Hypothesis, group: &Group, channel: usize, rate: Drift, first: bool) -> Hypothesis {
    hypothesis.transition = Transition::Ramp;
    let under_way = if first { 0.0 } else { group.tuning.ramp_backdating };
    hypothesis.set_fault(channel, ChannelFault::Ramp);
    hypothesis.add_process_noise(group, channel, BIAS, Drift::NONE);
    hypothesis.add_process_noise(group, channel, BIAS_RATE, rate);
    hypothesis.add_process_noise(group, channel, LAST_BIAS, Drift::NONE);
    hypothesis.state.augment([LAST_LEVEL, USUAL_LEVEL, USUAL_ROUGH].map(|memory| entry(channel, MEMORY + memory)));
    // Each slot has moved by this many episodes times the slope; the memories lag behind.
    let follows = [
        (BIAS, BIAS_RATE, under_way + 0.5),
        (LOG_GAIN, GAIN_RATE, under_way + 0.5),
        (LAST_BIAS, BIAS_RATE, (under_way - 0.5).max(0.0)),
        (LAST_GAIN, GAIN_RATE, (under_way - 0.5).max(0.0)),
        (MEMORY + LAST_LEVEL, BIAS_RATE, -under_way * 0.75),
        (MEMORY + USUAL_LEVEL, BIAS_RATE, -under_way * 0.25),
        (MEMORY + USUAL_ROUGH, GAIN_RATE, -under_way * 0.25),
    ];
    for (slot, rate, episodes) in follows {
        hypothesis.state.mix_covariance(entry(channel, slot), 1.0, &[(entry(channel, rate), episodes)]);
    }
    hypothesis
}

/// Every channel takes a calibration from this distribution, whatever it had.
fn drawn_from(hypothesis: Hypothesis, group: &Group, regime: Regime, prior: &MvNormal) -> Hypothesis {
    let mut hypothesis = Hypothesis { regime, ..hypothesis.redrawn(group, Drift::NONE) };
    hypothesis.state.add(&entries(hypothesis.channels(), BIAS), &prior.mean, &prior.covariance);
    hypothesis
}
