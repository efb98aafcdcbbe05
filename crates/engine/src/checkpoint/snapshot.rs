//! All that a folder has committed at one moment, for a reader who must not disturb a run.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use tempfile::TempDir;

use super::manifest::Manifest;
use super::store::{CheckpointStore, CommitStage};
use crate::metadata::RunMetadata;
use crate::report::DeviceTotals;
use crate::summary::RunSummary;
use undrift_connectors::files::folder::{self, part_number, staging};
use undrift_core::error::{Error, Result};
use undrift_formats::write::tables::{OutputTable, TABLES};

/// A run may publish a staged file just as it is being copied.
const ATTEMPTS: usize = 8;

#[derive(Default, Deserialize)]
struct RecordedRun {
    summary: Option<RunSummary>,
    basis: Option<RunMetadata>,
}

pub struct Snapshot {
    /// Without channels, if nothing has been committed.
    pub basis: RunMetadata,
    /// The counts so far.
    pub summary: Option<RunSummary>,
    pub has_ended: bool,
    /// `None` if the tables have been parted from their checkpoints.
    pub ledger: Option<Manifest>,
    files: [Vec<PathBuf>; TABLES.len()],
    copies: TempDir,
}

impl Snapshot {
    pub fn take(root: &Path) -> Result<Self> {
        let mut attempts = (1..ATTEMPTS).map(|_| Self::attempt(root));
        attempts
            .find(|attempt| !matches!(attempt, Ok((_, false))))
            .unwrap_or_else(|| Self::attempt(root))
            .map(|it| it.0)
    }

    /// In the order in which they were written.
    pub fn files(&self, table: OutputTable) -> &[PathBuf] {
        &self.files[table as usize]
    }

    /// With whether all that the checkpoint names was there.
    fn attempt(root: &Path) -> Result<(Self, bool)> {
        let recorded = folder::committed::<RecordedRun>(root)?;
        let store = CheckpointStore::new(CheckpointStore::folder_in(root));
        let latest = store.numbers(CommitStage::Committed).max().filter(|_| recorded.is_some());
        let ledger = latest.and_then(|number| CheckpointStore::read(&store.path(number, CommitStage::Committed)).ok());
        let RecordedRun { summary, basis } = recorded.unwrap_or_default();
        let last = ledger.as_ref().map_or(summary, |ledger| ledger.summary.clone());
        let mut this = Self {
            has_ended: last.is_some(),
            summary: last.or_else(|| Some(RunSummary::new(ledger.as_ref()?, &DeviceTotals::default(), 0))),
            basis: basis.unwrap_or_default(),
            ledger,
            files: Default::default(),
            copies: tempfile::tempdir().map_err(|cause| Error::writing(&std::env::temp_dir(), cause))?,
        };
        let mut is_whole = latest.is_some() == this.ledger.is_some();
        for table in TABLES.into_iter().filter(|_| !this.basis.channels.is_empty()) {
            let (files, has_all) = this.gather(root, table);
            (this.files[table as usize], is_whole) = (files, is_whole && has_all);
        }
        Ok((this, is_whole))
    }

    /// The tables are published at different times, so only with their staged files do they agree.
    fn gather(&self, root: &Path, table: OutputTable) -> (Vec<PathBuf>, bool) {
        let shelf = self.ledger.as_ref().map(|ledger| &ledger.shelf);
        let copy = |name: &str| {
            let copy = self.copies.path().join(Path::new(name).file_name()?);
            std::fs::copy(staging(root).join(name), &copy).ok().map(|_| copy)
        };
        let moves = shelf.iter().flat_map(|shelf| &shelf.moves).filter(|one| one.table == table);
        let staged =
            Vec::from_iter(moves.filter_map(|one| Some((part_number(one.path.as_ref())?, copy(&one.staged)?))));
        let is_committed = |number: &u64| {
            shelf.is_none_or(|shelf| *number < shelf.parts[table as usize]) && staged.iter().all(|one| one.0 != *number)
        };
        let published = folder::files(root, table).into_iter();
        let mut parts =
            Vec::from_iter(published.filter_map(|path| Some((part_number(&path).filter(is_committed)?, path))));
        parts.extend(staged);
        parts.sort();
        let waiting = shelf.iter().flat_map(|shelf| &shelf.waiting).filter(|segment| segment.table == table);
        let waiting = Vec::from_iter(waiting.map(|segment| copy(&segment.name)));
        let has_all = waiting.iter().all(Option::is_some);
        (parts.into_iter().map(|(_, path)| path).chain(waiting.into_iter().flatten()).collect(), has_all)
    }
}
