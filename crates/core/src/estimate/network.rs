//! A network's likelihood of one segment: a mixture of Student-t components over the apparent drift `d`, with the
//! residuals `r_k = S_k^(−½) (d − mode_k)`. The [particles](super::particles) find the modes.

use super::drift_likelihood::DriftLikelihood;
use super::particles::settings::PointEstimate;
use crate::numeric::kernels::Whitener;
use crate::numeric::{Matrix, Vector, softmax};
use crate::observation::residual::ResidualModel;

/// The summary statistics come from the same rows and share some of the error. This factor on the variance keeps the
/// product of the two likelihoods from being overconfident.
pub const OVERLAP: f64 = 2.0;

/// By group; empty where all are linear.
pub type NetworkLikelihoods = Vec<Option<DriftLikelihood>>;

pub struct LikelihoodComponent {
    pub drift: Vector,
    pub covariance: Matrix,
    pub log_mass: f64,
}

/// `widening` is a factor on the variances. `None` unless all numbers are finite.
pub fn network_likelihood(
    components: Vec<LikelihoodComponent>,
    widening: f64,
    degrees_of_freedom: f64,
    output: PointEstimate,
) -> Option<DriftLikelihood> {
    let mut probabilities: Vec<f64> = components.iter().map(|component| component.log_mass).collect();
    softmax(&mut probabilities);
    if !probabilities.iter().all(|probability| probability.is_finite()) {
        return None;
    }
    let model = |(LikelihoodComponent { drift, covariance, .. }, probability): (LikelihoodComponent, f64)| {
        let Whitener { inverse_root, half_log_det } = Whitener::new(covariance * (OVERLAP * widening));
        let centres = Matrix::from_columns(&[&inverse_root * drift]);
        let prior_weight = probability.max(f64::MIN_POSITIVE);
        ResidualModel { half_log_det, prior_weight, ..ResidualModel::plain(inverse_root, centres, degrees_of_freedom) }
    };
    DriftLikelihood::new(components.into_iter().zip(probabilities).map(model).collect(), output == PointEstimate::Map)
}
