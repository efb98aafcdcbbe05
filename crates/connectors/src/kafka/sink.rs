//! Tables as topics, with one JSON message for each row.

use std::sync::Arc;

use super::address::TopicAddress;
use super::producer::Producer;
use super::transactions::KafkaTransactions;
use crate::sink::{Route, Sink, Transactions, WriteOptions};
use undrift_core::error::Result;
use undrift_formats::context::IoContext;
use undrift_formats::settings::Delivery;
use undrift_formats::write::json;
use undrift_formats::write::tables::OutputTable;

pub struct TopicSink {
    /// These two, and the producer's rooms, have an entry for each route.
    tables: Vec<OutputTable>,
    addresses: Vec<TopicAddress>,
    producer: Arc<Producer>,
    transactions: Option<KafkaTransactions>,
}

impl TopicSink {
    pub fn open(routes: &[Route], options: WriteOptions<'_>, io: &IoContext) -> Result<Self> {
        let addresses = TopicAddress::parse_all(routes.iter().map(|route| &route.address))?;
        let is_exact = options.output.delivery == Delivery::ExactlyOnce;
        let producer = Arc::new(Producer::connect(&addresses, is_exact.then_some(options), io)?);
        let transactions =
            is_exact.then(|| KafkaTransactions::open(producer.clone(), options.run, &addresses[0].topic));
        let transactions = transactions.transpose()?;
        Ok(Self { tables: routes.iter().map(|route| route.table).collect(), addresses, producer, transactions })
    }
}

impl Sink for TopicSink {
    /// A message that is too large is shortened, since it would otherwise stop the run at every start.
    fn send(&self, table: OutputTable, key: &str, message: &[u8]) -> Result<()> {
        let Some(route) = self.tables.iter().position(|&routed| routed == table) else { return Ok(()) };
        let room = self.producer.rooms[route];
        let key = &key[..key.floor_char_boundary(room / 2)];
        self.producer.send(&self.addresses[route].topic, key, &json::fit_to_size(message, room - key.len()))
    }

    fn prepare(&self, _: bool) -> Result<Vec<String>> {
        self.producer.flush().map(|()| Vec::new())
    }

    fn transactions(&self) -> Option<&dyn Transactions> {
        Some(self.transactions.as_ref()?)
    }
}
