//! How each story may go on into the next segment, before anything of it is seen.

use super::story::{BIAS, BIAS_RATE, Fault, GAIN_RATE, LOG_GAIN, MEMORY, SLOTS, Story, entry, merge};
use crate::belief::Group;
use crate::belief::features::{LAST_LEVEL, USUAL_LEVEL, USUAL_ROUGH};
use crate::belief::jumps::Jump;
use crate::calibration::Drift;
use crate::forecast::{FRESH_SIZE, History, REGIMES, Regime, Wander};
use crate::tune;

/// A story less likely than this only goes on as it was.
const BRANCHING: f64 = 0.02;
/// Wander steps have heavy tails: a factor on their variance, and its chance.
const STRIDES: [(f64, f64); 2] = [(0.7, 0.9), (6.0, 0.1)];

/// The stories at the start of a new episode. `first` is for a device's first.
pub fn next_episode(stories: Vec<Story>, group: &Group, history: &History, first: bool) -> Vec<Story> {
    let channels = group.layout.channels;
    let wander = history.wander(channels);
    let lead_sparse = stories.iter().position(|story| story.regime == Regime::Sparse);
    let mut sequels = Vec::new();
    for (rank, mut story) in stories.into_iter().enumerate() {
        let chances = history.chances((!first).then_some(story.regime));
        story.origin = REGIMES.map(|regime| f64::from(!first && regime == story.regime));
        story.stride = 0.0;
        let (from, branches) = (story.regime, story.weight > BRANCHING);
        let leaves = |to: Regime| to != from && branches && (from != Regime::Sparse || Some(rank) == lead_sparse);
        let mut go_on = |to: Regime, mut sequel: Story| {
            sequel.weight *= chances[to as usize];
            match to {
                _ if sequel.weight == 0.0 => {}
                Regime::Sparse if from == to => sparse(sequel, group, Some(rank) == lead_sparse, first, &mut sequels),
                Regime::Sparse => sequels.push(all_repaired(sequel)),
                Regime::Steady => sequels.push(steady(sequel, group)),
                Regime::Wander if first => sequels.push(Story { regime: to, ..fresh(sequel, group) }),
                Regime::Wander => sequels.extend(STRIDES.map(|stride| wandered(sequel.clone(), group, &wander, stride))),
                Regime::Fresh => sequels.push(fresh(sequel, group)),
            }
        };
        REGIMES.into_iter().filter(|&to| leaves(to)).for_each(|to| go_on(to, story.clone()));
        go_on(from, story);
    }
    merge(sequels)
}

/// The stories after a step was seen in mid-episode: the process did it, the sensors jumped, they
/// were put right, or all took a new calibration.
pub fn after_jump(stories: Vec<Story>, group: &Group, jumps: &[Jump]) -> Vec<Story> {
    const CHANCES: [f64; 4] = [0.45, 0.25, 0.29, 0.01];
    let mut sequels = Vec::new();
    for story in stories {
        let with_chance = |index: usize| Story { weight: story.weight * CHANCES[index], origin: [0.0; 4], stride: 0.0, ..story.clone() };
        sequels.push(with_chance(0));
        if jumps.is_empty() || story.weight < BRANCHING {
            continue;
        }
        let (mut jumped, mut repaired) = (with_chance(1), with_chance(2));
        for jump in jumps {
            let gain = story.state.mean[entry(jump.channel, LOG_GAIN)].exp();
            // A change of gain moves the reading too, by an amount that is not known yet.
            let size = Drift { bias: gain * jump.error.hypot(FRESH_SIZE.log_gain + 0.1 * jump.size.abs()), ..FRESH_SIZE };
            jumped.state.mean[entry(jump.channel, BIAS)] += gain * jump.size;
            jumped.loosen(group, jump.channel, BIAS, size);
            if story.regime == Regime::Sparse {
                jumped.set_fault(jump.channel, story.fault(jump.channel).filter(|fault| fault.is_drift()).unwrap_or(Fault::Jumped));
                repaired.set_fault(jump.channel, Fault::Repaired);
            }
        }
        let undoes = |jump: &Jump| {
            let bias = story.state.mean[entry(jump.channel, BIAS)];
            (bias + jump.size).abs() < 0.5 * bias.abs()
        };
        if jumps.iter().all(undoes) {
            repaired.heal(|channel| jumps.iter().any(|jump| jump.channel == channel));
            sequels.push(if story.regime == Regime::Sparse { repaired } else { all_repaired(repaired) });
        }
        sequels.extend([jumped, fresh(with_chance(3), group)]);
    }
    merge(sequels)
}

fn sparse(mut story: Story, group: &Group, leads: bool, first: bool, sequels: &mut Vec<Story>) {
    let (creep, settle) = (creep_rate(), tune("SETTLE", 0.02));
    for (channel, fault) in story.faults.clone() {
        if fault == Fault::Creeping {
            for (slot, rate) in [(BIAS, BIAS_RATE), (LOG_GAIN, GAIN_RATE)] {
                story.state.mean[entry(channel, slot)] += story.state.mean[entry(channel, rate)];
                story.state.mix_covariance(entry(channel, slot), 1.0, &[(entry(channel, rate), 1.0)]);
            }
            story.loosen(group, channel, BIAS_RATE, scaled(creep, tune("BEND", 0.05)));
        }
        story.loosen(group, channel, BIAS, scaled(FRESH_SIZE, settle));
    }
    let mut stays = 1.0;
    if story.weight > BRANCHING {
        for &(channel, fault) in &story.faults {
            let chance = if fault == Fault::Creeping { tune("HEALC", 0.02) } else { tune("HEAL", 0.08) };
            let mut repaired = Story { weight: story.weight * chance, ..story.clone() };
            repaired.heal(|healed| healed == channel);
            repaired.set_fault(channel, Fault::Repaired);
            sequels.push(repaired);
            stays *= 1.0 - chance;
        }
    }
    if leads {
        let channels = story.channels();
        let chance = if first { tune("CREEP0", 0.1) } else { tune("CREEP", 0.02) } / channels as f64;
        for channel in (0..channels).filter(|&channel| story.fault(channel) != Some(Fault::Creeping)) {
            // A sensor that seemed to have jumped may well be creeping.
            let chance = if story.fault(channel).is_some() { tune("RECREEP", 0.03) } else { chance };
            sequels.push(begin_creeping(Story { weight: story.weight * chance, ..story.clone() }, group, channel, first));
        }
    }
    story.weight *= stays;
    sequels.push(story);
}

fn creep_rate() -> Drift {
    scaled(FRESH_SIZE, tune("RATE", 0.06))
}

/// Creep shows only after some episodes, so it may have been under way, memories included.
fn begin_creeping(mut story: Story, group: &Group, channel: usize, first: bool) -> Story {
    let under_way = if first || story.fault(channel).is_some() { 0.0 } else { tune("UNDER", 2.0) };
    story.set_fault(channel, Fault::Creeping);
    story.loosen(group, channel, BIAS, Drift::NONE);
    story.loosen(group, channel, BIAS_RATE, creep_rate());
    story.state.release([LAST_LEVEL, USUAL_LEVEL, USUAL_ROUGH].map(|memory| entry(channel, MEMORY + memory)));
    let follows = [(BIAS, BIAS_RATE, under_way + 0.5), (LOG_GAIN, GAIN_RATE, under_way + 0.5), (MEMORY + LAST_LEVEL, BIAS_RATE, -under_way * 0.75), (MEMORY + USUAL_LEVEL, BIAS_RATE, -under_way * 0.25), (MEMORY + USUAL_ROUGH, GAIN_RATE, -under_way * 0.25)];
    for (slot, rate, episodes) in follows {
        story.state.mix_covariance(entry(channel, slot), 1.0, &[(entry(channel, rate), episodes)]);
    }
    story
}

fn scaled(size: Drift, by: f64) -> Drift {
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
    loosen_all(story, group, Regime::Steady, scaled(FRESH_SIZE, tune("STEADY", 0.01)))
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
