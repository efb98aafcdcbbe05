//! Decides what enters the dataflow next: the feed's next epoch, nothing until there is room, or a
//! checkpoint.
//!
//! For a checkpoint it lets the dataflow drain, and asks each worker for a report. Those and the
//! feed's position are then of one moment. Rows flow again while the commit goes to disk, unless a
//! Kafka transaction has to be committed with it.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::checkpoint::committer::Committer;
use crate::checkpoint::manifest::InputProgress;
use crate::feed::{EpochInput, Feed, FeedContext, FeedPoll};
use crate::pipeline::operation::LONGEST_INTERVAL;
use crate::protocol::{Command, ReportRequest};
use crate::report::{DeviceTotals, WorkerReport};
use crate::worker::TICKS;
use undrift_connectors::outlets::Outlets;
use undrift_core::error::{Error, Result};
use undrift_formats::context::IoContext;
use undrift_runtime::halt::locked;

/// The feed runs at most this many epochs ahead of the sinks, which bounds memory.
const EPOCHS_IN_FLIGHT: usize = 6;
/// An epoch of fewer rows is not followed until it is done, nor within so short a time. Each has its
/// price, here and at the broker, and what comes meanwhile makes the next one.
const FEW_ROWS: usize = 128;
const GATHERING: Duration = Duration::from_millis(2);
/// By default a checkpoint comes after this many times the pause that the last one caused, but no sooner than this.
const WORK_PER_PAUSE: u32 = 200;
const SHORTEST_INTERVAL: Duration = Duration::from_secs(10);
const UNTIL_WOKEN: Duration = Duration::MAX;

pub enum CoordinatorStep {
    Give(u64, EpochInput),
    Wait(Duration),
    End,
}

/// Why the dataflow ends.
#[derive(Clone, PartialEq)]
pub enum EndReason {
    Finished,
    Stopped,
    /// Most of the input was rejected.
    Unusable(String),
    /// A stream cannot be read any further. What it has given is committed, since it may not be there to be read again.
    Broken(String),
    /// A stream has come to reject most of its messages, and no checkpoint may pass them.
    Rejecting(String),
}

enum Phase {
    Flowing,
    Draining,
    Reporting(Instant),
    Over,
}

pub struct Coordinator {
    feed: Box<dyn Feed>,
    desk: FeedContext,
    /// It is away while it commits.
    keeper: Option<Committer>,
    commit: Option<JoinHandle<Committer>>,
    is_transactional: bool,
    /// What must be given before anything else, a checkpoint too.
    urgent: VecDeque<EpochInput>,
    phase: Phase,
    ending: Option<EndReason>,
    /// The last time given out, and each that is not done yet with its rows and when they were read.
    time: u64,
    in_flight: VecDeque<(u64, usize, Instant)>,
    gathering_until: Option<Instant>,
    interval: Option<Duration>,
    next_checkpoint: Instant,
    whole: bool,
    census: DeviceTotals,
    connector: IoContext,
}

/// All that the last checkpoint needs. The keeper is gone only after a panic.
pub struct FinalState {
    pub keeper: Option<Committer>,
    pub feed: Box<dyn Feed>,
    pub ending: Option<EndReason>,
    pub census: DeviceTotals,
}

impl Coordinator {
    pub fn new(
        feed: Box<dyn Feed>,
        desk: FeedContext,
        keeper: Committer,
        urgent: Vec<EpochInput>,
        interval: Option<Duration>,
        connector: &IoContext,
    ) -> Self {
        let (commit, ending, in_flight, whole, census) = Default::default();
        Self {
            time: TICKS * keeper.ledger.epoch,
            is_transactional: keeper.outlets.transactions.is_some(),
            keeper: Some(keeper),
            urgent: urgent.into(),
            phase: Phase::Flowing,
            gathering_until: None,
            next_checkpoint: Instant::now() + interval.unwrap_or(SHORTEST_INTERVAL),
            connector: connector.clone(),
            feed,
            desk,
            commit,
            ending,
            in_flight,
            interval,
            whole,
            census,
        }
    }

    pub fn outlets(&self) -> Option<Arc<Outlets>> {
        self.keeper.as_ref().map(|keeper| keeper.outlets.clone())
    }

    /// Every time before `done_before` has passed the sinks.
    pub fn step(
        &mut self,
        done_before: u64,
        reports: &Mutex<Vec<WorkerReport>>,
        workers: usize,
    ) -> Result<CoordinatorStep> {
        self.retire(done_before);
        self.await_commit()?;
        match self.phase {
            Phase::Flowing => self.flow(),
            Phase::Over => Ok(CoordinatorStep::End),
            _ if !self.in_flight.is_empty() => Ok(CoordinatorStep::Wait(UNTIL_WOKEN)),
            Phase::Draining => {
                let Some(keeper) = &self.keeper else { return Ok(CoordinatorStep::Wait(UNTIL_WOKEN)) };
                (self.whole, self.phase) = (keeper.ledger.needs_compacting(), Phase::Reporting(Instant::now()));
                let request = ReportRequest { whole: self.whole, is_last: self.ending.is_some() };
                Ok(self.give(self.time + 1, EpochInput::ForAll(Command::Report(request))))
            }
            // A process that has failed hands in none, and is about to say why.
            Phase::Reporting(_) if locked(reports).len() < workers => Ok(CoordinatorStep::Wait(UNTIL_WOKEN)),
            Phase::Reporting(since) => {
                self.checkpoint(std::mem::take(&mut locked(reports)))?;
                self.connector.monitor.checkpoint_pause.set(since.elapsed().as_secs_f64());
                let usual = (WORK_PER_PAUSE * since.elapsed()).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL);
                self.next_checkpoint = Instant::now() + self.interval.unwrap_or(usual);
                Ok(CoordinatorStep::Wait(Duration::ZERO))
            }
        }
    }

    fn retire(&mut self, done_before: u64) {
        let IoContext { monitor, progress, .. } = &self.connector;
        while let Some((_, rows, read)) = self.in_flight.pop_front_if(|(time, ..)| *time < done_before) {
            if rows > 0 {
                monitor.latency.0.observe(read.elapsed().as_secs_f64());
                monitor.rows_done.inc_by(rows as u64);
                progress.advance(rows);
            }
        }
    }

    fn give(&mut self, time: u64, cue: EpochInput) -> CoordinatorStep {
        (self.time, self.gathering_until) =
            (time, (1..FEW_ROWS).contains(&cue.rows()).then(|| Instant::now() + GATHERING));
        self.connector.monitor.rows_in.inc_by(cue.rows() as u64);
        self.in_flight.push_back((time, cue.rows(), Instant::now()));
        CoordinatorStep::Give(time, cue)
    }

    fn flow(&mut self) -> Result<CoordinatorStep> {
        let is_drained = self.in_flight.is_empty();
        let has_room = self.in_flight.len() < EPOCHS_IN_FLIGHT
            && self.in_flight.back().is_none_or(|&(_, rows, _)| !(1..FEW_ROWS).contains(&rows));
        if !has_room || self.is_transactional && self.keeper.is_none() {
            return Ok(CoordinatorStep::Wait(UNTIL_WOKEN));
        }
        if let Some(pause) = self.gathering_until.and_then(|until| until.checked_duration_since(Instant::now())) {
            return Ok(CoordinatorStep::Wait(pause));
        }
        let epoch = TICKS * (self.time / TICKS + 1);
        if !self.urgent.is_empty() {
            // The intake starts again at the turn, and must have taken all that came before.
            let next = self.urgent.pop_front_if(|cue| is_drained || !matches!(cue, EpochInput::ForAll(Command::Turn)));
            return Ok(next.map_or(CoordinatorStep::Wait(UNTIL_WOKEN), |cue| self.give(epoch, cue)));
        }
        if self.connector.halt.is_asked() && self.feed.may_stop() {
            return Ok(self.drain(Some(EndReason::Stopped)));
        }
        let is_due = (Instant::now() >= self.next_checkpoint || self.feed.awaits_commit())
            && self.keeper.as_ref().is_some_and(|keeper| keeper.ledger.is_resumable || !keeper.has_folder())
            && self.feed.may_commit();
        // An epoch has room for this report and the last one. A stream that gives nothing gets an empty epoch.
        if is_due && self.time.is_multiple_of(TICKS) {
            return Ok(self.drain(None));
        }
        Ok(match self.feed.next(&mut self.desk)? {
            FeedPoll::Cue(turn @ EpochInput::ForAll(Command::Turn)) => {
                self.urgent.push_back(turn);
                CoordinatorStep::Wait(Duration::ZERO)
            }
            FeedPoll::Cue(cue) => self.give(epoch, cue),
            FeedPoll::Nothing if is_due => self.give(epoch, EpochInput::Rows { batches: Vec::new(), roll_call: None }),
            FeedPoll::Nothing => CoordinatorStep::Wait(UNTIL_WOKEN),
            FeedPoll::End(ending) => self.drain(Some(ending)),
        })
    }

    fn drain(&mut self, ending: Option<EndReason>) -> CoordinatorStep {
        (self.phase, self.ending) = (Phase::Draining, ending);
        CoordinatorStep::Wait(Duration::ZERO)
    }

    fn checkpoint(&mut self, mut reports: Vec<WorkerReport>) -> Result<()> {
        let Some(keeper) = &mut self.keeper else { return Ok(()) };
        reports.sort_by_key(|report| report.worker);
        reports.iter().try_for_each(|report| self.desk.refuse(&report.refused))?;
        let ledger = &mut keeper.ledger;
        ledger.absorb(&mut reports, self.whole, &self.connector.monitor);
        ledger.shelf.waiting.extend(self.desk.rejected.close()?);
        ledger.webhook = keeper.outlets.flush(self.ending.is_some())?;
        (ledger.epoch, ledger.reading, ledger.book) = (self.time / TICKS, self.feed.reading(), self.desk.book.clone());
        self.connector.halt.check()?;
        if self.ending.is_some() {
            self.census = DeviceTotals::total(reports.into_iter().map(|report| report.census));
            self.phase = Phase::Over;
            return Ok(());
        }
        let (Some(mut keeper), halt) = (self.keeper.take(), self.connector.halt.clone()) else { return Ok(()) };
        self.commit = Some(std::thread::spawn(move || {
            halt.note(keeper.commit(false));
            halt.wake();
            keeper
        }));
        self.phase = Phase::Flowing;
        Ok(())
    }

    fn await_commit(&mut self) -> Result<()> {
        if let Some(commit) = self.commit.take_if(|commit| commit.is_finished()) {
            self.keeper = Some(commit.join().map_err(|panic| Error::from_panic(&*panic))?);
            self.connector.halt.check()?;
            if let Some(InputProgress::Stream(stream)) = self.keeper.as_ref().map(|keeper| &keeper.ledger.reading) {
                self.feed.acknowledge(stream, false);
            }
        }
        Ok(())
    }

    /// Once the workers have ended.
    pub fn finish(self) -> FinalState {
        let keeper = self.keeper.or_else(|| self.commit?.join().ok());
        FinalState { keeper, feed: self.feed, ending: self.ending, census: self.census }
    }
}
