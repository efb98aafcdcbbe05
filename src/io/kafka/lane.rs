//! One partition on its way in. Each has a queue of its own, so that librdkafka holds back those
//! that are ahead, and a backlog takes no memory.

use std::ffi::CString;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::consumer::base_consumer::PartitionQueue;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{Message, Offset, TopicPartitionList};
use twox_hash::XxHash3_64;

use super::client::{Context, REQUEST};
use super::start::{Loss, first_offset};
use crate::error::{Error, Result};
use crate::io::connector::Connector;
use crate::io::message::{Envelope, Mark, Messages, Partition};

const STEP: Duration = Duration::from_millis(10);

pub struct Lane {
    pub partition: Arc<Partition>,
    pub mark: Mark,
    /// A bounded run stops at this offset.
    pub limit: Option<i64>,
    consumer: Arc<BaseConsumer<Context>>,
    queue: PartitionQueue<Context>,
    topic: CString,
    /// The next message's offset and timestamp, if it has been fetched into `key` and `payload`.
    pub head: Option<(i64, Option<i64>)>,
    key: Vec<u8>,
    payload: Vec<u8>,
    /// The place of the last message given, in the batch that is being filled.
    given: Option<usize>,
    /// Nothing more is coming for now, so nobody should wait for it.
    is_quiet: bool,
    /// The mark's last message has yet to come again.
    unverified: bool,
}

fn digest(key: &[u8], payload: &[u8], timestamp: Option<i64>) -> u64 {
    XxHash3_64::oneshot_with_seed(XxHash3_64::oneshot_with_seed(timestamp.unwrap_or(0) as u64, key), payload)
}

impl Lane {
    /// `oldest` is the offset of the partition's oldest message.
    pub fn open(
        consumer: &Arc<BaseConsumer<Context>>,
        partition: Partition,
        mark: Mark,
        oldest: i64,
        connector: &Connector,
    ) -> Result<Self> {
        let unknown = || Error::failure(format!("the topic `{}` cannot be read. Check its name.", partition.topic));
        let mut queue = consumer.split_partition_queue(&partition.topic, partition.number).ok_or_else(unknown)?;
        let (topic, halt) = (CString::new(partition.topic.as_str()).map_err(|_| unknown())?, connector.halt.clone());
        queue.set_nonempty_callback(move || halt.wake());
        let (limit, head, key, payload, given, is_quiet) = Default::default();
        let (partition, consumer, from) = (Arc::new(partition), consumer.clone(), first_offset(mark, oldest));
        let lane = Self {
            partition,
            mark,
            limit,
            consumer,
            queue,
            topic,
            head,
            key,
            payload,
            given,
            is_quiet,
            unverified: from < mark.next,
        };
        lane.consumer.incremental_assign(&lane.at(from)?).map_err(|cause| lane.unreadable(&cause))?;
        Ok(lane)
    }

    fn at(&self, offset: i64) -> Result<TopicPartitionList> {
        let (mut list, Partition { topic, number }) = (TopicPartitionList::new(), &*self.partition);
        list.add_partition_offset(topic, *number, Offset::Offset(offset)).map_err(|cause| self.unreadable(&cause))?;
        Ok(list)
    }

    fn unreadable(&self, cause: &KafkaError) -> Error {
        let (Partition { topic, number }, next) = (&*self.partition, self.mark.next);
        Error::failure(format!(
            "cannot read the topic `{topic}`, partition {number}, at offset {next}: {cause}. Check the topic, and this user's rights to it."
        ))
    }

    pub fn has_ended(&self) -> bool {
        self.limit.is_some_and(|limit| self.mark.next >= limit) && !self.unverified
    }

    /// Whether the broker's last answer spoke of messages that have not come yet.
    fn has_backlog(&self) -> bool {
        let (mut oldest, mut end, client) = (-1, -1, self.consumer.client().native_ptr());
        // SAFETY: the client and the name outlive the call, which only reads what librdkafka has cached.
        unsafe {
            rdkafka::bindings::rd_kafka_get_watermark_offsets(
                client,
                self.topic.as_ptr(),
                self.partition.number,
                &mut oldest,
                &mut end,
            );
        }
        !self.is_quiet && (end < 0 || end > self.mark.next || self.unverified)
    }

    /// Fetches the next message. Until `deadline` it waits for one that is known to be on its way.
    pub fn fill(&mut self, deadline: Option<Instant>, into: &mut Messages, connector: &Connector) -> Result<()> {
        let mut timeout = Duration::ZERO;
        while self.head.is_none() && !self.has_ended() {
            let fetched = self.queue.poll(timeout).map(|result| {
                let message = result?;
                message.key().unwrap_or_default().clone_into(&mut self.key);
                message.payload().unwrap_or_default().clone_into(&mut self.payload);
                Ok((message.offset(), message.timestamp().to_millis()))
            });
            match fetched {
                Some(Ok((offset, timestamp))) => self.admit(offset, timestamp, into, connector)?,
                Some(Err(cause)) => self.handle(&cause, connector)?,
                None => {
                    let Some(deadline) = deadline.filter(|_| self.has_backlog()) else { break };
                    (self.is_quiet, timeout) = (Instant::now() > deadline || connector.halt.is_asked(), STEP);
                }
            }
            timeout = if self.is_quiet { Duration::ZERO } else { timeout };
        }
        Ok(())
    }

    fn admit(&mut self, offset: i64, timestamp: Option<i64>, into: &mut Messages, connector: &Connector) -> Result<()> {
        self.is_quiet = false;
        if std::mem::take(&mut self.unverified) && offset < self.mark.next {
            let is_same = self.mark.last == Some((offset, digest(&self.key, &self.payload, timestamp)));
            return if is_same { Ok(()) } else { self.recover(Some(Loss::Replaced), connector) };
        }
        match self.limit.filter(|&limit| offset >= limit) {
            _ if offset < self.mark.next => into.repeats += 1,
            Some(limit) => self.mark.next = self.mark.next.max(limit),
            None => self.head = Some((offset, timestamp)),
        }
        Ok(())
    }

    fn handle(&mut self, cause: &KafkaError, connector: &Connector) -> Result<()> {
        use RDKafkaErrorCode::{
            AutoOffsetReset, BadCompression, BadMessage, LogTruncation, MessageSizeTooLarge, NotImplemented,
            TopicAuthorizationFailed,
        };
        match cause {
            KafkaError::PartitionEOF(_) => {
                // Transaction markers, aborted and compacted messages take offsets and give nothing.
                let end = self.limit.or_else(|| {
                    let positions = self.consumer.position().ok()?;
                    positions.find_partition(&self.partition.topic, self.partition.number)?.offset().to_raw()
                });
                (self.mark.next, self.is_quiet, self.unverified) = (self.mark.next.max(end.unwrap_or(0)), true, false);
                Ok(())
            }
            KafkaError::MessageConsumption(AutoOffsetReset | LogTruncation) => self.recover(None, connector),
            KafkaError::MessageConsumptionFatal(_)
            | KafkaError::MessageConsumption(
                BadCompression | BadMessage | MessageSizeTooLarge | NotImplemented | TopicAuthorizationFailed,
            ) => Err(self.unreadable(cause)),
            // librdkafka tries again.
            _ => Ok(()),
        }
    }

    /// Starts the partition again after the broker has refused its offset, or has proved to be another.
    fn recover(&mut self, known: Option<Loss>, connector: &Connector) -> Result<()> {
        let (oldest, end) = loop {
            match self.consumer.fetch_watermarks(&self.partition.topic, self.partition.number, REQUEST) {
                Ok(offsets) => break offsets,
                Err(_) => connector.halt.wait_for("Kafka", REQUEST)?,
            }
        };
        // Only the message that was to be read again may have expired, which is no loss.
        let is_harmless = self.unverified && self.mark.last.is_some_and(|(offset, _)| offset < oldest);
        let loss = known.or(Loss::of(self.mark, oldest, end)).or((!is_harmless).then_some(Loss::Replaced));
        if let Some(loss) = loss {
            self.mark = skip(loss, &self.partition, self.mark, oldest, connector)?;
            self.given = None;
        }
        self.unverified = false;
        let place = self.at(self.mark.next)?;
        let again = self.consumer.incremental_unassign(&place).and_then(|()| self.consumer.incremental_assign(&place));
        again.map_err(|cause| self.unreadable(&cause))
    }

    pub fn give(&mut self, into: &mut Messages) {
        let Some((offset, timestamp)) = self.head.take() else { return };
        (self.mark.next, self.given) = (offset + 1, Some(into.len()));
        into.push(Envelope { partition: Some(self.partition.clone()), offset, timestamp }, &self.key, &self.payload);
    }

    /// Completes the mark, once the batch is full.
    pub fn remember(&mut self, batch: &Messages) {
        if let Some(last) = self.given.take().map(|place| batch.get(place)) {
            self.mark.last = Some((last.envelope.offset, digest(last.key, last.payload, last.envelope.timestamp)));
        }
    }
}

/// The mark from which to go on after a loss, if the user allows that.
pub fn skip(loss: Loss, partition: &Partition, mark: Mark, oldest: i64, connector: &Connector) -> Result<Mark> {
    if !connector.stream.skip_lost {
        return Err(loss.error(partition, mark));
    }
    connector
        .progress
        .warn("skipped", &format!("Going on from offset {oldest}, though {}.", loss.describe(partition, mark)));
    Ok(Mark { next: oldest, last: None })
}
