//! A stream as a feed: an epoch is whatever has come since the last.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use serde::{Deserialize, Serialize};

use super::arrange::{ReorderBuffer, merge_partitions};
use super::epochs::{EpochCounter, EpochSizes};
use super::reject_rate::{BatchMessages, RejectRateMonitor};
use super::{EpochInput, Feed, FeedContext, FeedPoll};
use crate::checkpoint::manifest::InputProgress;
use crate::coordinator::EndReason;
use crate::protocol::{Command, ListeningPeriod, SHARDS};
use crate::shared::Shared;
use undrift_connectors::anchors::topic::AnchorTopics;
use undrift_core::error::Result;
use undrift_formats::columns::Columns;
use undrift_formats::context::IoContext;
use undrift_formats::header::Header;
use undrift_formats::long::aligner::Aligner;
use undrift_formats::long::pivot::Pivot;
use undrift_formats::message::decoder::Decoder;
use undrift_formats::message::layout::StreamLayout;
use undrift_formats::message::{Messages, Stream, StreamPosition};
use undrift_formats::normalise::{Selection, normalise};
use undrift_formats::rejects::{Reject, RowCounts};
use undrift_formats::settings::input::TimeUnitSetting;
use undrift_formats::time::now;
use undrift_formats::zone::LastSteps;
use undrift_runtime::progress::CORRECTING;

/// A larger epoch would be no faster, and a stream's rows carry their messages with them.
const MOST_MESSAGES: usize = 8192;
const LEAST_IDLE: Duration = Duration::from_secs(600);
/// One shard is looked at for silent devices at least this often.
const SWEEP: Duration = Duration::from_secs(2);
/// In long form, a device's last row waits for more readings so many milliseconds, and two steps of the grid.
const PATIENCE: i64 = 5000;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StreamProgress {
    pub position: StreamPosition,
    pub anchors: StreamPosition,
    /// The setting that `position` began from.
    pub start: Option<String>,
    /// `None` until the first row has come.
    pub layout: Option<StreamLayout>,
    cutting: EpochCounter,
    tally: RowCounts,
    paces: LastSteps,
    held: ReorderBuffer,
    /// For long form, where the rows that are held back are readings.
    aligner: Option<Aligner>,
    /// See [`RejectRateMonitor::excess`].
    #[serde(default)]
    excess_rejected: u32,
}

impl StreamProgress {
    /// Rows that are held back are not counted yet.
    pub fn tally(&self) -> RowCounts {
        let held = if self.aligner.is_some() { 0 } else { self.held.rows() as u64 };
        RowCounts { accepted: self.tally.accepted - held, ..self.tally.clone() }
    }
}

/// A stream whose layout is known.
pub struct OpenStream {
    pub header: Header,
    pub stream: Box<dyn Stream>,
    pub layout: StreamLayout,
    pub pivot: Option<Pivot>,
    /// The messages that it was taken from, which have yet to be given.
    pub sample: Option<Messages>,
}

/// The rows of some messages, which the stream's state does not count yet.
struct DecodedBatch {
    rows: RecordBatch,
    rejects: Vec<Reject>,
    tally: RowCounts,
}

/// The batch with which the stream began to fail. It waits until all before it has been committed.
struct WithheldBatch {
    batch: DecodedBatch,
    is_free: bool,
}

pub struct LiveFeed {
    read: StreamProgress,
    tap: OpenStream,
    anchors: Option<AnchorTopics>,
    /// The anchors that were there at the start have all been given.
    has_anchors: bool,
    decoder: Decoder,
    refusals: RejectRateMonitor,
    withheld: Option<WithheldBatch>,
    /// Why the stream cannot be read any further.
    breakage: Option<String>,
    /// Of standard input, in the last checkpoint.
    lines_committed: i64,
    /// Of the rows as they come.
    columns: Arc<Columns>,
    selection: Selection,
    sizes: EpochSizes,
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
    connector: IoContext,
}

impl LiveFeed {
    pub fn new(
        mut read: StreamProgress,
        tap: OpenStream,
        anchors: Option<AnchorTopics>,
        shared: &Shared,
        connector: &IoContext,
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
            || columns.clock.unit.is_some_and(|unit| unit != TimeUnitSetting::Count);
        let shortest = Duration::try_from_secs_f64(silence.device).map_or(idle, |silence| silence.min(idle));
        Ok(Self {
            listening_since: (is_in_seconds && silence.device.is_finite()).then(now),
            between_sweeps: SWEEP.min(shortest / (2 * u32::from(SHARDS))),
            decoder: Decoder::live(tap.layout.clone(), columns.roles.episode.as_ref(), connector)?,
            refusals: RejectRateMonitor::new(read.excess_rejected),
            withheld: None,
            breakage: None,
            lines_committed: 0,
            selection: Selection::new(&connector.input, &columns)?,
            sizes: EpochSizes::new(shared),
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
    fn new_anchors(&mut self, desk: &mut FeedContext) -> Result<Option<FeedPoll>> {
        let Some(topics) = &mut self.anchors else { return Ok(None) };
        let (notices, rejects) = desk.book.enter(topics.poll()?);
        desk.rejected.list(&rejects)?;
        self.has_anchors |= topics.stream.lag() == 0;
        Ok(if notices.is_empty() {
            (!self.has_anchors).then_some(FeedPoll::Nothing)
        } else {
            Some(FeedPoll::Cue(EpochInput::Anchors(notices)))
        })
    }

    /// A device counts as silent only up to the moment before which the stream has been read whole.
    fn sweep(&mut self) -> Option<EpochInput> {
        let complete =
            self.tap.stream.complete_until().filter(|_| !self.idle.is_zero() && Instant::now() >= self.next_sweep)?;
        self.next_sweep = Instant::now() + self.between_sweeps;
        self.swept = (self.swept + 1) % SHARDS;
        let heard_before = complete.saturating_sub(self.idle.as_millis() as i64).saturating_sub(2 * self.reorder);
        let listened =
            self.listening_since.map(|from| ListeningPeriod { from, until: complete.saturating_sub(2 * self.reorder) });
        Some(EpochInput::ForAll(Command::Close { shard: self.swept, heard_before, listened }))
    }

    /// An error of a stream that fails cleanly is kept until its rows have been committed.
    fn new_messages(&mut self) -> Result<Messages> {
        let mut messages = self.tap.sample.take().unwrap_or_default();
        if messages.is_empty() {
            self.read.position = self.tap.stream.position();
            let most = self.tap.pivot.as_ref().map_or(MOST_MESSAGES, Pivot::most_readings).min(MOST_MESSAGES);
            if let Err(error) = self.tap.stream.poll(&mut messages, self.read.cutting.rows(self.sizes).min(most)) {
                if !self.tap.stream.fails_cleanly() || self.connector.halt.is_asked() {
                    return Err(error);
                }
                self.breakage = Some(error.to_string());
            }
        }
        Ok(messages)
    }

    /// `None` if no message has come, or if their batch is withheld.
    fn new_batch(&mut self) -> Result<Option<DecodedBatch>> {
        if let Some(withheld) = self.withheld.take() {
            return Ok(Some(withheld.batch));
        }
        let messages = self.new_messages()?;
        if messages.is_empty() {
            return Ok(None);
        }
        let chunk = self.decoder.decode(messages)?;
        let roll = BatchMessages::of(&chunk);
        let header = &self.tap.header;
        let mut tally = RowCounts::default();
        let counts = (&mut tally, &mut self.read.paces);
        let (rows, rejects) = match &self.tap.pivot {
            Some(pivot) => pivot.readings.take(chunk, header, counts)?,
            None => normalise(chunk, header, &self.columns, &self.selection, counts)?,
        };
        let was_failing = self.refusals.is_failing();
        if !self.connector.stream.skip_rejected {
            self.refusals.count(&roll, &rejects, &header.name);
        }
        let batch = DecodedBatch { rows, rejects, tally };
        if self.refusals.is_failing() && !was_failing {
            self.withheld = Some(WithheldBatch { batch, is_free: false });
            return Ok(None);
        }
        Ok(Some(batch))
    }

    fn new_rows(&mut self, desk: &FeedContext) -> Result<Option<RecordBatch>> {
        let Some(DecodedBatch { rows, rejects, mut tally }) = self.new_batch()? else { return Ok(None) };
        // Counted one by one, the words that are told apart stay few however long the stream runs.
        for (word, count) in std::mem::take(&mut tally.missing) {
            (0..count).for_each(|_| self.read.tally.count_missing(&word));
        }
        self.read.tally.add(&tally);
        self.read.excess_rejected = self.refusals.excess;
        self.connector.monitor.rows_in.inc_by(tally.skipped);
        self.connector.monitor.rows_skipped.inc_by(tally.skipped);
        desk.rejected.count(&self.tap.header.name, &rejects)?;
        self.read.cutting.advance();
        merge_partitions(rows, &self.columns).map(Some)
    }

    /// Why the stream must stop, if it must.
    fn failure(&self) -> Option<EndReason> {
        if self.withheld.is_some() {
            return None;
        }
        let stream = &self.tap.stream;
        let is_last = stream.has_ended() || self.breakage.is_some() || self.connector.halt.is_asked();
        let Some(reasons) = self.refusals.verdict(stream.lag() > 0, is_last) else {
            return self.breakage.clone().map(EndReason::Broken);
        };
        let again = if stream.fails_cleanly() {
            "the same command reads them again".to_owned()
        } else {
            format!("send the lines after line {} again", self.lines_committed)
        };
        Some(EndReason::Rejecting(format!(
            "most messages of {} are now rejected: {reasons}. The run has stopped before them. Mend their producer, or say where their fields are with stream.fields or stream.path, and {again}. To pass over them, set stream.skip_rejected=true.",
            self.tap.header.name
        )))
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
    fn prepare(&mut self, _: &FeedContext) -> Result<()> {
        self.connector.progress.begin(CORRECTING, None);
        Ok(())
    }

    fn next(&mut self, desk: &mut FeedContext) -> Result<FeedPoll> {
        if self.awaits_commit() {
            return Ok(FeedPoll::Nothing);
        }
        if let Some(ending) = self.failure() {
            return Ok(FeedPoll::End(ending));
        }
        if let Some(next) = self.new_anchors(desk)?.or_else(|| self.sweep().map(FeedPoll::Cue)) {
            return Ok(next);
        }
        let mut rows = self.new_rows(desk)?;
        if self.awaits_commit() || self.breakage.is_some() {
            // An empty epoch, so that the next step comes at once.
            return Ok(FeedPoll::Cue(EpochInput::Rows { batches: Vec::new(), roll_call: None }));
        }
        let (has_read, has_ended) = (rows.is_some(), self.tap.stream.has_ended());
        if self.reorder > 0 || self.read.held.rows() > 0 {
            rows.into_iter().for_each(|rows| self.read.held.add(rows, now()));
            rows = self.read.held.release(now(), if has_ended { 0 } else { self.reorder }, &self.columns)?;
        }
        let rows = self.widened(rows, has_ended)?;
        Ok(match rows {
            _ if has_read || rows.is_some() => {
                // No roll is called: one partition may be read far ahead of another, whose devices are not silent.
                FeedPoll::Cue(EpochInput::Rows { batches: rows.into_iter().collect(), roll_call: None })
            }
            _ if !has_ended || self.read.held.rows() > 0 || self.refusals.is_failing() => FeedPoll::Nothing,
            _ if self.closed == SHARDS => FeedPoll::End(EndReason::Finished),
            _ => {
                self.closed += 1;
                FeedPoll::Cue(EpochInput::ForAll(Command::Close {
                    shard: self.closed - 1,
                    heard_before: i64::MAX,
                    listened: None,
                }))
            }
        })
    }

    fn may_commit(&self) -> bool {
        self.tap.sample.is_none() && (!self.refusals.is_failing() || self.awaits_commit())
    }

    fn may_stop(&self) -> bool {
        let has_given_all = self.tap.sample.is_none() && !self.tap.stream.is_holding();
        !self.has_anchors || has_given_all && !self.refusals.is_failing()
    }

    fn awaits_commit(&self) -> bool {
        self.withheld.as_ref().is_some_and(|withheld| !withheld.is_free)
    }

    fn reading(&mut self) -> InputProgress {
        match &mut self.withheld {
            // The position stays that from before its messages.
            Some(withheld) => withheld.is_free = true,
            None if self.tap.sample.is_none() => self.read.position = self.tap.stream.position(),
            None => {}
        }
        self.lines_committed = self.read.position.lines.as_ref().map_or(0, |lines| lines.count);
        self.anchors.iter().for_each(|topics| self.read.anchors = topics.stream.position());
        InputProgress::Stream(self.read.clone())
    }

    fn acknowledge(&self, read: &StreamProgress, is_last: bool) {
        self.tap.stream.acknowledge(&read.position, is_last);
        self.anchors.iter().for_each(|topics| topics.stream.acknowledge(&read.anchors, is_last));
    }
}
