//! Fits a multivariate Student-t to held-out residuals: its scatter matrix and its degrees of freedom.

use crate::regress::weighted;
use undrift_core::numeric::kernels::{Whitener, gram};
use undrift_core::numeric::{Matrix, Vector, quantile};

/// The candidates for `s` in `scatter = (1 − s) × sample + s × diag(sample)`, chosen by leave-one-out likelihood.
const SHRINKAGES: [f64; 9] = [0.0003, 0.001, 0.004, 0.015, 0.05, 0.12, 0.25, 0.5, 0.9];
/// The candidates for the degrees of freedom. None is high, since the field has more outliers than any reference.
const DEGREES_OF_FREEDOM: [f64; 5] = [2.0, 3.0, 5.0, 8.0, 14.0];

/// Values of `robustness`: `CORE` down-weights outliers, and `WHOLE` counts them in full.
pub const CORE: f64 = 4.0;
pub const WHOLE: f64 = 1000.0;

pub struct StudentT {
    pub matrix: Matrix,
    pub degrees_of_freedom: f64,
}

/// `errors` has a row per episode, which gets the weight `1 / (robustness + squared distance)` by iteration. `floor²`
/// is added to the diagonal.
pub fn fit(errors: &Matrix, floor: &[f64], robustness: f64) -> StudentT {
    let (count, size) = (errors.nrows() as f64, errors.ncols() as f64);
    let mut row_weights = Vector::repeat(errors.nrows(), 1.0);
    let mut matrix = Matrix::zeros(0, 0);
    let mut distances = row_weights.clone();
    for _ in 0..4 {
        let sample = gram(&weighted(errors, &row_weights)) / count;
        let mut best = f64::MIN;
        for shrink in SHRINKAGES {
            let mut trial = (1.0 - shrink) * &sample;
            (0..floor.len()).for_each(|k| trial[(k, k)] = sample[(k, k)] + floor[k] * floor[k]);
            let whitener = Whitener::new(trial.clone());
            let inside = (errors * whitener.inverse_root.transpose()).map(|error| error * error).column_sum();
            // Sherman-Morrison gives the distance and the determinant with each episode left out.
            let rest = inside
                .zip_map(&row_weights, |inside, weight| (1.0 - (1.0 - shrink) * weight * inside / count).max(1e-9));
            let left_out = inside.component_div(&rest);
            let misfit = left_out.map(|distance| (distance / robustness).ln_1p()).mean();
            let fit = -2.0 * whitener.half_log_det - rest.map(f64::ln).mean() - (robustness + size) * misfit;
            if fit > best || matrix.is_empty() {
                (best, matrix, distances) = (fit, trial, left_out);
            }
        }
        row_weights = distances.map(|distance| 1.0 / (robustness + distance));
        row_weights /= row_weights.mean();
    }
    let typical = quantile(distances.clone().as_mut_slice(), 0.5).unwrap_or(size);
    let scale = if robustness == WHOLE { distances.mean() / size } else { typical / size };
    matrix *= scale;
    (0..floor.len()).for_each(|k| matrix[(k, k)] += (1.0 - scale).max(0.0) * floor[k] * floor[k]);
    let fit = |degrees: &f64| {
        let misfit = distances.map(|distance| (distance / scale.max(1e-12) / degrees).ln_1p()).mean();
        log_constant(*degrees, size) - 0.5 * (degrees + size) * misfit
    };
    let degrees_of_freedom =
        DEGREES_OF_FREEDOM.into_iter().max_by(|a, b| fit(a).total_cmp(&fit(b))).unwrap_or(DEGREES_OF_FREEDOM[0]);
    StudentT { matrix, degrees_of_freedom }
}

/// The part of a Student-t's log density that depends only on its degrees of freedom and its dimension.
pub fn log_constant(degrees: f64, size: f64) -> f64 {
    libm::lgamma(0.5 * (degrees + size)) - libm::lgamma(0.5 * degrees) - 0.5 * size * degrees.ln()
}
