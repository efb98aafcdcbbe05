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
const CONFIRMING: f64 = 0.5;
const REFUTING: f64 = 0.35;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct AnchorState {
    filter: Option<AnchorFilter>,
    /// The filter rests on a jump, and on no anchor.
    unanchored: bool,
    /// A jump that the next segment is to confirm.
    jump: Option<BreakStep>,
}

impl AnchorState {
    pub fn filter(&self) -> Option<&AnchorFilter> {
        self.filter.as_ref()
    }

    pub fn anchor_prior(&self, age: f64) -> Option<AnchorPrior> {
        self.filter.as_ref().map(|filter| AnchorPrior { is_fact: !self.unanchored, ..filter.anchor_prior(age) })
    }

    pub fn anchor(&mut self, age: f64, anchor: AnchorObservation) {
        if self.unanchored {
            self.filter = None;
        }
        self.filter.get_or_insert_with(|| AnchorFilter::new(age)).anchor(age, anchor);
        (self.unanchored, self.jump) = (false, None);
    }

    pub fn cross(&mut self, age: f64, step: BreakStep) {
        match &mut self.filter {
            Some(filter) => filter.cross(age, step),
            None if step.is_jump() => self.jump = Some(step),
            None => {}
        }
        self.filter.take_if(|filter| self.unanchored && filter.anchor_prior(age).mean.is_none());
    }

    pub fn needs_level(&self) -> bool {
        self.jump.is_some() || self.unanchored && self.filter.is_some()
    }

    /// `level` is the bias that a segment shows without memories, and `error` is the standard deviation of its
    /// discrepancy. Before the segment's `last` update, a jump can be confirmed but not refuted.
    pub fn check_level(&mut self, age: f64, level: f64, error: f64, last: bool) {
        self.filter.take_if(|filter| last && level / filter.drift().bias < REFUTING);
        let Some(jump) = (if last { self.jump.take() } else { self.jump }) else { return };
        let (less, more) = (level.abs().min(jump.size.abs()), level.abs().max(jump.size.abs()));
        if level * jump.size > 0.0 && less > (CONFIRMING * more).max(LEAST_BAR * error) {
            let std_dev = jump.std_dev(jump.size);
            let bias =
                jump.size + (level - jump.size) * std_dev * std_dev / (std_dev * std_dev + (LEAST_BAR * error).powi(2));
            self.anchor(
                age,
                AnchorObservation::Measured { drift: Drift { bias, log_gain: 0.0 }, error: 0.5 * std_dev },
            );
            self.unanchored = true;
        }
    }
}
