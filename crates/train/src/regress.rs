//! A robust regression of several targets at once, for few episodes and many candidates.
//!
//! `targets = own × w + shared × v + the cluster's intercept + error`, where the error is a multivariate Student-t.
//! Each target has its own few regressors. The errors are correlated, so `w` is fitted for all targets at once
//! (seemingly unrelated regressions), with a learned prior precision for each weight (automatic relevance
//! determination). `v` is then fitted to the residuals by ridge regression.

use undrift_core::numeric::kernels::{Whitener, gram};
use undrift_core::numeric::{Matrix, Vector};

const ROUNDS: usize = 5;
/// The least standard deviation of a residual, in sigmas.
pub const FINEST: f64 = 0.005;
/// An episode's weight is proportional to `1 / (DEGREES_OF_FREEDOM + its squared Mahalanobis distance)`.
const DEGREES_OF_FREEDOM: f64 = 4.0;

pub struct Regression {
    /// A row per own regressor, then per shared one; a column per target.
    pub weights: Matrix,
    /// Each episode's weight; one on average.
    pub row_weights: Vector,
}

/// `own` holds equally many columns for each target in turn. Every cluster of episodes gets an
/// intercept of its own, which is not returned.
pub fn regress(targets: &Matrix, own: &Matrix, shared: &Matrix, cluster: &[usize]) -> Regression {
    undrift_runtime::interrupt::check();
    let (count, size) = targets.shape();
    let width = own.ncols();
    let each = own.ncols() / size;
    let scale = |of: &Matrix| {
        Vector::from_iterator(of.ncols(), of.column_iter().map(|column| column.variance().sqrt() + FINEST))
    };
    let (own_scale, shared_scale, target_scale) = (scale(own), scale(shared), scale(targets));
    let mut penalty = Vector::from_fn(width, |k, _| (own_scale[k] / target_scale[k / each]).powi(2));
    let mut weights = Matrix::zeros(width + shared.ncols(), size);
    let mut row_weights = Vector::repeat(count, 1.0);
    let mut residuals = centred(targets, cluster, &row_weights);
    for _ in 0..ROUNDS {
        let mut scatter = gram(&weighted(&residuals, &row_weights)) / count as f64;
        for k in 0..size {
            scatter[(k, k)] = scatter[(k, k)] * (1.0 + 0.2 * size as f64 / count as f64) + FINEST * FINEST;
        }
        let precision = Whitener::new(scatter).precision();
        let distance = (&residuals * &precision).component_mul(&residuals).column_sum();
        row_weights = distance.map(|distance| 1.0 / (DEGREES_OF_FREEDOM + distance));
        row_weights /= row_weights.mean();
        let (x, y) = (centred(own, cluster, &row_weights), centred(targets, cluster, &row_weights));
        let rooted = weighted(&x, &row_weights);
        let mut information = gram(&rooted);
        for (b, mut column) in information.column_iter_mut().enumerate() {
            column.iter_mut().enumerate().for_each(|(a, value)| *value *= precision[(a / each, b / each)]);
            column[b] += penalty[b];
        }
        let pulls = weighted(&y, &row_weights) * &precision;
        let root = Whitener::new(information).inverse_root;
        let fitted =
            root.tr_mul(&(&root * Vector::from_fn(width, |k, _| rooted.column(k).dot(&pulls.column(k / each)))));
        residuals = y;
        for k in 0..width {
            // MacKay's update: `penalty = γ / w²`, where `γ = 1 − penalty × posterior variance`.
            let determined = (1.0 - penalty[k] * root.column(k).norm_squared()).max(1e-6);
            penalty[k] = determined / (fitted[k] * fitted[k] + 1e-12);
            weights[(k, k / each)] = fitted[k];
            residuals.column_mut(k / each).axpy(-fitted[k], &x.column(k), 1.0);
        }
    }
    if shared.ncols() > 0 {
        let mut x = weighted(&centred(shared, cluster, &row_weights), &row_weights);
        x.column_iter_mut().zip(&shared_scale).for_each(|(mut column, scale)| column /= *scale);
        let mut fitted = ridge(&x, &weighted(&residuals, &row_weights));
        fitted.row_iter_mut().zip(&shared_scale).for_each(|(mut row, scale)| row /= *scale);
        weights.rows_mut(width, shared.ncols()).copy_from(&fitted);
    }
    Regression { weights, row_weights }
}

/// `(XᵀX + λI)⁻¹ Xᵀy` along each principal axis of `y`, with the `λ` that has the least leave-one-out error.
fn ridge(x: &Matrix, y: &Matrix) -> Matrix {
    let count = x.nrows() as f64;
    let axes = gram(y).symmetric_eigen().eigenvectors;
    let inputs = gram(x).symmetric_eigen();
    let turned = y * &axes;
    let x = x * &inputs.eigenvectors;
    let pulls = x.transpose() * &turned;
    let squares = x.map(|value| value * value);
    let mut best = vec![f64::MAX; y.ncols()];
    let mut weights = Matrix::zeros(x.ncols(), y.ncols());
    for strength in (-6..=8).map(|half_decade| count * 10f64.powf(0.5 * f64::from(half_decade))) {
        let shrink = inputs.eigenvalues.map(|value| 1.0 / (value.max(0.0) + strength));
        let trial = Matrix::from_diagonal(&shrink) * &pulls;
        let leverage = &squares * &shrink;
        // Choosing the best of many strengths favours the weak ones, so each pays for its effective parameters.
        let price = 1.0 + leverage.sum() / count;
        for (k, errors) in (&turned - &x * &trial).column_iter().enumerate() {
            let left_out = errors.iter().zip(&leverage).map(|(error, own)| error / (1.0 - own - 1.0 / count).max(1e-3));
            let score = price * left_out.map(|error| error.powi(2)).sum::<f64>();
            if score < best[k] {
                best[k] = score;
                weights.set_column(k, &trial.column(k));
            }
        }
    }
    inputs.eigenvectors * weights * axes.transpose()
}

/// Each row times the root of its weight, so that the Gram matrix is a weighted sum.
pub fn weighted(rows: &Matrix, row_weights: &Vector) -> Matrix {
    let mut rows = rows.clone();
    let root = row_weights.map(f64::sqrt);
    rows.column_iter_mut().for_each(|mut column| column.component_mul_assign(&root));
    rows
}

/// The weighted mean of each cluster's rows, a row per cluster.
pub fn cluster_means(rows: &Matrix, cluster: &[usize], row_weights: &Vector) -> Matrix {
    let clusters = cluster.iter().max().map_or(0, |last| last + 1);
    let mut totals = vec![f64::MIN_POSITIVE; clusters];
    cluster.iter().zip(row_weights).for_each(|(&k, weight)| totals[k] += weight);
    let mut means = Matrix::zeros(clusters, rows.ncols());
    for (column, mut mean) in rows.column_iter().zip(means.column_iter_mut()) {
        for ((&k, weight), value) in cluster.iter().zip(row_weights).zip(&column) {
            mean[k] += weight * value / totals[k];
        }
    }
    means
}

fn centred(rows: &Matrix, cluster: &[usize], row_weights: &Vector) -> Matrix {
    rows - cluster_means(rows, cluster, row_weights).select_rows(cluster)
}
