//! A connector that lives in memory, driven through the registry and the traits alone.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use arrow_array::cast::AsArray;
use arrow_array::{ArrayRef, RecordBatch, StringArray};
use ciborium::cbor;

use crate::connector::{Connector, InputAccess, OutputAccess};
use crate::files::input::InputFiles;
use crate::outlets::{Outlets, Routes};
use crate::registry;
use crate::sink::{Route, Sink, SinkFactory, WriteOptions};
use crate::source::{ReadOptions, Source, SourceFactory, SourcePosition, Split, StartOffset};
use undrift_core::error::Result;
use undrift_formats::context::IoContext;
use undrift_formats::message::batch::{Envelope, Messages};
use undrift_formats::settings::{Delivery, OutputSettings};
use undrift_formats::write::tables::OutputTable;
use undrift_runtime::halt::locked;

pub const CONNECTOR: Connector = Connector {
    schemes: &["memory://"],
    input: Some(InputAccess::Topics(&Memory)),
    output: Some(OutputAccess::Topics(&Memory)),
};
const MESSAGES: [&str; 3] = [r#"{"time":1,"flow":0.5}"#, r#"{"time":2,"flow":0.6}"#, r#"{"time":3,"flow":0.7}"#];
/// The rows of each committed transaction, with its checkpoint's number.
static COMMITTED: Mutex<Vec<(u64, Vec<String>)>> = Mutex::new(Vec::new());

struct Memory;
/// Holds the index of the next message.
struct MemorySource(usize);
/// Holds the rows of the open transaction.
struct MemorySink(Mutex<Vec<String>>);

impl SourceFactory for Memory {
    fn continues(&self, _: &[String], position: &SourcePosition) -> Result<bool> {
        Ok(!position.has_other_than("memory"))
    }

    fn open(&self, _: &[String], options: ReadOptions<'_>, _: &IoContext) -> Result<Box<dyn Source>> {
        Ok(Box::new(MemorySource(options.position.get("memory")?)))
    }
}

impl Source for MemorySource {
    fn splits(&self) -> Vec<Split> {
        vec![Split { partition: None, lag: (MESSAGES.len() - self.0) as i64 }]
    }

    fn read(&mut self, into: &mut Messages, most: usize) -> Result<()> {
        for payload in MESSAGES[self.0..].iter().take(most) {
            self.0 += 1;
            into.push(Envelope { partition: None, offset: self.0 as i64, timestamp: None }, &[], payload.as_bytes());
        }
        Ok(())
    }

    fn has_ended(&self) -> bool {
        self.lag() == 0
    }

    fn position(&self) -> SourcePosition {
        SourcePosition::new("memory", &self.0)
    }

    fn complete_until(&self) -> Option<i64> {
        None
    }
}

impl SinkFactory for Memory {
    fn has_transactions(&self) -> bool {
        true
    }

    fn open(&self, _: &[Route], _: WriteOptions<'_>, _: &IoContext) -> Result<Box<dyn Sink>> {
        Ok(Box::new(MemorySink(Mutex::default())))
    }
}

impl Sink for MemorySink {
    fn write(&self, _: OutputTable, batch: &RecordBatch, _: u64) -> Result<()> {
        locked(&self.0).extend(batch.column(0).as_string::<i32>().iter().flatten().map(str::to_owned));
        Ok(())
    }

    fn prepare(&self, _: bool) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    fn is_transactional(&self) -> bool {
        true
    }

    fn commit(&self, checkpoint: u64) -> Result<()> {
        locked(&COMMITTED).push((checkpoint, std::mem::take(&mut locked(&self.0))));
        Ok(())
    }

    fn recover(&self) -> Result<Option<u64>> {
        Ok(locked(&COMMITTED).last().map(|(checkpoint, _)| *checkpoint))
    }
}

#[test]
fn each_message_reaches_the_sink_once_though_every_start_crashes() -> Result<()> {
    let io = IoContext::default();
    let input = registry::topics(&["memory://in".to_owned()])?.unwrap();
    let to = Some("memory://out".to_owned());
    let output = &OutputSettings { to, delivery: Delivery::ExactlyOnce, ..OutputSettings::default() };
    let options = WriteOptions { output, kafka_output: &io.kafka, run: "", transaction_timeout: Duration::ZERO };
    let mut position = SourcePosition::default();
    for checkpoint in 0..MESSAGES.len() as u64 {
        let outlets = Outlets::connect(options, &io)?;
        let sink = outlets.transactional().unwrap();
        assert_eq!(sink.recover()?, checkpoint.checked_sub(1));
        assert!(input.continues(&position)?);
        let start = StartOffset::Beginning;
        let mut source = input.open(ReadOptions { position: &position, start, is_bounded: true }, &io)?;
        // The second transaction is never committed.
        for commits in [true, false] {
            let mut messages = Messages::default();
            source.read(&mut messages, 1)?;
            let payloads = messages.iter().map(|message| String::from_utf8_lossy(message.payload));
            let rows = Arc::new(StringArray::from_iter_values(payloads)) as ArrayRef;
            sink.begin()?;
            outlets.send(OutputTable::Corrected, &RecordBatch::try_from_iter([("payload", rows)])?, checkpoint)?;
            if commits {
                assert!(outlets.prepare(false)?.is_empty());
                position = source.position();
                sink.commit(checkpoint)?;
            }
        }
    }
    assert_eq!(Vec::from_iter(locked(&COMMITTED).iter().flat_map(|(_, rows)| rows.clone())), MESSAGES);
    Ok(())
}

#[test]
fn a_registered_source_can_be_read_as_a_file() -> Result<()> {
    let files = InputFiles::open(&["memory://in".to_owned()], &IoContext::default(), None)?;
    assert!(files.columns()?.iter().any(|column| column.name == "flow"));
    Ok(())
}

#[test]
fn a_position_of_version_1_belongs_to_the_connector_that_wrote_it() -> Result<()> {
    let stored = cbor!({"topics" => {"in" => {0 => {"next" => 7, "last" => [6, u64::MAX]}}}, "lines" => null});
    let position: SourcePosition = stored.unwrap().deserialized().unwrap();
    let continues = |address: &str| registry::topics(&[address.to_owned()])?.unwrap().continues(&position);
    assert!(continues("kafka://broker/in")? && !continues("kafka://broker/other")? && !continues("memory://in")?);
    assert!(!position.has_other_than("topics"));
    Ok(())
}

#[test]
fn exactly_once_is_refused_across_two_kinds_of_broker() {
    let to = Some("memory://out".to_owned());
    let mut output = OutputSettings { to, alarms_to: Some("kafka://broker/a".to_owned()), ..OutputSettings::default() };
    assert!(Routes::new(&output).is_ok());
    output.delivery = Delivery::ExactlyOnce;
    assert!(Routes::new(&output).is_err_and(|error| error.to_string().contains("one kind of broker")));
}
