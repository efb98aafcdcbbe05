//! Reads the tracker's state for signs of each kind of incident, and words the alarms.

use serde::{Deserialize, Serialize};

use super::alarms::{Alarm, AlarmKind, Incident, Sign};
use super::tracker::Tracker;
use super::{Event, Setup};
use crate::text::short;

/// A drift alarm clears once the bias is likely back within this share of the tolerance.
const WELL_WITHIN: f64 = 0.7;
/// A sensor is stuck after twice the flatness that the reference allows, and this many rows.
const LEAST_STUCK_ROWS: f64 = 20.0;
/// A drift alarm is raised above this chance, and cleared below that one.
const RAISED_AT: f64 = 0.7;
const CLEARED_AT: f64 = 0.25;

#[derive(Clone, Serialize, Deserialize)]
pub struct Watch {
    drift: Vec<Incident>,
    /// For each channel, the first of the latest run of looks that found it past its tolerance.
    beyond_since: Vec<Option<u64>>,
    /// For each column; an action's is never used.
    stuck: Vec<Incident>,
    any_stuck: bool,
    process: Incident,
}

impl Watch {
    pub fn new(channels: usize, columns: usize) -> Self {
        Self {
            drift: vec![Incident::default(); channels],
            beyond_since: vec![None; channels],
            stuck: vec![Incident::default(); columns],
            any_stuck: false,
            process: Incident::default(),
        }
    }

    pub fn has_drifted(&self, channel: usize) -> bool {
        self.drift[channel].is_open()
    }

    /// Each open incident's kind, and its column if it has one.
    pub fn open(&self) -> Vec<(AlarmKind, Option<usize>)> {
        let of = |kind: AlarmKind, incidents: &[Incident]| {
            (0..incidents.len())
                .filter(|&column| incidents[column].is_open())
                .map(|column| (kind, Some(column)))
                .collect()
        };
        let process = self.process.is_open().then_some((AlarmKind::ProcessChange, None));
        [of(AlarmKind::Drift, &self.drift), of(AlarmKind::Stuck, &self.stuck), Vec::from_iter(process)].concat()
    }

    pub fn after_refresh(&mut self, setup: &Setup, tracker: &Tracker, row: u64, events: &mut Vec<Event>) {
        let whole = setup.belief().whole_episode() as u64;
        let sign = if tracker.process_changed { Sign::Trouble } else { Sign::Calm };
        if let Some((raised, since_row)) = self.process.update(sign, row, 2 * whole) {
            let message = if raised {
                "The machine behaves unlike anything in the reference, so drift is not being estimated. Check the process; if this is its new normal, train again with logs that include it."
            } else {
                "The machine behaves like the reference again."
            };
            let (kind, message) = (AlarmKind::ProcessChange, message.to_owned());
            events.push(Event::Alarm(Alarm {
                kind,
                channel: None,
                raised,
                since_row,
                bias: None,
                gain: None,
                message,
            }));
        }
        for (channel, marginal) in tracker.marginals.iter().enumerate() {
            let (Some(marginal), incident) = (marginal, &mut self.drift[channel]) else { continue };
            let tolerance = setup.policies[channel].tolerance;
            let beyond = marginal.beyond(tolerance) > RAISED_AT && !tracker.abstaining;
            let since = &mut self.beyond_since[channel];
            *since = since.or(Some(tracker.looks)).filter(|_| beyond);
            // One glimpse may be a spike, so it takes two, or a good look.
            let sign = if since.is_some_and(|look| look < tracker.looks || tracker.telling) {
                Sign::Trouble
            } else if tracker.screen.stale[channel] > 0.0 || tracker.is_broken(channel) {
                // Silence is no sign of a repair.
                Sign::Unclear
            } else if marginal.beyond(WELL_WITHIN * tolerance) < CLEARED_AT {
                Sign::Calm
            } else {
                Sign::Unclear
            };
            let Some((raised, since_row)) = incident.update(sign, row, whole / 2) else { continue };
            let (name, (bias, gain)) = (setup.model.name(channel), setup.intervals(channel, marginal));
            let tolerance = short(setup.tolerance(channel));
            let message = if raised {
                let side = if bias.mean > 0.0 { "high" } else { "low" };
                format!(
                    "{name} reads {} too {side}, past its tolerance of {tolerance}. Recalibrate or replace the sensor.",
                    short(bias.mean.abs())
                )
            } else {
                format!("{name} no longer shows a bias past its tolerance of {tolerance}.")
            };
            let channel = Some(name.to_owned());
            events.push(Event::Alarm(Alarm {
                kind: AlarmKind::Drift,
                channel,
                raised,
                since_row,
                bias: Some(bias),
                gain: Some(gain),
                message,
            }));
        }
    }

    #[inline(always)]
    pub fn after_row(&mut self, setup: &Setup, tracker: &Tracker, row: u64, events: &mut Vec<Event>) {
        if self.any_stuck || !tracker.screen.settled {
            self.look_for_stuck(setup, tracker, row, events);
        }
    }

    fn look_for_stuck(&mut self, setup: &Setup, tracker: &Tracker, row: u64, events: &mut Vec<Event>) {
        self.any_stuck = false;
        for column in setup.model.roles().sensors() {
            let (repeats, limit) = (tracker.screen.flat[column], setup.belief().norms.flat_limit[column]);
            let sign = match repeats {
                _ if repeats >= (2.0 * limit).max(LEAST_STUCK_ROWS) => Sign::Trouble,
                _ if repeats > limit => Sign::Unclear,
                _ => Sign::Calm,
            };
            if let Some((raised, since_row)) = self.stuck[column].update(sign, row, LEAST_STUCK_ROWS as u64) {
                let name = setup.model.name(column);
                let message = if raised {
                    format!(
                        "{name} has given the same value {} times in a row, far more than in the reference. Check the sensor and its wiring.",
                        repeats + 1.0
                    )
                } else {
                    format!("{name} is moving again.")
                };
                let channel = Some(name.to_owned());
                events.push(Event::Alarm(Alarm {
                    kind: AlarmKind::Stuck,
                    channel,
                    raised,
                    since_row,
                    bias: None,
                    gain: None,
                    message,
                }));
            }
            self.any_stuck |= self.stuck[column].is_open();
        }
    }
}
