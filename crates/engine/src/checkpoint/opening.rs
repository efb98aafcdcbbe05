//! Opens an output folder: finds the checkpoint that counts, and finishes what it left undone.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::committer::Committer;
use super::damaged;
use super::manifest::Manifest;
use super::recovery::{RecoveryRefusal, settle, starting_point};
use super::store::{CheckpointStore, CommitStage, verify};
use crate::pipeline::Pipeline;
use crate::pipeline::operation::LONGEST_INTERVAL;
use undrift_connectors::files::folder::{OutputFolder, staging};
use undrift_connectors::files::pending::PendingFiles;
use undrift_connectors::outlets::Outlets;
use undrift_core::error::{Error, Result};
use undrift_formats::context::IoContext;
use undrift_formats::time::now;

fn unique_name() -> String {
    use std::hash::BuildHasher;
    format!("{:016x}", std::hash::RandomState::new().hash_one((now(), std::process::id())))
}

fn refuse(refusal: RecoveryRefusal, root: &Path) -> Error {
    let root = root.display();
    Error::failure(match refusal {
        RecoveryRefusal::Foreign => format!(
            "{root} holds results that this undrift cannot account for: its run.json is missing, damaged or from a newer release. Choose another --out, or replace them with --overwrite."
        ),
        RecoveryRefusal::Missing => format!(
            "{root} holds results whose checkpoint is no longer in {root}/checkpoints. Restore it, choose another --out, or start again with --overwrite."
        ),
        RecoveryRefusal::Behind { latest, sent } => format!(
            "{root} ends at checkpoint {latest}, but its run has sent Kafka the rows up to checkpoint {sent}, so this is an older copy of the folder, and going on would send rows twice. Use the latest copy; or accept the repeats, which have the same undrift_id, and go on in another --out with --from-checkpoint {root}/checkpoints/{latest:08}.checkpoint"
        ),
        RecoveryRefusal::InDoubt(number) => format!(
            "the run in {root} ended amid the Kafka transaction of checkpoint {number}, and only that Kafka can say whether it committed. Run with the same output topics and output.delivery. If it no longer knows, rename the .prepared file in {root}/checkpoints to .checkpoint if the topic has that checkpoint's rows, and else delete it."
        ),
    })
}

impl Committer {
    /// Removes no results, unless it is to start from another folder's checkpoint.
    pub fn open(pipeline: &Pipeline, root: &Path, inputs: &[PathBuf], connector: &IoContext) -> Result<Self> {
        let attempt = unique_name();
        let (folder, store) =
            (OutputFolder::claim(root, &attempt, inputs)?, CheckpointStore::new(CheckpointStore::folder_in(root)));
        if !folder.is_locked {
            connector.progress.warn(
                "lock",
                &format!(
                    "The file system of {} has no locks, so nothing keeps a second run out of it.",
                    root.display()
                ),
            );
        }
        let latest =
            starting_point(folder.contents(), store.numbers(CommitStage::Committed).max(), pipeline.output.overwrite);
        let latest = latest.map_err(|refusal| refuse(refusal, root))?;
        if latest.is_none() {
            store.check_names()?;
        }
        // The name of a run that is overwritten stays, so that its open transaction is ended.
        let name = || {
            store
                .numbers(CommitStage::Committed)
                .max()
                .and_then(|last| Some(CheckpointStore::read(&store.path(last, CommitStage::Committed)).ok()?.run))
        };
        let fresh = || Ok(Manifest { run: name().unwrap_or_else(unique_name), begun: now(), ..Manifest::default() });
        let ledger =
            latest.map_or_else(fresh, |number| CheckpointStore::read(&store.path(number, CommitStage::Committed)))?;
        let interval = pipeline.checkpoint.interval()?.unwrap_or(LONGEST_INTERVAL);
        let longest = 2 * interval + Duration::from_secs(60);
        let outlets =
            Arc::new(Outlets::connect(&pipeline.output, &pipeline.kafka_output, &ledger.run, longest, connector)?);
        let mut keeper = Self::new(pipeline, (folder, store), ledger, attempt, outlets, connector)?;
        let origin = pipeline
            .checkpoint
            .from
            .as_deref()
            .map(|path| std::path::absolute(path).map_err(|cause| Error::reading(path, cause)));
        match (latest, origin.transpose()?) {
            (Some(_), Some(origin)) if keeper.ledger.origin.as_deref().map(Path::new) != Some(&origin) => {
                return Err(Error::failure(format!(
                    "{} holds results already, and --from-checkpoint starts a new folder. Choose another --out.",
                    root.display()
                )));
            }
            (Some(latest), _) => keeper.recover(latest)?,
            (None, Some(origin)) => keeper.branch_from(&origin)?,
            (None, None) => {}
        }
        Ok(keeper)
    }

    fn recover(&mut self, latest: u64) -> Result<()> {
        let (root, marker) =
            (&self.folder.root, self.outlets.transactions.as_ref().map(|kafka| kafka.committed()).transpose()?);
        let number = settle(latest, self.store.numbers(CommitStage::Prepared).max(), marker.flatten())
            .map_err(|refusal| refuse(refusal, root))?;
        if number != latest {
            self.ledger = CheckpointStore::read(&self.store.path(number, CommitStage::Prepared))?;
            self.store.promote(number)?;
        }
        if self.ledger.has_lost_its_survey() {
            self.survey_again(self.ledger.origin.clone());
            return Ok(());
        }
        let shelf = &self.ledger.shelf;
        if self.folder.file_beyond(shelf).is_some() {
            return Err(refuse(RecoveryRefusal::Missing, root));
        }
        self.folder.publish(&shelf.moves)?;
        shelf.waiting.iter().try_for_each(|segment| verify(&staging(root).join(&segment.name), segment.checksum))?;
        self.store.verify(&self.ledger)?;
        self.store.take_stock(&self.connector.progress);
        self.is_recorded = true;
        Ok(())
    }

    /// Starts as `--overwrite` does. Hindsight's first pass has written no results, so none are lost.
    fn survey_again(&mut self, origin: Option<String>) {
        self.connector.progress.inform(
            "estimator",
            "The checkpoint is from a release with another estimator, so hindsight starts its first pass again.",
        );
        self.ledger = Manifest { run: self.ledger.run.clone(), begun: now(), origin, ..Manifest::default() };
    }

    /// The new folder gets the states, and the rows that the old one had committed but not published.
    fn branch_from(&mut self, path: &Path) -> Result<()> {
        if path.is_dir() || !path.exists() {
            let store = CheckpointStore::new(
                [CheckpointStore::folder_in(path), path.to_owned()]
                    .into_iter()
                    .find(|folder| folder.is_dir())
                    .unwrap_or_else(|| path.with_file_name("")),
            );
            let mut kept = Vec::from_iter(
                store
                    .numbers(CommitStage::Committed)
                    .map(|number| store.path(number, CommitStage::Committed).display().to_string()),
            );
            kept.sort();
            let there = if kept.is_empty() {
                "They are in the checkpoints folder of a run's results".to_owned()
            } else {
                format!("There are: {}", undrift_core::text::listed(&kept))
            };
            return Err(Error::usage(format!(
                "--from-checkpoint {} is no checkpoint's file. {there}.",
                path.display()
            )));
        }
        let (earlier, source) = (CheckpointStore::read(path)?, CheckpointStore::new(path.with_file_name("")));
        if source.folder.canonicalize().ok() == self.store.folder.canonicalize().ok() {
            return Err(Error::usage(
                "--from-checkpoint starts a new folder, and this is the checkpoint's own. Choose another --out.",
            ));
        }
        if !earlier.is_resumable {
            return Err(damaged(path, "it was made with checkpoint.enabled=false, and holds no state"));
        }
        if earlier.has_lost_its_survey() {
            self.survey_again(Some(path.display().to_string()));
            return Ok(());
        }
        source.verify(&earlier)?;
        self.begin()?;
        self.store.fetch(&earlier, &source)?;
        let (from, to) = (staging(source.folder.parent().unwrap_or(path)), staging(&self.folder.root));
        let mut waiting = earlier.shelf.waiting.clone();
        // One that is gone has been published since.
        waiting.retain(|segment| from.join(&segment.name).exists());
        waiting.iter().try_for_each(|segment| verify(&from.join(&segment.name), segment.checksum))?;
        waiting
            .iter()
            .try_for_each(|segment| undrift_core::files::copy(&from.join(&segment.name), &to.join(&segment.name)))?;
        let (shelf, origin) = (PendingFiles { waiting, ..PendingFiles::default() }, Some(path.display().to_string()));
        let (run, begun) = (self.ledger.run.clone(), self.ledger.begun);
        self.ledger =
            Manifest { run, begun, origin, shelf, before_change: None, webhook: Vec::new(), summary: None, ..earlier };
        Ok(())
    }
}
