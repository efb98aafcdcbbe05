//! What a device's rows are given to: the estimator, or in hindsight's second pass, its plan.

use undrift_core::calibration::Drift;
use undrift_core::device::applier::Applier;
use undrift_core::device::hindsight::backfill::Backfill;
use undrift_core::device::setup::Setup;
use undrift_core::device::{Device, DeviceEvent};
use undrift_core::model::warm_start::DeviceSummary;

pub enum RowProcessor {
    Causal(Box<Device>),
    /// With how the first pass left the device.
    Backfill(Box<Backfill>, DeviceSummary),
}

impl RowProcessor {
    pub fn device(&mut self) -> Option<&mut Device> {
        if let Self::Causal(device) = self { Some(device) } else { None }
    }

    #[inline(always)]
    pub fn is_cut(&self, setup: &Setup, seconds: f64) -> bool {
        match self {
            Self::Causal(device) => device.is_cut(setup, seconds),
            Self::Backfill(plan, _) => plan.is_cut(),
        }
    }

    #[inline(always)]
    pub fn push(
        &mut self,
        setup: &Setup,
        seconds: f64,
        row: &[f64],
        learn: bool,
        written: bool,
        events: &mut Vec<DeviceEvent>,
    ) {
        match self {
            Self::Causal(device) => device.push(setup, seconds, row, learn, events),
            Self::Backfill(plan, _) => plan.push(setup, row, written, events),
        }
    }

    pub fn end_episode(&mut self, setup: &Setup, events: &mut Vec<DeviceEvent>) {
        match self {
            Self::Causal(device) => device.end_episode(setup, events),
            Self::Backfill(plan, _) => plan.end_episode(events),
        }
    }

    pub fn mixed(&self, setup: &Setup, channel: usize) -> Option<String> {
        if let Self::Causal(device) = self { device.mixed(setup, channel) } else { None }
    }

    #[inline(always)]
    pub fn applier(&self) -> &Applier {
        match self {
            Self::Causal(device) => device.applier(),
            Self::Backfill(plan, _) => plan.applier(),
        }
    }

    pub fn standing(&self, setup: &Setup) -> DeviceSummary {
        match self {
            Self::Causal(device) => device.standing(setup),
            Self::Backfill(_, standing) => standing.clone(),
        }
    }

    /// Those that the device's rows have not reached.
    pub fn anchors_waiting(&self) -> usize {
        match self {
            Self::Causal(device) => device.anchors_waiting(),
            Self::Backfill(plan, _) => plan.anchors_unused,
        }
    }

    /// The mean and the standard deviation of a channel's drift.
    pub fn drift(&self, channel: usize) -> (Drift, Drift) {
        match self {
            Self::Causal(device) => device.drift(channel),
            Self::Backfill(plan, _) => plan.drift(channel),
        }
    }
}
