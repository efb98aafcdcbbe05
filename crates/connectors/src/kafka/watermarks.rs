//! One thread asks the brokers each second where the topics end, and another tells them how far we are.
//! Those calls block during an outage, and the source must not. A commit may block for all of it, so it
//! cannot share the thread that is to notice one.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::{Offset, TopicPartitionList};

use super::client::{ClientEvents, REQUEST, partitions};
use undrift_core::error::Error;
use undrift_formats::context::IoContext;
use undrift_formats::message::StreamPosition;
use undrift_formats::time::now;
use undrift_runtime::halt::locked;
use undrift_runtime::monitor::Backlog;

const EVERY: Duration = Duration::from_secs(1);
/// A broker that is starting may not know its topics yet, so one is gone only after so long.
const MISSING_FOR: Duration = Duration::from_secs(20);
/// The last offsets are a courtesy to lag tools, and worth no longer a wait.
const LAST_COMMIT: Duration = Duration::from_secs(5);

/// By topic and partition.
pub type Offsets = BTreeMap<(String, i32), i64>;

/// Where the partitions ended at a moment, in milliseconds since 1970.
pub type HighWatermarks = (i64, Offsets);

pub struct WatermarkPoller {
    /// The error is that a topic has been deleted.
    latest: Arc<Mutex<Option<Result<HighWatermarks, Error>>>>,
    commits: Sender<(StreamPosition, Sender<()>)>,
    /// The asking ends when this is dropped.
    _alive: Sender<()>,
}

/// `at` is the beginning, the end, or a time; a time after the last message has no entry.
pub fn offsets(
    consumer: &BaseConsumer<ClientEvents>,
    partitions: &[(String, i32)],
    at: Offset,
) -> KafkaResult<Offsets> {
    let mut asked = TopicPartitionList::new();
    partitions.iter().try_for_each(|(topic, number)| asked.add_partition_offset(topic, *number, at))?;
    let (answer, mut found) = (consumer.offsets_for_times(asked, REQUEST)?, Offsets::new());
    for partition in answer.elements() {
        partition.error()?;
        if let Offset::Offset(offset) = partition.offset() {
            found.insert((partition.topic().to_owned(), partition.partition()), offset);
        }
    }
    Ok(found)
}

impl WatermarkPoller {
    /// It keeps the end of the `backlog` up to date, also while nothing is being read.
    pub fn begin(
        consumer: Arc<BaseConsumer<ClientEvents>>,
        topics: Vec<String>,
        backlog: Weak<Backlog>,
        connector: IoContext,
    ) -> Self {
        let ((commits, requests), latest) = (channel::<(StreamPosition, Sender<()>)>(), Arc::new(Mutex::new(None)));
        let (found, (_alive, ended)) = (latest.clone(), channel());
        let (committer, settings) = (consumer.clone(), connector.clone());
        std::thread::spawn(move || commit_all(&committer, &requests, &settings));
        std::thread::spawn(move || {
            let (mut answered, mut is_away) = (Instant::now(), false);
            let IoContext { progress, monitor, .. } = &connector;
            let brokers = &consumer.context().brokers;
            while ended.recv_timeout(EVERY) == Err(RecvTimeoutError::Timeout) {
                let (asked, ends) = (now(), ends(&consumer, &topics));
                let is_missing =
                    matches!(&ends, Err((_, KafkaError::MetadataFetch(RDKafkaErrorCode::UnknownTopicOrPartition))));
                match (&ends, is_away) {
                    (Err((topic, _)), true) if is_missing && answered.elapsed() > MISSING_FOR => {
                        *locked(&found) = Some(Err(Error::failure(format!(
                            "the topic `{topic}` has been deleted from {brokers}. Once it is there again, go on with stream.skip_lost=true."
                        ))))
                    }
                    (Err((_, cause)), false) => {
                        progress.warn("outage", &format!("Kafka at {brokers} does not answer: {cause}. Trying again."))
                    }
                    (Ok(_), true) => progress.inform("recovered", &format!("Kafka at {brokers} answers again.")),
                    _ => {}
                }
                (answered, is_away) = (if is_missing { answered } else { Instant::now() }, ends.is_err());
                monitor.source_is_away.store(is_away, Ordering::Relaxed);
                if let Ok(ends) = ends {
                    if let Some(backlog) = backlog.upgrade() {
                        backlog.end.store(ends.values().sum(), Ordering::Relaxed);
                    }
                    *locked(&found) = Some(Ok((asked, ends)));
                }
            }
        });
        Self { latest, commits, _alive }
    }

    /// What has been found since the last call.
    pub fn take(&self) -> Result<Option<HighWatermarks>, Error> {
        locked(&self.latest).take().transpose()
    }

    pub fn commit(&self, position: &StreamPosition, wait: bool) {
        let (done, finished) = channel();
        if self.commits.send((position.clone(), done)).is_ok() && wait {
            let _ = finished.recv_timeout(LAST_COMMIT);
        }
    }
}

fn ends<'a>(consumer: &BaseConsumer<ClientEvents>, topics: &'a [String]) -> Result<Offsets, (&'a String, KafkaError)> {
    let mut all = Offsets::new();
    for topic in topics {
        let found =
            partitions(consumer.client(), topic, REQUEST).and_then(|found| found.map_err(KafkaError::MetadataFetch));
        let named = found.map(|numbers| Vec::from_iter(numbers.into_iter().map(|number| (topic.clone(), number))));
        all.extend(named.and_then(|named| offsets(consumer, &named, Offset::End)).map_err(|cause| (topic, cause))?);
    }
    Ok(all)
}

/// Of the positions that have piled up, only the last.
fn commit_all(
    consumer: &BaseConsumer<ClientEvents>,
    requests: &Receiver<(StreamPosition, Sender<()>)>,
    connector: &IoContext,
) {
    let mut warned = false;
    for first in requests {
        let (position, _done) = requests.try_iter().last().unwrap_or(first);
        let is_away = || connector.monitor.source_is_away.load(Ordering::Relaxed);
        let cause = (!is_away()).then(|| commit(consumer, &position).err()).flatten();
        if let Some(cause) = cause.filter(|_| !is_away() && !std::mem::replace(&mut warned, true)) {
            connector.progress.warn("group", &format!("Offsets could not be committed to the consumer group: {cause}. Only lag tools need them; give this run a kafka.group.id of its own."));
        }
    }
}

fn commit(consumer: &BaseConsumer<ClientEvents>, position: &StreamPosition) -> KafkaResult<()> {
    let mut list = TopicPartitionList::new();
    for (topic, marks) in &position.topics {
        marks
            .iter()
            .try_for_each(|(&number, mark)| list.add_partition_offset(topic, number, Offset::Offset(mark.next)))?;
    }
    consumer.commit(&list, CommitMode::Sync)
}
