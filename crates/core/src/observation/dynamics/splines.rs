//! The expected step of each channel, as a sum of tensor-product linear splines in one to three columns.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

pub const MOST_AXES: usize = 3;

#[derive(Clone, Serialize, Deserialize)]
pub struct StepModel {
    pub axes: Vec<SplineAxis>,
    pub terms: Vec<SplineTerm>,
}

/// At least two rising knots along one column. A spline goes on in a straight line beyond the outer ones.
#[derive(Clone, Serialize, Deserialize)]
pub struct SplineAxis {
    pub column: usize,
    pub knots: Vec<f64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SplineTerm {
    /// The channel to whose step it adds.
    pub channel: usize,
    /// Indices into [`StepModel::axes`].
    pub axes: Vec<usize>,
    /// Its value at each combination of knots. The first axis varies fastest.
    pub values: Vec<f64>,
}

/// Where a value lies on an axis: `share` of the way from knot `lower` to the next, which is `width` further.
#[derive(Clone, Copy)]
pub struct KnotSpan {
    lower: usize,
    knots: usize,
    share: f64,
    width: f64,
}

/// One of the values that a term interpolates between, and its weight.
#[derive(Clone, Copy)]
pub struct Corner {
    pub index: usize,
    pub weight: f64,
}

impl SplineAxis {
    pub fn span(&self, row: &[f64]) -> KnotSpan {
        let value = row[self.column];
        let knots = self.knots.len();
        let lower = self.knots.partition_point(|&knot| knot <= value).clamp(1, knots - 1) - 1;
        let width = self.knots[lower + 1] - self.knots[lower];
        KnotSpan { lower, knots, share: (value - self.knots[lower]) / width, width }
    }
}

/// The corners of a term with these `axes`. With `along`, the weights give its slope along that one of them.
#[inline(always)]
pub fn corners(axes: &[usize], spans: &[KnotSpan], along: Option<usize>) -> impl Iterator<Item = Corner> {
    (0..1usize << axes.len()).map(move |sides| {
        let mut corner = Corner { index: 0, weight: 1.0 };
        let mut stride = 1;
        for (bit, &axis) in axes.iter().enumerate() {
            let KnotSpan { lower, knots, share, width } = spans[axis];
            let side = sides >> bit & 1;
            let weights = if along == Some(axis) { [-1.0 / width, 1.0 / width] } else { [1.0 - share, share] };
            corner.index += stride * (lower + side);
            corner.weight *= weights[side];
            stride *= knots;
        }
        corner
    })
}

impl SplineTerm {
    #[inline(always)]
    pub fn at(&self, spans: &[KnotSpan], along: Option<usize>) -> f64 {
        corners(&self.axes, spans, along).map(|corner| corner.weight * self.values[corner.index]).sum()
    }
}

impl StepModel {
    /// Adds the expected steps from this row to `steps`. Unless `slopes` is empty, adds their derivatives to it: those
    /// of all channels by the first column, then by the second, and so on.
    pub fn predict(&self, row: &[f64], steps: &mut [f64], slopes: &mut [f64]) {
        let spans: SmallVec<[KnotSpan; 32]> = self.axes.iter().map(|axis| axis.span(row)).collect();
        for term in &self.terms {
            steps[term.channel] += term.at(&spans, None);
            if !slopes.is_empty() {
                for &axis in &term.axes {
                    slopes[self.axes[axis].column * steps.len() + term.channel] += term.at(&spans, Some(axis));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_product_and_its_slopes_are_exact_within_the_knots_and_beyond() {
        let axes = vec![
            SplineAxis { column: 0, knots: vec![-1.0, 0.5, 2.0] },
            SplineAxis { column: 1, knots: vec![0.0, 4.0] },
        ];
        let values = vec![0.0, 0.0, 0.0, -4.0, 2.0, 8.0];
        let model = StepModel { axes, terms: vec![SplineTerm { channel: 0, axes: vec![0, 1], values }] };
        for [a, b] in [[0.25, 1.0], [1.0, 3.0], [-5.0, 9.0]] {
            let (mut step, mut slopes) = ([0.0], [0.0; 2]);
            model.predict(&[a, b], &mut step, &mut slopes);
            assert!((step[0] - a * b).abs() + (slopes[0] - b).abs() + (slopes[1] - a).abs() < 1e-12);
        }
    }
}
