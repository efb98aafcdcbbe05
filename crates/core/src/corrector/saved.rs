//! A control loop as bytes, [sealed](crate::store::sealed) like a model.

use serde::{Deserialize, Serialize};

use super::Corrector;
use super::stepper::{PendingObservation, Stepper};
use crate::calibration::Posterior;
use crate::device::alarms::Alarm;
use crate::device::lateness::Lateness;
use crate::device::stored::StoredDevice;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::store::cache::FINGERPRINT;
use crate::store::sealed::{FrameError, Framing};
use crate::store::{VERSION, version1};

const SEAL: Framing = Framing { signature: b"UNDRIFTL", upgrade: version1::corrector };

/// What the control thread keeps.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ControlState {
    pub in_background: bool,
    pub time: Option<f64>,
    pub awaits_action: bool,
    pub has_skipped: bool,
    pub unlearned: u64,
    pub alarms: Vec<Alarm>,
}

#[derive(Serialize, Deserialize)]
struct StoredControlLoop {
    /// Of the estimator that wrote the device's cache.
    #[serde(default)]
    fingerprint: String,
    #[serde(with = "serde_bytes")]
    model: Vec<u8>,
    settings: String,
    cohort: String,
    device: StoredDevice,
    frozen: bool,
    lateness: Lateness,
    ended: Option<Vec<Posterior>>,
    anchors: usize,
    waiting: Option<PendingObservation>,
    place: ControlState,
}

pub fn write(Stepper { corrector, waiting, .. }: Stepper, place: ControlState) -> Result<Vec<u8>> {
    let Corrector { setup, settings, cohort, device, frozen, lateness, ended, anchors, .. } = corrector;
    let fingerprint = FINGERPRINT.to_owned();
    let model = setup.model.bytes().to_vec();
    let device = StoredDevice::new(&device, &setup)?;
    SEAL.close(&StoredControlLoop {
        fingerprint,
        model,
        settings,
        cohort,
        device,
        frozen,
        lateness,
        ended,
        anchors,
        waiting,
        place,
    })
    .map(|(bytes, _)| bytes)
}

pub fn read(bytes: &[u8]) -> Result<(Stepper, ControlState)> {
    let refusal = |flaw: FrameError| match flaw {
        FrameError::Newer(version) => Error::failure(format!(
            "the saved corrector has format version {version}, and this undrift reads up to {VERSION}. Upgrade undrift."
        )),
        FrameError::Unreadable(cause) => Error::failure(format!(
            "the saved corrector is damaged, or from a newer release: {cause}. Upgrade undrift, or start a new one."
        )),
        _ => Error::failure("the saved corrector is damaged or cut short. Copy it again, or start a new one."),
    };
    let (
        StoredControlLoop {
            fingerprint,
            model,
            settings,
            cohort,
            device,
            frozen,
            lateness,
            ended,
            anchors,
            waiting,
            place,
        },
        _,
    ) = SEAL.open(bytes).map_err(refusal)?;
    let fresh = Corrector::with_json(&Model::from_bytes(&model)?, &settings)?.for_device("", &cohort);
    let device = device
        .restore(&fresh.setup, "", fingerprint == FINGERPRINT)
        .map_err(FrameError::Unreadable)
        .map_err(refusal)?;
    Ok((Stepper::new(Corrector { device, frozen, lateness, ended, anchors, ..fresh }, waiting), place))
}
