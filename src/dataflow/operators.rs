//! The dataflow's operators, and how they are joined.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use arrow::array::RecordBatch;
use timely::container::CapacityContainerBuilder;
use timely::dataflow::Stream;
use timely::dataflow::channels::pact::{Exchange, Pipeline};
use timely::dataflow::operators::vec::Broadcast;
use timely::dataflow::operators::{Concat, ConnectLoop, Feedback, OkErr, Operator};

use super::devices::{Devices, Output, Pass};
use super::fleet::{self, LAG, News};
use super::intake::{Bulletin, Intake};
use super::parcel::Parcel;
use super::worker::Job;
use crate::forecast::window::Change;
use crate::io::write::folder::Sink;
use crate::io::write::tables::Table;

/// The epoch in which the last episodes are closed, once the input has ended.
const END: u64 = u64::MAX / 2;

type Of<'scope, Record> = Stream<'scope, u64, Vec<Record>>;
type Written = (Table, RecordBatch);

/// One worker's state, which outlives the dataflow.
pub struct State {
    pub devices: RefCell<Devices>,
    pub intake: RefCell<Intake>,
    pub sink: RefCell<Sink>,
    /// The fleet has no more to tell.
    pub heard_all: Cell<bool>,
}

/// The whole pipeline. The stream that it returns is empty, and shows how far the sinks have got.
pub fn connect<'scope>(parcels: Of<'scope, Parcel>, state: &Rc<State>, job: &Arc<Job>) -> Of<'scope, ()> {
    let (back, news) = parcels.scope().feedback(LAG);
    let (tables, bulletins) = estimate(parcels, news, state.clone(), job.clone()).ok_err(|output| match output {
        Output::Table(table, batch) => Ok((table, batch)),
        Output::Bulletin(bulletin) => Err(bulletin),
    });
    let (alarms, taught): (Of<'scope, Written>, Of<'scope, Taught>) =
        gather(bulletins, state.clone(), job.clone()).ok_err(|gathered| gathered);
    let (changes, scores): (_, Of<'scope, (u64, News)>) = taught.ok_err(|taught| taught);
    fleet::sums(changes).concat(scores).broadcast().connect_loop(back);
    write(alarms.concat(tables), state.clone(), job.clone())
}

/// Exchanges parcels, and gives each epoch's to the devices once no earlier one can come and the
/// fleet's news for it is in.
fn estimate<'scope>(
    parcels: Of<'scope, Parcel>,
    news: Of<'scope, (u64, News)>,
    state: Rc<State>,
    job: Arc<Job>,
) -> Of<'scope, Output> {
    let scope = parcels.scope();
    let by_device = Exchange::new(|parcel: &Parcel| parcel.worker as u64);
    parcels.binary_frontier(news, by_device, Pipeline, "Devices", move |capability, info| {
        let again = scope.activator_for(info.address);
        let mut capability = Some(capability);
        let mut waiting: BTreeMap<u64, Vec<Parcel>> = BTreeMap::new();
        move |(input, frontier), (news, told), output| {
            let mut devices = state.devices.borrow_mut();
            input.for_each_stamp(|time, parcels| {
                waiting.entry(time.least().copied().unwrap_or(0)).or_default().extend(parcels.flat_map(std::mem::take));
            });
            news.for_each(|_, news| news.drain(..).for_each(|(epoch, news)| devices.replica.hear(epoch, news)));
            let earliest = waiting.keys().next().into_iter().chain(frontier.frontier().iter()).min().copied();
            let heard = told.frontier().first().map_or(u64::MAX, |next| next.saturating_sub(1));
            devices.replica.catch_up(heard.min(earliest.unwrap_or(u64::MAX)));
            state.heard_all.set(told.is_empty());
            // The capability follows the rows alone. One that followed the news would circle for ever.
            let Some(held) = &mut capability else { return };
            held.downgrade(&earliest.unwrap_or(END));
            let mut session = output.session(held);
            let mut emit = |record: Output| session.give(record);
            let awaits_news = |epoch: &u64| job.teaches() && told.less_equal(epoch);
            // One step at a time, so that the sink and the source get their turns.
            let more = match waiting
                .first_entry()
                .filter(|ready| !frontier.less_equal(ready.key()) && !awaits_news(ready.key()))
            {
                Some(ready) => ready
                    .remove()
                    .into_iter()
                    .try_for_each(|parcel| {
                        job.progress.advance(parcel.rows.num_rows());
                        devices.process(parcel, &mut emit)
                    })
                    .map(|()| true),
                None if earliest.is_none() && !job.has_failed() => devices.close_some(&mut emit),
                None => Ok(false),
            };
            drop(session);
            if job.note(more) == Some(true) {
                again.activate();
                // Lets the other workers go on before this one's next epoch is done.
                waiting
                    .keys()
                    .next()
                    .into_iter()
                    .chain(frontier.frontier().iter())
                    .min()
                    .inspect(|next| held.downgrade(next));
            } else if earliest.is_none() {
                capability = None;
            }
        }
    })
}

type Taught = Result<(u64, Change), (u64, News)>;

/// Brings all bulletins to one worker, and takes each epoch's when they are complete.
fn gather<'scope>(
    bulletins: Of<'scope, Bulletin>,
    state: Rc<State>,
    job: Arc<Job>,
) -> Of<'scope, Result<Written, Taught>> {
    bulletins.unary_frontier(Exchange::new(|_: &Bulletin| 0), "Intake", move |_, _| {
        let mut waiting = BTreeMap::new();
        move |(input, frontier), output| {
            input.for_each_stamp(|time, bulletins| {
                let Some(capability) = time.retain_least(0) else { return };
                waiting
                    .entry(*capability.time())
                    .or_insert((capability, Vec::new()))
                    .1
                    .extend(bulletins.flat_map(std::mem::take));
            });
            while let Some(ready) = waiting.first_entry().filter(|ready| !frontier.less_equal(ready.key())) {
                let (epoch, (capability, bulletins)) = ready.remove_entry();
                let (digest, mut session) = (state.intake.borrow_mut().take(bulletins), output.session(&capability));
                session.give_iterator(digest.changes.into_iter().map(|change| Err(Ok((epoch, change)))));
                session.give_iterator(digest.scores.into_iter().map(|scores| Err(Err((epoch, scores)))));
                if job.pass != Pass::Survey && !digest.alarms.is_empty() {
                    session.give_iterator(
                        job.note(job.shared.schemas.alarms(&digest.alarms))
                            .into_iter()
                            .map(|batch| Ok((Table::Alarms, batch))),
                    );
                }
            }
        }
    })
}

fn write<'scope>(tables: Of<'scope, Written>, state: Rc<State>, job: Arc<Job>) -> Of<'scope, ()> {
    tables.unary::<CapacityContainerBuilder<Vec<()>>, _, _, _>(Pipeline, "Sink", move |_, _| {
        move |input, _| {
            input.for_each(|_, tables| {
                tables.drain(..).for_each(|(table, batch)| _ = job.note(state.sink.borrow_mut().write(table, &batch)));
            });
        }
    })
}
