//! Streams of messages, and how they become rows.
//!
//! Each [format](formats) turns a message into the same flat [fields]. A stream has no schema, so its
//! [layout] is taken from the first messages, and the [decoder] then fits every row to that.

mod avro;
pub mod decoder;
pub mod fields;
pub mod inference;
mod ipc;
pub mod json;
pub mod layout;
mod parser;
mod registry;
mod renames;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::rejects::{Reject, RejectReason};
use undrift_core::error::Result;

/// The largest message, which is also the longest line.
pub const MOST_BYTES: usize = 16 << 20;
/// A stream gives about so many bytes at a time, at most.
pub const BATCH_BYTES: usize = 4 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Partition {
    pub topic: String,
    pub number: i32,
}

/// Where a message is from.
#[derive(Clone, Serialize, Deserialize)]
pub struct Envelope {
    /// `None` for a line of standard input, whose number is then the offset.
    pub partition: Option<Arc<Partition>>,
    pub offset: i64,
    /// In milliseconds since 1970.
    pub timestamp: Option<i64>,
}

/// Some messages in their order, in one buffer.
#[derive(Default)]
pub struct Messages {
    bytes: Vec<u8>,
    entries: Vec<(Envelope, Range<usize>, Range<usize>)>,
    /// How many more were dropped for having come before.
    pub repeats: u64,
}

#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub envelope: &'a Envelope,
    /// Both are empty where the message has none.
    pub key: &'a [u8],
    pub payload: &'a [u8],
}

impl Messages {
    pub fn push(&mut self, envelope: Envelope, key: &[u8], payload: &[u8]) {
        let [key, payload] = [key, payload].map(|part| {
            self.bytes.extend_from_slice(part);
            self.bytes.len() - part.len()..self.bytes.len()
        });
        self.entries.push((envelope, key, payload));
    }

    pub fn append(&mut self, later: Self) {
        if self.is_empty() {
            *self = later;
        } else {
            later.iter().for_each(|message| self.push(message.envelope.clone(), message.key, message.payload));
            self.repeats += later.repeats;
        }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.repeats == 0
    }

    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }

    pub fn get(&self, index: usize) -> Message<'_> {
        let (envelope, key, payload) = &self.entries[index];
        Message { envelope, key: &self.bytes[key.clone()], payload: &self.bytes[payload.clone()] }
    }

    pub fn iter(&self) -> impl Iterator<Item = Message<'_>> {
        (0..self.len()).map(|index| self.get(index))
    }
}

impl Message<'_> {
    /// A tombstone, or nothing but white space.
    pub fn is_blank(self) -> bool {
        self.payload.trim_ascii().is_empty()
    }

    pub fn reject(self, flaw: RejectReason) -> Reject {
        let Envelope { partition, offset, .. } = self.envelope;
        Reject { partition: partition.clone(), position: *offset as u64, flaw, original: self.payload.to_vec() }
    }
}

/// How far a stream has been read.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct StreamPosition {
    /// By topic and partition.
    pub topics: BTreeMap<String, BTreeMap<i32, PartitionOffset>>,
    pub lines: Option<LinesRead>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PartitionOffset {
    pub next: i64,
    /// The offset and the digest of the last message taken, by which a topic is known to be the same.
    pub last: Option<(i64, u64)>,
    /// Of the topic that the offsets are from, if its broker gives topics ids.
    #[serde(default)]
    pub topic_id: Option<TopicId>,
    #[serde(default)]
    pub taken: Option<ConsumedBounds>,
}

/// A UUID, which is another when a topic is created again under its name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TopicId {
    pub high: i64,
    pub low: i64,
}

/// Upper bounds on the messages taken from a partition. After its log has been truncated, a message
/// that exceeds one of them must have been written since.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConsumedBounds {
    /// The offset from which on `timestamp` holds.
    pub from: i64,
    pub leader_epoch: i32,
    pub timestamp: Option<i64>,
}

/// The digests of the first lines and of all, by which the same lines are known when they come again.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct LinesRead {
    pub count: i64,
    /// Of the first line, the first two, and so on.
    pub opening: Vec<u64>,
    pub all: u64,
    /// The last of `opening`, for each of the starts before.
    pub earlier_openings: Vec<u64>,
}

/// A source of messages. It wakes the run's workers when it has more.
pub trait Stream: Send {
    /// Adds the messages that are there now, until there are about `most`.
    fn poll(&mut self, into: &mut Messages, most: usize) -> Result<()>;

    fn has_ended(&self) -> bool;

    /// It has taken in messages that could not be read again, and has yet to give them.
    fn is_holding(&self) -> bool {
        false
    }

    /// After an error of [`Stream::poll`], its position is still that of the messages that it has given.
    fn fails_cleanly(&self) -> bool {
        false
    }

    /// About how many messages are waiting to be read.
    fn lag(&self) -> i64 {
        0
    }

    /// Every message from before this moment, in milliseconds since 1970, has been given.
    fn complete_until(&self) -> Option<i64>;

    fn position(&self) -> StreamPosition;

    /// Tells whoever watches the stream that a checkpoint holds this position.
    fn acknowledge(&self, _: &StreamPosition, _is_last: bool) {}
}
