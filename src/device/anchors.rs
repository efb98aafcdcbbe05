//! Holds a device's anchors until their time, and finds the row that each reading is of.

use std::collections::{HashMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::Setup;
use crate::calibration::Drift;
use crate::calibration::anchor::{Anchor, Fact};
use crate::estimate::Sighting;
use crate::text::short;

/// The standard deviation of a `measured` drift that states none, in sigmas.
const MEASURED_ERROR: f64 = 0.02;

/// An anchor, and when it became known.
#[derive(Clone, Serialize, Deserialize)]
pub struct Notice {
    pub anchor: Anchor,
    pub received: f64,
    /// Tells whoever gave it which one was refused.
    pub number: usize,
}

/// An anchor that can be used.
#[derive(Clone, Serialize, Deserialize)]
pub struct Placed {
    pub notice: Notice,
    /// For a reading, its row's time.
    pub seconds: f64,
    pub sightings: Vec<(usize, Sighting)>,
}

impl Placed {
    pub fn resets(&self) -> bool {
        self.sightings.iter().any(|(_, sighting)| sighting.resets())
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Anchors {
    /// By time; and once the rows have passed that, by when they become known.
    ahead: VecDeque<Notice>,
    unreceived: VecDeque<Placed>,
    /// The time of each anchor with an id that is in use.
    pub in_use: HashMap<String, f64>,
    /// The latest rows: each one's time, and its channels.
    recent: VecDeque<f64>,
    /// How many are kept for readings that come unannounced.
    pub rows_kept: usize,
}

/// Enough to find a value near a reading when a few are missing.
const ROWS_NEAR: usize = 16;

impl Anchors {
    pub fn add(&mut self, notice: Notice) {
        self.ahead.insert(self.ahead.partition_point(|other| other.anchor.seconds <= notice.anchor.seconds), notice);
    }

    /// Forgets the anchors with this id that are still to be used.
    pub fn cancel(&mut self, id: &str) {
        self.ahead.retain(|notice| notice.anchor.id.as_deref() != Some(id));
    }

    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.rows_kept == 0 && self.waiting() == 0
    }

    pub fn waiting(&self) -> usize {
        self.ahead.len() + self.unreceived.len()
    }

    /// The earliest time that an anchor which is still to come will revise.
    pub fn revises_from(&self) -> f64 {
        let revised = |Notice { anchor, received, .. }: &Notice| {
            let replaced = anchor.id.as_ref().and_then(|id| self.in_use.get(id)).copied();
            replaced.into_iter().chain((*received > anchor.seconds).then_some(anchor.seconds)).fold(f64::MAX, f64::min)
        };
        self.ahead
            .iter()
            .chain(self.unreceived.iter().map(|placed| &placed.notice))
            .map(revised)
            .fold(f64::MAX, f64::min)
    }

    pub fn see(&mut self, seconds: f64, channels: &[f64]) {
        self.recent.push_back(seconds);
        self.recent.extend(channels);
        let surplus = self.recent.len().saturating_sub(self.rows_kept.max(ROWS_NEAR) * (channels.len() + 1));
        self.recent.drain(..surplus);
    }

    /// The anchors that are known and hold by this time, or why they cannot be used.
    pub fn due(&mut self, setup: &Setup, seconds: f64) -> Vec<Result<Placed, (usize, String)>> {
        let mut due = Vec::new();
        while let Some(notice) = self.ahead.pop_front_if(|notice| notice.anchor.seconds <= seconds) {
            match self.sight(setup, &notice.anchor) {
                Ok((seconds, sightings)) => {
                    let at = self.unreceived.partition_point(|other| {
                        (other.notice.received, other.notice.number) <= (notice.received, notice.number)
                    });
                    self.unreceived.insert(at, Placed { notice, seconds, sightings });
                }
                Err(why) => due.push(Err((notice.number, why))),
            }
        }
        due.extend(
            std::iter::from_fn(|| self.unreceived.pop_front_if(|placed| placed.notice.received <= seconds)).map(Ok),
        );
        due
    }

    fn sight(&self, setup: &Setup, anchor: &Anchor) -> Result<(f64, Vec<(usize, Sighting)>), String> {
        let (norms, named) = (&setup.belief().norms, anchor.check(setup.model.channels())?);
        if let Some(channel) = named.filter(|&channel| setup.places[channel].is_none()) {
            return Err(format!(
                "`{}` is passed through and not estimated; see what `train` said of it",
                setup.model.name(channel)
            ));
        }
        let (mut seconds, mut sightings) = (anchor.seconds, Vec::new());
        for channel in (0..setup.places.len())
            .filter(|&channel| named.map_or(setup.places[channel].is_some(), |named| named == channel))
        {
            let (mean, sigma) = (norms.mean[channel], norms.sigma[channel]);
            let stated = anchor.uncertainty.map(|size| size / sigma);
            let sighting = match anchor.fact {
                Fact::Reading(reference) => {
                    let observed;
                    (seconds, observed) = self.nearest(setup, channel, anchor.seconds)?;
                    // The sensor's own noise is at most its usual step, and the truth moves on between rows.
                    let rows_apart = (seconds - anchor.seconds).abs() / norms.pace.typical.max(1e-300);
                    let moved = (norms.step[channel] * rows_apart.sqrt()).min(1.0);
                    let error = stated.unwrap_or(norms.step[channel] / 2f64.sqrt()).hypot(moved);
                    Sighting::Reading { observed: (observed - mean) / sigma, truth: (reference - mean) / sigma, error }
                }
                Fact::Measured { gain, offset } => Sighting::Measured {
                    drift: Drift { bias: ((gain - 1.0) * mean + offset) / sigma, log_gain: gain.ln() },
                    error: stated.unwrap_or(MEASURED_ERROR),
                },
                Fact::NotDrift => Sighting::Measured { drift: Drift::NONE, error: stated.unwrap_or(MEASURED_ERROR) },
                Fact::Calibrated | Fact::Replaced => Sighting::Reset { replaced: anchor.fact == Fact::Replaced },
                Fact::Withdrawn => continue,
            };
            if let Some(why) = sighting.flaw() {
                return Err(format!("it would make `{}` {why}; check its units", setup.model.name(channel)));
            }
            sightings.push((channel, sighting));
        }
        Ok((seconds, sightings))
    }

    /// The time and the value of the row nearest to `seconds` that has one.
    fn nearest(&self, setup: &Setup, channel: usize, seconds: f64) -> Result<(f64, f64), String> {
        let rows = (0..self.recent.len())
            .step_by(setup.places.len() + 1)
            .map(|at| (self.recent[at], self.recent[at + 1 + channel]));
        let apart = |row: &(f64, f64)| (row.0 - seconds).abs();
        let near = rows.filter(|row| row.1.is_finite() && apart(row) <= setup.reading_within);
        near.min_by(|a, b| apart(a).total_cmp(&apart(b))).ok_or_else(|| {
            format!(
                "the device has no value of `{}` within {} of the reading's time; check the time and its zone, or raise anchors.within",
                setup.model.name(channel),
                short(setup.reading_within)
            )
        })
    }
}
