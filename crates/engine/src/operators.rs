//! The dataflow's operators, and how they are joined.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use timely::container::CapacityContainerBuilder;
use timely::dataflow::Stream;
use timely::dataflow::channels::pact::{Exchange, Pipeline};
use timely::dataflow::operators::vec::Broadcast;
use timely::dataflow::operators::{Concat, ConnectLoop, Feedback, OkErr, Operator};

use crate::aggregator::DeviceUpdate;
use crate::devices::{DeviceOutput, TableBatch};
use crate::fleet::{self, FleetUpdate, LAG};
use crate::protocol::{Command, WorkerMessage};
use crate::report::WorkerReport;
use crate::shared::Pass;
use crate::state::WorkerState;
use crate::worker::{TICKS, WorkerContext};
use undrift_core::forecast::window::SumChange;
use undrift_formats::write::tables::OutputTable;
use undrift_runtime::halt::locked;

pub type EpochStream<'scope, Record> = Stream<'scope, u64, Vec<Record>>;
pub type NoOutput = CapacityContainerBuilder<Vec<()>>;

/// The whole pipeline. The stream that it returns is empty, and shows how far the sinks have got.
pub fn connect<'scope>(
    parcels: EpochStream<'scope, WorkerMessage>,
    state: &Rc<WorkerState>,
    job: &Arc<WorkerContext>,
) -> EpochStream<'scope, ()> {
    let (back, news) = parcels.scope().feedback(TICKS * LAG);
    let (tables, told): (EpochStream<'scope, TableBatch>, EpochStream<'scope, DeviceInput>) =
        estimate(parcels, news, state.clone(), job.clone()).ok_err(|output| match output {
            DeviceOutput::Written(written) => Ok(written),
            DeviceOutput::Bulletin(bulletin) => Err(Ok(bulletin)),
            DeviceOutput::Report(report) => Err(Err(report)),
        });
    let (alarms, taught): (EpochStream<'scope, TableBatch>, EpochStream<'scope, AggregatorOutput>) =
        gather(told, state.clone(), job.clone()).ok_err(|gathered| gathered);
    let (changes, scores): (_, EpochStream<'scope, (u64, FleetUpdate)>) = taught.ok_err(|taught| taught);
    fleet::sums(changes).concat(scores).broadcast().connect_loop(back);
    let tables = alarms.concat(tables);
    let passed_on = crate::outgoing::connect(&tables, job);
    passed_on.into_iter().fold(write(tables, state.clone(), job.clone()), Concat::concat)
}

/// Exchanges parcels, and carries out each time's once no earlier one can come and the fleet's news
/// for it is in.
fn estimate<'scope>(
    parcels: EpochStream<'scope, WorkerMessage>,
    news: EpochStream<'scope, (u64, FleetUpdate)>,
    state: Rc<WorkerState>,
    job: Arc<WorkerContext>,
) -> EpochStream<'scope, DeviceOutput> {
    let scope = parcels.scope();
    let by_device = Exchange::new(|parcel: &WorkerMessage| parcel.worker as u64);
    parcels.binary_frontier(news, by_device, Pipeline, "Devices", move |capability, info| {
        let (again, worker) = (scope.activator_for(info.address), scope.index());
        let (mut capability, mut waiting) = (Some(capability), BTreeMap::<u64, VecDeque<WorkerMessage>>::new());
        move |(input, frontier), (news, told), output| {
            input.for_each_stamp(|time, parcels| {
                waiting.entry(time.least().copied().unwrap_or(0)).or_default().extend(parcels.flat_map(std::mem::take));
            });
            news.for_each(|_, news| news.drain(..).for_each(|(time, news)| state.hear(time / TICKS, news)));
            let earliest = |waiting: &BTreeMap<u64, _>| {
                waiting.keys().next().into_iter().chain(frontier.frontier().iter()).min().copied()
            };
            // The capability follows the rows alone. One that followed the news would circle for ever.
            let (Some(held), Some(time)) = (&mut capability, earliest(&waiting)) else {
                capability = None;
                return;
            };
            held.downgrade(&time);
            let awaits_news = |parcels: &VecDeque<WorkerMessage>| match parcels[0].order {
                // A checkpoint holds all that has been taught.
                Command::Report(_) => told.less_than(&(time + TICKS * LAG)),
                _ => job.shared.setup.teaches && state.pass() != Pass::Backfill && told.less_equal(&time),
            };
            // One step at a time, so that the sink and the source get their turns.
            if let Some(mut ready) =
                waiting.first_entry().filter(|ready| !frontier.less_equal(ready.key()) && !awaits_news(ready.get()))
            {
                let (mut session, parcel) = (output.session(held), ready.get_mut().pop_front());
                if ready.get().is_empty() {
                    ready.remove();
                }
                // After a failure the state is not whole, and must not be reported.
                let order = parcel.map(|parcel| parcel.order).filter(|_| !job.halt.has_failed());
                order.and_then(|order| job.halt.note(state.carry_out(order, time, &mut |record| session.give(record))));
                drop(session);
                // Lets the other workers go on before this one's next epoch is done.
                earliest(&waiting).inspect(|next| held.downgrade(next));
                again.activate();
            }
            job.backlog(worker).store(waiting.len(), Ordering::Relaxed);
        }
    })
}

type DeviceInput = Result<DeviceUpdate, Box<WorkerReport>>;
type AggregatorOutput = Result<(u64, SumChange), (u64, FleetUpdate)>;

/// Brings all bulletins and reports to one worker, and takes each epoch's bulletins when they are complete.
fn gather<'scope>(
    told: EpochStream<'scope, DeviceInput>,
    state: Rc<WorkerState>,
    job: Arc<WorkerContext>,
) -> EpochStream<'scope, Result<TableBatch, AggregatorOutput>> {
    told.unary_frontier(Exchange::new(|_: &DeviceInput| 0), "Intake", move |_, _| {
        let mut waiting = BTreeMap::new();
        move |(input, frontier), output| {
            input.for_each_stamp(|time, told| {
                let Some(capability) = time.retain_least(0) else { return };
                let (_, bulletins) = waiting.entry(*capability.time()).or_insert((capability, Vec::new()));
                told.flat_map(std::mem::take).for_each(|told| match told {
                    Ok(bulletin) => bulletins.push(bulletin),
                    Err(report) => locked(&job.reports).push(*report),
                });
            });
            while let Some(ready) = waiting.first_entry().filter(|ready| !frontier.less_equal(ready.key())) {
                let (time, (capability, bulletins)) = ready.remove_entry();
                let (digest, mut session) = (state.digest(bulletins), output.session(&capability));
                session.give_iterator(digest.changes.into_iter().map(|change| Err(Ok((time, change)))));
                session.give_iterator(digest.scores.into_iter().map(|scores| Err(Err((time, scores)))));
                if state.pass() != Pass::Survey && !digest.alarms.is_empty() {
                    let batch = job.halt.note(job.shared.schemas.alarms(&digest.alarms)).into_iter();
                    session.give_iterator(
                        batch.map(|batch| Ok(TableBatch { table: OutputTable::Alarms, batch, places: Vec::new() })),
                    );
                }
            }
        }
    })
}

fn write<'scope>(
    tables: EpochStream<'scope, TableBatch>,
    state: Rc<WorkerState>,
    job: Arc<WorkerContext>,
) -> EpochStream<'scope, ()> {
    tables.unary::<NoOutput, _, _, _>(Pipeline, "Sink", move |_, _| {
        move |input, _| {
            input.for_each(|_, tables| tables.drain(..).for_each(|written| _ = job.halt.note(state.write(&written))))
        }
    })
}
