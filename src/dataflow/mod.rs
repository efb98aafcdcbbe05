//! The timely dataflow of a run.
//!
//! ```text
//! source ─ epochs ─ exchange by device ─ devices ─ tables ─ sink
//! ```
//!
//! Logical time is position in the ordered input: an [epoch](epochs) is a range of rows. Any
//! worker may read the next one, and sends each worker a [parcel] of its own devices' rows. A
//! worker takes an epoch's parcels once its frontier has passed, so the [state of each
//! device](keyed) sees its rows in order, whatever the number of workers.

mod epochs;
mod job;
mod keyed;
mod memory;
mod parcel;
mod parts;
mod rows;
mod summary;
mod worker;

pub use job::{roles_in, run};
pub use summary::{Attention, RunSummary};
