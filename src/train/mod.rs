//! Learns healthy behaviour from a reference, and measures how far that can be trusted.
//!
//! One pass keeps a bounded [sample] of the reference. It is [replayed](replay) into summaries,
//! its channels are [grouped](grouping), each [group] is fitted and its errors measured out of
//! fold, and the whole estimator is [validated](validate) on later time and other devices.

mod breaks;
mod design;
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
mod validate;

pub use report::{ChannelReport, TrainReport};

use crate::error::{Error, Result};
use crate::io::source::Files;
use crate::model::Model;
use crate::pipeline::Pipeline;
use crate::progress::Progress;
use sample::Sample;

const SORT_BYTES: usize = 128 << 20;

pub fn train(pipeline: &Pipeline, progress: &Progress) -> Result<TrainReport> {
    let (reference, path) = (pipeline.reference()?, pipeline.model()?);
    let files = Files::open(reference, &pipeline.input, None)?;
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

    progress.begin("Reading", source.rows());
    let (batches, tally) = source.read(&std::env::temp_dir(), SORT_BYTES, |_, _| Ok(()))?;
    let mut sample = Sample::new(columns.values.len(), sample::MOST_VALUES);
    for batch in batches {
        let batch = batch?;
        sample.add(&batch, &columns)?;
        progress.advance(batch.num_rows());
    }
    let tally = tally.get();
    tally.absentees(&pipeline.input.devices).inspect(|note| progress.note(note));
    tally.failure().map_or(Ok(()), |why| Err(Error::failure(why)))?;
    if sample.rows == 0 {
        return Err(Error::failure(
            "the reference has no rows to learn from. Check the input, and --from, --until and --devices if you gave them.",
        ));
    }

    progress.begin("Learning", None);
    for (name, removed) in roles.values().zip(sample.remove_outliers()).filter(|(_, removed)| *removed > 0) {
        progress.note(&format!("`{name}` has {removed} values far beyond all its others. They were left out; if they mean \"missing\", empty them in the field logs too."));
    }
    let cuts = pipeline.episodes.or(sample.propose_cuts(roles.episode.is_some()));
    let episodes = sample.episodes(roles.episode.is_none().then_some(cuts));
    let fit = || fit::fit(&episodes, &sample.moments, &roles, cuts, &pipeline.channels);
    let threads = rayon::ThreadPoolBuilder::new().num_threads(pipeline.run.workers()).build();
    let contents = threads
        .map_err(|cause| Error::failure(format!("threads could not be started: {cause}. Lower run.workers.")))?
        .install(fit);
    let model = Model::save(contents, path)?;
    progress.end();
    Ok(TrainReport::new(&model, path, &sample, episodes.len(), &tally))
}
