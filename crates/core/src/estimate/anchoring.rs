//! Updates the hypotheses by an anchor, which is a linear observation of one channel's drift.
//!
//! With innovation `e` of variance `S`, `w ∝ w × (N(e; 0, S) + anchor_unforeseen × N(e; 0, S + jump² + e² / 4))`. Where
//! the second term is the larger, the drift's variance is widened before the Kalman update.

use serde::{Deserialize, Serialize};

use super::hypothesis::{
    BIAS, ChannelFault, Hypothesis, LOG_GAIN, NORMAL_BIAS, NORMAL_GAIN, Transition, drift_in, entry, merge,
};
use super::update::WILDEST_LOG_GAIN;
use crate::calibration::{Drift, JUMP_SIZE};
use crate::forecast::Regime;
use crate::numeric::log_normal;
use crate::observation::Group;

/// An anchor within this many standard errors of healthy agrees with it.
pub const AGREES: f64 = 3.0;
/// The least standard error of an anchor, in sigmas.
const FINEST: f64 = 1e-3;
/// An anchor beyond this many sigmas is rejected.
const WILDEST: f64 = 1e4;

/// An anchor in sigmas, for one channel.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum AnchorObservation {
    /// The sensor read `observed` when the truth was `truth`.
    Reading {
        observed: f64,
        truth: f64,
        error: f64,
    },
    Measured {
        drift: Drift,
        error: f64,
    },
    /// The sensor was calibrated or replaced.
    Reset {
        replaced: bool,
    },
}

/// One scalar of an anchor: `innovation = jacobian · (drift − expected) + e`, where `e` has the variance `noise`.
pub struct ScalarObservation {
    pub jacobian: Drift,
    pub innovation: f64,
    pub noise: f64,
}

impl AnchorObservation {
    /// The anchor's `index`th scalar, linearised at the drift `expected`.
    pub fn scalar(self, index: usize, expected: Drift) -> Option<ScalarObservation> {
        let scalar = |bias: f64, log_gain: f64, innovation: f64, error: f64| {
            let noise = error.clamp(FINEST, WILDEST).powi(2);
            Some(ScalarObservation { jacobian: Drift { bias, log_gain }, innovation, noise })
        };
        match (self, index) {
            (Self::Reading { observed, truth, error }, 0) => {
                let scaled = expected.log_gain.exp() * truth;
                scalar(1.0, scaled, observed - scaled - expected.bias, error)
            }
            (Self::Measured { drift, error }, 0) => scalar(1.0, 0.0, drift.bias - expected.bias, error),
            (Self::Measured { drift, error }, 1) => scalar(0.0, 1.0, drift.log_gain - expected.log_gain, error),
            (Self::Reset { .. }, _) => Self::Measured { drift: Drift::NONE, error: 0.0 }.scalar(index, expected),
            _ => None,
        }
    }

    pub fn scalars(self, expected: Drift) -> impl Iterator<Item = ScalarObservation> {
        (0..2).filter_map(move |index| self.scalar(index, expected))
    }

    pub fn resets(self) -> bool {
        matches!(self, Self::Reset { .. })
    }

    /// The reason to reject it as implausible, if there is one.
    pub fn reject_reason(self) -> Option<&'static str> {
        match self {
            Self::Reading { observed, truth, .. } if observed.abs().max(truth.abs()) > WILDEST => {
                Some("over 10,000 sigmas out")
            }
            Self::Measured { drift, .. } if drift.bias.abs() > WILDEST => Some("over 10,000 sigmas out"),
            Self::Measured { drift, .. } if drift.log_gain.abs() > WILDEST_LOG_GAIN => Some("err more than twentyfold"),
            _ => None,
        }
    }

    pub fn finds_healthy(self) -> bool {
        self.scalars(Drift::NONE).all(|scalar| scalar.innovation.powi(2) <= AGREES * AGREES * scalar.noise)
    }
}

pub struct AnchorUpdate<'a> {
    pub group: &'a Group,
    pub channel: usize,
    pub anchor: AnchorObservation,
    /// The standard deviation of the unit's own normal, before the anchor.
    pub normal: Drift,
    /// Whether anchors, this one included, have just found every channel healthy.
    pub all_healthy: bool,
}

impl AnchorUpdate<'_> {
    pub fn apply(&self, hypotheses: Vec<Hypothesis>) -> Vec<Hypothesis> {
        let mut revised = Vec::new();
        for mut hypothesis in hypotheses {
            if self.anchor.resets() {
                hypothesis.add_process_noise(self.group, self.channel, NORMAL_BIAS, self.normal);
                revised.push(self.healed(hypothesis));
            } else {
                revised.push(self.revised(hypothesis));
            }
        }
        if self.all_healthy {
            let dense = revised.extract_if(.., |hypothesis| hypothesis.regime != Regime::Sparse);
            let dense = Vec::from_iter(dense.map(Hypothesis::all_repaired));
            revised.extend(dense);
        }
        let total: f64 = revised.iter().map(|hypothesis| hypothesis.weight).sum();
        revised.iter_mut().for_each(|hypothesis| hypothesis.weight /= total);
        merge(revised)
    }

    fn healed(&self, mut hypothesis: Hypothesis) -> Hypothesis {
        if hypothesis.regime != Regime::Sparse {
            hypothesis.reset(|channel| channel == self.channel);
            hypothesis.add_process_noise(self.group, self.channel, BIAS, Drift::NONE);
            hypothesis
        } else if hypothesis.fault(self.channel).is_some() {
            // An announced repair must not count toward the rate of unannounced ones.
            Hypothesis { transition: hypothesis.transition, ..hypothesis.clone().repaired(self.channel) }
        } else {
            hypothesis
        }
    }

    fn revised(&self, mut hypothesis: Hypothesis) -> Hypothesis {
        let channel = self.channel;
        let before = drift_in(&hypothesis.state.mean, self.channel);
        if hypothesis.fault(channel) == Some(ChannelFault::Transient) {
            hypothesis = hypothesis.repaired(channel);
        }
        let is_off = hypothesis.holds_off(channel);
        hypothesis.add_process_noise(self.group, channel, NORMAL_BIAS, self.normal);
        // The rows show only drift + normal, so the new variance must leave that of their sum unchanged.
        let Drift { bias, log_gain } = self.normal;
        for (slot, normal, size) in [(BIAS, NORMAL_BIAS, bias), (LOG_GAIN, NORMAL_GAIN, log_gain)] {
            let (drift, normal) = (entry(channel, slot), entry(channel, normal));
            for (first, second, sign) in [(drift, drift, 1.0), (drift, normal, -1.0), (normal, drift, -1.0)] {
                hypothesis.state.widen(first, second, sign * size * size);
            }
        }
        let (mut foreseen, mut unforeseen) = (0.0, self.group.tuning.anchor_unforeseen.ln());
        let mut innovations = Drift::NONE;
        for scalar in self.anchor.scalars(drift_in(&hypothesis.state.mean, channel)) {
            let variance = hypothesis.state.variance_of(&self.terms(&scalar)) + scalar.noise;
            let jump = scalar.jacobian.zip(JUMP_SIZE, |slope, size| slope * size).size();
            foreseen += log_normal(scalar.innovation, variance);
            unforeseen += log_normal(scalar.innovation, variance + jump * jump + 0.25 * scalar.innovation.powi(2));
            *(if scalar.jacobian.bias == 0.0 { &mut innovations.log_gain } else { &mut innovations.bias }) =
                scalar.innovation;
        }
        hypothesis.weight *= (foreseen.exp() + unforeseen.exp()).max(1e-100);
        let healthy = self.anchor.finds_healthy();
        if foreseen < unforeseen && (is_off || !healthy) {
            // Either the sensor has just moved, or the hypothesis has mistaken the unit's normal.
            hypothesis.add_process_noise(self.group, channel, BIAS, JUMP_SIZE.zip(innovations, f64::hypot));
            let mistaken = if healthy { before * -1.0 } else { innovations };
            hypothesis.add_process_noise(self.group, channel, NORMAL_BIAS, mistaken.map(|size| 0.7 * size.abs()));
            hypothesis.state.mean[entry(channel, NORMAL_BIAS)] -= 0.5 * mistaken.bias;
        }
        if hypothesis.regime == Regime::Sparse && !is_off && !healthy {
            hypothesis.set_fault(channel, ChannelFault::Jumped);
            hypothesis.add_process_noise(self.group, channel, BIAS, JUMP_SIZE * 0.1);
            hypothesis.transition = Transition::Jump(channel);
        }
        self.condition(&mut hypothesis);
        let faults = hypothesis.faults.iter().filter(|(_, fault)| fault.is_drift()).count();
        if faults > self.group.tuning.most_faults as usize {
            hypothesis.transition = Transition::Plain;
            return hypothesis.dense(self.group, Regime::Steady, Drift::NONE);
        }
        if healthy && hypothesis.regime == Regime::Sparse { self.healed(hypothesis) } else { hypothesis }
    }

    fn terms(&self, scalar: &ScalarObservation) -> [(usize, f64); 2] {
        [(entry(self.channel, BIAS), scalar.jacobian.bias), (entry(self.channel, LOG_GAIN), scalar.jacobian.log_gain)]
    }

    fn condition(&self, hypothesis: &mut Hypothesis) {
        for index in 0..2 {
            if let Some(scalar) = self.anchor.scalar(index, drift_in(&hypothesis.state.mean, self.channel)) {
                hypothesis.state.condition(&self.terms(&scalar), scalar.innovation, scalar.noise);
            }
        }
    }
}
