//! Commits checkpoints, and publishes the files that they account for.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::json;

use super::manifest::Manifest;
use super::store::{CheckpointStore, CommitStage};
use crate::metadata::RunMetadata;
use crate::pipeline::Pipeline;
use crate::shared::filing;
use undrift_connectors::files::folder::{OutputFolder, staging};
use undrift_connectors::files::pending::StagedFile;
use undrift_connectors::files::staging::RollingPolicy;
use undrift_connectors::outlets::Outlets;
use undrift_core::error::{Error, Result};
use undrift_core::files::{sync, sync_folder};
use undrift_formats::context::IoContext;
use undrift_formats::digest;
use undrift_formats::time::now;
use undrift_formats::write::file::merge;
use undrift_formats::write::tables::OutputTable;
use undrift_runtime::halt::locked;

const ROLL_AFTER: Duration = Duration::from_secs(300);

pub struct Committer {
    /// The last checkpoint, with whatever has been added for the next.
    pub ledger: Manifest,
    pub outlets: Arc<Outlets>,
    pub attempt: String,
    pub store: CheckpointStore,
    pub folder: OutputFolder,
    /// The folder says that it holds results.
    pub is_recorded: bool,
    /// This start's, once it is known; and whether the folder has yet to be told.
    basis: Option<RunMetadata>,
    has_news: bool,
    has_begun: bool,
    /// `None` where the run has no folder of the user's, and so commits nothing.
    filing: Option<RollingPolicy>,
    roll_after: Duration,
    keep: usize,
    /// Of the last checkpoint's contents.
    committed: Option<u64>,
    pub(super) connector: IoContext,
}

/// Puts a file on disk, and returns its checksum.
fn secure(path: PathBuf) -> Result<u64> {
    sync(&path)?;
    digest::of_file(&path).map_err(|cause| Error::reading(&path, cause))
}

impl Committer {
    pub(super) fn new(
        pipeline: &Pipeline,
        (folder, store): (OutputFolder, CheckpointStore),
        ledger: Manifest,
        attempt: String,
        outlets: Arc<Outlets>,
        connector: &IoContext,
    ) -> Result<Self> {
        Ok(Self {
            filing: filing(pipeline, &attempt, false),
            roll_after: pipeline
                .output
                .roll_after
                .as_ref()
                .map_or(Ok(ROLL_AFTER), |span| span.duration("output.roll_after"))?,
            keep: pipeline.checkpoint.keep,
            is_recorded: false,
            basis: None,
            has_news: false,
            has_begun: false,
            committed: None,
            connector: connector.clone(),
            ledger,
            outlets,
            attempt,
            store,
            folder,
        })
    }

    pub fn describe(&mut self, basis: RunMetadata) {
        (self.basis, self.has_news) = (Some(basis), true);
    }

    pub fn has_folder(&self) -> bool {
        self.filing.is_some()
    }

    /// From here on the folder is this run's, and what an earlier one left uncommitted is gone.
    pub fn begin(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.has_begun, true) {
            return Ok(());
        }
        if self.is_recorded {
            self.ledger.shelf.moves.clear();
        } else {
            let earlier = self.folder.own_files()?;
            self.folder.record(false, json!({}))?;
            self.folder.empty_tables(&earlier)?;
        }
        self.clear_up();
        for folder in [&self.store.folder, &staging(&self.folder.root)] {
            std::fs::create_dir_all(folder).map_err(|cause| Error::writing(folder, cause))?;
        }
        self.ledger.summary = None;
        self.ledger.show(&self.connector.monitor);
        *locked(&self.connector.monitor.committed) = Some(Instant::now());
        self.outlets.resume(&self.ledger.webhook);
        self.outlets.transactions.iter().try_for_each(|kafka| kafka.begin())
    }

    /// All that was sent must have been acknowledged.
    pub fn commit(&mut self, is_last: bool) -> Result<()> {
        let began = Instant::now();
        let Some(filing) = self.filing.clone() else { return Ok(()) };
        // A young run publishes sooner, so that its user sees rows.
        let wait = (self.roll_after.as_millis() as i64).min((now() - self.ledger.begun) / 2);
        let due = self.ledger.shelf.take_due(filing.roll_bytes, if is_last { i64::MAX } else { now() - wait });
        if !due.is_empty() || Some(self.contents()) != self.committed {
            self.ledger.number += 1;
            let spent = self.place(due, &filing)?;
            self.secure(&filing)?;
            self.write(is_last)?;
            if !std::mem::replace(&mut self.is_recorded, true) | std::mem::take(&mut self.has_news) | is_last {
                self.record()?;
            }
            self.folder.publish(&std::mem::take(&mut self.ledger.shelf.moves))?;
            spent.iter().for_each(|path| _ = std::fs::remove_file(path));
            self.store.prune(self.keep, self.ledger.before_change);
            self.committed = Some(self.contents());
            self.connector.monitor.checkpoints.inc();
            let fields = json!({"number": self.ledger.number, "rows_in": self.ledger.rows_in(), "devices": self.ledger.held, "seconds": began.elapsed().as_secs_f64()});
            self.connector.progress.record("checkpoint", fields);
        }
        *locked(&self.connector.monitor.committed) = Some(began);
        Ok(())
    }

    /// Epochs pass on a stream that gives nothing, and that is no change.
    fn contents(&mut self) -> u64 {
        let epoch = std::mem::take(&mut self.ledger.epoch);
        let digest = digest::of_value(&self.ledger);
        self.ledger.epoch = epoch;
        digest
    }

    /// Makes one file of each list, and gives it its place. Returns the parts that it no longer needs.
    fn place(&mut self, due: Vec<Vec<StagedFile>>, filing: &RollingPolicy) -> Result<Vec<PathBuf>> {
        let mut spent = Vec::new();
        for (index, parts) in due.iter().enumerate() {
            let (mut name, format) = (parts[0].name.clone(), filing.format.of(parts[0].table));
            if parts.len() > 1 {
                let paths = Vec::from_iter(parts.iter().map(|part| filing.staging.join(&part.name)));
                name = format!("{}-merged-{}-{index}.tmp", self.attempt, self.ledger.number);
                merge(&paths, &filing.staging.join(&name), format)?;
                spent.extend(paths);
            }
            sync(&filing.staging.join(&name))?;
            self.ledger.shelf.place(name, &parts[0], format);
        }
        Ok(spent)
    }

    fn secure(&mut self, filing: &RollingPolicy) -> Result<()> {
        let Manifest { devices, fleet, shelf, .. } = &mut self.ledger;
        for blob in devices.iter_mut().chain(fleet).filter(|blob| blob.checksum.is_none()) {
            blob.checksum = Some(secure(self.store.folder.join(&blob.name))?);
        }
        for segment in shelf.waiting.iter_mut().filter(|segment| segment.checksum.is_none()) {
            segment.checksum = Some(secure(filing.staging.join(&segment.name))?);
        }
        sync_folder(&filing.staging)
    }

    fn write(&mut self, is_last: bool) -> Result<()> {
        let Some(kafka) = &self.outlets.transactions else {
            return self.store.write(&self.ledger, CommitStage::Committed);
        };
        self.store.write(&self.ledger, CommitStage::Prepared)?;
        kafka.commit(self.ledger.number)?;
        self.store.promote(self.ledger.number)?;
        if is_last { Ok(()) } else { kafka.begin() }
    }

    /// For a start that has nothing to read. The one before may have been killed between its last commit and clearing up.
    pub fn confirm(mut self) -> Result<()> {
        self.record()?;
        self.clear_up();
        Ok(())
    }

    /// Removes the staged files and states that no checkpoint needs. Nothing may be writing them meanwhile.
    fn clear_up(&mut self) {
        self.folder.sweep(&self.ledger.shelf);
        self.store.prune(self.keep, self.ledger.before_change);
    }

    fn record(&self) -> Result<()> {
        let Manifest { model, settings, summary, .. } = &self.ledger;
        self.folder.record(true, json!({"model": model, "settings": settings, "summary": summary, "basis": self.basis}))
    }

    /// For a new folder whose input is of no use. Returns where the rejected rows are.
    pub fn publish_rejects(&mut self) -> Result<Option<PathBuf>> {
        let Some(filing) = self.filing.clone().filter(|_| !self.is_recorded) else { return Ok(None) };
        self.ledger.shelf.waiting.retain(|segment| segment.table == OutputTable::Rejected);
        let due = self.ledger.shelf.take_due(filing.roll_bytes, i64::MAX);
        self.place(due, &filing)?;
        self.folder.publish(&std::mem::take(&mut self.ledger.shelf.moves))?;
        Ok(Some(self.folder.root.join(OutputTable::Rejected.name())))
    }

    /// After a failure, frees the room that uncommitted work takes. It goes by what is on disk.
    pub fn tidy(mut self) {
        if self.store.numbers(CommitStage::Prepared).next().is_none() {
            let latest = self
                .store
                .numbers(CommitStage::Committed)
                .max()
                .map(|number| CheckpointStore::read(&self.store.path(number, CommitStage::Committed)));
            if let Ok(ledger) = latest.unwrap_or_else(|| Ok(Manifest::default())) {
                self.ledger = ledger;
                self.store = CheckpointStore::new(self.store.folder);
                self.store.take_stock(&self.connector.progress);
                self.clear_up();
            }
        }
    }
}
