//! A whole run, from the pipeline's settings to the published tables.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use super::devices::{Pass, Shared};
use super::epochs::Epochs;
use super::facts::Facts;
use super::memory::MemoryLimit;
use super::summary::{Findings, RunSummary};
use super::worker::{Job, Outcome, work};
use crate::device::Setup;
use crate::error::{Error, Result};
use crate::io::columns::{Columns, DEVICE, FIRST_CARRIED};
use crate::io::rejects::{Reject, Tally};
use crate::io::settings::InputSettings;
use crate::io::source::{Files, Source};
use crate::io::write::folder::{Claim, FileIdentity, Folder, Identity, Sink};
use crate::io::write::tables::{Schemas, TABLES, Table, rejected};
use crate::model::{Experience, Model, Roles};
use crate::pipeline::Pipeline;
use crate::progress::Progress;
use crate::text::unknown_name;

pub fn run(pipeline: &Pipeline, progress: &Progress) -> Result<RunSummary> {
    let (inputs, model, out) = pipeline.for_run()?;
    let model = Model::load(model)?;
    let files = Files::open(inputs, &pipeline.input, Some(out))?;
    let mut paths: Vec<Option<PathBuf>> = files.paths().into_iter().map(|path| path.map(Path::to_owned)).collect();
    let roles = roles_in(&files, &model, pipeline, progress)?;
    // Hindsight learns from the rows round the period too, and leaves them out only as it writes.
    let whole = InputSettings { from: None, until: None, ..pipeline.input.clone() };
    let source = files.with_roles(roles, if pipeline.correction.hindsight { &whole } else { &pipeline.input })?;
    source.notes.iter().for_each(|note| progress.note(note));
    let shared = Arc::new(share(pipeline, &model, &source, progress)?);
    paths.extend(shared.facts.paths.iter().cloned());
    pipeline.fleet.save.as_deref().map_or(Ok(()), |save| protect(save, &paths))?;

    let inputs = paths.iter().map(|path| path.as_deref().map(FileIdentity::of).transpose()).collect::<Result<_>>()?;
    let identity = Identity { model: model.hash().to_owned(), settings: pipeline.deciding_settings(), inputs };
    let mut folder = match Folder::claim(out, identity, pipeline.output.overwrite)? {
        Claim::Ready(folder) => folder,
        Claim::Finished(summary) => return finished(summary, out),
    };
    folder.begin(&shared.schemas)?;
    let (staging, rejects) = (folder.staging(), Arc::new(Mutex::new(Sink::new(&folder.staging(), shared.workers))));
    let sink = rejects.clone();
    let reject = move |name: &str, rows: Vec<Reject>| {
        sink.lock().unwrap_or_else(PoisonError::into_inner).write(Table::Rejected, &rejected(name, &rows)?)
    };
    let (mut outcomes, mut pass) = (Vec::new(), Pass::Causal);
    if pipeline.correction.hindsight {
        outcomes = execute(&shared, Pass::Survey, source.clone(), &staging, |_, _| Ok(()), progress)?.0;
        pass = Pass::Backfill;
    }
    let (written, tally) = execute(&shared, pass, source, &staging, reject.clone(), progress)?;
    outcomes.extend(written);

    let findings: Vec<Findings> = outcomes.iter_mut().flat_map(|outcome| outcome.findings.drain(..)).collect();
    let (useless, facts) = shared.facts.account(&findings, progress);
    useless.into_iter().try_for_each(|(name, rows)| reject(&name, rows))?;
    let mut files = rejects.lock().unwrap_or_else(PoisonError::into_inner).close()?;
    files.splice(..0, outcomes.iter_mut().flat_map(|outcome| outcome.files.drain(..)));
    let publish = |table: Table| {
        folder
            .publish(table, &files.iter().filter(|file| file.0 == table).map(|file| file.1.clone()).collect::<Vec<_>>())
    };
    tally.absentees(&pipeline.input.devices).inspect(|note| progress.note(note));
    if let Some(why) = tally.failure() {
        publish(Table::Rejected)?;
        return Err(Error::failure(format!(
            "{why} They are listed in {}; nothing else was written.",
            out.join("rejected").display()
        )));
    }
    TABLES.into_iter().try_for_each(publish)?;
    let mut summary = RunSummary::new(&findings, &tally, facts, model.hash());
    if let Some(path) = &pipeline.fleet.save {
        model.save_with(experience(&model, outcomes), path)?;
        summary.saved_model = Some(path.display().to_string());
    }
    folder.finish(serde_json::json!(summary))?;
    Ok(summary)
}

fn share(pipeline: &Pipeline, model: &Model, source: &Source, progress: &Progress) -> Result<Shared> {
    let (columns, learned, mut settings) = (&source.columns, &model.experience().fleet, pipeline.device_settings());
    let has = |name: &&String| columns.carried.iter().any(|(other, _)| other == *name);
    settings.fleet.cohort =
        settings.fleet.cohort.or(learned.cohort.as_ref().filter(has).cloned()).filter(|name| !name.is_empty());
    if learned.order != 0 && learned.order != settings.fleet.order {
        progress.note(&format!(
            "The model learned with fleet.order = {}, so how sensors wander is learned anew.",
            learned.order
        ));
    }
    let bound = |moment: &Option<_>, flag: &str, otherwise: i64| {
        moment
            .as_ref()
            .filter(|_| pipeline.correction.hindsight)
            .map_or(Ok(otherwise), |moment| columns.clock.bound(moment, flag))
    };
    Ok(Shared {
        setup: Setup {
            cuts: columns.roles.episode.is_none().then(|| pipeline.episodes.or(model.cuts())),
            covariance: pipeline.output.covariance,
            teaches: pipeline.fleet.learn,
            hindsight: pipeline.correction.hindsight,
            ..Setup::new(model, &settings)?
        },
        schemas: Schemas::new(columns.clone(), model, &pipeline.output)?.with_hindsight(pipeline.correction.hindsight),
        facts: Facts::read(pipeline, model, source)?,
        dedupe: pipeline.input.dedupe,
        cohort: settings.fleet.cohort.as_ref().map(|name| cohort_place(name, columns)).transpose()?,
        period: bound(&pipeline.input.from, "--from", i64::MIN)?..bound(&pipeline.input.until, "--until", i64::MAX)?,
        saves: pipeline.fleet.save.is_some(),
        memory: MemoryLimit::new(pipeline.run.memory_mb),
        workers: pipeline.run.workers(),
        plans: Mutex::default(),
    })
}

fn cohort_place(name: &String, columns: &Columns) -> Result<usize> {
    let names: Vec<&String> = columns.carried.iter().map(|(name, _)| name).collect();
    let place = names.iter().position(|other| *other == name).map(|index| FIRST_CARRIED + index);
    place.or((columns.roles.device.as_ref() == Some(name)).then_some(DEVICE)).ok_or_else(|| {
        Error::usage(format!(
            "--cohort: {} Name a column of the logs that groups the devices.",
            unknown_name("column", name, &names)
        ))
    })
}

/// Finds out before the work is done that the model could not be saved.
fn protect(save: &Path, inputs: &[Option<PathBuf>]) -> Result<()> {
    let is_it =
        |input: &PathBuf| input.canonicalize().is_ok_and(|input| save.canonicalize().is_ok_and(|save| save == input));
    if inputs.iter().flatten().any(is_it) || save.is_dir() {
        return Err(Error::usage(format!(
            "--save-model {} is an input or a folder, and would be overwritten. Name another file.",
            save.display()
        )));
    }
    let folder = save.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    std::fs::create_dir_all(folder)
        .and_then(|()| tempfile::tempfile_in(folder))
        .map(drop)
        .map_err(|cause| Error::writing(save, cause))
}

/// The first outcome is of a pass that learned. Devices that the run did not see stay as they were.
fn experience(model: &Model, outcomes: Vec<Outcome>) -> Experience {
    let fleet = outcomes.first().map(|outcome| outcome.experience.fleet.clone()).unwrap_or_default();
    let mut devices = model.experience().devices.clone();
    devices.extend(outcomes.into_iter().flat_map(|outcome| outcome.experience.devices));
    Experience { fleet, devices }
}

fn execute(
    shared: &Arc<Shared>,
    pass: Pass,
    source: Source,
    staging: &Path,
    reject: impl FnMut(&str, Vec<Reject>) -> Result<()> + Send + 'static,
    progress: &Progress,
) -> Result<(Vec<Outcome>, Tally)> {
    progress.begin(if pass == Pass::Survey { "Estimating" } else { "Correcting" }, source.rows());
    let (setup, batch_rows) = (&shared.setup, source.batch_rows());
    let episode_rows = setup.teaches.then(|| setup.belief().whole_episode() as usize);
    let (batches, tally) = source.read(staging, shared.memory.sort_bytes(), reject)?;
    let (taken, exhausted, failure) = Default::default();
    let (epochs, staging) = (Mutex::new(Epochs::new(batches, batch_rows, episode_rows)), staging.to_owned());
    let job = Arc::new(Job {
        shared: shared.clone(),
        pass,
        epochs,
        staging,
        progress: progress.clone(),
        taken,
        exhausted,
        failure,
    });
    let (for_workers, config) = (job.clone(), timely::Config::process(shared.workers));
    let stopped = |cause: String| Error::failure(format!("the workers could not run: {cause}. Try fewer --workers."));
    let outcomes = timely::execute(config, move |worker| work(worker, &for_workers)).map_err(stopped)?.join();
    progress.end();
    job.failure.get().cloned().map_or(Ok(()), Err)?;
    Ok((
        outcomes.into_iter().filter_map(|outcome| outcome.map_err(stopped).transpose()).collect::<Result<_>>()?,
        tally.get(),
    ))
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

fn finished(summary: serde_json::Value, out: &Path) -> Result<RunSummary> {
    let damaged = |_| {
        Error::failure(format!("{} is damaged. Replace the results with --overwrite.", out.join("run.json").display()))
    };
    Ok(RunSummary { up_to_date: true, ..serde_json::from_value(summary).map_err(damaged)? })
}
