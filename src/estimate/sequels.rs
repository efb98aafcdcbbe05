//! How each story may go on into the next segment, before anything of it is seen.

use super::story::{
    BIAS, BIAS_RATE, Fault, GAIN_RATE, LAST_BIAS, LAST_GAIN, LOG_GAIN, MEMORY, SLOTS, Story, Turn, drift_in, entries,
    entry, merge,
};
use super::wander::Wander;
use crate::belief::Group;
use crate::belief::features::{LAST_LEVEL, USUAL_LEVEL, USUAL_ROUGH};
use crate::belief::jumps::Jump;
use crate::calibration::{Drift, FRESH_SIZE};
use crate::forecast::conformal::Spread;
use crate::forecast::habits::{Arrival, Expected, Habit};
use crate::forecast::supplied::Supplied;
use crate::forecast::{REGIMES, Regime};

/// A story less likely than this only goes on as it was.
const BRANCHING: f64 = 0.02;
/// The share of a creep's usual rate by which the rate itself moves per episode.
const BEND: f64 = 0.12;
/// How much a faulty channel, and a steady device, move per episode, as shares of a fresh
/// calibration. It lets a wrong first estimate be undone.
const SETTLING: f64 = 0.02;
const STEADY_SETTLING: f64 = 0.01;
/// How many episodes a creep may have gone on before it is proposed.
const UNDER_WAY: f64 = 2.0;
/// The share of what was known of a calibration that still counts when the device returns to it.
/// Were it all, each return would confirm the first estimate, errors and all.
const RECALLED: f64 = 0.3;
/// A new device is given stories for at most this many channels that its cohort's have had off.
const MOST_ARRIVALS: usize = 3;
/// The chance that a forecast from outside is wrong altogether.
const MISLED: f64 = 0.1;

/// All that decides how the stories go on into a new episode.
pub struct Sequels<'a> {
    pub group: &'a Group,
    pub expected: &'a Expected,
    pub wander: Wander<'a>,
    /// The time since the last episode began, as a multiple of the usual; one, unless it is unusual.
    pub gap: f64,
    /// The calibrations that the device has had, other than its present one.
    pub earlier: Vec<Spread>,
    /// For a device's first episode.
    pub arrivals: Option<Vec<Arrival>>,
}

impl Sequels<'_> {
    /// A sequel whose turn is [`Turn::Step`] has yet to take the step's noise.
    pub fn of(&self, stories: Vec<Story>) -> Vec<Story> {
        let (first, mut sequels) = (self.arrivals.is_some(), Vec::new());
        let lead_sparse = stories.iter().position(|story| story.regime == Regime::Sparse);
        for (rank, mut story) in stories.into_iter().enumerate() {
            let chances = self.expected.regimes((!first).then_some(story.regime));
            story.origin = REGIMES.map(|regime| f64::from(!first && regime == story.regime));
            let (from, branches) = (story.regime, story.weight > BRANCHING);
            let leaves = |to: Regime| to != from && branches && (from != Regime::Sparse || Some(rank) == lead_sparse);
            let mut go_on = |to: Regime, mut sequel: Story| {
                sequel.weight *= chances[to as usize];
                match to {
                    _ if sequel.weight == 0.0 => {}
                    Regime::Sparse if first => self.arrive(sequel, &mut sequels),
                    Regime::Sparse if from == to => self.sparse(sequel, &mut sequels),
                    Regime::Sparse => sequels.push(all_repaired(sequel)),
                    Regime::Steady => sequels.push(loosen_all(sequel, self.group, to, FRESH_SIZE * STEADY_SETTLING)),
                    Regime::Wander if first => sequels.push(anew(sequel, self.group, to, &self.wander.usual())),
                    Regime::Wander => self.wander.on(sequel, self.group, self.gap, self.by_clock(), &mut sequels),
                    Regime::Fresh => self.change(sequel, &mut sequels),
                }
            };
            REGIMES.into_iter().filter(|&to| leaves(to)).for_each(|to| go_on(to, story.clone()));
            go_on(from, story);
        }
        merge(sequels)
    }

    fn by_clock(&self) -> f64 {
        if self.gap == 1.0 { 0.0 } else { self.expected.chance(Habit::ByClock) }
    }

    fn arrive(&self, story: Story, sequels: &mut Vec<Story>) {
        let mut stories = vec![story];
        for arrival in self.arrivals.iter().flatten().take(MOST_ARRIVALS) {
            for at in 0..stories.len() {
                let mut off = Story { weight: stories[at].weight * arrival.chance, ..stories[at].clone() };
                stories[at].weight -= off.weight;
                off.set_fault(arrival.channel, Fault::Jumped);
                off.loosen(self.group, arrival.channel, BIAS, arrival.deviation);
                off.state.mean[entry(arrival.channel, BIAS)] = arrival.mean.bias;
                off.state.mean[entry(arrival.channel, LOG_GAIN)] = arrival.mean.log_gain;
                stories.push(off);
            }
        }
        sequels.extend(stories);
    }

    fn change(&self, story: Story, sequels: &mut Vec<Story>) {
        let returns = if self.earlier.is_empty() || story.regime == Regime::Sparse {
            0.0
        } else {
            self.expected.chance(Habit::Return)
        };
        let size = self.expected.size(Habit::FreshSize);
        for (number, calibration) in self.earlier.iter().enumerate().filter(|_| returns > 0.0) {
            let weight = story.weight * returns / self.earlier.len() as f64;
            let faded = Spread { mean: calibration.mean.clone(), covariance: &calibration.covariance / RECALLED };
            let mut back =
                anew(Story { weight, turn: Turn::Return(number), ..story.clone() }, self.group, Regime::Fresh, &faded);
            // What is forgotten of it is made up by the law of any calibration, which is centred on zero.
            for entry in entries(story.channels(), BIAS) {
                let usual = if entry % SLOTS == BIAS { size.bias } else { size.log_gain };
                back.state.condition(&[(entry, 1.0)], -back.state.mean[entry], usual * usual / (1.0 - RECALLED));
            }
            sequels.push(loosen_all(back, self.group, Regime::Fresh, FRESH_SIZE * SETTLING));
        }
        sequels.push(fresh(Story { weight: story.weight * (1.0 - returns), ..story }, self.group, size));
    }

    fn sparse(&self, story: Story, sequels: &mut Vec<Story>) {
        let creeps = story.faults.iter().any(|(_, fault)| *fault == Fault::Creeping);
        let by_clock = if creeps { self.by_clock() } else { 0.0 };
        if by_clock > 0.0 {
            let story = Story { weight: story.weight * by_clock, turn: Turn::ByClock, ..story.clone() };
            sequels.push(self.crept(story, self.gap));
        }
        let mut story = self.crept(Story { weight: story.weight * (1.0 - by_clock), ..story }, 1.0);
        let mut stays = 1.0;
        for &(channel, fault) in story.faults.iter().filter(|_| story.weight > BRANCHING) {
            let chance =
                self.expected.chance(if fault == Fault::Creeping { Habit::CreepRepair } else { Habit::Repair });
            sequels.push(repaired(Story { weight: story.weight * chance, ..story.clone() }, channel));
            stays *= 1.0 - chance;
        }
        story.weight *= stays;
        sequels.push(story);
    }

    fn crept(&self, mut story: Story, episodes: f64) -> Story {
        for (channel, fault) in story.faults.clone() {
            if fault == Fault::Creeping {
                for (slot, rate) in [(BIAS, BIAS_RATE), (LOG_GAIN, GAIN_RATE)] {
                    story.state.mean[entry(channel, slot)] += episodes * story.state.mean[entry(channel, rate)];
                    story.state.mix_covariance(entry(channel, slot), 1.0, &[(entry(channel, rate), episodes)]);
                }
                story.loosen(
                    self.group,
                    channel,
                    BIAS_RATE,
                    self.expected.size(Habit::CreepRate) * (BEND * episodes.sqrt()),
                );
            }
            story.loosen(self.group, channel, BIAS, FRESH_SIZE * (SETTLING * episodes.sqrt()));
        }
        story
    }
}

/// Each story with an outside forecast in place of its own, and as it was in case that misleads.
pub fn supplied(stories: Vec<Story>, group: &Group, forecast: &Supplied) -> Vec<Story> {
    let (mut sequels, channels) = (Vec::new(), &forecast.channels);
    let places: Vec<usize> =
        [BIAS, LOG_GAIN].iter().flat_map(|&slot| channels.iter().map(move |&channel| entry(channel, slot))).collect();
    for story in stories {
        let mut told = Story { weight: story.weight * (1.0 - MISLED), turn: Turn::Supplied, ..story.clone() };
        told.heal(|channel| channels.contains(&channel));
        if channels.len() == told.channels() {
            told = loosen_all(told, group, Regime::Wander, Drift::NONE);
        }
        for &channel in channels {
            told.loosen(group, channel, BIAS, Drift::NONE);
            if told.regime == Regime::Sparse {
                told.set_fault(channel, Fault::Jumped);
            }
        }
        told.state.add(&places, &forecast.mean, &forecast.covariance);
        sequels.extend([told, Story { weight: story.weight * MISLED, ..story }]);
    }
    merge(sequels)
}

/// The stories after a step was seen in mid-episode: the process did it, the sensor jumped, it was
/// put right, or all took a new calibration. A jump is less likely than not until rows confirm it.
pub fn after_jump(stories: &[Story], group: &Group, jump: Jump) -> Vec<Story> {
    let (mut sequels, channel) = (Vec::new(), jump.channel);
    for story in stories {
        let with_chance = |chance: f64| Story { weight: story.weight * chance, ..story.clone() };
        let (sparse, before) = (story.regime == Regime::Sparse, drift_in(&story.state.mean, channel));
        sequels.push(with_chance(0.45));
        if story.weight < BRANCHING {
            continue;
        }
        let (mut jumped, gain) = (with_chance(0.25), before.log_gain.exp().max(1.0));
        // A change of gain moves the reading too, by an amount that is not known yet.
        let doubt = jump.error.hypot(FRESH_SIZE.log_gain + 0.1 * jump.size.abs());
        jumped.state.mean[entry(channel, BIAS)] += before.log_gain.exp() * jump.size;
        jumped.loosen(group, channel, BIAS, Drift { bias: gain * doubt, ..FRESH_SIZE });
        if sparse && story.fault(channel).is_none() {
            jumped.set_fault(channel, Fault::Jumped);
            jumped.turn = Turn::Jump(channel);
        }
        sequels.extend([jumped, fresh(with_chance(0.01), group, FRESH_SIZE)]);
        // A step that cancels a known bias is no coincidence, so it outweighs the other accounts.
        if sparse && (before.bias + jump.size).abs() < 0.5 * before.bias.abs() {
            sequels.push(repaired(with_chance(2.0), channel));
        }
    }
    sequels
}

pub fn repaired(mut story: Story, channel: usize) -> Story {
    story.turn = story.fault(channel).filter(|fault| fault.is_drift()).map_or(story.turn, Turn::Repair);
    story.heal(|healed| healed == channel);
    story.set_fault(channel, Fault::Repaired);
    story
}

/// Creep shows only after some episodes, so it may have been under way, memories included.
pub fn begin_creeping(mut story: Story, group: &Group, channel: usize, rate: Drift, first: bool) -> Story {
    story.turn = Turn::Creep;
    let under_way = if first || story.fault(channel).is_some() { 0.0 } else { UNDER_WAY };
    story.set_fault(channel, Fault::Creeping);
    story.loosen(group, channel, BIAS, Drift::NONE);
    story.loosen(group, channel, BIAS_RATE, rate);
    story.loosen(group, channel, LAST_BIAS, Drift::NONE);
    story.state.release([LAST_LEVEL, USUAL_LEVEL, USUAL_ROUGH].map(|memory| entry(channel, MEMORY + memory)));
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
        story.state.mix_covariance(entry(channel, slot), 1.0, &[(entry(channel, rate), episodes)]);
    }
    story
}

pub fn all_repaired(mut story: Story) -> Story {
    story.heal(|_| true);
    story.faults = (0..story.channels()).map(|channel| (channel, Fault::Repaired)).collect();
    Story { regime: Regime::Sparse, ..story }
}

/// Opens every channel's drift, adds independent steps of this size, and forgets any rates.
pub fn loosen_all(mut story: Story, group: &Group, regime: Regime, size: Drift) -> Story {
    let channels = story.channels();
    story.state.clear(|entry| matches!(entry % SLOTS, BIAS_RATE | GAIN_RATE));
    let gains = (0..channels).filter(|&channel| group.free_gain[channel]).map(|channel| entry(channel, LOG_GAIN));
    story.state.release((0..channels).map(|channel| entry(channel, BIAS)).chain(gains));
    (0..channels).filter(|_| size != Drift::NONE).for_each(|channel| story.loosen(group, channel, BIAS, size));
    Story { regime, faults: Vec::new(), ..story }
}

pub fn fresh(mut story: Story, group: &Group, size: Drift) -> Story {
    story.heal(|_| true);
    loosen_all(story, group, Regime::Fresh, size)
}

/// Every channel takes a calibration from this law, whatever it had.
fn anew(story: Story, group: &Group, regime: Regime, law: &Spread) -> Story {
    let mut story = Story { regime, ..fresh(story, group, Drift::NONE) };
    story.state.add(&entries(story.channels(), BIAS), &law.mean, &law.covariance);
    story
}
