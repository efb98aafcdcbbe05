//! How long a sensor or a device may go without reporting before it counts as silent.

use serde::{Deserialize, Serialize};

use super::settings::AlarmSettings;
use crate::model::Model;

/// Silence begins at this many times the reference's longest pause,
const REFERENCE_MARGIN: f64 = 3.0;
/// and at this many times a pause that the device itself has made twice.
const OWN_MARGIN: f64 = 1.5;
/// It takes at least so many rows, and this share of an episode; and for a device, so many seconds.
const LEAST_ROWS: f64 = 20.0;
const LEAST_EPISODES: f64 = 0.25;
const LEAST_SECONDS: f64 = 600.0;
/// A pause that does not come again within so many times its length is forgotten.
const REMEMBERED: f64 = 50.0;

/// What the model and the settings allow.
#[derive(Clone)]
pub struct SilenceLimits {
    pub sensors: Vec<SensorLimit>,
    /// In seconds; infinite where devices are not watched.
    pub device: f64,
    /// The user has set that, so a device's own pauses do not move it.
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
        let (observation, habits) = (model.observation(), model.habits());
        let pace = observation.norms.pace;
        let least_rows = LEAST_ROWS.max(LEAST_EPISODES * observation.whole_episode());
        // Where the model has not measured a pause, an episode stands in for it.
        let sensor = |column: usize| {
            let habits = habits.column(column);
            let gap = habits.longest_gap.unwrap_or(observation.whole_episode());
            SensorLimit {
                column,
                rows: least_rows.max(REFERENCE_MARGIN * (gap + 1.0)),
                is_expected: habits.on_every_device,
            }
        };
        let pause = habits.longest_pause.unwrap_or(observation.spacing).max(pace.longest);
        let device = match settings.silent_after {
            Some(0.0) => f64::INFINITY,
            Some(seconds) => seconds,
            None => (REFERENCE_MARGIN * pause).max(least_rows * pace.typical).max(LEAST_SECONDS),
        };
        Self { sensors: model.roles().sensors().map(sensor).collect(), device, is_set: settings.silent_after.is_some() }
    }

    /// The user says that some devices lack these columns.
    pub fn with_optional(mut self, is_optional: impl Fn(usize) -> bool) -> Self {
        self.sensors.iter_mut().for_each(|sensor| sensor.is_expected &= !is_optional(sensor.column));
        self
    }

    /// The most that a pause of the whole fleet counts toward a device's silence.
    pub fn fleet_pause(&self) -> f64 {
        self.device / REFERENCE_MARGIN
    }
}

/// The two longest pauses of late. One is an outage, and two are a habit, such as nights or weekends.
///
/// Lengths and moments are in one unit: rows, or seconds.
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
