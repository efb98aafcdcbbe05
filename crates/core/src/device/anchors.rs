//! Holds a device's anchors until their time, and finds the row that each reading is of.

use std::collections::{HashMap, HashSet, VecDeque};

use serde::{Deserialize, Serialize};

use super::setup::Setup;
use crate::calibration::Drift;
use crate::calibration::anchor::{Anchor, AnchorValue};
use crate::estimate::anchoring::AnchorObservation;
use crate::model::warm_start::DeviceSummary;
use crate::text::short;

/// The standard deviation of a `measured` drift that states none, in sigmas.
const MEASURED_ERROR: f64 = 0.01;

/// An anchor, and when it became known.
#[derive(Clone, Serialize, Deserialize)]
pub struct ReceivedAnchor {
    pub anchor: Anchor,
    pub received: f64,
    /// Tells whoever gave it which one was refused.
    pub number: usize,
}

/// An anchor that can be used.
#[derive(Clone, Serialize, Deserialize)]
pub struct PlacedAnchor {
    pub notice: ReceivedAnchor,
    /// For a reading, its row's time.
    pub seconds: f64,
    pub anchor_observations: Vec<(usize, AnchorObservation)>,
}

/// The last word on each id among some notices in their table's order, less what was withdrawn.
pub fn settled<'a>(notices: impl IntoIterator<Item = &'a ReceivedAnchor>) -> Vec<&'a ReceivedAnchor> {
    let mut notices: Vec<&ReceivedAnchor> = notices.into_iter().collect();
    let last: HashMap<&String, usize> =
        notices.iter().filter_map(|notice| Some((notice.anchor.id.as_ref()?, notice.number))).collect();
    notices.retain(|ReceivedAnchor { anchor, number, .. }| {
        anchor.fact != AnchorValue::Withdrawn && anchor.id.as_ref().is_none_or(|id| last[id] == *number)
    });
    notices
}

impl PlacedAnchor {
    /// Whether it is one of the two answers to a `suspect` alarm.
    pub fn is_answer(&self) -> bool {
        matches!(self.notice.anchor.fact, AnchorValue::Confirmed | AnchorValue::NotDrift)
    }

    /// The estimated channels that it confirms to be off.
    pub fn confirms(&self, setup: &Setup) -> Vec<usize> {
        let anchor = &self.notice.anchor;
        let is_named = |&channel: &usize| anchor.channel.as_ref().is_none_or(|name| name == setup.model.name(channel));
        let channels = (0..setup.places.len()).filter(|&channel| setup.places[channel].is_some());
        if anchor.fact == AnchorValue::Confirmed { channels.filter(is_named).collect() } else { Vec::new() }
    }

    pub fn resets(&self) -> bool {
        self.anchor_observations.iter().any(|(_, anchor_observation)| anchor_observation.resets())
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct AnchorQueue {
    /// All that it has been given.
    pub announced: Vec<ReceivedAnchor>,
    /// By time; and once the rows have passed that, by when they become known.
    ahead: VecDeque<ReceivedAnchor>,
    unreceived: VecDeque<PlacedAnchor>,
    /// The ids of the anchors that are in use.
    pub in_use: HashSet<String>,
    /// The latest rows: each one's time, and its channels.
    #[serde(with = "crate::store::floats")]
    recent: VecDeque<f64>,
    /// How many are kept for readings that come unannounced.
    pub rows_kept: usize,
}

/// Enough to find a value near a reading when a few are missing.
const ROWS_NEAR: usize = 16;

impl AnchorQueue {
    pub fn add(&mut self, notice: ReceivedAnchor) {
        self.ahead.insert(self.ahead.partition_point(|other| other.anchor.seconds <= notice.anchor.seconds), notice);
    }

    /// Forgets the anchors with this id that are still to be used.
    pub fn cancel(&mut self, id: &str) {
        self.ahead.retain(|notice| notice.anchor.id.as_deref() != Some(id));
    }

    /// Those that have been sighted but not used are sighted again, in another model's units.
    pub fn unsight(&mut self) {
        std::mem::take(&mut self.unreceived).into_iter().for_each(|placed| self.add(placed.notice));
    }

    /// Sums up, channel by channel, the anchors that were in force at this time; zero if there were none.
    pub fn digests(&self, setup: &Setup, seconds: f64) -> Vec<u64> {
        let known = settled(self.announced.iter().filter(|notice| notice.received <= seconds));
        let digest = |name: &String| {
            let own =
                known.iter().filter(|notice| notice.anchor.channel.as_ref().is_none_or(|channel| channel == name));
            own.map(|notice| notice.anchor.digest()).fold(0, u64::wrapping_add)
        };
        setup.model.channels().iter().map(digest).collect()
    }

    /// Drops the anchors that the run which left `standing` has used. Where a channel's have changed
    /// since, or are about to, what that run concluded of it is dropped instead.
    pub fn pass_over(&mut self, setup: &Setup, standing: &mut DeviceSummary) {
        let (old, new): (Vec<&ReceivedAnchor>, Vec<&ReceivedAnchor>) =
            self.announced.iter().partition(|notice| notice.received <= standing.seconds);
        let revised: HashSet<&String> = new.iter().filter_map(|notice| notice.anchor.id.as_ref()).collect();
        let (mut old, digests) = (settled(old), self.digests(setup, standing.seconds));
        let is_about = |notice: &ReceivedAnchor, channel: usize| {
            notice.anchor.channel.as_ref().is_none_or(|name| name == setup.model.name(channel))
        };
        let is_revised = |notice: &ReceivedAnchor| notice.anchor.id.as_ref().is_some_and(|id| revised.contains(id));
        let has_changed = |&channel: &usize| {
            digests[channel] != 0 && Some(&digests[channel]) != standing.anchors.get(channel)
                || old.iter().any(|notice| is_revised(notice) && is_about(notice, channel))
        };
        // A table that has nothing but a withdrawal left of a channel's anchors has changed too.
        let emptied = |&channel: &usize| {
            digests[channel] == 0
                && standing.anchors.get(channel).is_some_and(|&digest| digest != 0)
                && self.announced.iter().any(|notice| notice.received <= standing.seconds && is_about(notice, channel))
        };
        let changed: Vec<usize> =
            (0..digests.len()).filter(|channel| has_changed(channel) || emptied(channel)).collect();
        standing.channels.retain(|own| !changed.contains(&own.channel));
        old.retain(|notice| changed.iter().any(|&channel| is_about(notice, channel)));
        let kept: HashSet<usize> = old.iter().map(|notice| notice.number).collect();
        self.ahead.retain(|notice| notice.received > standing.seconds || kept.contains(&notice.number));
    }

    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.rows_kept == 0 && self.waiting() == 0
    }

    pub fn waiting(&self) -> usize {
        self.ahead.len() + self.unreceived.len()
    }

    pub fn see(&mut self, seconds: f64, channels: &[f64]) {
        self.recent.push_back(seconds);
        self.recent.extend(channels);
        let surplus = self.recent.len().saturating_sub(self.rows_kept.max(ROWS_NEAR) * (channels.len() + 1));
        self.recent.drain(..surplus);
    }

    /// The anchors that are known and hold by this time, or why they cannot be used.
    pub fn due(&mut self, setup: &Setup, seconds: f64) -> Vec<Result<PlacedAnchor, (usize, String)>> {
        let mut due = Vec::new();
        while let Some(notice) = self.ahead.pop_front_if(|notice| notice.anchor.seconds <= seconds) {
            match self.sight(setup, &notice.anchor) {
                Ok((seconds, anchor_observations)) => {
                    let at = self.unreceived.partition_point(|other| {
                        (other.notice.received, other.notice.number) <= (notice.received, notice.number)
                    });
                    self.unreceived.insert(at, PlacedAnchor { notice, seconds, anchor_observations });
                }
                Err(why) => due.push(Err((notice.number, why))),
            }
        }
        due.extend(
            std::iter::from_fn(|| self.unreceived.pop_front_if(|placed| placed.notice.received <= seconds)).map(Ok),
        );
        due
    }

    fn sight(&self, setup: &Setup, anchor: &Anchor) -> Result<(f64, Vec<(usize, AnchorObservation)>), String> {
        let (norms, named) = (&setup.observation().norms, anchor.check(setup.model.channels())?);
        if let Some(channel) = named.filter(|&channel| setup.places[channel].is_none()) {
            return Err(format!(
                "`{}` is passed through and not estimated; see what `train` said of it",
                setup.model.name(channel)
            ));
        }
        let (mut seconds, mut anchor_observations) = (anchor.seconds, Vec::new());
        for channel in (0..setup.places.len())
            .filter(|&channel| named.map_or(setup.places[channel].is_some(), |named| named == channel))
        {
            let (mean, sigma) = (norms.mean[channel], norms.sigma[channel]);
            let stated = anchor.uncertainty.map(|size| size / sigma);
            let anchor_observation = match anchor.fact {
                AnchorValue::Reading(reference) => {
                    let observed;
                    (seconds, observed) = self.nearest(setup, channel, anchor.seconds)?;
                    let reference = setup.model.quirks().beside(channel, reference, observed);
                    // The sensor's own noise is at most its usual step, and the truth moves on between rows.
                    let rows_apart = (seconds - anchor.seconds).abs() / norms.pace.typical.max(1e-300);
                    let moved = (norms.step[channel] * rows_apart.sqrt()).min(1.0);
                    let error = stated.unwrap_or(norms.step[channel] / 2f64.sqrt()).hypot(moved);
                    AnchorObservation::Reading {
                        observed: (observed - mean) / sigma,
                        truth: (reference - mean) / sigma,
                        error,
                    }
                }
                AnchorValue::Measured { gain, offset } => AnchorObservation::Measured {
                    drift: Drift { bias: ((gain - 1.0) * mean + offset) / sigma, log_gain: gain.ln() },
                    error: stated.unwrap_or(MEASURED_ERROR),
                },
                AnchorValue::NotDrift => {
                    AnchorObservation::Measured { drift: Drift::NONE, error: stated.unwrap_or(MEASURED_ERROR) }
                }
                AnchorValue::Calibrated | AnchorValue::Replaced => {
                    AnchorObservation::Reset { replaced: anchor.fact == AnchorValue::Replaced }
                }
                AnchorValue::Withdrawn | AnchorValue::Confirmed => continue,
            };
            if let Some(why) = anchor_observation.flaw() {
                return Err(format!("it would make `{}` {why}; check its units", setup.model.name(channel)));
            }
            anchor_observations.push((channel, anchor_observation));
        }
        Ok((seconds, anchor_observations))
    }

    /// The time and the value of the row nearest to `seconds` that has one.
    fn nearest(&self, setup: &Setup, channel: usize, seconds: f64) -> Result<(f64, f64), String> {
        let (norms, width) = (&setup.observation().norms, setup.places.len() + 1);
        let row = |at: usize| (self.recent[at * width], self.recent[at * width + 1 + channel]);
        // A spike says nothing about the calibration.
        let leaps = |at: usize, back: usize| {
            let ((time, value), (earlier, before)) = (row(at), row(at - back));
            time - earlier <= back as f64 * norms.pace.longest
                && (value - before).abs() > norms.step_limit[channel] * norms.sigma[channel]
        };
        let rows = (0..self.recent.len() / width).filter(|&at| at < 2 || !(leaps(at, 1) && leaps(at, 2))).map(row);
        let apart = |row: &(f64, f64)| (row.0 - seconds).abs();
        let near = rows.filter(|row| row.1.is_finite() && apart(row) <= setup.reading_within);
        near.min_by(|a, b| apart(a).total_cmp(&apart(b))).ok_or_else(|| {
            format!(
                "the device has no value of `{}` within {} (seconds, or the time column's units) of the reading; check that the logs cover its time, or raise anchors.within",
                setup.model.name(channel),
                short(setup.reading_within)
            )
        })
    }
}
