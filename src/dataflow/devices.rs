//! One worker's devices, and what they give: tables, bulletins for the fleet, and findings.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use arrow::array::RecordBatch;

use super::facts::Facts;
use super::fleet::Replica;
use super::intake::Bulletin;
use super::keyed::{Keyed, Records};
use super::machine::Machine;
use super::memory::MemoryLimit;
use super::parcel::Parcel;
use super::rows::Rows;
use super::summary::Findings;
use crate::device::{Backfill, Device, Setup};
use crate::error::{Error, Result};
use crate::io::write::tables::{Schemas, Table};
use crate::model::Standing;

/// Memory is checked, and finished episodes are handed on, after this many devices.
const CHECK_EVERY: usize = 256;
/// It is also checked after this many rows.
const CHECKED_ROWS: usize = 1 << 16;
const MOST_COHORTS: usize = 1000;

#[derive(Clone, Copy, PartialEq)]
pub enum Pass {
    Causal,
    /// Hindsight's first, which writes nothing, and its second.
    Survey,
    Backfill,
}

/// What all workers share.
pub struct Shared {
    pub setup: Setup,
    pub schemas: Schemas,
    pub facts: Facts,
    pub dedupe: bool,
    /// The place of the column that names the cohort.
    pub cohort: Option<usize>,
    /// The stamps of the rows to write; the others are only learned from.
    pub period: Range<i64>,
    pub saves: bool,
    pub memory: MemoryLimit,
    pub workers: usize,
    /// What the survey leaves for the backfill, by device.
    pub plans: Mutex<BTreeMap<Arc<str>, Backfill>>,
}

#[derive(Clone)]
pub enum Output {
    Table(Table, RecordBatch),
    Bulletin(Bulletin),
}

pub struct Devices {
    shared: Arc<Shared>,
    pass: Pass,
    states: BTreeMap<Arc<str>, Keyed>,
    records: Records,
    /// The rows since memory was checked.
    unchecked: usize,
    pub replica: Replica,
    pub findings: Findings,
    /// How each device ended, if that is to be saved.
    pub standings: Vec<(String, Standing)>,
}

pub type Emit<'a> = &'a mut dyn FnMut(Output);

impl Devices {
    pub fn new(shared: Arc<Shared>, pass: Pass) -> Self {
        let (replica, (states, records, findings, standings)) =
            (Replica::new(shared.setup.knowledge()), Default::default());
        Self { shared, pass, states, records, unchecked: CHECKED_ROWS, replica, findings, standings }
    }

    fn machine(&mut self, name: &str) -> Result<Machine> {
        let Shared { setup, facts, plans, .. } = &*self.shared;
        if self.pass == Pass::Backfill {
            let plan = plans.lock().unwrap_or_else(PoisonError::into_inner).remove(name);
            let changed = || Error::failure("the input changed while it was being read. Run again on finished logs.");
            return plan.map(|plan| Machine::Backfill(Box::new(plan))).ok_or_else(changed);
        }
        let mut device = Device::new(setup, name);
        if let Some(notices) = facts.notices.get(name) {
            device.expect(notices);
            self.findings.anchored.push(name.to_owned());
        }
        Ok(Machine::Causal(Box::new(device)))
    }

    pub fn process(&mut self, parcel: Parcel, emit: Emit<'_>) -> Result<()> {
        let shared = self.shared.clone();
        let (mut rows, mut start) = (Rows::new(parcel.rows, &shared.schemas, shared.cohort)?, 0);
        for end in parcel.ends {
            let known = self.states.get_key_value(rows.device(start)).map(|(name, _)| name.clone());
            let name = known.clone().unwrap_or_else(|| rows.device(start).into());
            if known.is_none() {
                let state = Keyed::new(&name, self.machine(&name)?);
                self.states.insert(name.clone(), state);
            }
            let Some(state) = self.states.get_mut(&name) else { continue };
            state.take(&mut rows, start..end, &shared, &mut self.replica.knowledge, &mut self.records);
            state.bulletin().into_iter().for_each(|bulletin| emit(Output::Bulletin(bulletin)));
            (self.unchecked, start) = (self.unchecked + end - start, end);
            // A device's first row is what takes the memory.
            self.unchecked += if known.is_none() { CHECKED_ROWS / CHECK_EVERY } else { 0 };
            if self.unchecked >= CHECKED_ROWS {
                self.unchecked = 0;
                shared.memory.check(self.states.len() * shared.workers)?;
            }
        }
        if self.replica.knowledge.cohorts() > MOST_COHORTS {
            return Err(Error::usage(format!(
                "the column of `fleet.cohort` has over {MOST_COHORTS} values. Name one that groups devices, such as their model or site."
            )));
        }
        if self.pass != Pass::Survey {
            self.findings.unselected += rows.unselected as u64;
            self.findings.skipped += (rows.left_out.len() - rows.unselected) as u64;
            let (batch, changed) = rows.finish(&shared.schemas)?;
            self.findings.rows += batch.num_rows() as u64;
            self.findings.changed += changed;
            emit(Output::Table(Table::Corrected, batch));
        }
        self.flush(emit)
    }

    /// At the end of the input, closes some devices' last episodes. Returns whether any are left.
    pub fn close_some(&mut self, emit: Emit<'_>) -> Result<bool> {
        let Shared { setup, plans, saves, .. } = &*self.shared.clone();
        for (name, mut state) in std::iter::from_fn(|| self.states.pop_first()).take(CHECK_EVERY) {
            state.close(&self.shared, &mut self.records);
            state.bulletin().into_iter().for_each(|bulletin| emit(Output::Bulletin(bulletin)));
            if self.pass != Pass::Survey {
                self.findings.add_device(&state, setup);
            }
            let Machine::Causal(device) = state.machine else { continue };
            let mut waiting = device.anchors_waiting();
            self.standings.extend(saves.then(|| (name.to_string(), device.standing(setup))));
            if let Some(plan) = device.into_backfill(setup) {
                waiting = plan.anchors_unused;
                plans.lock().unwrap_or_else(PoisonError::into_inner).insert(name, plan);
            }
            self.findings.anchors_waiting += waiting;
        }
        self.flush(emit)?;
        Ok(!self.states.is_empty())
    }

    fn flush(&mut self, emit: Emit<'_>) -> Result<()> {
        let (Records { corrections, episodes, refused, forecasts_used, .. }, schemas) =
            (std::mem::take(&mut self.records), &self.shared.schemas);
        self.findings.refused.extend(refused);
        self.findings.forecasts_used += forecasts_used;
        if self.pass == Pass::Survey {
            return Ok(());
        }
        self.findings.add_episodes(&episodes);
        if !corrections.is_empty() {
            emit(Output::Table(Table::Corrections, schemas.corrections(&corrections)?));
        }
        if !episodes.is_empty() {
            emit(Output::Table(Table::Posteriors, schemas.posteriors(&episodes)?));
            emit(Output::Table(Table::Episodes, schemas.episodes(&episodes)?));
        }
        Ok(())
    }
}
