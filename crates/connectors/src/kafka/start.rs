//! Where a partition is read from.

use arrow::compute::kernels::cast_utils::string_to_timestamp_nanos;

use undrift_core::error::{Error, Result};
use undrift_formats::message::{Partition, PartitionOffset, TopicId};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StartOffset {
    Beginning,
    End,
    /// In milliseconds since 1970.
    Time(i64),
}

impl StartOffset {
    pub fn parse(text: Option<&str>) -> Result<Self> {
        match text {
            None | Some("beginning" | "earliest") => Ok(Self::Beginning),
            Some("end" | "latest") => Ok(Self::End),
            Some(time) => {
                string_to_timestamp_nanos(time).map(|time| Self::Time((time / 1_000_000).max(0))).map_err(|_| {
                    Error::usage(format!(
                        "--start `{time}` cannot be read. Give beginning, end, or a time such as 2026-03-01T08:00:00Z."
                    ))
                })
            }
        }
    }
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
    /// For a partition of which nothing has been read yet.
    pub fn mark_at(self, next: i64) -> PartitionOffset {
        PartitionOffset { next, topic_id: self.topic_id, ..PartitionOffset::default() }
    }

    pub fn is_of_another_topic(self, mark: PartitionOffset) -> bool {
        mark.topic_id.zip(self.topic_id).is_some_and(|(then, now)| then != now)
    }
}

/// Why a partition cannot go on from its mark.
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
    /// As far as the offsets and the id show it. A topic with another id may be an exact mirror, which
    /// only the mark's last message can prove.
    pub fn of(mark: PartitionOffset, extent: PartitionExtent) -> Option<Self> {
        let can_be_proved = first_offset(mark, extent.oldest) < mark.next;
        match mark.next {
            next if next > extent.end => Some(Self::of_mismatch(mark, extent)),
            next if extent.is_of_another_topic(mark) && !can_be_proved && next != extent.oldest => Some(Self::Replaced),
            next if next < extent.oldest => Some(Self::Expired { oldest: extent.oldest }),
            _ => None,
        }
    }

    /// For a partition that does not hold what led up to the mark.
    pub fn of_mismatch(mark: PartitionOffset, extent: PartitionExtent) -> Self {
        let is_unknown = mark.topic_id.is_none() && mark.taken.is_none();
        if is_unknown || extent.is_of_another_topic(mark) { Self::Replaced } else { Self::Truncated }
    }

    pub fn describe(self, partition: &Partition, mark: PartitionOffset) -> String {
        let (Partition { topic, number }, next) = (partition, mark.next);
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

    pub fn error(self, partition: &Partition, mark: PartitionOffset) -> Error {
        Error::failure(format!(
            "{}. To go on from its first message that has not been read, set stream.skip_lost=true; or start again with --overwrite.",
            self.describe(partition, mark)
        ))
    }
}

/// The last message is read again while it is there, to see that the topic is still the same.
pub fn first_offset(mark: PartitionOffset, oldest: i64) -> i64 {
    mark.last.map(|(offset, _)| offset).filter(|&offset| offset >= oldest).unwrap_or(mark.next)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn loss(oldest: i64, end: i64, id: i64) -> Option<OffsetLoss> {
        let topic_id = |low: i64| Some(TopicId { high: 0, low });
        let mark = PartitionOffset { next: 10, last: Some((8, 0)), topic_id: topic_id(1), taken: None };
        OffsetLoss::of(mark, PartitionExtent { oldest, end, topic_id: topic_id(id) })
    }

    #[test]
    fn a_mark_is_lost_only_outside_what_the_partition_holds() {
        assert_eq!([loss(0, 10, 1), loss(10, 10, 1), loss(9, 30, 1)], [None; 3]);
        assert_eq!(loss(11, 30, 1), Some(OffsetLoss::Expired { oldest: 11 }));
        assert_eq!(loss(0, 9, 1), Some(OffsetLoss::Truncated));
        let mark = PartitionOffset { next: 10, last: Some((8, 0)), ..PartitionOffset::default() };
        assert_eq!([0, 8, 9].map(|oldest| first_offset(mark, oldest)), [8, 8, 10]);
    }

    #[test]
    fn a_topic_of_another_id_is_a_new_one_unless_its_message_may_prove_otherwise() {
        assert_eq!([loss(0, 9, 2), loss(9, 30, 2), loss(11, 30, 2)], [Some(OffsetLoss::Replaced); 3]);
        assert_eq!(loss(0, 30, 2), None);
    }
}
