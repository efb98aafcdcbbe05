//! Follows one segment's blind channels: it gathers the places, weighs the particles, and commits to one mode.

use serde::{Deserialize, Serialize};

use super::cloud::{OffsetCloud, PriorComponent};
use super::places::{Obstacle, PlaceLikelihood, Places, is_within_reach};
use crate::numeric::{Random, seeded};
use crate::observation::dynamics::region::Region;
use crate::observation::residual::ResidualModel;
use crate::tuning::Tuning;

/// An obstacle's probability is at most this, falls by `FORGETTING` with each segment, and is dropped below `FAINT`.
const SUREST: f64 = 0.5;
const FORGETTING: f64 = 0.02;
const FAINT: f64 = 0.02;
const MOST_OBSTACLES: usize = 16;
/// A path fits the region, or strays from it, if its mean reach is above or below these.
const FITTING_REACH: f64 = 0.8;
const STRAYING_REACH: f64 = 0.5;
/// The particles are drawn anew when a gain's estimate has moved by this share.
const GAIN_MOVED: f64 = 0.05;

/// What the search needs from the model, the settings and the filter.
pub struct SearchContext<'a> {
    pub region: &'a Region,
    pub tuning: &'a Tuning,
    pub is_closed_loop: bool,
    /// Whether the mode is `correct`.
    pub presumes: bool,
    /// The blind channels' estimated gains.
    pub gains: Vec<f64>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct OffsetSearch {
    pub places: Places,
    /// `None` until it is needed, and again whenever the prior changes.
    cloud: Option<OffsetCloud>,
    /// The gains with which the particles were weighed.
    gains: Vec<f64>,
    /// In closed loop, the offsets that the policy is to be shown; otherwise empty.
    pub committed: Vec<f64>,
    /// In open loop, the blind channels whose offsets the path's shape has pinned down.
    pub pinned: Vec<usize>,
    /// In open loop, whether no offset fits the path into the region.
    pub strays: bool,
    /// The probability, before the segment, that a blind channel is off.
    pub p_drift: f64,
    /// These two outlast the segment.
    obstacles: Vec<Obstacle>,
    has_met_limits: bool,
    /// Random numbers depend on these two alone, so a restart does not show in them.
    seed: u64,
    draws: u64,
}

impl OffsetSearch {
    pub fn new(seed: u64) -> Self {
        Self { seed, ..Self::default() }
    }

    fn random(&mut self) -> Random {
        self.draws += 1;
        seeded(self.seed, self.draws)
    }

    fn likelihood<'a>(&'a self, context: &SearchContext<'a>) -> PlaceLikelihood<'a> {
        let SearchContext { region, tuning, is_closed_loop, presumes, .. } = *context;
        // A policy keeps what it is shown within the region, so in closed loop visits partly confirm the estimate.
        let support =
            if is_closed_loop { tuning.support_in_loop * f64::from(self.is_walled(region)) } else { tuning.support };
        // A firm edge cannot be crossed, whatever the policy does.
        let support = support + region.firmness * (tuning.firm_support - support);
        let new_obstacle =
            tuning.new_obstacle * tuning.obstacle_if_drifting.powf(if presumes { 1.0 } else { self.p_drift });
        PlaceLikelihood {
            region,
            places: &self.places,
            obstacles: &self.obstacles,
            gains: &self.gains,
            tuning,
            support,
            new_obstacle,
        }
    }

    pub fn forget_prior(&mut self) {
        self.cloud = None;
    }

    /// Whether the region's edges are known to be limits. If not, they may be only the policy's habits.
    pub fn is_walled(&self, region: &Region) -> bool {
        region.is_walled || self.has_met_limits
    }

    /// The variance of each offset that might have gone unseen. A plant that moves freely between limits would have met
    /// one in the wrong place. For any other, only the start tells.
    pub fn hidden(&self, region: &Region) -> Vec<f64> {
        let share = f64::from(!self.is_walled(region) || self.places.has_paused);
        let of = |&variance: &f64| share * if self.places.start.is_some() { variance } else { 1.0 };
        region.start_variances.iter().map(of).collect()
    }

    /// Takes the position of a plant whose policy is `shown` another. Returns whether the evidence has changed.
    pub fn watch_stay(&mut self, region: &Region, reading: &[f64], shown: &[f64], presumes: bool) -> bool {
        if !self.is_walled(region) || !self.places.is_stalled(region, shown != reading, presumes) {
            return false;
        }
        if !self.places.stall(region, reading, shown) {
            self.forget_prior();
        }
        true
    }

    /// Weighs the evidence so far, and returns the likelihood for a group with this many channels. `prior` gives the
    /// filter's prior, if the particles must be drawn.
    pub fn conclude(
        &mut self,
        channels: usize,
        context: &SearchContext<'_>,
        prior: impl FnOnce() -> Vec<PriorComponent>,
    ) -> ResidualModel {
        let mut random = self.random();
        let has_found_walls = !self.is_walled(context.region) && self.places.has_contact();
        self.has_met_limits |= has_found_walls;
        let gain_moved = self.gains.iter().zip(&context.gains).any(|(old, new)| (new / old - 1.0).abs() > GAIN_MOVED);
        let mut cloud = self.cloud.take().filter(|_| !gain_moved && !has_found_walls).unwrap_or_else(|| {
            self.gains.clone_from(&context.gains);
            OffsetCloud::new(prior(), &self.likelihood(context), &mut random)
        });
        cloud.reweigh(&self.likelihood(context), &mut random);
        if context.is_closed_loop {
            self.committed.resize(self.gains.len(), 0.0);
            // Without walls, nothing would refute a wrong mode.
            self.committed = match self.is_walled(context.region) {
                true => cloud.heaviest_mode(&self.committed, context.region.length),
                false => cloud.clear_mean(),
            };
        } else {
            let (region, likelihood) = (context.region, self.likelihood(context));
            let mode = cloud.heaviest_mode(&vec![0.0; self.gains.len()], region.length);
            let reach = likelihood.mean_reach(&mode);
            let pinned = (0..mode.len()).filter(|&axis| reach >= FITTING_REACH && likelihood.pins(&mode, axis));
            self.pinned = pinned.map(|axis| region.channels[axis]).collect();
            self.strays = reach < STRAYING_REACH;
        }
        self.cloud.insert(cloud).likelihood(&context.region.channels, channels, &mut random)
    }

    /// Ends the segment, and remembers the impasses that the likeliest offsets leave to an obstacle.
    pub fn finish(&mut self, context: &SearchContext<'_>) {
        let mut found = Vec::new();
        if let Some(cloud) = &self.cloud
            && !self.places.impasses.is_empty()
        {
            let likelihood = self.likelihood(context);
            let offsets = cloud.heaviest_mode(&vec![0.0; self.gains.len()], context.region.length);
            found.extend(self.places.impasses.iter().map(|impasse| Obstacle {
                position: likelihood.position(&impasse.reading, &offsets).into_vec(),
                probability: SUREST * likelihood.blame_on_obstacle(impasse, &offsets),
            }));
        }
        self.obstacles.iter_mut().for_each(|known| known.probability *= 1.0 - FORGETTING);
        for new in found {
            let is_replaced = |known: &Obstacle| {
                known.probability <= new.probability && is_within_reach(context.region, &known.position, &new.position)
            };
            self.obstacles.retain(|known| !is_replaced(known));
            self.obstacles.push(new);
        }
        self.obstacles.retain(|known| known.probability > FAINT);
        self.obstacles.sort_by(|a, b| b.probability.total_cmp(&a.probability));
        self.obstacles.truncate(MOST_OBSTACLES);
        (self.places, self.cloud, self.pinned, self.strays) = (Places::default(), None, Vec::new(), false);
    }
}
