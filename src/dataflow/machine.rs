//! What a device's rows are given to: the estimator, or in hindsight's second pass, its plan.

use serde::{Deserialize, Serialize};

use crate::calibration::{Calibration, Drift};
use crate::device::{Backfill, Device, Event, Setup};

#[derive(Serialize, Deserialize)]
pub enum Machine {
    Causal(Box<Device>),
    #[serde(skip)]
    Backfill(Box<Backfill>),
}

impl Machine {
    pub fn device(&mut self) -> Option<&mut Device> {
        if let Self::Causal(device) = self { Some(device) } else { None }
    }

    #[inline(always)]
    pub fn is_cut(&self, setup: &Setup, seconds: f64) -> bool {
        match self {
            Self::Causal(device) => device.is_cut(setup, seconds),
            Self::Backfill(plan) => plan.is_cut(),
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
        events: &mut Vec<Event>,
    ) {
        match self {
            Self::Causal(device) => device.push(setup, seconds, row, learn, events),
            Self::Backfill(plan) => plan.push(setup, row, written, events),
        }
    }

    pub fn end_episode(&mut self, setup: &Setup, events: &mut Vec<Event>) {
        match self {
            Self::Causal(device) => device.end_episode(setup, events),
            Self::Backfill(plan) => plan.end_episode(events),
        }
    }

    #[inline(always)]
    pub fn corrections(&self) -> &[(usize, Calibration)] {
        match self {
            Self::Causal(device) => device.corrections(),
            Self::Backfill(plan) => plan.corrections(),
        }
    }

    /// The mean and the standard deviation of a channel's drift.
    pub fn drift(&self, channel: usize) -> (Drift, Drift) {
        match self {
            Self::Causal(device) => device.drift(channel),
            Self::Backfill(plan) => plan.drift(channel),
        }
    }
}
