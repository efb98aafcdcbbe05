//! Tries the whole estimator on healthy logs that its belief has not seen: later time, and other
//! devices. Whatever it finds there is false, and whatever it changes is harm.
//!
//! A channel that is harmed is only monitored.

use rayon::prelude::*;

use crate::baseline;
use crate::families::{Family, Planner};
use crate::fit::TrainingSet;
use crate::grouping::FEWEST_SEGMENTS;
use undrift_core::calibration::{Calibration, Drift};
use undrift_core::decision::baseline::Baseline;
use undrift_core::device::Device;
use undrift_core::device::settings::{CorrectionMode, CorrectionSettings, DeviceSettings};
use undrift_core::device::setup::Setup;
use undrift_core::model::{ChannelCard, Model};
use undrift_core::numeric::quantile;
use undrift_core::observation::ObservationModel;

/// The share of the reference that is held out.
const HELD_OUT: f64 = 0.25;
/// A channel is only monitored if its healthy values were moved by more than this, in sigmas. It
/// is half the default tolerance.
const MOST_HARM: f64 = 0.25;

/// One way of holding out.
pub struct ValidationSplit {
    /// The root mean square error of each channel after correction, in sigmas.
    pub harm: Vec<f64>,
}

/// Which segments are the latest share, and which are of the last share of the devices.
pub fn splits(recipe: &TrainingSet<'_>, share: f64) -> [Vec<bool>; 2] {
    let replayed = &recipe.replayed;
    let mut starts: Vec<f64> = replayed.iter().map(|episode| episode.began).collect();
    let later = quantile(&mut starts, 1.0 - share).unwrap_or(f64::MAX);
    let by_time: Vec<bool> = replayed.iter().map(|episode| episode.began > later).collect();
    let mut devices: Vec<usize> = replayed.iter().map(|episode| episode.device).collect();
    devices.dedup();
    let others = &devices[devices.len() - (devices.len() as f64 * share).ceil() as usize..];
    [by_time, replayed.iter().map(|episode| others.contains(&episode.device)).collect()]
}

pub fn trials(recipe: &TrainingSet<'_>, cards: &[ChannelCard]) -> Vec<ValidationSplit> {
    let trial = |held_out: &Vec<bool>| {
        let (tried, kept): (Vec<usize>, Vec<usize>) = (0..held_out.len()).partition(|&index| held_out[index]);
        (!tried.is_empty() && suffices(recipe, &kept))
            .then(|| healthy(recipe, cards, recipe.observation(&kept), &baseline::fit(recipe, &kept), &tried))
    };
    splits(recipe, HELD_OUT).par_iter().filter_map(trial).collect()
}

/// Whether a belief can be fitted to these segments.
pub fn suffices(recipe: &TrainingSet<'_>, kept: &[usize]) -> bool {
    let is_whole = |index: &&usize| recipe.replayed[**index].openings.len() == recipe.plan.lengths.openings.len();
    kept.iter().filter(is_whole).count() >= FEWEST_SEGMENTS
}

fn model(recipe: &TrainingSet<'_>, cards: &[ChannelCard], observation: ObservationModel, baseline: &Baseline) -> Model {
    Model::unsaved(recipe.contents(cards.to_vec(), observation, baseline.clone()))
}

/// For trials that compare estimators on drift. Nothing is held back, since that would add one error to all of them.
pub fn unguarded(
    recipe: &TrainingSet<'_>,
    cards: &[ChannelCard],
    observation: ObservationModel,
    baseline: &Baseline,
) -> Setup {
    let limits = ["lenience", "texture_lenience", "changed_distance", "changed_texture"];
    let settings = DeviceSettings {
        correction: CorrectionSettings { mode: CorrectionMode::Correct, ..CorrectionSettings::default() },
        tuning: limits.into_iter().map(|limit| (limit.to_owned(), 1e9)).collect(),
        ..DeviceSettings::default()
    };
    Setup::resolve(&model(recipe, cards, observation, baseline), &settings)
}

pub fn healthy(
    recipe: &TrainingSet<'_>,
    cards: &[ChannelCard],
    observation: ObservationModel,
    baseline: &Baseline,
    tried: &[usize],
) -> ValidationSplit {
    run(recipe, &Setup::with_defaults(&model(recipe, cards, observation, baseline)), tried, Family::None)
}

/// With drift of this family put on the segments.
pub fn run(recipe: &TrainingSet<'_>, setup: &Setup, tried: &[usize], family: Family) -> ValidationSplit {
    let (channels, norms) = (setup.policies.len(), &recipe.norms);
    let (mut squares, mut rows, mut events) = (vec![0.0; channels], 0.0, Vec::new());
    let mut planner = Planner::new(family, channels, 0);
    let mut row = Vec::new();
    for run in tried.chunk_by(|&before, &next| before + 1 == next && recipe.replayed[next].follows) {
        let mut device = Device::new(setup, "");
        for (segment, planned) in run.iter().map(|&index| recipe.plan.segments[index]).zip(planner.device(run.len())) {
            undrift_runtime::interrupt::point();
            let put = |(channel, drift): (usize, &Drift)| {
                let Some((group, place)) = setup.places[channel] else { return Calibration::EXACT };
                let log_gain = drift.log_gain * f64::from(setup.observation().groups[group].free_gain[place]);
                Drift { log_gain, ..*drift }.in_units(norms.mean[channel], norms.sigma[channel])
            };
            let errors: Vec<Calibration> = planned.drifts.iter().enumerate().map(put).collect();
            for (truth, &seconds) in segment.rows().zip(segment.seconds) {
                truth.clone_into(&mut row);
                row.iter_mut().zip(&errors).for_each(|(value, error)| *value = error.gain * *value + error.offset);
                device.push(setup, seconds, &row, true, &mut events);
                let corrected: Vec<(usize, f64)> = device.applier().corrected(&row).collect();
                corrected.into_iter().for_each(|(channel, value)| row[channel] = value);
                for channel in (0..channels).filter(|&channel| truth[channel].is_finite()) {
                    squares[channel] += ((row[channel] - truth[channel]) / norms.sigma[channel]).powi(2);
                }
                rows += 1.0;
            }
            device.end_episode(setup, &mut events);
            events.clear();
        }
    }
    ValidationSplit { harm: squares.iter().map(|sum| (sum / rows).sqrt()).collect() }
}

pub fn conclude(trials: &[ValidationSplit], cards: &mut [ChannelCard]) {
    for (channel, card) in cards.iter_mut().enumerate().filter(|(_, card)| card.corrects) {
        card.harm = trials.iter().map(|trial| trial.harm[channel]).reduce(f64::max);
        card.corrects = card.harm.is_none_or(|harm| harm <= MOST_HARM);
    }
}
