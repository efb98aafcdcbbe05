//! The distribution that particles start from: `(1 − safety) × expected`, within its conformal set, `+ safety × broad`.

use rand::RngExt;
use rand_distr::StandardNormal;
use serde::{Deserialize, Serialize};

use crate::calibration::FRESH_SIZE;
use crate::forecast::conformal::MvNormal;
use crate::numeric::kernels::{Whitener, product};
use crate::numeric::{Matrix, Random, Vector};

/// The standard deviation of a log gain that is known to be zero.
const PINNED: f64 = 1e-3;
/// The number of draws that estimate the mass inside the conformal set.
const TRIES: usize = 256;

#[derive(Clone, Serialize, Deserialize)]
pub struct FactoredNormal {
    pub mean: Vector,
    root: Matrix,
    inverse_root: Matrix,
    half_log_det: f64,
}

impl FactoredNormal {
    pub fn new(normal: &MvNormal) -> Self {
        let Whitener { inverse_root, half_log_det } = Whitener::new(normal.padded());
        Self { mean: normal.mean.clone(), root: normal.padded() * inverse_root.transpose(), inverse_root, half_log_det }
    }

    pub fn draw(&self, random: &mut Random) -> Vector {
        &self.mean + self.draw_apart(random)
    }

    /// A draw less the mean.
    pub fn draw_apart(&self, random: &mut Random) -> Vector {
        &self.root * Vector::from_fn(self.mean.len(), |_, _| random.sample(StandardNormal))
    }

    /// Each column's squared distance from the mean.
    fn distances(&self, points: &Matrix) -> Vec<f64> {
        let apart = Matrix::from_fn(points.nrows(), points.ncols(), |axis, at| points[(axis, at)] - self.mean[axis]);
        product(&self.inverse_root, &apart).column_iter().map(|column| column.norm_squared()).collect()
    }

    /// The log density of each column, less a constant of the dimension.
    pub fn log_densities(&self, points: &Matrix) -> Vec<f64> {
        self.distances(points).into_iter().map(|distance| -0.5 * distance - self.half_log_det).collect()
    }
}

/// The standard deviations of a fresh calibration.
pub fn fresh_sizes(free_gain: &[bool]) -> Vector {
    let gains = free_gain.iter().map(|&is_free| if is_free { FRESH_SIZE.log_gain } else { PINNED });
    Vector::from_iterator(2 * free_gain.len(), free_gain.iter().map(|_| FRESH_SIZE.bias).chain(gains))
}

/// The distribution of a redraw, moved to this mean.
pub fn fresh(mean: Vector, free_gain: &[bool]) -> MvNormal {
    MvNormal { mean, covariance: Matrix::from_diagonal(&fresh_sizes(free_gain).map(|size| size * size)) }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct InitialProposal {
    pub expected: FactoredNormal,
    pub broad: FactoredNormal,
    safety: f64,
    set: Option<ConformalSet>,
}

#[derive(Clone, Serialize, Deserialize)]
struct ConformalSet {
    forecast: FactoredNormal,
    radius: f64,
    /// The share of the expected distribution that lies inside.
    mass: f64,
}

impl InitialProposal {
    /// `safety` is the broad distribution's weight.
    pub fn new(expected: &MvNormal, broad: &MvNormal, safety: f64) -> Self {
        Self { expected: FactoredNormal::new(expected), broad: FactoredNormal::new(broad), safety, set: None }
    }

    /// Truncates the expected distribution to a conformal set, unless that would leave almost nothing of it.
    pub fn within(self, forecast: &MvNormal, radius: f64, random: &mut Random) -> Self {
        let forecast = FactoredNormal::new(forecast);
        let draws = Matrix::from_columns(&(0..TRIES).map(|_| self.expected.draw(random)).collect::<Vec<_>>());
        let inside = forecast.distances(&draws).iter().filter(|&&distance| distance <= radius * radius).count();
        let set = ConformalSet { forecast, radius, mass: inside as f64 / TRIES as f64 };
        Self { set: (inside > 0).then_some(set), ..self }
    }

    fn inside(&self, points: &Matrix) -> Vec<bool> {
        let Some(ConformalSet { forecast, radius, .. }) = &self.set else { return vec![true; points.ncols()] };
        forecast.distances(points).into_iter().map(|distance| distance <= radius * radius).collect()
    }

    pub fn draw(&self, random: &mut Random) -> Vector {
        if random.random::<f64>() < self.safety {
            return self.broad.draw(random);
        }
        let is_inside =
            |point: &Vector| self.set.is_none() || self.inside(&Matrix::from_columns(std::slice::from_ref(point)))[0];
        let found = (0..8 * TRIES).map(|_| self.expected.draw(random)).find(is_inside);
        found.unwrap_or_else(|| self.expected.mean.clone())
    }

    pub fn log_densities(&self, points: &Matrix) -> Vec<f64> {
        let log_share = ((1.0 - self.safety) / self.set.as_ref().map_or(1.0, |set| set.mass)).ln();
        let mixed = |((expected, broad), inside): ((f64, f64), bool)| {
            let (expected, broad) = (expected + log_share + f64::from(inside).ln(), broad + self.safety.ln());
            let top = expected.max(broad);
            if top.is_finite() { top + (-(expected - broad).abs()).exp().ln_1p() } else { f64::NEG_INFINITY }
        };
        let both = self.expected.log_densities(points).into_iter().zip(self.broad.log_densities(points));
        both.zip(self.inside(points)).map(mixed).collect()
    }
}
