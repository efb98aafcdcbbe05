//! Small numerical helpers that every statistical part shares.

pub mod kernels;
pub mod lanes;

use nalgebra::{DMatrix, DVector};
use rand::SeedableRng;

pub type Matrix = DMatrix<f64>;
pub type Vector = DVector<f64>;

/// Turns log weights into shares that sum to one, and returns the log of their sum.
pub fn softmax(log_weights: &mut [f64]) -> f64 {
    let top = log_weights.iter().copied().fold(f64::MIN, f64::max);
    log_weights.iter_mut().for_each(|weight| *weight = (*weight - top).exp());
    let total: f64 = log_weights.iter().sum();
    log_weights.iter_mut().for_each(|weight| *weight /= total);
    top + total.ln()
}

pub fn normal_cdf(value: f64) -> f64 {
    0.5 * libm::erfc(-value * std::f64::consts::FRAC_1_SQRT_2)
}

/// The log density of a Gaussian with mean zero.
pub fn log_normal(value: f64, variance: f64) -> f64 {
    -0.5 * (value * value / variance + (std::f64::consts::TAU * variance).ln())
}

/// The value below which `share` of `values` lie; reorders them. `None` if there are none.
pub fn quantile(values: &mut [f64], share: f64) -> Option<f64> {
    let rank = (values.len().checked_sub(1)? as f64 * share).round() as usize;
    Some(*values.select_nth_unstable_by(rank, f64::total_cmp).1)
}

/// A running mean and standard deviation that skips missing values (Welford).
#[derive(Clone, Copy, Default)]
pub struct Moments {
    pub count: f64,
    pub mean: f64,
    squares: f64,
}

impl Moments {
    pub fn add(&mut self, value: f64) {
        if value.is_finite() {
            self.count += 1.0;
            let apart = value - self.mean;
            self.mean += apart / self.count;
            self.squares += apart * (value - self.mean);
        }
    }

    pub fn std_dev(&self) -> f64 {
        (self.squares / self.count.max(1.0)).sqrt()
    }
}

impl FromIterator<f64> for Moments {
    fn from_iter<Values: IntoIterator<Item = f64>>(values: Values) -> Self {
        let mut moments = Self::default();
        values.into_iter().for_each(|value| moments.add(value));
        moments
    }
}

/// A hash that is the same on every machine and in every release (FNV-1a, then a mixing step).
pub fn stable_hash(bytes: &[u8], seed: u64) -> u64 {
    let start = 0xcbf2_9ce4_8422_2325 ^ seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let hash = bytes.iter().fold(start, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
    let hash = (hash ^ (hash >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let hash = (hash ^ (hash >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    hash ^ (hash >> 31)
}

/// The algorithm is named, so that no release of `rand` changes a result.
pub type Random = rand::rngs::ChaCha8Rng;

pub fn seeded(seed: u64, occasion: u64) -> Random {
    Random::seed_from_u64(stable_hash(&occasion.to_le_bytes(), seed))
}
