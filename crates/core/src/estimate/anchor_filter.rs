//! One channel's drift from its anchors alone. A bank of Kalman filters tracks the bias, the gain and their rate of
//! change. Each member assumes one form of drift and one speed, and the anchors weigh the members by Bayes' rule.
//! Time is counted in usual episodes.

use nalgebra::{Matrix3, Vector3};
use serde::{Deserialize, Serialize};

use super::anchoring::{AGREES, AnchorObservation, ScalarObservation};
use super::marginal::Slope;
use super::readout::AnchorPrior;
use crate::calibration::{Drift, JUMP_SIZE};
use crate::numeric::{log_normal, softmax};
use crate::observation::breaks::BreakStep;

/// The prior standard deviation of the rate of a sensor that creeps fast, and of one that hardly does, in sigmas per
/// episode.
pub const RATE: f64 = 0.03;
const SLOW_RATE: f64 = 0.003;
/// The time constant with which the rate reverts to zero, in episodes.
const RATE_LASTS: f64 = 20.0;
/// The standard deviation of a bias or a gain that no anchor has measured, in a sensor that has not jumped.
const UNMEASURED: f64 = 0.03;
/// The standard deviation of a jump of the gain about zero.
const GAIN_JUMP: f64 = 0.3;
/// Beyond this many sigmas from zero, a gain about zero and an offset agree on all usual values. The offset is then
/// preferred, since it errs less on unusual ones.
const FAR_FROM_ZERO: f64 = 20.0;
/// The share of jumps that keep to neither form.
const FORMLESS: f64 = 0.04;
/// At each anchor the members' weights are raised to this power, so that a sensor may change its ways.
const REMEMBERED: f64 = 0.9;
/// A sensor is known to creep if its rate is this many standard deviations from zero.
const CREEPS: f64 = 1.5;
/// A lower gain is reported as this one, which is too low to be corrected.
const LEAST_GAIN: f64 = 0.01;
/// The probabilities at a break in the rows that the sensor was repaired, and that it jumped.
pub const REPAIRED: f64 = 0.1;
pub const JUMPED: f64 = 0.005;
/// The probability per episode of each of those happening unseen.
pub const UNSEEN: f64 = 0.01;

/// A Gaussian over the bias, the gain less one, and the rate. A reading is linear in these.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct State {
    mean: Vector3<f64>,
    covariance: Matrix3<f64>,
}

impl State {
    /// Moment matching.
    fn merge<'a>(parts: impl Iterator<Item = (f64, &'a Self)> + Clone) -> Self {
        let mean: Vector3<f64> = parts.clone().map(|(share, part)| share * part.mean).sum();
        let spread = |part: &Self| part.covariance + (part.mean - mean) * (part.mean - mean).transpose();
        Self { mean, covariance: parts.map(|(share, part)| share * spread(part)).sum() }
    }

    fn widened(&self, noise: Matrix3<f64>) -> Self {
        Self { mean: self.mean, covariance: self.covariance + noise }
    }

    /// The sensor is right, and creeps as it did.
    fn repaired(&self) -> Self {
        let rate = Vector3::z();
        Self { mean: rate * self.mean[2], covariance: rate * rate.transpose() * self.covariance[(2, 2)] }
    }

    /// The Kalman update by each scalar of the anchor. Returns the log likelihood.
    fn condition(&mut self, anchor: AnchorObservation) -> f64 {
        let mut log_likelihood = 0.0;
        for (jacobian, value, noise) in scalars(anchor) {
            let cross = self.covariance * jacobian;
            let variance = jacobian.dot(&cross) + noise;
            let innovation = value - jacobian.dot(&self.mean);
            self.mean += cross * innovation / variance;
            self.covariance -= cross * cross.transpose() / variance;
            log_likelihood += log_normal(innovation, variance);
        }
        log_likelihood
    }
}

/// The anchor as `value = jacobian · state + e`, with the variance of `e`.
fn scalars(anchor: AnchorObservation) -> impl Iterator<Item = (Vector3<f64>, f64, f64)> {
    anchor.scalars(Drift::NONE).map(|ScalarObservation { jacobian, innovation, noise }| {
        let value = if jacobian.bias == 0.0 { innovation.exp_m1() } else { innovation };
        (Vector3::new(jacobian.bias, jacobian.log_gain, 0.0), value, noise)
    })
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Member {
    weight: f64,
    /// How the bias and the gain move when the sensor drifts by one sigma of error.
    direction: Vector3<f64>,
    /// The prior standard deviation of the rate.
    rate: f64,
    state: State,
}

impl Member {
    /// Predicts over a time `t`: `rate ← k × rate` and `drift ← drift + τ (1 − k) × rate`, with `k = exp(−t / τ)`.
    fn advance(&mut self, passed: f64) {
        let kept = (-passed / RATE_LASTS).exp();
        let mut moves = Matrix3::identity();
        moves.set_column(2, &(self.direction * RATE_LASTS * (1.0 - kept) + Vector3::z() * kept));
        let travel = self.direction * passed.min(RATE_LASTS);
        let reach = 0.5 * travel + Vector3::z();
        let noise =
            self.rate.powi(2) * (1.0 - kept * kept) * (reach * reach.transpose() + travel * travel.transpose() / 12.0);
        let State { mean, covariance } = self.state;
        self.state = State { mean: moves * mean, covariance: moves * covariance * moves.transpose() + noise };
    }

    /// Updates by an anchor that comes `passed` after the last, and returns its log likelihood. Meanwhile the sensor
    /// crept as expected, jumped, or was repaired at a uniformly random time.
    fn anchor(&mut self, anchor: AnchorObservation, passed: f64, p_jump: f64, p_repair: f64) -> f64 {
        let Self { direction, ref state, .. } = *self;
        let along = direction * direction.transpose();
        // An offset may be of any size, so the prior of its jump widens with what was found.
        let surprise = scalars(anchor).next().map_or(0.0, |(jacobian, value, _)| value - jacobian.dot(&state.mean));
        let offset_jump = JUMP_SIZE.bias.powi(2) + surprise.powi(2);
        let jump = if direction[1] == 0.0 { offset_jump } else { (GAIN_JUMP / direction[1]).powi(2) };
        let formless = Matrix3::from_diagonal(&Vector3::new(offset_jump, JUMP_SIZE.log_gain.powi(2), 0.0));
        let (rate, span) = (state.mean[2], passed.min(RATE_LASTS));
        let spread = span * span * (rate * rate / 12.0 + state.covariance[(2, 2)] / 3.0);
        let mut repaired = state.repaired().widened(along * spread);
        repaired.mean += direction * 0.5 * span * rate;
        let mut branches = [state.clone(), state.widened(along * jump), state.widened(formless), repaired];
        let mut shares = [1.0 - p_jump - p_repair, p_jump * (1.0 - FORMLESS), p_jump * FORMLESS, p_repair].map(f64::ln);
        branches.iter_mut().zip(&mut shares).for_each(|(branch, share)| *share += branch.condition(anchor));
        let log_likelihood = softmax(&mut shares);
        self.state = State::merge(shares.into_iter().zip(&branches));
        log_likelihood
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct AnchorFilter {
    /// As of `time`.
    members: Vec<Member>,
    time: f64,
    /// When the last anchor was, and whether it found the sensor off.
    pub anchored: Option<f64>,
    off: bool,
}

/// What a step in the readings was.
#[derive(Clone, Copy, PartialEq)]
pub enum StepCause {
    Process,
    Repair,
    Jump,
}

impl AnchorFilter {
    /// A sensor that has had no anchor. `above_zero` is its channel's mean in sigmas, if its gain may drift.
    pub fn new(time: f64, above_zero: Option<f64>) -> Self {
        // A gain about zero errs by (gain − 1) (x + above_zero) at the value x.
        let about_zero = above_zero.filter(|mean| mean.abs() < FAR_FROM_ZERO).map(|mean| Vector3::new(mean, 1.0, 0.0));
        let directions = Vec::from_iter(about_zero.into_iter().chain([Vector3::x()]));
        let member = |direction: &Vector3<f64>, rate: f64| {
            let sizes = Vector3::new(UNMEASURED, UNMEASURED, rate);
            let state =
                State { mean: Vector3::zeros(), covariance: Matrix3::from_diagonal(&sizes.component_mul(&sizes)) };
            Member { weight: 0.5 / directions.len() as f64, direction: direction.normalize(), rate, state }
        };
        let members = directions.iter().flat_map(|direction| [RATE, SLOW_RATE].map(|rate| member(direction, rate)));
        Self { members: members.collect(), time, anchored: None, off: false }
    }

    fn at(&self, time: f64) -> Self {
        let mut now = Self { time, ..self.clone() };
        now.members.iter_mut().for_each(|member| member.advance((time - self.time).max(0.0)));
        now
    }

    fn merged(&self) -> State {
        State::merge(self.members.iter().map(|member| (member.weight, &member.state)))
    }

    pub fn anchor_prior(&self, time: f64) -> AnchorPrior {
        let State { mean, covariance } = self.at(time).merged();
        let gain = (1.0 + mean[1]).max(LEAST_GAIN);
        let drift = Drift { bias: mean[0], log_gain: gain.ln() };
        let unseen = JUMP_SIZE * (UNSEEN * (time - self.anchored.unwrap_or(self.time))).clamp(0.0, 1.0).sqrt() * 0.5;
        let std_dev = |at: usize| covariance[(at, at)].max(0.0).sqrt();
        let known = Drift { bias: std_dev(0), log_gain: std_dev(1) / gain };
        // A sensor that was found right is left alone, unless it is known to creep and has had time to.
        let has_crept = mean[2].abs() > CREEPS * std_dev(2) && drift.bias.abs() > known.bias && time > self.time;
        let mean_if_off = (self.off || has_crept).then_some(drift);
        AnchorPrior {
            mean: mean_if_off,
            fact: mean_if_off,
            row_variance: 0.0,
            std_dev: known.zip(unseen, f64::hypot),
            slope: Slope { mean: mean[2], std_dev: std_dev(2) },
        }
    }

    /// Updates by an anchor, and returns its log likelihood. A reset sets the drift, and so is no evidence.
    pub fn anchor(&mut self, time: f64, anchor: AnchorObservation) -> f64 {
        *self = self.at(time);
        let last = self.anchored.replace(time);
        if anchor.resets() {
            self.repair();
            return 0.0;
        }
        let passed = last.map_or(0.0, |last| (time - last).max(0.0));
        let unseen = (UNSEEN * passed).clamp(1e-3, 0.3);
        // A first anchor that finds an error is taken at its word, however small the error is.
        let p_jump = match last {
            Some(_) => unseen,
            None if anchor.finds_healthy() => 0.5,
            None => 1.0 - 2.0 * unseen,
        };
        let weigh = |member: &mut Member| {
            REMEMBERED * member.weight.max(f64::MIN_POSITIVE).ln() + member.anchor(anchor, passed, p_jump, unseen)
        };
        let mut weights = Vec::from_iter(self.members.iter_mut().map(weigh));
        let log_likelihood = softmax(&mut weights);
        self.members.iter_mut().zip(weights).for_each(|(member, weight)| member.weight = weight);
        // Several readings of one sensor may show together what none shows alone.
        let State { mean, covariance } = self.merged();
        self.off = !anchor.finds_healthy() || mean[0].powi(2) > AGREES * AGREES * covariance[(0, 0)];
        log_likelihood
    }

    fn repair(&mut self) {
        self.members.iter_mut().for_each(|member| member.state = member.state.repaired());
        self.off = false;
    }

    /// Moves the bias by a step of this size and standard deviation.
    pub fn jump(&mut self, size: f64, std_dev: f64) {
        for Member { state, .. } in &mut self.members {
            state.mean[0] += size;
            state.covariance[(0, 0)] += std_dev * std_dev;
        }
        self.off = true;
    }

    /// Finds the likeliest cause of a step in the readings, and follows the step if that is the sensor.
    pub fn cross(&mut self, time: f64, step: BreakStep, p_repair: f64) -> StepCause {
        let mut now = self.at(time);
        let State { mean, covariance } = now.merged();
        let process = step.log_process_density();
        let repaired = p_repair.ln() + step.log_density(-mean[0], covariance[(0, 0)]);
        let jumped = step.log_jump_density() + JUMPED.ln();
        let cause = if repaired > process.max(jumped) {
            now.repair();
            StepCause::Repair
        } else if jumped > process {
            now.jump(step.size, step.std_dev(step.size));
            StepCause::Jump
        } else {
            return StepCause::Process;
        };
        *self = now;
        cause
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The drift a week after weekly readings of these true values, on a channel whose mean is two sigmas above zero.
    fn after(truths: &[f64], error: impl Fn(f64, f64) -> f64) -> AnchorPrior {
        let mut filter = AnchorFilter::new(0.0, Some(2.0));
        for (week, &truth) in truths.iter().enumerate() {
            let time = 7.0 * week as f64;
            filter
                .anchor(time, AnchorObservation::Reading { observed: truth + error(time, truth), truth, error: 0.005 });
        }
        filter.anchor_prior(7.0 * truths.len() as f64)
    }

    const TRUTHS: [f64; 8] = [0.3, -1.0, 1.2, 0.1, -0.6, 0.9, -1.3, 0.4];

    #[test]
    fn readings_tell_a_gain_about_zero_from_an_offset() {
        for (bias, gain) in [(0.6, 1.3), (-0.8, 0.6), (0.6, 1.0)] {
            let found = after(&TRUTHS, |_, truth| bias + (gain - 1.0) * truth).mean.unwrap();
            assert!((found.bias - bias).abs() < 0.01 && (found.log_gain.exp() - gain).abs() < 0.01, "{found:?}");
        }
    }

    #[test]
    fn a_creeping_gain_is_extrapolated_and_a_steady_sensor_gets_a_narrower_rate() {
        let creeping = after(&TRUTHS, |time, truth| 0.01 * time * (truth + 2.0));
        // The last reading found 1.49, and the gain is now 1.56.
        let gain = creeping.mean.unwrap().log_gain.exp();
        assert!((gain - 1.56).abs() < 0.025, "{gain}");
        assert!(after(&TRUTHS, |_, _| 0.6).slope.std_dev < 0.3 * creeping.slope.std_dev);
    }
}
