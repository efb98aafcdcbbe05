//! Finds the matrix that unmixes a device's channels: `true = matrix × observed`, about the reference's mean.
//!
//! Under the [coupling](Coupling), a row's negative log likelihood is a quadratic in the matrix, less
//! the logarithm of its determinant. Offsets drop out with the mean. Every channel's own gain is free
//! in every fit, so that ordinary drift is no evidence of mixing.

use crate::numeric::kernels::Whitener;
use crate::numeric::{Matrix, Vector};
use crate::observation::coupling::{Coupling, MixingTerm, ROWS, RowScatter};

/// The prior standard deviation of an entry off the diagonal. It holds at zero what the rows do not excite.
const OFF_DIAGONAL: f64 = 0.5;
const NEWTON_STEPS: usize = 30;
/// A fit ends when a step gains less than this for each row.
const SETTLED: f64 = 1e-6;
const PROJECTIONS: usize = 50;

/// The cost of a row is `½ xᵀ quadratic x + linearᵀ x − log |det|`, for the matrix's entries `x` by columns.
pub struct UnmixingProblem<'a> {
    coupling: &'a Coupling,
    quadratic: Matrix,
    linear: Vector,
    /// The cost under a distribution that is fitted to these very rows, which no matrix can beat.
    least: f64,
}

#[derive(Clone)]
pub struct Unmixing {
    pub matrix: Matrix,
    pub parts: Vec<MixingTerm>,
    pub cost: f64,
}

impl<'a> UnmixingProblem<'a> {
    pub fn new(coupling: &'a Coupling, scatter: &RowScatter) -> Self {
        let size = coupling.channels;
        let width = coupling.columns.len();
        let covariance = scatter.covariance();
        let of_channels = |back: usize| coupling.weights.columns(back * width, size);
        let mut of_inputs = coupling.weights.clone();
        (0..ROWS).for_each(|back| of_inputs.columns_mut(back * width, size).fill(0.0));
        let (mut quadratic, mut linear) = (Matrix::zeros(size * size, size * size), Matrix::zeros(size, size));
        for back in 0..ROWS {
            linear += of_channels(back).tr_mul(&of_inputs) * covariance.columns(back * width, size);
            for other in 0..ROWS {
                let together = covariance.view((back * width, other * width), (size, size));
                quadratic += together.kronecker(&of_channels(back).tr_mul(&of_channels(other)));
            }
        }
        for at in (0..size * size).filter(|at| at % (size + 1) != 0) {
            quadratic[(at, at)] += (scatter.count * OFF_DIAGONAL * OFF_DIAGONAL).recip();
        }
        let half_log_det = Whitener::new(scatter.regress(size).1).half_log_det;
        // The costs leave out two terms that no matrix moves.
        let constant = 0.5 * (&of_inputs * covariance).dot(&of_inputs) - of_channels(0).determinant().abs().ln();
        let least = half_log_det + 0.5 * size as f64 - constant;
        Self { coupling, quadratic, linear: Vector::from_column_slice(linear.as_slice()), least }
    }

    /// How far the unmixed rows are from the reference's distribution. Noise, a stuck sensor or a changed process keep
    /// it large for any matrix.
    pub fn misfit(&self, unmixing: &Unmixing) -> f64 {
        unmixing.cost - self.least
    }

    fn cost(&self, matrix: &Matrix) -> f64 {
        let entries = Vector::from_column_slice(matrix.as_slice());
        (0.5 * &self.quadratic * &entries + &self.linear).dot(&entries) - matrix.determinant().abs().ln()
    }

    /// Newton's method with Levenberg's damping. `free` has a column for each direction in which the entries may move.
    fn descend(&self, mut matrix: Matrix, free: &Matrix, parts: &[MixingTerm]) -> Unmixing {
        let size = matrix.nrows();
        let mut cost = self.cost(&matrix);
        let mut damping = 0.1;
        let pulls = free.transpose() * &self.quadratic;
        let ways = free.ncols();
        let bends = &pulls * free;
        let constant = free.tr_mul(&self.linear);
        let square = |entries: &[f64]| Matrix::from_column_slice(size, size, entries);
        for _ in 0..NEWTON_STEPS {
            let Some(inverse) = matrix.clone().try_inverse() else { break };
            let turns: Vec<Matrix> =
                free.as_slice().chunks_exact(size * size).map(|way| &inverse * square(way)).collect();
            let flat = |of: fn(&Matrix) -> Matrix| {
                let entries = turns.iter().flat_map(|turn| Vec::from(of(turn).data));
                Matrix::from_iterator(size * size, ways, entries)
            };
            let gradient = &pulls * Vector::from_column_slice(matrix.as_slice()) + &constant
                - Vector::from_fn(ways, |way, _| turns[way].trace());
            let curvature = &bends
                + flat(Matrix::transpose).transpose() * flat(Matrix::clone)
                + Matrix::identity(ways, ways) * damping;
            let next = curvature.cholesky().map(|factor| &matrix - square((free * factor.solve(&gradient)).as_slice()));
            // A long step could cross a singular matrix, and so reverse a channel that is not reversible.
            let next = next.filter(|next| (next * &inverse).symmetric_part().cholesky().is_some());
            match next.map(|next| (self.cost(&next), next)).filter(|(lower, _)| *lower <= cost) {
                Some((lower, next)) if cost - lower < SETTLED => {
                    return Unmixing { matrix: next, parts: parts.to_vec(), cost: lower };
                }
                Some((lower, next)) => (matrix, cost, damping) = (next, lower, 0.3 * damping),
                None => damping = 5.0 * damping + 0.01,
            }
        }
        Unmixing { matrix, parts: parts.to_vec(), cost }
    }

    /// The best that scaling each of this matrix's rows can do.
    pub fn rescaled(&self, matrix: &Matrix, parts: &[MixingTerm]) -> Unmixing {
        let size = matrix.nrows();
        let free = Matrix::from_fn(size * size, size, |at, row| matrix[at] * f64::from(at % size == row));
        self.descend(matrix.clone(), &free, parts)
    }

    /// The best matrix that has these parts, from this start.
    pub fn fit(&self, parts: &[MixingTerm], start: &Matrix) -> Unmixing {
        let size = self.coupling.channels;
        let in_block = |at: usize| {
            let (row, column) = (at % size, at / size);
            let holds = |places: &[usize]| places.contains(&row) && places.contains(&column);
            row == column || parts.iter().any(|part| matches!(part, MixingTerm::Block(places) if holds(places)))
        };
        let rank =
            parts.iter().find_map(|part| if let MixingTerm::CrossTalk { rank } = part { Some(*rank) } else { None });
        let open: Vec<usize> = (0..size * size).filter(|&at| rank.is_some() || in_block(at)).collect();
        let free = Matrix::from_fn(size * size, open.len(), |at, way| f64::from(at == open[way]));
        let fitted = self.descend(start.clone(), &free, parts);
        let Some(rank) = rank else { return fitted };
        self.rescaled(&with_low_rank(&fitted.matrix, rank, in_block), parts)
    }

    /// The best of the fits that have one part more than `so_far`.
    pub fn extended(&self, so_far: &Unmixing) -> Option<Unmixing> {
        let with = |part: &MixingTerm| {
            let mut start = so_far.matrix.clone();
            if let MixingTerm::Reversal(place) = part {
                start.column_mut(*place).neg_mut();
            }
            self.fit(&[so_far.parts.as_slice(), std::slice::from_ref(part)].concat(), &start)
        };
        let fits = self.coupling.parts.iter().filter(|part| !so_far.parts.contains(part)).map(with);
        fits.filter(|fit| fit.cost.is_finite()).min_by(|a, b| a.cost.total_cmp(&b.cost))
    }

    pub fn plain(&self) -> Unmixing {
        self.fit(&[], &Matrix::identity(self.coupling.channels, self.coupling.channels))
    }

    /// Adds parts while one gains more than `bar`.
    pub fn select(&self, bar: f64) -> Unmixing {
        let mut best = self.plain();
        while let Some(better) = self.extended(&best).filter(|better| better.cost < best.cost - bar) {
            best = better;
        }
        best
    }
}

/// The nearest matrix whose entries, other than the `kept` ones, are those of one of this rank.
fn with_low_rank(matrix: &Matrix, rank: usize, kept: impl Fn(usize) -> bool) -> Matrix {
    let size = matrix.nrows();
    let merged = |on_kept: &Matrix, elsewhere: &Matrix| {
        elsewhere.map_with_location(
            |row, column, value| if kept(row + column * size) { on_kept[(row, column)] } else { value },
        )
    };
    let mut low = Matrix::zeros(size, size);
    for _ in 0..PROJECTIONS {
        let Some(mut svd) = merged(&low, matrix).try_svd(true, true, 1e-12, 1000) else { break };
        svd.singular_values.iter_mut().skip(rank).for_each(|value| *value = 0.0);
        low = svd.recompose().unwrap_or(low);
    }
    merged(matrix, &low)
}
