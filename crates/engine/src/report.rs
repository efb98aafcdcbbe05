//! What a worker hands in for a checkpoint, once every epoch before it is done.

use serde::{Deserialize, Serialize};

use crate::checkpoint::blob::Blob;
use crate::summary::{Attention, WorkerCounts};
use crate::update::RefusedAnchor;
use undrift_connectors::files::pending::StagedFile;
use undrift_core::model::warm_start::WarmStart;

/// Files and counts are those since the worker's last report.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct WorkerReport {
    pub worker: usize,
    pub staged_files: Vec<StagedFile>,
    pub devices: Option<Blob>,
    /// Only the first worker saves the fleet.
    pub fleet: Option<Blob>,
    /// How many devices it holds, saved or not.
    pub held: u64,
    pub counts: WorkerCounts,
    pub refused: Vec<RefusedAnchor>,
    /// Empty but for the last report.
    pub totals: DeviceTotals,
}

/// How the devices stand at the end of a run.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct DeviceTotals {
    pub devices: u64,
    pub attention: Vec<Attention>,
    /// The anchors whose times their devices' rows did not reach.
    pub anchors_waiting: u64,
    /// Devices that have anchors and no rows.
    pub unseen: Vec<String>,
    /// Empty unless the model is to be saved.
    pub warm_start: WarmStart,
}

impl DeviceTotals {
    /// The first worker's part must come first, since only it has the fleet's statistics.
    pub fn total(parts: impl Iterator<Item = Self>) -> Self {
        let add = |mut total: Self, part: Self| {
            total.devices += part.devices;
            total.anchors_waiting += part.anchors_waiting;
            total.attention.extend(part.attention);
            total.unseen.extend(part.unseen);
            total.warm_start.devices.extend(part.warm_start.devices);
            total
        };
        parts.reduce(add).unwrap_or_default()
    }
}
