//! Sequential Monte Carlo for a constant drift: iterated batch importance sampling.
//!
//! Particles that were only reweighted would collapse. So a new cloud is tempered, through `prior × likelihood^power`
//! with a rising power, and whenever few particles carry the weight they are resampled and moved by Metropolis steps.

use rand::RngExt;
use serde::{Deserialize, Serialize};

use super::proposal::InitialProposal;
use super::settings::ParticleSettings;
use crate::forecast::conformal::MvNormal;
use crate::numeric::{Matrix, Random, Vector, softmax};

/// Tempering takes the rest of the likelihood at once after this many steps.
const MOST_STEPS: usize = 24;
/// A cloud whose effective size falls below this share in one step no longer stands for the posterior.
const COLLAPSED: f64 = 0.04;
/// The shares of the proposals that are new draws, which can find a lost mode, and whole differences
/// between two particles, which can hop between modes.
const NEW_DRAWS: f64 = 0.1;
const HOPS: f64 = 0.1;
/// The other proposals are a log-uniform share of such a difference, which is at least this.
const SHORTEST: f64 = 0.03;
/// This share of a broad draw is added, so that copies of one particle can separate.
const JITTER: f64 = 0.02;

/// The log likelihood of each column.
pub type ParticleLogLikelihood<'a> = &'a dyn Fn(&Matrix) -> Vec<f64>;

#[derive(Clone, Serialize, Deserialize)]
pub struct ParticleCloud {
    pub start: InitialProposal,
    /// A column for each particle.
    pub points: Matrix,
    log_weights: Vec<f64>,
    log_likelihoods: Vec<f64>,
    /// The effective sample size after the last step, before any resampling.
    pub effective_size: f64,
}

/// A particle whose likelihood is not finite is ruled out.
fn evaluate(likelihood: ParticleLogLikelihood<'_>, points: &Matrix) -> Vec<f64> {
    likelihood(points).into_iter().map(|value| if value.is_finite() { value } else { f64::NEG_INFINITY }).collect()
}

/// `1 / Σ w²`, or zero if no particle is alive.
fn effective_size(mut log_weights: Vec<f64>) -> f64 {
    softmax(&mut log_weights);
    let size = log_weights.iter().map(|weight| weight * weight).sum::<f64>().recip();
    if size.is_finite() { size } else { 0.0 }
}

impl ParticleCloud {
    /// Draws from `start`, with no evidence yet.
    pub fn drawn(start: InitialProposal, count: usize, random: &mut Random) -> Self {
        let points = Matrix::from_columns(&(0..count).map(|_| start.draw(random)).collect::<Vec<_>>());
        let zeros = vec![0.0; count];
        Self { start, points, log_weights: zeros.clone(), log_likelihoods: zeros, effective_size: count as f64 }
    }

    /// Draws from `start`, and tempers to the posterior. `None` if all particles die.
    pub fn new(
        start: InitialProposal,
        likelihood: ParticleLogLikelihood<'_>,
        settings: &ParticleSettings,
        random: &mut Random,
    ) -> Option<Self> {
        let mut cloud = Self::drawn(start, settings.count, random);
        cloud.log_likelihoods = evaluate(likelihood, &cloud.points);
        let mut power = 0.0;
        for step in 1..=MOST_STEPS {
            let more = if step == MOST_STEPS { 1.0 - power } else { cloud.next_power(1.0 - power, settings) };
            cloud.log_weights = cloud.reweighted(more);
            power += more;
            if !cloud.refresh(likelihood, power, power < 1.0 - 1e-9, settings, random) {
                return None;
            }
            if power >= 1.0 - 1e-9 {
                break;
            }
        }
        Some(cloud)
    }

    /// Reweights by the ratio of a new likelihood to the last. Returns whether the cloud has not collapsed.
    pub fn advance(
        &mut self,
        likelihood: ParticleLogLikelihood<'_>,
        settings: &ParticleSettings,
        random: &mut Random,
    ) -> bool {
        let earlier = std::mem::replace(&mut self.log_likelihoods, evaluate(likelihood, &self.points));
        for ((weight, now), before) in self.log_weights.iter_mut().zip(&self.log_likelihoods).zip(earlier) {
            *weight += if before.is_finite() { now - before } else { f64::NEG_INFINITY };
        }
        self.refresh(likelihood, 1.0, false, settings, random) && self.effective_size >= COLLAPSED * self.len()
    }

    fn len(&self) -> f64 {
        self.log_weights.len() as f64
    }

    fn reweighted(&self, power: f64) -> Vec<f64> {
        self.log_weights.iter().zip(&self.log_likelihoods).map(|(weight, value)| weight + power * value).collect()
    }

    /// The largest power of the likelihood, up to `most`, that leaves enough effective particles.
    fn next_power(&self, most: f64, settings: &ParticleSettings) -> f64 {
        let bears = |power: f64| effective_size(self.reweighted(power)) >= settings.resample_below * self.len();
        if bears(most) {
            return most;
        }
        let (mut low, mut high) = (most * 1e-6, most);
        for _ in 0..8 {
            let middle = (low * high).sqrt();
            *(if bears(middle) { &mut low } else { &mut high }) = middle;
        }
        low
    }

    /// Resamples and moves if the effective size is low, or `anyway`. Returns whether any particle is alive.
    fn refresh(
        &mut self,
        likelihood: ParticleLogLikelihood<'_>,
        power: f64,
        anyway: bool,
        settings: &ParticleSettings,
        random: &mut Random,
    ) -> bool {
        self.effective_size = effective_size(self.log_weights.clone());
        let is_alive = self.effective_size > 0.0;
        if is_alive && (anyway || self.effective_size < settings.resample_below * self.len()) {
            self.resample(random);
            (0..settings.moves).for_each(|_| self.rejuvenate(likelihood, power, random));
        }
        is_alive
    }

    /// Systematic resampling.
    fn resample(&mut self, random: &mut Random) {
        let mut chosen = Vec::new();
        let mut owed = random.random::<f64>();
        for (particle, weight) in self.weights().into_iter().enumerate() {
            owed += weight * self.len();
            chosen.extend(std::iter::repeat_n(particle, owed as usize));
            owed = owed.fract();
        }
        chosen.resize(self.log_weights.len(), chosen[0]);
        self.points = self.points.select_columns(&chosen);
        self.log_likelihoods = chosen.iter().map(|&particle| self.log_likelihoods[particle]).collect();
        self.log_weights.fill(0.0);
    }

    /// One differential-evolution Metropolis step of every particle, whose proposals have the posterior's own scale.
    fn rejuvenate(&mut self, likelihood: ParticleLogLikelihood<'_>, power: f64, random: &mut Random) {
        let count = self.points.ncols();
        let mut proposals = self.points.clone();
        let mut is_new = vec![false; count];
        for (mut proposal, is_new) in proposals.column_iter_mut().zip(&mut is_new) {
            let kind: f64 = random.random();
            *is_new = kind < NEW_DRAWS;
            if *is_new {
                proposal.copy_from(&self.start.draw(random));
                continue;
            }
            let share = if kind < NEW_DRAWS + HOPS { 1.0 } else { SHORTEST.powf(random.random()) };
            for sign in [share, -share] {
                proposal.axpy(sign, &self.points.column(random.random_range(0..count)), 1.0);
            }
            proposal.axpy(JITTER * share, &self.start.broad.draw_apart(random), 1.0);
        }
        let values = evaluate(likelihood, &proposals);
        let [prior, new_prior] = [&self.points, &proposals].map(|points| self.start.log_densities(points));
        for particle in 0..count {
            let by_prior = if is_new[particle] { 0.0 } else { new_prior[particle] - prior[particle] };
            if random.random::<f64>().ln() < by_prior + power * (values[particle] - self.log_likelihoods[particle]) {
                self.points.set_column(particle, &proposals.column(particle));
                self.log_likelihoods[particle] = values[particle];
            }
        }
    }

    /// The normalised weights.
    pub fn weights(&self) -> Vec<f64> {
        let mut weights = self.log_weights.clone();
        softmax(&mut weights);
        weights
    }

    /// Each particle's log posterior density, up to a constant.
    pub fn log_posteriors(&self) -> Vec<f64> {
        let priors = self.start.log_densities(&self.points);
        priors.into_iter().zip(&self.log_likelihoods).map(|(prior, likelihood)| prior + likelihood).collect()
    }

    /// The particle of the highest posterior density.
    pub fn likeliest(&self) -> Vector {
        let densities = self.log_posteriors();
        let best = (0..densities.len()).max_by(|&a, &b| densities[a].total_cmp(&densities[b]));
        self.points.column(best.unwrap_or(0)).into_owned()
    }

    /// The mean and the covariance under these weights, which need not sum to one.
    pub fn moments(&self, weights: &[f64]) -> MvNormal {
        let weights = Vector::from_column_slice(weights) / weights.iter().sum::<f64>();
        let mean = &self.points * &weights;
        let apart = self.points.map_with_location(|axis, at, value| (value - mean[axis]) * weights[at].sqrt());
        MvNormal { mean, covariance: &apart * apart.transpose() }
    }
}
