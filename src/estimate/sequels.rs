//! How each story may go on into the next segment, before anything of it is seen.

use super::story::{BIAS, BIAS_RATE, Fault, GAIN_RATE, LOG_GAIN, MEMORY, SLOTS, Story, drift_in, entry, merge};
use crate::belief::Group;
use crate::belief::features::{LAST_LEVEL, USUAL_LEVEL, USUAL_ROUGH};
use crate::belief::jumps::Jump;
use crate::calibration::Drift;
use crate::forecast::{FRESH_SIZE, History, REGIMES, Regime, Wander};

/// A story less likely than this only goes on as it was.
const BRANCHING: f64 = 0.02;
/// Wander steps have heavy tails: a factor on their variance, and its chance.
const STRIDES: [(f64, f64); 2] = [(0.7, 0.9), (6.0, 0.1)];

/// The standard deviation of a creep's step per episode.
const CREEP_RATE: Drift = scaled(FRESH_SIZE, 0.06);
/// The share of that by which the rate itself moves per episode.
const BEND: f64 = 0.05;
/// How much a faulty channel, and a steady device, move per episode, as shares of a fresh
/// calibration. It lets a wrong first estimate be undone.
const SETTLING: f64 = 0.02;
const STEADY_SETTLING: f64 = 0.01;
/// The chance per episode that a jump, and that a creep, is put right without notice.
const REPAIR: f64 = 0.08;
const CREEP_REPAIR: f64 = 0.02;
/// How many episodes a creep may have gone on before it is proposed.
const UNDER_WAY: f64 = 2.0;

/// The stories at the start of a new episode. `first` is for a device's first.
pub fn next_episode(stories: Vec<Story>, group: &Group, history: &History, first: bool) -> Vec<Story> {
    let channels = group.layout.channels;
    let wander = history.wander(channels);
    let lead_sparse = stories.iter().position(|story| story.regime == Regime::Sparse);
    let mut sequels = Vec::new();
    for (rank, mut story) in stories.into_iter().enumerate() {
        let chances = history.chances((!first).then_some(story.regime));
        story.origin = REGIMES.map(|regime| f64::from(!first && regime == story.regime));
        let (from, branches) = (story.regime, story.weight > BRANCHING);
        let leaves = |to: Regime| to != from && branches && (from != Regime::Sparse || Some(rank) == lead_sparse);
        let mut go_on = |to: Regime, mut sequel: Story| {
            sequel.weight *= chances[to as usize];
            match to {
                _ if sequel.weight == 0.0 => {}
                Regime::Sparse if from == to => sparse(sequel, group, &mut sequels),
                Regime::Sparse => sequels.push(all_repaired(sequel)),
                Regime::Steady => sequels.push(steady(sequel, group)),
                Regime::Wander if first => sequels.push(Story { regime: to, ..fresh(sequel, group) }),
                Regime::Wander => {
                    sequels.extend(STRIDES.map(|stride| wandered(sequel.clone(), group, &wander, stride)))
                }
                Regime::Fresh => sequels.push(fresh(sequel, group)),
            }
        };
        REGIMES.into_iter().filter(|&to| leaves(to)).for_each(|to| go_on(to, story.clone()));
        go_on(from, story);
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
        }
        sequels.extend([jumped, fresh(with_chance(0.01), group)]);
        // A step that cancels a known bias is no coincidence, so it outweighs the other accounts.
        if sparse && (before.bias + jump.size).abs() < 0.5 * before.bias.abs() {
            sequels.push(repaired(with_chance(2.0), channel));
        }
    }
    sequels
}

fn repaired(mut story: Story, channel: usize) -> Story {
    story.heal(|healed| healed == channel);
    story.set_fault(channel, Fault::Repaired);
    story
}

fn sparse(mut story: Story, group: &Group, sequels: &mut Vec<Story>) {
    for (channel, fault) in story.faults.clone() {
        if fault == Fault::Creeping {
            for (slot, rate) in [(BIAS, BIAS_RATE), (LOG_GAIN, GAIN_RATE)] {
                story.state.mean[entry(channel, slot)] += story.state.mean[entry(channel, rate)];
                story.state.mix_covariance(entry(channel, slot), 1.0, &[(entry(channel, rate), 1.0)]);
            }
            story.loosen(group, channel, BIAS_RATE, scaled(CREEP_RATE, BEND));
        }
        story.loosen(group, channel, BIAS, scaled(FRESH_SIZE, SETTLING));
    }
    let mut stays = 1.0;
    if story.weight > BRANCHING {
        for &(channel, fault) in &story.faults {
            let chance = if fault == Fault::Creeping { CREEP_REPAIR } else { REPAIR };
            sequels.push(repaired(Story { weight: story.weight * chance, ..story.clone() }, channel));
            stays *= 1.0 - chance;
        }
    }
    story.weight *= stays;
    sequels.push(story);
}

/// Creep shows only after some episodes, so it may have been under way, memories included.
pub fn begin_creeping(mut story: Story, group: &Group, channel: usize, first: bool) -> Story {
    let under_way = if first || story.fault(channel).is_some() { 0.0 } else { UNDER_WAY };
    story.set_fault(channel, Fault::Creeping);
    story.loosen(group, channel, BIAS, Drift::NONE);
    story.loosen(group, channel, BIAS_RATE, CREEP_RATE);
    story.state.release([LAST_LEVEL, USUAL_LEVEL, USUAL_ROUGH].map(|memory| entry(channel, MEMORY + memory)));
    // How many episodes' worth of the rate each has moved by; the memories lag behind.
    let follows = [
        (BIAS, BIAS_RATE, under_way + 0.5),
        (LOG_GAIN, GAIN_RATE, under_way + 0.5),
        (MEMORY + LAST_LEVEL, BIAS_RATE, -under_way * 0.75),
        (MEMORY + USUAL_LEVEL, BIAS_RATE, -under_way * 0.25),
        (MEMORY + USUAL_ROUGH, GAIN_RATE, -under_way * 0.25),
    ];
    for (slot, rate, episodes) in follows {
        story.state.mix_covariance(entry(channel, slot), 1.0, &[(entry(channel, rate), episodes)]);
    }
    story
}

const fn scaled(size: Drift, by: f64) -> Drift {
    Drift { bias: size.bias * by, log_gain: size.log_gain * by }
}

fn all_repaired(mut story: Story) -> Story {
    story.heal(|_| true);
    story.faults = (0..story.channels()).map(|channel| (channel, Fault::Repaired)).collect();
    Story { regime: Regime::Sparse, ..story }
}

/// Opens every channel's drift, adds independent steps of this size, and forgets any rates.
fn loosen_all(mut story: Story, group: &Group, regime: Regime, size: Drift) -> Story {
    let channels = story.channels();
    let is_rate = |entry: usize| (BIAS_RATE..MEMORY).contains(&(entry % SLOTS));
    story.state.pin(is_rate);
    story.state.mean.iter_mut().enumerate().filter(|(entry, _)| is_rate(*entry)).for_each(|(_, rate)| *rate = 0.0);
    let gains = (0..channels).filter(|&channel| group.free_gain[channel]).map(|channel| entry(channel, LOG_GAIN));
    story.state.release((0..channels).map(|channel| entry(channel, BIAS)).chain(gains));
    (0..channels).for_each(|channel| story.loosen(group, channel, BIAS, size));
    Story { regime, faults: Vec::new(), ..story }
}

fn steady(story: Story, group: &Group) -> Story {
    loosen_all(story, group, Regime::Steady, scaled(FRESH_SIZE, STEADY_SETTLING))
}

fn fresh(mut story: Story, group: &Group) -> Story {
    story.heal(|_| true);
    loosen_all(story, group, Regime::Fresh, FRESH_SIZE)
}

fn wandered(story: Story, group: &Group, wander: &Wander, (stride, chance): (f64, f64)) -> Story {
    let mut story = loosen_all(story, group, Regime::Wander, Drift::NONE);
    let channels = story.channels();
    for channel in 0..channels {
        for (slot, kept) in [(BIAS, wander.kept.bias), (LOG_GAIN, wander.kept.log_gain)] {
            story.state.mean[entry(channel, slot)] *= kept;
            story.state.mix_covariance(entry(channel, slot), kept, &[]);
        }
    }
    for channel in 0..channels {
        story.state.widen(entry(channel, LOG_GAIN), entry(channel, LOG_GAIN), wander.gain_step);
        for other in 0..channels {
            story.state.widen(entry(channel, BIAS), entry(other, BIAS), stride * wander.bias_step[(channel, other)]);
        }
    }
    Story { weight: story.weight * chance, stride, ..story }
}
