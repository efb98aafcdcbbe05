//! Recognises a row that a device has sent before, for the setting `dedupe`.

use std::collections::{HashSet, VecDeque};

use serde::{Deserialize, Serialize};

use undrift_formats::digest;

/// A late row is compared with this many of its device's latest rows.
const ROWS_REMEMBERED: usize = 1024;

/// Digests of the rows at the latest time, and of the latest rows.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Deduplicator {
    latest: i64,
    at_latest: HashSet<u64>,
    recent: VecDeque<u64>,
}

impl Deduplicator {
    pub fn has_seen(&mut self, stamp: i64, values: &[f64], is_behind: bool, same_episode: bool) -> bool {
        let row = digest::of_value(&(stamp, values));
        if !is_behind && (std::mem::replace(&mut self.latest, stamp) != stamp || !same_episode) {
            self.at_latest.clear();
        }
        let has_seen = if is_behind { self.recent.contains(&row) } else { !self.at_latest.insert(row) };
        if !has_seen {
            self.recent.truncate(ROWS_REMEMBERED - 1);
            self.recent.push_front(row);
        }
        has_seen
    }
}
