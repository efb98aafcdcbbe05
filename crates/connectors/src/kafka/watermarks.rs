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
use super::offset::TopicOffsets;
use crate::source::SplitFilter;
use undrift_core::error::Error;
use undrift_formats::context::IoContext;
use undrift_formats::message::partition::Partition;
use undrift_formats::time::now;
use undrift_runtime::halt::locked;
use undrift_runtime::monitor::Backlog;

const EVERY: Duration = Duration::from_secs(1);
/// A broker that is starting may not know its topics yet, so one is gone only after this long.
const MISSING_FOR: Duration = Duration::from_secs(20);
/// Only lag tools need the last offsets, so a run waits no longer than this for their commit.
const LAST_COMMIT: Duration = Duration::from_secs(5);

/// By topic and partition.
pub type Offsets = BTreeMap<(String, i32), i64>;

/// Where the partitions ended at one moment.
#[derive(Clone)]
pub struct HighWatermarks {
    /// In milliseconds since 1970.
    pub asked_at: i64,
    pub ends: Offsets,
}

struct CommitRequest {
    position: TopicOffsets,
    /// Dropping it tells the requester that the commit is over.
    _done: Sender<()>,
}

pub struct WatermarkPoller {
    /// The error is that a topic has been deleted.
    latest: Arc<Mutex<Option<Result<HighWatermarks, Error>>>>,
    commits: Sender<CommitRequest>,
    /// The polling thread ends when this is dropped.
    _alive: Sender<()>,
}

/// `at` is the beginning, the end, or a time; a time after the last message has no entry.
pub fn offsets(
    consumer: &BaseConsumer<ClientEvents>,
    partitions: &[(String, i32)],
    at: Offset,
) -> KafkaResult<Offsets> {
    // librdkafka refuses an empty list.
    if partitions.is_empty() {
        return Ok(Offsets::new());
    }
    let mut asked = TopicPartitionList::new();
    partitions.iter().try_for_each(|(topic, number)| asked.add_partition_offset(topic, *number, at))?;
    let answer = consumer.offsets_for_times(asked, REQUEST)?;
    let mut found = Offsets::new();
    for partition in answer.elements() {
        partition.error()?;
        if let Offset::Offset(offset) = partition.offset() {
            found.insert((partition.topic().to_owned(), partition.partition()), offset);
        }
    }
    Ok(found)
}

/// Those of a topic's partitions that the filter chooses.
pub fn chosen(topic: &str, numbers: Vec<i32>, splits: Option<&SplitFilter>) -> Vec<(String, i32)> {
    let all = numbers.into_iter().map(|number| Partition { topic: topic.to_owned(), number });
    all.filter(|one| splits.is_none_or(|chooses| chooses(one))).map(|one| (one.topic, one.number)).collect()
}

impl WatermarkPoller {
    /// It keeps the end of the `backlog` up to date, also while nothing is being read.
    pub fn begin(
        consumer: Arc<BaseConsumer<ClientEvents>>,
        topics: Vec<String>,
        splits: Option<SplitFilter>,
        backlog: Weak<Backlog>,
        io: IoContext,
    ) -> Self {
        let (commits, requests) = channel();
        let latest = Arc::new(Mutex::new(None));
        let found = latest.clone();
        let (_alive, ended) = channel();
        let committer = consumer.clone();
        let settings = io.clone();
        std::thread::spawn(move || commit_all(&committer, &requests, &settings));
        std::thread::spawn(move || {
            let mut answered = Instant::now();
            let mut is_away = false;
            let IoContext { progress, monitor, .. } = &io;
            let brokers = &consumer.context().brokers;
            while ended.recv_timeout(EVERY) == Err(RecvTimeoutError::Timeout) {
                let asked_at = now();
                let ends = ends(&consumer, &topics, splits.as_ref());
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
                monitor.source_is_down.store(is_away, Ordering::Relaxed);
                if let Ok(ends) = ends {
                    if let Some(backlog) = backlog.upgrade() {
                        backlog.end.store(ends.values().sum(), Ordering::Relaxed);
                    }
                    *locked(&found) = Some(Ok(HighWatermarks { asked_at, ends }));
                }
            }
        });
        Self { latest, commits, _alive }
    }

    /// What has been found since the last call.
    pub fn take(&self) -> Result<Option<HighWatermarks>, Error> {
        locked(&self.latest).take().transpose()
    }

    pub fn commit(&self, position: TopicOffsets, wait: bool) {
        let (done, finished) = channel();
        if !position.is_empty() && self.commits.send(CommitRequest { position, _done: done }).is_ok() && wait {
            let _ = finished.recv_timeout(LAST_COMMIT);
        }
    }
}

fn ends<'a>(
    consumer: &BaseConsumer<ClientEvents>,
    topics: &'a [String],
    splits: Option<&SplitFilter>,
) -> Result<Offsets, (&'a String, KafkaError)> {
    let mut all = Offsets::new();
    for topic in topics {
        let found = partitions(consumer.client(), topic).map_err(KafkaError::from);
        let ends = found.and_then(|numbers| offsets(consumer, &chosen(topic, numbers, splits), Offset::End));
        all.extend(ends.map_err(|cause| (topic, cause))?);
    }
    Ok(all)
}

/// Commits offsets to the consumer group. Of the requests that have piled up, only the last is sent.
fn commit_all(consumer: &BaseConsumer<ClientEvents>, requests: &Receiver<CommitRequest>, io: &IoContext) {
    let mut warned = false;
    for first in requests {
        let request = requests.try_iter().last().unwrap_or(first);
        let is_away = || io.monitor.source_is_down.load(Ordering::Relaxed);
        if !is_away()
            && let Err(cause) = commit(consumer, &request.position)
            && !is_away()
            && !warned
        {
            warned = true;
            io.progress.warn("group", &format!("Offsets could not be committed to the consumer group: {cause}. Only lag tools need them; give this run a kafka.group.id of its own."));
        }
    }
}

fn commit(consumer: &BaseConsumer<ClientEvents>, position: &TopicOffsets) -> KafkaResult<()> {
    let mut list = TopicPartitionList::new();
    for (topic, offsets) in position {
        for (&number, offset) in offsets {
            list.add_partition_offset(topic, number, Offset::Offset(offset.next))?;
        }
    }
    consumer.commit(&list, CommitMode::Sync)
}
