//! Anchors that come as messages, with the fields that a table has as columns.

use super::ids::AnchorIds;
use super::{AnchorRecord, AnchorTable, TIMES, entry, resolve};
use crate::kafka::TopicAddress;
use crate::kafka::source::TopicStream;
use crate::kafka::start::StartOffset;
use crate::records::{Record, Records, misspells};
use undrift_core::error::Result;
use undrift_formats::context::IoContext;
use undrift_formats::header::Header;
use undrift_formats::message::decoder::Decoder;
use undrift_formats::message::layout::{EXTRA, FieldType, StreamColumn, StreamLayout};
use undrift_formats::message::{Messages, Stream, StreamPosition};
use undrift_formats::rejects::{Parsed, flaw};
use undrift_formats::settings::StreamSettings;
use undrift_formats::time::Clock;

const TEXTS: [&str; 8] = ["device", "channel", "kind", "id", "reference", "gain", "offset", "uncertainty"];
const BATCH_MESSAGES: usize = 4096;

pub struct AnchorTopics {
    pub stream: TopicStream,
    decoder: Decoder,
    header: Header,
    ids: AnchorIds,
    channels: Vec<String>,
    clock: Clock,
    has_devices: bool,
}

impl AnchorTopics {
    /// An old anchor still says how a sensor stands, so they are read from the beginning.
    pub fn connect(
        inputs: &[String],
        earlier: &StreamPosition,
        is_bounded: bool,
        connector: &IoContext,
    ) -> Result<TopicStream> {
        let addresses: Vec<TopicAddress> =
            inputs.iter().map(|input| TopicAddress::parse(input)).collect::<Result<_>>()?;
        TopicStream::open(&addresses, earlier, StartOffset::Beginning, is_bounded, connector)
    }

    /// `logs` are their channels, their clock, and whether they name devices. `earlier` anchors may be withdrawn.
    pub fn new(
        inputs: &[String],
        stream: TopicStream,
        logs: (&[String], &Clock, bool),
        earlier: &[&AnchorRecord],
        connector: &IoContext,
    ) -> Result<Self> {
        let (channels, clock, has_devices) = logs;
        let time = if clock.is_numeric() {
            FieldType::Real
        } else if clock.zone.is_some() {
            FieldType::Text
        } else {
            FieldType::Instant
        };
        let kinds = TEXTS.map(|name| (name, FieldType::Text)).into_iter().chain(TIMES.map(|name| (name, time)));
        let slots = kinds
            .map(|(name, kind)| StreamColumn { name: name.to_owned(), kind, needed: kind != FieldType::Text })
            .collect();
        let layout = StreamLayout { slots, key: Some(0), timestamp: None, as_fallback: true, avro_id: None };
        // The paths and the local schema are the telemetry's.
        let schema_registry = connector.stream.schema_registry.clone();
        let own = IoContext {
            stream: StreamSettings { schema_registry, ..Default::default() },
            input: Default::default(),
            ..connector.clone()
        };
        Ok(Self {
            stream,
            header: Header::new(&inputs.join(", "), layout.columns()),
            decoder: Decoder::new(layout, &own)?,
            ids: AnchorIds::of_stream(earlier.iter().copied()),
            channels: channels.to_vec(),
            clock: clock.clone(),
            has_devices,
        })
    }

    /// Those that have come since the last call.
    pub fn poll(&mut self) -> Result<AnchorTable> {
        let mut messages = Messages::default();
        self.stream.poll(&mut messages, BATCH_MESSAGES)?;
        if messages.is_empty() {
            return Ok(AnchorTable::default());
        }
        let records = Records::of(self.header.clone(), self.decoder.decode(messages)?);
        let entries = records.rows().map(|record| {
            (record, check_spelling(record).and_then(|()| entry(record, &self.channels, &self.clock, self.has_devices)))
        });
        Ok(resolve(&records, entries.collect(), &mut self.ids))
    }
}

/// Other fields are ignored, so one that misspells `channel` would make the anchor about all.
fn check_spelling(record: Record<'_>) -> Parsed<()> {
    let others = record
        .text(EXTRA)
        .and_then(|text| serde_json::from_str::<serde_json::Map<_, _>>(text).ok())
        .unwrap_or_default();
    let absent = TEXTS.iter().chain(&TIMES).filter(|name| record.text(name).is_none());
    let mut pairs = absent.flat_map(|meant| others.keys().map(move |name| (name, meant)));
    let wrong = pairs.find(|(name, meant)| name.eq_ignore_ascii_case(meant) || misspells(name, meant));
    wrong.map_or(Ok(()), |(name, meant)| {
        Err(flaw(format!("the field `{name}` cannot be taken for `{meant}`; check its spelling and its type")))
    })
}
