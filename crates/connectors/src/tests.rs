//! A connector that lives in memory, driven through the registry and the traits alone.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use arrow_array::{ArrayRef, RecordBatch, StringArray};
use ciborium::cbor;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use crate::connector::{Connector, InputAccess, OutputAccess};
use crate::files::input::InputFiles;
use crate::outlets::{Outlets, Routes};
use crate::registry;
use crate::sink::{Route, Sink, SinkFactory, Transactions, WriteOptions};
use crate::source::{ReadOptions, Source, SourceFactory, SourcePosition, Split, SplitFilter, StartOffset};
use undrift_core::error::Result;
use undrift_formats::context::IoContext;
use undrift_formats::message::batch::{Envelope, Messages};
use undrift_formats::message::partition::Partition;
use undrift_formats::settings::{Delivery, OutputSettings};
use undrift_formats::write::tables::OutputTable;
use undrift_runtime::halt::locked;

pub const CONNECTOR: Connector = Connector {
    schemes: &["memory://"],
    input: Some(InputAccess::Topics(&Memory)),
    output: Some(OutputAccess::Topics(&Memory)),
    settings: &[],
};
/// Each is the only message of a split.
const MESSAGES: [&str; 3] = [r#"{"time":1,"flow":0.5}"#, r#"{"time":2,"flow":0.6}"#, r#"{"time":3,"flow":0.7}"#];
/// The keys of each committed transaction, with its checkpoint's number.
static COMMITTED: Mutex<Vec<(u64, Vec<String>)>> = Mutex::new(Vec::new());

struct Memory;
struct MemorySource {
    partitions: Vec<Arc<Partition>>,
    /// The numbers of those that have been read.
    read: BTreeSet<i32>,
}
/// Holds the keys of the open transaction.
struct MemorySink(Mutex<Vec<String>>);

impl SourceFactory for Memory {
    fn continues(&self, _: &[String], position: &SourcePosition) -> Result<bool> {
        Ok(!position.has_other_than("memory"))
    }

    fn open(&self, _: &[String], options: ReadOptions<'_>, _: &IoContext) -> Result<Box<dyn Source>> {
        let all = (0..3).map(|number| Arc::new(Partition { topic: "in".to_owned(), number }));
        let partitions = all.filter(|partition| options.splits.is_none_or(|chooses| chooses(partition))).collect();
        Ok(Box::new(MemorySource { partitions, read: options.position.get("memory")? }))
    }

    fn merge(&self, positions: &[SourcePosition]) -> Result<SourcePosition> {
        let read = positions.iter().map(|position| position.get("memory")).collect::<Result<Vec<Vec<i32>>>>()?;
        Ok(SourcePosition::new("memory", &read.concat()))
    }
}

impl Source for MemorySource {
    fn splits(&self) -> Vec<Split> {
        let lag = |partition: &Partition| i64::from(!self.read.contains(&partition.number));
        self.partitions.iter().map(|own| Split { partition: Some(own.clone()), lag: lag(own) }).collect()
    }

    fn read(&mut self, into: &mut Messages, most: usize) -> Result<()> {
        for partition in self.partitions.iter().filter(|partition| self.read.insert(partition.number)).take(most) {
            let envelope = Envelope { partition: Some(partition.clone()), offset: 0, timestamp: None };
            into.push(envelope, &[], MESSAGES[partition.number as usize].as_bytes());
        }
        Ok(())
    }

    fn has_ended(&self) -> bool {
        self.lag() == 0
    }

    fn position(&self) -> SourcePosition {
        SourcePosition::new("memory", &self.read)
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
    fn send(&self, _: OutputTable, key: &str, _: &[u8]) -> Result<()> {
        locked(&self.0).push(key.to_owned());
        Ok(())
    }

    fn prepare(&self, _: bool) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    fn transactions(&self) -> Option<&dyn Transactions> {
        Some(self)
    }
}

impl Transactions for MemorySink {
    fn begin(&self) -> Result<()> {
        Ok(())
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
    let options = WriteOptions { output, run: "", transaction_timeout: Duration::ZERO };
    let mut position = SourcePosition::default();
    for checkpoint in 0..MESSAGES.len() as u64 {
        let outlets = Outlets::connect(options, &io)?;
        let sink = outlets.transactions().unwrap();
        assert_eq!(sink.recover()?, checkpoint.checked_sub(1));
        assert!(input.continues(&position)?);
        let start = StartOffset::Beginning;
        let mut source = input.open(ReadOptions { position: &position, start, is_bounded: true, splits: None }, &io)?;
        // The second transaction is never committed.
        for commits in [true, false] {
            let mut messages = Messages::default();
            source.read(&mut messages, 1)?;
            let payloads = messages.iter().map(|message| String::from_utf8_lossy(message.payload));
            // A row's device is its message's key.
            let rows = Arc::new(StringArray::from_iter_values(payloads)) as ArrayRef;
            sink.begin()?;
            outlets.send(OutputTable::Corrected, &RecordBatch::try_from_iter([("device", rows)])?, checkpoint)?;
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
fn readers_of_some_splits_merge_their_positions_and_another_reads_the_rest() {
    let cluster = rdkafka::mocking::MockCluster::new(1).unwrap();
    cluster.create_topic("in", 3, 1).unwrap();
    let brokers = cluster.bootstrap_servers();
    let producer: BaseProducer = rdkafka::ClientConfig::new().set("bootstrap.servers", &brokers).create().unwrap();
    for (payload, number) in MESSAGES.into_iter().zip(0..) {
        producer.send(BaseRecord::<str, str>::to("in").partition(number).payload(payload)).unwrap();
    }
    producer.flush(Duration::from_secs(60)).unwrap();
    for address in ["memory://in".to_owned(), format!("kafka://{brokers}/in")] {
        let input = registry::topics(&[address]).unwrap().unwrap();
        let read = |position: &SourcePosition, splits: Option<&SplitFilter>, expected: &[&str]| {
            let options = ReadOptions { position, start: StartOffset::Beginning, is_bounded: true, splits };
            let mut source = input.open(options, &IoContext::default()).unwrap();
            let mut messages = Messages::default();
            let began = std::time::Instant::now();
            while !source.has_ended() {
                assert!(began.elapsed() < Duration::from_secs(60));
                source.read(&mut messages, 10).unwrap();
                std::thread::sleep(Duration::from_millis(1));
            }
            assert_eq!(Vec::from_iter(messages.iter().map(|it| String::from_utf8_lossy(it.payload))), expected);
            source.position()
        };
        let only = |number: i32| -> SplitFilter { Arc::new(move |partition| partition.number == number) };
        // The second reader goes on from the first's position, and the third has no split.
        let first = read(&SourcePosition::default(), Some(&only(0)), &MESSAGES[..1]);
        let others = [read(&first, Some(&only(1)), &MESSAGES[1..2]), read(&first, Some(&only(7)), &[])];
        read(&input.merge(&[&others[..], &[first]].concat()).unwrap(), None, &MESSAGES[2..]);
    }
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
