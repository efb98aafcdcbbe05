//! Watches that each sensor is alive: that it reports, and that its value moves.

use serde::{Deserialize, Serialize};

use super::DeviceEvent;
use super::alarms::{Alarm, AlarmKind, Incident, Indication};
use super::setup::Setup;
use super::silence::{Pauses, SensorLimit};
use crate::observation::screen::Screen;
use crate::packed::PerChannel;

/// A sensor is stuck after twice the flatness that the reference allows, and this many rows.
const LEAST_STUCK_ROWS: f64 = 20.0;
/// It must then move for as long again, and for this share of an episode.
const MOVING_EPISODES: f64 = 0.5;
/// Sticking again within this many times the rows that it had to move is a relapse.
const RELAPSE: u64 = 8;

/// All is by column; an action's is never used.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Liveness {
    pub(super) stuck: PerChannel<Incident>,
    /// Some sensor is stuck, or lacked its last value.
    pub(super) is_alert: bool,
    damping: PerChannel<Damping>,
    /// The rows that have been looked at, and for each column how many on end have lacked a value.
    rows_seen: u64,
    absent: Vec<u64>,
    pub(super) silent: PerChannel<Incident>,
    pauses: PerChannel<Pauses>,
}

/// Flap damping: after each relapse, a sensor must move for twice as long as it last did before its alarm clears.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Damping {
    moving_rows: u64,
    cleared_at: u64,
}

impl Liveness {
    /// Whether a row in which every value is good could change anything.
    #[inline(always)]
    pub fn is_alert(&self) -> bool {
        self.is_alert
    }

    /// `screen` has taken the row, whose `values` are as they were read.
    #[inline(always)]
    pub fn after_row(
        &mut self,
        setup: &Setup,
        screen: &Screen,
        values: &[f64],
        row: u64,
        events: &mut Vec<DeviceEvent>,
    ) {
        if self.is_alert || !screen.settled {
            self.look(setup, screen, values, row, events);
        }
    }

    fn look(&mut self, setup: &Setup, screen: &Screen, values: &[f64], row: u64, events: &mut Vec<DeviceEvent>) {
        self.absent.resize(values.len(), 0);
        self.rows_seen += 1;
        for sensor @ &SensorLimit { column, .. } in &setup.silence.sensors {
            events.extend(self.look_for_stuck(setup, column, screen.flat[column], row).map(DeviceEvent::Alarm));
            events
                .extend(self.look_for_silence(setup, sensor, values[column].is_finite(), row).map(DeviceEvent::Alarm));
        }
        self.is_alert =
            self.stuck.iter().any(|(_, incident)| incident.is_open()) || self.absent.iter().any(|&rows| rows > 0);
    }

    fn look_for_stuck(&mut self, setup: &Setup, column: usize, repeats: f64, row: u64) -> Option<Alarm> {
        let limit = setup.observation().norms.flat_limit[column];
        let sign = match repeats {
            _ if repeats >= (2.0 * limit).max(LEAST_STUCK_ROWS) => Indication::Trouble,
            _ if self.stuck.get(column).is_none() => return None,
            _ if repeats > limit => Indication::Unclear,
            _ => Indication::Calm,
        };
        let least = LEAST_STUCK_ROWS.max(MOVING_EPISODES * setup.observation().whole_episode()) as u64;
        let Damping { moving_rows, cleared_at } = self.damping.get(column).copied().unwrap_or_default();
        let change @ (raised, _) =
            self.stuck.change(column, |incident| incident.update(sign, row, moving_rows.max(least)))?;
        let since_cleared = row.saturating_sub(cleared_at);
        self.damping.change(column, |damping| match raised {
            true if since_cleared < RELAPSE * moving_rows => damping.moving_rows = 2 * (moving_rows + since_cleared),
            true => damping.moving_rows = least,
            false => damping.cleared_at = row,
        });
        let name = setup.model.name(column);
        let message = if raised {
            format!(
                "{name} has given the same value at least {:.0} times in a row, far more than in the reference. Check the sensor and its wiring.",
                repeats.floor() + 1.0
            )
        } else {
            format!("{name} is moving again.")
        };
        Some(Alarm::new(AlarmKind::Stuck, Some(name), change, message))
    }

    fn look_for_silence(&mut self, setup: &Setup, sensor: &SensorLimit, reports: bool, row: u64) -> Option<Alarm> {
        let column = sensor.column;
        let absent = if reports { std::mem::take(&mut self.absent[column]) } else { self.absent[column] + 1 };
        if absent == 0 {
            return None;
        }
        let is_unheard = absent == self.rows_seen;
        let sign = if reports {
            self.pauses.change(column, |pauses| pauses.add(absent as f64, sensor.rows, row as f64));
            Indication::Calm
        } else {
            self.absent[column] = absent;
            let began = row.saturating_sub(absent) as f64;
            let limit = self.pauses.get(column).map_or(sensor.rows, |pauses| pauses.limit(sensor.rows, began));
            if (absent as f64) < limit || is_unheard && !sensor.is_expected {
                return None;
            }
            Indication::Trouble
        };
        let change @ (raised, _) = self.silent.change(column, |incident| incident.update(sign, row, 0))?;
        let name = setup.model.name(column);
        let message = match raised {
            true if is_unheard => format!(
                "{name} has had no measurement in the device's first {absent} rows, though every device of the reference had it. Check its name in the input; if this device does not have it, set input.columns.{name}.optional=true."
            ),
            true => format!(
                "{name} has gone silent: for {absent} rows, far more than is usual, it has been missing, or has given a number such as 0 or -9999 that is far from all its usual values. Check the sensor, and whether its tag has been renamed."
            ),
            false => format!("{name} is reporting again, after {absent} rows."),
        };
        Some(Alarm::new(AlarmKind::Silent, Some(name), change, message))
    }
}
