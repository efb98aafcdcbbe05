//! One device's entry in a checkpoint.

use serde::{Deserialize, Serialize};

use super::presence::Presence;
use super::{Episode, Keyed};
use crate::dataflow::intake::Bulletin;
use crate::dataflow::machine::Machine;
use crate::dataflow::parts::Parts;
use crate::dataflow::repeats::Repeats;
use crate::device::{Backfill, Lateness, Setup, StoredDevice};
use crate::error::Error;
use crate::forecast::Cohort;
use crate::io::write::tables::AlarmRecord;
use crate::model::DeviceSummary;
use crate::store::Cause;

/// The fields are those of [`Keyed`].
#[derive(Serialize, Deserialize)]
pub struct StoredKeyed {
    machine: StoredMachine,
    episode: Option<Episode>,
    parts: Parts,
    opened: i64,
    lateness: Lateness,
    late: u64,
    repeats: Option<Box<Repeats>>,
    /// A checkpoint drains the dataflow, so this is all that a bulletin still holds.
    cohort: Cohort,
    open_alarms: Vec<AlarmRecord>,
    biases: Vec<f64>,
    heard_at: i64,
    #[serde(default)]
    presence: Presence,
}

#[derive(Serialize, Deserialize)]
enum StoredMachine {
    Causal(Box<StoredDevice>),
    /// Rows have been written by this plan, so it is no cache: the rest must follow the same one.
    Backfill(Box<Backfill>, DeviceSummary),
}

impl StoredKeyed {
    pub fn new(keyed: &Keyed, setup: &Setup) -> Result<Self, Error> {
        Ok(Self {
            machine: match &keyed.machine {
                Machine::Causal(device) => StoredMachine::Causal(StoredDevice::new(device, setup)?.into()),
                Machine::Backfill(plan, summary) => StoredMachine::Backfill(plan.clone(), summary.clone()),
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
    pub fn restore(self, setup: &Setup, name: &str, keeps_cache: bool) -> Result<Keyed, Cause> {
        Ok(Keyed {
            machine: match self.machine {
                StoredMachine::Causal(device) => Machine::Causal(device.restore(setup, name, keeps_cache)?.into()),
                StoredMachine::Backfill(plan, summary) => Machine::Backfill(plan, summary),
            },
            episode: self.episode,
            parts: self.parts,
            opened: self.opened,
            lateness: self.lateness,
            late: self.late,
            repeats: self.repeats,
            bulletin: Bulletin { device: name.to_owned(), cohort: self.cohort, ..Bulletin::default() },
            open_alarms: self.open_alarms,
            biases: self.biases,
            heard_at: self.heard_at,
            presence: self.presence,
            // A ledger has one fingerprint, so the next one must not name a dropped cache.
            has_changed: !keeps_cache,
        })
    }
}
