//! The library's way in: one device, a row at a time.

mod background;
pub mod control;
mod saved;
mod snapshot;
mod stepper;

use crate::calibration::anchor::Anchor;
use crate::calibration::{Posterior, Status};
use crate::device::alarms::Alarm;
use crate::device::anchors::ReceivedAnchor;
use crate::device::lateness::{Lateness, RowArrival};
use crate::device::settings::{self, DeviceSettings};
use crate::device::setup::Setup;
use crate::device::{Device, DeviceEvent};
use crate::error::Error;
use crate::model::Model;
use crate::settings_text::{from_json, from_toml, typed};

/// A reading may be of any of so many latest rows.
const ROWS_KEPT: usize = 4096;

/// Corrects one device's rows as they arrive. It starts from the model's fleet prior and learns from
/// its own rows, so it gives the same values as `undrift run` with `fleet.learn = false`.
///
/// An episode begins with the first row after [`Corrector::end_episode`]. If the model was trained
/// without an episode column, episodes also end where `undrift run` would cut them.
#[derive(Clone)]
pub struct Corrector {
    setup: Setup,
    /// What the setup was made from; the settings are JSON.
    settings: String,
    cohort: String,
    device: Device,
    /// How often what is applied has changed.
    changes: u64,
    frozen: bool,
    lateness: Lateness,
    prepared: Vec<f64>,
    row: Vec<f64>,
    events: Vec<DeviceEvent>,
    alarms: Vec<Alarm>,
    /// As of the end of the last episode, until the next begins.
    ended: Option<Vec<Posterior>>,
    /// How many it has been given.
    anchors: usize,
    refusals: Vec<Error>,
}

/// A row after correction.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Corrected<'a> {
    /// The whole row, in the order of [`Model::columns`].
    pub values: &'a [f64],
    /// Whether anything was changed.
    pub status: Status,
}

impl Corrector {
    /// A corrector for a device with no history, with the default settings.
    pub fn new(model: &Model) -> Self {
        Self::from_setup(Setup::with_defaults(model))
    }

    /// As [`Corrector::new`], with the `[correction]`, `[channels.NAME]`, `[alarms]`, `[anchors]`,
    /// `[fleet]`, `[particles]` and `[aforl]` tables of a pipeline file, as TOML.
    ///
    /// # Errors
    /// If a setting is unknown or wrong, or names a channel that the model lacks.
    pub fn with_settings(model: &Model, toml: &str) -> Result<Self, Error> {
        Self::with_json(model, &from_toml(toml, "the settings")?.to_string())
    }

    fn with_json(model: &Model, json: &str) -> Result<Self, Error> {
        let settings: DeviceSettings = typed(&from_json(json)?, "the settings")?;
        settings::check(&settings)?;
        if settings.correction.hindsight {
            return Err(Error::usage(
                "a corrector takes rows as they come, so it has no hindsight. Use `undrift run --hindsight`.",
            ));
        }
        Ok(Self { settings: json.to_owned(), ..Self::from_setup(Setup::new(model, &settings)?) })
    }

    /// Starts again as this device of this cohort, which may be empty. With a model that
    /// `undrift run --save-model` wrote, the device goes on as that run left it.
    #[must_use]
    pub fn for_device(self, device: &str, cohort: &str) -> Self {
        let prior = self.setup.fleet_stats().prior(cohort);
        let setup = Setup { prior, ..self.setup };
        Self {
            device: listening(&setup, device),
            settings: self.settings,
            cohort: cohort.to_owned(),
            ..Self::from_setup(setup)
        }
    }

    /// Takes an outside fact. One from the past revises what is believed now, and one from the
    /// future waits for its rows.
    ///
    /// # Errors
    /// If it names an unknown channel, makes no sense, is older than the last 128 episodes, or is a
    /// reading that none of the last 4,096 rows is near. An error about an anchor that waited is
    /// in [`Corrector::take_refusals`].
    pub fn anchor(&mut self, anchor: Anchor) -> Result<(), Error> {
        anchor.check(self.setup.model.channels()).map_err(refusal)?;
        let earlier = self.refusals.len();
        self.anchors += 1;
        self.device.tell(
            &self.setup,
            ReceivedAnchor { anchor, received: f64::MIN, number: self.anchors },
            &mut self.events,
        );
        self.file_events();
        if let Some(ended) = &mut self.ended {
            let revised = self.device.posteriors(&self.setup).into_iter().zip(ended.iter());
            *ended = revised
                .map(|(new, old)| Posterior { forecast: old.forecast, conformal: old.conformal, ..new })
                .collect();
        }
        self.refusals.drain(earlier..).next().map_or(Ok(()), Err)
    }

    /// Why anchors that had waited for their rows could not be used, since the last call.
    pub fn take_refusals(&mut self) -> Vec<Error> {
        std::mem::take(&mut self.refusals)
    }

    fn from_setup(setup: Setup) -> Self {
        Self {
            device: listening(&setup, ""),
            setup,
            settings: "{}".to_owned(),
            cohort: String::new(),
            changes: 0,
            frozen: false,
            lateness: Lateness::default(),
            prepared: Vec::new(),
            row: Vec::new(),
            events: Vec::new(),
            alarms: Vec::new(),
            ended: None,
            anchors: 0,
            refusals: Vec::new(),
        }
    }

    /// Takes the next row and returns it corrected.
    ///
    /// `row` is in the order of [`Model::columns`], with NaN for a missing value. `time` is in
    /// seconds, or in the units of the numeric time column that the model was trained on. A row
    /// earlier than the last of its episode is [late](Status::Late); after 20 of those on end, the
    /// clock is taken to have been set back. At times that the device has been through, it takes 4,096.
    ///
    /// # Errors
    /// If the row has the wrong length or the time is not finite. The row is then not taken.
    pub fn push(&mut self, time: f64, row: &[f64]) -> Result<Corrected<'_>, Error> {
        let columns = self.setup.observation().norms.mean.len();
        if row.len() != columns {
            return Err(Error::usage(format!(
                "the row has {} values, but the model needs {columns}: {}.",
                row.len(),
                crate::text::listed(&self.setup.model.columns())
            )));
        }
        finite_time(time)?;
        let arrival = self.lateness.admit(time, self.device.is_late(time));
        if arrival == RowArrival::ClockReset {
            self.device.forget_clock(&self.setup);
        }
        let (late, mut prepared) = (arrival == RowArrival::Late, std::mem::take(&mut self.prepared));
        row.clone_into(&mut prepared);
        self.setup.prepare(&mut prepared);
        if late {
            self.device.bound(&self.setup, &prepared, &mut self.events);
        } else {
            if self.device.is_cut(&self.setup, time) {
                self.end_episode();
            }
            let learn = !self.frozen && !self.setup.model.quirks().is_off(&prepared);
            self.device.push(&self.setup, time, &prepared, learn, &mut self.events);
            self.ended = None;
        }
        self.file_events();
        self.row.clear();
        self.row.extend_from_slice(row);
        let mut status = Status::Unchanged;
        for (channel, value) in self.device.applier().corrected(&prepared) {
            if let Some(value) = self.setup.domains.written(channel, prepared[channel], value) {
                self.row[channel] = value;
                status = Status::Corrected;
            }
        }
        self.prepared = prepared;
        Ok(Corrected { values: &self.row, status: if late { Status::Late } else { status } })
    }

    /// Ends the episode: a trip, a shift, a cycle. Without an open one, it does nothing.
    pub fn end_episode(&mut self) {
        self.device.end_episode(&self.setup, &mut self.events);
        self.file_events();
    }

    /// What is believed now about each of [`Model::channels`].
    pub fn posterior(&self) -> Vec<Posterior> {
        self.ended.clone().unwrap_or_else(|| self.device.posteriors(&self.setup))
    }

    /// Stops learning, as during maintenance. Rows are still corrected as before.
    pub fn freeze(&mut self) {
        self.frozen = true;
    }

    /// Learns from rows again.
    pub fn unfreeze(&mut self) {
        self.frozen = false;
    }

    /// The alarms raised and cleared since the last call.
    pub fn take_alarms(&mut self) -> Vec<Alarm> {
        std::mem::take(&mut self.alarms)
    }

    fn file_events(&mut self) {
        for event in self.events.drain(..) {
            match event {
                DeviceEvent::Alarm(alarm) => self.alarms.push(alarm),
                DeviceEvent::Episode(report) => self.ended = Some(report.posteriors),
                DeviceEvent::Refused { why, .. } => self.refusals.push(refusal(why)),
                DeviceEvent::Applied { .. } => self.changes += 1,
                DeviceEvent::Lesson(_) => {}
            }
        }
    }
}

fn listening(setup: &Setup, name: &str) -> Device {
    let mut device = Device::new(setup, name);
    device.listen(ROWS_KEPT);
    device
}

fn finite_time(time: f64) -> Result<f64, Error> {
    let wrong = || Error::usage(format!("the row's time is {time}. Give a finite number of seconds."));
    time.is_finite().then_some(time).ok_or_else(wrong)
}

fn refusal(why: String) -> Error {
    Error::usage(format!("the anchor cannot be used: {}.", why.trim_end_matches('.')))
}

impl std::fmt::Debug for Corrector {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_struct("Corrector")
            .field("model", &self.setup.model)
            .field("frozen", &self.frozen)
            .finish_non_exhaustive()
    }
}
