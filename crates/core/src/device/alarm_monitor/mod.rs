//! Reads the tracker's state for signs of each kind of incident, and raises and clears the alarms.

pub mod open;

use serde::{Deserialize, Serialize};

use super::alarms::{Alarm, AlarmKind, Incident, Indication};
use super::decider::Decider;
use super::setup::Setup;
use super::tracker::Tracker;
use super::{DeviceEvent, alarm_text};
use crate::decision::Cause;
use crate::estimate::marginal::Marginal;
use crate::packed::PerChannel;
use crate::text::short;

/// A drift alarm clears once the bias is likely back within this share of the tolerance.
const WELL_WITHIN: f64 = 0.7;
/// Nothing is changed while a channel is suspect, so its alarm can wait this share of an episode for a decision.
const SUSPECT_WAITS: f64 = 0.2;
/// A small jump looks like the start of a creep, so a sensor is due only after so many more episodes.
const CREEPING_EPISODES: u64 = 3;

/// All that is known of one channel now.
pub struct SensorView<'a> {
    pub setup: &'a Setup,
    pub tracker: &'a Tracker,
    pub judge: &'a Decider,
    pub channel: usize,
    pub marginal: &'a Marginal,
    /// An anchor has just been used for it.
    pub is_anchored: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct AlarmMonitor {
    drift: PerChannel<Incident>,
    /// For each channel, the first of the latest run of looks that found it past its tolerance.
    beyond_since: PerChannel<Option<u64>>,
    suspect: PerChannel<Incident>,
    /// For each channel, the first of the latest run of rows in which it was suspect.
    suspect_since: PerChannel<Option<u64>>,
    process: Incident,
    due: PerChannel<Incident>,
    /// For each channel, the first of the latest run of episodes in which it seemed due.
    creeping_since: PerChannel<Option<u64>>,
    missed: Incident,
}

impl AlarmMonitor {
    pub fn has_drifted(&self, channel: usize) -> bool {
        self.drift.get(channel).is_some_and(|incident| incident.is_open())
    }

    /// An anchor has just been used for the channels in `anchored`, and needs no confirming.
    pub fn after_refresh(
        &mut self,
        setup: &Setup,
        tracker: &Tracker,
        judge: &Decider,
        row: u64,
        anchored: &[usize],
        events: &mut Vec<DeviceEvent>,
    ) {
        let whole = setup.observation().whole_episode() as u64;
        let sign = if judge.moved.is_some() { Indication::Trouble } else { Indication::Calm };
        if let Some(change) = self.process.update(sign, row, 2 * whole) {
            let message = alarm_text::process_change(setup, judge.moved.as_deref());
            events.push(DeviceEvent::Alarm(Alarm::new(AlarmKind::ProcessChange, None, change, message)));
        }
        for (channel, marginal) in tracker.marginals.iter().enumerate() {
            let Some(marginal) = marginal else { continue };
            let sensor =
                SensorView { setup, tracker, judge, channel, marginal, is_anchored: anchored.contains(&channel) };
            self.look_at_drift(&sensor, row, events);
        }
        for (channel, marginal) in tracker.marginals.iter().enumerate() {
            let Some(marginal) = marginal else { continue };
            let sensor =
                SensorView { setup, tracker, judge, channel, marginal, is_anchored: anchored.contains(&channel) };
            if tracker.telling || !anchored.is_empty() {
                events.extend(self.look_ahead(&sensor, row).map(DeviceEvent::Alarm));
            }
        }
    }

    /// A channel that is past its tolerance has drifted or is suspect, as the decision has it.
    fn look_at_drift(&mut self, sensor: &SensorView<'_>, row: u64, events: &mut Vec<DeviceEvent>) {
        let &SensorView { setup, tracker, judge, channel, marginal, is_anchored } = sensor;
        let tuning = setup.tuning();
        let tolerance = setup.policies[channel].tolerance;
        let whole = setup.observation().whole_episode();
        let is_changed = tracker.abstaining || judge.moved.is_some();
        let is_beyond = marginal.beyond(tuning, tolerance) > tuning.alarm_at && (is_anchored || !is_changed);
        let is_within = marginal.beyond(tuning, WELL_WITHIN * tolerance) < tuning.alarm_clears_at;
        let is_suspect = judge.cause(channel).is_suspect() && !judge.holds_off(setup, channel);
        // Silence is no sign of a repair.
        let is_unheard = !is_anchored && (tracker.screen.stale[channel] > 0.0 || tracker.is_broken(setup, channel));
        let calm_rows = if is_anchored { 0 } else { whole as u64 / 2 };

        let first_look =
            run_since(&mut self.beyond_since, channel, tracker.looks, is_beyond && judge.is_sure(setup, channel));
        // One glimpse may be a spike, so it takes two, or a good look.
        let has_lasted =
            |look: u64| (tracker.looks + 1 - look) as f64 >= tuning.alarm_looks || tracker.telling || is_anchored;
        let sign = match () {
            () if tracker.mix(channel).is_some() || first_look.is_some_and(has_lasted) => Indication::Trouble,
            () if !is_unheard && (is_within || is_suspect) => Indication::Calm,
            () => Indication::Unclear,
        };
        let of_drift = self.drift.change(channel, |incident| incident.update(sign, row, calm_rows));

        let first_row = run_since(&mut self.suspect_since, channel, row, is_beyond && is_suspect);
        let is_answered = self.has_drifted(channel) || self.process.is_open();
        let sign = match () {
            () if is_answered => Indication::Calm,
            () if first_row.is_some_and(|first| (row.saturating_sub(first)) as f64 >= SUSPECT_WAITS * whole) => {
                Indication::Trouble
            }
            () if !is_unheard && is_within => Indication::Calm,
            () => Indication::Unclear,
        };
        let calm_rows = if is_answered { 0 } else { calm_rows };
        let of_suspect = self.suspect.change(channel, |incident| incident.update(sign, row, calm_rows));

        // Where one takes the other's place, the old one is cleared first.
        let drift = of_drift.map(|change| alarm_text::drift(sensor, change));
        let suspect = of_suspect.map(|change| alarm_text::suspect(sensor, change));
        let in_order = if self.has_drifted(channel) { [suspect, drift] } else { [drift, suspect] };
        events.extend(in_order.into_iter().flatten().map(DeviceEvent::Alarm));
    }

    /// `inside` says whether the episode's estimate lay in the conformal set, if that was bounded.
    pub fn after_episode(&mut self, setup: &Setup, inside: Option<bool>, row: u64, events: &mut Vec<DeviceEvent>) {
        let sign = match inside.filter(|_| setup.alarms.forecast_miss) {
            Some(true) => Indication::Calm,
            Some(false) => Indication::Trouble,
            None => Indication::Unclear,
        };
        if let Some(change @ (raised, _)) = self.missed.update(sign, row, 1) {
            let message = if raised {
                "The sensors moved further in this episode than was forecast. Check them; by chance alone, some episodes do."
            } else {
                "The sensors move as forecast again."
            };
            events.push(DeviceEvent::Alarm(Alarm::new(AlarmKind::ForecastMiss, None, change, message)));
        }
    }

    /// Looks ahead for a channel that is creeping toward its tolerance.
    fn look_ahead(&mut self, sensor: &SensorView<'_>, row: u64) -> Option<Alarm> {
        let &SensorView { setup, tracker, judge, channel, marginal, is_anchored: anchored } = sensor;
        let tuning = setup.tuning();
        let tolerance = setup.policies[channel].tolerance;
        let horizon = setup.alarms.due_episodes as f64;
        let drifted = self.has_drifted(channel);
        let round = tracker.journaled.estimator.round;

        let creeps = marginal.beyond_after(tuning, tolerance, horizon) > tuning.alarm_at
            && marginal.beyond(tuning, tolerance) < 0.5
            && !tracker.abstaining
            && judge.moved.is_none()
            && judge.cause(channel) != Cause::Unexplained;
        let since = run_since(&mut self.creeping_since, channel, round, creeps);
        let sign = match () {
            () if drifted || marginal.beyond_after(tuning, tolerance, 2.0 * horizon) < tuning.alarm_clears_at => {
                Indication::Calm
            }
            () if since.is_some_and(|since| round >= since + CREEPING_EPISODES) => Indication::Trouble,
            () => Indication::Unclear,
        };
        let calm_rows = if drifted || anchored { 0 } else { 2 * setup.observation().whole_episode() as u64 };
        let change @ (raised, _) = self.due.change(channel, |incident| incident.update(sign, row, calm_rows))?;
        let (name, limit, (bias, gain)) =
            (setup.model.name(channel), short(setup.tolerance(channel)), setup.intervals(channel, marginal));
        let passes = |episodes: &u32| marginal.beyond_after(tuning, tolerance, f64::from(*episodes)) > 0.5;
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
}

/// When a channel's latest run began, if it goes on now.
fn run_since(runs: &mut PerChannel<Option<u64>>, channel: usize, now: u64, goes_on: bool) -> Option<u64> {
    runs.change(channel, |since| {
        *since = since.or(Some(now)).filter(|_| goes_on);
        *since
    })
}
