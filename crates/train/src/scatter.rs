//! The Student-t law of held-out errors: its scatter matrix and how heavy its tails are.

use crate::regress::weighted;
use undrift_core::numeric::kernels::{Whitener, gram};
use undrift_core::numeric::{Matrix, Vector, quantile};

/// The shares of the way to its diagonal by which a scatter may be shrunk.
const SHRINKAGES: [f64; 9] = [0.0003, 0.001, 0.004, 0.015, 0.05, 0.12, 0.25, 0.5, 0.9];
/// Tails are never taken to be lighter than the last of these: the field holds more surprises
/// than any reference.
const FREEDOMS: [f64; 5] = [2.0, 3.0, 5.0, 8.0, 14.0];

/// For `robustness`: odd episodes count little, or in full.
pub const CORE: f64 = 4.0;
pub const WHOLE: f64 = 1000.0;

pub struct StudentT {
    pub matrix: Matrix,
    pub degrees_of_freedom: f64,
}

/// `errors` has a row per episode. `floor` is added to the diagonal as a standard deviation. The
/// smaller `robustness` is, the less the odd episodes count; it is a Student-t's freedom.
pub fn fit(errors: &Matrix, floor: &[f64], robustness: f64) -> StudentT {
    let (count, size) = (errors.nrows() as f64, errors.ncols() as f64);
    let mut trust = Vector::repeat(errors.nrows(), 1.0);
    let (mut matrix, mut distances) = (Matrix::zeros(0, 0), trust.clone());
    for _ in 0..4 {
        let sample = gram(&weighted(errors, &trust)) / count;
        let mut best = f64::MIN;
        for shrink in SHRINKAGES {
            let mut trial = (1.0 - shrink) * &sample;
            (0..floor.len()).for_each(|k| trial[(k, k)] = sample[(k, k)] + floor[k] * floor[k]);
            let whitener = Whitener::new(trial.clone());
            let inside = (errors * whitener.inverse_root.transpose()).map(|error| error * error).column_sum();
            // Sherman and Morrison: the distance and the volume with that episode left out.
            let rest =
                inside.zip_map(&trust, |inside, trust| (1.0 - (1.0 - shrink) * trust * inside / count).max(1e-9));
            let left_out = inside.component_div(&rest);
            let misfit = left_out.map(|distance| (distance / robustness).ln_1p()).mean();
            let fit = -2.0 * whitener.half_log_det - rest.map(f64::ln).mean() - (robustness + size) * misfit;
            if fit > best || matrix.is_empty() {
                (best, matrix, distances) = (fit, trial, left_out);
            }
        }
        trust = distances.map(|distance| 1.0 / (robustness + distance));
        trust /= trust.mean();
    }
    let typical = quantile(distances.clone().as_mut_slice(), 0.5).unwrap_or(size);
    let scale = if robustness == WHOLE { distances.mean() / size } else { typical / size };
    matrix *= scale;
    (0..floor.len()).for_each(|k| matrix[(k, k)] += (1.0 - scale).max(0.0) * floor[k] * floor[k]);
    let fit = |freedom: &f64| {
        let misfit = distances.map(|distance| (distance / scale.max(1e-12) / freedom).ln_1p()).mean();
        libm::lgamma(0.5 * (freedom + size))
            - libm::lgamma(0.5 * freedom)
            - 0.5 * size * freedom.ln()
            - 0.5 * (freedom + size) * misfit
    };
    let degrees_of_freedom = FREEDOMS.into_iter().max_by(|a, b| fit(a).total_cmp(&fit(b))).unwrap_or(FREEDOMS[0]);
    StudentT { matrix, degrees_of_freedom }
}
