//! A forecast that the user made.

use serde::{Deserialize, Serialize};

use crate::numeric::{Matrix, Vector};

/// A Gaussian over the drift of some channels in one episode, in sigmas.
#[derive(Clone, Serialize, Deserialize)]
pub struct SuppliedForecast {
    /// Places among the model's channels.
    pub channels: Vec<usize>,
    /// Over each of those channels' bias, and then each one's log gain.
    pub mean: Vector,
    /// Positive semidefinite.
    pub covariance: Matrix,
}

impl SuppliedForecast {
    /// The marginal forecast of those channels that are among `members`, renumbered by their places there.
    pub fn within(&self, members: &[usize]) -> Option<Self> {
        let place = |(at, channel): (usize, &usize)| Some((at, members.iter().position(|member| member == channel)?));
        let (kept, channels): (Vec<usize>, Vec<usize>) = self.channels.iter().enumerate().filter_map(place).unzip();
        let both: Vec<usize> = kept.iter().copied().chain(kept.iter().map(|at| self.channels.len() + at)).collect();
        let covariance = self.covariance.select_rows(&both).select_columns(&both);
        (!channels.is_empty()).then(|| Self { channels, mean: self.mean.select_rows(&both), covariance })
    }
}
