//! One table on standard output, as JSON Lines, CSV or an Arrow stream.

use std::io::{Stdout, Write, stdout};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow_array::RecordBatch;
use arrow_ipc::writer::StreamWriter;
use arrow_schema::SchemaRef;

use crate::sink::{Route, Sink, SinkFactory, WriteOptions};
use undrift_core::error::{Error, Result};
use undrift_formats::context::IoContext;
use undrift_formats::settings::StdoutFormat;
use undrift_formats::write::file::{cast_to_schema, ipc_schema};
use undrift_formats::write::tables::OutputTable;
use undrift_formats::write::{csv, json};
use undrift_runtime::halt::locked;

pub struct StdoutFactory;

impl SinkFactory for StdoutFactory {
    fn open(&self, _: &[Route], options: WriteOptions<'_>, _: &IoContext) -> Result<Box<dyn Sink>> {
        Ok(Box::new(StdoutSink { format: options.output.stdout, has_header: false.into(), arrow: Mutex::default() }))
    }
}

struct StdoutSink {
    format: StdoutFormat,
    has_header: AtomicBool,
    arrow: Mutex<Option<ArrowOutput>>,
}

struct ArrowOutput {
    writer: StreamWriter<Stdout>,
    schema: SchemaRef,
}

fn closed(cause: impl std::fmt::Display) -> Error {
    Error::failure(format!("cannot write to standard output: {cause}. Check the program that reads it."))
}

impl Sink for StdoutSink {
    fn write(&self, _: OutputTable, batch: &RecordBatch, _: u64) -> Result<()> {
        let mut arrow = locked(&self.arrow);
        if self.format == StdoutFormat::Jsonl {
            stdout().write_all(&json::lines(batch)?).map_err(closed)?;
        } else if self.format == StdoutFormat::Csv {
            stdout().write_all(&csv::lines(batch, !self.has_header.swap(true, Ordering::Relaxed))?).map_err(closed)?;
        } else {
            if arrow.is_none() {
                let schema = ipc_schema(batch.schema_ref());
                *arrow =
                    Some(ArrowOutput { writer: StreamWriter::try_new(stdout(), &schema).map_err(closed)?, schema });
            }
            if let Some(ArrowOutput { writer, schema }) = &mut *arrow
                && batch.num_rows() > 0
            {
                writer.write(&cast_to_schema(batch, schema)?).map_err(closed)?;
            }
        }
        stdout().flush().map_err(closed)
    }

    fn prepare(&self, is_last: bool) -> Result<Vec<String>> {
        if is_last && let Some(mut arrow) = locked(&self.arrow).take() {
            arrow.writer.finish().map_err(closed)?;
        }
        Ok(Vec::new())
    }
}
