//! Lets each group's network look at the open segment.

use serde::{Deserialize, Serialize};

use super::Tracker;
use crate::calibration::Drift;
use crate::device::setup::Setup;
use crate::estimate::filter::SegmentInput;
use crate::estimate::marginal::Marginal;
use crate::estimate::network::NetworkLikelihoods;
use crate::estimate::particles::proposal::{InitialProposal, fresh};
use crate::estimate::particles::smc::{Diagnostics, SmcContext, SmcState};
use crate::forecast::conformal::MvNormal;
use crate::numeric::{Matrix, Vector, seeded};
use crate::observation::norms::RowWeight;
use crate::observation::summary::SummaryStats;
use crate::observation::{self, Group, ObservationModel};

/// A share of the broad law's variance is added to the linear posterior's. Particles are there to find other
/// modes, and a needle of certainty would hold them all.
const BLUR: f64 = 0.05;

#[derive(Clone, Serialize, Deserialize)]
pub struct SmcStates {
    /// By group.
    scouts: Vec<SmcState>,
    /// Of the last look; `None` if no network had anything to say.
    pub diagnostics: Option<Diagnostics>,
    pub networks: NetworkLikelihoods,
    /// Random numbers depend on these two alone, so a restart does not show in them.
    seed: u64,
    looks: u64,
}

impl SmcStates {
    /// `None` if the belief is all linear.
    pub fn new(setup: &Setup, seed: u64) -> Option<Box<Self>> {
        let (scouts, diagnostics, networks) = Default::default();
        let has_network = setup.observation().groups.iter().any(|group| group.nonlinear.is_some());
        has_network
            .then(|| Box::new(Self { scouts, diagnostics, networks, seed: seed ^ setup.particles.seed, looks: 0 }))
    }

    pub fn restart(&mut self, observation: &ObservationModel) {
        (self.scouts, self.networks) = (vec![SmcState::default(); observation.groups.len()], NetworkLikelihoods::new());
    }

    /// Frees the particles and the windows of a segment that has ended.
    pub fn rest(&mut self) {
        self.scouts.clear();
    }
}

/// Each channel by itself.
fn spread_of(marginals: &[Option<Marginal>], group: &Group) -> MvNormal {
    let of = |pick: fn(&Marginal) -> Drift| {
        let drifts = group.channels().iter().map(|&channel| marginals[channel].as_ref().map_or(Drift::NONE, pick));
        let (biases, log_gains): (Vec<f64>, Vec<f64>) = drifts.map(|drift| (drift.bias, drift.log_gain)).unzip();
        Vector::from_vec([biases, log_gains].concat())
    };
    MvNormal {
        mean: of(Marginal::mean),
        covariance: Matrix::from_diagonal(&of(Marginal::deviation).map(|size| size * size)),
    }
}

impl Tracker {
    /// Takes the screened row, and returns whether it is time for a look.
    pub(super) fn scout(&mut self, setup: &Setup, tick: RowWeight) -> bool {
        let Some(smc) = self.smc.as_mut() else { return false };
        let mut is_due = false;
        for (scout, group) in smc.scouts.iter_mut().zip(&setup.observation().groups) {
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

    /// Renews the network likelihoods. `shapes` are what the linear belief last measured.
    pub(super) fn sound(
        &mut self,
        setup: &Setup,
        start: observation::SegmentStart,
        stage: usize,
        shapes: &[SummaryStats],
    ) {
        let Some(smc) = &mut self.smc else { return };
        let (observation, estimator, moment) =
            (setup.observation(), &self.journaled.estimator, self.journaled.now.moment);
        smc.looks += 1;
        (smc.diagnostics, smc.networks) = (None, vec![None; observation.groups.len()]);
        let mut random = seeded(smc.seed, smc.looks);
        for (index, (scout, group)) in smc.scouts.iter_mut().zip(&observation.groups).enumerate() {
            let Some(nonlinear) = &group.nonlinear else { continue };
            let linear = || {
                let (mut filter, stage) = (estimator.filters[index].clone(), &group.stages(start)[stage]);
                let reading = SegmentInput { stage, norms: &observation.norms, shapes, network: None, moment };
                let unexpected = filter.unexpected(group, &reading);
                filter.measure(group, &reading, true);
                let expected = filter.spread(group, moment);
                let broad = unexpected.unwrap_or_else(|| fresh(expected.mean.clone(), &group.free_gain));
                let covariance = expected.covariance + &broad.covariance * BLUR;
                InitialProposal::new(&MvNormal { covariance, ..expected }, &broad, setup.particles.safety)
            };
            let set = || estimator.set(index).filter(|_| setup.fleet.truncate);
            let (particles, aforl, believed) = (&setup.particles, &setup.aforl, spread_of(&self.marginals, group));
            let look = SmcContext {
                nonlinear,
                free_gain: &group.free_gain,
                particles,
                aforl,
                believed,
                linear: &linear,
                set: &set,
            };
            if let Some((network, diagnostics)) = scout.look(&look, &mut random) {
                smc.networks[index] = Some(network);
                smc.diagnostics = Some(smc.diagnostics.map_or(diagnostics, |other| other.and(diagnostics)));
            }
        }
    }

    pub(super) fn networks(&self) -> NetworkLikelihoods {
        self.smc.as_ref().map_or_else(NetworkLikelihoods::new, |smc| smc.networks.clone())
    }
}
