//! Where rows go as soon as they are made: Kafka topics, standard output, and a webhook.

use std::io::{Stdout, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::SchemaRef;
use arrow::ipc::writer::StreamWriter;

use crate::kafka::TopicAddress;
use crate::kafka::producer::Producer;
use crate::kafka::transactions::Transactions;
use crate::webhook::Webhook;
use undrift_core::error::{Error, Result};
use undrift_formats::context::{Endpoint, IoContext};
use undrift_formats::settings::{Delivery, KafkaSettings, OutputSettings, StdoutFormat};
use undrift_formats::write::file::{conformed, ipc_schema};
use undrift_formats::write::tables::OutputTable;
use undrift_formats::write::{csv, json};
use undrift_runtime::halt::locked;
use undrift_runtime::progress::Progress;

/// Which tables go where. Every process of a run knows this; only the first has the outlets.
#[derive(Clone, Default)]
pub struct Routes {
    pub topics: Vec<(OutputTable, TopicAddress)>,
    pub stdout: Option<OutputTable>,
    webhook: bool,
}

impl Routes {
    pub fn new(settings: &OutputSettings) -> Result<Self> {
        let mut routes = Self { webhook: settings.webhook.is_some(), ..Self::default() };
        for (table, to) in [
            (OutputTable::Corrected, &settings.to),
            (OutputTable::Posteriors, &settings.posteriors_to),
            (OutputTable::Alarms, &settings.alarms_to),
        ] {
            match to.as_deref() {
                None | Some("") => {}
                Some("-") if routes.stdout.is_some() => {
                    return Err(Error::usage("two tables are sent to standard output. Choose one."));
                }
                Some("-") => routes.stdout = Some(table),
                Some(address) => routes.topics.push((table, TopicAddress::parse(address)?)),
            }
        }
        if settings.delivery == Delivery::ExactlyOnce && routes.topics.is_empty() {
            return Err(Error::usage(
                "output.delivery is about Kafka, and no topic is written. Give --to kafka://HOST:PORT/TOPIC; files are always exactly once.",
            ));
        }
        Ok(routes)
    }

    /// Whether the table goes to a topic or the webhook.
    pub fn sends(&self, table: OutputTable) -> bool {
        self.topics.iter().any(|(other, _)| *other == table) || self.webhook && table == OutputTable::Alarms
    }
}

pub struct Outlets {
    routes: Routes,
    producer: Option<Arc<Producer>>,
    pub transactions: Option<Transactions>,
    webhook: Option<Webhook>,
    /// There is a folder, in which alarms can wait for the next start.
    has_folder: bool,
    progress: Progress,
    format: StdoutFormat,
    has_printed: AtomicBool,
    stream: Mutex<Option<(StreamWriter<Stdout>, SchemaRef)>>,
}

fn closed(cause: impl std::fmt::Display) -> Error {
    Error::failure(format!("cannot write to standard output: {cause}. Check the program that reads it."))
}

impl Outlets {
    /// `run` names the folder's run, and a transaction may last for `longest`.
    pub fn connect(
        settings: &OutputSettings,
        kafka: &KafkaSettings,
        run: &str,
        longest: Duration,
        connector: &IoContext,
    ) -> Result<Self> {
        let routes = Routes::new(settings)?;
        let endpoint = settings.webhook.as_ref().map(|url| Endpoint::new(url, "output.webhook")).transpose()?;
        let topics = Vec::from_iter(routes.topics.iter().map(|(_, address)| address.clone()));
        let transactional = (settings.delivery == Delivery::ExactlyOnce).then_some((run, longest));
        let producer = (!topics.is_empty())
            .then(|| Producer::connect(&topics, kafka, transactional, connector).map(Arc::new))
            .transpose()?;
        let transactions = producer.clone().filter(|_| transactional.is_some());
        let transactions =
            transactions.map(|producer| Transactions::open(producer, run, &topics[0].topic)).transpose()?;
        let webhook = endpoint.map(|endpoint| Webhook::start(endpoint, connector));
        Ok(Self {
            routes,
            producer,
            transactions,
            webhook,
            has_folder: settings.dir.is_some(),
            progress: connector.progress.clone(),
            format: settings.stdout,
            has_printed: false.into(),
            stream: Mutex::default(),
        })
    }

    /// To the table's topic, and to the webhook. Each message has a key, which a compacted topic insists on.
    pub fn send(&self, table: OutputTable, batch: &RecordBatch, epoch: u64) -> Result<()> {
        let text = json::lines(&json::with_ids(table, batch, epoch)?)?;
        let lines = || text.split(|&byte| byte == b'\n').take(batch.num_rows());
        if let Some((producer, (_, address))) =
            self.producer.as_ref().zip(self.routes.topics.iter().find(|(other, _)| *other == table))
        {
            let room = producer.room(&address.topic);
            let devices = batch["device"].as_string::<i32>();
            for (row, line) in lines().enumerate() {
                // An alarm about the whole fleet has no device.
                let key =
                    if devices.is_valid(row) { devices.value(row) } else { batch["id"].as_string::<i32>().value(row) };
                // One outsize row must not stop the run at every start.
                let key = &key[..key.floor_char_boundary(room / 2)];
                producer.send(&address.topic, key, &json::shortened(line, room - key.len()))?;
            }
        }
        if let Some(webhook) = self.webhook.as_ref().filter(|_| table == OutputTable::Alarms) {
            webhook.post(lines().map(|line| String::from_utf8_lossy(line).into_owned()));
        }
        Ok(())
    }

    pub fn print(&self, batch: &RecordBatch) -> Result<()> {
        let mut stream = locked(&self.stream);
        if self.format == StdoutFormat::Jsonl {
            std::io::stdout().write_all(&json::lines(batch)?).map_err(closed)?;
        } else if self.format == StdoutFormat::Csv {
            std::io::stdout()
                .write_all(&csv::lines(batch, !self.has_printed.swap(true, Ordering::Relaxed))?)
                .map_err(closed)?;
        } else {
            if stream.is_none() {
                let schema = ipc_schema(batch.schema_ref());
                *stream = Some((StreamWriter::try_new(std::io::stdout(), &schema).map_err(closed)?, schema));
            }
            if let Some((writer, schema)) = stream.as_mut().filter(|_| batch.num_rows() > 0) {
                writer.write(&conformed(batch, schema)?).map_err(closed)?;
            }
        }
        std::io::stdout().flush().map_err(closed)
    }

    /// Returns once all that was sent is safe, with the alarms that the webhook still has to take.
    pub fn flush(&self, is_last: bool) -> Result<Vec<String>> {
        self.producer.iter().try_for_each(|producer| producer.flush())?;
        if let Some((mut writer, _)) = locked(&self.stream).take_if(|_| is_last) {
            writer.finish().map_err(closed)?;
        }
        let mut waiting = self.webhook.as_ref().map_or_else(Vec::new, |webhook| webhook.waiting(is_last));
        if is_last && !self.has_folder {
            for alarm in waiting.drain(..) {
                self.progress.warn("webhook", &format!("The webhook has not taken this alarm: {alarm}"));
            }
        }
        Ok(waiting)
    }

    /// Takes up the alarms that an earlier run could not post.
    pub fn resume(&self, waiting: &[String]) {
        match &self.webhook {
            Some(webhook) => webhook.post(waiting.iter().cloned()),
            None if waiting.is_empty() => {}
            None => self.progress.warn(
                "webhook",
                &format!(
                    "output.webhook is no longer set, so the {} alarms that waited for it are only in the table.",
                    waiting.len()
                ),
            ),
        }
    }
}
