//! A forecast that the user made.

use serde::{Deserialize, Serialize};

use crate::numeric::{Matrix, Vector};

/// A Gaussian over the drift of some channels in one episode, in sigmas.
#[derive(Clone, Serialize, Deserialize)]
pub struct Supplied {
    /// Places among the model's channels.
    pub channels: Vec<usize>,
    /// Over each of those channels' bias, and then each one's log gain.
    pub mean: Vector,
    /// Positive semidefinite.
    pub covariance: Matrix,
}
