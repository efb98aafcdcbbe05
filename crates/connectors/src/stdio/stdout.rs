//! One table on standard output, as JSON Lines, CSV or an Arrow stream.

use std::io::{BufWriter, Stdout, Write, stdout};
use std::sync::Mutex;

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
        let state = StdoutState { text: BufWriter::new(stdout()), has_header: false, arrow: None };
        Ok(Box::new(StdoutSink { format: options.output.stdout, state: state.into() }))
    }
}

struct StdoutSink {
    format: StdoutFormat,
    state: Mutex<StdoutState>,
}

struct StdoutState {
    text: BufWriter<Stdout>,
    has_header: bool,
    arrow: Option<ArrowOutput>,
}

struct ArrowOutput {
    writer: StreamWriter<Stdout>,
    schema: SchemaRef,
}

fn closed(cause: impl std::fmt::Display) -> Error {
    Error::failure(format!("cannot write to standard output: {cause}. Check the program that reads it."))
}

impl Sink for StdoutSink {
    fn send(&self, _: OutputTable, _: &str, message: &[u8]) -> Result<()> {
        let text = &mut locked(&self.state).text;
        text.write_all(message).and_then(|()| text.write_all(b"\n")).map_err(closed)
    }

    fn write(&self, _: OutputTable, batch: &RecordBatch, _: u64) -> Result<()> {
        let StdoutState { text, has_header, arrow } = &mut *locked(&self.state);
        match self.format {
            StdoutFormat::Jsonl => text.write_all(&json::lines(batch)?).map_err(closed)?,
            StdoutFormat::Csv => {
                text.write_all(&csv::lines(batch, !std::mem::replace(has_header, true))?).map_err(closed)?
            }
            StdoutFormat::Arrow if arrow.is_none() => {
                let schema = ipc_schema(batch.schema_ref());
                *arrow =
                    Some(ArrowOutput { writer: StreamWriter::try_new(stdout(), &schema).map_err(closed)?, schema });
            }
            StdoutFormat::Arrow => {}
        }
        if let Some(ArrowOutput { writer, schema }) = arrow
            && batch.num_rows() > 0
        {
            writer.write(&cast_to_schema(batch, schema)?).map_err(closed)?;
        }
        text.flush().map_err(closed)
    }

    fn prepare(&self, is_last: bool) -> Result<Vec<String>> {
        let StdoutState { text, arrow, .. } = &mut *locked(&self.state);
        if is_last && let Some(mut arrow) = arrow.take() {
            arrow.writer.finish().map_err(closed)?;
        }
        text.flush().map_err(closed).map(|()| Vec::new())
    }
}
