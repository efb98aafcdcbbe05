//! Fits one channel's step as a sum of splines, by forward selection and backward elimination.
//!
//! The loss is Geman and McClure's, `u / (1 + u)` with `u = (error / 3 scale)²`, so contacts and other failures do not
//! bend the fit. Its weights are Cauchy's, so that a region in which all steps are missed can still be learned.

use undrift_core::numeric::kernels::{Whitener, dots};
use undrift_core::numeric::{Matrix, Vector, quantile};
use undrift_core::observation::dynamics::splines::{Corner, KnotSpan, MOST_AXES, SplineAxis, SplineTerm, corners};

/// The knots of each column's straight, coarse and fine axis.
const KNOTS: [usize; 3] = [2, 9, 48];
const STRAIGHT: usize = 0;
const COARSE: usize = 1;
const FINE: usize = 2;
const MOST_ADDED: usize = 10;
/// A product also fits what a sum would, but less surely. So its gain counts only by this share.
const PRODUCT_SHARE: f64 = 0.5;
/// Products are tried among this many columns: those that explain most by themselves.
const MOST_PAIRED: usize = 8;
/// A term must lower the loss by this much for each of its values, which is the BIC's penalty, and for each row.
const FOR_EACH_VALUE: f64 = 1.1;
const FOR_EACH_ROW: f64 = 0.001;
/// The penalty on a bend, in rows. It carries a spline straight across knots that have no rows.
const STIFFNESS: f64 = 0.003;
/// The scale is at least this share of the steps' size. A plant without noise would otherwise fail at any small error.
const FINEST: f64 = 0.02;

/// Every axis that a term may use, and where each row lies on them.
pub struct SplineBasis {
    pub axes: Vec<SplineAxis>,
    /// Row after row.
    spans: Vec<KnotSpan>,
}

impl SplineBasis {
    /// More knots go where the rows' `attention` is high, which finds a kink such as a speed limit.
    pub fn new(rows: &[&[f64]], attention: &[f64]) -> Self {
        let of_column = |column: usize| {
            let mut values = Vec::from_iter(
                rows.iter().zip(attention).map(|(row, &weight)| WeightedValue { value: row[column], weight }),
            );
            values.sort_by(|a, b| a.value.total_cmp(&b.value));
            KNOTS.map(|count| SplineAxis { column, knots: knots(&values, count) })
        };
        let axes = Vec::from_iter((0..rows[0].len()).flat_map(of_column));
        let spans = rows.iter().flat_map(|row| axes.iter().map(|axis| axis.span(row))).collect();
        Self { axes, spans }
    }

    fn rows(&self) -> impl Iterator<Item = &[KnotSpan]> {
        self.spans.chunks_exact(self.axes.len())
    }

    fn size(&self, axes: &[usize]) -> usize {
        axes.iter().map(|&axis| self.axes[axis].knots.len()).product()
    }

    /// Adds the penalty on the change of slope at each inner knot of a term whose values begin at `first`.
    fn stiffen(&self, axes: &[usize], first: usize, precision: &mut Matrix) {
        let mut stride = 1;
        for knots in axes.iter().map(|&axis| &self.axes[axis].knots) {
            for index in 0..self.size(axes) {
                let knot = index / stride % knots.len();
                if knot == 0 || knot + 1 == knots.len() {
                    continue;
                }
                let share = (knots[knot] - knots[knot - 1]) / (knots[knot + 1] - knots[knot - 1]);
                let bend = [(index - stride, 1.0 - share), (index, -1.0), (index + stride, share)];
                for (row, left) in bend {
                    for (column, right) in bend {
                        precision[(first + row, first + column)] += STIFFNESS * left * right;
                    }
                }
            }
            stride *= knots.len();
        }
    }

    /// The weighted normal equations of some terms, each given by its axes.
    fn equations(&self, shapes: &[Vec<usize>], targets: &[f64], weights: &[f64]) -> SplineEquations {
        let mut firsts = vec![0];
        shapes.iter().for_each(|axes| firsts.push(firsts[firsts.len() - 1] + self.size(axes)));
        let size = firsts[shapes.len()];
        let mut precision = Matrix::identity(size, size) * 1e-6;
        let mut pull = Vector::zeros(size);
        shapes.iter().zip(&firsts).for_each(|(axes, &first)| self.stiffen(axes, first, &mut precision));
        let mut features: Vec<Corner> = Vec::new();
        for ((spans, target), weight) in self.rows().zip(targets).zip(weights) {
            features.clear();
            for (axes, first) in shapes.iter().zip(&firsts) {
                features.extend(corners(axes, spans, None).map(|one| Corner { index: first + one.index, ..one }));
            }
            // The indices rise, so this fills the lower triangle, which is all that the solution reads.
            for (at, feature) in features.iter().enumerate() {
                let weighted = weight * feature.weight;
                pull[feature.index] += weighted * target;
                let column = &mut precision.as_mut_slice()[feature.index * size..][..size];
                features[at..].iter().for_each(|other| column[other.index] += weighted * other.weight);
            }
        }
        SplineEquations { precision, pull, firsts }
    }
}

struct WeightedValue {
    value: f64,
    weight: f64,
}

/// Knots at equal steps of a measure that is half the values' weight and half their range. Ties may leave fewer.
fn knots(sorted: &[WeightedValue], count: usize) -> Vec<f64> {
    let low = sorted[0].value;
    let range = (sorted[sorted.len() - 1].value - low).max(1e-6);
    let total: f64 = sorted.iter().map(|one| one.weight).sum();
    let mut below = 0.0;
    let mut knots = vec![low];
    let mut step = 1;
    for &WeightedValue { value, weight } in sorted {
        below += weight / total;
        let level = 0.5 * (below + (value - low) / range) * (count - 1) as f64;
        let is_apart = (value - knots[knots.len() - 1]).min(low + range - value) > 0.05 * range / count as f64;
        if level >= step as f64 && is_apart {
            knots.push(value);
            step = level as usize + 1;
        }
    }
    knots.push(low + range);
    knots
}

struct SplineEquations {
    precision: Matrix,
    pull: Vector,
    /// Where each term's values begin, and then their count.
    firsts: Vec<usize>,
}

impl SplineEquations {
    /// The values of the `kept` terms, when the others are left out.
    fn solve(&self, kept: &[usize]) -> Vec<Vec<f64>> {
        let entries = Vec::from_iter(kept.iter().flat_map(|&term| self.firsts[term]..self.firsts[term + 1]));
        if entries.is_empty() {
            return Vec::new();
        }
        let root = Whitener::new(self.precision.select_rows(&entries).select_columns(&entries)).inverse_root;
        let mut values = dots(&root, (&root * self.pull.select_rows(&entries)).as_slice()).into_iter();
        kept.iter().map(|&term| values.by_ref().take(self.firsts[term + 1] - self.firsts[term]).collect()).collect()
    }
}

/// One channel's terms, and what they leave.
pub struct ChannelFit<'a> {
    basis: &'a SplineBasis,
    channel: usize,
    steps: Vec<f64>,
    pub terms: Vec<SplineTerm>,
    pub errors: Vec<f64>,
    /// A robust standard deviation of the errors.
    pub scale: f64,
    finest: f64,
}

fn size_at(values: &[f64], share: f64) -> f64 {
    quantile(&mut Vec::from_iter(values.iter().map(|value| value.abs())), share).unwrap_or(0.0)
}

impl<'a> ChannelFit<'a> {
    /// Fits the channel's `steps` to the rows of the basis, using only these columns.
    pub fn new(basis: &'a SplineBasis, channel: usize, steps: Vec<f64>, columns: &[usize]) -> Self {
        let finest = (FINEST * size_at(&steps, 0.9) / 1.645).max(1e-6);
        let mut fit = Self { basis, channel, errors: steps.clone(), steps, terms: Vec::new(), scale: 0.0, finest };
        fit.rescale();
        let mut shapes = Vec::from_iter(columns.iter().map(|&column| vec![axis(column, STRAIGHT)]));
        fit.refit(&shapes, 4);
        for _ in 0..MOST_ADDED {
            let Some(best) = fit.best_addition(columns) else { break };
            shapes.push(best);
            fit.refit(&shapes, 2);
        }
        fit.eliminate(shapes);
        fit
    }

    fn rescale(&mut self) {
        self.scale = (1.483 * size_at(&self.errors, 0.5)).hypot(self.finest);
    }

    pub fn weights(&self, errors: &[f64]) -> Vec<f64> {
        errors.iter().map(|error| (1.0 + (error / (3.0 * self.scale)).powi(2)).recip()).collect()
    }

    fn loss(&self, errors: &[f64]) -> f64 {
        self.weights(errors).iter().map(|weight| 1.0 - weight).sum()
    }

    fn price(&self, axes: &[usize]) -> f64 {
        FOR_EACH_VALUE * (self.basis.size(axes) - 1) as f64 + FOR_EACH_ROW * self.steps.len() as f64
    }

    fn terms_of(&self, shapes: &[Vec<usize>], equations: &SplineEquations, kept: &[usize]) -> Vec<SplineTerm> {
        let term = |(&at, values): (&usize, _)| SplineTerm { channel: self.channel, axes: shapes[at].clone(), values };
        kept.iter().zip(equations.solve(kept)).map(term).collect()
    }

    fn left_by(&self, terms: &[SplineTerm], targets: &[f64]) -> Vec<f64> {
        let left = |(spans, target): (_, &f64)| target - terms.iter().map(|term| term.at(spans, None)).sum::<f64>();
        self.basis.rows().zip(targets).map(left).collect()
    }

    fn refit(&mut self, shapes: &[Vec<usize>], rounds: usize) {
        for _ in 0..rounds {
            undrift_runtime::interrupt::check();
            let equations = self.basis.equations(shapes, &self.steps, &self.weights(&self.errors));
            self.terms = self.terms_of(shapes, &equations, &Vec::from_iter(0..shapes.len()));
            self.errors = self.left_by(&self.terms, &self.steps);
            self.rescale();
        }
    }

    /// The axes of the term that would explain most of the errors, if any is worth its price.
    fn best_addition(&self, columns: &[usize]) -> Option<Vec<usize>> {
        let weights = self.weights(&self.errors);
        let loss = self.loss(&self.errors);
        let scored = |axes: Vec<usize>| {
            let shapes = [axes];
            let term = self.terms_of(&shapes, &self.basis.equations(&shapes, &self.errors, &weights), &[0]);
            let [axes] = shapes;
            (loss - self.loss(&self.left_by(&term, &self.errors)) - self.price(&axes), axes)
        };
        let singles = columns.iter().flat_map(|&column| [COARSE, FINE].map(|kind| vec![axis(column, kind)]));
        let mut tried = Vec::from_iter(singles.map(scored));
        tried.sort_by(|a, b| b.0.total_cmp(&a.0));
        let coarse = tried.iter().map(|(_, axes)| axes[0]).filter(|axis| axis % KNOTS.len() == COARSE);
        let paired = Vec::from_iter(coarse.map(|axis| axis / KNOTS.len()).take(MOST_PAIRED));
        let mut products = Vec::new();
        for (rank, &first) in paired.iter().enumerate() {
            for &second in &paired[..rank] {
                let kinds = [[STRAIGHT, STRAIGHT], [COARSE, COARSE], [FINE, STRAIGHT], [STRAIGHT, FINE]];
                products.extend(kinds.map(|kinds| vec![axis(first, kinds[0]), axis(second, kinds[1])]));
            }
            let lacks = |term: &&SplineTerm| term.axes.iter().all(|axis| axis / KNOTS.len() != first);
            let pairs = self.terms.iter().filter(|term| term.axes.len() == MOST_AXES - 1).filter(lacks);
            products.extend(pairs.map(|term| [&term.axes[..], &[axis(first, STRAIGHT)]].concat()));
        }
        tried.extend(products.into_iter().map(scored).map(|(gain, axes)| (PRODUCT_SHARE * gain, axes)));
        tried.retain(|(gain, axes)| *gain > 0.0 && self.terms.iter().all(|term| term.axes != *axes));
        tried.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, axes)| axes)
    }

    /// Drops each term that is not worth its price while the others are refitted.
    fn eliminate(&mut self, shapes: Vec<Vec<usize>>) {
        let equations = self.basis.equations(&shapes, &self.steps, &self.weights(&self.errors));
        let loss_of = |kept: &[usize]| self.loss(&self.left_by(&self.terms_of(&shapes, &equations, kept), &self.steps));
        let mut kept = Vec::from_iter(0..shapes.len());
        let mut loss = loss_of(&kept);
        for (term, axes) in shapes.iter().enumerate() {
            let others = Vec::from_iter(kept.iter().copied().filter(|&other| other != term));
            let without = loss_of(&others);
            if without - loss < self.price(axes) {
                (kept, loss) = (others, without);
            }
        }
        self.refit(&Vec::from_iter(kept.iter().map(|&term| shapes[term].clone())), 2);
    }
}

fn axis(column: usize, kind: usize) -> usize {
    column * KNOTS.len() + kind
}
