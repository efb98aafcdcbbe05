//! The operators that bring rows to the outlets, which only the first process has.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::interleave_record_batch;
use serde::{Deserialize, Serialize};
use timely::dataflow::channels::pact::Exchange;
use timely::dataflow::operators::Operator;
use timely::dataflow::operators::vec::Map;

use crate::devices::TableBatch;
use crate::operators::{EpochStream, NoOutput};
use crate::worker::{TICKS, WorkerContext};
use undrift_core::error::Result;
use undrift_formats::wire::WireBatch;
use undrift_formats::write::tables::OutputTable;

#[derive(Clone, Serialize, Deserialize)]
struct Outgoing {
    table: OutputTable,
    rows: WireBatch,
    places: Vec<u32>,
}

/// Each stream is empty, and shows how far its outlet has got.
pub fn connect<'scope>(
    tables: &EpochStream<'scope, TableBatch>,
    job: &Arc<WorkerContext>,
) -> Vec<EpochStream<'scope, ()>> {
    let only = |wanted: Vec<OutputTable>| {
        let outgoing = move |TableBatch { table, batch, places }: TableBatch| {
            (wanted.contains(&table) && batch.num_rows() > 0).then(|| Outgoing { table, rows: batch.into(), places })
        };
        tables.clone().flat_map(outgoing)
    };
    let brief = &job.shared.brief;
    let sent = (!brief.sent.is_empty()).then(|| send(only(brief.sent.clone()), job.clone()));
    sent.into_iter().chain(brief.printed.map(|table| print(only(vec![table]), job.clone()))).collect()
}

/// All of one worker's rows go through one other, or itself, so each device keeps its order.
fn send<'scope>(rows: EpochStream<'scope, Outgoing>, job: Arc<WorkerContext>) -> EpochStream<'scope, ()> {
    let sender = (rows.scope().index() % job.shared.brief.workers) as u64;
    rows.unary::<NoOutput, _, _, _>(Exchange::new(move |_: &Outgoing| sender), "Send", move |_, _| {
        move |input, _| {
            input.for_each_stamp(|time, batches| {
                let epoch = time.least().map_or(0, |time| time / TICKS);
                for Outgoing { table, rows, .. } in batches.flat_map(std::mem::take) {
                    job.outlets.iter().for_each(|outlets| _ = job.halt.note(outlets.send(table, &rows.batch, epoch)));
                }
            });
        }
    })
}

fn print<'scope>(rows: EpochStream<'scope, Outgoing>, job: Arc<WorkerContext>) -> EpochStream<'scope, ()> {
    rows.unary_frontier::<NoOutput, _, _, _>(Exchange::new(|_: &Outgoing| 0), "Print", move |_, _| {
        let mut waiting = BTreeMap::new();
        move |(input, frontier), _| {
            input.for_each_stamp(|time, batches| {
                let Some(capability) = time.retain_least(0) else { return };
                waiting
                    .entry(*capability.time())
                    .or_insert((capability, Vec::new()))
                    .1
                    .extend(batches.flat_map(std::mem::take));
            });
            while let Some(ready) = waiting.first_entry().filter(|ready| !frontier.less_equal(ready.key())) {
                let (_capability, parts) = ready.remove();
                job.outlets
                    .iter()
                    .for_each(|outlets| _ = job.halt.note(in_order(&parts).and_then(|rows| outlets.print(&rows))));
            }
        }
    })
}

/// Corrected rows come out as they went in.
fn in_order(parts: &[Outgoing]) -> Result<RecordBatch> {
    let batches = Vec::from_iter(parts.iter().map(|part| &part.rows.batch));
    let mut picks =
        Vec::from_iter((0..parts.len()).flat_map(|part| (0..batches[part].num_rows()).map(move |row| (part, row))));
    picks.sort_by_key(|&(part, row)| parts[part].places.get(row));
    Ok(interleave_record_batch(&batches, &picks)?)
}
