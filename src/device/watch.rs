//! Reads the tracker's state for signs of each kind of incident, and words the alarms.

mod open;

use serde::{Deserialize, Serialize};

use super::alarms::{Alarm, AlarmKind, Incident, Sign};
use super::tracker::Tracker;
use super::{Event, Setup};
use crate::compact::ByChannel;
use crate::text::short;
pub use open::OpenAlarm;

/// A drift alarm clears once the bias is likely back within this share of the tolerance.
const WELL_WITHIN: f64 = 0.7;
/// A sensor is stuck after twice the flatness that the reference allows, and this many rows.
const LEAST_STUCK_ROWS: f64 = 20.0;
/// A drift alarm is raised above this chance, and cleared below that one.
const RAISED_AT: f64 = 0.7;
const CLEARED_AT: f64 = 0.25;
/// A small jump looks like the start of a creep, so a sensor is due only after so many more episodes.
const CREEPING_EPISODES: u64 = 3;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Watch {
    drift: ByChannel<Incident>,
    /// For each channel, the first of the latest run of looks that found it past its tolerance.
    beyond_since: ByChannel<Option<u64>>,
    /// For each column; an action's is never used.
    stuck: ByChannel<Incident>,
    pub any_stuck: bool,
    process: Incident,
    due: ByChannel<Incident>,
    /// For each channel, the first of the latest run of episodes in which it seemed due.
    creeping_since: ByChannel<Option<u64>>,
    missed: Incident,
}

impl Watch {
    pub fn has_drifted(&self, channel: usize) -> bool {
        self.drift.get(channel).is_some_and(|incident| incident.is_open())
    }

    /// An anchor has just been used for the channels in `anchored`, and needs no confirming.
    pub fn after_refresh(
        &mut self,
        setup: &Setup,
        tracker: &Tracker,
        row: u64,
        anchored: &[usize],
        events: &mut Vec<Event>,
    ) {
        self.look_at_drift(setup, tracker, row, anchored, events);
        for channel in (0..tracker.marginals.len()).filter(|_| tracker.telling || !anchored.is_empty()) {
            events.extend(self.look_ahead(setup, tracker, channel, row, anchored.contains(&channel)).map(Event::Alarm));
        }
    }

    fn look_at_drift(
        &mut self,
        setup: &Setup,
        tracker: &Tracker,
        row: u64,
        anchored: &[usize],
        events: &mut Vec<Event>,
    ) {
        let whole = setup.observation().whole_episode() as u64;
        let sign = if tracker.process_changed { Sign::Trouble } else { Sign::Calm };
        if let Some((raised, since_row)) = self.process.update(sign, row, 2 * whole) {
            let message = if raised {
                "The machine behaves unlike anything in the reference, so drift is not being estimated. Check the process; if this is its new normal, train again with logs that include it."
            } else {
                "The machine behaves like the reference again."
            };
            events.push(Event::Alarm(Alarm::new(AlarmKind::ProcessChange, None, (raised, since_row), message)));
        }
        for (channel, marginal) in tracker.marginals.iter().enumerate() {
            let Some(marginal) = marginal else { continue };
            let tolerance = setup.policies[channel].tolerance;
            let anchored = anchored.contains(&channel);
            let beyond = marginal.beyond(tolerance) > RAISED_AT && (anchored || !tracker.abstaining);
            let since = run_since(&mut self.beyond_since, channel, tracker.looks, beyond);
            // One glimpse may be a spike, so it takes two, or a good look.
            let mix = tracker.mix(channel);
            let sign = if mix.is_some() || since.is_some_and(|look| look < tracker.looks || tracker.telling || anchored)
            {
                Sign::Trouble
            } else if !anchored && (tracker.screen.stale[channel] > 0.0 || tracker.is_broken(channel)) {
                // Silence is no sign of a repair.
                Sign::Unclear
            } else if marginal.beyond(WELL_WITHIN * tolerance) < CLEARED_AT {
                Sign::Calm
            } else {
                Sign::Unclear
            };
            let calm_rows = if anchored { 0 } else { whole / 2 };
            let Some((raised, since_row)) =
                self.drift.change(channel, |incident| incident.update(sign, row, calm_rows))
            else {
                continue;
            };
            let (name, (bias, gain)) = (setup.model.name(channel), setup.intervals(channel, marginal));
            let tolerance = short(setup.tolerance(channel));
            if let Some(mix) = mix {
                let message = mix.complaint(name);
                events.push(Event::Alarm(Alarm::new(AlarmKind::Drift, Some(name), (raised, since_row), message)));
                continue;
            }
            let message = if raised {
                let side = if bias.mean > 0.0 { "high" } else { "low" };
                format!(
                    "{name} reads {} too {side}, past its tolerance of {tolerance}. Recalibrate or replace the sensor.",
                    short(bias.mean.abs())
                )
            } else {
                format!("{name} no longer shows a bias past its tolerance of {tolerance}.")
            };
            let alarm = Alarm::new(AlarmKind::Drift, Some(name), (raised, since_row), message);
            events.push(Event::Alarm(Alarm { bias: Some(bias), gain: Some(gain), ..alarm }));
        }
    }

    /// `inside` says whether the episode's estimate lay in the conformal set, if that was bounded.
    pub fn after_episode(&mut self, setup: &Setup, inside: Option<bool>, row: u64, events: &mut Vec<Event>) {
        let sign = match inside.filter(|_| setup.alarms.forecast_miss) {
            Some(true) => Sign::Calm,
            Some(false) => Sign::Trouble,
            None => Sign::Unclear,
        };
        if let Some(change @ (raised, _)) = self.missed.update(sign, row, 1) {
            let message = if raised {
                "The sensors moved further in this episode than was forecast. Check them; by chance alone, some episodes do."
            } else {
                "The sensors move as forecast again."
            };
            events.push(Event::Alarm(Alarm::new(AlarmKind::ForecastMiss, None, change, message)));
        }
    }

    /// Looks ahead for a channel that is creeping toward its tolerance.
    fn look_ahead(
        &mut self,
        setup: &Setup,
        tracker: &Tracker,
        channel: usize,
        row: u64,
        anchored: bool,
    ) -> Option<Alarm> {
        let (marginal, tolerance) = (tracker.marginals[channel].as_ref()?, setup.policies[channel].tolerance);
        let (horizon, drifted) = (setup.alarms.due_episodes as f64, self.has_drifted(channel));
        let (now, later) = (marginal.beyond(tolerance), marginal.beyond_after(tolerance, horizon));
        let (creeps, round) =
            (later > RAISED_AT && now < 0.5 && !tracker.abstaining, tracker.journaled.estimator.round);
        let since = run_since(&mut self.creeping_since, channel, round, creeps);
        let sign = match () {
            () if drifted || marginal.beyond_after(tolerance, 2.0 * horizon) < CLEARED_AT => Sign::Calm,
            () if since.is_some_and(|since| round >= since + CREEPING_EPISODES) => Sign::Trouble,
            () => Sign::Unclear,
        };
        let calm_rows = if drifted || anchored { 0 } else { 2 * setup.observation().whole_episode() as u64 };
        let change @ (raised, _) = self.due.change(channel, |incident| incident.update(sign, row, calm_rows))?;
        let (name, limit, (bias, gain)) =
            (setup.model.name(channel), short(setup.tolerance(channel)), setup.intervals(channel, marginal));
        let passes = |episodes: &u32| marginal.beyond_after(tolerance, f64::from(*episodes)) > 0.5;
        let episodes = (1..=setup.alarms.due_episodes).find(passes).filter(|_| raised);
        let message = match episodes {
            Some(episodes) => format!(
                "{name} is creeping, and is due to pass its tolerance of {limit} in about {episodes} more episodes. Plan to recalibrate it."
            ),
            None if drifted => format!("{name} has now passed its tolerance of {limit}."),
            None => format!("{name} is no longer due to pass its tolerance of {limit}."),
        };
        let spacing = tracker.journaled.estimator.usual_gap() * setup.observation().spacing;
        let due_in = episodes.map(|episodes| f64::from(episodes) * spacing);
        Some(Alarm {
            bias: Some(bias),
            gain: Some(gain),
            due_in,
            ..Alarm::new(AlarmKind::Due, Some(name), change, message)
        })
    }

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

/// When a channel's latest run began, if it goes on now.
fn run_since(runs: &mut ByChannel<Option<u64>>, channel: usize, now: u64, goes_on: bool) -> Option<u64> {
    runs.change(channel, |since| {
        *since = since.or(Some(now)).filter(|_| goes_on);
        *since
    })
}
