//! Incidents: one alarm when each begins and one when it ends, however long it lasts.

use serde::{Deserialize, Serialize};

use crate::calibration::Interval;

/// What an alarm is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum AlarmKind {
    /// A sensor is held to err by more than its tolerance.
    Drift,
    /// A sensor has repeated one value for far longer than it ever did in the reference.
    Stuck,
    /// The machine does something that the reference never did.
    ProcessChange,
    /// A channel's bias is changing steadily, and is forecast to pass its tolerance.
    Due,
    /// An episode's estimate lies outside the conformal set round its forecast.
    ForecastMiss,
    /// Many devices have raised the same kind of alarm at about the same time.
    FleetShift,
    /// A channel departs from the others, and it may be the sensor or the machine. Its values pass through.
    Suspect,
    /// A sensor has stopped reporting, or a whole device has if the alarm names no channel.
    Silent,
}

impl AlarmKind {
    /// The word used in the `alarms` table.
    pub fn name(self) -> &'static str {
        match self {
            Self::Drift => "drift",
            Self::Stuck => "stuck",
            Self::ProcessChange => "process_change",
            Self::Due => "due",
            Self::ForecastMiss => "forecast_miss",
            Self::FleetShift => "fleet_shift",
            Self::Suspect => "suspect",
            Self::Silent => "silent",
        }
    }
}

/// The beginning or the end of an incident.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Alarm {
    /// What it is about.
    pub kind: AlarmKind,
    /// The sensor, unless it concerns the whole device.
    pub channel: Option<String>,
    /// True when the incident begins, false when it clears.
    pub raised: bool,
    /// The device's row, counted from zero, at which the incident was raised.
    pub since_row: u64,
    /// The channel's bias, in its own units.
    pub bias: Option<Interval>,
    /// The channel's gain.
    pub gain: Option<Interval>,
    /// For [`AlarmKind::Due`]: the time until the tolerance is passed, in the units of the rows' time.
    pub due_in: Option<f64>,
    /// When an incident that is being raised is estimated to have begun, on the scale of the rows' time.
    #[serde(default)]
    pub onset: Option<f64>,
    /// What happened, in plain words.
    pub message: String,
}

/// An incident has just been raised or cleared.
#[derive(Clone, Copy)]
pub struct IncidentChange {
    pub raised: bool,
    pub since_row: u64,
}

impl IncidentChange {
    /// An alarm without an estimate. `onset` counts only if it is raised.
    pub fn alarm(
        self,
        kind: AlarmKind,
        channel: Option<&str>,
        onset: impl Into<Option<f64>>,
        message: impl Into<String>,
    ) -> Alarm {
        let Self { raised, since_row } = self;
        let channel = channel.map(str::to_owned);
        let onset = if raised { onset.into() } else { None };
        Alarm { kind, channel, raised, since_row, bias: None, gain: None, due_in: None, onset, message: message.into() }
    }
}

/// One kind of trouble on one sensor. It is raised at once, but clears only after a calm spell, so
/// it does not flap.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Incident {
    since_row: Option<u64>,
    calm_since: Option<u64>,
}

/// What the evidence says at one row.
#[derive(Clone, Copy)]
pub enum Indication {
    Trouble,
    Unclear,
    Calm,
}

impl Incident {
    pub fn raised_at(row: u64) -> Self {
        Self { since_row: Some(row), ..Self::default() }
    }

    pub fn since_row(self) -> Option<u64> {
        self.since_row
    }

    pub fn is_open(self) -> bool {
        self.since_row.is_some()
    }

    /// Raises the incident on trouble, and clears it after `calm_rows` rows of calm.
    pub fn update(&mut self, indication: Indication, row: u64, calm_rows: u64) -> Option<IncidentChange> {
        match (indication, self.since_row) {
            (Indication::Trouble, None) => {
                self.since_row = Some(row);
                Some(IncidentChange { raised: true, since_row: row })
            }
            (Indication::Calm, Some(since_row)) => {
                (row.saturating_sub(*self.calm_since.get_or_insert(row)) >= calm_rows).then(|| {
                    *self = Self::default();
                    IncidentChange { raised: false, since_row }
                })
            }
            _ => {
                self.calm_since = None;
                None
            }
        }
    }
}
