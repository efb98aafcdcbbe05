//! Watches that each sensor is alive.

use serde::{Deserialize, Serialize};

use super::alarms::{Alarm, AlarmKind, Incident, Sign};
use super::tracker::Tracker;
use super::{Event, Setup};
use crate::compact::ByChannel;

/// A sensor is stuck after twice the flatness that the reference allows, and this many rows.
const LEAST_STUCK_ROWS: f64 = 20.0;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Liveness {
    /// For each column; an action's is never used.
    stuck: ByChannel<Incident>,
    pub any_stuck: bool,
}

impl Liveness {
    #[inline(always)]
    pub fn after_row(&mut self, setup: &Setup, tracker: &Tracker, row: u64, events: &mut Vec<Event>) {
        if self.any_stuck || !tracker.screen.settled {
            self.look_for_stuck(setup, tracker, row, events);
        }
    }

    fn look_for_stuck(&mut self, setup: &Setup, tracker: &Tracker, row: u64, events: &mut Vec<Event>) {
        for column in setup.model.roles().sensors() {
            let (repeats, limit) = (tracker.screen.flat[column], setup.observation().norms.flat_limit[column]);
            let sign = match repeats {
                _ if repeats >= (2.0 * limit).max(LEAST_STUCK_ROWS) => Sign::Trouble,
                _ if repeats > limit => Sign::Unclear,
                _ => Sign::Calm,
            };
            let change = self.stuck.change(column, |incident| incident.update(sign, row, LEAST_STUCK_ROWS as u64));
            if let Some((raised, since_row)) = change {
                let name = setup.model.name(column);
                let message = if raised {
                    format!(
                        "{name} has given the same value {} times in a row, far more than in the reference. Check the sensor and its wiring.",
                        repeats + 1.0
                    )
                } else {
                    format!("{name} is moving again.")
                };
                events.push(Event::Alarm(Alarm::new(AlarmKind::Stuck, Some(name), (raised, since_row), message)));
            }
        }
        self.any_stuck = self.stuck.iter().any(|(_, incident)| incident.is_open());
    }
}
