//! The library's way in: one device, a row at a time.

use serde::Deserialize;

use crate::calibration::{Posterior, Status};
use crate::device::settings::{self, ByChannel, CorrectionSettings};
use crate::device::{Alarm, Device, Event, Setup};
use crate::error::Error;
use crate::model::Model;
use crate::settings_text::{from_toml, typed};

/// After this many late rows on end, the clock is taken to have been set back.
const MOST_LATE_ROWS: usize = 20;

/// Corrects one device's rows as they arrive. It gives the same values as `undrift run`.
///
/// An episode begins with the first row after [`Corrector::end_episode`]. If the model was trained
/// without an episode column, episodes also end where `undrift run` would cut them.
#[derive(Clone)]
pub struct Corrector {
    setup: Setup,
    device: Device,
    frozen: bool,
    late_rows: usize,
    row: Vec<f64>,
    events: Vec<Event>,
    alarms: Vec<Alarm>,
    /// As of the end of the last episode, until the next begins.
    ended: Option<Vec<Posterior>>,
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

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    correction: CorrectionSettings,
    channels: ByChannel,
}

impl Corrector {
    /// A corrector for a device with no history, with the default settings.
    pub fn new(model: &Model) -> Self {
        Self::from_setup(Setup::with_defaults(model))
    }

    /// As [`Corrector::new`], with the `[correction]` and `[channels.NAME]` tables of a pipeline
    /// file, as TOML.
    ///
    /// # Errors
    /// If a setting is unknown or wrong, or names a channel that the model lacks.
    pub fn with_settings(model: &Model, toml: &str) -> Result<Self, Error> {
        let Settings { correction, channels } = typed(&from_toml(toml, "the settings")?, "the settings")?;
        settings::check(&correction, &channels)?;
        Ok(Self::from_setup(Setup::new(model, &correction, &channels)?))
    }

    fn from_setup(setup: Setup) -> Self {
        Self {
            device: Device::new(&setup),
            setup,
            frozen: false,
            late_rows: 0,
            row: Vec::new(),
            events: Vec::new(),
            alarms: Vec::new(),
            ended: None,
        }
    }

    /// Takes the next row and returns it corrected.
    ///
    /// `row` is in the order of [`Model::columns`], with NaN for a missing value. `time` is in
    /// seconds, or in the units of the numeric time column that the model was trained on. A row
    /// earlier than the last of its episode is [late](Status::Late); after 20 of those on end, the
    /// clock is taken to have been set back.
    ///
    /// # Errors
    /// If the row has the wrong length or the time is not finite. The row is then not taken.
    pub fn push(&mut self, time: f64, row: &[f64]) -> Result<Corrected<'_>, Error> {
        let columns = self.setup.belief().norms.mean.len();
        if row.len() != columns {
            return Err(Error::usage(format!(
                "the row has {} values, but the model needs {columns}: {}.",
                row.len(),
                crate::text::listed(&self.setup.model.columns())
            )));
        }
        if !time.is_finite() {
            return Err(Error::usage(format!("the row's time is {time}. Give a finite number of seconds.")));
        }
        if self.late_rows == MOST_LATE_ROWS {
            self.device.forget_clock(&self.setup);
        }
        let late = self.device.is_late(time);
        self.late_rows = if late { self.late_rows + 1 } else { 0 };
        if late {
            self.device.bound(&self.setup, row, &mut self.events);
        } else {
            if self.device.is_cut(&self.setup, time) {
                self.end_episode();
            }
            self.device.push(&self.setup, time, row, !self.frozen, &mut self.events);
            self.ended = None;
        }
        self.file_events();
        self.row.clear();
        self.row.extend_from_slice(row);
        let mut status = Status::Unchanged;
        for &(channel, calibration) in self.device.corrections().iter().filter(|(channel, _)| row[*channel].is_finite())
        {
            (self.row[channel], status) = (calibration.correct(row[channel]), Status::Corrected);
        }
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
                Event::Alarm(alarm) => self.alarms.push(alarm),
                Event::Episode(report) => self.ended = Some(report.posteriors),
                Event::Applied { .. } => {}
            }
        }
    }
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
