//! What the dataflow is fed: the epochs of some [files] or of a [live] stream, and the anchors in the
//! [book]. A feed can say at any moment how far it has got, and go on from there in another process.

mod arrange;
pub mod book;
mod delta;
mod epochs;
pub mod files;
mod fleet_clock;
pub mod inventory;
pub mod live;
mod refusals;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use arrow::array::RecordBatch;

use super::checkpoint::Reading;
use super::conductor::Ending;
use super::parcel::{Order, Parcel, owner};
use super::shared::Shared;
use crate::error::Result;
use crate::halt::locked;
use crate::io::connector::Connector;
use crate::io::records::Rejects;
use crate::io::rejects::{MOST_KINDS, Reject};
use crate::io::time::now;
use crate::io::write::shelf::Segment;
use crate::io::write::sink::Sink;
use crate::io::write::tables::{Table, rejected};
use book::{Book, ByDevice};
use live::StreamRead;

/// What one epoch holds.
pub enum Cue {
    /// After the rows, the devices may be held against this reading of the [fleet's clock](fleet_clock).
    Rows {
        batches: Vec<RecordBatch>,
        roll_call: Option<f64>,
    },
    Anchors(ByDevice),
    ForAll(Order),
}

pub enum Next {
    Cue(Cue),
    Nothing,
    End(Ending),
}

pub trait Feed: Send {
    /// Whatever may take long before the first epoch.
    fn prepare(&mut self, _: &Desk) -> Result<()> {
        Ok(())
    }

    fn next(&mut self, desk: &mut Desk) -> Result<Next>;

    /// Whether a checkpoint would now be of use, and whether stopping now would lose nothing.
    fn may_commit(&self) -> bool;
    fn may_stop(&self) -> bool;

    /// It gives nothing more until there has been a checkpoint.
    fn awaits_commit(&self) -> bool {
        false
    }

    /// For a checkpoint.
    fn reading(&mut self) -> Reading;

    /// A checkpoint now holds this.
    fn acknowledge(&self, _: &StreamRead, _is_last: bool) {}
}

impl Cue {
    pub fn rows(&self) -> usize {
        if let Self::Rows { batches, .. } = self { batches.iter().map(RecordBatch::num_rows).sum() } else { 0 }
    }

    pub fn parcels(self, workers: usize) -> Result<Vec<Parcel>> {
        let told = |(device, notices): (String, _)| Parcel {
            worker: owner(&device, workers),
            order: Order::Anchors(device, notices),
        };
        match self {
            Self::Rows { batches, roll_call } => {
                let mut parcels = Parcel::split(&batches, workers, now())?;
                parcels.extend(roll_call.into_iter().flat_map(|now| Parcel::for_all(&Order::RollCall(now), workers)));
                Ok(parcels)
            }
            Self::Anchors(by_device) => Ok(by_device.into_iter().map(told).collect()),
            Self::ForAll(order) => Ok(Parcel::for_all(&order, workers)),
        }
    }
}

/// What a feed writes in.
pub struct Desk {
    pub book: Book,
    pub rejected: Rejected,
}

impl Desk {
    /// Lists the anchors that their devices could not use.
    pub fn refuse(&mut self, refused: &[(usize, String)]) -> Result<()> {
        self.rejected.list(&self.book.refuse(refused))
    }
}

/// The `rejected` table, or standard error where the run has no folder. Clones share it.
#[derive(Clone)]
pub struct Rejected {
    sink: Option<Arc<Mutex<Sink>>>,
    /// On a stream, whose summary may be months away: the kinds of flaw that have been warned of.
    warned: Option<Arc<Mutex<HashSet<String>>>>,
    connector: Connector,
}

impl Rejected {
    pub fn new(Shared { filing, brief, .. }: &Shared, connector: &Connector) -> Self {
        let sink = filing.clone().map(|filing| Arc::new(Sink::new(Some(filing), "feed").into()));
        Self { sink, warned: brief.is_stream.then(Arc::default), connector: connector.clone() }
    }

    /// For rows of the input.
    pub fn count(&self, source: &str, rows: &[Reject]) -> Result<()> {
        let monitor = &self.connector.monitor;
        [&monitor.rows_in, &monitor.rows_rejected].iter().for_each(|counter| _ = counter.inc_by(rows.len() as u64));
        self.write(source, rows)
    }

    /// For anchors and forecasts.
    pub fn list(&self, rejects: &Rejects) -> Result<()> {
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
            .try_for_each(|sink| locked(sink).write(Table::Rejected, &rejected(source, rows)?))
    }

    pub fn close(&self) -> Result<Vec<Segment>> {
        self.sink.as_ref().map_or(Ok(Vec::new()), |sink| locked(sink).close())
    }
}
