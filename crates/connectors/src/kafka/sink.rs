//! Tables as topics, with one JSON message for each row.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, RecordBatch};

use super::address::TopicAddress;
use super::producer::Producer;
use super::transactions::Transactions;
use crate::sink::{Route, Sink, WriteOptions};
use undrift_core::error::Result;
use undrift_formats::context::IoContext;
use undrift_formats::settings::Delivery;
use undrift_formats::write::json;
use undrift_formats::write::tables::OutputTable;

pub struct TopicSink {
    topics: BTreeMap<OutputTable, String>,
    producer: Arc<Producer>,
    transactions: Option<Transactions>,
}

impl TopicSink {
    pub fn open(routes: &[Route], options: WriteOptions<'_>, io: &IoContext) -> Result<Self> {
        let addresses = TopicAddress::parse_all(routes.iter().map(|route| &route.address))?;
        let is_exact = options.output.delivery == Delivery::ExactlyOnce;
        let producer = Arc::new(Producer::connect(&addresses, options.kafka_output, is_exact.then_some(options), io)?);
        let transactions = is_exact.then(|| Transactions::open(producer.clone(), options.run, &addresses[0].topic));
        let transactions = transactions.transpose()?;
        let topics = routes.iter().zip(addresses).map(|(route, address)| (route.table, address.topic)).collect();
        Ok(Self { topics, producer, transactions })
    }
}

impl Sink for TopicSink {
    /// Each message has a key, which a compacted topic requires.
    fn write(&self, table: OutputTable, batch: &RecordBatch, epoch: u64) -> Result<()> {
        let Some(topic) = self.topics.get(&table) else { return Ok(()) };
        let text = json::lines(&json::with_ids(table, batch, epoch)?)?;
        let room = self.producer.room(topic);
        let devices = batch["device"].as_string::<i32>();
        for (row, line) in text.split(|&byte| byte == b'\n').take(batch.num_rows()).enumerate() {
            // An alarm about the whole fleet has no device.
            let key =
                if devices.is_valid(row) { devices.value(row) } else { batch["id"].as_string::<i32>().value(row) };
            // A row that is too large is shortened, since it would otherwise stop the run at every start.
            let key = &key[..key.floor_char_boundary(room / 2)];
            self.producer.send(topic, key, &json::fit_to_size(line, room - key.len()))?;
        }
        Ok(())
    }

    fn prepare(&self, _: bool) -> Result<Vec<String>> {
        self.producer.flush().map(|()| Vec::new())
    }

    fn is_transactional(&self) -> bool {
        self.transactions.is_some()
    }

    fn begin(&self) -> Result<()> {
        self.transactions.as_ref().map_or(Ok(()), Transactions::begin)
    }

    fn commit(&self, checkpoint: u64) -> Result<()> {
        self.transactions.as_ref().map_or(Ok(()), |transactions| transactions.commit(checkpoint))
    }

    fn recover(&self) -> Result<Option<u64>> {
        self.transactions.as_ref().map_or(Ok(None), Transactions::committed)
    }
}
