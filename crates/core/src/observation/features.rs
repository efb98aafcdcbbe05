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
pub const VIEWS: usize = TREND + LAGS;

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

pub type ColumnFeatures = [f64; VIEWS];

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct FeatureLayout {
    pub channels: usize,
    pub columns: usize,
}

impl FeatureLayout {
    pub fn view(self, column: usize, view: usize) -> usize {
        column * VIEWS + view
    }

    pub fn memory(self, channel: usize, memory: usize) -> usize {
        self.columns * VIEWS + channel * MEMORIES + memory
    }

    /// The number of features without the memories.
    pub fn views(self) -> usize {
        self.columns * VIEWS
    }

    pub fn size(self) -> usize {
        self.memory(self.channels, 0)
    }
}

/// A column's summary statistics, with the floors that are added before taking logarithms.
#[derive(Clone, Copy)]
pub struct ObservedStats {
    pub shape: SummaryStats,
    rough_floor: f64,
    spread_floor: f64,
}

/// A column's features after correcting a drift, and their derivatives by that drift.
pub struct CorrectedFeatures {
    pub views: ColumnFeatures,
    /// Only the level depends on the bias.
    pub level_by_bias: f64,
    pub by_log_gain: ColumnFeatures,
}

impl ObservedStats {
    pub fn new(shapes: &[SummaryStats], norms: &ColumnNorms, column: usize) -> Self {
        Self { shape: shapes[column], rough_floor: norms.rough_floor[column], spread_floor: norms.spread_floor[column] }
    }

    pub fn has(&self, view: usize) -> bool {
        self.shape.present && (view != LOG_ROUGH || self.shape.rough.is_some())
    }

    /// `true = (observed − bias) × exp(−log_gain)`, applied to every feature. Missing features are zero.
    pub fn undo(&self, drift: Drift) -> CorrectedFeatures {
        let (shape, shrink) = (&self.shape, (-drift.log_gain).exp());
        let mut views = [0.0; VIEWS];
        if !shape.present {
            return CorrectedFeatures { views, level_by_bias: 0.0, by_log_gain: views };
        }
        views[LEVEL] = shape.level - drift.bias;
        views[MARKS..TREND].copy_from_slice(&shape.marks);
        views[TREND..].copy_from_slice(&shape.trend);
        views = views.map(|value| value * shrink);
        let mut by_log_gain = views.map(|value| -value);
        let sizes = [(LOG_ROUGH, shape.rough), (LOG_SPREAD, Some(shape.spread))];
        for ((view, size), floor) in sizes.into_iter().zip([self.rough_floor, self.spread_floor]) {
            if let Some(size) = size {
                views[view] = (size * shrink + floor).ln();
                by_log_gain[view] = -size * shrink / (size * shrink + floor);
            }
        }
        CorrectedFeatures { views, level_by_bias: -shrink, by_log_gain }
    }
}

/// The share of each memory that a segment replaces, after `seen` episodes' worth of rows.
pub fn memory_rates(seen: f64, share: f64) -> [f64; MEMORIES] {
    MEMORY_RATES.map(|rate| (rate * share).max(share / (seen + share)))
}

/// What each memory of a channel moves toward.
pub fn memorable(views: &[f64], hint: f64) -> [f64; MEMORIES] {
    [views[LEVEL], views[LEVEL], views[LOG_ROUGH], hint, hint]
}
