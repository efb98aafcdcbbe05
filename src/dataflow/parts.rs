//! Counts how often each of a device's episodes has been opened.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::io::episode_id::EpisodeId;

#[derive(Default, Serialize, Deserialize)]
pub struct Parts {
    /// The first and last of each run of consecutive numbers opened, in rising order. Most fleets
    /// count their episodes, and then this does not grow.
    counted: Vec<(i64, i64)>,
    /// The last part of every other episode, and of counted ones that were opened again.
    others: HashMap<EpisodeId, u32>,
}

impl Parts {
    pub fn has(&self, id: &EpisodeId) -> bool {
        let is_counted = |number: i64| {
            let run = self.counted.get(self.counted.partition_point(|&(_, last)| last < number));
            run.is_some_and(|&(first, _)| first <= number)
        };
        matches!(*id, EpisodeId::Number(number) if is_counted(number)) || self.others.contains_key(id)
    }

    /// The part that begins now.
    pub fn open(&mut self, id: &EpisodeId) -> u32 {
        let mut first = 0;
        if let &EpisodeId::Number(number) = id {
            match self.counted.last_mut() {
                Some((_, last)) if number <= *last => {
                    let run = self.counted.partition_point(|&(_, last)| last < number);
                    first = u32::from(self.counted[run].0 <= number);
                }
                Some((_, last)) if number - 1 == *last => {
                    *last = number;
                    return 0;
                }
                _ => {
                    self.counted.push((number, number));
                    return 0;
                }
            }
        }
        *self.others.entry(id.clone()).and_modify(|part| *part += 1).or_insert(first)
    }
}
