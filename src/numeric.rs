//! Small numerical helpers that every statistical part shares.

use nalgebra::{DMatrix, DVector};
use rand::SeedableRng;

pub type Matrix = DMatrix<f64>;
pub type Vector = DVector<f64>;

/// Undoes a covariance: `inverse_root * x` has unit covariance when `x` has the given one.
pub struct Whitener {
    pub inverse_root: Matrix,
    /// Half the log determinant of the covariance.
    pub log_volume: f64,
}

impl Whitener {
    /// Reads the lower triangle. A pivot that rounding has eaten is raised to a tiny positive
    /// one, so a singular covariance gives large numbers and never NaN.
    pub fn new(mut covariance: Matrix) -> Self {
        let size = covariance.nrows();
        let mut inverse_root = Matrix::identity(size, size);
        let log_volume = factor(covariance.as_mut_slice(), inverse_root.as_mut_slice(), size);
        Self { inverse_root, log_volume }
    }

    pub fn precision(&self) -> Matrix {
        gram(&self.inverse_root)
    }
}

/// Cholesky in place, then forward substitution on `inverse`. Both are column-major.
#[multiversion::multiversion(targets("x86_64+avx2"))]
fn factor(root: &mut [f64], inverse: &mut [f64], size: usize) -> f64 {
    let mut log_volume = 0.0;
    for j in 0..size {
        let (done, rest) = root.split_at_mut(j * size);
        let column = &mut rest[j..size];
        let least = (column[0] * 1e-13).max(1e-200);
        for earlier in done.chunks_exact(size) {
            add_scaled(column, -earlier[j], &earlier[j..]);
        }
        let pivot = column[0].max(least).sqrt();
        let shrink = 1.0 / pivot;
        column.iter_mut().for_each(|value| *value *= shrink);
        column[0] = shrink;
        log_volume += pivot.ln();
    }
    for k in 0..size {
        let step = &root[k * size + k..(k + 1) * size];
        for column in inverse.chunks_exact_mut(size).take(k + 1) {
            let solved = column[k] * step[0];
            column[k] = solved;
            add_scaled(&mut column[k + 1..], -solved, &step[1..]);
        }
    }
    log_volume
}

#[inline(always)]
pub fn add_scaled(target: &mut [f64], scale: f64, source: &[f64]) {
    for (to, from) in target.iter_mut().zip(source) {
        *to += scale * from;
    }
}

/// Adds `columns * weights` to `target`, for column-major `columns` as tall as `target`.
#[multiversion::multiversion(targets("x86_64+avx2"))]
pub fn add_columns(target: &mut [f64], columns: &[f64], weights: &[f64]) {
    add_columns_inline(target, columns, weights);
}

/// Takes four columns at a time, so that the target is loaded and stored a quarter as often.
#[inline(always)]
fn add_columns_inline(target: &mut [f64], mut columns: &[f64], weights: &[f64]) {
    let rows = target.len();
    let (fours, rest) = weights.as_chunks::<4>();
    for [p, q, r, s] in fours {
        let (a, b) = (&columns[..rows], &columns[rows..][..rows]);
        let (c, d) = (&columns[2 * rows..][..rows], &columns[3 * rows..][..rows]);
        for k in 0..rows {
            target[k] += (p * a[k] + q * b[k]) + (r * c[k] + s * d[k]);
        }
        columns = &columns[4 * rows..];
    }
    for (k, &weight) in rest.iter().enumerate() {
        add_scaled(target, weight, &columns[k * rows..]);
    }
}

/// Keeps four sums apart, which the compiler may not do by itself.
#[inline(always)]
pub fn dot(left: &[f64], right: &[f64]) -> f64 {
    let ((left_fours, left_rest), (right_fours, right_rest)) = (left.as_chunks::<4>(), right.as_chunks::<4>());
    let mut sums = [0.0; 4];
    for (a, b) in left_fours.iter().zip(right_fours) {
        (0..4).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    let rest = left_rest.iter().zip(right_rest).fold(0.0, |sum, (a, b)| sum + a * b);
    (sums[0] + sums[1]) + (sums[2] + sums[3]) + rest
}

/// Products with fewer multiplications than this are not worth nalgebra's packing.
const SMALL_PRODUCT: usize = 8000;

/// `left * right`, quick for small matrices too.
#[multiversion::multiversion(targets("x86_64+avx2"))]
pub fn product(left: &Matrix, right: &Matrix) -> Matrix {
    if left.is_empty() || left.len() * right.ncols() > SMALL_PRODUCT {
        return left * right;
    }
    let mut result = Matrix::zeros(left.nrows(), right.ncols());
    let weights = right.as_slice().chunks_exact(right.nrows());
    for (target, weights) in result.as_mut_slice().chunks_exact_mut(left.nrows()).zip(weights) {
        add_columns_inline(target, left.as_slice(), weights);
    }
    result
}

/// `leftᵀ * right` for column-major `right`, when one of them has few columns.
#[multiversion::multiversion(targets("x86_64+avx2"))]
pub fn dots(left: &Matrix, right: &[f64]) -> Vec<f64> {
    let rows = left.nrows();
    if rows == 0 {
        return vec![0.0; left.ncols()];
    }
    let mut result = Vec::with_capacity(left.ncols() * right.len() / rows);
    for other in right.chunks_exact(rows) {
        for column in left.as_slice().chunks_exact(rows) {
            result.push(dot(column, other));
        }
    }
    result
}

/// One column of a matrix.
#[inline(always)]
pub fn column(matrix: &Matrix, index: usize) -> &[f64] {
    &matrix.as_slice()[index * matrix.nrows()..][..matrix.nrows()]
}

/// `matrixᵀ * matrix`. nalgebra's `tr_mul` does not use its fast kernels.
pub fn gram(matrix: &Matrix) -> Matrix {
    matrix.transpose() * matrix
}

/// Turns log weights into shares that sum to one, and returns the log of their sum.
pub fn softmax(log_weights: &mut [f64]) -> f64 {
    let top = log_weights.iter().copied().fold(f64::MIN, f64::max);
    log_weights.iter_mut().for_each(|weight| *weight = (*weight - top).exp());
    let total: f64 = log_weights.iter().sum();
    log_weights.iter_mut().for_each(|weight| *weight /= total);
    top + total.ln()
}

pub fn normal_cdf(value: f64) -> f64 {
    0.5 * libm::erfc(-value * std::f64::consts::FRAC_1_SQRT_2)
}

/// The log density of a Gaussian with mean zero.
pub fn log_normal(value: f64, variance: f64) -> f64 {
    -0.5 * (value * value / variance + (std::f64::consts::TAU * variance).ln())
}

/// The value below which `share` of `values` lie; reorders them. `None` if there are none.
pub fn quantile(values: &mut [f64], share: f64) -> Option<f64> {
    let rank = (values.len().checked_sub(1)? as f64 * share).round() as usize;
    Some(*values.select_nth_unstable_by(rank, f64::total_cmp).1)
}

/// A running mean and standard deviation that skips missing values (Welford).
#[derive(Clone, Copy, Default)]
pub struct Moments {
    pub count: f64,
    pub mean: f64,
    squares: f64,
}

impl Moments {
    pub fn add(&mut self, value: f64) {
        if value.is_finite() {
            self.count += 1.0;
            let apart = value - self.mean;
            self.mean += apart / self.count;
            self.squares += apart * (value - self.mean);
        }
    }

    pub fn deviation(&self) -> f64 {
        (self.squares / self.count.max(1.0)).sqrt()
    }
}

impl FromIterator<f64> for Moments {
    fn from_iter<Values: IntoIterator<Item = f64>>(values: Values) -> Self {
        let mut moments = Self::default();
        values.into_iter().for_each(|value| moments.add(value));
        moments
    }
}

/// A hash that is the same on every machine and in every release (FNV-1a, then a mixing step).
pub fn stable_hash(bytes: &[u8], seed: u64) -> u64 {
    let start = 0xcbf2_9ce4_8422_2325 ^ seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let hash = bytes.iter().fold(start, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
    let hash = (hash ^ (hash >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let hash = (hash ^ (hash >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    hash ^ (hash >> 31)
}

/// Named, so that no release of the crate behind it changes a result.
pub type Random = rand::rngs::ChaCha8Rng;

pub fn seeded(seed: u64, occasion: u64) -> Random {
    Random::seed_from_u64(stable_hash(&occasion.to_le_bytes(), seed))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scrambled(rows: usize, columns: usize) -> Matrix {
        Matrix::from_fn(rows, columns, |row, column| {
            (stable_hash(&[row as u8, column as u8], 0) % 2001) as f64 / 1000.0 - 1.0
        })
    }

    #[test]
    fn the_kernels_agree_with_nalgebra_at_every_size() {
        for (rows, inner, columns) in
            (1..12).flat_map(|rows| (1..11).map(move |inner| (rows, inner, (rows + inner) % 5 + 1)))
        {
            let (left, right) = (scrambled(rows, inner), scrambled(inner, columns));
            assert!((product(&left, &right) - &left * &right).amax() < 1e-12);
            assert!(
                (Matrix::from_vec(rows, columns, dots(&left.transpose(), right.as_slice())) - &left * &right).amax()
                    < 1e-12
            );
            let covariance = &left * left.transpose() + Matrix::identity(rows, rows);
            let whitener = Whitener::new(covariance.clone());
            assert!((whitener.log_volume - 0.5 * covariance.determinant().ln()).abs() < 1e-10);
            assert!((whitener.precision() - covariance.try_inverse().unwrap()).amax() < 1e-10);
        }
    }

    #[test]
    fn a_singular_covariance_gives_no_nan() {
        for covariance in [Matrix::zeros(3, 3), Matrix::repeat(3, 3, 1.0)] {
            assert!(Whitener::new(covariance).precision().iter().all(|value| value.is_finite()));
        }
    }
}
