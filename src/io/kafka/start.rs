//! Where a partition is read from.

use arrow::compute::kernels::cast_utils::string_to_timestamp_nanos;

use crate::error::{Error, Result};
use crate::io::message::{Mark, Partition};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Start {
    Beginning,
    End,
    /// In milliseconds since 1970.
    Time(i64),
}

impl Start {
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

/// Why a partition cannot go on from its mark.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Loss {
    Expired { oldest: i64 },
    Replaced,
}

impl Loss {
    /// Given the offsets of the partition's oldest message and of its end.
    pub fn of(mark: Mark, oldest: i64, end: i64) -> Option<Self> {
        match mark.next {
            next if next < oldest => Some(Self::Expired { oldest }),
            next if next > end => Some(Self::Replaced),
            _ => None,
        }
    }

    pub fn describe(self, partition: &Partition, mark: Mark) -> String {
        let (Partition { topic, number }, next) = (partition, mark.next);
        match self {
            Self::Expired { oldest } => format!(
                "offsets {next} to {} of the topic `{topic}`, partition {number}, have expired before they were read",
                oldest - 1
            ),
            Self::Replaced => format!(
                "the topic `{topic}` is not the one that was read before: partition {number} no longer has what led up to offset {next}. It has been recreated or truncated, or this is another cluster"
            ),
        }
    }

    pub fn error(self, partition: &Partition, mark: Mark) -> Error {
        Error::failure(format!(
            "{}. To go on from its oldest message, set stream.skip_lost=true; or start again with --overwrite.",
            self.describe(partition, mark)
        ))
    }
}

/// The last message is read again while it is there, to see that the topic is still the same.
pub fn first_offset(mark: Mark, oldest: i64) -> i64 {
    mark.last.map(|(offset, _)| offset).filter(|&offset| offset >= oldest).unwrap_or(mark.next)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mark_is_lost_only_outside_what_the_partition_holds() {
        let mark = Mark { next: 10, last: Some((8, 0)) };
        assert_eq!([(0, 10), (10, 10), (9, 30)].map(|(oldest, end)| Loss::of(mark, oldest, end)), [None; 3]);
        assert_eq!(Loss::of(mark, 11, 30), Some(Loss::Expired { oldest: 11 }));
        assert_eq!(Loss::of(mark, 0, 9), Some(Loss::Replaced));
        assert_eq!([0, 8, 9].map(|oldest| first_offset(mark, oldest)), [8, 8, 10]);
    }
}
