//! A likelihood whose residuals are linear in the apparent drift `d`: `r_k = W_k d`. A [network](super::network) and
//! the [dynamics](super::dynamics) each reduce a segment's rows to this form.

use serde::{Deserialize, Serialize};

use super::hypothesis::{NORMAL_GAIN, SLOTS, apparent_in, is_log_gain};
use super::likelihood::{Likelihood, Linearisation, NEGLIGIBLE_SHARE};
use super::solve::Jacobian;
use crate::numeric::Vector;
use crate::numeric::kernels::add_columns;
use crate::observation::residual::ResidualModel;

#[derive(Clone, Serialize, Deserialize)]
pub struct DriftLikelihood {
    /// Each acts on the biases and then the log gains.
    components: Vec<ResidualModel>,
    keeps_best_only: bool,
    pub negligible_share: f64,
}

impl DriftLikelihood {
    /// `None` unless there is a component, and all numbers are finite.
    pub fn new(components: Vec<ResidualModel>, keeps_best_only: bool) -> Option<Self> {
        let is_sound = |one: &ResidualModel| {
            one.weights.iter().chain(&one.centres).chain(&one.log_mode_shares).all(|value| value.is_finite())
        };
        (!components.is_empty() && components.iter().all(is_sound)).then_some(Self {
            components,
            keeps_best_only,
            negligible_share: NEGLIGIBLE_SHARE,
        })
    }
}

impl Likelihood for DriftLikelihood {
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
        let mut residual = Vector::zeros(weights.nrows());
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

    fn negligible_share(&self) -> f64 {
        self.negligible_share
    }

    fn keeps_best_only(&self) -> bool {
        self.keeps_best_only
    }
}
