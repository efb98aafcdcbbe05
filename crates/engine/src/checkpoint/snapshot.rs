//! All that a folder has committed at one moment, for a reader who must not disturb a run.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use tempfile::TempDir;

use super::manifest::Manifest;
use super::store::CheckpointStore;
use crate::metadata::RunMetadata;
use crate::report::DeviceTotals;
use crate::summary::RunSummary;
use undrift_connectors::files::folder::{self, part_number, staging};
use undrift_core::error::Result;
use undrift_formats::read::local::no_room;
use undrift_formats::write::tables::{OutputTable, TABLES};

/// A run may publish a staged file just as it is being copied.
const ATTEMPTS: usize = 8;

#[derive(Default, Deserialize)]
struct RecordedRun {
    summary: Option<RunSummary>,
    basis: Option<RunMetadata>,
}

pub struct Snapshot {
    /// It has no channels if nothing has been committed.
    pub metadata: RunMetadata,
    /// The counts so far.
    pub summary: Option<RunSummary>,
    pub has_ended: bool,
    /// `None` if the tables have been parted from their checkpoints.
    pub manifest: Option<Manifest>,
    files: [Vec<PathBuf>; TABLES.len()],
    copies: TempDir,
    /// Whether every file that the checkpoint names was found.
    is_whole: bool,
}

impl Snapshot {
    pub fn take(root: &Path) -> Result<Self> {
        for _ in 1..ATTEMPTS {
            let snapshot = Self::attempt(root)?;
            if snapshot.is_whole {
                return Ok(snapshot);
            }
        }
        Self::attempt(root)
    }

    /// The table's files, in the order in which they were written.
    pub fn files(&self, table: OutputTable) -> &[PathBuf] {
        &self.files[table as usize]
    }

    fn attempt(root: &Path) -> Result<Self> {
        let recorded = folder::committed::<RecordedRun>(root)?;
        let store = CheckpointStore::of_run(root);
        let latest = if recorded.is_some() { store.latest() } else { None };
        let manifest = latest.and_then(|number| store.committed(number).ok());
        let RecordedRun { summary, basis } = recorded.unwrap_or_default();
        let last = manifest.as_ref().map_or(summary, |manifest| manifest.summary.clone());
        let mut this = Self {
            has_ended: last.is_some(),
            is_whole: latest.is_some() == manifest.is_some(),
            summary: last.or_else(|| Some(manifest.as_ref()?.summarise(&DeviceTotals::default(), 0))),
            metadata: basis.unwrap_or_default(),
            manifest,
            files: Default::default(),
            copies: tempfile::tempdir().map_err(no_room)?,
        };
        if !this.metadata.channels.is_empty() {
            TABLES.into_iter().for_each(|table| this.gather(root, table));
        }
        Ok(this)
    }

    /// The tables are published at different times, so only with their staged files do they agree.
    fn gather(&mut self, root: &Path, table: OutputTable) {
        let pending = self.manifest.as_ref().map(|manifest| &manifest.pending);
        let copy = |name: &str| {
            let copy = self.copies.path().join(Path::new(name).file_name()?);
            std::fs::copy(staging(root).join(name), &copy).ok().map(|_| copy)
        };
        let moves = pending.iter().flat_map(|pending| &pending.moves).filter(|one| one.table == table);
        let staged =
            Vec::from_iter(moves.filter_map(|one| Some((part_number(one.path.as_ref())?, copy(&one.staged)?))));
        let is_committed = |number: &u64| {
            pending.is_none_or(|pending| *number < pending.parts[table as usize])
                && staged.iter().all(|one| one.0 != *number)
        };
        let published = folder::files(root, table).into_iter();
        let mut parts =
            Vec::from_iter(published.filter_map(|path| Some((part_number(&path).filter(is_committed)?, path))));
        parts.extend(staged);
        parts.sort();
        let waiting = pending.iter().flat_map(|pending| &pending.waiting).filter(|file| file.table == table);
        let waiting = Vec::from_iter(waiting.map(|file| copy(&file.name)));
        self.is_whole &= waiting.iter().all(Option::is_some);
        self.files[table as usize] =
            parts.into_iter().map(|(_, path)| path).chain(waiting.into_iter().flatten()).collect();
    }
}
