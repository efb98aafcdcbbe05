//! Opens an output folder: finds the checkpoint that counts, and finishes what it left undone.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::recovery::{Refusal, settle, starting_point};
use super::store::{Stage, verify};
use super::{Keeper, Ledger, Store, damaged};
use crate::error::{Error, Result};
use crate::io::connector::Connector;
use crate::io::time::now;
use crate::io::write::folder::{Folder, staging};
use crate::io::write::outlets::Outlets;
use crate::io::write::shelf::Shelf;
use crate::pipeline::{LONGEST_INTERVAL, Pipeline};

fn unique_name() -> String {
    use std::hash::BuildHasher;
    format!("{:016x}", std::hash::RandomState::new().hash_one((now(), std::process::id())))
}

fn refuse(refusal: Refusal, root: &Path) -> Error {
    let root = root.display();
    Error::failure(match refusal {
        Refusal::Foreign => format!(
            "{root} holds results that this undrift cannot account for: its run.json is missing, damaged or from a newer release. Choose another --out, or replace them with --overwrite."
        ),
        Refusal::Missing => format!(
            "{root} holds results whose checkpoint is no longer in {root}/checkpoints. Restore it, choose another --out, or start again with --overwrite."
        ),
        Refusal::Behind { latest, sent } => format!(
            "{root} ends at checkpoint {latest}, but its run has sent Kafka the rows up to checkpoint {sent}, so this is an older copy of the folder, and going on would send rows twice. Use the latest copy; or accept the repeats, which have the same undrift_id, and go on in another --out with --from-checkpoint {root}/checkpoints/{latest:08}.checkpoint"
        ),
        Refusal::InDoubt(number) => format!(
            "the run in {root} ended amid the Kafka transaction of checkpoint {number}, and only that Kafka can say whether it committed. Run with the same output topics and output.delivery. If it no longer knows, rename the .prepared file in {root}/checkpoints to .checkpoint if the topic has that checkpoint's rows, and else delete it."
        ),
    })
}

impl Keeper {
    /// Removes no results, unless it is to start from another folder's checkpoint.
    pub fn open(pipeline: &Pipeline, root: &Path, inputs: &[PathBuf], connector: &Connector) -> Result<Self> {
        let attempt = unique_name();
        let (folder, store) = (Folder::claim(root, &attempt, inputs)?, Store::new(Store::folder_in(root)));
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
            starting_point(folder.contents(), store.numbers(Stage::Committed).max(), pipeline.output.overwrite);
        let latest = latest.map_err(|refusal| refuse(refusal, root))?;
        if latest.is_none() {
            store.check_names()?;
        }
        // The name of a run that is overwritten stays, so that its open transaction is ended.
        let name = || {
            store
                .numbers(Stage::Committed)
                .max()
                .and_then(|last| Some(Store::read(&store.path(last, Stage::Committed)).ok()?.run))
        };
        let fresh = || Ok(Ledger { run: name().unwrap_or_else(unique_name), begun: now(), ..Ledger::default() });
        let ledger = latest.map_or_else(fresh, |number| Store::read(&store.path(number, Stage::Committed)))?;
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
        let number = settle(latest, self.store.numbers(Stage::Prepared).max(), marker.flatten())
            .map_err(|refusal| refuse(refusal, root))?;
        if number != latest {
            self.ledger = Store::read(&self.store.path(number, Stage::Prepared))?;
            self.store.promote(number)?;
        }
        if self.ledger.has_lost_its_survey() {
            self.survey_again(self.ledger.origin.clone());
            return Ok(());
        }
        let shelf = &self.ledger.shelf;
        if self.folder.file_beyond(shelf).is_some() {
            return Err(refuse(Refusal::Missing, root));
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
        self.ledger = Ledger { run: self.ledger.run.clone(), begun: now(), origin, ..Ledger::default() };
    }

    /// The new folder gets the states, and the rows that the old one had committed but not published.
    fn branch_from(&mut self, path: &Path) -> Result<()> {
        if path.is_dir() || !path.exists() {
            let store = Store::new(
                [Store::folder_in(path), path.to_owned()]
                    .into_iter()
                    .find(|folder| folder.is_dir())
                    .unwrap_or_else(|| path.with_file_name("")),
            );
            let mut kept = Vec::from_iter(
                store
                    .numbers(Stage::Committed)
                    .map(|number| store.path(number, Stage::Committed).display().to_string()),
            );
            kept.sort();
            let there = if kept.is_empty() {
                "They are in the checkpoints folder of a run's results".to_owned()
            } else {
                format!("There are: {}", crate::text::listed(&kept))
            };
            return Err(Error::usage(format!(
                "--from-checkpoint {} is no checkpoint's file. {there}.",
                path.display()
            )));
        }
        let (earlier, source) = (Store::read(path)?, Store::new(path.with_file_name("")));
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
            .try_for_each(|segment| crate::files::copy(&from.join(&segment.name), &to.join(&segment.name)))?;
        let (shelf, origin) = (Shelf { waiting, ..Shelf::default() }, Some(path.display().to_string()));
        let (run, begun) = (self.ledger.run.clone(), self.ledger.begun);
        self.ledger =
            Ledger { run, begun, origin, shelf, before_change: None, webhook: Vec::new(), summary: None, ..earlier };
        Ok(())
    }
}
