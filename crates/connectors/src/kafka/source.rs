//! Some topics as one stream. Partitions that have a backlog are merged by their messages'
//! timestamps, so that a device whose rows are spread over them keeps its order. An idle one is not
//! waited for.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rdkafka::Offset;
use rdkafka::consumer::{BaseConsumer, Consumer};

use super::TopicAddress;
use super::client::{ClientEvents, create, first_contact, properties};
use super::identity::TopicIdCheck;
use super::partition::PartitionReader;
use super::start::{OffsetLoss, PartitionExtent, StartOffset};
use super::watermarks::{HighWatermarks, Offsets, WatermarkPoller, offsets};
use undrift_core::error::{Error, Result};
use undrift_formats::context::IoContext;
use undrift_formats::message::{BATCH_BYTES, Messages, Partition, Stream, StreamPosition};
use undrift_runtime::monitor::Backlog;

pub const GROUP: &str = "undrift";
/// How long the other partitions wait for one whose backlog does not come.
const PATIENCE: Duration = Duration::from_secs(5);
/// Messages with one timestamp have no order across partitions, so they stay in one batch, up to so many.
const MOST_TIED: usize = 32_768;

const DEFAULTS: [(&str, &str); 6] = [
    ("group.id", GROUP),
    ("check.crcs", "true"),
    // A broker gets one fetch at a time, so a long wait for an idle partition would hold up the rest.
    ("fetch.wait.max.ms", "20"),
    ("fetch.queue.backoff.ms", "2"),
    // For each partition.
    ("queued.max.messages.kbytes", "4096"),
    ("fetch.max.bytes", "16777216"),
];
/// The checkpoint alone decides what is read, and nothing is passed over unnoticed.
const FIXED: [(&str, &str); 3] =
    [("enable.auto.commit", "false"), ("enable.partition.eof", "true"), ("auto.offset.reset", "error")];

pub struct TopicStream {
    /// Closing a consumer waits for its broker, and has nothing to save.
    consumer: ManuallyDrop<Arc<BaseConsumer<ClientEvents>>>,
    addresses: Vec<TopicAddress>,
    lanes: Vec<PartitionReader>,
    identity: TopicIdCheck,
    /// The question about the topics' identity has gone unanswered.
    is_unanswered: bool,
    /// Messages that wait for that answer, and the error that came after them.
    held: Messages,
    failure: Option<Error>,
    backlog: Arc<Backlog>,
    survey: WatermarkPoller,
    connector: IoContext,
    is_bounded: bool,
    /// The latest ends, and the oldest that have not been reached.
    ends: Offsets,
    goal: Option<HighWatermarks>,
    complete_until: Option<i64>,
    /// Topics that an earlier run read keep their marks.
    earlier: StreamPosition,
}

impl TopicStream {
    /// `start` is for topics that `earlier` does not know.
    pub fn open(
        addresses: &[TopicAddress],
        earlier: &StreamPosition,
        start: StartOffset,
        is_bounded: bool,
        connector: &IoContext,
    ) -> Result<Self> {
        let (brokers, given) =
            (TopicAddress::common_brokers(addresses, "input's topics")?, properties(&connector.kafka)?);
        for (key, _) in FIXED.iter().filter(|(key, value)| given.get(*key).is_some_and(|asked| asked != value)) {
            connector
                .progress
                .note(&format!("`kafka.{key}` is not used: the checkpoint and stream.start decide what is read."));
        }
        let consumer: BaseConsumer<ClientEvents> = create(brokers, &DEFAULTS, &given, &FIXED, connector)?;
        let consumer = ManuallyDrop::new(Arc::new(consumer));
        let mut topics = Vec::from_iter(addresses.iter().map(|address| address.topic.clone()));
        topics.sort();
        topics.dedup();
        let mut partitions = Vec::new();
        for topic in &topics {
            let numbers = first_contact(consumer.client(), topic, || serve(&consumer))?;
            let mut known = earlier.topics.get(topic).into_iter().flatten().filter(|_| !connector.stream.skip_lost);
            if let Some((&number, &mark)) = known.find(|(number, _)| !numbers.contains(number)) {
                return Err(OffsetLoss::Replaced.error(&Partition { topic: topic.clone(), number }, mark));
            }
            partitions.extend(numbers.into_iter().map(|number| (topic.clone(), number)));
        }
        partitions.sort();
        let identity = TopicIdCheck::learn(brokers, &topics, &given, connector)?;
        let backlog = connector.monitor.backlog();
        let growing = if is_bounded { Default::default() } else { Arc::downgrade(&backlog) };
        let mut this = Self {
            survey: WatermarkPoller::begin(Arc::clone(&consumer), topics, growing, connector.clone()),
            consumer,
            addresses: addresses.to_vec(),
            lanes: Vec::new(),
            identity,
            is_unanswered: false,
            held: Messages::default(),
            failure: None,
            backlog,
            connector: connector.clone(),
            is_bounded,
            ends: Offsets::new(),
            goal: None,
            complete_until: None,
            earlier: earlier.clone(),
        };
        this.add(&partitions, start)?;
        this.backlog.end.store(this.ends.values().sum(), Ordering::Relaxed);
        this.settle();
        Ok(this)
    }

    /// Starts again from what has been handed on, as a restart would, and so finds out what has become of the topics.
    fn reopen(&mut self) -> Result<()> {
        let fresh =
            Self::open(&self.addresses, &self.position(), StartOffset::Beginning, self.is_bounded, &self.connector)?;
        let stale = std::mem::replace(self, fresh).consumer;
        std::thread::spawn(move || drop(ManuallyDrop::into_inner(stale)));
        Ok(())
    }

    fn offsets(&self, partitions: &[(String, i32)], at: Offset) -> Result<Offsets> {
        let (began, brokers) = (Instant::now(), &self.consumer.context().brokers);
        loop {
            match offsets(&self.consumer, partitions, at) {
                Ok(found) => return Ok(found),
                Err(cause) if self.lanes.is_empty() && began.elapsed() > 2 * PATIENCE => {
                    return Err(Error::failure(format!(
                        "Kafka at {brokers} does not say what the topic `{}` holds: {cause}. Check that the addresses which its brokers advertise can be reached from here.",
                        partitions[0].0
                    )));
                }
                Err(_) => self.connector.halt.wait_for("Kafka", Duration::from_millis(200))?,
            }
        }
    }

    fn add(&mut self, partitions: &[(String, i32)], start: StartOffset) -> Result<()> {
        let (oldest, ends) = (self.offsets(partitions, Offset::Beginning)?, self.offsets(partitions, Offset::End)?);
        let asked = match start {
            StartOffset::Beginning => oldest.clone(),
            StartOffset::End => ends.clone(),
            StartOffset::Time(time) => self.offsets(partitions, Offset::Offset(time))?,
        };
        for key @ (topic, number) in partitions {
            let [oldest, end] = [&oldest, &ends].map(|offsets| offsets.get(key).copied().unwrap_or(0));
            let partition = Partition { topic: topic.clone(), number: *number };
            let extent = PartitionExtent { oldest, end, topic_id: self.identity.of(topic) };
            let mark = match self.earlier.topics.get(topic) {
                // A partition that was added since is read whole.
                Some(marks) => marks.get(number).copied().unwrap_or(extent.mark_at(oldest)),
                None => extent.mark_at(asked.get(key).map_or(end, |&offset| offset.min(end))),
            };
            let mut lane = PartitionReader::open(&self.consumer, partition, mark, extent, &self.connector)?;
            lane.limit = self.is_bounded.then_some(end);
            self.lanes.push(lane);
        }
        self.ends.extend(ends);
        Ok(())
    }

    /// How many offsets lie between the lanes and these ends.
    fn behind(&self, ends: &Offsets) -> i64 {
        let of = |lane: &PartitionReader| {
            Some(ends.get(&(lane.partition.topic.clone(), lane.partition.number))? - lane.settled.next)
        };
        self.lanes.iter().filter_map(of).map(|count| count.max(0)).sum()
    }

    /// Returns whether the survey had news.
    fn follow_survey(&mut self) -> Result<bool> {
        let news = self.survey.take()?;
        let has_news = news.is_some();
        if let Some((asked, ends)) = news {
            let added = Vec::from_iter(ends.keys().filter(|key| !self.ends.contains_key(key)).cloned());
            if !added.is_empty() && !self.is_bounded {
                self.add(&added, StartOffset::Beginning)?;
                self.connector.progress.inform("partitions", &format!("Now reading {} partitions.", self.lanes.len()));
            }
            self.goal.get_or_insert_with(|| (asked, ends.clone()));
            self.ends.extend(ends.into_iter().filter(|_| !self.is_bounded));
        }
        if self.goal.as_ref().is_some_and(|(_, ends)| self.behind(ends) == 0) {
            self.complete_until = self.goal.take().map(|(asked, _)| asked);
        }
        Ok(has_news)
    }

    /// Reads about `most` messages into `held`.
    fn gather(&mut self, most: usize) -> Result<()> {
        let into = &mut self.held;
        // One partition has no other to keep in step with.
        let deadline = (self.lanes.len() > 1).then(|| Instant::now() + PATIENCE);
        self.lanes.iter_mut().try_for_each(|lane| lane.fill(deadline, into, &self.connector))?;
        let timestamp = |lane: &PartitionReader| lane.head.map(|head| head.timestamp);
        while let Some(earliest) = self.lanes.iter().filter_map(timestamp).min() {
            if into.len() >= most || into.bytes() >= BATCH_BYTES {
                break;
            }
            for lane in &mut self.lanes {
                while timestamp(lane).is_some_and(|own| own <= earliest)
                    && into.len() < most + MOST_TIED
                    && into.bytes() < 8 * BATCH_BYTES
                {
                    lane.give(into);
                    lane.fill(deadline, into, &self.connector)?;
                }
            }
        }
        Ok(())
    }

    fn is_settled(&self) -> bool {
        self.held.is_empty() && self.lanes.iter().all(|lane| lane.settled == lane.mark)
    }

    fn settle(&mut self) {
        self.lanes.iter_mut().for_each(|lane| lane.settled = lane.mark);
        self.backlog.read.store(self.lanes.iter().map(|lane| lane.settled.next).sum(), Ordering::Relaxed);
    }

    /// Hands on what is held, once it is known to be from the topics that were opened.
    fn release(&mut self, into: &mut Messages) -> Result<()> {
        if self.is_unanswered && self.connector.monitor.source_is_away.load(Ordering::Relaxed) {
            return Ok(());
        }
        let answer = self.identity.is_unchanged();
        let was_unanswered = std::mem::replace(&mut self.is_unanswered, answer.is_err());
        match answer {
            Ok(true) => {
                into.append(std::mem::take(&mut self.held));
                self.settle();
            }
            Ok(false) => self.reopen()?,
            Err(cause) if !was_unanswered => {
                let brokers = &self.consumer.context().brokers;
                let message = format!("Kafka at {brokers} does not describe its topics: {cause}. Trying again.");
                self.connector.progress.warn("outage", &message);
            }
            Err(_) => {}
        }
        Ok(())
    }
}

/// No message comes this way, only reports. Each poll takes one, and says nothing of those that it handled itself.
fn serve(consumer: &BaseConsumer<ClientEvents>) {
    (0..16).for_each(|_| drop(consumer.poll(Duration::ZERO)));
}

impl Stream for TopicStream {
    fn poll(&mut self, into: &mut Messages, most: usize) -> Result<()> {
        drop(self.consumer.poll(Duration::ZERO));
        let mut has_news = false;
        if self.is_settled() {
            self.failure.clone().map_or(Ok(()), Err)?;
            if self.lanes.iter().any(PartitionReader::is_refused) {
                self.reopen()?;
            }
            has_news = self.follow_survey()?;
            self.failure = self.gather(most.saturating_sub(into.len())).err();
            self.lanes.iter_mut().for_each(|lane| lane.remember(&self.held));
        }
        if has_news || !self.is_settled() { self.release(into) } else { Ok(()) }
    }

    fn has_ended(&self) -> bool {
        self.lanes.iter().all(PartitionReader::has_ended) && self.is_settled() && self.failure.is_none()
    }

    fn fails_cleanly(&self) -> bool {
        true
    }

    fn lag(&self) -> i64 {
        self.behind(&self.ends)
    }

    fn complete_until(&self) -> Option<i64> {
        self.complete_until
    }

    fn position(&self) -> StreamPosition {
        let mut position = self.earlier.clone();
        self.lanes.iter().for_each(|lane| _ = position.topics.remove(&lane.partition.topic));
        for PartitionReader { partition, settled, .. } in &self.lanes {
            position.topics.entry(partition.topic.clone()).or_default().insert(partition.number, *settled);
        }
        position
    }

    fn acknowledge(&self, position: &StreamPosition, is_last: bool) {
        let mut own = position.clone();
        own.topics.retain(|topic, _| self.lanes.iter().any(|lane| lane.partition.topic == *topic));
        self.survey.commit(&own, is_last);
    }
}
