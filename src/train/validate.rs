//! Tries the whole estimator on healthy logs that its belief has not seen: later time, and other
//! devices. Whatever it finds there is false, and whatever it changes is harm.
//!
//! A false drift that keeps coming back becomes the least that the channel must show. A channel
//! that is harmed even then is only monitored.

use rayon::prelude::*;

use super::fit::Recipe;
use super::grouping::FEWEST_SEGMENTS;
use crate::belief::Belief;
use crate::device::{Device, Setup};
use crate::model::{Card, Contents, Cuts, Model};
use crate::numeric::quantile;

/// The share of the reference that is held out.
const HELD_OUT: f64 = 0.25;
/// A false drift counts as recurring if it shows in this share of the episodes.
const RECURRING: f64 = 0.1;
/// A channel is only monitored if its healthy values were moved by more than this, in sigmas. It
/// is half the default tolerance.
const MOST_HARM: f64 = 0.25;

/// One way of holding out. Both lists are by channel, in sigmas.
pub struct Trial {
    phantom: Vec<f64>,
    /// The root mean square change.
    harm: Vec<f64>,
}

pub fn trials(recipe: &Recipe<'_>, cards: &[Card], cuts: Cuts) -> Vec<Trial> {
    let replayed = &recipe.replayed;
    let mut starts: Vec<f64> = replayed.iter().map(|episode| episode.began).collect();
    let later = quantile(&mut starts, 1.0 - HELD_OUT).unwrap_or(f64::MAX);
    let by_time: Vec<bool> = replayed.iter().map(|episode| episode.began > later).collect();
    let mut devices: Vec<usize> = replayed.iter().map(|episode| episode.device).collect();
    devices.dedup();
    let others = &devices[devices.len() - (devices.len() as f64 * HELD_OUT).ceil() as usize..];
    let by_device: Vec<bool> = replayed.iter().map(|episode| others.contains(&episode.device)).collect();
    [by_time, by_device].par_iter().filter_map(|held_out| trial(recipe, cards, cuts, held_out)).collect()
}

/// `None` if nothing is held out, or too little is left.
fn trial(recipe: &Recipe<'_>, cards: &[Card], cuts: Cuts, held_out: &[bool]) -> Option<Trial> {
    let (tried, kept): (Vec<usize>, Vec<usize>) = (0..held_out.len()).partition(|&index| held_out[index]);
    let whole =
        kept.iter().filter(|&&index| recipe.replayed[index].openings.len() == recipe.plan.lengths.openings.len());
    if tried.is_empty() || whole.count() < FEWEST_SEGMENTS {
        return None;
    }
    let run = |belief: Belief| {
        let model = Model::unsaved(Contents {
            roles: recipe.roles.clone(),
            time_kind: Default::default(),
            cuts,
            cards: cards.to_vec(),
            belief,
            experience: Default::default(),
        });
        run(recipe, &Setup::with_defaults(&model), &tried)
    };
    let mut belief = recipe.belief(&kept);
    let first = run(belief.clone());
    if first.phantom.iter().all(|&size| size == 0.0) {
        return Some(first);
    }
    allow_for(&first.phantom, &mut belief);
    Some(Trial { harm: run(belief).harm, ..first })
}

fn run(recipe: &Recipe<'_>, setup: &Setup, tried: &[usize]) -> Trial {
    let (channels, sigma) = (setup.policies.len(), &recipe.norms.sigma);
    let (mut squares, mut rows, mut events) = (vec![0.0; channels], 0.0, Vec::new());
    let mut found = vec![Vec::new(); channels];
    for run in tried.chunk_by(|&before, &next| before + 1 == next && recipe.replayed[next].follows) {
        let mut device = Device::new(setup, "");
        for segment in run.iter().map(|&index| recipe.plan.segments[index]) {
            for (row, &seconds) in segment.rows().zip(segment.seconds) {
                device.push(setup, seconds, row, true, &mut events);
                for &(channel, calibration) in
                    device.corrections().iter().filter(|(channel, _)| row[*channel].is_finite())
                {
                    squares[channel] += ((calibration.correct(row[channel]) - row[channel]) / sigma[channel]).powi(2);
                }
                rows += 1.0;
            }
            device.end_episode(setup, &mut events);
            events.clear();
            for (channel, found) in found.iter_mut().enumerate() {
                let (drift, corrected) =
                    (device.marginal(channel).mean(), device.corrections().iter().any(|(other, _)| *other == channel));
                found.push(if corrected { drift.bias.hypot(drift.log_gain) } else { 0.0 });
            }
        }
    }
    Trial {
        phantom: found.iter_mut().map(|sizes| quantile(sizes, 1.0 - RECURRING).unwrap_or(0.0)).collect(),
        harm: squares.iter().map(|sum| (sum / rows).sqrt()).collect(),
    }
}

fn allow_for(phantom: &[f64], belief: &mut Belief) {
    for group in &mut belief.groups {
        for (least, &channel) in group.lasting.phantom.iter_mut().zip(&group.columns) {
            *least = least.max(phantom[channel]);
        }
    }
}

pub fn conclude(trials: &[Trial], belief: &mut Belief, cards: &mut [Card]) {
    trials.iter().for_each(|trial| allow_for(&trial.phantom, belief));
    for (channel, card) in cards.iter_mut().enumerate().filter(|(_, card)| card.corrects) {
        card.harm = trials.iter().map(|trial| trial.harm[channel]).reduce(f64::max);
        card.corrects = card.harm.is_none_or(|harm| harm <= MOST_HARM);
    }
}
