//! The second pass over a device's rows, which applies what hindsight has planned.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::causes::settle;
use super::plan::{Piece, pieces};
use super::recorder::Recorder;
use crate::calibration::anchor::AnchorValue;
use crate::calibration::{Drift, Verdict};
use crate::decision::Cause;
use crate::device::Device;
use crate::device::alarms::Alarm;
use crate::device::applied::{Applied, Decision, Reason};
use crate::device::applier::Applier;
use crate::device::clock::DeviceClock;
use crate::device::event::DeviceEvent;
use crate::device::report::{BiasForecast, EpisodeReport, PosteriorContext, posterior};
use crate::device::settings::Apply;
use crate::device::setup::Setup;
use crate::estimate::marginal::Marginal;

#[derive(Clone, Serialize, Deserialize)]
struct PlannedChange {
    row: u64,
    channel: usize,
    applied: Decision,
    /// The mean and the standard deviation.
    drift: (Drift, Drift),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Backfill {
    /// The number of anchors from after the last row that said nothing about the log.
    pub anchors_unused: usize,
    /// These three queues are in the order of the rows.
    changes: VecDeque<PlannedChange>,
    alarms: VecDeque<(u64, Alarm)>,
    episodes: VecDeque<EpisodeReport>,
    /// What is planned for each channel now.
    planned: Vec<Decision>,
    drifts: Vec<(Drift, Drift)>,
    applier: Applier,
    rows: u64,
    rows_in_episode: u64,
    /// The rows of the period that is being written, which the audit trail counts.
    rows_written: u64,
    /// `planned` has changes that the applier has not been given.
    is_behind: bool,
}

impl Device {
    /// For a device whose rows have all been taken, and whose last episode has ended.
    pub fn into_backfill(mut self, setup: &Setup) -> Backfill {
        let journaled = &mut self.tracker.journaled;
        let recorder = journaled.recorder.get_or_insert_with(|| Recorder::new(setup).into());
        recorder.end_segment(setup, &journaled.estimator, DeviceClock { row: self.rows, ..journaled.now }, false);
        // A check that was made after the log had ended is still evidence about its last rows.
        let mut anchors_unused = self.anchors_waiting();
        let mut reset = vec![false; setup.places.len()];
        let mut confirmed_at_end = Vec::new();
        let mut denied_at_end = Vec::new();
        for mut placed in self.anchors.due(setup, f64::MAX, &mut Vec::new()) {
            placed.anchor_observations.retain(|&(channel, anchor_observation)| {
                reset[channel] |= anchor_observation.resets();
                !reset[channel]
            });
            let mut confirmed = placed.confirms(setup);
            confirmed.retain(|&channel| !reset[channel] && self.decider.cause(channel).is_suspect());
            anchors_unused -= usize::from(!placed.anchor_observations.is_empty() || !confirmed.is_empty());
            confirmed_at_end.extend(confirmed);
            if placed.entry.anchor.fact == AnchorValue::NotDrift {
                denied_at_end.extend(placed.anchor_observations.iter().map(|&(channel, _)| channel));
            }
            self.tracker.journaled.anchor(setup, &placed, false);
        }
        let mut recorder = self.tracker.journaled.recorder.take().unwrap_or_else(|| Recorder::new(setup).into());
        for channel in denied_at_end {
            // The whole of the last departure was the machine's.
            let departure = recorder.causes[channel].iter_mut().rev().take_while(|(_, cause)| *cause != Cause::None);
            departure.for_each(|(_, cause)| *cause = Cause::Machine);
        }
        for channel in confirmed_at_end {
            recorder.causes[channel].push((self.rows, Cause::Confirmed));
        }
        let mut ends = Vec::new();
        for episode in &recorder.episodes {
            ends.push(ends.last().unwrap_or(&0) + episode.rows);
        }
        let mut changes = Vec::new();
        for (channel, policy) in setup.policies.iter().enumerate() {
            let Some(pieces) = pieces(setup, &recorder, channel) else { continue };
            let mut applied = Applied::default();
            let mut last = None;
            let is_unsettled = |channel: usize| {
                recorder.visits[channel].is_empty()
                    && recorder.causes[channel].iter().all(|(_, cause)| !cause.is_sensor())
            };
            let is_unsettled_pair =
                is_unsettled(channel) && setup.model.cards()[channel].twin.is_some_and(is_unsettled);
            let presumed = self.decider.presumes || policy.presumes;
            let settled = settle(setup, channel, &pieces, &recorder.causes[channel], presumed);
            for (Piece { row, marginal }, &(_, drift)) in pieces.iter().zip(&settled) {
                if policy.apply == Apply::Immediately || *row == 0 || ends.binary_search(row).is_ok() {
                    let next = applied.next(drift, policy, setup.observation().norms.reach[channel], Reason::Hindsight);
                    let drift = (marginal.mean(), marginal.std_dev());
                    if last.replace((next.0, drift)) != Some((next.0, drift)) {
                        changes.push(PlannedChange { row: *row, channel, applied: next, drift });
                    }
                    applied = next.0;
                }
            }
            for (episode, &end) in recorder.episodes.iter_mut().zip(&ends) {
                let last = pieces.partition_point(|piece| piece.row < end).max(1) - 1;
                let (cause, drift) = settled[last];
                let causal = &episode.posteriors[channel];
                let known = PosteriorContext {
                    is_changed: episode.process_changed,
                    has_evidence: episode.has_evidence[channel],
                    holds_off: cause.holds_off(drift, policy.tolerance),
                    cause,
                    is_disputed: causal.verdict == Verdict::Suspect && is_unsettled_pair,
                    alarm: causal.alarm,
                    forecast: Some(BiasForecast { bias: causal.forecast, conformal: causal.conformal }),
                };
                episode.posteriors[channel] = posterior(setup, channel, &pieces[last].marginal, known);
            }
        }
        changes.sort_by_key(|change| change.row);
        let channels = setup.places.len();
        Backfill {
            anchors_unused,
            changes: changes.into(),
            alarms: recorder.alarms.into(),
            episodes: recorder.episodes.into(),
            planned: vec![(Applied::default(), Reason::Hindsight); channels],
            drifts: vec![(Drift::NONE, Marginal::ignorant().unseen); channels],
            applier: Applier::new(channels),
            rows: 0,
            rows_in_episode: 0,
            rows_written: 0,
            is_behind: false,
        }
    }
}

impl Backfill {
    pub fn applier(&self) -> &Applier {
        &self.applier
    }

    pub fn drift(&self, channel: usize) -> (Drift, Drift) {
        self.drifts[channel]
    }

    /// Whether the open episode had no more rows in the first pass.
    pub fn is_cut(&self) -> bool {
        self.episodes.front().is_none_or(|episode| episode.rows <= self.rows_in_episode)
    }

    /// Takes the same row as the first pass did. Only if it is `written` is anything applied.
    #[inline(always)]
    pub fn push(&mut self, setup: &Setup, row: &[f64], written: bool, events: &mut Vec<DeviceEvent>) {
        while let Some(change) = self.changes.pop_front_if(|change| change.row <= self.rows) {
            self.planned[change.channel] = change.applied;
            self.drifts[change.channel] = change.drift;
            self.is_behind = true;
        }
        if written {
            if std::mem::take(&mut self.is_behind) {
                for (channel, &planned) in self.planned.iter().enumerate() {
                    self.applier.decide(setup, channel, planned, self.rows_written, events);
                }
            }
            self.applier.bound(setup, row, self.rows_written, events);
            self.rows_written += 1;
        }
        while let Some((_, alarm)) = self.alarms.pop_front_if(|(row, _)| *row <= self.rows) {
            events.push(DeviceEvent::Alarm(alarm));
        }
        self.rows += 1;
        self.rows_in_episode += 1;
    }

    pub fn end_episode(&mut self, events: &mut Vec<DeviceEvent>) {
        self.rows_in_episode = 0;
        events.extend(self.episodes.pop_front().map(|report| DeviceEvent::Episode(Box::new(report))));
    }
}
