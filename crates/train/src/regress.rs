//! A robust regression of several targets at once, for few episodes and many candidates.
//!
//! Each target first takes its own few candidates. The targets' errors are correlated, so all are
//! fitted together (seemingly unrelated regressions), and each weight's prior width is learned
//! (automatic relevance). What is left is then regressed on the shared candidates by ridge.

use undrift_core::numeric::kernels::{Whitener, gram};
use undrift_core::numeric::{Matrix, Vector};

const ROUNDS: usize = 5;
/// No relation is trusted beyond this many sigmas.
pub const FINEST: f64 = 0.005;
/// Of the Student-t by which odd episodes are weighted down.
const DEGREES_OF_FREEDOM: f64 = 4.0;

pub struct Regression {
    /// A row per own candidate, then per shared one; a column per target.
    pub weights: Matrix,
    /// How much each episode counted; one on average.
    pub trust: Vector,
}

/// `own` holds equally many columns for each target in turn. Every cluster of episodes gets an
/// intercept of its own, which is not returned.
pub fn regress(targets: &Matrix, own: &Matrix, shared: &Matrix, cluster: &[usize]) -> Regression {
    undrift_runtime::interrupt::point();
    let (count, size) = targets.shape();
    let (width, each) = (own.ncols(), own.ncols() / size);
    let scale = |of: &Matrix| {
        Vector::from_iterator(of.ncols(), of.column_iter().map(|column| column.variance().sqrt() + FINEST))
    };
    let (own_scale, shared_scale, target_scale) = (scale(own), scale(shared), scale(targets));
    let mut penalty = Vector::from_fn(width, |k, _| (own_scale[k] / target_scale[k / each]).powi(2));
    let mut weights = Matrix::zeros(width + shared.ncols(), size);
    let mut trust = Vector::repeat(count, 1.0);
    let mut left = centred(targets, cluster, &trust);
    for _ in 0..ROUNDS {
        let mut scatter = gram(&weighted(&left, &trust)) / count as f64;
        for k in 0..size {
            scatter[(k, k)] = scatter[(k, k)] * (1.0 + 0.2 * size as f64 / count as f64) + FINEST * FINEST;
        }
        let precision = Whitener::new(scatter).precision();
        let distance = (&left * &precision).component_mul(&left).column_sum();
        trust = distance.map(|distance| 1.0 / (DEGREES_OF_FREEDOM + distance));
        trust /= trust.mean();
        let (x, y) = (centred(own, cluster, &trust), centred(targets, cluster, &trust));
        let rooted = weighted(&x, &trust);
        let mut information = gram(&rooted);
        for (b, mut column) in information.column_iter_mut().enumerate() {
            column.iter_mut().enumerate().for_each(|(a, value)| *value *= precision[(a / each, b / each)]);
            column[b] += penalty[b];
        }
        let pulls = weighted(&y, &trust) * &precision;
        let root = Whitener::new(information).inverse_root;
        let fitted =
            root.tr_mul(&(&root * Vector::from_fn(width, |k, _| rooted.column(k).dot(&pulls.column(k / each)))));
        left = y;
        for k in 0..width {
            // MacKay's update: the weight's share that the data determined, over its square.
            let determined = (1.0 - penalty[k] * root.column(k).norm_squared()).max(1e-6);
            penalty[k] = determined / (fitted[k] * fitted[k] + 1e-12);
            weights[(k, k / each)] = fitted[k];
            left.column_mut(k / each).axpy(-fitted[k], &x.column(k), 1.0);
        }
    }
    if shared.ncols() > 0 {
        let mut x = weighted(&centred(shared, cluster, &trust), &trust);
        x.column_iter_mut().zip(&shared_scale).for_each(|(mut column, scale)| column /= *scale);
        let mut fitted = ridge(&x, &weighted(&left, &trust));
        fitted.row_iter_mut().zip(&shared_scale).for_each(|(mut row, scale)| row /= *scale);
        weights.rows_mut(width, shared.ncols()).copy_from(&fitted);
    }
    Regression { weights, trust }
}

/// Each principal direction of `y` gets the strength that leave-one-out error asks for.
fn ridge(x: &Matrix, y: &Matrix) -> Matrix {
    let count = x.nrows() as f64;
    let axes = gram(y).symmetric_eigen().eigenvectors;
    let inputs = gram(x).symmetric_eigen();
    let (turned, x) = (y * &axes, x * &inputs.eigenvectors);
    let (pulls, squares) = (x.transpose() * &turned, x.map(|value| value * value));
    let mut best = vec![f64::MAX; y.ncols()];
    let mut weights = Matrix::zeros(x.ncols(), y.ncols());
    for strength in (-6..=8).map(|half_decade| count * 10f64.powf(0.5 * f64::from(half_decade))) {
        let shrink = inputs.eigenvalues.map(|value| 1.0 / (value.max(0.0) + strength));
        let trial = Matrix::from_diagonal(&shrink) * &pulls;
        let leverage = &squares * &shrink;
        // Picking the best of many strengths flatters the freer ones, so they pay a little more.
        let price = 1.0 + leverage.sum() / count;
        for (k, errors) in (&turned - &x * &trial).column_iter().enumerate() {
            let left_out = errors
                .iter()
                .zip(&leverage)
                .map(|(error, leverage)| (error / (1.0 - leverage - 1.0 / count).max(1e-3)).powi(2));
            let score = price * left_out.sum::<f64>();
            if score < best[k] {
                best[k] = score;
                weights.set_column(k, &trial.column(k));
            }
        }
    }
    inputs.eigenvectors * weights * axes.transpose()
}

/// Rows times the root of their trust, so that a Gram matrix is a weighted sum.
pub fn weighted(rows: &Matrix, trust: &Vector) -> Matrix {
    let (mut rows, root) = (rows.clone(), trust.map(f64::sqrt));
    rows.column_iter_mut().for_each(|mut column| column.component_mul_assign(&root));
    rows
}

/// The weighted mean of each cluster's rows, a row per cluster.
pub fn cluster_means(rows: &Matrix, cluster: &[usize], trust: &Vector) -> Matrix {
    let clusters = cluster.iter().max().map_or(0, |last| last + 1);
    let mut totals = vec![f64::MIN_POSITIVE; clusters];
    cluster.iter().zip(trust).for_each(|(&k, trust)| totals[k] += trust);
    let mut means = Matrix::zeros(clusters, rows.ncols());
    for (column, mut mean) in rows.column_iter().zip(means.column_iter_mut()) {
        cluster.iter().zip(trust).zip(&column).for_each(|((&k, trust), value)| mean[k] += trust * value / totals[k]);
    }
    means
}

fn centred(rows: &Matrix, cluster: &[usize], trust: &Vector) -> Matrix {
    rows - cluster_means(rows, cluster, trust).select_rows(cluster)
}
