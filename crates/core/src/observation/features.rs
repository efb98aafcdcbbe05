//! The vector that residual models act on: some features of each column, then the device's memories of each channel,
//! which are moving averages over earlier episodes.

use serde::{Deserialize, Serialize};

use super::norms::ColumnNorms;
use super::summary::{LAGS, SummaryStats};
use crate::calibration::Drift;

pub const LEVEL: usize = 0;
pub const LOG_ROUGH: usize = 1;
pub const LOG_SPREAD: usize = 2;
/// The first of the four [`SummaryStats::marks`].
pub const MARKS: usize = 3;
/// The first of the [`SummaryStats::trend`]s.
pub const TREND: usize = 7;
pub const FEATURES: usize = TREND + LAGS;

pub const LAST_LEVEL: usize = 0;
pub const USUAL_LEVEL: usize = 1;
pub const USUAL_ROUGH: usize = 2;
pub const LAST_HINT: usize = 3;
pub const USUAL_HINT: usize = 4;
pub const MEMORIES: usize = 5;

/// The share of each memory that a whole episode replaces.
pub const MEMORY_RATES: [f64; MEMORIES] = [1.0, 0.25, 0.35, 1.0, 0.25];
/// A memory is used once it rests on this share of an episode.
pub const LEAST_SEEN: f64 = 0.5;

pub type ColumnFeatures = [f64; FEATURES];

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct FeatureLayout {
    pub channels: usize,
    pub columns: usize,
}

impl FeatureLayout {
    pub fn feature(self, column: usize, feature: usize) -> usize {
        column * FEATURES + feature
    }

    pub fn memory(self, channel: usize, memory: usize) -> usize {
        self.columns * FEATURES + channel * MEMORIES + memory
    }

    /// The number of features without the memories.
    pub fn features(self) -> usize {
        self.columns * FEATURES
    }

    pub fn size(self) -> usize {
        self.memory(self.channels, 0)
    }
}

/// A column's summary statistics, with the floors that are added before taking logarithms.
#[derive(Clone, Copy)]
pub struct ObservedStats {
    pub stats: SummaryStats,
    rough_floor: f64,
    spread_floor: f64,
}

/// A column's features after correcting a drift, and their derivatives by that drift.
pub struct CorrectedFeatures {
    pub features: ColumnFeatures,
    /// Only the level depends on the bias.
    pub level_by_bias: f64,
    pub by_log_gain: ColumnFeatures,
}

impl ObservedStats {
    pub fn new(summaries: &[SummaryStats], norms: &ColumnNorms, column: usize) -> Self {
        Self {
            stats: summaries[column],
            rough_floor: norms.rough_floor[column],
            spread_floor: norms.spread_floor[column],
        }
    }

    pub fn has(&self, feature: usize) -> bool {
        self.stats.present && (feature != LOG_ROUGH || self.stats.rough.is_some())
    }

    /// `true = (observed − bias) × exp(−log_gain)`, applied to every feature. Missing features are zero.
    pub fn undo(&self, drift: Drift) -> CorrectedFeatures {
        let summary = &self.stats;
        let shrink = (-drift.log_gain).exp();
        let mut features = [0.0; FEATURES];
        if !summary.present {
            return CorrectedFeatures { features, level_by_bias: 0.0, by_log_gain: features };
        }
        features[LEVEL] = summary.level - drift.bias;
        features[MARKS..TREND].copy_from_slice(&summary.marks);
        features[TREND..].copy_from_slice(&summary.trend);
        features = features.map(|value| value * shrink);
        let mut by_log_gain = features.map(|value| -value);
        let sizes = [(LOG_ROUGH, summary.rough), (LOG_SPREAD, Some(summary.spread))];
        for ((feature, size), floor) in sizes.into_iter().zip([self.rough_floor, self.spread_floor]) {
            if let Some(size) = size {
                features[feature] = (size * shrink + floor).ln();
                by_log_gain[feature] = -size * shrink / (size * shrink + floor);
            }
        }
        CorrectedFeatures { features, level_by_bias: -shrink, by_log_gain }
    }
}

/// The share of each memory that a segment replaces, after `seen` episodes' worth of rows.
pub fn memory_rates(seen: f64, share: f64) -> [f64; MEMORIES] {
    MEMORY_RATES.map(|rate| (rate * share).max(share / (seen + share)))
}

/// What each memory of a channel moves toward.
pub fn memory_targets(features: &[f64], hint: f64) -> [f64; MEMORIES] {
    [features[LEVEL], features[LEVEL], features[LOG_ROUGH], hint, hint]
}
