//! Finds a machine's operating modes, by k-means on the channels' levels.

use crate::regress::cluster_means;
use undrift_core::numeric::{Matrix, Vector};

const ROUNDS: usize = 12;
/// The number of modes is `√episodes / SPARSENESS`.
const SPARSENESS: f64 = 1.6;

pub struct OperatingModes {
    /// A row per mode.
    centres: Matrix,
}

impl OperatingModes {
    pub fn single(channels: usize) -> Self {
        Self { centres: Matrix::zeros(1, channels) }
    }

    /// Adds one mode at a time, by splitting the widest along its first principal axis, so it needs no random start.
    pub fn find(levels: &Matrix) -> Self {
        let wanted = ((levels.nrows() as f64).sqrt() / SPARSENESS).round() as usize;
        let even = Vector::repeat(levels.nrows(), 1.0);
        let mut modes = Self::single(levels.ncols());
        let mut mode = vec![0; levels.nrows()];
        modes.centres = cluster_means(levels, &mode, &even);
        for new in 1..wanted {
            let apart = levels - modes.centres.select_rows(&mode);
            let members = |of: usize| (0..mode.len()).filter(|&row| mode[row] == of).collect::<Vec<_>>();
            let width = |of: usize| members(of).into_iter().map(|row| apart.row(row).norm()).sum::<f64>();
            let Some(widest) = (0..modes.centres.nrows()).max_by(|&a, &b| width(a).total_cmp(&width(b))) else { break };
            let rows = members(widest);
            let cloud = apart.select_rows(&rows);
            let mut side = cloud.column_sum();
            for _ in 0..ROUNDS {
                side = (&cloud * cloud.tr_mul(&side)).normalize();
            }
            rows.iter().zip(&side).filter(|(_, side)| **side > 0.0).for_each(|(&row, _)| mode[row] = modes.count());
            for _ in 0..if new + 1 == wanted { ROUNDS } else { 2 } {
                let mut used = mode.clone();
                used.sort_unstable();
                used.dedup();
                modes.centres = cluster_means(levels, &mode, &even).select_rows(&used);
                mode = modes.assign(levels);
            }
        }
        modes
    }

    pub fn count(&self) -> usize {
        self.centres.nrows()
    }

    /// The nearest mode of each row.
    pub fn assign(&self, levels: &Matrix) -> Vec<usize> {
        let sizes: Vec<f64> = self.centres.row_iter().map(|centre| centre.norm_squared()).collect();
        let nearness = &self.centres * levels.transpose();
        let nearest = |row: usize| {
            let distance = |mode: usize| sizes[mode] - 2.0 * nearness[(mode, row)];
            (0..sizes.len()).min_by(|&a, &b| distance(a).total_cmp(&distance(b))).unwrap_or(0)
        };
        (0..levels.nrows()).map(nearest).collect()
    }
}
