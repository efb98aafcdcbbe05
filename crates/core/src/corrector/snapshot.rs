//! A copy of what is applied to a device's rows at one moment, without the estimator's state.

use crate::calibration::Drift;
use crate::device::Device;
use crate::device::applier::Applier;
use crate::device::setup::Setup;

pub struct CorrectionSnapshot {
    applier: Applier,
    /// The mean and the standard deviation of each channel's drift.
    drifts: Vec<(Drift, Drift)>,
    prepared: Vec<f64>,
}

impl CorrectionSnapshot {
    pub fn of(device: &Device, setup: &Setup) -> Self {
        let drifts = (0..setup.policies.len()).map(|channel| device.drift(channel)).collect();
        Self { applier: device.applier().clone(), drifts, prepared: Vec::new() }
    }

    /// Corrects the row in place, and gives the channels' standard errors.
    pub fn correct(&mut self, setup: &Setup, row: &mut [f64], errors: &mut [f64]) {
        let Self { applier, drifts, prepared } = self;
        (*row).clone_into(prepared);
        setup.prepare(prepared);
        applier.bound(setup, prepared, 0, &mut Vec::new());
        for (channel, value) in applier.written(setup, prepared) {
            row[channel] = value;
        }
        for (channel, (error, drift)) in errors.iter_mut().zip(drifts).enumerate() {
            *error = setup.standard_error(channel, *drift, prepared[channel]);
        }
    }
}
