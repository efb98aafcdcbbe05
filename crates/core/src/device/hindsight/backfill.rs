//! The second pass over a device's rows, which applies what hindsight has planned.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::causes::settle;
use super::plan::pieces;
use super::recorder::Recorder;
use crate::calibration::Drift;
use crate::calibration::anchor::AnchorValue;
use crate::decision::Cause;
use crate::device::alarms::Alarm;
use crate::device::applied::{Applied, Reason};
use crate::device::applier::Applier;
use crate::device::journaled::DeviceClock;
use crate::device::report::{EpisodeReport, PosteriorContext, posterior};
use crate::device::settings::Apply;
use crate::device::setup::Setup;
use crate::device::{Device, DeviceEvent};
use crate::estimate::marginal::Marginal;

#[derive(Clone, Serialize, Deserialize)]
struct PlannedChange {
    row: u64,
    channel: usize,
    applied: (Applied, Reason),
    /// The mean and the standard deviation.
    drift: (Drift, Drift),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Backfill {
    /// Those from after the last row that said nothing of it.
    pub anchors_unused: usize,
    /// Each by rising row.
    changes: VecDeque<PlannedChange>,
    alarms: VecDeque<(u64, Alarm)>,
    episodes: VecDeque<EpisodeReport>,
    /// What is planned for each channel now.
    planned: Vec<(Applied, Reason)>,
    drifts: Vec<(Drift, Drift)>,
    applier: Applier,
    rows: u64,
    rows_in_episode: u64,
    /// The rows of the period that is being written, which the audit trail counts.
    rows_written: u64,
    is_behind: bool,
}

impl Device {
    /// For a device whose rows have all been taken, and whose last episode has ended.
    pub fn into_backfill(mut self, setup: &Setup) -> Backfill {
        let recorded =
            |device: &mut Self| device.tracker.journaled.recorder.take().unwrap_or_else(|| Recorder::new(setup).into());
        let mut record = recorded(&mut self);
        let journaled = &self.tracker.journaled;
        record.end_stretch(setup, &journaled.estimator, DeviceClock { row: self.rows, ..journaled.now }, false);
        self.tracker.journaled.recorder = Some(record);
        // What a check found after the log had ended still speaks of its last rows.
        let (mut anchors_unused, mut reset) = (self.anchors_waiting(), vec![false; setup.places.len()]);
        let mut confirmed_at_end = Vec::new();
        let mut denied_at_end = Vec::new();
        for mut placed in self.anchors_due(setup, f64::MAX, None, &mut Vec::new()) {
            placed.anchor_observations.retain(|&(channel, anchor_observation)| {
                reset[channel] |= anchor_observation.resets();
                !reset[channel]
            });
            let mut confirmed = placed.confirms(setup);
            confirmed.retain(|&channel| !reset[channel] && self.judge.cause(channel).is_suspect());
            anchors_unused -= usize::from(!placed.anchor_observations.is_empty() || !confirmed.is_empty());
            confirmed_at_end.extend(confirmed);
            if placed.notice.anchor.fact == AnchorValue::NotDrift {
                denied_at_end.extend(placed.anchor_observations.iter().map(|&(channel, _)| channel));
            }
            self.tracker.journaled.anchor(setup, &placed, false);
        }
        let mut record = recorded(&mut self);
        for channel in denied_at_end {
            // The whole of the last departure was the machine's.
            let departure = record.causes[channel].iter_mut().rev().take_while(|(_, cause)| *cause != Cause::None);
            departure.for_each(|(_, cause)| *cause = Cause::Machine);
        }
        for channel in confirmed_at_end {
            record.causes[channel].push((self.rows, Cause::Confirmed));
        }
        let ends: Vec<u64> = record
            .episodes
            .iter()
            .scan(0, |rows, episode| {
                *rows += episode.rows;
                Some(*rows)
            })
            .collect();
        let mut changes = Vec::new();
        for (channel, policy) in setup.policies.iter().enumerate() {
            let Some(pieces) = pieces(setup, &record, channel) else { continue };
            let (mut applied, mut last) = (Applied::default(), None);
            let settled =
                settle(setup, channel, &pieces, &record.causes[channel], self.judge.presumes || policy.presumes);
            for ((row, marginal), &(_, drift)) in pieces.iter().zip(&settled) {
                if policy.apply == Apply::Immediately || *row == 0 || ends.binary_search(row).is_ok() {
                    let next = applied.next(drift, policy, setup.observation().norms.reach[channel], Reason::Hindsight);
                    let drift = (marginal.mean(), marginal.deviation());
                    if last.replace((next.0, drift)) != Some((next.0, drift)) {
                        changes.push(PlannedChange { row: *row, channel, applied: next, drift });
                    }
                    applied = next.0;
                }
            }
            for (episode, &end) in record.episodes.iter_mut().zip(&ends) {
                let last = pieces.partition_point(|piece| piece.0 < end).max(1) - 1;
                let (cause, drift) = settled[last];
                let marginal = &pieces[last].1;
                let causal = &episode.posteriors[channel];
                let known = PosteriorContext {
                    is_changed: episode.process_changed,
                    heard: episode.heard[channel],
                    holds_off: cause.holds_off(drift, policy.tolerance),
                    cause,
                    alarm: causal.alarm,
                    forecast: Some(causal.forecast),
                    conformal: causal.conformal,
                };
                episode.posteriors[channel] = posterior(setup, channel, marginal, known);
            }
        }
        changes.sort_by_key(|change| change.row);
        let channels = setup.places.len();
        Backfill {
            anchors_unused,
            changes: changes.into(),
            alarms: record.alarms.into(),
            episodes: record.episodes.into(),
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
            (self.planned[change.channel], self.drifts[change.channel], self.is_behind) =
                (change.applied, change.drift, true);
        }
        if written {
            for (channel, &planned) in self.planned.iter().enumerate().filter(|_| self.is_behind) {
                self.applier.decide(setup, channel, planned, self.rows_written, events);
            }
            self.applier.bound(setup, row, self.rows_written, events);
            (self.rows_written, self.is_behind) = (self.rows_written + 1, false);
        }
        events.extend(
            std::iter::from_fn(|| self.alarms.pop_front_if(|(row, _)| *row <= self.rows))
                .map(|(_, alarm)| DeviceEvent::Alarm(alarm)),
        );
        (self.rows, self.rows_in_episode) = (self.rows + 1, self.rows_in_episode + 1);
    }

    pub fn end_episode(&mut self, events: &mut Vec<DeviceEvent>) {
        self.rows_in_episode = 0;
        events.extend(self.episodes.pop_front().map(|report| DeviceEvent::Episode(Box::new(report))));
    }
}
