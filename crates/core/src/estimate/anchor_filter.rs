//! A Kalman filter of one channel's bias, log gain and slope, from its anchors alone. Across a break in the rows, it
//! also follows a step that the process would not make. Time is counted in usual episodes.

use nalgebra::{Matrix3, Vector3};
use serde::{Deserialize, Serialize};

use super::anchoring::{AGREES, AnchorObservation};
use super::marginal::Slope;
use super::readout::AnchorPrior;
use crate::calibration::{Drift, JUMP_SIZE};
use crate::numeric::{log_normal, softmax};
use crate::observation::breaks::BreakStep;

/// The prior standard deviation of the slope, in sigmas per episode.
pub const RATE: f64 = 0.03;
/// The time constant with which the slope reverts to zero, in episodes.
const RATE_LASTS: f64 = 40.0;
/// The standard deviation of a log gain that no anchor has measured.
const GAIN: f64 = 0.03;
/// The probabilities at a break in the rows that the sensor was repaired, and that it jumped.
pub const REPAIRED: f64 = 0.1;
pub const JUMPED: f64 = 0.005;
/// The probability per episode of each of those happening unseen.
pub const UNSEEN: f64 = 0.01;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct AnchorFilter {
    /// The bias, the log gain and the bias's rate, as of `time`.
    mean: Vector3<f64>,
    covariance: Matrix3<f64>,
    time: f64,
    /// When the last anchor was, and whether it found the sensor off.
    anchored: f64,
    off: bool,
}

impl AnchorFilter {
    /// Starts from a vague prior.
    pub fn new(time: f64) -> Self {
        let covariance = Matrix3::from_diagonal(&Vector3::new(100.0, GAIN, RATE).map(|size| size * size));
        Self { mean: Vector3::zeros(), covariance, time, anchored: time, off: false }
    }

    /// Predicts over a time `t`: `slope ← k × slope` and `bias ← bias + τ (1 − k) × slope`, with `k = exp(−t / τ)`.
    fn at(&self, time: f64) -> Self {
        let passed = (time - self.time).max(0.0);
        let kept = (-passed / RATE_LASTS).exp();
        let moves = Matrix3::new(1.0, 0.0, RATE_LASTS * (1.0 - kept), 0.0, 1.0, 0.0, 0.0, 0.0, kept);
        let renewed = RATE.powi(2) * (1.0 - kept * kept);
        let reach = Vector3::new(0.5 * passed.min(RATE_LASTS), 0.0, 1.0);
        let mut noise = renewed * reach * reach.transpose();
        noise[(0, 0)] *= 4.0 / 3.0;
        Self { mean: moves * self.mean, covariance: moves * self.covariance * moves.transpose() + noise, time, ..*self }
    }

    pub fn drift(&self) -> Drift {
        Drift { bias: self.mean[0], log_gain: self.mean[1] }
    }

    pub fn anchor_prior(&self, time: f64) -> AnchorPrior {
        let now = self.at(time);
        let unseen = JUMP_SIZE * (UNSEEN * (time - self.anchored)).clamp(0.0, 1.0).sqrt() * 0.5;
        let known = Drift { bias: now.covariance[(0, 0)], log_gain: now.covariance[(1, 1)] }
            .map(|variance| variance.max(0.0).sqrt());
        // A sensor that was found right is left alone, unless its predicted bias exceeds one standard deviation.
        let off = self.off || now.mean[0].powi(2) > now.covariance[(0, 0)] && time > self.time;
        AnchorPrior {
            mean: off.then(|| now.drift()),
            std_dev: known.zip(unseen, f64::hypot),
            slope: Slope { mean: now.mean[2], std_dev: now.covariance[(2, 2)].sqrt() },
            is_fact: true,
        }
    }

    /// Sets the bias, and forgets how it was related to the rest.
    fn restart(&mut self, bias: f64, variance: f64) {
        self.covariance.row_mut(0).fill(0.0);
        self.covariance.column_mut(0).fill(0.0);
        (self.mean[0], self.covariance[(0, 0)]) = (bias, variance);
    }

    /// Updates three hypotheses by the anchor, and merges them by moment matching.
    pub fn anchor(&mut self, time: f64, anchor: AnchorObservation) {
        let mut ramped = self.at(time);
        let passed = time - self.anchored;
        if matches!(anchor, AnchorObservation::Reset { replaced: true }) {
            ramped = Self::new(time);
        }
        if !matches!(anchor, AnchorObservation::Reading { .. }) {
            ramped.covariance[(1, 1)] += JUMP_SIZE.log_gain.powi(2);
        }
        // Since the last anchor, the bias ramped as expected, jumped, or was repaired at a uniformly random time.
        let (mut jumped, mut repaired) = (ramped.clone(), ramped.clone());
        jumped.restart(ramped.mean[0], ramped.covariance[(0, 0)] + JUMP_SIZE.bias.powi(2));
        let (rate, rate_variance) = (ramped.mean[2], ramped.covariance[(2, 2)]);
        repaired.restart(0.5 * passed * rate, passed * passed * (rate * rate / 12.0 + rate_variance / 3.0));
        let unseen = (UNSEEN * passed).clamp(1e-3, 0.3);
        let mut hypotheses = [ramped, jumped, repaired];
        let mut shares = [1.0 - 2.0 * unseen, unseen, unseen].map(f64::ln);
        if anchor.resets() {
            shares = [f64::MIN, 0.0, f64::MIN];
        }
        for (hypothesis, share) in hypotheses.iter_mut().zip(&mut shares) {
            *share += hypothesis.condition(anchor);
        }
        softmax(&mut shares);
        self.mean = hypotheses.iter().zip(shares).map(|(hypothesis, share)| share * hypothesis.mean).sum();
        let variance = |one: &Self| one.covariance + (one.mean - self.mean) * (one.mean - self.mean).transpose();
        self.covariance = hypotheses.iter().zip(shares).map(|(hypothesis, share)| share * variance(hypothesis)).sum();
        // Several readings of one sensor may show together what none shows alone.
        self.off = !anchor.finds_healthy() || self.mean[0].powi(2) > AGREES * AGREES * self.covariance[(0, 0)];
        (self.time, self.anchored) = (time, time);
    }

    /// The Kalman update by each scalar of the anchor. Returns the log likelihood.
    fn condition(&mut self, anchor: AnchorObservation) -> f64 {
        let mut log_likelihood = 0.0;
        for index in 0..2 {
            let Some(scalar) = anchor.scalar(index, self.drift()) else { continue };
            let jacobian = Vector3::new(scalar.jacobian.bias, scalar.jacobian.log_gain, 0.0);
            let cross = self.covariance * jacobian;
            let variance = jacobian.dot(&cross) + scalar.noise;
            self.mean += cross * scalar.innovation / variance;
            self.covariance -= cross * cross.transpose() / variance;
            log_likelihood += log_normal(scalar.innovation, variance);
        }
        log_likelihood
    }

    /// Takes the step that the reading made across a break, if the sensor more likely made it.
    pub fn cross(&mut self, time: f64, step: BreakStep) {
        let mut now = self.at(time);
        let (bias, variance) = (now.mean[0], now.covariance[(0, 0)]);
        let process = step.log_density(0.0, 0.0);
        let repaired = REPAIRED.ln() + step.log_density(-bias, variance);
        let jumped = step.log_jump_density() + JUMPED.ln();
        if repaired > process.max(jumped) {
            now.restart(0.0, 0.0);
            (now.mean[1], now.off) = (0.0, false);
        } else if jumped > process {
            now.restart(bias + step.size, variance + step.std_dev(step.size).powi(2));
            now.off = true;
        } else {
            return;
        }
        *self = now;
    }
}
