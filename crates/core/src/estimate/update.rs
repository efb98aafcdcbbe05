//! The iterated extended Kalman update of one hypothesis by one [`Likelihood`].
//!
//! Each candidate model `k` is updated by itself, and gets the share `∝ π_k p(data | k)`. The posterior is their
//! moment-matched mixture, and the evidence is `Σ π_k p(data | k)`.

use super::gaussian::Gaussian;
use super::hypothesis::{SLOTS, is_log_gain};
use super::likelihood::{Likelihood, Linearisation};
use super::solve::{LinearUpdate, solve};
use crate::numeric::kernels::{add_columns, add_outer, add_scaled, column};
use crate::numeric::{Vector, softmax};
use crate::tuning::Tuning;

const MOST_ROUNDS: usize = 6;
/// The rounds end once no log gain moves by more than this.
const SETTLED_GAIN: f64 = 0.2;
/// The linearisation also errs by the bias's move times the log gain's, which must be below this.
const SETTLED_PRODUCT: f64 = 0.03;
const LONGEST_STRIDE: f64 = 0.6;
/// No log gain goes beyond this, a factor of twenty.
pub const WILDEST_LOG_GAIN: f64 = 3.0;
/// A residual is of ordinary size up to this multiple of the reference's variance.
const ORDINARY_NOISE: f64 = 1.3;

/// Which of a likelihood's candidates to try.
pub enum Candidates {
    All,
    /// In order, until one leaves a residual of ordinary size.
    UntilOneFits,
    /// All, if the list is empty.
    Only(Vec<usize>),
}

pub struct Update {
    pub log_evidence: f64,
    /// The log evidence had the residual been of ordinary size. No other hypothesis is likely to do much better.
    pub attainable: f64,
    /// The posterior mean of the whole state.
    pub mean: Vec<f64>,
    pub fits: Vec<CandidateUpdate>,
    /// The weighted mean of the fits' moves of the free entries.
    moved: Vector,
    negligible_share: f64,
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
    pub fn new(prior: &Gaussian, likelihood: &dyn Likelihood, candidates: &Candidates, tuning: &Tuning) -> Self {
        let (mut centre, log_jacobian) = tilt(prior, likelihood);
        let mut point = centre.clone();
        let mut fits = Vec::with_capacity(likelihood.candidates());
        for candidate in 0..likelihood.candidates() {
            if matches!(candidates, Candidates::Only(only) if !only.is_empty() && !only.contains(&candidate)) {
                continue;
            }
            let fit = iterate(prior, &centre, &mut point, likelihood, candidate, tuning);
            let fits_well = fit.solved.noise < ORDINARY_NOISE;
            fits.push(CandidateUpdate { log_evidence: fit.log_evidence + log_jacobian, ..fit });
            if fits_well && matches!(candidates, Candidates::UntilOneFits) {
                break;
            }
        }
        if likelihood.keeps_best_only() {
            fits.sort_by(|a, b| b.log_evidence.total_cmp(&a.log_evidence));
            fits.truncate(1);
        }
        let mut shares: Vec<f64> = fits.iter().map(|fit| fit.log_evidence).collect();
        let log_evidence = softmax(&mut shares);
        let mut moved = Vector::zeros(prior.free.len());
        for (fit, share) in fits.iter_mut().zip(shares) {
            fit.share = share;
            moved.axpy(share, &fit.solved.mean, 1.0);
        }
        for (&entry, by) in prior.free.iter().zip(&moved) {
            centre[entry] += by;
            if is_log_gain(entry) {
                centre[entry] = centre[entry].clamp(-WILDEST_LOG_GAIN, WILDEST_LOG_GAIN);
            }
        }
        let ordinary = |fit: &CandidateUpdate| likelihood.log_prior(fit.candidate) + fit.solved.ordinary;
        let attainable = fits.iter().map(ordinary).fold(log_evidence, f64::max);
        Self { log_evidence, attainable, mean: centre, fits, moved, negligible_share: likelihood.negligible_share() }
    }

    fn likely(&self) -> impl Iterator<Item = &CandidateUpdate> {
        self.fits.iter().filter(|fit| fit.share > self.negligible_share)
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

/// Multiplies the prior by `J = exp(−gᵀθ)`, where `g` picks the log gains; without it, large gains would be favoured
/// for shrinking the residuals. Returns the new mean `m − P g`, and the log mass `−gᵀm + ½ gᵀP g`.
fn tilt(prior: &Gaussian, likelihood: &dyn Likelihood) -> (Vec<f64>, f64) {
    let counts = |entry: usize| is_log_gain(entry) && likelihood.has_gain_factor(entry / SLOTS);
    let gains = || prior.free.iter().enumerate().filter(|(_, entry)| counts(**entry));
    let mut centre = prior.mean.clone();
    for (at, _) in gains() {
        prior.free.iter().zip(prior.covariance.column(at).iter()).for_each(|(&entry, by)| centre[entry] -= by);
    }
    let log_mass = gains().map(|(_, &entry)| -0.5 * (prior.mean[entry] + centre[entry])).sum();
    (centre, log_mass)
}

/// Gauss-Newton iteration: linearises at `point`, updates the prior `N(centre, P)`, and moves `point` to the result.
fn iterate(
    prior: &Gaussian,
    centre: &[f64],
    point: &mut [f64],
    likelihood: &dyn Likelihood,
    candidate: usize,
    tuning: &Tuning,
) -> CandidateUpdate {
    let model = likelihood.model(candidate);
    let mut round = 0;
    loop {
        round += 1;
        let Linearisation { mut residual, jacobian } = likelihood.linearise(candidate, &prior.free, point);
        let back: Vec<f64> = jacobian.places.iter().map(|&at| centre[prior.free[at]] - point[prior.free[at]]).collect();
        add_columns(residual.as_mut_slice(), jacobian.columns.as_slice(), &back);
        let mut solved = solve(model, residual.as_slice(), &jacobian, &prior.covariance, tuning.least_noise);
        if !likelihood.is_linear() {
            let moved = |at: usize| (centre[prior.free[at]] + solved.mean[at] - point[prior.free[at]]).abs();
            let gains = || (0..prior.free.len()).filter(|&at| is_log_gain(prior.free[at]));
            let stride = gains().map(moved).fold(0.0, f64::max);
            // A free log gain comes right after its bias.
            let settled = stride < SETTLED_GAIN && gains().all(|at| moved(at) * moved(at - 1) < SETTLED_PRODUCT);
            // A long step would overshoot, since gains act through an exponential.
            let share = (LONGEST_STRIDE / stride).min(1.0);
            for (&entry, moved) in prior.free.iter().zip(&solved.mean) {
                point[entry] += share * (centre[entry] + moved - point[entry]);
            }
            if round < MOST_ROUNDS && !settled {
                continue;
            }
            // Penalise a Gauss-Newton step that has not converged: its linearisation is not valid there.
            solved.log_evidence -= tuning.unconverged_penalty * ((stride / SETTLED_GAIN).powi(2).max(1.0) - 1.0);
        }
        let moved: Vec<f64> = jacobian.places.iter().map(|&at| solved.mean[at]).collect();
        add_columns(residual.as_mut_slice(), jacobian.columns.as_slice(), &moved);
        add_scaled(residual.as_mut_slice(), -1.0, column(&model.centres, solved.mode));
        let log_evidence = solved.log_evidence + likelihood.log_prior(candidate);
        return CandidateUpdate { candidate, share: 0.0, log_evidence, residual, solved };
    }
}
