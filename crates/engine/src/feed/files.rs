//! Finished files as a feed. They are read in the same order by every start, so a position is a
//! count of rows, and a restart passes over that many.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

use super::epochs::{EpochCounter, EpochSizes, Epochs};
use super::fleet_clock::{ClockRules, FleetClock};
use super::inventory::{FileEntry, Inventory};
use super::{EpochInput, Feed, FeedContext, FeedPoll};
use crate::checkpoint::manifest::InputProgress;
use crate::coordinator::EndReason;
use crate::protocol::{Command, SHARDS};
use crate::shared::{Pass, Shared};
use undrift_connectors::files::ordered::{OrderedInput, SharedRowCounts};
use undrift_core::error::Result;
use undrift_formats::rejects::{Reject, RowCounts};
use undrift_runtime::progress::{CORRECTING, Progress};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct FileProgress {
    pub inventory: Inventory,
    pub pass: Pass,
    cutting: EpochCounter,
    /// Of the current files: the rows given in this pass, the rejected ones written, and the shards closed.
    rows: u64,
    rejects: u64,
    closed: u8,
    /// Of the files that are done, and of the current ones.
    tallies: [RowCounts; 2],
    #[serde(default)]
    clock: FleetClock,
}

impl FileProgress {
    pub fn new(pass: Pass) -> Self {
        Self { pass, ..Self::default() }
    }

    pub fn tally(&self) -> RowCounts {
        let mut tally = self.tallies[0].clone();
        tally.add(&self.tallies[1]);
        tally
    }
}

struct OpenInput {
    epochs: Epochs,
    tally: SharedRowCounts,
    rejects: Arc<AtomicU64>,
}

pub struct FileFeed {
    read: FileProgress,
    /// The current files, and then those that the input has gained.
    queue: VecDeque<(Vec<FileEntry>, OrderedInput)>,
    open: Option<OpenInput>,
    /// Some of the current files' rows have been committed.
    is_committed: bool,
    sizes: EpochSizes,
    clock_rules: Option<ClockRules>,
    scratch: PathBuf,
    sort_bytes: usize,
    progress: Progress,
}

impl FileFeed {
    pub fn new(
        read: FileProgress,
        queue: Vec<(Vec<FileEntry>, OrderedInput)>,
        shared: &Shared,
        scratch: PathBuf,
        progress: &Progress,
    ) -> Self {
        let (is_committed, sizes, sort_bytes) =
            (!read.inventory.current.is_empty(), EpochSizes::new(shared), shared.memory.sort_bytes());
        Self {
            read,
            queue: queue.into(),
            open: None,
            is_committed,
            sizes,
            clock_rules: ClockRules::new(shared),
            scratch,
            sort_bytes,
            progress: progress.clone(),
        }
    }

    fn failure(&self) -> Option<String> {
        self.open.as_ref().filter(|_| !self.is_committed)?.tally.get().failure()
    }

    /// After the last shard of a pass. Returns whether there is another over the same files.
    fn end_pass(&mut self) -> bool {
        let (again, read) = (self.read.pass == Pass::Survey, &mut self.read);
        let Some(OpenInput { tally, rejects, .. }) = self.open.take() else { return false };
        (read.rows, read.closed, read.rejects) = (0, 0, if again { rejects.load(Ordering::SeqCst) } else { 0 });
        if again {
            read.clock = FleetClock::default();
            (read.pass, read.cutting, read.tallies[1]) =
                (Pass::Backfill, EpochCounter::default(), RowCounts { accepted: 0, ..tally.get() });
        } else {
            tally.get().failure().inspect(|why| self.progress.warn("rejected", why));
            read.tallies[0].add(&tally.get());
            read.inventory.done.append(&mut read.inventory.current);
            (read.tallies[1], self.is_committed) = Default::default();
            self.queue.pop_front();
        }
        again
    }
}

impl Feed for FileFeed {
    fn prepare(&mut self, desk: &FeedContext) -> Result<()> {
        let Some((entries, source)) = self.queue.front().filter(|_| self.open.is_none()) else { return Ok(()) };
        self.progress.begin(if self.read.pass == Pass::Survey { "Estimating" } else { CORRECTING }, source.rows());
        let (rejects, written, table) = (Arc::new(AtomicU64::new(0)), self.read.rejects, desk.rejected.clone());
        let seen = rejects.clone();
        let reject = move |name: &str, rows: Vec<Reject>| {
            let old = written.saturating_sub(seen.fetch_add(rows.len() as u64, Ordering::SeqCst));
            table.count(name, &rows[rows.len().min(old as usize)..])
        };
        let mut source = source.clone();
        source.earlier_rows =
            self.read.tallies[0].accepted + self.read.tallies[0].rejected + self.read.tallies[0].unselected;
        let (batches, tally) = source.read(&self.scratch, self.sort_bytes, reject)?;
        let epochs = Epochs::after(self.read.rows, batches, self.sizes)?;
        self.progress.advance(self.read.rows as usize);
        (self.read.inventory.current, self.open) = (entries.clone(), Some(OpenInput { epochs, tally, rejects }));
        Ok(())
    }

    fn next(&mut self, desk: &mut FeedContext) -> Result<FeedPoll> {
        self.prepare(desk)?;
        let Some(open) = &mut self.open else { return Ok(FeedPoll::End(EndReason::Finished)) };
        let cue = self.read.clock.cue(open.epochs.take(&mut self.read.cutting)?, self.clock_rules);
        self.read.rows += cue.rows() as u64;
        if cue.rows() > 0 {
            return Ok(FeedPoll::Cue(cue));
        }
        if let Some(why) = self.failure() {
            return Ok(FeedPoll::End(EndReason::Unusable(why)));
        }
        if self.read.closed < SHARDS {
            self.read.closed += 1;
            return Ok(FeedPoll::Cue(EpochInput::ForAll(Command::Close {
                shard: self.read.closed - 1,
                heard_before: i64::MAX,
                listened: None,
            })));
        }
        if self.end_pass() { Ok(FeedPoll::Cue(EpochInput::ForAll(Command::Turn))) } else { self.next(desk) }
    }

    /// An input that is mostly rejected fails as a whole, so none of it is committed while it looks so.
    fn may_commit(&self) -> bool {
        self.failure().is_none()
    }

    fn may_stop(&self) -> bool {
        true
    }

    fn reading(&mut self) -> InputProgress {
        if let Some(open) = &self.open {
            let accepted = if self.read.pass == Pass::Survey { 0 } else { self.read.rows };
            let rejects = self.read.rejects.max(open.rejects.load(Ordering::SeqCst));
            (self.read.rejects, self.is_committed) = (rejects, true);
            self.read.tallies[1] = RowCounts { accepted, rejected: rejects, ..open.tally.get() };
        }
        InputProgress::Files(self.read.clone())
    }
}
