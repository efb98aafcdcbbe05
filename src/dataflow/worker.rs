//! The dataflow itself, and the loop in which each worker feeds and steps it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use arrow::array::RecordBatch;
use timely::container::CapacityContainerBuilder;
use timely::dataflow::channels::pact::{Exchange, Pipeline};
use timely::dataflow::operators::{Operator, Probe};
use timely::dataflow::{InputHandle, ProbeHandle, Stream};
use timely::worker::Worker;

use super::epochs::Epochs;
use super::keyed::{Devices, Shared};
use super::parcel::Parcel;
use super::summary::Findings;
use crate::error::{Error, Result};
use crate::io::write::folder::Sink;
use crate::io::write::tables::Table;
use crate::progress::Progress;

/// The source runs at most this many epochs ahead of the sinks, which bounds memory.
const EPOCHS_IN_FLIGHT: u64 = 6;
/// How long a worker with nothing to do sleeps before it looks at the source again.
const NAP: Duration = Duration::from_millis(2);

pub struct Job {
    pub shared: Arc<Shared>,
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
    pub findings: Findings,
    pub files: Vec<(Table, PathBuf)>,
}

type Parcels<'scope> = Stream<'scope, u64, Vec<Parcel>>;
type Tables<'scope> = Stream<'scope, u64, Vec<(Table, RecordBatch)>>;
type Input = InputHandle<u64, CapacityContainerBuilder<Vec<Parcel>>>;

impl Job {
    fn note<T>(&self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.failure.set(error)).ok()
    }

    fn has_failed(&self) -> bool {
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
    let devices = Rc::new(RefCell::new(Devices::new(job.shared.clone())));
    let sink = Rc::new(RefCell::new(Sink::new(&job.staging, worker.index())));
    let (mut input, probe) = (Input::new(), ProbeHandle::new());
    worker.dataflow(|scope| {
        let parcels = input.to_stream(scope);
        let tables = estimate(parcels, devices.clone(), job.clone());
        write(tables, sink.clone(), job.clone()).probe_with(&probe);
    });
    feed(worker, input, &probe, job)?;
    worker.step_or_park_while(Some(NAP), || !probe.done() && !job.has_failed());
    let files = sink.borrow_mut().close()?;
    Ok(Outcome { findings: devices.borrow().findings.clone(), files })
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

/// Exchanges parcels, and gives each epoch's to the devices once no earlier one can come.
fn estimate<'scope>(parcels: Parcels<'scope>, devices: Rc<RefCell<Devices>>, job: Arc<Job>) -> Tables<'scope> {
    let scope = parcels.scope();
    let by_device = Exchange::new(|parcel: &Parcel| parcel.worker as u64);
    parcels.unary_frontier(by_device, "Devices", move |capability, info| {
        let again = scope.activator_for(info.address);
        let mut capability = Some(capability);
        let mut waiting: BTreeMap<u64, Vec<Parcel>> = BTreeMap::new();
        move |(input, frontier), output| {
            input.for_each_stamp(|time, parcels| {
                waiting.entry(time.least().copied().unwrap_or(0)).or_default().extend(parcels.flat_map(std::mem::take));
            });
            let Some(held) = &mut capability else { return };
            let earliest = waiting.keys().next().into_iter().chain(frontier.frontier().iter()).min().copied();
            earliest.inspect(|epoch| held.downgrade(epoch));
            let mut session = output.session(held);
            let mut emit = |table: Table, batch: RecordBatch| session.give((table, batch));
            // One step at a time, so that the sink and the source get their turns.
            let more = match waiting.first_entry().filter(|ready| !frontier.less_equal(ready.key())) {
                Some(ready) => ready
                    .remove()
                    .into_iter()
                    .try_for_each(|parcel| devices.borrow_mut().process(parcel, &mut emit))
                    .map(|()| true),
                None if earliest.is_none() && !job.has_failed() => devices.borrow_mut().close_some(&mut emit),
                None => Ok(false),
            };
            drop(session);
            if job.note(more) == Some(true) {
                again.activate();
            } else if earliest.is_none() {
                capability = None;
            }
        }
    })
}

fn write<'scope>(tables: Tables<'scope>, sink: Rc<RefCell<Sink>>, job: Arc<Job>) -> Stream<'scope, u64, Vec<()>> {
    tables.unary::<CapacityContainerBuilder<Vec<()>>, _, _, _>(Pipeline, "Sink", move |_, _| {
        move |input, _| {
            input.for_each(|_, tables| {
                for (table, batch) in tables.drain(..) {
                    job.note(sink.borrow_mut().write(table, &batch));
                    job.progress.advance(if table == Table::Corrected { batch.num_rows() } else { 0 });
                }
            });
        }
    })
}
