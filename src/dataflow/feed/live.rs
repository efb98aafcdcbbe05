//! A stream as a feed: an epoch is whatever has come since the last.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use serde::{Deserialize, Serialize};

use super::arrange::{Held, merge_partitions};
use super::epochs::{Cutting, Sizes};
use super::{Cue, Desk, Feed, Next};
use crate::dataflow::checkpoint::Reading;
use crate::dataflow::conductor::Ending;
use crate::dataflow::parcel::{Listened, Order, SHARDS};
use crate::dataflow::shared::Shared;
use crate::error::Result;
use crate::io::anchors::AnchorTopics;
use crate::io::columns::Columns;
use crate::io::connector::Connector;
use crate::io::long::aligner::Aligner;
use crate::io::long::pivot::Pivot;
use crate::io::message::decoder::Decoder;
use crate::io::message::layout::Layout;
use crate::io::message::{Messages, Position, Stream};
use crate::io::normalise::{Selection, normalise};
use crate::io::read::Header;
use crate::io::rejects::Tally;
use crate::io::settings::Counting;
use crate::io::time::now;
use crate::io::zone::Paces;
use crate::progress::CORRECTING;

/// A larger epoch would be no faster, and a stream's rows carry their messages with them.
const MOST_MESSAGES: usize = 8192;
const LEAST_IDLE: Duration = Duration::from_secs(600);
/// One shard is looked at for silent devices at least this often.
const SWEEP: Duration = Duration::from_secs(2);
/// In long form, a device's last row waits for more readings so many milliseconds, and two steps of the grid.
const PATIENCE: i64 = 5000;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StreamRead {
    pub position: Position,
    pub anchors: Position,
    /// The setting that `position` began from.
    pub start: Option<String>,
    /// `None` until the first row has come.
    pub layout: Option<Layout>,
    cutting: Cutting,
    tally: Tally,
    paces: Paces,
    held: Held,
    /// For long form, where the rows that are held back are readings.
    aligner: Option<Aligner>,
}

impl StreamRead {
    /// Rows that are held back are not counted yet.
    pub fn tally(&self) -> Tally {
        let held = if self.aligner.is_some() { 0 } else { self.held.rows() as u64 };
        Tally { accepted: self.tally.accepted - held, ..self.tally.clone() }
    }
}

/// A stream whose layout is known.
pub struct Tap {
    pub header: Header,
    pub stream: Box<dyn Stream>,
    pub layout: Layout,
    pub pivot: Option<Pivot>,
    /// The messages that it was taken from, which have yet to be given.
    pub sample: Option<Messages>,
}

pub struct LiveFeed {
    read: StreamRead,
    tap: Tap,
    anchors: Option<AnchorTopics>,
    /// The anchors that were there at the start have all been given.
    has_anchors: bool,
    decoder: Decoder,
    /// Of the rows as they come.
    columns: Arc<Columns>,
    selection: Selection,
    sizes: Sizes,
    /// When this start began, in milliseconds since 1970, if devices are held against the wall clock.
    listening_since: Option<i64>,
    between_sweeps: Duration,
    /// In milliseconds.
    reorder: i64,
    idle: Duration,
    next_sweep: Instant,
    next_flush: Instant,
    swept: u8,
    /// The shards that have been closed since the stream ended.
    closed: u8,
    connector: Connector,
}

impl LiveFeed {
    pub fn new(
        mut read: StreamRead,
        tap: Tap,
        anchors: Option<AnchorTopics>,
        shared: &Shared,
        connector: &Connector,
    ) -> Result<Self> {
        let (columns, settings) = (shared.schemas.columns.clone(), &connector.stream);
        let gap = shared.setup.cuts.unwrap_or(shared.setup.model.cuts()).gap;
        let gap = Duration::try_from_secs_f64(gap).ok().filter(|_| !columns.clock.is_numeric()).unwrap_or_default();
        let reorder = settings.reorder.as_ref().map_or(Ok(Duration::ZERO), |span| span.duration("stream.reorder"))?;
        read.aligner = read.aligner.or(tap.pivot.as_ref().map(|_| Aligner::default()));
        let idle = settings.idle.as_ref().map_or(Ok(LEAST_IDLE.max(gap)), |span| span.duration("stream.idle"))?;
        // A pause in a count says nothing about seconds.
        let silence = &shared.setup.silence;
        let is_in_seconds = silence.is_set
            || !columns.clock.is_numeric()
            || columns.clock.unit.is_some_and(|unit| unit != Counting::Count);
        let shortest = Duration::try_from_secs_f64(silence.device).map_or(idle, |silence| silence.min(idle));
        Ok(Self {
            listening_since: (is_in_seconds && silence.device.is_finite()).then(now),
            between_sweeps: SWEEP.min(shortest / (2 * u32::from(SHARDS))),
            decoder: Decoder::new(tap.layout.clone(), connector)?,
            selection: Selection::new(&connector.input, &columns)?,
            sizes: Sizes::new(shared),
            reorder: reorder.as_millis() as i64,
            idle,
            next_sweep: Instant::now(),
            swept: 0,
            closed: 0,
            has_anchors: anchors.is_none(),
            connector: connector.clone(),
            columns: tap.pivot.as_ref().map_or(columns, |pivot| pivot.readings.columns.clone()),
            next_flush: Instant::now(),
            read,
            tap,
            anchors,
        })
    }

    /// Rows wait until the anchors from before the start are in.
    fn new_anchors(&mut self, desk: &mut Desk) -> Result<Option<Next>> {
        let Some(topics) = &mut self.anchors else { return Ok(None) };
        let (notices, rejects) = desk.book.enter(topics.poll()?);
        desk.rejected.list(&rejects)?;
        self.has_anchors |= topics.stream.lag() == 0;
        Ok(if notices.is_empty() {
            (!self.has_anchors).then_some(Next::Nothing)
        } else {
            Some(Next::Cue(Cue::Anchors(notices)))
        })
    }

    /// A device counts as silent only up to the moment before which the stream has been read whole.
    fn sweep(&mut self) -> Option<Cue> {
        let complete =
            self.tap.stream.complete_until().filter(|_| !self.idle.is_zero() && Instant::now() >= self.next_sweep)?;
        self.next_sweep = Instant::now() + self.between_sweeps;
        self.swept = (self.swept + 1) % SHARDS;
        let heard_before = complete.saturating_sub(self.idle.as_millis() as i64).saturating_sub(2 * self.reorder);
        let listened =
            self.listening_since.map(|from| Listened { from, until: complete.saturating_sub(2 * self.reorder) });
        Some(Cue::ForAll(Order::Close { shard: self.swept, heard_before, listened }))
    }

    /// `None` if no message has come.
    fn new_rows(&mut self, desk: &Desk) -> Result<Option<RecordBatch>> {
        let mut messages = self.tap.sample.take().unwrap_or_default();
        if messages.is_empty() {
            let most = self.tap.pivot.as_ref().map_or(MOST_MESSAGES, Pivot::most_readings).min(MOST_MESSAGES);
            self.tap.stream.poll(&mut messages, self.read.cutting.rows(self.sizes).min(most))?;
        }
        let (Connector { monitor, .. }, tally) = (&self.connector, &mut self.read.tally);
        monitor.lag.set(self.tap.stream.lag());
        if messages.is_empty() {
            return Ok(None);
        }
        let skipped = tally.skipped;
        let (chunk, header, counts) =
            (self.decoder.decode(messages)?, &self.tap.header, (&mut *tally, &mut self.read.paces));
        let (rows, rejects) = match &self.tap.pivot {
            Some(pivot) => pivot.readings.take(chunk, header, counts)?,
            None => normalise(chunk, header, &self.columns, &self.selection, counts)?,
        };
        [&monitor.rows_in, &monitor.rows_skipped]
            .iter()
            .for_each(|counter| _ = counter.inc_by(tally.skipped - skipped));
        desk.rejected.count(&header.name, &rejects)?;
        self.read.cutting.advance();
        merge_partitions(rows, &self.columns).map(Some)
    }

    /// In long form, the rows that these readings complete; or else those of the devices that have fallen silent.
    fn widened(&mut self, readings: Option<RecordBatch>, has_ended: bool) -> Result<Option<RecordBatch>> {
        let (Some(pivot), Some(aligner)) = (&self.tap.pivot, &mut self.read.aligner) else { return Ok(readings) };
        if let Some(readings) = readings {
            return aligner.add(pivot, &readings, now(), &mut self.read.tally).map(Some);
        }
        let patience =
            pivot.grid.step().map_or(0, |step| (2000.0 * step) as i64).saturating_add(PATIENCE + 2 * self.reorder);
        let complete = self.tap.stream.complete_until().filter(|_| Instant::now() >= self.next_flush);
        let Some(complete) = (has_ended && self.read.held.rows() == 0).then_some(i64::MAX).or(complete) else {
            return Ok(None);
        };
        self.next_flush = Instant::now() + SWEEP / 4;
        let rows = aligner.flush(pivot, complete.saturating_sub(patience), &mut self.read.tally)?;
        Ok((rows.num_rows() > 0).then_some(rows))
    }
}

impl Feed for LiveFeed {
    fn prepare(&mut self, _: &Desk) -> Result<()> {
        self.connector.progress.begin(CORRECTING, None);
        Ok(())
    }

    fn next(&mut self, desk: &mut Desk) -> Result<Next> {
        if let Some(next) = self.new_anchors(desk)?.or_else(|| self.sweep().map(Next::Cue)) {
            return Ok(next);
        }
        let mut rows = self.new_rows(desk)?;
        let (has_read, has_ended) = (rows.is_some(), self.tap.stream.has_ended());
        if self.reorder > 0 || self.read.held.rows() > 0 {
            rows.into_iter().for_each(|rows| self.read.held.add(rows, now()));
            rows = self.read.held.release(now(), if has_ended { 0 } else { self.reorder }, &self.columns)?;
        }
        let rows = self.widened(rows, has_ended)?;
        Ok(match rows {
            _ if has_read || rows.is_some() => {
                // No roll is called: one partition may be read far ahead of another, whose devices are not silent.
                Next::Cue(Cue::Rows { batches: rows.into_iter().collect(), roll_call: None })
            }
            _ if !has_ended || self.read.held.rows() > 0 => Next::Nothing,
            _ if self.closed == SHARDS => Next::End(Ending::Finished),
            _ => {
                self.closed += 1;
                Next::Cue(Cue::ForAll(Order::Close { shard: self.closed - 1, heard_before: i64::MAX, listened: None }))
            }
        })
    }

    fn may_commit(&self) -> bool {
        self.tap.sample.is_none()
    }

    fn may_stop(&self) -> bool {
        !self.has_anchors || self.may_commit() && !self.tap.stream.is_holding()
    }

    fn reading(&mut self) -> Reading {
        if self.tap.sample.is_none() {
            self.read.position = self.tap.stream.position();
        }
        self.anchors.iter().for_each(|topics| self.read.anchors = topics.stream.position());
        Reading::Stream(self.read.clone())
    }

    fn acknowledge(&self, read: &StreamRead, is_last: bool) {
        self.tap.stream.acknowledge(&read.position, is_last);
        self.anchors.iter().for_each(|topics| topics.stream.acknowledge(&read.anchors, is_last));
    }
}
