//! One description of healthy summaries: `weights × features − centre` is Student-t noise of unit
//! scale, for the centre of one of the machine's operating modes.

use serde::{Deserialize, Serialize};

use crate::numeric::{Matrix, Vector, Whitener};

#[derive(Clone, Serialize, Deserialize)]
pub struct Relation {
    /// Two rows per channel, mixed so that their errors are uncorrelated.
    pub weights: Matrix,
    /// A column per operating mode.
    pub centres: Matrix,
    pub log_mode_shares: Vec<f64>,
    /// Half the log determinant of the errors' scatter before they were whitened.
    pub log_volume: f64,
    pub degrees_of_freedom: f64,
    /// The prior weight among the stage's relations.
    pub chance: f64,
    /// Whether the weights use the device's memories.
    pub remembers: bool,
}

impl Relation {
    /// The weights of `count` features from `first` on, column after column.
    pub fn columns(&self, first: usize, count: usize) -> &[f64] {
        let rows = self.weights.nrows();
        &self.weights.as_slice()[first * rows..(first + count) * rows]
    }

    /// The relation when some features are missing: each becomes noise with its reference mean
    /// and deviation.
    pub fn without(&self, missing: &[usize], usual: &Vector, spread: &Vector) -> Self {
        let mut noise = self.weights.select_columns(missing);
        let stand_in = &noise * usual.select_rows(missing);
        for (mut column, &feature) in noise.column_iter_mut().zip(missing) {
            column *= spread[feature];
        }
        let rows = noise.nrows();
        let whitener = Whitener::new(Matrix::identity(rows, rows) + &noise * noise.transpose());
        let (mut weights, mut centres) = (&whitener.inverse_root * &self.weights, self.centres.clone());
        missing.iter().for_each(|&feature| weights.column_mut(feature).fill(0.0));
        centres.column_iter_mut().for_each(|mut centre| centre -= &stand_in);
        Self {
            weights,
            centres: &whitener.inverse_root * centres,
            log_mode_shares: self.log_mode_shares.clone(),
            log_volume: self.log_volume + whitener.log_volume,
            ..*self
        }
    }
}
