//! What the dataflow is fed: the epochs of some [files] or of a [live] stream, and the anchors in the
//! [book]. A feed can say at any moment how far it has got, and go on from there in another process.

pub mod anchor_log;
mod arrange;
mod delta;
mod epochs;
pub mod files;
mod fleet_clock;
pub mod inventory;
pub mod live;
mod reject_rate;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use arrow::array::RecordBatch;

use crate::checkpoint::manifest::InputProgress;
use crate::coordinator::EndReason;
use crate::protocol::{Command, WorkerMessage, owner};
use crate::shared::Shared;
use anchor_log::{AnchorLog, AnchorsByDevice};
use live::StreamProgress;
use undrift_connectors::files::pending::StagedFile;
use undrift_connectors::files::staging::StagingWriter;
use undrift_connectors::records::RejectsByFile;
use undrift_core::error::Result;
use undrift_formats::context::IoContext;
use undrift_formats::rejects::{MOST_KINDS, Reject};
use undrift_formats::time::now;
use undrift_formats::write::tables::{OutputTable, rejected};
use undrift_runtime::halt::locked;

/// What one epoch holds.
pub enum EpochInput {
    /// After the rows, the devices may be held against this reading of the [fleet's clock](fleet_clock).
    Rows {
        batches: Vec<RecordBatch>,
        roll_call: Option<f64>,
    },
    Anchors(AnchorsByDevice),
    ForAll(Command),
}

pub enum FeedPoll {
    Cue(EpochInput),
    Nothing,
    End(EndReason),
}

pub trait Feed: Send {
    /// Whatever may take long before the first epoch.
    fn prepare(&mut self, _: &FeedContext) -> Result<()> {
        Ok(())
    }

    fn next(&mut self, desk: &mut FeedContext) -> Result<FeedPoll>;

    /// Whether a checkpoint would now be of use, and whether stopping now would lose nothing.
    fn may_commit(&self) -> bool;
    fn may_stop(&self) -> bool;

    /// It gives nothing more until there has been a checkpoint.
    fn awaits_commit(&self) -> bool {
        false
    }

    /// For a checkpoint.
    fn reading(&mut self) -> InputProgress;

    /// A checkpoint now holds this.
    fn acknowledge(&self, _: &StreamProgress, _is_last: bool) {}
}

impl EpochInput {
    pub fn rows(&self) -> usize {
        if let Self::Rows { batches, .. } = self { batches.iter().map(RecordBatch::num_rows).sum() } else { 0 }
    }

    pub fn parcels(self, workers: usize) -> Result<Vec<WorkerMessage>> {
        let told = |(device, notices): (String, _)| WorkerMessage {
            worker: owner(&device, workers),
            order: Command::Anchors(device, notices),
        };
        match self {
            Self::Rows { batches, roll_call } => {
                let mut parcels = WorkerMessage::split(&batches, workers, now())?;
                parcels.extend(
                    roll_call.into_iter().flat_map(|now| WorkerMessage::for_all(&Command::RollCall(now), workers)),
                );
                Ok(parcels)
            }
            Self::Anchors(by_device) => Ok(by_device.into_iter().map(told).collect()),
            Self::ForAll(order) => Ok(WorkerMessage::for_all(&order, workers)),
        }
    }
}

/// What a feed writes in.
pub struct FeedContext {
    pub book: AnchorLog,
    pub rejected: RejectWriter,
}

impl FeedContext {
    /// Lists the anchors that their devices could not use.
    pub fn refuse(&mut self, refused: &[(usize, String)]) -> Result<()> {
        self.rejected.list(&self.book.refuse(refused))
    }
}

/// The `rejected` table, or standard error where the run has no folder. Clones share it.
#[derive(Clone)]
pub struct RejectWriter {
    sink: Option<Arc<Mutex<StagingWriter>>>,
    /// On a stream, whose summary may be months away: the kinds of flaw that have been warned of.
    warned: Option<Arc<Mutex<HashSet<String>>>>,
    connector: IoContext,
}

impl RejectWriter {
    pub fn new(Shared { filing, brief, .. }: &Shared, connector: &IoContext) -> Self {
        let sink = filing.clone().map(|filing| Arc::new(StagingWriter::new(Some(filing), "feed").into()));
        Self { sink, warned: brief.is_stream.then(Arc::default), connector: connector.clone() }
    }

    /// For rows of the input.
    pub fn count(&self, source: &str, rows: &[Reject]) -> Result<()> {
        let monitor = &self.connector.monitor;
        [&monitor.rows_in, &monitor.rows_rejected].iter().for_each(|counter| _ = counter.inc_by(rows.len() as u64));
        self.write(source, rows)
    }

    /// For anchors and forecasts.
    pub fn list(&self, rejects: &RejectsByFile) -> Result<()> {
        rejects.iter().try_for_each(|(source, rows)| self.write(source, rows))
    }

    fn write(&self, source: &str, rows: &[Reject]) -> Result<()> {
        let is_news = |row: &&Reject| {
            let is_first =
                |kinds: &mut HashSet<String>| kinds.len() < MOST_KINDS && kinds.insert(row.flaw.kind.clone());
            self.sink.is_none() || self.warned.as_ref().is_some_and(|kinds| is_first(&mut locked(kinds)))
        };
        let more = if self.sink.is_some() { ". Any more like it are only in the rejected table." } else { "" };
        rows.iter().filter(is_news).for_each(|row| {
            self.connector.progress.warn("rejected", &format!("Rejected {}{more}", row.describe(source)))
        });
        self.sink
            .iter()
            .filter(|_| !rows.is_empty())
            .try_for_each(|sink| locked(sink).write(OutputTable::Rejected, &rejected(source, rows)?))
    }

    pub fn close(&self) -> Result<Vec<StagedFile>> {
        self.sink.as_ref().map_or(Ok(Vec::new()), |sink| locked(sink).close())
    }
}
