//! How the reference's devices and columns reported: how long they paused, and which values they kept to.

use serde::{Deserialize, Serialize};

/// The default stands for a model that was trained before these were measured.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ReportingStats {
    /// In the order of a row, or empty.
    pub columns: Vec<ColumnReporting>,
    /// The 90th percentile over devices of the longest time between two rows.
    pub longest_pause: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ColumnReporting {
    /// The 90th percentile over devices of the most rows without a value between two that have one.
    pub longest_gap: Option<f64>,
    pub on_every_device: bool,
    /// It was never negative, and neither its name nor its settings say that it can be.
    pub never_negative: bool,
    /// It read exactly zero now and then, on its way between negative and positive values.
    pub crosses_zero: bool,
    /// A value at which it often rested, as a pyranometer does at night.
    pub resting: Option<f64>,
}

impl ReportingStats {
    pub fn column(&self, column: usize) -> ColumnReporting {
        self.columns.get(column).copied().unwrap_or_default()
    }
}
