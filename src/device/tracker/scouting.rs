//! Lets each group's network look at the open segment.

use serde::{Deserialize, Serialize};

use super::Tracker;
use crate::belief::norms::Tick;
use crate::belief::summary::Shape;
use crate::belief::{self, Belief, Group};
use crate::calibration::Drift;
use crate::device::Setup;
use crate::estimate::particles::scout::{Diagnostics, Look, Scout};
use crate::estimate::particles::start::{Start, fresh};
use crate::estimate::{Marginal, Reading, Soundings};
use crate::forecast::conformal::Spread;
use crate::numeric::{Matrix, Vector, seeded};

/// A share of the broad law's variance is added to the linear posterior's. Particles are there to find other
/// modes, and a needle of certainty would hold them all.
const BLUR: f64 = 0.05;

#[derive(Clone, Serialize, Deserialize)]
pub struct Scouting {
    /// By group.
    scouts: Vec<Scout>,
    /// Of the last look; `None` if no network had anything to say.
    pub diagnostics: Option<Diagnostics>,
    pub soundings: Soundings,
    /// Random numbers depend on these two alone, so a restart does not show in them.
    seed: u64,
    looks: u64,
}

impl Scouting {
    /// `None` if the belief is all linear.
    pub fn new(setup: &Setup, seed: u64) -> Option<Box<Self>> {
        let (scouts, diagnostics, soundings) = Default::default();
        let has_network = setup.belief().groups.iter().any(|group| group.nonlinear.is_some());
        has_network
            .then(|| Box::new(Self { scouts, diagnostics, soundings, seed: seed ^ setup.particles.seed, looks: 0 }))
    }

    pub fn restart(&mut self, belief: &Belief) {
        (self.scouts, self.soundings) = (vec![Scout::default(); belief.groups.len()], Soundings::new());
    }

    /// Frees the particles and the windows of a segment that has ended.
    pub fn rest(&mut self) {
        self.scouts.clear();
    }
}

/// Each channel by itself.
fn spread_of(marginals: &[Option<Marginal>], group: &Group) -> Spread {
    let of = |pick: fn(&Marginal) -> Drift| {
        let drifts = group.channels().iter().map(|&channel| marginals[channel].as_ref().map_or(Drift::NONE, pick));
        let (biases, log_gains): (Vec<f64>, Vec<f64>) = drifts.map(|drift| (drift.bias, drift.log_gain)).unzip();
        Vector::from_vec([biases, log_gains].concat())
    };
    Spread {
        mean: of(Marginal::mean),
        covariance: Matrix::from_diagonal(&of(Marginal::deviation).map(|size| size * size)),
    }
}

impl Tracker {
    /// Takes the screened row, and returns whether it is time for a look.
    pub(super) fn scout(&mut self, setup: &Setup, tick: Tick) -> bool {
        let Some(scouting) = self.scouting.as_mut() else { return false };
        let mut is_due = false;
        for (scout, group) in scouting.scouts.iter_mut().zip(&setup.belief().groups) {
            let Some(nonlinear) = &group.nonlinear else { continue };
            if !tick.regular {
                scout.trail.window.clear();
            }
            let is_evidence = |column: usize| self.screen.stale[column] == 0.0 && self.noisy[column] == 0;
            let row = group
                .columns
                .iter()
                .map(|&column| if is_evidence(column) { self.screen.value[column] } else { f64::NAN });
            scout.trail.push(&nonlinear.network, row, self.since_prediction, setup.particles.windows);
            is_due |= scout.is_due(nonlinear);
        }
        is_due
    }

    /// Renews the soundings. `shapes` are what the linear belief last measured.
    pub(super) fn sound(&mut self, setup: &Setup, start: belief::Start, stage: usize, shapes: &[Shape]) {
        let Some(scouting) = &mut self.scouting else { return };
        let (belief, estimator, moment) = (setup.belief(), &self.follower.estimator, self.follower.now.moment);
        scouting.looks += 1;
        (scouting.diagnostics, scouting.soundings) = (None, vec![None; belief.groups.len()]);
        let mut random = seeded(scouting.seed, scouting.looks);
        for (index, (scout, group)) in scouting.scouts.iter_mut().zip(&belief.groups).enumerate() {
            let Some(nonlinear) = &group.nonlinear else { continue };
            let linear = || {
                let (mut filter, stage) = (estimator.filters[index].clone(), &group.stages(start)[stage]);
                let reading = Reading { stage, norms: &belief.norms, shapes, sounding: None, moment };
                let unexpected = filter.unexpected(group, &reading);
                filter.measure(group, &reading, true);
                let expected = filter.spread(group, moment);
                let broad = unexpected.unwrap_or_else(|| fresh(expected.mean.clone(), &group.free_gain));
                let covariance = expected.covariance + &broad.covariance * BLUR;
                Start::new(&Spread { covariance, ..expected }, &broad, setup.particles.safety)
            };
            let set = || estimator.set(index).filter(|_| setup.fleet.truncate);
            let (particles, aforl, believed) = (&setup.particles, &setup.aforl, spread_of(&self.marginals, group));
            let look =
                Look { nonlinear, free_gain: &group.free_gain, particles, aforl, believed, linear: &linear, set: &set };
            if let Some((sounding, diagnostics)) = scout.look(&look, &mut random) {
                scouting.soundings[index] = Some(sounding);
                scouting.diagnostics = Some(scouting.diagnostics.map_or(diagnostics, |other| other.and(diagnostics)));
            }
        }
    }

    pub(super) fn soundings(&self) -> Soundings {
        self.scouting.as_ref().map_or_else(Soundings::new, |scouting| scouting.soundings.clone())
    }
}
