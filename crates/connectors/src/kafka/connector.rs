//! Kafka's entry in the registry.

use super::address::{SCHEME, TopicAddress};
use super::offset::{POSITION, TopicOffsets};
use super::sink::TopicSink;
use super::source::TopicSource;
use crate::connector::{Connector, InputAccess, OutputAccess};
use crate::sink::{Route, Sink, SinkFactory, WriteOptions};
use crate::source::{ReadOptions, Source, SourceFactory, SourcePosition};
use undrift_core::error::Result;
use undrift_formats::context::IoContext;

pub const OUTPUT: OutputAccess = OutputAccess::Topics(&KafkaFactory);
pub const CONNECTOR: Connector =
    Connector { schemes: &[SCHEME], input: Some(InputAccess::Topics(&KafkaFactory)), output: Some(OUTPUT) };

struct KafkaFactory;

impl SourceFactory for KafkaFactory {
    fn check(&self, address: &str) -> Result<()> {
        TopicAddress::parse(address).map(drop)
    }

    fn continues(&self, addresses: &[String], position: &SourcePosition) -> Result<bool> {
        let known: TopicOffsets = position.get(POSITION)?;
        Ok(TopicAddress::parse_all(addresses)?.iter().any(|address| known.contains_key(&address.topic)))
    }

    fn open(&self, addresses: &[String], options: ReadOptions<'_>, io: &IoContext) -> Result<Box<dyn Source>> {
        let ReadOptions { position, start, is_bounded } = options;
        let addresses = TopicAddress::parse_all(addresses)?;
        Ok(Box::new(TopicSource::open(&addresses, position.get(POSITION)?, start, is_bounded, io)?))
    }
}

impl SinkFactory for KafkaFactory {
    fn check(&self, address: &str) -> Result<()> {
        TopicAddress::parse(address).map(drop)
    }

    fn has_transactions(&self) -> bool {
        true
    }

    fn open(&self, routes: &[Route], options: WriteOptions<'_>, io: &IoContext) -> Result<Box<dyn Sink>> {
        Ok(Box::new(TopicSink::open(routes, options, io)?))
    }
}
