//! A corrector inside a control loop: an observation and the last action in, and at once the corrected observation out.

use std::ops::Range;

use super::Corrector;
use super::background::Background;
use super::saved::{self, ControlState};
use super::snapshot::CorrectionSnapshot;
use super::stepper::{LearnerUpdate, Stepper};
use crate::calibration::Posterior;
use crate::calibration::anchor::Anchor;
use crate::device::alarms::Alarm;
use crate::device::setup::Setup;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::text::listed;

enum LearnerHandle {
    Inline(Box<Stepper>),
    Background(Background),
}

/// An observation holds the channels, and then the trusted channels.
pub struct ControlLoop {
    setup: Setup,
    learner: LearnerHandle,
    snapshot: CorrectionSnapshot,
    state: ControlState,
    refusals: Vec<Error>,
    row: Vec<f64>,
    errors: Vec<f64>,
}

pub struct CorrectedObservation<'a> {
    pub values: &'a [f64],
    /// The standard error that the uncertain calibration leaves in each value.
    pub errors: &'a [f64],
}

fn wrong_length(what: &str, given: usize, names: &[&str]) -> Error {
    let needed = if names.is_empty() { "none".to_owned() } else { format!("{}: {}", names.len(), listed(names)) };
    Error::usage(format!("the {what} has {given} values, but the model needs {needed}."))
}

impl ControlLoop {
    /// `settings` are those of [`Corrector::with_settings`], as JSON.
    pub fn new(model: &Model, settings: &str, device: &str, cohort: &str, in_background: bool) -> Result<Self> {
        let corrector = Corrector::with_json(model, settings)?.for_device(device, cohort);
        Self::resume(Stepper::new(corrector, None, false), ControlState { in_background, ..ControlState::default() })
    }

    fn resume(stepper: Stepper, state: ControlState) -> Result<Self> {
        let setup = stepper.corrector.setup.clone();
        let snapshot = CorrectionSnapshot::of(&stepper.corrector.device, &setup);
        let learner = if state.in_background {
            LearnerHandle::Background(Background::start(stepper)?)
        } else {
            LearnerHandle::Inline(stepper.into())
        };
        Ok(Self { setup, learner, snapshot, state, refusals: Vec::new(), row: Vec::new(), errors: Vec::new() })
    }

    /// An independent copy in the same state.
    pub fn duplicate(&mut self) -> Result<Self> {
        let stepper = self.call(|stepper| stepper.clone())?;
        Self::resume(stepper, self.state.clone())
    }

    /// Its whole state, with its model.
    pub fn save(&mut self) -> Result<Vec<u8>> {
        let stepper = self.call(|stepper| stepper.clone())?;
        saved::write(stepper, self.state.clone())
    }

    /// Reads the bytes that [`ControlLoop::save`] gave.
    pub fn restore(bytes: &[u8]) -> Result<Self> {
        saved::read(bytes).and_then(|(stepper, state)| Self::resume(stepper, state))
    }

    pub fn model(&self) -> &Model {
        &self.setup.model
    }

    /// The time of the last step.
    pub fn time(&self) -> Option<f64> {
        self.state.time
    }

    /// The steps that the background thread had no time to learn from.
    pub fn unlearned(&self) -> u64 {
        self.state.unlearned
    }

    fn actions(&self) -> Range<usize> {
        let roles = self.setup.model.roles();
        roles.channels.len()..roles.channels.len() + roles.actions.len()
    }

    fn check_action(&self, action: Option<&[f64]>) -> Result<Vec<f64>> {
        match action {
            Some(action) if action.len() != self.actions().len() => {
                Err(wrong_length("action", action.len(), &self.setup.model.columns()[self.actions()]))
            }
            _ => Ok(action.unwrap_or_default().to_vec()),
        }
    }

    /// Without a time, rows follow one another at the reference's pace.
    fn when(&self, time: Option<f64>) -> Result<f64> {
        let next = || self.state.time.map_or(0.0, |last| last + self.setup.observation().norms.pace.typical);
        super::finite_time(time.unwrap_or_else(next))
    }

    pub fn step(
        &mut self,
        observation: &[f64],
        last_action: Option<&[f64]>,
        time: Option<f64>,
    ) -> Result<CorrectedObservation<'_>> {
        let actions = self.actions();
        let columns = self.setup.observation().norms.mean.len();
        if observation.len() + actions.len() != columns {
            let mut names = self.setup.model.columns();
            names.drain(actions);
            return Err(wrong_length("observation", observation.len(), &names));
        }
        let mut last_action = self.check_action(last_action)?;
        let time = self.when(time)?;
        if last_action.is_empty() && !actions.is_empty() && self.state.awaits_action {
            return Err(Error::usage(
                "the last action is missing. Give the one that led to this observation, with NaN for what is not known; or end the episode first.",
            ));
        }
        observation.clone_into(&mut self.row);
        self.row.splice(actions.start..actions.start, actions.clone().map(|_| f64::NAN));
        let is_swamped = matches!(&self.learner, LearnerHandle::Background(thread) if thread.is_swamped());
        // After a skipped step, the last action does not belong to the pending row.
        if std::mem::replace(&mut self.state.has_skipped, is_swamped) {
            last_action.clear();
        }
        let row = self.row.clone();
        match is_swamped {
            true => self.state.unlearned += 1,
            false => self.send(move |stepper| stepper.step(time, row, &last_action))?,
        }
        (self.state.time, self.state.awaits_action) = (Some(time), true);
        self.correct();
        self.row.drain(actions);
        Ok(CorrectedObservation { values: &self.row, errors: &self.errors[..observation.len()] })
    }

    /// As [`Corrector::push`], with the standard errors.
    pub fn push(&mut self, row: &[f64], time: Option<f64>) -> Result<CorrectedObservation<'_>> {
        let time = self.when(time)?;
        let whole = row.to_vec();
        self.call(move |stepper| stepper.push(time, &whole))??;
        (self.state.time, self.state.awaits_action) = (Some(time), false);
        row.clone_into(&mut self.row);
        self.correct();
        Ok(CorrectedObservation { values: &self.row, errors: &self.errors })
    }

    fn correct(&mut self) {
        self.listen();
        self.errors.resize(self.row.len(), 0.0);
        self.snapshot.correct(&self.setup, &mut self.row, &mut self.errors);
    }

    /// `last_action` is the one taken after the last observation, if any was.
    pub fn end_episode(&mut self, last_action: Option<&[f64]>) -> Result<()> {
        let last_action = self.check_action(if self.state.has_skipped { None } else { last_action })?;
        self.state.awaits_action = false;
        self.send(move |stepper| {
            stepper.complete(&last_action)?;
            stepper.corrector.end_episode();
            Ok(stepper.update())
        })
    }

    /// As [`Corrector::freeze`] and [`Corrector::unfreeze`].
    pub fn set_frozen(&mut self, frozen: bool) -> Result<()> {
        self.send(move |stepper| {
            stepper.corrector.frozen = frozen;
            Ok(LearnerUpdate::default())
        })
    }

    /// As [`Corrector::anchor`].
    pub fn anchor(&mut self, anchor: Anchor) -> Result<()> {
        self.call(|stepper| stepper.corrector.anchor(anchor))?
    }

    /// As [`Corrector::posterior`].
    pub fn posterior(&mut self) -> Result<Vec<Posterior>> {
        self.call(|stepper| stepper.corrector.posterior())
    }

    /// As [`Corrector::take_alarms`] and [`Corrector::take_refusals`].
    pub fn take_alarms_and_refusals(&mut self) -> (Vec<Alarm>, Vec<Error>) {
        self.listen();
        (std::mem::take(&mut self.state.alarms), std::mem::take(&mut self.refusals))
    }

    fn listen(&mut self) {
        if let LearnerHandle::Background(thread) = &self.learner {
            self.take(thread.update());
        }
    }

    fn take(&mut self, LearnerUpdate { snapshot, mut alarms, mut refusals }: LearnerUpdate) {
        if let Some(snapshot) = snapshot {
            self.snapshot = snapshot;
        }
        self.state.alarms.append(&mut alarms);
        self.refusals.append(&mut refusals);
    }

    fn send(&mut self, work: impl FnOnce(&mut Stepper) -> Result<LearnerUpdate> + Send + 'static) -> Result<()> {
        match &mut self.learner {
            LearnerHandle::Inline(stepper) => work(stepper).map(|update| self.take(update)),
            LearnerHandle::Background(thread) => thread.send(work),
        }
    }

    fn call<T: Send + 'static>(&mut self, work: impl FnOnce(&mut Stepper) -> T + Send + 'static) -> Result<T> {
        let (answer, update) = match &mut self.learner {
            LearnerHandle::Inline(stepper) => (work(stepper), stepper.update()),
            LearnerHandle::Background(thread) => thread.call(work)?,
        };
        self.take(update);
        Ok(answer)
    }
}
