//! Weighs one hypothesis against a measurement: an iterated Kalman update under each other relation.

use super::gaussian::Gaussian;
use super::hypothesis::{MEMORY, NORMAL_GAIN, SLOTS, apparent_in, is_log_gain};
use super::measurement::{CandidateModel, Measurement};
use super::network::NetworkLikelihood;
use super::solve::{Jacobian, LinearUpdate, solve};
use crate::numeric::kernels::{add_columns, add_outer, add_scaled, column};
use crate::numeric::{Matrix, Vector, softmax};
use crate::observation::features::CorrectedFeatures;
use crate::observation::residual::ResidualModel;

const MOST_ROUNDS: usize = 6;
/// The rounds end once no log gain moves by more than this.
const SETTLED_GAIN: f64 = 0.2;
/// The line also errs by the bias's move times the log gain's, which must be below this.
const SETTLED_PRODUCT: f64 = 0.03;
const LONGEST_STRIDE: f64 = 0.6;
/// No log gain goes beyond this, a factor of twenty.
pub const WILDEST_LOG_GAIN: f64 = 3.0;
/// A relation with a smaller share is left out of the covariance.
const NEGLIGIBLE: f64 = 1e-3;
/// A residual is of ordinary size up to this multiple of the reference's variance.
const ORDINARY_NOISE: f64 = 1.3;

/// Which of a measurement's candidates to try.
pub enum Candidates {
    All,
    /// In order, until one leaves a residual of ordinary size.
    UntilOneFits,
    /// All, if the list is empty.
    Only(Vec<usize>),
}

pub struct Update {
    pub log_evidence: f64,
    /// The posterior mean of the whole state.
    pub mean: Vec<f64>,
    pub fits: Vec<CandidateUpdate>,
    /// The mean of the fits' means.
    moved: Vector,
}

/// The update under one candidate.
pub struct CandidateUpdate {
    pub candidate: usize,
    pub share: f64,
    pub log_evidence: f64,
    /// The residual at the posterior mean, in the likeliest mode.
    pub residual: Vector,
    pub solved: LinearUpdate,
}

impl Update {
    pub fn new(prior: &Gaussian, seen: &Measurement<'_>, candidates: &Candidates) -> Self {
        let (centre, log_jacobian) = tilt(prior, seen);
        let (mut point, mut fits) = (centre.clone(), Vec::with_capacity(seen.candidates.len()));
        for (index, candidate) in seen.candidates.iter().enumerate() {
            if matches!(candidates, Candidates::Only(only) if !only.is_empty() && !only.contains(&index)) {
                continue;
            }
            let (solved, residual) = iterate(prior, &centre, &mut point, seen, candidate);
            let fits_well = solved.noise < ORDINARY_NOISE;
            let log_evidence = solved.log_evidence + candidate.log_chance + log_jacobian;
            fits.push(CandidateUpdate { candidate: index, share: 0.0, log_evidence, residual, solved });
            if fits_well && matches!(candidates, Candidates::UntilOneFits) {
                break;
            }
        }
        Self::mixed(prior, &centre, fits)
    }

    /// The update by a network's network likelihood, whose components are the candidates.
    pub fn by_network(prior: &Gaussian, network: &NetworkLikelihood, least_noise: f64) -> Self {
        let channels = prior.mean.len() / SLOTS;
        let drifts = || (0..channels).map(|channel| apparent_in(&prior.mean, channel));
        let apparent: Vec<f64> = drifts().map(|drift| drift.bias).chain(drifts().map(|drift| drift.log_gain)).collect();
        let places: Vec<usize> = (0..prior.free.len()).filter(|&at| prior.free[at] % SLOTS <= NORMAL_GAIN).collect();
        let axis = |&at: &usize| prior.free[at] / SLOTS + channels * usize::from(is_log_gain(prior.free[at]));
        let axes: Vec<usize> = places.iter().map(axis).collect();
        let fit = |(candidate, component): (usize, &ResidualModel)| {
            let mut residual = Vector::zeros(2 * channels);
            add_columns(residual.as_mut_slice(), component.weights.as_slice(), &apparent);
            let slope = Jacobian { columns: component.weights.select_columns(&axes), places: places.clone() };
            let solved = solve(component, residual.as_slice(), &slope, &prior.covariance, least_noise);
            let residual = residual_at_mean(residual, &slope, component, &solved);
            CandidateUpdate {
                candidate,
                share: 0.0,
                log_evidence: solved.log_evidence + component.chance.ln(),
                residual,
                solved,
            }
        };
        let mut fits: Vec<CandidateUpdate> = network.components.iter().enumerate().map(fit).collect();
        if network.commits {
            fits.sort_by(|a, b| b.log_evidence.total_cmp(&a.log_evidence));
            fits.truncate(1);
        }
        Self::mixed(prior, &prior.mean, fits)
    }

    fn mixed(prior: &Gaussian, centre: &[f64], mut fits: Vec<CandidateUpdate>) -> Self {
        let mut shares: Vec<f64> = fits.iter().map(|fit| fit.log_evidence).collect();
        let (log_evidence, mut point) = (softmax(&mut shares), centre.to_vec());
        let mut moved = Vector::zeros(prior.free.len());
        for (fit, share) in fits.iter_mut().zip(shares) {
            fit.share = share;
            moved.axpy(share, &fit.solved.mean, 1.0);
        }
        place(&mut point, centre, &prior.free, &moved);
        Self { log_evidence, mean: point, fits, moved }
    }

    fn likely(&self) -> impl Iterator<Item = &CandidateUpdate> {
        self.fits.iter().filter(|fit| fit.share > NEGLIGIBLE)
    }

    /// The log evidence that a hypothesis with this one's uncertainty would get from an ordinary
    /// residual. No other hypothesis is likely to do much better.
    pub fn hope(&self, seen: &Measurement<'_>) -> f64 {
        let ordinary = |fit: &CandidateUpdate| seen.candidates[fit.candidate].log_chance + fit.solved.ordinary;
        self.fits.iter().map(ordinary).fold(self.log_evidence, f64::max)
    }

    pub fn best(&self) -> &CandidateUpdate {
        self.fits.iter().fold(&self.fits[0], |best, fit| if fit.share > best.share { fit } else { best })
    }

    pub fn variance(&self, prior: &Gaussian, entry: usize) -> f64 {
        let Some(at) = prior.place(entry) else { return 0.0 };
        let change = |fit: &CandidateUpdate| {
            fit.share * (fit.solved.variance_change(at) + (fit.solved.mean[at] - self.moved[at]).powi(2))
        };
        let total: f64 = self.likely().map(|fit| fit.share).sum();
        (prior.covariance[(at, at)] + self.likely().map(change).sum::<f64>() / total).max(0.0)
    }

    /// Turns the prior into the posterior.
    pub fn apply(&self, state: &mut Gaussian) {
        state.mean.copy_from_slice(&self.mean);
        let total: f64 = self.likely().map(|fit| fit.share).sum();
        for fit in self.likely() {
            fit.solved.add_covariance_change(fit.share / total, &mut state.covariance);
            let apart = &fit.solved.mean - &self.moved;
            add_outer(&mut state.covariance, fit.share / total, apart.as_slice(), apart.as_slice());
        }
        state.covariance.fill_upper_triangle_with_lower_triangle();
    }
}

/// The density of an observed level is that of the true one times `exp(−log_gain)`. Without that
/// factor, squashing the residuals would pay. It shifts the prior's mean and scales its mass.
fn tilt(prior: &Gaussian, seen: &Measurement<'_>) -> (Vec<f64>, f64) {
    let counts = |entry: usize| is_log_gain(entry) && seen.observed[entry / SLOTS].shape.present;
    let gains = || prior.free.iter().enumerate().filter(|(_, entry)| counts(**entry));
    let mut centre = prior.mean.clone();
    for (at, _) in gains() {
        prior.free.iter().zip(prior.covariance.column(at).iter()).for_each(|(&entry, by)| centre[entry] -= by);
    }
    let log_mass = gains().map(|(_, &entry)| -0.5 * (prior.mean[entry] + centre[entry])).sum();
    (centre, log_mass)
}

fn place(point: &mut [f64], centre: &[f64], free: &[usize], moved: &Vector) {
    for (&entry, by) in free.iter().zip(moved.iter()) {
        point[entry] = centre[entry] + by;
        if is_log_gain(entry) {
            point[entry] = point[entry].clamp(-WILDEST_LOG_GAIN, WILDEST_LOG_GAIN);
        }
    }
}

/// Linearises at `point`, solves, and moves `point` there, until the gains have settled.
fn iterate(
    prior: &Gaussian,
    centre: &[f64],
    point: &mut [f64],
    seen: &Measurement<'_>,
    candidate: &CandidateModel<'_>,
) -> (LinearUpdate, Vector) {
    let mut round = 0;
    loop {
        let (mut residual, slope) = linearise(&prior.free, point, seen, candidate);
        let back: Vec<f64> = slope.places.iter().map(|&at| centre[prior.free[at]] - point[prior.free[at]]).collect();
        add_columns(residual.as_mut_slice(), slope.columns.as_slice(), &back);
        let mut solved = solve(
            seen.relation(candidate),
            residual.as_slice(),
            &slope,
            &prior.covariance,
            seen.group.tuning.least_noise,
        );
        let moved = |at: usize| (centre[prior.free[at]] + solved.mean[at] - point[prior.free[at]]).abs();
        // A free log gain comes right after its bias.
        let gains = || (0..prior.free.len()).filter(|&at| is_log_gain(prior.free[at]));
        let stride = gains().map(moved).fold(0.0, f64::max);
        let settled = stride < SETTLED_GAIN && gains().all(|at| moved(at) * moved(at - 1) < SETTLED_PRODUCT);
        // A long stride would overshoot, since gains act through an exponential.
        let share = (LONGEST_STRIDE / stride).min(1.0);
        for (&entry, moved) in prior.free.iter().zip(&solved.mean) {
            point[entry] += share * (centre[entry] + moved - point[entry]);
        }
        round += 1;
        if round == MOST_ROUNDS || settled {
            // Penalise a Gauss-Newton step that has not converged: its linearisation is not valid there.
            solved.log_evidence -=
                seen.group.tuning.unconverged_penalty * ((stride / SETTLED_GAIN).powi(2).max(1.0) - 1.0);
            let residual = residual_at_mean(residual, &slope, seen.relation(candidate), &solved);
            return (solved, residual);
        }
    }
}

/// The residual at the posterior mean, in the likeliest mode.
fn residual_at_mean(mut residual: Vector, slope: &Jacobian, relation: &ResidualModel, solved: &LinearUpdate) -> Vector {
    let moved: Vec<f64> = slope.places.iter().map(|&at| solved.mean[at]).collect();
    add_columns(residual.as_mut_slice(), slope.columns.as_slice(), &moved);
    add_scaled(residual.as_mut_slice(), -1.0, column(&relation.centres, solved.mode));
    residual
}

/// The residual at `point`, and how it varies with the free entries.
fn linearise(
    free: &[usize],
    point: &[f64],
    seen: &Measurement<'_>,
    candidate: &CandidateModel<'_>,
) -> (Vector, Jacobian) {
    let relation = seen.relation(candidate);
    let rows = relation.weights.nrows();
    let matters = |entry: usize| entry % SLOTS <= NORMAL_GAIN || entry % SLOTS >= MEMORY && relation.remembers;
    let places: Vec<usize> = (0..free.len()).filter(|&at| matters(free[at])).collect();
    let mut columns = Matrix::zeros(rows, places.len());
    let mut undone: Vec<(usize, CorrectedFeatures)> = Vec::new();
    for (&at, column) in places.iter().zip(columns.as_mut_slice().chunks_exact_mut(rows)) {
        let (channel, slot) = (free[at] / SLOTS, free[at] % SLOTS);
        if slot < MEMORY && undone.last().is_none_or(|(last, _)| *last != channel) {
            undone.push((channel, seen.observed[channel].undo(apparent_in(point, channel))));
        }
        match (slot, undone.last()) {
            (MEMORY.., _) => {
                column.copy_from_slice(relation.columns(seen.group.layout.memory(channel, slot - MEMORY), 1))
            }
            (_, Some((_, undone))) if is_log_gain(free[at]) => seen.by_log_gain(relation, channel, undone, column),
            (_, Some((_, undone))) => seen.by_bias(relation, channel, undone, column),
            (_, None) => {}
        }
    }
    (seen.residual(candidate, point, &undone), Jacobian { columns, places })
}
