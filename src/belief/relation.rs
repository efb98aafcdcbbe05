//! One description of healthy summaries: `weights × features − centre` is Student-t noise of unit
//! scale, for the centre of one of the machine's operating modes.

use serde::{Deserialize, Serialize};

use crate::numeric::{Matrix, Whitener};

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
    /// It stands among an opening's relations for the chance that logging began late.
    pub began_late: bool,
}

impl Relation {
    /// The weights of `count` features from `first` on, column after column.
    pub fn columns(&self, first: usize, count: usize) -> &[f64] {
        let rows = self.weights.nrows();
        &self.weights.as_slice()[first * rows..(first + count) * rows]
    }

    /// The relation when some features are not known exactly.
    pub fn allowing_for(&self, flaws: &[Flawed]) -> Self {
        let rows = self.weights.nrows();
        let noise = Matrix::from_fn(rows, flaws.len(), |row, k| self.weights[(row, flaws[k].feature)] * flaws[k].error);
        let whitener = Whitener::new(Matrix::identity(rows, rows) + &noise * noise.transpose());
        let (mut weights, mut centres) =
            (&whitener.inverse_root * &self.weights, &whitener.inverse_root * &self.centres);
        for (feature, value) in flaws.iter().filter_map(|flaw| Some((flaw.feature, flaw.stand_in?))) {
            centres.column_iter_mut().for_each(|mut centre| centre.axpy(-value, &weights.column(feature), 1.0));
            weights.column_mut(feature).fill(0.0);
        }
        let log_volume = self.log_volume + whitener.log_volume;
        Self { weights, centres, log_mode_shares: self.log_mode_shares.clone(), log_volume, ..*self }
    }
}

/// A feature that is blurred by missed rows, or missing altogether.
pub struct Flawed {
    pub feature: usize,
    /// A standard error.
    pub error: f64,
    /// What a missing one is taken to be.
    pub stand_in: Option<f64>,
}
