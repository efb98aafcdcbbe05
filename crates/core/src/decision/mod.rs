//! Decides, by least expected loss, whether a departure that the filter has found is the sensor's and is corrected.
//!
//! The evidence is a device's [moving] statistics, which the filter was not fitted to, compared with their healthy
//! [baseline]. [risk] weighs each departure against the ways in which a machine can change, [sequential] follows that
//! risk over time, and [recurrence] tests whether all sensors drift at once.

pub mod baseline;
pub mod moving;
pub mod recurrence;
pub mod risk;
pub mod sequential;

use serde::{Deserialize, Serialize};

use crate::calibration::Drift;

/// What a channel's departure is attributed to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    /// There is no departure worth correcting.
    #[default]
    None,
    /// It is corrected.
    Sensor,
    /// Someone has said that it is the sensor.
    Confirmed,
    /// It has the form of drift, but nothing shows that the quantity did not really change.
    Uncorroborated,
    /// Undoing it would not make the rows look healthy.
    Unexplained,
    /// The machine has changed.
    Machine,
}

impl Cause {
    pub fn is_sensor(self) -> bool {
        matches!(self, Self::Sensor | Self::Confirmed)
    }

    /// Whether the sensor counts as off. Any `applied` drift does if the cause is the sensor or none; otherwise, it
    /// must exceed the tolerance.
    pub fn holds_off(self, applied: Drift, tolerance: f64) -> bool {
        applied.size() > if self == Self::None || self.is_sensor() { 0.0 } else { tolerance }
    }

    pub fn is_suspect(self) -> bool {
        matches!(self, Self::Uncorroborated | Self::Unexplained)
    }
}
