//! For sensors that may do more than scale and shift: a linear Gaussian model of each row given the two before.
//!
//! It exists only if the user declares a matrix, a reversible sign or a saturation. Those show in how single rows
//! follow one another, which the summary statistics do not keep.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::numeric::kernels::Whitener;
use crate::numeric::{Matrix, Vector};

/// A row and those before it.
pub const ROWS: usize = 3;
/// No row is predicted better than this, in sigmas.
const FINEST: f64 = 0.01;

/// For `train`: the ways in which the channels' gains may be related, instead of each drifting by itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GainSettings {
    /// All channels have one gain, as when they share a reference voltage.
    pub shared: bool,
    /// Sets of channels that may mix by any matrix, such as the axes of a sensor that is mounted askew.
    pub blocks: Vec<Vec<String>>,
    /// The rank of the cross-talk that may arise among all channels; 0 for none.
    pub cross_talk: usize,
}

/// One way in which the sensors may be mixed. Channels are given by their places in the coupling.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum MixingTerm {
    Reversal(usize),
    Block(Vec<usize>),
    CrossTalk { rank: usize },
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Coupling {
    /// The channels that it covers, then the inputs.
    pub columns: Vec<usize>,
    pub channels: usize,
    /// The reference's mean and sigma of each of those columns.
    pub mean: Vec<f64>,
    pub sigma: Vec<f64>,
    /// `weights × rows − centre` is standard normal, for the latest rows in sigmas, the latest first.
    pub weights: Matrix,
    pub centre: Vector,
    /// A larger step of a column is a spike, in sigmas.
    pub step_limit: Vec<f64>,
    /// The readings at which each channel saturates, in its own units.
    pub limits: Vec<[f64; 2]>,
    pub parts: Vec<MixingTerm>,
    /// By rising length.
    pub bars: Vec<AcceptanceThreshold>,
}

/// The thresholds for accepting a matrix after this many rows. Both are in log likelihood per row.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct AcceptanceThreshold {
    pub rows: usize,
    /// What each of its parts must gain.
    pub gain: f64,
    /// The most by which it may fall short of a model that is fitted to those rows.
    pub misfit: f64,
}

impl Coupling {
    pub fn scaled(&self, row: &[f64]) -> Vec<f64> {
        let of = |(place, &column): (usize, &usize)| (row[column] - self.mean[place]) / self.sigma[place];
        self.columns.iter().enumerate().map(of).collect()
    }

    /// Whether one of the model's channels was declared reversible, and the readings at which it saturates.
    pub fn declared(&self, channel: usize) -> Option<(bool, [f64; 2])> {
        let place = self.columns[..self.channels].iter().position(|&column| column == channel)?;
        Some((self.parts.contains(&MixingTerm::Reversal(place)), self.limits[place]))
    }

    /// Which way a channel's reading is saturated: one at the top, minus one at the bottom.
    pub fn saturation(&self, place: usize, row: &[f64]) -> Option<f64> {
        let reading = row[self.columns[place]];
        let [low, high] = self.limits[place];
        // A limit such as 0.1 is not quite that number in a float32 column.
        let slack = 1e-7 * reading.abs();
        let side = f64::from(reading + slack >= high) - f64::from(reading - slack <= low);
        (reading.is_finite() && side != 0.0).then_some(side)
    }
}

/// The latest rows, in sigmas.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RecentRows(Vec<f64>);

impl RecentRows {
    /// A row with a hole or a spike empties them. Returns them all, the latest first, if they are enough.
    pub fn push(&mut self, scaled: &[f64], step_limit: &[f64]) -> Option<&[f64]> {
        let jumps =
            scaled.iter().zip(&self.0).zip(step_limit).any(|((now, before), limit)| (now - before).abs() > *limit);
        if jumps || !scaled.iter().all(|value| value.abs() < super::screen::WILDEST) {
            self.clear();
            return None;
        }
        self.0.truncate((ROWS - 1) * scaled.len());
        self.0.splice(0..0, scaled.iter().copied());
        (self.0.len() == ROWS * scaled.len()).then_some(&self.0)
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// This row and those before it, of which the oldest stands for any that are missing.
    pub fn with(&self, scaled: &[f64]) -> Vec<f64> {
        let rows: Vec<&[f64]> = [scaled].into_iter().chain(self.0.chunks_exact(scaled.len())).collect();
        (0..ROWS).flat_map(|back| rows[back.min(rows.len() - 1)]).copied().collect()
    }
}

/// The mean and the scatter of such rows.
#[derive(Clone, Serialize, Deserialize)]
pub struct RowScatter {
    pub count: f64,
    pub mean: Vector,
    pub products: Matrix,
}

impl RowScatter {
    pub fn new(columns: usize) -> Self {
        let size = ROWS * columns;
        Self { count: 0.0, mean: Vector::zeros(size), products: Matrix::zeros(size, size) }
    }

    pub fn add(&mut self, rows: &[f64]) {
        self.count += 1.0;
        let apart = Vector::from_column_slice(rows) - &self.mean;
        self.mean.axpy(self.count.recip(), &apart, 1.0);
        self.products.ger(1.0 - self.count.recip(), &apart, &apart, 1.0);
    }

    pub fn covariance(&self) -> Matrix {
        &self.products / self.count + Matrix::identity(self.mean.len(), self.mean.len()) * FINEST * FINEST
    }

    /// The slopes of the first `channels` entries on the others, and the covariance of their errors.
    pub fn regress(&self, channels: usize) -> (Matrix, Matrix) {
        let covariance = self.covariance();
        let others = self.mean.len() - channels;
        let known = covariance.view((channels, channels), (others, others));
        let cross = covariance.view((0, channels), (channels, others));
        let slopes = cross * Whitener::new(known.into_owned()).precision();
        let errors = covariance.view((0, 0), (channels, channels)) - &slopes * cross.transpose();
        (slopes, errors)
    }

    /// Adds another episode's scatter to the share `kept` of this one. Means are not pooled, since offsets differ.
    pub fn pool(&mut self, kept: f64, other: &Self) {
        (self.count, self.products) = (kept * self.count + other.count, kept * &self.products + &other.products);
    }
}
