//! Learns healthy behaviour from a reference, and measures how far that can be trusted.
//!
//! One pass keeps a bounded [sample] of the reference, or of its [calibrated] spells. That is rid of
//! [suspects] and [replayed](replay) into summaries, its channels are [grouped](grouping), each
//! [group] is fitted and its errors measured out of fold, and the whole estimator is
//! [validated](validate) on later time and other devices.

mod breaks;
mod calibrated;
mod design;
mod drifted;
mod fit;
mod group;
mod grouping;
mod modes;
mod norms;
mod outliers;
mod plan;
mod regress;
mod relations;
mod replay;
mod report;
mod roles;
mod row_models;
mod sample;
mod scatter;
mod spikes;
mod suspects;
mod validate;

pub use report::{ChannelReport, LeftOut, TrainReport};

use crate::error::{Error, Result};
use crate::io::source::Files;
use crate::model::{Contents, Model};
use crate::pipeline::Pipeline;
use crate::progress::Progress;
use calibrated::Calibrated;
use sample::Sample;

const SORT_BYTES: usize = 128 << 20;

pub fn train(pipeline: &Pipeline, progress: &Progress) -> Result<TrainReport> {
    let (reference, path) = (pipeline.reference()?, pipeline.model()?);
    let connector = pipeline.connector(&Default::default(), progress);
    let files = Files::open(reference, &connector, None)?;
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
    let roles = roles::choose(&files.columns()?, pipeline, progress)?;
    let source = files.with_roles(roles.clone(), &pipeline.input)?;
    source.notes.iter().for_each(|note| progress.note(note));
    let columns = source.columns.clone();
    let calibrated = Calibrated::read(pipeline, &columns, &connector)?;

    progress.begin("Reading", source.rows());
    let (batches, tally) = source.read(&std::env::temp_dir(), SORT_BYTES, |_, _| Ok(()))?;
    let mut sample = Sample::new(columns.values.len(), sample::MOST_VALUES);
    for batch in batches {
        let batch = batch?;
        sample.add(&batch, &columns, calibrated.as_ref())?;
        progress.advance(batch.num_rows());
    }
    let tally = tally.get();
    tally.absentees(&pipeline.input.devices).inspect(|note| progress.note(note));
    tally.failure().map_or(Ok(()), |why| Err(Error::failure(why)))?;
    if sample.rows == 0 && tally.accepted > 0 && calibrated.is_some() {
        return Err(Error::failure(
            "no row of the reference comes within --healthy-for after a calibration of its device. Check that the anchors' devices and times are written as the logs' are.",
        ));
    }
    if sample.rows == 0 {
        return Err(Error::failure(
            "the reference has no rows to learn from. Check the input, and --from, --until and --devices if you gave them.",
        ));
    }

    if let Some(column) = roles.peers().filter(|_| sample.lacks(roles.peer_columns().len())) {
        return Err(Error::failure(format!(
            "no device has two others with the same `{column}` at the same time, so there are no peers to learn from. Check that column, raise input.peers_within, or leave out --peers."
        )));
    }

    progress.begin("Learning", None);
    for (name, removed) in roles.values().zip(sample.remove_outliers()).filter(|(_, removed)| *removed > 0) {
        progress.note(&format!("`{name}` has {removed} values far beyond all its others. They were left out; if they mean \"missing\", empty them in the field logs too."));
    }
    let cuts = pipeline.episodes.or(sample.propose_cuts(roles.episode.is_some()));
    let episodes = sample.episodes(roles.episode.is_none().then_some(cuts));
    let fit = || fit::fit(&episodes, &sample.moments, &roles, cuts, pipeline);
    let threads = rayon::ThreadPoolBuilder::new().num_threads(pipeline.run.workers()).build();
    let (contents, cleaning) = threads
        .map_err(|cause| Error::failure(format!("threads could not be started: {cause}. Lower run.workers.")))?
        .install(fit);
    let model = Model::save(Contents { time_kind: columns.clock.kind(), ..contents }, path)?;
    progress.end();
    let report = TrainReport::new(&model, path, &sample, &cleaning.moments, episodes.len(), &tally);
    report.with_provenance(&cleaning.suspects, &sample, &columns, calibrated.as_ref())
}
