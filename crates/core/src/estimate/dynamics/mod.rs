//! The likelihood of a segment under the plant's [dynamics](crate::observation::dynamics). It has two factors.
//!
//! - The steps for which the dynamics hold are nearly Gaussian in the drift: see [plant] and [fit].
//! - The offsets of blind channels show in the [places] where the dynamics fail. That factor has many modes, so a
//!   [cloud] of particles follows it, and the [search] commits to one mode.

pub mod cloud;
pub mod fit;
pub(super) mod offsets;
pub mod places;
pub mod plant;
pub mod search;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

use super::drift_likelihood::DriftLikelihood;
use crate::calibration::Drift;
use crate::numeric::kernels::Whitener;
use crate::numeric::{Matrix, Vector};
use crate::observation::dynamics::Dynamics;
use crate::observation::residual::ResidualModel;
use fit::ACTUATOR_ERROR;
use plant::NormalEquations;

const DEGREES_OF_FREEDOM: f64 = 8.0;
/// A direction with less precision than this is not excited, and keeps its prior.
const UNEXCITED: f64 = 1e-2;
/// The standard deviation of a changed actuator's offset and log gain.
const ACTUATOR_CHANGE: Drift = Drift { bias: 0.6, log_gain: 0.3 };
/// A plant without noise is resolved so finely that any new habit of the policy shows as an error of the model. With
/// this probability, that error looks like a drift of this size.
const ROUGH_PROBABILITY: f64 = 0.01;
const ROUGH_ERROR: f64 = 0.02;
/// A candidate with less than this share lies beyond the usual intervals, but its variance would swamp theirs.
const TAIL_SHARE: f64 = 0.03;

#[derive(Clone, Serialize, Deserialize)]
pub struct DynamicsLikelihood {
    pub steps: DriftLikelihood,
    pub places: Option<DriftLikelihood>,
    /// Without steps, it rules out no drift.
    pub has_steps: bool,
    /// Whether the plant has been blocked or has stalled.
    pub has_setbacks: bool,
    /// For each channel, the variance of an offset that the places would not have shown.
    pub hidden: Vec<f64>,
}

impl Dynamics {
    /// The steps' mean squared error, as a multiple of the reference's.
    pub fn misfit(&self, equations: &NormalEquations) -> f64 {
        equations.mean_square(self.usual_misfit) / self.usual_misfit
    }

    /// The whole segment as one measurement `V φ = estimate + noise`, where the rows of `V` are the excited directions
    /// of the fit's parameters. The noise includes the model's error, so the evidence is bounded however many rows
    /// there are. The four candidates are: the plant is as in the reference; its actuators' gains have changed; the
    /// model is rougher than it was there; and both, with the actuators' offsets changed too. `p_changed` is the prior
    /// probability of changed actuators.
    pub fn step_likelihood(&self, equations: &NormalEquations, p_changed: f64) -> Option<DriftLikelihood> {
        let size = 2 * self.channels();
        let actuators = self.actuators.len();
        let eigen = equations.precision.clone().try_symmetric_eigen(1e-12, 500)?;
        let excited = Vec::from_iter((0..equations.pull.len()).filter(|&at| eigen.eigenvalues[at] > UNEXCITED));
        // With nothing excited, a direction of zeros gives a flat likelihood.
        let (directions, variances) = match excited.is_empty() {
            true => (Matrix::zeros(1, equations.pull.len()), Vector::repeat(1, 1.0)),
            false => (
                eigen.eigenvectors.select_columns(&excited).transpose(),
                eigen.eigenvalues.select_rows(&excited).map(f64::recip),
            ),
        };
        let estimate = (&directions * &equations.pull).component_mul(&variances);
        let spread = |first: usize, sizes: &Vector| {
            let scaled = directions.columns(first, sizes.len()) * Matrix::from_diagonal(sizes);
            &scaled * scaled.transpose()
        };
        let error = self.fit_errors.iter().rfind(|error| error.steps <= equations.steps)?;
        let noise = (Matrix::from_diagonal(&(variances * error.widening)) + spread(0, &error.model_error))
            * self.misfit(equations).max(1.0)
            + spread(size, &Vector::repeat(2 * actuators, ACTUATOR_ERROR));
        let weakened = spread(size, &Vector::repeat(actuators, ACTUATOR_CHANGE.log_gain));
        let shifted = spread(size + actuators, &Vector::repeat(actuators, ACTUATOR_CHANGE.bias));
        let rough = spread(0, &Vector::repeat(size, ROUGH_ERROR));
        // `has_changed_actuators` depends on this order.
        let candidates = [
            (noise.clone(), (1.0 - p_changed) * (1.0 - ROUGH_PROBABILITY)),
            (&noise + &weakened, 0.5 * p_changed),
            (&noise + &rough, (1.0 - p_changed) * ROUGH_PROBABILITY),
            (noise + weakened + shifted + rough, 0.5 * p_changed),
        ];
        let candidate = |(covariance, prior_weight): (Matrix, f64)| {
            let Whitener { inverse_root, half_log_det } = Whitener::new(covariance);
            let centres = Matrix::from_columns(&[&inverse_root * &estimate]);
            let plain = ResidualModel::plain(inverse_root * directions.columns(0, size), centres, DEGREES_OF_FREEDOM);
            ResidualModel { half_log_det, prior_weight, ..plain }
        };
        let mut likelihood = DriftLikelihood::new(candidates.map(candidate).into(), false)?;
        likelihood.negligible_share = TAIL_SHARE;
        Some(likelihood)
    }
}

/// Whether this candidate of the steps' likelihood is one in which the actuators have changed.
pub fn has_changed_actuators(candidate: usize) -> bool {
    candidate % 2 == 1
}
