//! Runs the whole estimator on healthy segments that it was not fitted to: later time, and other devices. Any change
//! that it makes there is harm, and a channel that is harmed is monitored but not corrected.

use rayon::prelude::*;

use crate::baseline;
use crate::families::{Family, Planner};
use crate::grouping::FEWEST_SEGMENTS;
use crate::training_set::TrainingSet;
use undrift_core::calibration::{Calibration, Drift};
use undrift_core::device::Device;
use undrift_core::device::settings::{CorrectionMode, CorrectionSettings, DeviceSettings};
use undrift_core::device::setup::Setup;
use undrift_core::model::Model;
use undrift_core::model::contents::ChannelCard;
use undrift_core::numeric::quantile;

/// The share of the reference that is held out.
const HELD_OUT: f64 = 0.25;
/// The most harm for a channel that is corrected, in sigmas. It is half the default tolerance.
const MOST_HARM: f64 = 0.25;

/// The root mean square error of each channel after correction, in sigmas.
pub type ChannelErrors = Vec<f64>;

/// The segments' indices, split in two.
pub struct Fold {
    pub held_out: Vec<usize>,
    pub kept: Vec<usize>,
}

impl Fold {
    pub fn new(segments: usize, is_held_out: impl Fn(usize) -> bool) -> Self {
        let (held_out, kept) = (0..segments).partition(|&at| is_held_out(at));
        Self { held_out, kept }
    }
}

/// Whether each segment is among this share of the latest.
pub fn latest(set: &TrainingSet<'_>, share: f64) -> Vec<bool> {
    let mut starts = Vec::from_iter(set.summaries.iter().map(|episode| episode.began));
    let later = quantile(&mut starts, 1.0 - share).unwrap_or(f64::MAX);
    set.summaries.iter().map(|episode| episode.began > later).collect()
}

/// Whether each segment belongs to this share of the last devices.
pub fn of_last_devices(set: &TrainingSet<'_>, share: f64) -> Vec<bool> {
    let mut devices = Vec::from_iter(set.summaries.iter().map(|episode| episode.device));
    devices.dedup();
    let others = &devices[devices.len() - (devices.len() as f64 * share).ceil() as usize..];
    set.summaries.iter().map(|episode| others.contains(&episode.device)).collect()
}

/// The harm on later time and on other devices, where enough segments are left to fit to.
pub fn trials(set: &TrainingSet<'_>, cards: &[ChannelCard]) -> Vec<ChannelErrors> {
    let trial = |is_held_out: &Vec<bool>| {
        let Fold { held_out, kept } = Fold::new(is_held_out.len(), |at| is_held_out[at]);
        let fit = || Model::unsaved(set.contents(cards.to_vec(), set.observation(&kept), baseline::fit(set, &kept)));
        (!held_out.is_empty() && suffices(set, &kept)).then(|| healthy(set, &fit(), &held_out))
    };
    [latest(set, HELD_OUT), of_last_devices(set, HELD_OUT)].par_iter().filter_map(trial).collect()
}

/// Whether these segments are enough to fit an observation model.
pub fn suffices(set: &TrainingSet<'_>, kept: &[usize]) -> bool {
    let is_whole = |index: &&usize| set.summaries[**index].openings.len() == set.plan.lengths.openings.len();
    kept.iter().filter(is_whole).count() >= FEWEST_SEGMENTS
}

/// A setup that never withholds a correction, since that would add the same error to all the estimators compared.
pub fn unguarded(model: &Model) -> Setup {
    let limits = ["lenience", "texture_lenience", "changed_distance", "changed_texture"];
    let settings = DeviceSettings {
        correction: CorrectionSettings { mode: CorrectionMode::Correct, ..CorrectionSettings::default() },
        tuning: limits.into_iter().map(|limit| (limit.to_owned(), 1e9)).collect(),
        ..DeviceSettings::default()
    };
    Setup::resolve(model, &settings)
}

pub fn healthy(set: &TrainingSet<'_>, model: &Model, held_out: &[usize]) -> ChannelErrors {
    run(set, &Setup::with_defaults(model), held_out, Family::None)
}

/// Adds drift of this family to the held-out segments, and corrects them.
pub fn run(set: &TrainingSet<'_>, setup: &Setup, held_out: &[usize], family: Family) -> ChannelErrors {
    let channels = setup.policies.len();
    let norms = &set.norms;
    let mut squares = vec![0.0; channels];
    let mut rows = 0.0;
    let mut events = Vec::new();
    let mut planner = Planner::new(family, channels, 0);
    let mut row = Vec::new();
    for run in held_out.chunk_by(|&before, &next| before + 1 == next && set.summaries[next].follows) {
        let mut device = Device::new(setup, "");
        for (segment, planned) in run.iter().map(|&index| set.plan.segments[index]).zip(planner.device(run.len())) {
            undrift_runtime::interrupt::check();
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
    squares.iter().map(|sum| (sum / rows).sqrt()).collect()
}

/// Records each channel's worst harm, and turns off its correction if that is too much.
pub fn conclude(trials: &[ChannelErrors], cards: &mut [ChannelCard]) {
    for (channel, card) in cards.iter_mut().enumerate().filter(|(_, card)| card.corrects) {
        card.harm = trials.iter().map(|harm| harm[channel]).reduce(f64::max);
        card.corrects = card.harm.is_none_or(|harm| harm <= MOST_HARM);
    }
}
