//! The sufficient statistics of an autoregression.

use serde::{Deserialize, Serialize};

use crate::numeric::Matrix;
use crate::packed::symmetric;

/// `Σ weight × E[z zᵀ]`, where `z` is a drift (each bias, then each log gain), the drifts of the
/// episodes before it from the latest back, and a one. Empty while nothing has been seen.
///
/// Expectations hold the posterior's uncertainty as well as its mean. A fit to the means alone
/// would confirm itself, since they were pulled toward the last forecast.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct VarMoments(pub Matrix);

impl VarMoments {
    pub fn size(channels: usize, order: usize) -> usize {
        2 * channels * (order + 1) + 1
    }

    /// How many steps it rests on.
    pub fn steps(&self) -> f64 {
        self.0.as_slice().last().copied().unwrap_or(0.0)
    }

    pub fn add(&mut self, weight: f64, other: &Matrix) {
        if self.0.is_empty() {
            self.0 = weight * other;
        } else if !other.is_empty() {
            self.0 += weight * other;
        }
    }

    /// The lower triangle, column by column.
    pub fn packed(&self) -> impl Iterator<Item = f64> + '_ {
        (0..self.0.ncols()).flat_map(move |column| (column..self.0.nrows()).map(move |row| self.0[(row, column)]))
    }

    /// Empty unless `packed` is of this size.
    pub fn unpack(packed: &[f64], size: usize) -> Self {
        if packed.len() != size * (size + 1) / 2 {
            return Self::default();
        }
        Self(symmetric(packed, size))
    }
}
