//! Measures the error with which the dynamics estimate the drift of healthy segments, which is none.

use undrift_core::calibration::{Drift, FRESH_SIZE};
use undrift_core::estimate::dynamics::fit::ACTUATOR_ERROR;
use undrift_core::estimate::dynamics::plant::NormalEquations;
use undrift_core::numeric::kernels::Whitener;
use undrift_core::numeric::{Matrix, Moments, Vector, quantile};
use undrift_core::observation::dynamics::{Dynamics, FitError};

/// The errors are measured after each of these numbers of steps but the last, and at the segments' ends. The model's own
/// errors have not averaged out early on.
pub const STAGES: [usize; 4] = [2, 8, 32, 80];
/// Before the last stage, the model error covers this share of the segments at this many standard deviations, since each
/// that it misses would be corrected though it is healthy.
const EARLY_SHARE: f64 = 0.99;
const EARLY_REACH: f64 = 2.576;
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
fn estimates(dynamics: &Dynamics, widening: f64, segments: &[&NormalEquations]) -> Vec<Vec<SegmentEstimate>> {
    let channels = dynamics.channels();
    let actuators = vec![ACTUATOR_ERROR; 2 * dynamics.actuators.len()];
    let prior = [vec![FRESH_SIZE.bias; channels], vec![FRESH_SIZE.log_gain; channels], actuators].concat();
    let prior = Matrix::from_diagonal(&Vector::from_vec(prior).map(|size| size.powi(-2)));
    let mut estimates = vec![Vec::new(); 2 * channels];
    for equations in segments.iter().filter(|equations| equations.steps > 0.0) {
        let widening = widening * dynamics.misfit(equations).max(1.0);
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

/// The errors with which 90% intervals hold nine times in ten, and the estimates that they give.
fn fit_error(
    dynamics: &Dynamics,
    steps: usize,
    segments: &[&NormalEquations],
) -> Option<(FitError, Vec<Vec<SegmentEstimate>>)> {
    let mut widening = 1.0;
    for _ in 0..ROUNDS {
        let ratio = |own: &Vec<SegmentEstimate>| {
            scale(own.iter().filter(|one| one.noise > 0.5 * one.std_dev).map(|one| one.value / one.noise))
        };
        let mut ratios = Vec::from_iter(estimates(dynamics, widening, segments).iter().filter_map(ratio));
        widening = (widening * quantile(&mut ratios, AMONG_THE_BEST).unwrap_or(1.0).powi(2)).max(1e-4);
    }
    let estimates = estimates(dynamics, widening, segments);
    let excess = |one: &SegmentEstimate| (one.value.powi(2) - (1.645 * one.std_dev).powi(2)).max(0.0).sqrt();
    let model_error = |own: &Vec<SegmentEstimate>| match steps < STAGES[STAGES.len() - 1] {
        true => Some(quantile(&mut Vec::from_iter(own.iter().map(excess)), EARLY_SHARE)? / EARLY_REACH),
        false => scale(own.iter().map(excess)),
    };
    let model_error = estimates.iter().map(model_error).collect::<Option<_>>()?;
    Some((FitError { steps: steps as f64, widening, model_error: Vector::from_vec(model_error) }, estimates))
}

/// Sets the dynamics' errors from each segment's equations at each stage. Returns each channel's standard errors.
pub fn calibrate(dynamics: &mut Dynamics, segments: &[Vec<NormalEquations>]) -> Option<Vec<Drift>> {
    let mut at_end = Vec::new();
    for (stage, &steps) in STAGES.iter().enumerate() {
        let equations = Vec::from_iter(segments.iter().filter_map(|stages| stages.get(stage).or(stages.last())));
        let (error, estimates) = fit_error(dynamics, if stage == 0 { 0 } else { steps }, &equations)?;
        dynamics.fit_errors.push(error);
        at_end = estimates;
    }
    let mut errors = Vec::new();
    for own in &at_end {
        let unresolved = |one: &SegmentEstimate| (one.std_dev.powi(2) - one.noise.powi(2)).max(0.0).sqrt();
        let unresolved = Moments::from_iter(own.iter().map(unresolved)).mean;
        errors.push(scale(own.iter().map(|one| one.value))?.hypot(unresolved).max(FINEST));
    }
    dynamics.blind().iter().for_each(|&place| errors[place] = FINEST_BLIND);
    let (biases, log_gains) = errors.split_at(dynamics.channels());
    Some(biases.iter().zip(log_gains).map(|(&bias, &log_gain)| Drift { bias, log_gain }).collect())
}
