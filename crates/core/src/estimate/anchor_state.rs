//! What is known of one channel from outside the hypotheses: its anchors, and jumps in its readings.
//!
//! Persistent model error cannot cause a jump, but a machine can. So a jump moves the estimate, and is no fact until
//! an anchor has borne out one of this sensor's jumps. Without anchors, a jump does not even say whether the sensor
//! failed or was repaired, so it is accepted only while the channel's level agrees with it.

use serde::{Deserialize, Serialize};

use super::anchor_filter::{AnchorFilter, REPAIRED, StepCause};
use super::anchoring::AnchorObservation;
use super::marginal::DiagonalGaussian;
use super::readout::AnchorPrior;
use crate::calibration::Drift;
use crate::observation::breaks::BreakStep;
use crate::observation::discrepancy::LEAST_BAR;
use crate::tuning::Tuning;

/// A level confirms a jump if each is at least the first share of the other, and refutes it below the second.
const CONFIRMING: f64 = 0.5;
const REFUTING: f64 = 0.35;
/// The prior probability of a repair at a break counts as much as this many breaks.
const PRIOR_BREAKS: f64 = 5.0;
/// The share by which one anchor moves the moving mean of the rows' excess error.
const ROW_EXCESS_RATE: f64 = 0.3;
/// The rows' estimate may miss by this many of its own standard deviations.
const ALLOWED: f64 = 2.0;
/// One anchor's excess error counts up to this many squared sigmas, so that a large drift still shows.
const MOST_EXCESS: f64 = 0.5;
/// An anchor settles what a jump was if its log Bayes factor is this far from zero.
const DECISIVE: f64 = 3.0;
/// The probability that a sharp step is a repair. Sensors are mostly serviced during a break in the rows.
const SHARP_REPAIR: f64 = 0.001;
/// The rows err by this many times its bias about a channel that has a set point.
const HIDDEN_BIAS: f64 = 3.0;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct AnchorState {
    /// It follows the anchors alone.
    known: Option<AnchorFilter>,
    /// It also follows the steps since the last anchor, if any looked like a repair or a jump.
    stepped: Option<AnchorFilter>,
    /// What those steps were.
    was_repaired: bool,
    has_jumped: bool,
    /// The last anchor that came after a jump bore it out.
    trusts_jumps: bool,
    /// How many breaks the sensor has crossed, and how many repairs at them anchors have borne out.
    breaks: f64,
    repairs: f64,
    /// A jump that the next segment is to confirm.
    unconfirmed: Option<BreakStep>,
    /// The last jump that was followed was sharp.
    was_sharp: bool,
    /// The squared error of the rows' estimates, less that of the anchors' own forecasts, as later anchors found them.
    row_excess: f64,
}

/// What an anchor must be told of its channel.
#[derive(Clone, Copy)]
pub struct AnchoredChannel {
    /// Its mean in sigmas, if its gain may drift.
    pub above_zero: Option<f64>,
    /// A controller may hold its reading at a set point.
    pub has_set_point: bool,
}

impl AnchorState {
    pub fn anchor_prior(&self, age: f64) -> Option<AnchorPrior> {
        let of =
            |filter: &AnchorFilter| AnchorPrior { row_variance: self.row_excess.max(0.0), ..filter.anchor_prior(age) };
        let known = self.known.as_ref().map(of);
        let Some(stepped) = self.stepped.as_ref().map(of) else { return known };
        let fact = match () {
            () if self.trusts_jumps || !self.has_jumped => stepped.fact,
            () if self.was_repaired => None,
            () => known.and_then(|known| known.fact),
        };
        Some(AnchorPrior { fact, ..stepped })
    }

    /// `shown` is the drift that the rows have shown.
    pub fn anchor(
        &mut self,
        age: f64,
        anchor: AnchorObservation,
        channel: AnchoredChannel,
        shown: DiagonalGaussian,
        tuning: &Tuning,
    ) {
        self.unconfirmed = None;
        if let Some(expected) = self.anchor_prior(age).filter(|_| self.known.is_some() && !anchor.resets()) {
            let DiagonalGaussian { mean: shown, variance } = shown;
            let expected = expected.mean.unwrap_or_default();
            let miss = |drift: Drift| anchor.scalars(drift).map(|scalar| scalar.innovation.powi(2)).sum::<f64>();
            // One reading cannot bear out a gain, so what the rows claimed of that counts as their error.
            let is_reading = matches!(anchor, AnchorObservation::Reading { .. });
            let unchecked = f64::from(is_reading) * (shown.log_gain - expected.log_gain).powi(2);
            // The rows' estimate is a forecast from the last segment, so it may miss by as much as it allowed for.
            let missed = (miss(shown) - ALLOWED * ALLOWED * variance.bias).max(0.0);
            let excess = tuning.row_doubt * (missed + unchecked - miss(expected));
            self.row_excess += ROW_EXCESS_RATE * (excess.clamp(-MOST_EXCESS, MOST_EXCESS) - self.row_excess);
        }
        if self.known.is_none() || anchor == (AnchorObservation::Reset { replaced: true }) {
            *self = Self::default();
        }
        let known = self.known.get_or_insert_with(|| AnchorFilter::new(age, channel.above_zero));
        let without_steps = known.anchor(age, anchor);
        if let Some(mut stepped) = self.stepped.take().filter(|_| !anchor.resets()) {
            let log_bayes_factor = stepped.anchor(age, anchor) - without_steps;
            let is_borne_out = log_bayes_factor > if self.has_jumped { DECISIVE } else { 0.0 };
            if is_borne_out {
                *known = stepped;
                self.repairs += f64::from(self.was_repaired);
            }
            if self.has_jumped && log_bayes_factor.abs() > DECISIVE {
                self.trusts_jumps = is_borne_out;
            }
        }
        (self.was_repaired, self.has_jumped) = (false, false);
        // Such a reading shows all of its bias or none, according to whether the controller has control.
        if channel.has_set_point {
            self.row_excess = (HIDDEN_BIAS * known.anchor_prior(age).mean.unwrap_or_default().bias).powi(2);
        }
    }

    pub fn cross(&mut self, age: f64, step: BreakStep) {
        let Some(mut filter) = self.stepped.clone().or_else(|| self.known.clone()) else {
            if step.is_jump() {
                self.unconfirmed = Some(step);
            }
            return;
        };
        self.breaks += f64::from(!step.is_sharp);
        let at_break = (PRIOR_BREAKS * REPAIRED + self.repairs) / (PRIOR_BREAKS + self.breaks);
        match filter.cross(age, step, if step.is_sharp { SHARP_REPAIR } else { at_break }) {
            StepCause::Process => {}
            StepCause::Jump => (self.stepped, self.has_jumped, self.was_sharp) = (Some(filter), true, step.is_sharp),
            StepCause::Repair if self.known.is_none() => *self = Self::default(),
            StepCause::Repair => (self.stepped, self.was_repaired, self.has_jumped) = (Some(filter), true, false),
        }
    }

    /// The device's age at the last anchor.
    pub fn anchored_at(&self) -> Option<f64> {
        self.known.as_ref()?.anchored
    }

    /// Whether a sharp step stands that no anchor has checked.
    pub fn has_unchecked_sharp_step(&self) -> bool {
        let stands = self.stepped.is_some() && self.has_jumped && self.was_sharp && !self.trusts_jumps;
        stands || self.unconfirmed.is_some_and(|step| step.is_sharp)
    }

    pub fn needs_level(&self) -> bool {
        self.known.is_none() && (self.unconfirmed.is_some() || self.stepped.is_some())
    }

    /// `level` is the bias that a segment shows without memories, and `error` and `scatter` are the standard deviations
    /// of its discrepancy and of one episode's error. Before the segment's `last` update, a jump can be confirmed but
    /// not refuted.
    pub fn check_level(&mut self, age: f64, level: f64, error: f64, scatter: f64, last: bool) {
        // The process does not step sharply, so such a step stands unless the level clearly contradicts it.
        let stands = |bias: f64| (level - bias).abs() < level.abs().hypot(LEAST_BAR * error.hypot(scatter));
        let is_refuted = |filter: &mut AnchorFilter| {
            let bias = filter.anchor_prior(age).mean.unwrap_or_default().bias;
            if self.was_sharp { !stands(bias) } else { level / bias < REFUTING }
        };
        if last {
            self.stepped.take_if(is_refuted);
        }
        let Some(jump) = (if last { self.unconfirmed.take() } else { self.unconfirmed }) else { return };
        let (less, more) = (level.abs().min(jump.size.abs()), level.abs().max(jump.size.abs()));
        let is_shown = level * jump.size > 0.0 && less > (CONFIRMING * more).max(LEAST_BAR * error);
        if is_shown || jump.is_sharp && stands(jump.size) {
            let std_dev = jump.std_dev(jump.size);
            let share = std_dev * std_dev / (std_dev * std_dev + (LEAST_BAR * error).powi(2));
            let mut filter = AnchorFilter::new(age, None);
            filter.jump(jump.size + share * (level - jump.size), 0.5 * std_dev);
            self.has_jumped = true;
            (self.stepped, self.unconfirmed, self.was_sharp) = (Some(filter), None, jump.is_sharp);
        }
    }
}
