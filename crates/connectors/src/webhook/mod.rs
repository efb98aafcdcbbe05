//! The webhook: each alarm is posted as a JSON object.

mod poster;

use arrow_array::RecordBatch;

use crate::connector::{Connector, OutputAccess};
use crate::sink::{Route, Sink, SinkFactory, WriteOptions};
use poster::Webhook;
use undrift_core::error::Result;
use undrift_formats::context::IoContext;
use undrift_formats::endpoint::Endpoint;
use undrift_formats::write::json;
use undrift_formats::write::tables::OutputTable;
use undrift_runtime::progress::Progress;

pub const CONNECTOR: Connector =
    Connector { schemes: &["http://", "https://"], input: None, output: Some(OutputAccess::Alarms(&WebhookFactory)) };

struct WebhookFactory;

impl SinkFactory for WebhookFactory {
    fn open(&self, routes: &[Route], options: WriteOptions<'_>, io: &IoContext) -> Result<Box<dyn Sink>> {
        let webhook = Webhook::start(Endpoint::new(&routes[0].address, "output.webhook")?, io);
        Ok(Box::new(WebhookSink { webhook, has_folder: options.output.dir.is_some(), progress: io.progress.clone() }))
    }
}

struct WebhookSink {
    webhook: Webhook,
    /// Without an output folder, undelivered alarms cannot wait for the next start.
    has_folder: bool,
    progress: Progress,
}

impl Sink for WebhookSink {
    fn write(&self, table: OutputTable, batch: &RecordBatch, epoch: u64) -> Result<()> {
        let text = json::lines(&json::with_ids(table, batch, epoch)?)?;
        let lines = text.split(|&byte| byte == b'\n').take(batch.num_rows());
        self.webhook.post(lines.map(|line| String::from_utf8_lossy(line).into_owned()));
        Ok(())
    }

    fn prepare(&self, is_last: bool) -> Result<Vec<String>> {
        let mut undelivered = self.webhook.waiting(is_last);
        if is_last && !self.has_folder {
            for alarm in undelivered.drain(..) {
                self.progress.warn("webhook", &format!("The webhook has not taken this alarm: {alarm}"));
            }
        }
        Ok(undelivered)
    }

    fn resume(&self, undelivered: &[String]) {
        self.webhook.post(undelivered.iter().cloned());
    }
}
