//! Learns healthy behaviour from a reference, and measures how far that can be trusted.
//!
//! One pass keeps a bounded [sample] of the [reference], or of its [calibrated] spells. That is rid of
//! [suspects] and [replayed](replay) into summaries, its channels are [grouped](grouping), each
//! [group] is fitted and its errors measured out of fold, and the whole estimator is
//! [validated](validate) on later time and other devices.

mod baseline;
mod breaks;
mod calibrated;
mod coupling;
mod design;
mod drifted;
mod fit;
mod group;
mod grouping;
mod habits;
mod modes;
pub mod networks;
mod norms;
mod off;
mod outliers;
mod plan;
mod quirks;
mod reference;
mod regress;
mod relations;
mod replay;
mod report;
mod roles;
mod row_models;
mod sample;
mod scatter;
mod spikes;
mod spot;
mod suspects;
mod validate;

pub use report::{ChannelReport, LeftOut, TrainReport};
pub use roles::assign as assign_roles;
pub use sample::Sample;
pub use spot::{Finding, spot};

use crate::error::{Error, Result};
use crate::io::files::Files;
use crate::model::{Contents, Cuts, Model, Roles};
use crate::numeric::Moments;
use crate::pipeline::Pipeline;
use crate::progress::Progress;
use reference::Reference;
use replay::Episode;

pub const SORT_BYTES: usize = 128 << 20;
/// The squares of larger values, and their sums, could overflow.
const LARGEST_VALUE: f64 = 1e100;

pub fn train(pipeline: &Pipeline, progress: &Progress) -> Result<TrainReport> {
    let (reference, path) = (pipeline.reference()?, pipeline.model()?);
    let connector = pipeline.connector(&Default::default(), progress);
    let mut files = Files::open(reference, &connector, None)?;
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
    crate::model::file::check_replaceable(path)?;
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
    let (coupling, filled) = pipeline
        .run
        .in_parallel(|| coupling::fit(&episodes, &sample.moments, &roles, &pipeline.gains, &pipeline.channels))?;
    let episodes = coupling::with_values(&episodes, &filled);
    let (contents, cleaning, choices) =
        pipeline.run.in_parallel(|| Ok(fit::fit(&episodes, &sample.moments, &roles, cuts, coupling, pipeline)))?;
    let habits = habits::measure(&sample, &roles, &pipeline.input);
    let model = Model::save(
        Contents {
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
        Episode { device: *device, follows: at > 0 && logs[at - 1].0 == *device, places: seconds, seconds, values }
    };
    let episodes: Vec<Episode<'_>> = (0..logs.len()).map(episode).collect();
    let column = |column: usize| episodes.iter().flat_map(|episode| episode.rows().map(|row| row[column])).collect();
    let (moments, cuts): (Vec<Moments>, _) =
        ((0..width).map(column).collect(), Cuts { gap: f64::MAX, max_rows: u64::MAX });
    Model::unsaved(fit::fit(&episodes, &moments, roles, cuts, None, pipeline).0)
}
