//! The interface between a run and a destination of its rows.
//!
//! A start calls [`recover`](Sink::recover) and [`resume`](Sink::resume). Each checkpoint then takes
//! [`begin`](Sink::begin), any number of [`write`](Sink::write)s, [`prepare`](Sink::prepare) and
//! [`commit`](Sink::commit). A sink without transactions needs only `write` and `prepare`, and gets each row at least
//! once. A transactional sink gets each row exactly once, because its commit decides whether the checkpoint counts.

use std::time::Duration;

use arrow_array::RecordBatch;

use undrift_core::error::Result;
use undrift_formats::context::IoContext;
use undrift_formats::settings::{KafkaSettings, OutputSettings};
use undrift_formats::write::tables::OutputTable;

pub trait Sink: Send + Sync {
    /// The epoch is part of the ids by which a reader recognises repeated rows.
    fn write(&self, table: OutputTable, batch: &RecordBatch, epoch: u64) -> Result<()>;

    /// Waits until the destination has all that was written. Only the sink of `output.webhook` may instead return
    /// undelivered alarms, which the checkpoint stores.
    fn prepare(&self, is_last: bool) -> Result<Vec<String>>;

    /// Takes the undelivered alarms of the checkpoint that the run starts from.
    fn resume(&self, _undelivered: &[String]) {}

    fn is_transactional(&self) -> bool {
        false
    }

    /// Opens a transaction.
    fn begin(&self) -> Result<()> {
        Ok(())
    }

    /// Commits the transaction's rows and the checkpoint's number atomically.
    fn commit(&self, _checkpoint: u64) -> Result<()> {
        Ok(())
    }

    /// The number of the last checkpoint whose transaction committed, if the destination knows one. Opening the sink
    /// must have fenced every earlier writer, so that the answer cannot change.
    fn recover(&self) -> Result<Option<u64>> {
        Ok(None)
    }
}

/// Opens one connector's sink.
pub trait SinkFactory: Sync {
    /// Fails if the address is malformed. It makes no connection.
    fn check(&self, _address: &str) -> Result<()> {
        Ok(())
    }

    /// Whether its sink is transactional when `output.delivery` asks for exactly once.
    fn has_transactions(&self) -> bool {
        false
    }

    /// There is at least one route.
    fn open(&self, routes: &[Route], options: WriteOptions<'_>, io: &IoContext) -> Result<Box<dyn Sink>>;
}

pub struct Route {
    pub table: OutputTable,
    pub address: String,
}

#[derive(Clone, Copy)]
pub struct WriteOptions<'a> {
    pub output: &'a OutputSettings,
    pub kafka_output: &'a KafkaSettings,
    /// Names the run. It is the same at every start in one output folder.
    pub run: &'a str,
    pub transaction_timeout: Duration,
}
