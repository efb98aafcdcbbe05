//! A whole run, from the pipeline's settings to the published tables.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use super::epochs::Epochs;
use super::keyed::Shared;
use super::memory::MemoryLimit;
use super::summary::RunSummary;
use super::worker::{Job, Outcome, work};
use crate::device::Setup;
use crate::error::{Error, Result};
use crate::io::source::Files;
use crate::io::write::folder::{Claim, FileIdentity, Folder, Identity, Sink};
use crate::io::write::tables::{Schemas, TABLES, Table, rejected};
use crate::model::{Model, Roles};
use crate::pipeline::Pipeline;
use crate::progress::Progress;

pub fn run(pipeline: &Pipeline, progress: &Progress) -> Result<RunSummary> {
    let (inputs, model, out) = pipeline.for_run()?;
    let model = Model::load(model)?;
    let files = Files::open(inputs, &pipeline.input, Some(out))?;
    let inputs = files.paths().into_iter().map(|path| path.map(FileIdentity::of).transpose()).collect::<Result<_>>()?;
    let identity = Identity { model: model.hash().to_owned(), settings: pipeline.deciding_settings(), inputs };
    let roles = roles_in(&files, &model, pipeline, progress)?;
    let cuts = roles.episode.is_none().then(|| pipeline.episodes.or(model.cuts()));
    let setup = Setup {
        cuts,
        covariance: pipeline.output.covariance,
        ..Setup::new(&model, &pipeline.correction, &pipeline.channels)?
    };
    let source = files.with_roles(roles, &pipeline.input)?;
    source.notes.iter().for_each(|note| progress.note(note));

    let mut folder = match Folder::claim(out, identity, pipeline.output.overwrite)? {
        Claim::Ready(folder) => folder,
        Claim::Finished(summary) => return finished(summary, out),
    };
    let schemas = Schemas::new(source.columns.clone(), &model, &pipeline.output)?;
    folder.begin(&schemas)?;
    let (memory, workers) = (MemoryLimit::new(pipeline.run.memory_mb), pipeline.run.workers());
    let shared = Arc::new(Shared { setup, schemas, dedupe: pipeline.input.dedupe, memory, workers });

    let rejects = Arc::new(Mutex::new(Sink::new(&folder.staging(), workers)));
    let (sink, epoch_rows) = (rejects.clone(), source.batch_rows());
    progress.begin("Correcting", source.rows());
    let (batches, tally) = source.read(&folder.staging(), memory.sort_bytes(), move |name, rows| {
        sink.lock().unwrap_or_else(PoisonError::into_inner).write(Table::Rejected, &rejected(name, &rows)?)
    })?;
    let outcomes = execute(shared, Epochs::new(batches, epoch_rows), folder.staging(), progress)?;
    progress.end();

    let (findings, files): (Vec<_>, Vec<_>) =
        outcomes.into_iter().map(|outcome| (outcome.findings, outcome.files)).unzip();
    let files = [files.concat(), rejects.lock().unwrap_or_else(PoisonError::into_inner).close()?].concat();
    let publish = |table: Table| {
        folder
            .publish(table, &files.iter().filter(|file| file.0 == table).map(|file| file.1.clone()).collect::<Vec<_>>())
    };
    let tally = tally.get();
    tally.absentees(&pipeline.input.devices).inspect(|note| progress.note(note));
    if let Some(why) = tally.failure() {
        publish(Table::Rejected)?;
        return Err(Error::failure(format!(
            "{why} They are listed in {}; nothing else was written.",
            out.join("rejected").display()
        )));
    }
    TABLES.into_iter().try_for_each(publish)?;
    let summary = RunSummary::new(&findings, &tally, model.hash());
    folder.finish(serde_json::json!(summary))?;
    Ok(summary)
}

fn execute(shared: Arc<Shared>, epochs: Epochs, staging: PathBuf, progress: &Progress) -> Result<Vec<Outcome>> {
    let config = timely::Config::process(shared.workers);
    let (taken, exhausted, failure) = Default::default();
    let job = Arc::new(Job {
        shared,
        epochs: Mutex::new(epochs),
        staging,
        progress: progress.clone(),
        taken,
        exhausted,
        failure,
    });
    let for_workers = job.clone();
    let stopped = |cause: String| Error::failure(format!("the workers could not run: {cause}. Try fewer --workers."));
    let outcomes = timely::execute(config, move |worker| work(worker, &for_workers)).map_err(stopped)?.join();
    job.failure.get().cloned().map_or(Ok(()), Err)?;
    outcomes.into_iter().filter_map(|outcome| outcome.map_err(stopped).transpose()).collect()
}

/// The model's roles, unless the user names other columns. A log may also lack the device or the
/// episode column, but only if it has no other column that could be it under another name.
pub fn roles_in(files: &Files, model: &Model, pipeline: &Pipeline, progress: &Progress) -> Result<Roles> {
    let (input, trained, columns) = (&pipeline.input, model.roles(), files.columns()?);
    let time = input.time.clone().unwrap_or_else(|| trained.time.clone());
    let has = |name: &str| columns.iter().any(|column| column.name == name);
    let explained = |name: &String| {
        *name == time
            || input.peers.as_deref().or(trained.peers()) == Some(name)
            || [&trained.device, &trained.episode, &input.device, &input.episode]
                .into_iter()
                .flatten()
                .chain(trained.values())
                .any(|known| known == name)
    };
    let has_strangers = columns.iter().any(|column| !explained(&column.name) && !column.data_type.is_floating());
    let choose = |asked: &Option<String>, trained: &Option<String>, usual: &str, otherwise: &str| match (asked, trained)
    {
        (Some(name), _) => (!name.is_empty()).then(|| name.clone()),
        (None, Some(name)) if has(name) || has_strangers => Some(name.clone()),
        (None, None) if has(usual) && !explained(&usual.to_owned()) => Some(usual.to_owned()),
        _ => {
            progress.note(&format!("There is no {usual} column, so {otherwise}."));
            None
        }
    };
    let device = choose(&input.device, &trained.device, "device", "the input is one device");
    let episode = choose(&input.episode, &trained.episode, "episode", "episodes are cut at gaps in time");
    let roles = Roles { device, episode, time: time.clone(), ..trained.clone() };
    match (input.peers.as_deref(), trained.peers()) {
        (None, _) | (Some(""), None) => Ok(roles),
        (Some(""), Some(column)) => Err(Error::usage(format!(
            "the model was trained with peers by `{column}`, so --peers cannot be empty. Name that column, or train without it."
        ))),
        (Some(column), Some(_)) => Ok(roles.with_peers(column)),
        (Some(_), None) => Err(Error::usage("the model was trained without peers. Give --peers to `undrift train`.")),
    }
}

fn finished(summary: serde_json::Value, out: &std::path::Path) -> Result<RunSummary> {
    let damaged = |_| {
        Error::failure(format!("{} is damaged. Replace the results with --overwrite.", out.join("run.json").display()))
    };
    Ok(RunSummary { up_to_date: true, ..serde_json::from_value(summary).map_err(damaged)? })
}
