//! A whole run, from the pipeline's settings to the last checkpoint.

mod changes;
mod first_row;
mod input;
mod long_stream;
pub mod roles;
mod side_inputs;
mod style;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::checkpoint::committer::Committer;
use crate::checkpoint::manifest::InputProgress;
use crate::cluster::Cluster;
use crate::coordinator::{Coordinator, EndReason, FinalState};
use crate::feed::{EpochInput, FeedContext, RejectWriter};
use crate::metadata::RunMetadata;
use crate::pipeline::Pipeline;
use crate::protocol::{Command, SHARDS};
use crate::shared::{JobSpec, Shared};
use crate::summary::RunSummary;
use crate::worker::WorkerContext;
use input::{InputKind, OpenedInput};
use side_inputs::SideInputs;
use undrift_connectors::files::folder::is_claimed_by;
use undrift_connectors::outlets::Routes;
use undrift_core::device::setup::Setup;
use undrift_core::error::{Error, Result};
use undrift_core::model::Model;
use undrift_core::model::warm_start::WarmStart;
use undrift_formats::context::IoContext;
use undrift_formats::digest;
use undrift_formats::write::tables::TABLES;
use undrift_runtime::halt::{Halt, locked};
use undrift_runtime::progress::Progress;

struct RunContext<'a> {
    pipeline: &'a Pipeline,
    model: Model,
    connector: IoContext,
    cluster: Option<Cluster>,
}

pub fn run(pipeline: &Pipeline, halt: &Halt, progress: &Progress) -> Result<RunSummary> {
    pipeline.check_for_run()?;
    let model = Model::load(pipeline.model()?)?;
    let connector = pipeline.connector(halt, progress).for_model(&model)?;
    pipeline.check_fit(&model)?;
    Setup::new(&model, &pipeline.device_settings())?;
    if let Some(address) = &pipeline.monitor.listen {
        progress.inform(
            "listening",
            &format!("Metrics are at http://{}/metrics.", connector.monitor.serve(address, halt)?),
        );
    }
    let run = RunContext { pipeline, model, cluster: Cluster::join(&pipeline.cluster, &connector)?, connector };
    let outcome = run
        .cluster
        .as_ref()
        .filter(|cluster| !cluster.is_first())
        .map_or_else(|| run.lead(), |cluster| run.follow(cluster));
    run.cluster.into_iter().for_each(|cluster| cluster.leave(&outcome));
    outcome
}

impl RunContext<'_> {
    fn lead(&self) -> Result<RunSummary> {
        let Self { pipeline, model, connector, .. } = self;
        let scratch = pipeline.output.dir.is_none().then(tempfile::tempdir).transpose();
        let scratch = scratch.map_err(|cause| Error::writing(&std::env::temp_dir(), cause))?;
        let root =
            pipeline.output.dir.as_deref().or(scratch.as_ref().map(|folder| folder.path())).unwrap_or(Path::new(""));
        let input = InputKind::list(self)?;
        let mut inputs = input.paths();
        let mut keeper = Committer::open(pipeline, root, &inputs, connector)?;
        let rows_earlier = keeper.ledger.rows_in();
        let opened = input.open(self, &mut keeper)?;
        let shared = Arc::new(Shared::new(pipeline, model, self.brief(&opened, &keeper)?, &connector.progress)?);
        keeper.describe(RunMetadata::new(&shared));
        let facts = SideInputs::read(self, &opened, &shared, &keeper.ledger)?;
        inputs.extend(facts.paths.iter().cloned());
        pipeline.fleet.save.as_deref().map_or(Ok(()), |save| protect(save, &inputs))?;
        let saved = |summary: &RunSummary| {
            pipeline
                .fleet
                .save
                .as_ref()
                .is_none_or(|path| path.exists() && summary.saved_model == Some(path.display().to_string()))
        };
        if let Some(summary) = keeper.ledger.summary.clone().filter(|summary| {
            opened.is_exhausted() && !summary.stopped && saved(summary) && keeper.ledger.webhook.is_empty()
        }) {
            keeper.confirm()?;
            return Ok(RunSummary { up_to_date: true, rows_earlier, ..summary });
        }
        let conductor = self.begin(keeper, opened, facts, &shared)?;
        self.cluster.iter().for_each(|cluster| cluster.brief(&shared.brief));
        let job = Arc::new(WorkerContext::new(shared.clone(), Some(conductor), connector));
        connector.halt.arm();
        let outcome = job.execute(self.cluster.as_ref());
        connector.progress.end();
        let mut finale = locked(&job.conductor).take().map(Coordinator::finish).ok_or_else(lost)?;
        let summary = outcome.and_then(|()| self.conclude(&mut finale, &shared, rows_earlier));
        finale.keeper.filter(|_| summary.is_err()).into_iter().for_each(Committer::tidy);
        summary
    }

    fn brief(&self, opened: &OpenedInput, keeper: &Committer) -> Result<JobSpec> {
        let (Self { pipeline, model, .. }, ledger, routes) =
            (self, &keeper.ledger, Routes::new(&self.pipeline.output)?);
        if routes.stdout.is_some() {
            self.connector.progress.hide();
        }
        Ok(JobSpec {
            attempt: keeper.attempt.clone(),
            workers: pipeline.run.workers(),
            understanding: ledger.understanding.clone().ok_or_else(lost)?,
            is_stream: opened.is_stream(),
            listens: opened.listens(),
            sent: TABLES.into_iter().filter(|&table| routes.sends(table)).collect(),
            printed: routes.stdout,
            saves_model: pipeline.fleet.save.is_some(),
            saves_state: ledger.is_resumable,
            pass: opened.pass(),
            devices: ledger.devices.clone(),
            fleet: ledger.fleet.clone(),
            keeps_caches: ledger.keeps_caches(),
            earlier_model: changes::earlier_model(keeper, model)?,
            model: model.hash().to_owned(),
            settings: digest::of_value(&pipeline.deciding_settings()),
        })
    }

    /// Takes the folder over, and makes all ready for the first epoch.
    fn begin(
        &self,
        mut keeper: Committer,
        opened: OpenedInput,
        facts: SideInputs,
        shared: &Shared,
    ) -> Result<Coordinator> {
        let Self { pipeline, model, connector, .. } = self;
        changes::begin(&mut keeper, model)?;
        if !shared.brief.keeps_caches && !pipeline.correction.hindsight {
            connector.progress.inform(
                "estimator",
                "The checkpoint is from a release with another estimator. The devices keep their drift, corrections, alarms and anchors.",
            );
        }
        // A stream's layout, and the first transaction, must be committed before any row is sent.
        if opened.is_stream() || keeper.outlets.transactions.is_some() {
            keeper.commit(false)?;
        }
        if keeper.has_folder() {
            keeper.folder.show_schemas(&shared.schemas, shared.brief.understanding.style, &keeper.ledger.shelf)?;
        }
        shared.brief.printed.iter().try_for_each(|&table| {
            keeper.outlets.print(&arrow::array::RecordBatch::new_empty(shared.schemas.of(table)))
        })?;
        let desk = FeedContext { book: facts.book, rejected: RejectWriter::new(shared, connector) };
        desk.rejected.list(&facts.rejects)?;
        let mut feed = opened.into_feed(self, shared, &desk.book, &keeper.folder.root)?;
        feed.prepare(&desk)?;
        let adoption =
            (0..SHARDS).filter(|_| shared.earlier.is_some()).map(|shard| EpochInput::ForAll(Command::Adopt { shard }));
        let urgent =
            adoption.chain((!facts.notices.is_empty()).then_some(EpochInput::Anchors(facts.notices))).collect();
        Ok(Coordinator::new(feed, desk, keeper, urgent, pipeline.checkpoint.interval()?, connector))
    }

    /// The last checkpoint, which holds the summary.
    fn conclude(&self, finale: &mut FinalState, shared: &Shared, rows_earlier: u64) -> Result<RunSummary> {
        let (FinalState { keeper: Some(keeper), ending: Some(ending), census, feed }, progress) =
            (finale, &self.connector.progress)
        else {
            return Err(lost());
        };
        if let EndReason::Rejecting(why) = ending {
            return Err(Error::failure(why.clone()));
        }
        let stopped = matches!(ending, EndReason::Stopped | EndReason::Broken(_));
        keeper
            .ledger
            .reading
            .tally()
            .absentees(&self.pipeline.input.devices)
            .filter(|_| !stopped)
            .inspect(|note| progress.note(note));
        if let EndReason::Unusable(why) = ending {
            let listed =
                keeper.publish_rejects()?.map(|table| format!("They are listed in {}; nothing else", table.display()));
            return Err(Error::failure(format!("{why} {} was written.", listed.as_deref().unwrap_or("Nothing"))));
        }
        if stopped && keeper.has_folder() && !keeper.ledger.is_resumable {
            return Err(Error::failure(
                "the run was stopped, and with checkpoint.enabled=false nothing of it is kept. The same command starts again.",
            ));
        }
        if !census.unseen.is_empty() && !stopped {
            census.unseen.sort();
            progress.note(&format!(
                "There are anchors but no rows for {}. They wait; check the spelling if that is a surprise.",
                undrift_core::text::listed(&census.unseen)
            ));
        }
        let mut summary =
            RunSummary { stopped, rows_earlier, ..RunSummary::new(&keeper.ledger, census, shared.forecasts.len()) };
        summary.rank(&self.model);
        if let Some(path) = self.pipeline.fleet.save.as_ref().filter(|_| !stopped || shared.brief.is_stream) {
            // Devices that the run did not see stay as they were.
            let WarmStart { fleet, devices } = std::mem::take(&mut census.warm_start);
            let devices = self.model.warm_start().devices.clone().into_iter().chain(devices).collect();
            self.model.save_with(WarmStart { fleet, devices }, path)?;
            summary.saved_model = Some(path.display().to_string());
        }
        keeper.ledger.summary = Some(summary.clone());
        keeper.commit(true)?;
        if let InputProgress::Stream(read) = &keeper.ledger.reading {
            feed.acknowledge(read, true);
        }
        if !keeper.ledger.webhook.is_empty() {
            progress.warn(
                "webhook",
                &format!(
                    "The webhook has not taken {} alarms. The next start sends them.",
                    keeper.ledger.webhook.len()
                ),
            );
        }
        if let EndReason::Broken(why) = ending { Err(Error::failure(why.clone())) } else { Ok(summary) }
    }

    /// Any process but the first holds its share of the devices, and does as it is told.
    fn follow(&self, cluster: &Cluster) -> Result<RunSummary> {
        let Self { pipeline, model, connector, .. } = self;
        connector.halt.arm();
        let brief = match cluster.listen()? {
            Ok(brief) => brief,
            Err(summary) => return Ok(summary),
        };
        let differences = [
            (brief.model != model.hash(), "has another model than process 0. Give all the same file"),
            (
                brief.settings != digest::of_value(&pipeline.deciding_settings()),
                "has other settings than process 0. Give all the same pipeline",
            ),
            (
                !pipeline.output.dir.as_deref().is_some_and(|root| is_claimed_by(root, &brief.attempt)),
                "does not see the output folder of process 0. Give all the same --out, on a shared file system",
            ),
        ];
        if let Some((_, difference)) = differences.iter().find(|(differs, _)| *differs) {
            return Err(Error::failure(format!("this process {difference}.")));
        }
        let shared = Arc::new(Shared::new(pipeline, model, brief, &connector.progress)?);
        Arc::new(WorkerContext::new(shared, None, connector)).execute(Some(cluster))?;
        cluster.listen()?.err().ok_or_else(lost)
    }
}

fn lost() -> Error {
    Error::from_panic(&"the run lost its state")
}

/// Finds out before the work is done that the model could not be saved.
fn protect(save: &Path, inputs: &[PathBuf]) -> Result<()> {
    let is_it =
        |input: &PathBuf| input.canonicalize().is_ok_and(|input| save.canonicalize().is_ok_and(|save| save == input));
    if inputs.iter().any(is_it) || save.is_dir() {
        return Err(Error::usage(format!(
            "--save-model {} is an input or a folder, and would be overwritten. Name another file.",
            save.display()
        )));
    }
    undrift_core::model::file::check_replaceable(save)?;
    let folder = save.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    std::fs::create_dir_all(folder)
        .and_then(|()| tempfile::tempfile_in(folder))
        .map(drop)
        .map_err(|cause| Error::writing(save, cause))
}
