//! Measures the error with which the dynamics estimate the drift of healthy segments, which is none.

use undrift_core::calibration::{Drift, FRESH_SIZE};
use undrift_core::estimate::dynamics::fit::ACTUATOR_ERROR;
use undrift_core::estimate::dynamics::plant::NormalEquations;
use undrift_core::numeric::kernels::Whitener;
use undrift_core::numeric::{Matrix, Moments, Vector, quantile};
use undrift_core::observation::dynamics::Dynamics;

/// No drift counts as resolved more finely than this, and a blind channel's bias than `FINEST_BLIND`, in sigmas.
const FINEST: f64 = 0.005;
const FINEST_BLIND: f64 = 0.03;
/// The widening changes the weight of the actuators' prior, so it is found by iteration.
const ROUNDS: usize = 3;
/// The entry at this quantile sets the widening. The others' excess is their model error.
const AMONG_THE_BEST: f64 = 0.15;

/// One segment's estimate of one entry of the drift.
#[derive(Clone, Copy)]
struct SegmentEstimate {
    value: f64,
    /// Its standard error from the steps' noise, and the posterior's, which includes what the steps leave open.
    noise: f64,
    std_dev: f64,
}

/// The standard deviation of the Gaussian whose 90% interval holds as many of these values.
fn scale(values: impl Iterator<Item = f64>) -> Option<f64> {
    Some(quantile(&mut Vec::from_iter(values.map(f64::abs)), 0.9)? / 1.645)
}

/// Entry by entry.
fn estimates(dynamics: &Dynamics, segments: &[NormalEquations]) -> Vec<Vec<SegmentEstimate>> {
    let channels = dynamics.channels();
    let actuators = vec![ACTUATOR_ERROR; 2 * dynamics.actuators.len()];
    let prior = [vec![FRESH_SIZE.bias; channels], vec![FRESH_SIZE.log_gain; channels], actuators].concat();
    let prior = Matrix::from_diagonal(&Vector::from_vec(prior).map(|size| size.powi(-2)));
    let mut estimates = vec![Vec::new(); 2 * channels];
    for equations in segments.iter().filter(|equations| equations.steps > 0.0) {
        let widening = dynamics.widening * dynamics.misfit(equations).max(1.0);
        let precision = &equations.precision / widening;
        let covariance = Whitener::new(&precision + &prior).precision();
        let mean = &covariance * &equations.pull / widening;
        let sampling = &covariance * precision * &covariance;
        for (at, estimates) in estimates.iter_mut().enumerate() {
            let noise = sampling[(at, at)].max(0.0).sqrt();
            estimates.push(SegmentEstimate { value: mean[at], noise, std_dev: covariance[(at, at)].sqrt() });
        }
    }
    estimates
}

/// Sets the dynamics' errors so that 90% intervals hold nine times in ten. Returns each channel's standard errors.
pub fn calibrate(dynamics: &mut Dynamics, segments: &[NormalEquations]) -> Option<Vec<Drift>> {
    for _ in 0..ROUNDS {
        let ratio = |own: &Vec<SegmentEstimate>| {
            scale(own.iter().filter(|one| one.noise > 0.5 * one.std_dev).map(|one| one.value / one.noise))
        };
        let mut ratios = Vec::from_iter(estimates(dynamics, segments).iter().filter_map(ratio));
        dynamics.widening = (dynamics.widening * quantile(&mut ratios, AMONG_THE_BEST)?.powi(2)).max(1e-4);
    }
    let mut errors = Vec::new();
    for (at, own) in estimates(dynamics, segments).iter().enumerate() {
        let excess = |one: &SegmentEstimate| (one.value.powi(2) - (1.645 * one.std_dev).powi(2)).max(0.0).sqrt();
        dynamics.model_error[at] = scale(own.iter().map(excess))?;
        let unresolved = |one: &SegmentEstimate| (one.std_dev.powi(2) - one.noise.powi(2)).max(0.0).sqrt();
        let unresolved = Moments::from_iter(own.iter().map(unresolved)).mean;
        errors.push(scale(own.iter().map(|one| one.value))?.hypot(unresolved).max(FINEST));
    }
    dynamics.blind().iter().for_each(|&place| errors[place] = FINEST_BLIND);
    let (biases, log_gains) = errors.split_at(dynamics.channels());
    Some(biases.iter().zip(log_gains).map(|(&bias, &log_gain)| Drift { bias, log_gain }).collect())
}
