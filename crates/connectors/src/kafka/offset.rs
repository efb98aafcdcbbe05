//! The stored offset of each partition, and whether reading can go on from it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use undrift_core::error::Error;
use undrift_formats::message::partition::Partition;

/// The name of the stored position, which is a [`TopicOffsets`].
pub const POSITION: &str = "topics";

/// By topic and partition.
pub type TopicOffsets = BTreeMap<String, BTreeMap<i32, PartitionOffset>>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PartitionOffset {
    pub next: i64,
    /// The offset and the digest of the last message taken, by which a topic is known to be the same.
    pub last: Option<(i64, u64)>,
    /// The id of the topic that the offsets are from, if its broker gives topics ids.
    #[serde(default)]
    pub topic_id: Option<TopicId>,
    #[serde(default)]
    pub taken: Option<ConsumedBounds>,
}

/// A UUID, which changes when a topic is created again under the same name.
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

/// What a partition held when it was opened.
#[derive(Clone, Copy)]
pub struct PartitionExtent {
    /// The offsets of its oldest message and of its end.
    pub oldest: i64,
    pub end: i64,
    pub topic_id: Option<TopicId>,
}

impl PartitionExtent {
    /// The position in a partition of which nothing has been read yet.
    pub fn offset_at(self, next: i64) -> PartitionOffset {
        PartitionOffset { next, topic_id: self.topic_id, ..PartitionOffset::default() }
    }

    pub fn is_of_another_topic(self, position: PartitionOffset) -> bool {
        position.topic_id.zip(self.topic_id).is_some_and(|(then, now)| then != now)
    }
}

/// Why a partition cannot be read on from its stored position.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OffsetLoss {
    Expired {
        oldest: i64,
    },
    Replaced,
    /// The log has lost its end, and may since have grown again.
    Truncated,
}

impl OffsetLoss {
    /// The loss that the offsets and the id show. A topic with another id may be an exact mirror, which only the last
    /// message read can prove.
    pub fn of(position: PartitionOffset, extent: PartitionExtent) -> Option<Self> {
        let can_be_proved = first_offset(position, extent.oldest) < position.next;
        match position.next {
            next if next > extent.end => Some(Self::of_mismatch(position, extent)),
            next if extent.is_of_another_topic(position) && !can_be_proved && next != extent.oldest => {
                Some(Self::Replaced)
            }
            next if next < extent.oldest => Some(Self::Expired { oldest: extent.oldest }),
            _ => None,
        }
    }

    /// The loss in a partition that lacks the messages before the stored position.
    pub fn of_mismatch(position: PartitionOffset, extent: PartitionExtent) -> Self {
        let is_unknown = position.topic_id.is_none() && position.taken.is_none();
        if is_unknown || extent.is_of_another_topic(position) { Self::Replaced } else { Self::Truncated }
    }

    pub fn describe(self, partition: &Partition, position: PartitionOffset) -> String {
        let Partition { topic, number } = partition;
        let next = position.next;
        match self {
            Self::Expired { oldest } => format!(
                "offsets {next} to {} of the topic `{topic}`, partition {number}, have expired before they were read",
                oldest - 1
            ),
            Self::Replaced => format!(
                "the topic `{topic}` is not the one that was read before: partition {number} no longer has what led up to offset {next}. It has been recreated, or this is another cluster"
            ),
            Self::Truncated => format!(
                "the topic `{topic}` has been truncated: partition {number} no longer has what led up to offset {next}"
            ),
        }
    }

    pub fn error(self, partition: &Partition, position: PartitionOffset) -> Error {
        Error::failure(format!(
            "{}. To go on from its first message that has not been read, set stream.skip_lost=true; or start again with --overwrite.",
            self.describe(partition, position)
        ))
    }
}

/// The last message is read again while it is there, to see that the topic is still the same.
pub fn first_offset(position: PartitionOffset, oldest: i64) -> i64 {
    position.last.map(|(offset, _)| offset).filter(|&offset| offset >= oldest).unwrap_or(position.next)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn loss(oldest: i64, end: i64, id: i64) -> Option<OffsetLoss> {
        let topic_id = |low: i64| Some(TopicId { high: 0, low });
        let position = PartitionOffset { next: 10, last: Some((8, 0)), topic_id: topic_id(1), taken: None };
        OffsetLoss::of(position, PartitionExtent { oldest, end, topic_id: topic_id(id) })
    }

    #[test]
    fn an_offset_is_lost_only_outside_what_the_partition_holds() {
        assert_eq!([loss(0, 10, 1), loss(10, 10, 1), loss(9, 30, 1)], [None; 3]);
        assert_eq!(loss(11, 30, 1), Some(OffsetLoss::Expired { oldest: 11 }));
        assert_eq!(loss(0, 9, 1), Some(OffsetLoss::Truncated));
        let position = PartitionOffset { next: 10, last: Some((8, 0)), ..PartitionOffset::default() };
        assert_eq!([0, 8, 9].map(|oldest| first_offset(position, oldest)), [8, 8, 10]);
    }

    #[test]
    fn a_topic_of_another_id_is_a_new_one_unless_its_message_may_prove_otherwise() {
        assert_eq!([loss(0, 9, 2), loss(9, 30, 2), loss(11, 30, 2)], [Some(OffsetLoss::Replaced); 3]);
        assert_eq!(loss(0, 30, 2), None);
    }
}
