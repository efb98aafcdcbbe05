//! The linear step of every update: `e_m + H x` is Student-t noise, where `e_m = residual − centre_m` for one of the
//! operating modes `m`, and `x ~ N(0, P)`.
//!
//! A Student-t is `N(0, s I)` with an inverse gamma `s`. Given `s`, `S = H P Hᵀ + s I` and `K = P Hᵀ S⁻¹`. Mode `m` has
//! the weight `π_m N(e_m; 0, S)`, the mean `−K e_m` and the covariance `P − K S Kᵀ`; the modes are moment matched. `s`
//! is iterated to its likeliest value, and integrated out around it. It is kept at one or more, so that a residual that
//! happens to be small does not make the evidence sharper than it was measured to be.

use std::borrow::Cow;

use crate::numeric::kernels::{
    Whitener, add_columns, add_outer, add_scaled, column, dot, dots, gram, product, sandwich,
};
use crate::numeric::{Matrix, Vector, softmax};
use crate::observation::residual::ResidualModel;

const MOST_ROUNDS: usize = 6;
/// The rounds end once the noise factor moves by less than this ratio.
const SETTLED: f64 = 1.6;
/// A mode with a smaller share adds nothing to the covariance, unless there are very many modes.
const NEGLIGIBLE: f64 = 1e-3;

/// How the residual varies with some entries of `x`; it does not vary with the others.
pub struct Jacobian {
    pub columns: Matrix,
    pub places: Vec<usize>,
}

pub struct LinearUpdate {
    pub log_evidence: f64,
    /// The log evidence that a residual of ordinary size would have had.
    pub ordinary: f64,
    pub mean: Vector,
    /// The likeliest operating mode.
    pub mode: usize,
    /// The noise's variance, as a multiple of the reference's.
    pub noise: f64,
    /// The covariance of the residual with `x`, and what whitens the residual.
    cross: Matrix,
    inverse_root: Matrix,
    /// For each likely mode, a column: its whitened error less their mean, times the root of its share.
    disagreement: Matrix,
}

/// The problem projected onto the span of the Jacobian's columns.
struct ReducedProblem<'a> {
    jacobian: Cow<'a, Matrix>,
    errors: Matrix,
    /// For each mode, the squared error that no `x` can change.
    beyond: Vec<f64>,
}

impl<'a> ReducedProblem<'a> {
    fn new(jacobian: &'a Matrix, errors: Matrix) -> Self {
        let (rows, modes) = errors.shape();
        if 3 * jacobian.ncols() >= 2 * rows {
            return Self { jacobian: Cow::Borrowed(jacobian), errors, beyond: vec![0.0; modes] };
        }
        let basis = orthonormal(jacobian);
        let project = |of: &Matrix| Matrix::from_vec(basis.ncols(), of.ncols(), dots(&basis, of.as_slice()));
        let inside = project(&errors);
        let beyond =
            (0..modes).map(|mode| (square(column(&errors, mode)) - square(column(&inside, mode))).max(0.0)).collect();
        Self { jacobian: Cow::Owned(project(jacobian)), errors: inside, beyond }
    }
}

fn square(values: &[f64]) -> f64 {
    dot(values, values)
}

/// An orthonormal basis of the columns' span, by modified Gram-Schmidt.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512vl+avx512dq", "x86_64+avx2"))]
fn orthonormal(columns: &Matrix) -> Matrix {
    let rows = columns.nrows();
    let mut basis: Vec<f64> = Vec::with_capacity(columns.len());
    for original in columns.as_slice().chunks_exact(rows) {
        let found = basis.len();
        basis.extend_from_slice(original);
        let (earlier, axis) = basis.split_at_mut(found);
        for other in earlier.chunks_exact(rows) {
            add_scaled(axis, -dot(other, axis), other);
        }
        let size = dot(axis, axis);
        if size > 1e-14 * dot(original, original) {
            let shrink = size.sqrt().recip();
            axis.iter_mut().for_each(|value| *value *= shrink);
        } else {
            basis.truncate(found);
        }
    }
    Matrix::from_vec(rows, basis.len() / rows, basis)
}

pub fn solve(
    model: &ResidualModel,
    residual: &[f64],
    jacobian: &Jacobian,
    prior: &Matrix,
    least_noise: f64,
) -> LinearUpdate {
    let mut errors = -&model.centres;
    errors.as_mut_slice().chunks_exact_mut(residual.len()).for_each(|error| add_scaled(error, 1.0, residual));
    let ReducedProblem { jacobian: columns, errors, beyond } = ReducedProblem::new(&jacobian.columns, errors);
    let (inside, outside) = (columns.nrows(), (residual.len() - columns.nrows()) as f64);
    let (cross, signal) = sandwich(&columns, &jacobian.places, prior);
    let freedom = model.degrees_of_freedom;
    let least = beyond.iter().copied().fold(f64::MAX, f64::min);
    let mut noise = ((freedom + least) / (freedom + outside)).max(least_noise);
    let mut round = 0;
    loop {
        let mut covariance = signal.clone();
        (0..inside).for_each(|k| covariance[(k, k)] += noise);
        let Whitener { inverse_root, half_log_det } = Whitener::new(covariance);
        let whitened = product(&inverse_root, &errors);
        let misfit = |mode: usize| square(column(&whitened, mode)) + beyond[mode] / noise;
        let mut shares: Vec<f64> =
            model.log_mode_shares.iter().enumerate().map(|(mode, share)| share - 0.5 * misfit(mode)).collect();
        let log_fit = softmax(&mut shares);
        let mode = (0..shares.len()).max_by(|&a, &b| shares[a].total_cmp(&shares[b])).unwrap_or(0);
        let pull_of = |whitened: &[f64]| if inside == 0 { Vec::new() } else { dots(&inverse_root, whitened) };
        let unexplained = freedom + noise * noise * square(&pull_of(column(&whitened, mode))) + beyond[mode];
        let count = freedom + outside + noise * square(inverse_root.as_slice());
        let unexplained = unexplained.max(count);
        let better = unexplained / count;
        round += 1;
        if round < MOST_ROUNDS && !(noise / SETTLED..noise * SETTLED).contains(&better) {
            noise = better;
            continue;
        }
        // p(data) = p(data | noise) × p(noise) / p(noise | data); exact if all of it is noise.
        let log_gamma = |count: f64, squares: f64| {
            0.5 * count * (0.5 * squares / noise).ln() - libm::lgamma(0.5 * count) - 0.5 * squares / noise
        };
        let volume = half_log_det + 0.5 * outside * noise.ln() + model.half_log_det;
        let log_evidence = log_fit - volume + log_gamma(freedom, freedom) - log_gamma(count, unexplained);
        let ordinary = model.log_mode_shares[mode] - volume + 0.5 * (count - freedom) * noise.ln()
            - 0.5 * residual.len() as f64
            - 0.5 * (count / freedom).ln();

        let mut average = vec![0.0; inside];
        add_columns(&mut average, whitened.as_slice(), &shares);
        let mean = -Vector::from_vec(dots(&cross, &pull_of(&average)));
        let least = NEGLIGIBLE.min(0.05 / shares.len() as f64);
        let likely =
            shares.iter().enumerate().filter(|(_, share)| (least..1.0 - NEGLIGIBLE * NEGLIGIBLE).contains(*share));
        let mut apart = Vec::with_capacity(inside * likely.clone().count());
        for (mode, share) in likely {
            apart.extend(column(&whitened, mode).iter().zip(&average).map(|(own, mean)| (own - mean) * share.sqrt()));
        }
        let disagreement = Matrix::from_vec(inside, apart.len() / inside.max(1), apart);
        return LinearUpdate { log_evidence, ordinary, mean, mode, noise: better, cross, inverse_root, disagreement };
    }
}

impl LinearUpdate {
    /// How much the variance of one entry of `x` changes.
    pub fn variance_change(&self, at: usize) -> f64 {
        let mut learned = vec![0.0; self.cross.nrows()];
        add_columns(&mut learned, self.inverse_root.as_slice(), column(&self.cross, at));
        square(&dots(&self.disagreement, &learned)) - square(&learned)
    }

    /// Adds `share` times the change of the covariance of `x`.
    pub fn add_covariance_change(&self, share: f64, covariance: &mut Matrix) {
        let learned = product(&self.inverse_root, &self.cross);
        add_scaled(covariance.as_mut_slice(), -share, gram(&learned).as_slice());
        for mode in 0..self.disagreement.ncols() {
            let apart = dots(&learned, column(&self.disagreement, mode));
            add_outer(covariance, share, &apart, &apart);
        }
    }
}
