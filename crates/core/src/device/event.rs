//! What a device reports as it takes rows and anchors.

use super::alarms::Alarm;
use super::applied::Reason;
use super::report::EpisodeReport;
use crate::calibration::Calibration;
use crate::forecast::sufficient_stats::SufficientStats;

#[derive(Clone)]
pub enum DeviceEvent {
    /// From the device's row `from_row` on, this calibration is applied to the channel.
    Applied {
        channel: usize,
        from_row: u64,
        calibration: Calibration,
        /// If given, the calibration applies to the sum of all channels with these weights.
        weights: Option<Vec<f64>>,
        reason: Reason,
    },
    Alarm(Alarm),
    Episode(Box<EpisodeReport>),
    SufficientStats(SufficientStats),
    /// The anchor with this number cannot be used.
    Refused {
        number: usize,
        why: String,
    },
}

impl DeviceEvent {
    /// Whether it changes what is applied to this channel from this row on.
    pub(super) fn applies(&self, channel: usize, row: u64) -> bool {
        matches!(*self, Self::Applied { channel: other, from_row, .. } if (other, from_row) == (channel, row))
    }
}
