//! What a device's rows are given to: the estimator, or in hindsight's second pass, its plan.

use undrift_core::calibration::Drift;
use undrift_core::device::Device;
use undrift_core::device::applier::Applier;
use undrift_core::device::event::DeviceEvent;
use undrift_core::device::hindsight::backfill::Backfill;
use undrift_core::device::ingest::RowConsumer;
use undrift_core::device::setup::Setup;
use undrift_core::model::warm_start::DeviceSummary;

pub enum RowProcessor {
    Causal(Box<Device>),
    /// The plan, and the device's summary at the end of the first pass.
    Backfill(Box<Backfill>, DeviceSummary),
}

impl RowProcessor {
    pub fn device(&mut self) -> Option<&mut Device> {
        if let Self::Causal(device) = self { Some(device) } else { None }
    }

    #[inline(always)]
    pub fn consumer(&mut self) -> RowConsumer<'_> {
        match self {
            Self::Causal(device) => RowConsumer::Causal(device),
            Self::Backfill(plan, _) => RowConsumer::Backfill(plan),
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

    pub fn summary(&self, setup: &Setup) -> DeviceSummary {
        match self {
            Self::Causal(device) => device.summary(setup),
            Self::Backfill(_, summary) => summary.clone(),
        }
    }

    /// The number of anchors that the device's rows have not reached.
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
