//! How each hypothesis may go on into the next segment, before anything of it is seen.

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

/// A hypothesis less likely than this only goes on as it was.
const BRANCHING: f64 = 0.02;

/// All that decides how the hypotheses go on into a new episode.
pub struct Prediction<'a> {
    pub group: &'a Group,
    pub expected: &'a TransitionPrior,
    pub autoregression: Autoregressive<'a>,
    /// The time since the last episode began, as a multiple of the usual; one, unless it is unusual.
    pub gap: f64,
    /// The calibrations that the device has had, other than its present one.
    pub earlier: Vec<MvNormal>,
    /// For a device's first episode.
    pub arrivals: Option<Vec<InitialOffset>>,
}

impl Prediction<'_> {
    /// A branch whose transition is [`Transition::Step`] has yet to take the step's noise.
    pub fn of(&self, hypotheses: Vec<Hypothesis>) -> Vec<Hypothesis> {
        let (first, mut branches) = (self.arrivals.is_some(), Vec::new());
        let lead_sparse = hypotheses.iter().position(|hypothesis| hypothesis.regime == Regime::Sparse);
        for (rank, mut hypothesis) in hypotheses.into_iter().enumerate() {
            let chances = self.expected.regimes((!first).then_some(hypothesis.regime));
            hypothesis.origin = REGIMES.map(|regime| f64::from(!first && regime == hypothesis.regime));
            let (from, may_branch) = (hypothesis.regime, hypothesis.weight > BRANCHING);
            let leaves = |to: Regime| to != from && may_branch && (from != Regime::Sparse || Some(rank) == lead_sparse);
            let mut go_on = |to: Regime, mut branch: Hypothesis| {
                branch.weight *= chances[to as usize];
                match to {
                    _ if branch.weight == 0.0 => {}
                    Regime::Sparse if first => self.arrive(branch, &mut branches),
                    Regime::Sparse if from == to => self.sparse(branch, &mut branches),
                    Regime::Sparse => branches.push(all_repaired(branch)),
                    Regime::Steady => branches.push(add_process_noise_to_all(
                        branch,
                        self.group,
                        to,
                        FRESH_SIZE * self.group.tuning.steady_settling,
                    )),
                    Regime::Autoregressive if first => {
                        branches.push(anew(branch, self.group, to, &self.autoregression.usual()))
                    }
                    Regime::Autoregressive => {
                        self.autoregression.on(branch, self.group, self.gap, self.by_clock(), &mut branches)
                    }
                    Regime::Redraw => self.change(branch, &mut branches),
                }
            };
            REGIMES.into_iter().filter(|&to| leaves(to)).for_each(|to| go_on(to, hypothesis.clone()));
            go_on(from, hypothesis);
        }
        merge(branches)
    }

    fn by_clock(&self) -> f64 {
        if self.gap == 1.0 { 0.0 } else { self.expected.chance(Rate::ByClock) }
    }

    fn arrive(&self, hypothesis: Hypothesis, branches: &mut Vec<Hypothesis>) {
        let mut hypotheses = vec![hypothesis];
        for arrival in self.arrivals.iter().flatten().take(self.group.tuning.most_arrivals as usize) {
            for at in 0..hypotheses.len() {
                let mut off = Hypothesis { weight: hypotheses[at].weight * arrival.chance, ..hypotheses[at].clone() };
                hypotheses[at].weight -= off.weight;
                off.set_fault(arrival.channel, ChannelFault::Jumped);
                off.add_process_noise(self.group, arrival.channel, BIAS, arrival.deviation);
                off.state.mean[entry(arrival.channel, BIAS)] = arrival.mean.bias;
                off.state.mean[entry(arrival.channel, LOG_GAIN)] = arrival.mean.log_gain;
                hypotheses.push(off);
            }
        }
        branches.extend(hypotheses);
    }

    fn change(&self, hypothesis: Hypothesis, branches: &mut Vec<Hypothesis>) {
        let returns = if self.earlier.is_empty() || hypothesis.regime == Regime::Sparse {
            0.0
        } else {
            self.expected.chance(Rate::Return)
        };
        let size = self.expected.size(Rate::FreshSize);
        for (number, calibration) in self.earlier.iter().enumerate().filter(|_| returns > 0.0) {
            let weight = hypothesis.weight * returns / self.earlier.len() as f64;
            let faded = MvNormal {
                mean: calibration.mean.clone(),
                covariance: &calibration.covariance / self.group.tuning.recalled,
            };
            let mut back = anew(
                Hypothesis { weight, transition: Transition::Return(number), ..hypothesis.clone() },
                self.group,
                Regime::Redraw,
                &faded,
            );
            // What is forgotten of it is made up by the law of any calibration, which is centred on zero.
            for entry in entries(hypothesis.channels(), BIAS) {
                let usual = if entry % SLOTS == BIAS { size.bias } else { size.log_gain };
                back.state.condition(
                    &[(entry, 1.0)],
                    -back.state.mean[entry],
                    usual * usual / (1.0 - self.group.tuning.recalled),
                );
            }
            branches.push(add_process_noise_to_all(
                back,
                self.group,
                Regime::Redraw,
                FRESH_SIZE * self.group.tuning.settling,
            ));
        }
        branches.push(fresh(
            Hypothesis { weight: hypothesis.weight * (1.0 - returns), ..hypothesis },
            self.group,
            size,
        ));
    }

    fn sparse(&self, hypothesis: Hypothesis, branches: &mut Vec<Hypothesis>) {
        let creeps = hypothesis.faults.iter().any(|(_, fault)| *fault == ChannelFault::Ramp);
        let by_clock = if creeps { self.by_clock() } else { 0.0 };
        if by_clock > 0.0 {
            let hypothesis = Hypothesis {
                weight: hypothesis.weight * by_clock,
                transition: Transition::ByClock,
                ..hypothesis.clone()
            };
            branches.push(self.crept(hypothesis, self.gap));
        }
        let mut hypothesis = self.crept(Hypothesis { weight: hypothesis.weight * (1.0 - by_clock), ..hypothesis }, 1.0);
        let mut stays = 1.0;
        for &(channel, fault) in hypothesis.faults.iter().filter(|_| hypothesis.weight > BRANCHING) {
            let chance =
                self.expected.chance(if fault == ChannelFault::Ramp { Rate::CreepRepair } else { Rate::Repair });
            branches.push(repaired(Hypothesis { weight: hypothesis.weight * chance, ..hypothesis.clone() }, channel));
            stays *= 1.0 - chance;
        }
        hypothesis.weight *= stays;
        branches.push(hypothesis);
    }

    fn crept(&self, mut hypothesis: Hypothesis, episodes: f64) -> Hypothesis {
        for (channel, fault) in hypothesis.faults.clone() {
            if fault == ChannelFault::Ramp {
                for (slot, rate) in [(BIAS, BIAS_RATE), (LOG_GAIN, GAIN_RATE)] {
                    hypothesis.state.mean[entry(channel, slot)] +=
                        episodes * hypothesis.state.mean[entry(channel, rate)];
                    hypothesis.state.mix_covariance(entry(channel, slot), 1.0, &[(entry(channel, rate), episodes)]);
                }
                hypothesis.add_process_noise(
                    self.group,
                    channel,
                    BIAS_RATE,
                    self.expected.size(Rate::RampSlope) * (self.group.tuning.ramp_bend * episodes.sqrt()),
                );
            }
            hypothesis.add_process_noise(
                self.group,
                channel,
                BIAS,
                FRESH_SIZE * (self.group.tuning.settling * episodes.sqrt()),
            );
        }
        hypothesis
    }
}

/// Each hypothesis with an outside forecast in place of its own, and as it was in case that misleads.
pub fn supplied(hypotheses: Vec<Hypothesis>, group: &Group, forecast: &SuppliedForecast) -> Vec<Hypothesis> {
    let (mut branches, channels) = (Vec::new(), &forecast.channels);
    let places: Vec<usize> =
        [BIAS, LOG_GAIN].iter().flat_map(|&slot| channels.iter().map(move |&channel| entry(channel, slot))).collect();
    for hypothesis in hypotheses {
        let mut told = Hypothesis {
            weight: hypothesis.weight * (1.0 - group.tuning.forecast_misleads),
            transition: Transition::Supplied,
            ..hypothesis.clone()
        };
        told.reset(|channel| channels.contains(&channel));
        if channels.len() == told.channels() {
            told = add_process_noise_to_all(told, group, Regime::Autoregressive, Drift::NONE);
        }
        for &channel in channels {
            told.add_process_noise(group, channel, BIAS, Drift::NONE);
            if told.regime == Regime::Sparse {
                told.set_fault(channel, ChannelFault::Jumped);
            }
        }
        told.state.add(&places, &forecast.mean, &forecast.covariance);
        branches
            .extend([told, Hypothesis { weight: hypothesis.weight * group.tuning.forecast_misleads, ..hypothesis }]);
    }
    merge(branches)
}

/// The hypotheses after a step was seen in mid-episode: the process did it, the sensor jumped, it was
/// put right, or all took a new calibration. A jump is less likely than not until rows confirm it.
pub fn after_jump(hypotheses: &[Hypothesis], group: &Group, jump: Jump) -> Vec<Hypothesis> {
    let (mut branches, channel) = (Vec::new(), jump.channel);
    for hypothesis in hypotheses {
        let with_chance = |chance: f64| Hypothesis { weight: hypothesis.weight * chance, ..hypothesis.clone() };
        let (sparse, before) = (hypothesis.regime == Regime::Sparse, drift_in(&hypothesis.state.mean, channel));
        branches.push(with_chance(group.tuning.step_by_process));
        if hypothesis.weight < BRANCHING {
            continue;
        }
        let (mut jumped, gain) = (with_chance(group.tuning.step_by_jump), before.log_gain.exp().max(1.0));
        // A change of gain moves the reading too, by an amount that is not known yet.
        let doubt = jump.error.hypot(FRESH_SIZE.log_gain + 0.1 * jump.size.abs());
        jumped.state.mean[entry(channel, BIAS)] += before.log_gain.exp() * jump.size;
        jumped.add_process_noise(group, channel, BIAS, Drift { bias: gain * doubt, ..FRESH_SIZE });
        if sparse && hypothesis.fault(channel).is_none() {
            jumped.set_fault(channel, ChannelFault::Jumped);
            jumped.transition = Transition::Jump(channel);
        }
        branches.extend([jumped, fresh(with_chance(group.tuning.step_by_redraw), group, FRESH_SIZE)]);
        // A step that cancels a known bias is no coincidence, so it outweighs the other accounts.
        if sparse && (before.bias + jump.size).abs() < 0.5 * before.bias.abs() {
            branches.push(repaired(with_chance(group.tuning.step_by_repair), channel));
        }
    }
    branches
}

pub fn repaired(mut hypothesis: Hypothesis, channel: usize) -> Hypothesis {
    hypothesis.transition =
        hypothesis.fault(channel).filter(|fault| fault.is_drift()).map_or(hypothesis.transition, Transition::Repair);
    hypothesis.reset(|healed| healed == channel);
    hypothesis.set_fault(channel, ChannelFault::Repaired);
    hypothesis
}

/// Creep shows only after some episodes, so it may have been under way, memories included.
pub fn begin_creeping(
    mut hypothesis: Hypothesis,
    group: &Group,
    channel: usize,
    rate: Drift,
    first: bool,
) -> Hypothesis {
    hypothesis.transition = Transition::Creep;
    let under_way = if first { 0.0 } else { group.tuning.ramp_backdating };
    hypothesis.set_fault(channel, ChannelFault::Ramp);
    hypothesis.add_process_noise(group, channel, BIAS, Drift::NONE);
    hypothesis.add_process_noise(group, channel, BIAS_RATE, rate);
    hypothesis.add_process_noise(group, channel, LAST_BIAS, Drift::NONE);
    hypothesis.state.augment([LAST_LEVEL, USUAL_LEVEL, USUAL_ROUGH].map(|memory| entry(channel, MEMORY + memory)));
    // How many episodes' worth of the rate each has moved by; the memories lag behind.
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

pub fn all_repaired(mut hypothesis: Hypothesis) -> Hypothesis {
    hypothesis.reset(|_| true);
    hypothesis.faults = (0..hypothesis.channels()).map(|channel| (channel, ChannelFault::Repaired)).collect();
    Hypothesis { regime: Regime::Sparse, ..hypothesis }
}

/// Opens every channel's drift, adds independent steps of this size, and forgets any rates.
pub fn add_process_noise_to_all(mut hypothesis: Hypothesis, group: &Group, regime: Regime, size: Drift) -> Hypothesis {
    let channels = hypothesis.channels();
    hypothesis.state.clear(|entry| matches!(entry % SLOTS, BIAS_RATE | GAIN_RATE));
    let gains = (0..channels).filter(|&channel| group.free_gain[channel]).map(|channel| entry(channel, LOG_GAIN));
    hypothesis.state.augment((0..channels).map(|channel| entry(channel, BIAS)).chain(gains));
    (0..channels)
        .filter(|_| size != Drift::NONE)
        .for_each(|channel| hypothesis.add_process_noise(group, channel, BIAS, size));
    Hypothesis { regime, faults: Vec::new(), ..hypothesis }
}

pub fn fresh(mut hypothesis: Hypothesis, group: &Group, size: Drift) -> Hypothesis {
    hypothesis.reset(|_| true);
    add_process_noise_to_all(hypothesis, group, Regime::Redraw, size)
}

/// Every channel takes a calibration from this law, whatever it had.
fn anew(hypothesis: Hypothesis, group: &Group, regime: Regime, law: &MvNormal) -> Hypothesis {
    let mut hypothesis = Hypothesis { regime, ..fresh(hypothesis, group, Drift::NONE) };
    hypothesis.state.add(&entries(hypothesis.channels(), BIAS), &law.mean, &law.covariance);
    hypothesis
}
