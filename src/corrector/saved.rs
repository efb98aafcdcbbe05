//! A control loop as bytes, [sealed](crate::sealed) like a model. Postcard has no field names, so any
//! change to what is stored needs a new version, and a reader for the old one.

use serde::{Deserialize, Serialize};

use super::Corrector;
use super::stepper::{Stepper, Waiting};
use crate::calibration::Posterior;
use crate::device::{Alarm, Device, Lateness};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::sealed::{Flaw, Seal};

const SEAL: Seal = Seal { signature: b"UNDRIFTL", version: 1 };

/// What the control thread keeps.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Place {
    pub in_background: bool,
    pub time: Option<f64>,
    pub awaits_action: bool,
    pub has_skipped: bool,
    pub unlearned: u64,
    pub alarms: Vec<Alarm>,
}

#[derive(Serialize, Deserialize)]
struct Saved {
    model: Vec<u8>,
    settings: String,
    cohort: String,
    device: Device,
    frozen: bool,
    lateness: Lateness,
    ended: Option<Vec<Posterior>>,
    anchors: usize,
    waiting: Option<Waiting>,
    place: Place,
}

pub fn write(Stepper { corrector, waiting, .. }: Stepper, place: Place) -> Result<Vec<u8>> {
    let Corrector { setup, settings, cohort, device, frozen, lateness, ended, anchors, .. } = corrector;
    let model = setup.model.to_bytes()?;
    SEAL.close(&Saved { model, settings, cohort, device, frozen, lateness, ended, anchors, waiting, place })
        .map(|(bytes, _)| bytes)
}

pub fn read(bytes: &[u8]) -> Result<(Stepper, Place)> {
    let refusal = |flaw: Flaw| match flaw {
        Flaw::Newer(version) => Error::failure(format!(
            "the saved corrector has format version {version}, and this undrift reads up to {}. Upgrade undrift.",
            SEAL.version
        )),
        _ => Error::failure("the saved corrector is damaged or cut short. Copy it again, or start a new one."),
    };
    let (Saved { model, settings, cohort, device, frozen, lateness, ended, anchors, waiting, place }, _) =
        SEAL.open(bytes).map_err(refusal)?;
    let fresh = Corrector::with_json(&Model::from_bytes(&model)?, &settings)?.for_device("", &cohort);
    Ok((Stepper::new(Corrector { device, frozen, lateness, ended, anchors, ..fresh }, waiting), place))
}
