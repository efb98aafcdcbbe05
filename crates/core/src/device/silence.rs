//! How long a sensor or a device may go without reporting before it counts as silent.

use serde::{Deserialize, Serialize};

use super::settings::AlarmSettings;
use crate::model::Model;

/// Silence begins at this many times the reference's longest pause.
const REFERENCE_MARGIN: f64 = 3.0;
/// If the device itself has twice made a longer pause, silence begins at this many times that.
const OWN_MARGIN: f64 = 1.5;
/// Lower bounds on the length of a silence: in rows, in episodes, and for a whole device in seconds.
const LEAST_ROWS: f64 = 20.0;
const LEAST_EPISODES: f64 = 0.25;
const LEAST_SECONDS: f64 = 600.0;
/// A pause that does not come again within this many times its length is forgotten.
const REMEMBERED: f64 = 50.0;

/// The longest pauses that the model and the settings allow.
#[derive(Clone)]
pub struct SilenceLimits {
    pub sensors: Vec<SensorLimit>,
    /// In seconds; infinite where devices are not watched.
    pub device: f64,
    /// The user has set `device`, so a device's own pauses do not lengthen it.
    pub is_set: bool,
}

#[derive(Clone)]
pub struct SensorLimit {
    pub column: usize,
    pub rows: f64,
    /// Every device has this sensor, so it is missed even if it has never reported.
    pub is_expected: bool,
}

impl SilenceLimits {
    pub fn new(model: &Model, settings: &AlarmSettings) -> Self {
        let observation = model.observation();
        let reporting = model.reporting();
        let pace = observation.norms.pace;
        let least_rows = LEAST_ROWS.max(LEAST_EPISODES * observation.whole_episode());
        // Where the model has not measured a pause, an episode stands in for it.
        let sensor = |column: usize| {
            let reporting = reporting.column(column);
            let gap = reporting.longest_gap.unwrap_or(observation.whole_episode());
            let rows = least_rows.max(REFERENCE_MARGIN * (gap + 1.0));
            SensorLimit { column, rows, is_expected: reporting.on_every_device }
        };
        let pause = reporting.longest_pause.unwrap_or(observation.spacing).max(pace.longest);
        let device = match settings.silent_after {
            Some(0.0) => f64::INFINITY,
            Some(seconds) => seconds,
            None => (REFERENCE_MARGIN * pause).max(least_rows * pace.typical).max(LEAST_SECONDS),
        };
        Self { sensors: model.roles().sensors().map(sensor).collect(), device, is_set: settings.silent_after.is_some() }
    }

    /// Marks the columns that, by the user's settings, some devices lack.
    pub fn with_optional(mut self, is_optional: impl Fn(usize) -> bool) -> Self {
        self.sensors.iter_mut().for_each(|sensor| sensor.is_expected &= !is_optional(sensor.column));
        self
    }

    /// The most that a pause of the whole fleet counts toward a device's silence.
    pub fn fleet_pause(&self) -> f64 {
        self.device / REFERENCE_MARGIN
    }
}

/// The two longest recent pauses. One long pause is an outage; two are a pattern, such as nights or weekends.
/// Lengths and times are in one unit: rows, or seconds.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Pauses {
    longest: f64,
    second: f64,
    remembered_until: f64,
}

impl Pauses {
    /// Takes a pause that has just ended. `limit` is the reference's.
    #[inline(always)]
    pub fn add(&mut self, length: f64, limit: f64, now: f64) {
        if OWN_MARGIN * length <= limit {
            return;
        }
        if now > self.remembered_until {
            *self = Self::default();
        }
        self.second = self.second.max(length.min(self.longest));
        self.longest = self.longest.max(length);
        if OWN_MARGIN * length >= self.second {
            self.remembered_until = self.remembered_until.max(now + REMEMBERED * length);
        }
    }

    /// How long a pause that began at this moment may last. `limit` is the reference's.
    pub fn limit(&self, limit: f64, began: f64) -> f64 {
        if began > self.remembered_until { limit } else { limit.max(OWN_MARGIN * self.second) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_is_usual_once_it_has_come_twice_and_until_it_has_long_stayed_away() {
        let mut pauses = Pauses::default();
        pauses.add(100.0, 30.0, 1000.0);
        assert_eq!(pauses.limit(30.0, 1100.0), 30.0);
        pauses.add(80.0, 30.0, 1200.0);
        assert_eq!(pauses.limit(30.0, 1300.0), 120.0);
        assert_eq!(pauses.limit(30.0, 7000.0), 30.0);
    }
}
