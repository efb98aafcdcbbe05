//! Counts how often each of a device's latest episodes has been opened.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use undrift_core::numeric::stable_hash;
use undrift_formats::table::episode_id::EpisodeId;

/// A stream has no end, so only this many runs of numbers, and as many other episodes, are remembered.
const REMEMBERED: usize = 256;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct EpisodePartCounts {
    /// The first and last of each run of consecutive numbers opened, in rising order. Most fleets
    /// count their episodes, and then this does not grow.
    counted: VecDeque<(i64, i64)>,
    /// The last part of every other episode, and of counted ones that were opened again; the latest first.
    /// Each is keyed by a digest, since a name may be long.
    others: VecDeque<([u8; 8], u32)>,
}

fn digest(id: &EpisodeId) -> [u8; 8] {
    match id {
        EpisodeId::Number(number) => number.to_le_bytes(),
        EpisodeId::Text(text) => stable_hash(text.as_bytes(), 0).to_le_bytes(),
    }
}

impl EpisodePartCounts {
    pub fn has(&self, id: &EpisodeId) -> bool {
        let digest = digest(id);
        let is_counted = |number: i64| {
            let run = self.counted.get(self.counted.partition_point(|&(_, last)| last < number));
            run.is_some_and(|&(first, _)| first <= number)
        };
        matches!(*id, EpisodeId::Number(number) if is_counted(number))
            || self.others.iter().any(|(other, _)| *other == digest)
    }

    /// Opens an episode, and returns how often it was opened before.
    pub fn open(&mut self, id: &EpisodeId) -> u32 {
        match (id, self.counted.back_mut()) {
            (&EpisodeId::Number(number), Some((_, last))) if last.checked_add(1) == Some(number) => *last = number,
            (&EpisodeId::Number(number), run) if run.as_ref().is_none_or(|(_, last)| number > *last) => {
                self.counted.drain(..usize::from(self.counted.len() == REMEMBERED));
                self.counted.push_back((number, number));
            }
            _ => {
                let digest = digest(id);
                let place = self.others.iter().position(|(other, _)| *other == digest);
                let earlier = place.and_then(|place| self.others.remove(place));
                let part = earlier.map_or_else(|| self.has(id).into(), |(_, part)| part + 1);
                self.others.truncate(REMEMBERED - 1);
                self.others.push_front((digest, part));
                return part;
            }
        }
        0
    }
}
