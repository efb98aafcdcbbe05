//! Products and factors of small, column-major matrices. Each is compiled for the plain processor, AVX2 and AVX-512,
//! and chosen at run time. All add in the same order, except the large products that are left to nalgebra.

use super::Matrix;

/// Products with more multiplications than this are worth nalgebra's packing.
const SMALL_PRODUCT: usize = 40_000;

#[inline(always)]
pub fn add_scaled(target: &mut [f64], scale: f64, source: &[f64]) {
    for (to, from) in target.iter_mut().zip(source) {
        *to += scale * from;
    }
}

/// Adds `weight × column` to `target` for each term. The sums stay in registers, as many rows at a time as fit.
#[inline(always)]
pub fn add_terms<'a>(target: &mut [f64], terms: impl Iterator<Item = (f64, &'a [f64])> + Clone) {
    let done = add_tiles::<32>(target, 0, &terms);
    let done = add_tiles::<16>(target, done, &terms);
    let done = add_tiles::<8>(target, done, &terms);
    let done = add_tiles::<4>(target, done, &terms);
    let done = add_tiles::<2>(target, done, &terms);
    add_tiles::<1>(target, done, &terms);
}

/// Returns the first row that no whole tile holds.
#[inline(always)]
fn add_tiles<'a, const ROWS: usize>(
    target: &mut [f64],
    mut at: usize,
    terms: &(impl Iterator<Item = (f64, &'a [f64])> + Clone),
) -> usize {
    while let Some(tile) = target[at..].first_chunk_mut::<ROWS>() {
        let mut sums = *tile;
        for (weight, column) in terms.clone() {
            add_scaled(&mut sums, weight, &column[at..at + ROWS]);
        }
        (*tile, at) = (sums, at + ROWS);
    }
    at
}

/// The columns of a matrix with this many rows, which may be none.
#[inline(always)]
pub fn columns_of(values: &[f64], rows: usize) -> impl Iterator<Item = &[f64]> + Clone {
    (0..).map(move |index| &values[index * rows..][..rows])
}

/// Adds `columns * weights` to `target`, for `columns` as tall as `target`.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512vl+avx512dq", "x86_64+avx2"))]
pub fn add_columns(target: &mut [f64], columns: &[f64], weights: &[f64]) {
    add_terms(target, weights.iter().copied().zip(columns_of(columns, target.len())));
}

/// Keeps eight sums apart, which the compiler may not do by itself.
#[inline(always)]
pub fn dot(left: &[f64], right: &[f64]) -> f64 {
    let ((left_eights, left_rest), (right_eights, right_rest)) = (left.as_chunks::<8>(), right.as_chunks::<8>());
    let mut sums = [0.0; 8];
    for (a, b) in left_eights.iter().zip(right_eights) {
        (0..8).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    let rest = left_rest.iter().zip(right_rest).fold(0.0, |sum, (a, b)| sum + a * b);
    let [a, b, c, d] = std::array::from_fn(|lane| sums[lane] + sums[lane + 4]);
    (a + c) + (b + d) + rest
}

/// `left * right`, quick for small matrices too.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512vl+avx512dq", "x86_64+avx2"))]
pub fn product(left: &Matrix, right: &Matrix) -> Matrix {
    if left.len() * right.ncols() > SMALL_PRODUCT {
        return left * right;
    }
    let rows = left.nrows();
    let mut result = Matrix::zeros(left.nrows(), right.ncols());
    for (index, target) in result.as_mut_slice().chunks_exact_mut(rows.max(1)).enumerate() {
        add_terms(target, column(right, index).iter().copied().zip(columns_of(left.as_slice(), rows)));
    }
    result
}

/// `slope × covariance` and `slope × covariance × slopeᵀ`, for a slope that is zero but in the columns at `places`.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512vl+avx512dq", "x86_64+avx2"))]
pub fn sandwich(slope: &Matrix, places: &[usize], covariance: &Matrix) -> (Matrix, Matrix) {
    let rows = slope.nrows();
    let slope = slope.as_slice();
    let (mut cross, mut spread) = (Matrix::zeros(rows, covariance.ncols()), Matrix::zeros(rows, rows));
    for (index, target) in cross.as_mut_slice().chunks_exact_mut(rows.max(1)).enumerate() {
        let weights = column(covariance, index);
        add_terms(target, places.iter().map(|&place| weights[place]).zip(columns_of(slope, rows)));
    }
    for (index, target) in spread.as_mut_slice().chunks_exact_mut(rows.max(1)).enumerate() {
        let terms = places.iter().enumerate().map(|(k, &place)| (slope[k * rows + index], column(&cross, place)));
        add_terms(target, terms);
    }
    (cross, spread)
}

/// `leftᵀ * right`, when one of them has few columns.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512vl+avx512dq", "x86_64+avx2"))]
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

/// Adds `scale × left × rightᵀ`.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512vl+avx512dq", "x86_64+avx2"))]
pub fn add_outer(matrix: &mut Matrix, scale: f64, left: &[f64], right: &[f64]) {
    for (target, weight) in matrix.as_mut_slice().chunks_exact_mut(left.len().max(1)).zip(right) {
        add_terms(target, std::iter::once((scale * weight, left)));
    }
}

#[inline(always)]
pub fn column(matrix: &Matrix, index: usize) -> &[f64] {
    &matrix.as_slice()[index * matrix.nrows()..][..matrix.nrows()]
}

/// `matrixᵀ * matrix`. nalgebra's `tr_mul` does not use its fast kernels.
pub fn gram(matrix: &Matrix) -> Matrix {
    product(&matrix.transpose(), matrix)
}

/// The lower triangular Cholesky factor of a covariance.
pub struct Cholesky {
    pub lower: Matrix,
    /// Half the log determinant of the covariance.
    pub half_log_det: f64,
}

impl Cholesky {
    /// Reads the lower triangle. A pivot that rounding has made too small is raised to a tiny positive one, so a
    /// singular covariance gives large numbers and never NaN.
    pub fn new(mut covariance: Matrix) -> Self {
        let size = covariance.nrows();
        let half_log_det = factor(covariance.as_mut_slice(), size);
        Self { lower: covariance, half_log_det }
    }

    /// `pointᵀ × covariance⁻¹ × point`.
    pub fn squared_distance(&self, mut point: Vec<f64>) -> f64 {
        for j in 0..point.len() {
            let (done, rest) = point.split_at_mut(j + 1);
            let column = column(&self.lower, j);
            done[j] /= column[j];
            add_scaled(rest, -done[j], &column[j + 1..]);
        }
        dot(&point, &point)
    }
}

/// Undoes a covariance: `inverse_root * x` has unit covariance when `x` has the given one.
pub struct Whitener {
    pub inverse_root: Matrix,
    /// Half the log determinant of the covariance.
    pub half_log_det: f64,
}

impl Whitener {
    pub fn new(covariance: Matrix) -> Self {
        let Cholesky { lower, half_log_det } = Cholesky::new(covariance);
        Self { inverse_root: inverse(&lower), half_log_det }
    }

    pub fn precision(&self) -> Matrix {
        gram(&self.inverse_root)
    }
}

/// Where a column's work begins: at its diagonal, or so far above it that whole tiles are left.
#[inline(always)]
fn top(diagonal: usize, size: usize) -> usize {
    size.saturating_sub((size - diagonal).next_multiple_of(8))
}

#[multiversion::multiversion(targets("x86_64+avx512f+avx512vl+avx512dq", "x86_64+avx2"))]
fn factor(root: &mut [f64], size: usize) -> f64 {
    let mut half_log_det = 0.0;
    for j in 0..size {
        let (done, rest) = root.split_at_mut(j * size);
        let column = &mut rest[..size];
        let top = top(j, size);
        let done = &*done;
        let least = (column[j] * 1e-13).max(1e-200);
        add_terms(&mut column[top..], columns_of(done, size).take(j).map(|earlier| (-earlier[j], &earlier[top..])));
        let pivot = column[j].max(least).sqrt();
        let shrink = 1.0 / pivot;
        column[j..].iter_mut().for_each(|value| *value *= shrink);
        column[..j].fill(0.0);
        column[j] = pivot;
        half_log_det += pivot.ln();
    }
    half_log_det
}

/// From `inverse × lower = 1`, each column follows from those after it.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512vl+avx512dq", "x86_64+avx2"))]
fn inverse(lower: &Matrix) -> Matrix {
    let size = lower.nrows();
    let mut inverse = Matrix::zeros(size, size);
    for j in (0..size).rev() {
        let (rest, done) = inverse.as_mut_slice().split_at_mut((j + 1) * size);
        let own = column(lower, j);
        let target = &mut rest[j * size..];
        let top = top(j, size);
        let shrink = 1.0 / own[j];
        let later = own[j + 1..].iter().zip(columns_of(done, size));
        add_terms(&mut target[top..], later.map(|(weight, later)| (-shrink * weight, &later[top..])));
        target[j] = shrink;
    }
    inverse
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numeric::stable_hash;

    fn scrambled(rows: usize, columns: usize) -> Matrix {
        Matrix::from_fn(rows, columns, |row, column| {
            (stable_hash(&[row as u8, column as u8], 0) % 2001) as f64 / 1000.0 - 1.0
        })
    }

    fn sizes() -> impl Iterator<Item = (usize, usize, usize)> {
        (1..70).flat_map(|rows| [1, 2, 7, 33].map(|inner| (rows, inner, (rows + inner) % 5 + 1)))
    }

    #[test]
    fn a_product_is_the_plain_loops_bit_for_bit() {
        for (rows, inner, columns) in sizes() {
            let (left, right) = (scrambled(rows, inner), scrambled(inner, columns));
            let plain = |row, column| (0..inner).fold(0.0, |sum, k| sum + left[(row, k)] * right[(k, column)]);
            let expected = Matrix::from_fn(rows, columns, plain);
            let mut first = vec![0.0; rows];
            add_columns(&mut first, left.as_slice(), column(&right, 0));
            assert_eq!((&product(&left, &right), &first[..]), (&expected, column(&expected, 0)));
            assert!(
                (Matrix::from_vec(rows, columns, dots(&left.transpose(), right.as_slice())) - expected).amax() < 1e-12
            );
        }
    }

    #[test]
    fn the_other_kernels_agree_with_nalgebra_at_every_size() {
        for (rows, inner, _) in sizes() {
            let left = scrambled(rows, inner);
            let covariance = &left * left.transpose() + Matrix::identity(rows, rows);
            let point = left.column(0);
            let whitener = Whitener::new(covariance.clone());
            let root = Cholesky::new(covariance.clone());
            let precision = covariance.clone().try_inverse().unwrap();
            assert!((whitener.half_log_det - 0.5 * covariance.determinant().ln()).abs() < 1e-10);
            assert!((whitener.precision() - &precision).amax() < 1e-10);
            assert!((&root.lower - covariance.clone().cholesky().unwrap().l()).amax() < 1e-10);
            assert!((root.squared_distance(point.as_slice().to_vec()) - (precision * point).dot(&point)).abs() < 1e-10);

            let places = Vec::from_iter((0..rows).step_by(2));
            let slope = scrambled(inner, places.len());
            let mut whole = Matrix::zeros(inner, rows);
            places.iter().enumerate().for_each(|(k, &place)| whole.set_column(place, &slope.column(k)));
            let (mut cross, spread) = sandwich(&slope, &places, &covariance);
            assert!((spread - &whole * &covariance * whole.transpose()).amax() < 1e-10);
            add_outer(&mut cross, 0.5, column(&slope, 0), point.as_slice());
            assert!((cross - whole * covariance - 0.5 * slope.column(0) * point.transpose()).amax() < 1e-10);
        }
    }

    #[test]
    fn a_singular_covariance_gives_no_nan() {
        for covariance in [Matrix::zeros(3, 3), Matrix::repeat(3, 3, 1.0)] {
            assert!(Whitener::new(covariance).precision().iter().all(|value| value.is_finite()));
        }
    }
}
