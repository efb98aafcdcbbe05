//! Tells a device's rows that come in order from those that are late, and those that come again.

use std::collections::{HashSet, VecDeque};

use serde::{Deserialize, Serialize};

use crate::device::MOST_LATE_ROWS;
use crate::io::digest;

/// With `dedupe`, a late row is compared with so many of its device's latest.
const ROWS_REMEMBERED: usize = 256;

#[derive(Default, Serialize, Deserialize)]
pub struct Arrivals {
    /// The stamp of the last row that was in order.
    latest: Option<i64>,
    late_on_end: usize,
    /// All late rows so far, which the device itself has not counted.
    pub late: u64,
    seen: Option<Box<Seen>>,
}

/// Digests of the rows at the latest time, and of the latest rows.
#[derive(Default, Serialize, Deserialize)]
struct Seen {
    at_latest: HashSet<u64>,
    recent: VecDeque<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arrival {
    InOrder,
    Late,
    /// So many were late that the clock must have been set back. This row starts it again.
    ClockReset,
}

impl Arrivals {
    #[inline(always)]
    pub fn is_behind(&self, stamp: i64) -> bool {
        self.latest.is_some_and(|latest| stamp < latest)
    }

    #[inline(always)]
    pub fn admit(&mut self, stamp: i64, is_behind: bool) -> Arrival {
        let arrival = match () {
            () if self.late_on_end == MOST_LATE_ROWS => Arrival::ClockReset,
            () if is_behind => Arrival::Late,
            () => Arrival::InOrder,
        };
        match arrival {
            Arrival::Late => self.late_on_end += 1,
            _ => (self.latest, self.late_on_end) = (Some(stamp), 0),
        }
        arrival
    }

    /// Whether the row has come before. It is to be asked before [`Arrivals::admit`].
    pub fn repeats(&mut self, stamp: i64, values: &[f64], is_behind: bool, same_episode: bool) -> bool {
        let (seen, row) = (self.seen.get_or_insert_default(), digest::of_value(&(stamp, values)));
        if !is_behind && (self.latest != Some(stamp) || !same_episode) {
            seen.at_latest.clear();
        }
        let repeats = if is_behind { seen.recent.contains(&row) } else { !seen.at_latest.insert(row) };
        if !repeats {
            seen.recent.truncate(ROWS_REMEMBERED - 1);
            seen.recent.push_front(row);
        }
        repeats
    }
}
