//! What the engine remembers of a device's pauses, and of its `silent` alarm.

use serde::{Deserialize, Serialize};

use undrift_core::device::silence::{Pauses, SilenceLimits};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Presence {
    /// The fleet's clock at its first check after the device's last row; `None` until then.
    pub quiet_since: Option<f64>,
    pub pauses: Pauses,
    /// The stamp at which the open alarm was raised.
    pub raised_at: Option<i64>,
    /// How many alarms have been cleared, which tells the incidents apart.
    pub incidents: u64,
}

impl Presence {
    /// Notes the seconds between two rows. A pause on pace is too short to count, so accumulated rows skip this.
    #[inline(always)]
    pub fn add_pause(&mut self, length: f64, now: f64, limits: &SilenceLimits) {
        if !limits.is_set {
            self.pauses.add(length, limits.device, now);
        }
    }
}
