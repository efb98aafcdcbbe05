//! The loop in which each worker feeds and steps the dataflow.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use timely::container::CapacityContainerBuilder;
use timely::dataflow::operators::Probe;
use timely::dataflow::{InputHandle, ProbeHandle};
use timely::worker::Worker;

use super::devices::{Devices, Pass, Shared};
use super::epochs::Epochs;
use super::intake::Intake;
use super::operators::{State, connect};
use super::parcel::Parcel;
use super::summary::Findings;
use crate::error::{Error, Result};
use crate::io::write::folder::Sink;
use crate::io::write::tables::Table;
use crate::model::Experience;
use crate::progress::Progress;

/// The source runs at most this many epochs ahead of the sinks, which bounds memory.
const EPOCHS_IN_FLIGHT: u64 = 6;
/// How long a worker with nothing to do sleeps before it looks at the source again.
const NAP: Duration = Duration::from_millis(2);

pub struct Job {
    pub shared: Arc<Shared>,
    pub pass: Pass,
    pub epochs: Mutex<Epochs>,
    pub staging: PathBuf,
    pub progress: Progress,
    /// Every epoch before this one has been taken by some worker.
    pub taken: AtomicU64,
    pub exhausted: AtomicBool,
    /// The first error of any worker; it stops them all.
    pub failure: OnceLock<Error>,
}

pub struct Outcome {
    pub findings: Vec<Findings>,
    /// The fleet's, and this worker's devices'.
    pub experience: Experience,
    pub files: Vec<(Table, PathBuf)>,
}

type Input = InputHandle<u64, CapacityContainerBuilder<Vec<Parcel>>>;

impl Job {
    pub fn teaches(&self) -> bool {
        self.shared.setup.teaches && self.pass != Pass::Backfill
    }

    pub fn note<T>(&self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.failure.set(error)).ok()
    }

    pub fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }
}

pub fn work(worker: &mut Worker, job: &Arc<Job>) -> Option<Outcome> {
    let outcome = catch_unwind(AssertUnwindSafe(|| build_and_drive(worker, job)));
    let outcome = job.note(outcome.unwrap_or_else(|panic| Err(Error::from_panic(&*panic))));
    // A worker that has failed must not wait for the others' frontiers.
    worker.installed_dataflows().into_iter().for_each(|dataflow| worker.drop_dataflow(dataflow));
    outcome
}

fn build_and_drive(worker: &mut Worker, job: &Arc<Job>) -> Result<Outcome> {
    let Shared { setup, period, saves, .. } = &*job.shared;
    let state = Rc::new(State {
        devices: RefCell::new(Devices::new(job.shared.clone(), job.pass)),
        intake: RefCell::new(Intake::new(&setup.fleet, period.start)),
        sink: RefCell::new(Sink::new(&job.staging, worker.index())),
        heard_all: false.into(),
    });
    let (mut input, probe) = (Input::new(), ProbeHandle::new());
    worker.dataflow(|scope| drop(connect(input.to_stream(scope), &state, job).probe_with(&probe)));
    feed(worker, input, &probe, job)?;
    worker.step_or_park_while(Some(NAP), || !(job.has_failed() || probe.done() && state.heard_all.get()));
    let (files, mut devices) = (state.sink.borrow_mut().close()?, state.devices.borrow_mut());
    let mut findings = vec![std::mem::take(&mut devices.findings)];
    findings.extend((job.pass != Pass::Survey).then(|| state.intake.borrow().findings()));
    let fleet = if *saves { devices.replica.knowledge.learned() } else { Default::default() };
    Ok(Outcome { findings, files, experience: Experience { fleet, devices: devices.standings.drain(..).collect() } })
}

/// Takes turns with the other workers at reading epochs, until the input ends.
fn feed(worker: &mut Worker, mut input: Input, probe: &ProbeHandle<u64>, job: &Job) -> Result<()> {
    while !job.exhausted.load(Ordering::SeqCst) && !job.has_failed() {
        let next = job.taken.load(Ordering::SeqCst);
        input.advance_to(next);
        let has_room = !probe.less_than(&next.saturating_sub(EPOCHS_IN_FLIGHT - 1));
        let Some(mut epochs) = has_room.then(|| job.epochs.try_lock().ok()).flatten() else {
            worker.step_or_park(Some(NAP));
            continue;
        };
        input.advance_to(epochs.next);
        let rows = epochs.take()?;
        job.taken.store(epochs.next, Ordering::SeqCst);
        job.exhausted.fetch_or(rows.is_empty(), Ordering::SeqCst);
        drop(epochs);
        input.send_batch(&mut Parcel::split(&rows, worker.peers())?);
        input.advance_to(job.taken.load(Ordering::SeqCst));
        worker.step();
    }
    Ok(())
}
