//! Trains networks, and decides which earn their cost.
//!
//! The latest episodes and the last devices are held out. A network learns from the other [examples],
//! the held-out stretches give its [ladder] of temperatures, and the whole estimator is then tried on
//! them with and without it, healthy and with drift put in. A short pilot comes first, so that a fleet
//! for which the linear belief suffices loses little time.

mod calibration;
mod comparison;
mod diffusion;
pub mod examples;
mod flow;
mod mixture;
#[cfg(test)]
mod tests;
pub mod trainer;

use rayon::prelude::*;
use serde::Serialize;

use crate::fit::TrainingSet;
use crate::group;
use crate::validate::{self, ValidationSplit};
use calibration::NetworkCalibration;
use comparison::Comparison;
use examples::{Examples, ScreenedSegment};
use trainer::{BATCH, TrainingPlan};
use undrift_core::calibration::Drift;
use undrift_core::estimate::network::OVERLAP;
use undrift_core::model::ChannelCard;
use undrift_core::numeric::Matrix;
use undrift_core::numeric::kernels::Whitener;
use undrift_core::observation::network::settings::BeliefSettings;
use undrift_core::observation::network::window::Windowing;
use undrift_core::observation::network::{Method, Network, NetworkKind};
use undrift_core::observation::{Group, ObservationModel};

/// The share of the time, and of the devices, that is held out.
const HELD_OUT: f64 = 0.14;
/// If that is fewer episodes than this, the error is measured on all: each of so many spans of time is held
/// out from a network of its own.
const ENOUGH_HELD_OUT: usize = 60;
const FOLDS: usize = 4;
/// A network needs this many windows to learn from, and this many held-out episodes.
const FEWEST_WINDOWS: usize = 5000;
const FEWEST_HELD_OUT: usize = 4;
/// It sees each window at most about this many times.
const MOST_PASSES: usize = 40;
const PILOT_STEPS: usize = 300;
/// No correction begins below this many sigmas, so the linear belief suffices if it detects as much in every channel.
const SUFFICIENT: f64 = 0.1;
/// A pilot is promising if it and the linear belief together would leave at most this share of the latter's error.
const PROMISING: f64 = 0.85;
/// A passing oddity is this many standard errors.
const ODD: f64 = 3.0;

/// What `train` chose for one group of channels.
#[derive(Clone, Serialize)]
pub struct MethodChoice {
    pub channels: Vec<String>,
    /// `linear`, `bayes_forl` or `aforl`.
    pub method: &'static str,
    pub network: Option<NetworkKind>,
    pub why: String,
    /// The error that is left of drift put on held-out episodes, in sigmas, without and with the network.
    pub linear_error: Option<f64>,
    pub network_error: Option<f64>,
}

/// One group's reference, split.
struct TrainTestSplit<'a> {
    taught: Vec<ScreenedSegment<'a>>,
    held_out: Vec<ScreenedSegment<'a>>,
}

/// The segments that are held out, and those that are not. The first fold holds out the latest.
fn folds(recipe: &TrainingSet<'_>) -> Vec<(Vec<usize>, Vec<usize>)> {
    let split = |is_held_out: &dyn Fn(usize) -> bool| (0..recipe.replayed.len()).partition(|&at| is_held_out(at));
    let [by_time, by_device] = validate::splits(recipe, HELD_OUT);
    let has_others = by_device.contains(&false);
    let single: (Vec<usize>, _) = split(&|at| by_time[at] || has_others && by_device[at]);
    if single.0.len() >= ENOUGH_HELD_OUT {
        return vec![single];
    }
    let mut spans = vec![0; recipe.replayed.len()];
    for span in 1..FOLDS {
        let [is_later, _] = validate::splits(recipe, span as f64 / FOLDS as f64);
        spans.iter_mut().zip(is_later).for_each(|(span, is_later)| *span += usize::from(!is_later));
    }
    let needed = (ENOUGH_HELD_OUT * FOLDS).div_ceil(spans.len()).min(FOLDS);
    (0..needed).map(|span| split(&|at| spans[at] == span)).collect()
}

fn train_kind(kind: NetworkKind, course: TrainingPlan<'_>, windowing: &Windowing) -> Result<Network, String> {
    let train = [mixture::train, flow::train, diffusion::train][kind as usize];
    let diverged = || {
        format!(
            "the {} learned nothing that held on other episodes, or diverged; a lower belief.learning_rate may help",
            kind.name()
        )
    };
    train(course, windowing)
        .map_err(|cause| format!("training the {} failed: {cause}", kind.name()))?
        .ok_or_else(diverged)
}

/// Adds the networks that earn their cost to `belief`, and returns their trials on healthy rows too.
pub fn choose(
    recipe: &TrainingSet<'_>,
    observation: &mut ObservationModel,
    cards: &[ChannelCard],
    settings: &BeliefSettings,
) -> (Vec<MethodChoice>, Vec<ValidationSplit>) {
    let folds = folds(recipe);
    let (tried, kept) = &folds[0];
    let (bench, mut choices, mut trials) =
        (Comparison::new(recipe, cards.to_vec(), kept, tried), Vec::new(), Vec::new());
    for (index, members) in recipe.groups.iter().enumerate() {
        let stretches = |chosen: &[usize]| {
            let (width, columns) = (recipe.norms.mean.len(), members.columns.as_slice());
            chosen
                .iter()
                .map(|&at| ScreenedSegment { values: &recipe.replayed[at].screened, width, columns, age: 0 })
                .collect()
        };
        let splits: Vec<TrainTestSplit<'_>> = folds
            .iter()
            .map(|(tried, kept)| TrainTestSplit { taught: stretches(kept), held_out: stretches(tried) })
            .collect();
        let group = &observation.groups[index];
        let channels = group.channels().iter().map(|&channel| recipe.roles.channels[channel].clone()).collect();
        let mut choice = MethodChoice {
            channels,
            method: "linear",
            network: None,
            why: String::new(),
            linear_error: None,
            network_error: None,
        };
        let candidates = match settings.method {
            Method::Linear => Err("it was asked for".to_owned()),
            _ if !members.declared.regulated.is_empty() => {
                Err("a network would take a regulated channel's level for evidence".to_owned())
            }
            _ if !validate::suffices(recipe, kept) => {
                Err("the reference has too few whole episodes for a network".to_owned())
            }
            _ => candidates(&splits, group, &calibration::lengths(&observation.openings.lengths), settings),
        };
        match candidates.and_then(|candidates| bench.judge(index, candidates, settings.method, &mut choice)) {
            Ok((measured, trial)) => {
                adopt(observation, index, &measured);
                trials.push(trial);
            }
            Err(why) => choice.why = why,
        }
        choices.push(choice);
    }
    (choices, trials)
}

/// `most_steps` bounds the training, beside the settings.
fn train_on(
    split: &TrainTestSplit<'_>,
    kind: NetworkKind,
    most_steps: usize,
    windowing: &Windowing,
    settings: &BeliefSettings,
) -> Result<Network, String> {
    let [taught, held_out] = [&split.taught, &split.held_out].map(|stretches| Examples::new(stretches, windowing));
    if taught.count < FEWEST_WINDOWS || held_out.count == 0 || split.held_out.len() < FEWEST_HELD_OUT {
        return Err(format!(
            "the reference is too small for a network, which needs {FEWEST_WINDOWS} whole rows to learn from and {FEWEST_HELD_OUT} more episodes to be tried on; it has {} and {}",
            taught.count,
            split.held_out.len()
        ));
    }
    let steps = most_steps.min(settings.steps).min(MOST_PASSES * taught.count / BATCH);
    let (learning_rate, seed) = (settings.learning_rate, settings.seed);
    train_kind(kind, TrainingPlan { taught: &taught, held_out: &held_out, steps, learning_rate, seed }, windowing)
}

/// At least one, or why there is none.
fn candidates(
    splits: &[TrainTestSplit<'_>],
    group: &Group,
    lengths: &[usize],
    settings: &BeliefSettings,
) -> Result<Vec<NetworkCalibration>, String> {
    let whole = lengths.last().map_or(1.0, |&rows| rows as f64);
    let windowing = examples::windowing(&splits[0].taught, group.layout.channels, whole, settings);
    let measured = |splits: &[TrainTestSplit<'_>], kind: NetworkKind, most_steps: usize, lengths: &[usize]| {
        let networks: Vec<_> =
            splits.par_iter().map(|split| train_on(split, kind, most_steps, &windowing, settings)).collect();
        networks[0].as_ref().map_err(String::clone)?;
        let folds: Vec<_> = networks
            .into_iter()
            .zip(splits)
            .filter_map(|(network, split)| Some((network.ok()?, &split.held_out[..])))
            .collect();
        calibration::measure(&folds, settings.method, group, lengths)
            .ok_or_else(|| format!("too few held-out episodes gave the {} anything to go on", kind.name()))
    };
    if settings.method == Method::Auto {
        if (0..group.layout.channels).all(|channel| group.discrepancy.detectable(channel).bias < SUFFICIENT) {
            return Err(format!("it detects {SUFFICIENT} sigma in every channel without a network"));
        }
        let longest = &lengths[lengths.len().saturating_sub(3)..];
        let share = share_left(group, &measured(&splits[..1], NetworkKind::Mixture, PILOT_STEPS, longest)?);
        if share > PROMISING {
            return Err("a pilot network added too little to it".to_owned());
        }
    }
    let (trained, failed): (Vec<_>, Vec<_>) =
        settings.kinds().iter().map(|&kind| measured(splits, kind, usize::MAX, lengths)).partition(Result::is_ok);
    if trained.is_empty() { failed } else { trained }.into_iter().collect()
}

/// Each channel's standard error under this scatter, while the others are healthy.
fn errors_alone(scatter: &Matrix) -> Vec<Drift> {
    let precision = Whitener::new(scatter * OVERLAP).precision();
    let (channels, of) = (precision.nrows() / 2, |axis: usize| precision[(axis, axis)].sqrt().recip());
    (0..channels).map(|channel| Drift { bias: of(channel), log_gain: of(channels + channel) }).collect()
}

fn combined(first: Drift, second: Drift) -> Drift {
    first.zip(second, |first, second| first.recip().hypot(second.recip()).recip())
}

/// Of the linear belief's error in the biases after a whole episode, the share that a network would leave.
fn share_left(group: &Group, measured: &NetworkCalibration) -> f64 {
    let both = group.discrepancy.one_episode.iter().zip(errors_alone(&measured.whole));
    let squares = |(linear, network): (&Drift, Drift)| [linear.bias.powi(2), combined(*linear, network).bias.powi(2)];
    let [before, after] = both.map(squares).fold([0.0; 2], |sums, each| [sums[0] + each[0], sums[1] + each[1]]);
    (after / before).sqrt()
}

/// What is blamed on the process must now fool the network too, so the allowances for it shrink.
fn adopt(observation: &mut ObservationModel, index: usize, measured: &NetworkCalibration) {
    let group = &mut observation.groups[index];
    for (stages, schedule) in [(&mut group.openings, &observation.openings), (&mut group.windows, &observation.windows)]
    {
        let has_rung = |(_, rows): &(_, &usize)| **rows as f64 >= measured.nonlinear.ladder[0].rows;
        for (stage, &rows) in stages.iter_mut().zip(&schedule.lengths).filter(has_rung) {
            let error = &measured.nonlinear.rung(rows as f64).error + &measured.whole;
            for (transient, error) in stage.transient.iter_mut().zip(errors_alone(&error)) {
                *transient = transient.zip(error * ODD, f64::min);
            }
        }
    }
    let discrepancy = &mut group.discrepancy;
    discrepancy.precision += Whitener::new(&measured.discrepancy * OVERLAP).precision();
    discrepancy.together = group::together(&discrepancy.precision);
    for (one, error) in discrepancy.one_episode.iter_mut().zip(errors_alone(&measured.whole)) {
        *one = combined(*one, error);
    }
    group.nonlinear = Some(measured.nonlinear.clone());
}
