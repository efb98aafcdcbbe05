//! What a network makes of a segment: a likelihood over the drift, as a few heavy-tailed components.
//!
//! It is a second measurement beside the linear one. So every hypothesis is weighed against it, and exact
//! health, anchors, forecasts and hindsight work as they do without it.

use serde::{Deserialize, Serialize};

use super::particles::settings::PointEstimate;
use crate::numeric::kernels::Whitener;
use crate::numeric::{Matrix, Vector, softmax};
use crate::observation::residual::ResidualModel;

/// The linear measurement is of the same rows, and shares some of the error. This factor on the variance
/// keeps the two together from being too sure.
pub const OVERLAP: f64 = 2.0;

/// By group; empty where all are linear.
pub type NetworkLikelihoods = Vec<Option<NetworkLikelihood>>;

pub struct LikelihoodComponent {
    pub drift: Vector,
    pub covariance: Matrix,
    pub log_mass: f64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct NetworkLikelihood {
    /// Each acts on the biases and then the log gains.
    pub components: Vec<ResidualModel>,
    /// Each hypothesis takes its likeliest component alone.
    pub commits: bool,
}

impl NetworkLikelihood {
    /// `doubt` is a factor on the variances. `None` unless all numbers are finite.
    pub fn new(
        components: Vec<LikelihoodComponent>,
        doubt: f64,
        degrees_of_freedom: f64,
        output: PointEstimate,
    ) -> Option<Self> {
        let mut chances: Vec<f64> = components.iter().map(|component| component.log_mass).collect();
        softmax(&mut chances);
        let relation = |(LikelihoodComponent { drift, covariance, .. }, chance): (LikelihoodComponent, f64)| {
            let Whitener { inverse_root, half_log_det } = Whitener::new(covariance * (OVERLAP * doubt));
            ResidualModel {
                centres: Matrix::from_columns(&[&inverse_root * drift]),
                weights: inverse_root,
                log_mode_shares: vec![0.0],
                half_log_det,
                degrees_of_freedom,
                chance: chance.max(f64::MIN_POSITIVE),
                remembers: false,
                began_late: false,
            }
        };
        let is_finite = chances.iter().all(|chance| chance.is_finite());
        let components: Vec<ResidualModel> = components.into_iter().zip(chances).map(relation).collect();
        let is_sound = |component: &ResidualModel| {
            component.weights.iter().chain(&component.centres).all(|value| value.is_finite())
        };
        (is_finite && !components.is_empty() && components.iter().all(is_sound))
            .then_some(Self { components, commits: output == PointEstimate::Map })
    }

    /// The log evidence of a hypothesis that is sure of the truth; none is likely to do much better.
    pub fn hope(&self) -> f64 {
        let of = |component: &ResidualModel| {
            component.chance.ln() - component.half_log_det - 0.25 * component.centres.nrows() as f64
        };
        self.components.iter().map(of).fold(f64::MIN, f64::max)
    }
}
