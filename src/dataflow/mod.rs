//! The dataflow of a run.
//!
//! ```text
//! source ─ epochs ─ exchange by device ─ devices ─┬─ tables ───────────────────┬─ sink
//!                                           ▲     └─ bulletins ─ intake ─ alarms ┘
//!                                           └─ news ◄─ differential ◄─┘
//! ```
//!
//! Logical time is position in the ordered input: an [epoch](epochs) is a range of rows. Any
//! worker may read the next one, and sends each worker a [parcel] of its own devices' rows. A
//! worker takes an epoch's parcels once its frontier has passed, so the [state of each
//! device](keyed) sees its rows in order, whatever the number of workers.
//!
//! What the devices learn goes through one [intake] into the [fleet]'s collection, and comes back
//! to every worker a fixed number of epochs later, so no result depends on a race.

mod devices;
mod epochs;
mod facts;
mod fleet;
mod intake;
mod job;
mod keyed;
mod machine;
mod memory;
mod operators;
mod parcel;
mod parts;
mod rows;
mod shift;
mod summary;
mod worker;

pub use job::{roles_in, run};
pub use summary::{Attention, FactCounts, RunSummary};
