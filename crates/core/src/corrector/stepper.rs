//! The learning side of a control loop.
//!
//! A row holds an observation and the action that was then taken, and a loop needs the corrected
//! observation to choose that action. So each row waits here for one step, unless the model's dynamics
//! were trained on rows that hold the action which led to them.

use serde::{Deserialize, Serialize};

use super::Corrector;
use super::snapshot::CorrectionSnapshot;
use crate::device::alarms::Alarm;
use crate::device::setup::Setup;
use crate::error::{Error, Result};
use crate::observation::dynamics::ActionTiming;

#[derive(Clone, Serialize, Deserialize)]
pub struct PendingObservation {
    time: f64,
    row: Vec<f64>,
    frozen: bool,
}

#[derive(Clone)]
pub struct Stepper {
    pub corrector: Corrector,
    pub waiting: Option<PendingObservation>,
    /// The corrector's revision when the last update was taken.
    last_revision: Option<u64>,
}

#[derive(Default)]
pub struct LearnerUpdate {
    pub snapshot: Option<CorrectionSnapshot>,
    pub alarms: Vec<Alarm>,
    pub refusals: Vec<Error>,
}

impl LearnerUpdate {
    pub fn add(&mut self, mut later: Self) {
        self.snapshot = later.snapshot.or(self.snapshot.take());
        self.alarms.append(&mut later.alarms);
        self.refusals.append(&mut later.refusals);
    }
}

impl Stepper {
    pub fn new(corrector: Corrector, waiting: Option<PendingObservation>, is_stepped: bool) -> Self {
        let mut stepper = Self { corrector, waiting, last_revision: None };
        stepper.presume_loop(is_stepped);
        stepper
    }

    /// Unless the settings say, steps are taken to be in closed loop, and whole rows to be from a log.
    fn presume_loop(&mut self, is_stepped: bool) {
        let setup = &mut self.corrector.setup;
        setup.is_closed_loop = setup.closed_loop.unwrap_or(is_stepped);
    }

    /// Takes a whole row, after any that is waiting.
    pub fn push(&mut self, time: f64, row: &[f64]) -> Result<()> {
        self.complete(&[])?;
        self.presume_loop(false);
        self.corrector.push(time, row).map(drop)
    }

    /// Takes a row of the right length whose actions are NaN. `last_action` is empty if it is not known.
    pub fn step(&mut self, time: f64, mut row: Vec<f64>, last_action: &[f64]) -> Result<LearnerUpdate> {
        self.presume_loop(true);
        self.complete(last_action)?;
        let Setup { model, policies, .. } = &self.corrector.setup;
        let timing = model.observation().dynamics().map(|dynamics| dynamics.timing);
        if model.roles().actions.is_empty() || timing == Some(ActionTiming::Previous) {
            row[policies.len()..][..last_action.len()].copy_from_slice(last_action);
            self.corrector.push(time, &row)?;
        } else {
            self.waiting = Some(PendingObservation { time, row, frozen: self.corrector.frozen });
        }
        let mut update = self.update();
        self.preview(&mut update)?;
        Ok(update)
    }

    /// An episode's first row must be corrected by the episode's forecast, so a copy of the corrector takes it at once.
    fn preview(&mut self, update: &mut LearnerUpdate) -> Result<()> {
        let Corrector { device, setup, .. } = &self.corrector;
        if let Some(first) = &self.waiting
            && (!device.is_in_episode() || device.is_cut(setup, first.time))
        {
            let mut copy = self.corrector.clone();
            copy.push(first.time, &first.row)?;
            update.snapshot = Some(CorrectionSnapshot::of(&copy.device, setup));
            self.last_revision = None;
        }
        Ok(())
    }

    /// Fills in the waiting row's action, and learns from it.
    pub fn complete(&mut self, action: &[f64]) -> Result<()> {
        let Some(PendingObservation { time, mut row, frozen }) = self.waiting.take() else { return Ok(()) };
        row[self.corrector.setup.policies.len()..][..action.len()].copy_from_slice(action);
        let is_frozen_now = std::mem::replace(&mut self.corrector.frozen, frozen);
        let outcome = self.corrector.push(time, &row).map(drop);
        self.corrector.frozen = is_frozen_now;
        outcome
    }

    pub fn update(&mut self) -> LearnerUpdate {
        let corrector = &mut self.corrector;
        let revision = self.last_revision.replace(corrector.device.revision() + corrector.outbox.changes);
        let snapshot =
            (self.last_revision != revision).then(|| CorrectionSnapshot::of(&corrector.device, &corrector.setup));
        LearnerUpdate { snapshot, alarms: corrector.take_alarms(), refusals: corrector.take_refusals() }
    }
}
