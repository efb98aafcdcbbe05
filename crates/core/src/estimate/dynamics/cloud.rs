//! Sequential Monte Carlo for the blind channels' offsets, whose posterior has many modes.
//!
//! The filter's prior is a mixture `p`. The particles follow `q × L`, where `L` is the likelihood and the proposal `q`
//! has the same components with flatter weights, so that unlikely hypotheses keep particles too. When few particles
//! carry the weight, they are resampled and moved by Metropolis-Hastings.

use rand::RngExt;
use rand_distr::StandardNormal;
use serde::{Deserialize, Serialize};

use super::places::{EvidenceCount, PlaceLikelihood};
use crate::forecast::conformal::MvNormal;
use crate::numeric::kernels::{Cholesky, Whitener, add_columns, add_scaled, dot};
use crate::numeric::{Matrix, Random, softmax};
use crate::observation::dynamics::region::{Position, squared_distance};
use crate::observation::residual::ResidualModel;

/// The particles are resampled when their effective number falls below this share.
const LEAST_EFFECTIVE: f64 = 0.1;
const SWEEPS: usize = 2;
/// The share of the moves that draw anew from the proposal, which can find a mode again that had died out.
const REDRAWN: f64 = 0.3;
/// How many particles are tried as the centre of the heaviest mode.
const CENTRES: usize = 12;
/// The kernels by which the filter is given the likelihood.
const KERNELS: usize = 192;

/// One Gaussian of the filter's prior for the offsets.
pub struct PriorComponent {
    pub weight: f64,
    pub normal: MvNormal,
}

#[derive(Clone, Serialize, Deserialize)]
struct ProposalComponent {
    /// Its weight in the prior and in the proposal.
    weight: f64,
    share: f64,
    mean: Vec<f64>,
    root: Matrix,
    inverse_root: Matrix,
    half_log_det: f64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct OffsetParticle {
    log_weight: f64,
    /// The densities at its offsets.
    prior: f64,
    proposal: f64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct OffsetCloud {
    components: Vec<ProposalComponent>,
    /// Particle after particle.
    offsets: Vec<f64>,
    particles: Vec<OffsetParticle>,
    /// The standard deviation of the kernel. It also blurs the prior, so that exactly no offset has a density.
    kernel: f64,
    weighed: EvidenceCount,
}

/// Systematic resampling: the indices of `count` draws by weights that sum to one. `start` is from zero to one.
fn systematic(weights: &[f64], count: usize, start: f64) -> Vec<usize> {
    let mut drawn = Vec::with_capacity(count);
    let mut total = 0.0;
    for (index, weight) in weights.iter().enumerate() {
        total += weight * count as f64;
        while drawn.len() < count && drawn.len() as f64 + start < total {
            drawn.push(index);
        }
    }
    drawn
}

impl ProposalComponent {
    fn draw(&self, random: &mut Random) -> Position {
        let noise: Position = self.mean.iter().map(|_| random.sample::<f64, _>(StandardNormal)).collect();
        let mut offsets = Position::from_slice(&self.mean);
        add_columns(&mut offsets, self.root.as_slice(), &noise);
        offsets
    }

    fn density(&self, offsets: &[f64]) -> f64 {
        let whitened = |row: usize| -> f64 {
            (0..=row).map(|at| self.inverse_root[(row, at)] * (offsets[at] - self.mean[at])).sum()
        };
        let squares: f64 = (0..offsets.len()).map(|row| whitened(row).powi(2)).sum();
        if squares > 200.0 { 0.0 } else { (-0.5 * squares - self.half_log_det).exp() }
    }
}

impl OffsetCloud {
    pub fn new(prior: Vec<PriorComponent>, likelihood: &PlaceLikelihood<'_>, random: &mut Random) -> Self {
        let size = likelihood.gains.len();
        let kernel = likelihood.tuning.offset_kernel.max(1e-3);
        let total: f64 = prior.iter().map(|one| one.weight.sqrt()).sum();
        let component = |PriorComponent { weight, normal }| {
            let covariance = normal.covariance + Matrix::identity(size, size) * kernel * kernel;
            let Whitener { inverse_root, half_log_det } = Whitener::new(covariance.clone());
            let root = Cholesky::new(covariance).lower.lower_triangle();
            let share = f64::sqrt(weight) / total;
            ProposalComponent { weight, share, mean: normal.mean.data.into(), root, inverse_root, half_log_det }
        };
        let components = prior.into_iter().map(component).collect();
        let mut cloud =
            Self { components, offsets: Vec::new(), particles: Vec::new(), kernel, weighed: likelihood.places.count() };
        let shares = Vec::from_iter(cloud.components.iter().map(|one| one.share));
        let count = (likelihood.tuning.offset_particles as usize * size).clamp(KERNELS, 1 << 16);
        for index in systematic(&shares, count, random.random()) {
            let offsets = cloud.components[index].draw(random);
            cloud.particles.push(cloud.particle(&offsets, likelihood.total(&offsets)));
            cloud.offsets.extend(offsets);
        }
        cloud.rejuvenate(likelihood, random);
        cloud
    }

    fn particle(&self, offsets: &[f64], log_weight: f64) -> OffsetParticle {
        let mut particle = OffsetParticle { log_weight, prior: 0.0, proposal: f64::MIN_POSITIVE };
        for component in &self.components {
            let density = component.density(offsets);
            particle.prior += component.weight * density;
            particle.proposal += component.share * density;
        }
        particle
    }

    fn size(&self) -> usize {
        self.components[0].mean.len()
    }

    fn of(&self, particle: usize) -> &[f64] {
        &self.offsets[particle * self.size()..][..self.size()]
    }

    /// Weighs the evidence that has come since the last call.
    pub fn reweigh(&mut self, likelihood: &PlaceLikelihood<'_>, random: &mut Random) {
        let weighed = std::mem::replace(&mut self.weighed, likelihood.places.count());
        if weighed == self.weighed {
            return;
        }
        let size = self.size();
        for (particle, offsets) in self.particles.iter_mut().zip(self.offsets.chunks_exact(size)) {
            particle.log_weight += likelihood.since(&weighed, offsets);
        }
        self.rejuvenate(likelihood, random);
    }

    /// The particles' weights under `q × L`.
    fn weights(&self) -> Vec<f64> {
        let mut weights = Vec::from_iter(self.particles.iter().map(|particle| particle.log_weight));
        softmax(&mut weights);
        weights
    }

    fn rejuvenate(&mut self, likelihood: &PlaceLikelihood<'_>, random: &mut Random) {
        let weights = self.weights();
        let count = weights.len();
        let is_degenerate = dot(&weights, &weights).recip() < LEAST_EFFECTIVE * count as f64;
        if !is_degenerate {
            return;
        }
        let shares = Vec::from_iter(self.components.iter().map(|one| one.share));
        let (mut moved, mut particles) = (Vec::with_capacity(self.offsets.len()), Vec::with_capacity(count));
        for copies in systematic(&weights, count, random.random()).chunk_by(|a, b| a == b) {
            let parent = self.of(copies[0]);
            let parent_fit = likelihood.total(parent);
            for &index in copies {
                let mut offsets = Position::from_slice(parent);
                let mut particle = OffsetParticle { log_weight: parent_fit, ..self.particles[index] };
                for _ in 0..SWEEPS {
                    let is_redrawn = random.random_bool(REDRAWN);
                    let tried = if is_redrawn {
                        let index = systematic(&shares, 1, random.random()).first().copied().unwrap_or(0);
                        self.components[index].draw(random)
                    } else {
                        let stride = likelihood.region.length * random.random::<f64>();
                        offsets.iter().map(|at| at + stride * random.sample::<f64, _>(StandardNormal)).collect()
                    };
                    let other = self.particle(&tried, likelihood.total(&tried));
                    let odds = if is_redrawn { 1.0 } else { other.proposal / particle.proposal };
                    if random.random::<f64>() < odds * (other.log_weight - particle.log_weight).exp() {
                        (offsets, particle) = (tried, other);
                    }
                }
                moved.extend(offsets);
                particles.push(OffsetParticle { log_weight: 0.0, ..particle });
            }
        }
        (self.offsets, self.particles) = (moved, particles);
    }

    /// The particles' weights under `p × L`.
    fn posterior(&self) -> Vec<f64> {
        let mut weights = self.weights();
        weights.iter_mut().zip(&self.particles).for_each(|(weight, one)| *weight *= one.prior / one.proposal);
        let total = weights.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        weights.iter_mut().for_each(|weight| *weight /= total);
        weights
    }

    /// Each offset's posterior mean, or zero if that is within a standard deviation of it.
    pub fn clear_mean(&self) -> Vec<f64> {
        let weights = self.posterior();
        let of = |axis: usize| {
            let moment = |power: i32| -> f64 {
                weights.iter().enumerate().map(|(index, weight)| weight * self.of(index)[axis].powi(power)).sum()
            };
            if 2.0 * moment(1).powi(2) > moment(2) { moment(1) } else { 0.0 }
        };
        (0..self.size()).map(of).collect()
    }

    /// The mean of the heaviest neighbourhood of the posterior. The mean of two modes would be a place that nothing can
    /// refute. It tries the neighbourhoods of `current` and of some particles.
    pub fn heaviest_mode(&self, current: &[f64], length: f64) -> Vec<f64> {
        let weights = self.posterior();
        // The biweight kernel, about as wide as a Gaussian of this length.
        let steepness = (6.0 * length * length).recip();
        let mass = |index: usize, centre: &[f64]| {
            weights[index] * (1.0 - steepness * squared_distance(self.of(index), centre)).max(0.0).powi(2)
        };
        let drawn = systematic(&weights, CENTRES, 0.5);
        let centres = drawn.iter().map(|&index| self.of(index)).chain([current]);
        let weighed = centres.map(|centre| ((0..weights.len()).map(|index| mass(index, centre)).sum::<f64>(), centre));
        let Some((total, centre)) = weighed.max_by(|a, b| a.0.total_cmp(&b.0)).filter(|best| best.0 > 0.0) else {
            return current.to_vec();
        };
        let mut mode = vec![0.0; current.len()];
        (0..weights.len()).for_each(|index| add_scaled(&mut mode, mass(index, centre) / total, self.of(index)));
        mode
    }

    /// The likelihood as a sum of kernels, `L(b) ∝ Σ N(b; b_i, kernel²) / q(b_i)` for draws `b_i` from `q × L`. Each is
    /// a mode of a residual model on the drift of a group with this many channels, of which `blind` have these offsets.
    pub fn likelihood(&self, blind: &[usize], channels: usize, random: &mut Random) -> ResidualModel {
        let drawn = systematic(&self.weights(), KERNELS, random.random());
        let centres = Matrix::from_fn(blind.len(), drawn.len(), |axis, at| self.of(drawn[at])[axis] / self.kernel);
        let weights = Matrix::from_fn(blind.len(), 2 * channels, |axis, at| f64::from(at == blind[axis]) / self.kernel);
        let mut shares = Vec::from_iter(drawn.iter().map(|&index| -self.particles[index].proposal.ln()));
        let total = softmax(&mut shares.clone());
        shares.iter_mut().for_each(|share| *share -= total);
        // So many degrees of freedom make the kernels Gaussian.
        ResidualModel { log_mode_shares: shares, ..ResidualModel::plain(weights, centres, 1e3) }
    }
}
