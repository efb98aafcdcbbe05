//! What a device reports to the fleet after one epoch.

use serde::{Deserialize, Serialize};

use undrift_core::forecast::Cohort;
use undrift_core::forecast::sufficient_stats::SufficientStats;
use undrift_formats::write::tables::AlarmRecord;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct DeviceUpdate {
    pub device: String,
    pub cohort: Cohort,
    /// Whether this is the device's first update.
    pub arrives: bool,
    pub episodes_ended: u64,
    pub stats: Vec<PackedSufficientStats>,
    /// Each alarm, and whether it is from the device's first episodes.
    pub alarms: Vec<(AlarmRecord, bool)>,
}

/// An anchor that its device could not use.
#[derive(Clone, Serialize, Deserialize)]
pub struct RefusedAnchor {
    pub number: usize,
    pub why: String,
}

/// Statistics in postcard's variable-length integers, to save memory when a whole fleet ends its episodes in one epoch.
#[derive(Clone, Serialize, Deserialize)]
pub struct PackedSufficientStats(#[serde(with = "serde_bytes")] Box<[u8]>);

impl PackedSufficientStats {
    pub fn new(stats: &SufficientStats) -> Self {
        Self(postcard::to_stdvec(stats).unwrap_or_default().into())
    }

    pub fn unpack(&self) -> Option<SufficientStats> {
        let stats = postcard::from_bytes(&self.0).ok();
        debug_assert!(stats.is_some(), "statistics must unpack as they were packed");
        stats
    }
}

impl DeviceUpdate {
    pub fn is_empty(&self) -> bool {
        !self.arrives && self.episodes_ended == 0 && self.stats.is_empty() && self.alarms.is_empty()
    }
}
