//! What is known of one channel from outside the hypotheses: its anchors, and a jump across a break in the rows.
//!
//! Persistent model error cannot cause such a jump. But the jump alone does not say whether the sensor failed or was
//! repaired, so it is accepted only while the channel's level agrees with it.

use serde::{Deserialize, Serialize};

use super::anchor_filter::AnchorFilter;
use super::anchoring::AnchorObservation;
use super::readout::AnchorPrior;
use crate::calibration::Drift;
use crate::observation::breaks::BreakStep;
use crate::observation::discrepancy::LEAST_BAR;

/// A level confirms a jump if each is at least the first share of the other, and refutes it below the second.
const BORNE_OUT: f64 = 0.5;
const BELIED: f64 = 0.35;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct AnchorState {
    track: Option<AnchorFilter>,
    /// The filter rests on a jump, and on no anchor.
    unanchored: bool,
    /// A jump that the next segment is to confirm.
    leap: Option<BreakStep>,
}

impl AnchorState {
    pub fn track(&self) -> Option<&AnchorFilter> {
        self.track.as_ref()
    }

    pub fn anchor_prior(&self, age: f64) -> Option<AnchorPrior> {
        self.track.as_ref().map(|track| AnchorPrior { is_fact: !self.unanchored, ..track.anchor_prior(age) })
    }

    pub fn anchor(&mut self, age: f64, anchor_observation: AnchorObservation) {
        if self.unanchored {
            self.track = None;
        }
        self.track.get_or_insert_with(|| AnchorFilter::new(age)).anchor(age, anchor_observation);
        (self.unanchored, self.leap) = (false, None);
    }

    pub fn cross(&mut self, age: f64, step: BreakStep) {
        match &mut self.track {
            Some(track) => track.cross(age, step),
            None if step.is_leap() => self.leap = Some(step),
            None => {}
        }
        self.track.take_if(|track| self.unanchored && track.anchor_prior(age).mean.is_none());
    }

    pub fn needs_level(&self) -> bool {
        self.leap.is_some() || self.unanchored && self.track.is_some()
    }

    /// `level` is the bias that a segment shows without memories, and `error` is the standard deviation of its
    /// discrepancy. Before the segment's `last` update, a jump can be confirmed but not refuted.
    pub fn judge(&mut self, age: f64, level: f64, error: f64, last: bool) {
        self.track.take_if(|track| last && level / track.drift().bias < BELIED);
        let Some(leap) = (if last { self.leap.take() } else { self.leap }) else { return };
        let (less, more) = (level.abs().min(leap.size.abs()), level.abs().max(leap.size.abs()));
        if level * leap.size > 0.0 && less > (BORNE_OUT * more).max(LEAST_BAR * error) {
            let doubt = leap.doubt(leap.size);
            let bias = leap.size + (level - leap.size) * doubt * doubt / (doubt * doubt + (LEAST_BAR * error).powi(2));
            self.anchor(age, AnchorObservation::Measured { drift: Drift { bias, log_gain: 0.0 }, error: 0.5 * doubt });
            self.unanchored = true;
        }
    }
}
