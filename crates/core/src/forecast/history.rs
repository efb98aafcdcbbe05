//! What one device has learned from its own past.

use serde::{Deserialize, Serialize};

use super::moments::VarMoments;
use super::transitions::TransitionStats;
use super::var::{Var, scatter};
use crate::packed::{PackedCovariance, PackedFloats};

/// The sums decay by this share per episode, so that a device's behaviour may change.
const FORGETTING: f64 = 0.01;
/// The fleet's steps count as no more than this many of the device's own.
const MOST_FLEET_STEPS: f64 = 300.0;

/// The sufficient statistics of some segments, for one group of channels.
#[derive(Clone, Serialize, Deserialize)]
pub struct History {
    pub transitions: TransitionStats,
    pub moments: VarMoments,
}

impl History {
    pub fn none(channels: usize) -> Self {
        Self { transitions: TransitionStats::none(channels), moments: VarMoments::default() }
    }

    pub fn add(&mut self, episode: &mut Self) {
        for (sum, new) in self.transitions.sums().zip(episode.transitions.sums()) {
            *sum = (1.0 - FORGETTING) * *sum + *new;
        }
        if episode.moments.steps() > 0.0 {
            self.moments.0 *= 1.0 - FORGETTING * episode.moments.steps();
            self.moments.add(1.0, &episode.moments.0);
        }
    }

    /// Leaves out what a sensor that has since been replaced did.
    pub fn forget(&mut self, channel: usize) {
        self.transitions.forget(channel);
        self.moments = VarMoments::default();
    }

    /// The covariance of this device's next step. A device has too few steps to show all of it, so
    /// `coupled` false keeps only each channel's own variance from them.
    pub fn step(&self, fleet: &Var, coupled: bool) -> PackedCovariance {
        if self.moments.steps() == 0.0 {
            return fleet.packed_step.clone();
        }
        let own = scatter(&self.moments, &fleet.weights);
        let trust = fleet.steps.min(MOST_FLEET_STEPS);
        let channels = own.nrows() / 2;
        let own =
            own.map_with_location(|a, b, value| if a == b || coupled && a.max(b) < channels { value } else { 0.0 });
        PackedCovariance::new(&((trust * &fleet.step + own) / (trust + self.moments.steps())))
    }
}

/// A history as it is kept between episodes.
#[derive(Clone, Serialize, Deserialize)]
pub struct PackedHistory {
    transitions: PackedFloats,
    /// Not rounded, since a step is a small difference between these sums.
    moments: Box<[f64]>,
    size: usize,
}

impl PackedHistory {
    pub fn new(History { mut transitions, moments }: History) -> Self {
        let sums: Vec<f64> = transitions.sums().map(|sum| *sum).collect();
        let size = moments.0.nrows();
        let mut triangle = Vec::with_capacity(size * (size + 1) / 2);
        triangle.extend(moments.packed());
        Self { transitions: PackedFloats::new(&sums), moments: triangle.into(), size }
    }

    pub fn unpack(&self, channels: usize) -> History {
        let mut transitions = TransitionStats::none(channels);
        let sums = self.transitions.unpack(transitions.sums().count());
        transitions.sums().zip(sums).for_each(|(sum, value)| *sum = value);
        History { transitions, moments: VarMoments::unpack(&self.moments, self.size) }
    }
}
