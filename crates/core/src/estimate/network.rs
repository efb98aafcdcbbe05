//! A network's likelihood of one segment: a mixture of Student-t components over the apparent drift `d`, with the
//! residuals `r_k = S_k^(−½) (d − mode_k)`. The [particles](super::particles) find the modes.

use serde::{Deserialize, Serialize};

use super::hypothesis::{NORMAL_GAIN, SLOTS, apparent_in, is_log_gain};
use super::likelihood::{Likelihood, Linearisation};
use super::particles::settings::PointEstimate;
use super::solve::Jacobian;
use crate::numeric::kernels::{Whitener, add_columns};
use crate::numeric::{Matrix, Vector, softmax};
use crate::observation::residual::ResidualModel;

/// The summary statistics come from the same rows and share some of the error. This factor on the variance keeps the
/// product of the two likelihoods from being overconfident.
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
    components: Vec<ResidualModel>,
    output: PointEstimate,
}

impl NetworkLikelihood {
    /// `widening` is a factor on the variances. `None` unless all numbers are finite.
    pub fn new(
        components: Vec<LikelihoodComponent>,
        widening: f64,
        degrees_of_freedom: f64,
        output: PointEstimate,
    ) -> Option<Self> {
        let mut probabilities: Vec<f64> = components.iter().map(|component| component.log_mass).collect();
        softmax(&mut probabilities);
        let model = |(LikelihoodComponent { drift, covariance, .. }, probability): (LikelihoodComponent, f64)| {
            let Whitener { inverse_root, half_log_det } = Whitener::new(covariance * (OVERLAP * widening));
            ResidualModel {
                centres: Matrix::from_columns(&[&inverse_root * drift]),
                weights: inverse_root,
                log_mode_shares: vec![0.0],
                half_log_det,
                degrees_of_freedom,
                prior_weight: probability.max(f64::MIN_POSITIVE),
                remembers: false,
                began_late: false,
            }
        };
        let is_finite = probabilities.iter().all(|probability| probability.is_finite());
        let components: Vec<ResidualModel> = components.into_iter().zip(probabilities).map(model).collect();
        let is_sound = |component: &ResidualModel| {
            component.weights.iter().chain(&component.centres).all(|value| value.is_finite())
        };
        (is_finite && !components.is_empty() && components.iter().all(is_sound)).then_some(Self { components, output })
    }
}

impl Likelihood for NetworkLikelihood {
    fn candidates(&self) -> usize {
        self.components.len()
    }

    fn model(&self, candidate: usize) -> &ResidualModel {
        &self.components[candidate]
    }

    fn log_prior(&self, candidate: usize) -> f64 {
        self.components[candidate].prior_weight.ln()
    }

    fn linearise(&self, candidate: usize, free: &[usize], point: &[f64]) -> Linearisation {
        let weights = &self.components[candidate].weights;
        let channels = point.len() / SLOTS;
        let drifts = || (0..channels).map(|channel| apparent_in(point, channel));
        let apparent: Vec<f64> = drifts().map(|drift| drift.bias).chain(drifts().map(|drift| drift.log_gain)).collect();
        let mut residual = Vector::zeros(2 * channels);
        add_columns(residual.as_mut_slice(), weights.as_slice(), &apparent);
        let places: Vec<usize> = (0..free.len()).filter(|&at| free[at] % SLOTS <= NORMAL_GAIN).collect();
        let axis = |&at: &usize| free[at] / SLOTS + channels * usize::from(is_log_gain(free[at]));
        let columns = weights.select_columns(&Vec::from_iter(places.iter().map(axis)));
        Linearisation { residual, jacobian: Jacobian { columns, places } }
    }

    fn drift_jacobian(&self, candidate: usize, channel: usize, by_bias: &mut [f64], by_log_gain: &mut [f64]) {
        let component = &self.components[candidate];
        by_bias.copy_from_slice(component.columns(channel, 1));
        by_log_gain.copy_from_slice(component.columns(component.weights.ncols() / 2 + channel, 1));
    }

    fn is_linear(&self) -> bool {
        true
    }

    fn keeps_best_only(&self) -> bool {
        self.output == PointEstimate::Map
    }
}
