//! The time that the fleet has spent reporting. A device is silent by this clock only if others go on
//! without it, so a hole in the whole log, the log's end and one row with a wild date count for little.

use arrow_array::RecordBatch;
use serde::{Deserialize, Serialize};

use undrift_core::device::setup::Setup;
use undrift_formats::table::columns::{Columns, stamps};

/// Devices are checked for silence, in a roll call, this many times within the shortest silence that raises an alarm.
const ROLL_CALLS: f64 = 8.0;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct FleetClock {
    /// The latest stamp of any row.
    latest: Option<i64>,
    /// The clock's reading now and at the last roll call, in seconds.
    now: f64,
    called_at: f64,
}

/// The constants of a run's fleet clock.
#[derive(Clone, Copy)]
pub struct ClockRules {
    ticks_per_second: f64,
    /// In ticks: the most that one step between the fleet's rows counts for.
    longest_step: i64,
    /// In seconds.
    between_calls: f64,
}

impl ClockRules {
    /// `None` where devices are not watched, or the time is a count, which they need not share.
    pub fn new(setup: &Setup, Columns { clock, .. }: &Columns) -> Option<Self> {
        let limits = &setup.silence;
        let ticks_per_second = clock.ticks_per_second() as f64;
        (limits.device.is_finite() && !clock.is_numeric()).then(|| Self {
            ticks_per_second,
            longest_step: (limits.fleet_pause() * ticks_per_second) as i64,
            between_calls: limits.device / ROLL_CALLS,
        })
    }
}

impl FleetClock {
    /// Advances by these rows. Returns the clock's reading if a roll call is due.
    pub fn advance(&mut self, batches: &[RecordBatch], rules: ClockRules) -> Option<f64> {
        let mut latest = self.latest.or_else(|| batches.iter().flat_map(stamps).next().copied())?;
        let mut ticks = 0i64;
        for &stamp in batches.iter().flat_map(stamps) {
            ticks = ticks.saturating_add(stamp.saturating_sub(latest).clamp(0, rules.longest_step));
            latest = latest.max(stamp);
        }
        self.latest = Some(latest);
        self.now += ticks as f64 / rules.ticks_per_second;
        if self.now - self.called_at < rules.between_calls {
            return None;
        }
        self.called_at = self.now;
        Some(self.now)
    }
}
