//! The workers of a process, and the loop in which each feeds and steps the dataflow.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use timely::container::CapacityContainerBuilder;
use timely::dataflow::operators::Probe;
use timely::dataflow::{InputHandle, ProbeHandle};
use timely::worker::Worker;

use crate::cluster::Cluster;
use crate::coordinator::{Coordinator, CoordinatorStep};
use crate::operators::connect;
use crate::protocol::WorkerMessage;
use crate::report::WorkerReport;
use crate::shared::Shared;
use crate::state::WorkerState;
use undrift_connectors::outlets::Outlets;
use undrift_core::error::{Error, Result};
use undrift_formats::context::IoContext;
use undrift_runtime::halt::Halt;
use undrift_runtime::monitor::Monitor;

/// An epoch has this many of timely's times. Reports take those after the first, so that a checkpoint
/// does not change how many epochs lie between a lesson and its use.
pub const TICKS: u64 = 4;
/// How long a worker sleeps if nobody wakes it.
const NAP: Duration = Duration::from_millis(20);
/// timely panics when a peer goes away. The cluster's own watch says why, within so long.
const EXPLANATION: Duration = Duration::from_secs(2);

pub struct WorkerContext {
    pub shared: Arc<Shared>,
    pub halt: Halt,
    monitor: Arc<Monitor>,
    /// Both are the first process's. Its workers take turns at conducting.
    pub conductor: Mutex<Option<Coordinator>>,
    pub outlets: Option<Arc<Outlets>>,
    pub reports: Mutex<Vec<WorkerReport>>,
    /// Every time before this one has been given out.
    time: AtomicU64,
    is_over: AtomicBool,
    /// How many epochs wait for each of this process's workers.
    backlogs: Vec<AtomicUsize>,
}

type CommandInput = InputHandle<u64, CapacityContainerBuilder<Vec<WorkerMessage>>>;

impl WorkerContext {
    pub fn new(shared: Arc<Shared>, conductor: Option<Coordinator>, connector: &IoContext) -> Self {
        let (halt, monitor, (reports, time)) = (connector.halt.clone(), connector.monitor.clone(), Default::default());
        let (outlets, is_over) = (conductor.as_ref().and_then(Coordinator::outlets), conductor.is_none().into());
        let backlogs = (0..shared.brief.workers).map(|_| AtomicUsize::new(0)).collect();
        Self { shared, halt, monitor, conductor: conductor.into(), outlets, reports, time, is_over, backlogs }
    }

    pub fn backlog(&self, worker: usize) -> &AtomicUsize {
        &self.backlogs[worker % self.backlogs.len()]
    }

    /// The worker that is furthest behind is the first to see room for more rows, but has the least time to read them.
    fn has_most_time(&self, worker: usize) -> bool {
        let own = self.backlog(worker).load(Ordering::Relaxed);
        self.backlogs.iter().all(|other| other.load(Ordering::Relaxed) >= own)
    }

    /// Returns once the conductor has no more to give and all is done, or at the first failure.
    pub fn execute(self: &Arc<Self>, cluster: Option<&Cluster>) -> Result<()> {
        let stopped =
            |cause: String| Error::failure(format!("the workers could not run: {cause}. Try fewer --workers."));
        let workers = self.shared.brief.workers;
        let (builders, network) = match cluster {
            Some(cluster) => cluster.mesh(workers)?,
            None => timely::CommunicationConfig::Process(workers).try_build().map_err(stopped)?,
        };
        let (job, has_peers) = (self.clone(), cluster.is_some());
        let work = move |worker: &mut Worker| job.work(worker, has_peers);
        let guards = timely::execute::execute_from(builders, network, Default::default(), work).map_err(stopped)?;
        while has_peers && !guards.guards().iter().all(|thread| thread.is_finished()) && !self.halt.has_failed() {
            std::thread::sleep(NAP);
        }
        if has_peers {
            // Its threads may be stuck on a peer's socket, and it would wait for them.
            std::mem::forget(guards);
        } else {
            guards.join().into_iter().try_for_each(|outcome| outcome.map_err(stopped))?;
        }
        self.halt.check()
    }

    fn work(self: &Arc<Self>, worker: &mut Worker, has_peers: bool) {
        let outcome = catch_unwind(AssertUnwindSafe(|| self.drive(worker)));
        if outcome.is_err() && has_peers {
            std::thread::sleep(EXPLANATION);
        }
        self.halt.note(outcome.unwrap_or_else(|panic| Err(Error::from_panic(&*panic))));
        // A worker that has failed must not wait for the others' frontiers.
        worker.installed_dataflows().into_iter().for_each(|dataflow| worker.drop_dataflow(dataflow));
    }

    fn drive(self: &Arc<Self>, worker: &mut Worker) -> Result<()> {
        self.halt.enlist();
        let state = Rc::new(WorkerState::restore(&self.shared, (worker.index(), worker.peers()), &self.monitor)?);
        let (mut input, probe) = (CommandInput::new(), ProbeHandle::new());
        worker.dataflow(|scope| drop(connect(input.to_stream(scope), &state, self).probe_with(&probe)));
        self.monitor.started.store(true, Ordering::Relaxed);
        while !self.is_over.load(Ordering::SeqCst) && !self.halt.has_failed() {
            input.advance_to(self.time.load(Ordering::SeqCst));
            let may_conduct = self.has_most_time(worker.index());
            let pause = if may_conduct { self.conduct(&mut input, &probe, worker.peers())? } else { NAP };
            worker.step_or_park(Some(pause.min(NAP)));
        }
        drop(input);
        while worker.has_dataflows() && !self.halt.has_failed() {
            worker.step_or_park(Some(NAP));
        }
        Ok(())
    }

    /// Takes a turn, unless another worker is having one. Returns how long this one may then sleep.
    fn conduct(&self, input: &mut CommandInput, probe: &ProbeHandle<u64>, workers: usize) -> Result<Duration> {
        let Ok(mut turn) = self.conductor.try_lock() else { return Ok(NAP) };
        let Some(conductor) = turn.as_mut() else { return Ok(NAP) };
        let done_before = probe.with_frontier(|frontier| frontier.first().copied()).unwrap_or(u64::MAX);
        match conductor.step(done_before, &self.reports, workers)? {
            CoordinatorStep::Wait(pause) => return Ok(pause),
            CoordinatorStep::End => self.is_over.store(true, Ordering::SeqCst),
            CoordinatorStep::Give(time, cue) => {
                input.advance_to(time);
                self.time.store(time + 1, Ordering::SeqCst);
                drop(turn);
                // The others may read the next epoch while this one is being split.
                self.halt.wake();
                input.send_batch(&mut cue.parcels(workers)?);
                input.advance_to(self.time.load(Ordering::SeqCst));
                return Ok(Duration::ZERO);
            }
        }
        self.halt.wake();
        Ok(Duration::ZERO)
    }
}
