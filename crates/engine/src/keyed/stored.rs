//! One device's entry in a checkpoint.

use serde::{Deserialize, Serialize};

use super::presence::Presence;
use super::{DeviceState, EpisodeState};
use crate::aggregator::DeviceUpdate;
use crate::dedupe::Deduplicator;
use crate::parts::EpisodePartCounts;
use crate::processor::RowProcessor;
use undrift_core::device::hindsight::backfill::Backfill;
use undrift_core::device::lateness::Lateness;
use undrift_core::device::setup::Setup;
use undrift_core::device::stored::StoredDevice;
use undrift_core::error::Error;
use undrift_core::forecast::Cohort;
use undrift_core::model::warm_start::DeviceSummary;
use undrift_core::store::DecodeError;
use undrift_formats::write::tables::AlarmRecord;

/// The fields are those of [`DeviceState`].
#[derive(Serialize, Deserialize)]
pub struct StoredDeviceState {
    machine: StoredProcessor,
    episode: Option<EpisodeState>,
    parts: EpisodePartCounts,
    opened: i64,
    lateness: Lateness,
    late: u64,
    repeats: Option<Box<Deduplicator>>,
    /// A checkpoint drains the dataflow, so this is all that a bulletin still holds.
    cohort: Cohort,
    open_alarms: Vec<AlarmRecord>,
    biases: Vec<f64>,
    heard_at: i64,
    #[serde(default)]
    presence: Presence,
}

#[derive(Serialize, Deserialize)]
enum StoredProcessor {
    Causal(Box<StoredDevice>),
    /// Rows have been written by this plan, so it is no cache: the rest must follow the same one.
    Backfill(Box<Backfill>, DeviceSummary),
}

impl StoredDeviceState {
    pub fn new(keyed: &DeviceState, setup: &Setup) -> Result<Self, Error> {
        Ok(Self {
            machine: match &keyed.machine {
                RowProcessor::Causal(device) => StoredProcessor::Causal(StoredDevice::new(device, setup)?.into()),
                RowProcessor::Backfill(plan, summary) => StoredProcessor::Backfill(plan.clone(), summary.clone()),
            },
            episode: keyed.episode.clone(),
            parts: keyed.parts.clone(),
            opened: keyed.opened,
            lateness: keyed.lateness.clone(),
            late: keyed.late,
            repeats: keyed.repeats.clone(),
            cohort: keyed.bulletin.cohort.clone(),
            open_alarms: keyed.open_alarms.clone(),
            biases: keyed.biases.clone(),
            heard_at: keyed.heard_at,
            presence: keyed.presence.clone(),
        })
    }

    /// As [`StoredDevice::restore`].
    pub fn restore(self, setup: &Setup, name: &str, keeps_cache: bool) -> Result<DeviceState, DecodeError> {
        Ok(DeviceState {
            machine: match self.machine {
                StoredProcessor::Causal(device) => {
                    RowProcessor::Causal(device.restore(setup, name, keeps_cache)?.into())
                }
                StoredProcessor::Backfill(plan, summary) => RowProcessor::Backfill(plan, summary),
            },
            episode: self.episode,
            parts: self.parts,
            opened: self.opened,
            lateness: self.lateness,
            late: self.late,
            repeats: self.repeats,
            bulletin: DeviceUpdate { device: name.to_owned(), cohort: self.cohort, ..DeviceUpdate::default() },
            open_alarms: self.open_alarms,
            biases: self.biases,
            heard_at: self.heard_at,
            presence: self.presence,
            // A ledger has one fingerprint, so the next one must not name a dropped cache.
            has_changed: !keeps_cache,
        })
    }
}
