//! Learns healthy behaviour from a reference, and measures how far that can be trusted.
//!
//! One pass keeps a bounded [sample] of the [reference], or of its [calibrated] spells. That is rid of
//! [suspects] and [replayed](replay) into summaries, its channels are [grouped](grouping), each
//! [group] is fitted and its errors measured out of fold, and the whole estimator is
//! [validated](validate) on later time and other devices.

mod calibrated;
pub mod detection;
mod off;
mod outliers;
mod reference;
pub mod report;
mod reporting;
pub mod roles;
pub mod sample;
mod special_values;

use reference::Reference;
use report::TrainReport;
use undrift_connectors::files::input::InputFiles;
use undrift_core::error::{Error, Result};
use undrift_core::model::roles::{EpisodeLimits, Roles};
use undrift_core::model::{Model, ModelContents};
use undrift_core::numeric::Moments;
use undrift_engine::pipeline::Pipeline;
use undrift_runtime::progress::Progress;
use undrift_train::replay::ReferenceEpisode;
use undrift_train::settings::FitSettings;

pub const SORT_BYTES: usize = 128 << 20;
/// The squares of larger values, and their sums, could overflow.
const LARGEST_VALUE: f64 = 1e100;

pub fn train(pipeline: &Pipeline, progress: &Progress) -> Result<TrainReport> {
    let (reference, path) = (pipeline.reference()?, pipeline.model()?);
    let connector = pipeline.connector(&Default::default(), progress);
    let mut files = InputFiles::open(reference, &connector, None)?;
    if pipeline.train.channels.is_empty() {
        files.ask_about_text(&connector.names)?;
    }
    if files
        .paths()
        .into_iter()
        .flatten()
        .any(|input| input.canonicalize().is_ok_and(|input| path.canonicalize().is_ok_and(|model| model == input)))
    {
        return Err(Error::usage(format!(
            "--model {} is one of the inputs, and would be overwritten. Name another file.",
            path.display()
        )));
    }
    undrift_core::model::file::check_replaceable(path)?;
    let (asked, mut pipeline) = (&pipeline.input, Pipeline { input: files.settings.clone(), ..pipeline.clone() });
    let (Reference { columns, mut sample, tally, calibrated }, quirks, spotted) =
        Reference::read(&files, &pipeline, &connector)?;
    let roles = columns.roles.clone();
    for name in quirks.angles.iter().filter_map(|angle| roles.channels.get(angle.column)) {
        pipeline.channels.entry(name.clone()).or_default().offset_only = true;
    }
    let pipeline = &pipeline;
    if let Some(column) = roles.peers().filter(|_| sample.lacks(roles.peer_columns().len())) {
        return Err(Error::failure(format!(
            "no device has two others with the same `{column}` at the same time, so there are no peers to learn from. Check that column, raise input.peers_within, or leave out --peers."
        )));
    }

    progress.begin("Learning", None);
    for (name, removed) in roles.values().zip(sample.remove_outliers()).filter(|(_, removed)| *removed > 0) {
        progress.note(&format!("`{name}` has {removed} values far beyond all its others. They were left out; if they mean \"missing\", set input.columns.{name}.min and max."));
    }
    check_sizes(&sample.moments, &roles)?;
    let cuts = pipeline.episodes.or(sample.propose_cuts(roles.episode.is_some()));
    let episodes = sample.episodes(roles.episode.is_none().then_some(cuts));
    let (coupling, filled) = pipeline.run.in_parallel(|| {
        undrift_train::coupling::fit(&episodes, &sample.moments, &roles, &pipeline.gains, &pipeline.channels)
    })?;
    let episodes = undrift_train::coupling::with_values(&episodes, &filled);
    let (contents, cleaning, choices) = pipeline.run.in_parallel(|| {
        Ok(undrift_train::fit::fit(&episodes, &sample.moments, &roles, cuts, coupling, &fit_settings(pipeline)))
    })?;
    let habits = reporting::measure(&sample, &roles, &pipeline.input);
    let model = Model::save(
        ModelContents {
            time_kind: columns.clock.kind(),
            reading: pipeline.input.remembered(asked),
            quirks,
            habits,
            units: roles.values().filter_map(|name| Some((name.clone(), files.units.get(name)?.clone()))).collect(),
            ..contents
        },
        path,
    )?;
    progress.end();
    let report = TrainReport::new(&model, path, &sample, &cleaning.moments, episodes.len(), &tally);
    TrainReport { beliefs: choices, spotted, ..report }.with_provenance(
        &cleaning.suspects,
        &sample,
        &columns,
        calibrated.as_ref(),
    )
}

fn fit_settings(pipeline: &Pipeline) -> FitSettings<'_> {
    FitSettings {
        channels: &pipeline.channels,
        belief: &pipeline.belief,
        tuning: &pipeline.tuning,
        shares_gain: pipeline.gains.shared,
        keep_all: pipeline.train.keep_all,
    }
}

fn check_sizes(moments: &[Moments], roles: &Roles) -> Result<()> {
    let fits = |moments: &Moments| moments.count == 0.0 || moments.mean.abs().max(moments.deviation()) < LARGEST_VALUE;
    match roles.values().zip(moments).find(|(_, moments)| !fits(moments)) {
        Some((name, _)) => Err(Error::failure(format!(
            "`{name}` has values beyond {LARGEST_VALUE:e}, which are too large to compute with. Give it in larger units; if they mean \"no value\", set input.columns.{name}.min and max."
        ))),
        None => Ok(()),
    }
}

/// From simulated episodes of one length, a row each second: each one's device, and its rows end to end.
pub fn in_memory(logs: &[(usize, Vec<f64>)], roles: &Roles, pipeline: &Pipeline) -> Model {
    let width = roles.values().count();
    let rows = logs[0].1.len() / width;
    let clock: Vec<f64> = (0..rows * logs.len()).map(|row| row as f64).collect();
    let episode = |at: usize| {
        let ((device, values), seconds) = (&logs[at], &clock[at * rows..][..rows]);
        ReferenceEpisode {
            device: *device,
            follows: at > 0 && logs[at - 1].0 == *device,
            places: seconds,
            seconds,
            values,
        }
    };
    let episodes: Vec<ReferenceEpisode<'_>> = (0..logs.len()).map(episode).collect();
    let column = |column: usize| episodes.iter().flat_map(|episode| episode.rows().map(|row| row[column])).collect();
    let (moments, cuts): (Vec<Moments>, _) =
        ((0..width).map(column).collect(), EpisodeLimits { gap: f64::MAX, max_rows: u64::MAX });
    Model::unsaved(undrift_train::fit::fit(&episodes, &moments, roles, cuts, None, &fit_settings(pipeline)).0)
}
