//! A `confirmed` anchor that is in force on one channel, or that waits for its departure to show.

use serde::{Deserialize, Serialize};

use crate::calibration::Drift;
use crate::estimate::filter::STALE_EPISODES;

/// A new departure's estimate settles within this many episodes.
const SETTLING_EPISODES: f64 = 1.0;
/// A confirmation ends once its sensor has seemed healthy for this many episodes.
const RIGHT_EPISODES: f64 = 0.5;

/// Ages are the device's, in usual episodes.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Confirmation {
    pub id: Option<String>,
    /// The device's age at the anchor's time.
    age: f64,
    /// The drift that is confirmed, and the age at which it was last seen.
    drift: Option<Drift>,
    seen: f64,
}

/// A channel's state at the device's present age.
pub struct ChannelStatus {
    pub age: f64,
    pub estimate: Drift,
    /// The age at which its departure began.
    pub since: f64,
    pub is_machine_changed: bool,
}

impl Confirmation {
    pub fn new(id: Option<String>, age: f64) -> Self {
        Self { id, age, drift: None, seen: age }
    }

    /// The drift that is confirmed, if there is one now. It is fixed once it has settled, so that a machine
    /// which goes on to wear is not followed.
    pub fn follow(&mut self, now: &ChannelStatus) -> Option<Drift> {
        if now.estimate == Drift::NONE {
            return None;
        }
        let takes = match self.drift {
            None => now.since <= self.age || now.since <= self.age + STALE_EPISODES && !now.is_machine_changed,
            Some(_) => {
                now.age < now.since.min(self.age + STALE_EPISODES) + SETTLING_EPISODES && !now.is_machine_changed
            }
        };
        if takes {
            self.drift = Some(now.estimate);
        }
        if self.drift.is_some() {
            self.seen = now.age;
        }
        self.drift
    }

    pub fn has_lapsed(&self, age: f64) -> bool {
        age > self.seen + if self.drift.is_some() { RIGHT_EPISODES } else { STALE_EPISODES }
    }
}
