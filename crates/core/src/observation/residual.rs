//! One model of healthy summary statistics: `weights × features − centre` is Student-t noise of unit scale, for the
//! centre of one of the machine's operating modes.

use serde::{Deserialize, Serialize};

use crate::numeric::Matrix;
use crate::numeric::kernels::{add_outer, column, dot, dots};

#[derive(Clone, Serialize, Deserialize)]
pub struct ResidualModel {
    /// Two rows per channel, mixed so that their errors are uncorrelated.
    pub weights: Matrix,
    /// A column per operating mode.
    pub centres: Matrix,
    pub log_mode_shares: Vec<f64>,
    /// Half the log determinant of the errors' scatter before they were whitened.
    pub half_log_det: f64,
    pub degrees_of_freedom: f64,
    /// The prior weight among the stage's models.
    #[serde(rename = "chance")]
    pub prior_weight: f64,
    /// Whether the weights use the device's memories.
    pub remembers: bool,
    /// Whether this is the model, among an opening's, for logging that began late.
    pub began_late: bool,
}

impl ResidualModel {
    /// A model that is the only candidate, with a first mode that is certain.
    pub fn plain(weights: Matrix, centres: Matrix, degrees_of_freedom: f64) -> Self {
        Self {
            weights,
            centres,
            log_mode_shares: vec![0.0],
            half_log_det: 0.0,
            degrees_of_freedom,
            prior_weight: 1.0,
            remembers: false,
            began_late: false,
        }
    }

    /// The weights of `count` features from `first` on, column after column.
    pub fn columns(&self, first: usize, count: usize) -> &[f64] {
        let rows = self.weights.nrows();
        &self.weights.as_slice()[first * rows..(first + count) * rows]
    }

    /// The model with the errors of the degraded features added to its noise.
    pub fn allowing_for(&self, degraded: &[DegradedFeature]) -> Self {
        let Self { mut weights, mut centres, mut half_log_det, log_mode_shares, .. } = self.clone();
        // With noise `1 + v vᵀ`, the residual is white again once it is shrunk along `v` by `√(1 + |v|²)`.
        for one in degraded {
            let along = column(&weights, one.feature).to_vec();
            let stretch = (1.0 + one.error.powi(2) * dot(&along, &along)).sqrt();
            for matrix in [&mut weights, &mut centres] {
                let parts = dots(matrix, &along);
                add_outer(matrix, -one.error.powi(2) / (stretch * (1.0 + stretch)), &along, &parts);
            }
            half_log_det += stretch.ln();
        }
        for (feature, value) in degraded.iter().filter_map(|one| Some((one.feature, one.stand_in?))) {
            centres.column_iter_mut().for_each(|mut centre| centre.axpy(-value, &weights.column(feature), 1.0));
            weights.column_mut(feature).fill(0.0);
        }
        Self { weights, centres, log_mode_shares, half_log_det, ..*self }
    }
}

/// A feature that is blurred by missed rows, or missing altogether.
pub struct DegradedFeature {
    pub feature: usize,
    /// A standard error.
    pub error: f64,
    /// What a missing one is taken to be.
    pub stand_in: Option<f64>,
}
