//! The dataflow of a run.
//!
//! ```text
//! feed ─ conductor ─ exchange by device ─ devices ─┬─ tables ───────────────────┬─ sink, outlets
//!            ▲                               ▲     └─ bulletins ─ intake ─ alarms ┘
//!        checkpoint ◄─ reports               └─ news ◄─ differential ◄─┘
//! ```
//!
//! Logical time is position in the input: an epoch is a range of rows or of offsets, which a [feed]
//! gives. Any worker may take a turn as the [conductor], and sends each worker a [parcel] of its own
//! devices' rows. A worker takes an epoch's parcels once its frontier has passed, so the [state of
//! each device](keyed) sees its rows in order, whatever the number of workers or [processes](cluster).
//!
//! What the devices learn goes through one [intake] into the [fleet]'s collection, and comes back
//! to every worker a fixed number of epochs later, so no result depends on a race. Nothing is
//! published but by a [checkpoint].

mod aggregator;
pub mod checkpoint;
mod cluster;
mod coordinator;
mod dedupe;
mod devices;
mod feed;
mod fleet;
pub mod job;
mod keyed;
pub mod memory;
pub mod metadata;
mod operators;
mod outgoing;
mod parts;
pub mod pipeline;
mod processor;
mod protocol;
mod report;
mod rows;
mod shared;
mod shift;
mod state;
pub mod summary;
mod worker;
