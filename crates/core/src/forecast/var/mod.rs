//! The vector autoregression of drift: `drift = weights × [earlier drifts, 1] + step`.

use super::conformal::MvNormal;
use super::moments::VarMoments;
use super::settings::{FleetSettings, Forecaster};
use crate::calibration::FRESH_SIZE;
use crate::numeric::kernels::Whitener;
use crate::numeric::{Matrix, Vector};
use crate::packed::PackedCovariance;

/// The prior size of a step, as a share of [`FRESH_SIZE`]: for a bias, and for a log gain.
const FIRST_STEP: [f64; 2] = [0.35, 0.2];
/// The prior size of a blind channel's bias. Its evidence is weak, so too wide a prior would be slow to unlearn, and
/// would let noise move the estimate meanwhile.
const BLIND_SIZE: f64 = 0.4;
/// How many observed steps the prior is worth.
const PSEUDO_STEPS: f64 = 2.0;
/// Weights are shrunk toward one that all channels share. These are the prior standard deviations of a channel's weight
/// on its own past and of any other weight, in steps per standard deviation of the regressor.
const OWN_WEIGHT: f64 = 0.2;
const OTHER_WEIGHT: f64 = 0.02;
/// The largest modulus of a root of the autoregression, so that no forecast explodes.
const MOST_KEPT: f64 = 0.995;
/// The moments are expectations, which vary less than draws do: by about this share.
const SAMPLED_SHARE: f64 = 0.15;
/// With this many steps for each dimension, a sample covariance counts as much as its factors.
const STEPS_PER_DIMENSION: f64 = 10.0;
/// The smallest step, as a share of the guess's variance: constant histories leave room to move.
const LEAST_STEP: f64 = 1e-4;

#[derive(Clone)]
pub struct Var {
    pub weights: Matrix,
    /// The covariance of a step.
    pub step: Matrix,
    /// The same covariance, packed for devices to share.
    pub packed_step: PackedCovariance,
    /// The mean and covariance of a drift whose past is unknown.
    pub usual: MvNormal,
    /// How many steps it rests on, the prior's pseudo-steps included.
    pub steps: f64,
}

impl Var {
    fn new(weights: Matrix, step: Matrix, usual: MvNormal, steps: f64) -> Self {
        Self { weights, packed_step: PackedCovariance::new(&step), step, usual, steps }
    }

    pub fn fit(seen: &VarMoments, channels: usize, settings: &FleetSettings) -> Self {
        Self::fit_with_blind(seen, channels, &[], settings)
    }

    /// The biases of `blind` channels get a narrower prior.
    pub fn fit_with_blind(seen: &VarMoments, channels: usize, blind: &[usize], settings: &FleetSettings) -> Self {
        let size = 2 * channels;
        let steps = seen.steps() + PSEUDO_STEPS;
        let mut moments = prior_moments(channels, blind, settings.order);
        moments.add(1.0, &seen.0);
        let last = moments.0.nrows() - 1;
        let mean = moments.0.view((0, last), (size, 1)).column(0) / (steps + PSEUDO_STEPS);
        let covariance = moments.0.view((0, 0), (size, size)) / steps - &mean * mean.transpose();
        let shared = shared_weights(&moments, channels);
        if seen.steps() == 0.0 {
            let step = scatter(&moments, &shared) / steps;
            return Self::new(shared, step, MvNormal { mean, covariance }, steps);
        }
        // A chain of steps shows fewer independent levels than it has steps.
        let usual = MvNormal { mean, covariance: shaped(&covariance, 0.25 * steps, settings) };
        let weights = stable(weights(&moments, &shared, &usual.covariance, settings), settings.order);
        let step = shaped(&(scatter(&moments, &weights) / steps), steps, settings);
        Self::new(weights, step, usual, steps)
    }

    /// The weights and the step's covariance over `gap` episodes' worth of time.
    pub fn over(&self, gap: f64, step: &Matrix) -> (Matrix, Matrix) {
        let size = self.weights.nrows();
        if gap < 1.0 {
            let stay = Matrix::identity(size, self.weights.ncols());
            return (gap * &self.weights + (1.0 - gap) * stay, gap * step);
        }
        let companion = companion(&self.weights);
        let mut reach = Matrix::identity(size, companion.ncols());
        let mut covariance = Matrix::zeros(size, size);
        for _ in 0..gap.round() as usize {
            covariance += reach.columns(0, size) * step * reach.columns(0, size).transpose();
            reach *= &companion;
        }
        (reach, covariance)
    }
}

/// The moments of a few steps of independent walks whose size is that of a fresh calibration.
fn prior_moments(channels: usize, blind: &[usize], order: usize) -> VarMoments {
    let size = 2 * channels;
    let all = VarMoments::size(channels, order);
    let entry = |row: usize, column: usize| {
        if row == all - 1 || column == all - 1 || row % size != column % size {
            return f64::from(row == column);
        }
        let kind = row % size / channels;
        let kept = (1.0 - FIRST_STEP[kind].powi(2)).sqrt();
        let fresh =
            if blind.contains(&(row % size)) { BLIND_SIZE } else { [FRESH_SIZE.bias, FRESH_SIZE.log_gain][kind] };
        fresh.powi(2) * kept.powi((row / size).abs_diff(column / size) as i32)
    };
    VarMoments(PSEUDO_STEPS * Matrix::from_fn(all, all, entry))
}

/// One weight on the last episode for all biases, and one for all log gains.
fn shared_weights(moments: &VarMoments, channels: usize) -> Matrix {
    let size = 2 * channels;
    let moments = &moments.0;
    let mut weights = Matrix::zeros(size, moments.nrows() - size);
    for kind in [0..channels, channels..size] {
        let sum = |from: usize| kind.clone().map(|k| moments[(from + k, size + k)]).sum::<f64>();
        let kept = (sum(0) / sum(size)).clamp(-MOST_KEPT, MOST_KEPT);
        kind.for_each(|k| weights[(k, k)] = kept);
    }
    weights
}

/// Ridge regression, row by row, with the penalty `ridge(row, column) × (weight − centre)²`. An infinite ridge holds
/// the weight at its centre.
fn regress(moments: &VarMoments, centre: &Matrix, ridge: impl Fn(usize, usize) -> f64) -> Matrix {
    let (size, past) = centre.shape();
    let squares = moments.0.view((size, size), (past, past));
    let unexplained = moments.0.view((0, size), (size, past)) - centre * squares;
    let mut weights = centre.clone();
    for row in 0..size {
        let free: Vec<usize> = (0..past).filter(|&column| ridge(row, column).is_finite()).collect();
        let mut normal = Matrix::from_fn(free.len(), free.len(), |a, b| squares[(free[a], free[b])]);
        free.iter().enumerate().for_each(|(at, &column)| normal[(at, at)] += ridge(row, column));
        let pull = Vector::from_iterator(free.len(), free.iter().map(|&column| unexplained[(row, column)]));
        let Some(root) = normal.cholesky() else { continue };
        free.iter().zip(&root.solve(&pull)).for_each(|(&column, by)| weights[(row, column)] += by);
    }
    weights
}

fn weights(moments: &VarMoments, shared: &Matrix, covariance: &Matrix, settings: &FleetSettings) -> Matrix {
    let (size, past) = shared.shape();
    let ridge = |crossing: bool| {
        move |row: usize, column: usize| {
            let square = moments.0[(size + column, size + column)] / moments.steps();
            let is_own = column == past - 1 || column % size == row;
            if is_own {
                square / OWN_WEIGHT.powi(2)
            } else if crossing {
                square / OTHER_WEIGHT.powi(2)
            } else {
                f64::INFINITY
            }
        }
    };
    match settings.forecaster {
        Forecaster::Var => regress(moments, shared, ridge(true)),
        Forecaster::Ar => regress(moments, shared, ridge(false)),
        Forecaster::Factor => {
            // What other channels add is confined to the factors, on both sides.
            let (own, all) = (regress(moments, shared, ridge(false)), regress(moments, shared, ridge(true)));
            let (scales, _, axes) = principal(covariance);
            let axes = axes.columns(0, settings.factors.min(size));
            let onto = Matrix::from_diagonal(&scales) * axes * axes.transpose();
            let onto = onto * Matrix::from_diagonal(&scales.map(f64::recip));
            let mut crossing = &onto * (all - &own);
            for lag in 0..settings.order {
                let confined = crossing.columns(lag * size, size) * &onto;
                crossing.columns_mut(lag * size, size).copy_from(&confined);
            }
            own + crossing
        }
    }
}

/// `Σ E[step stepᵀ]`, were these the weights.
pub fn scatter(moments: &VarMoments, weights: &Matrix) -> Matrix {
    let size = weights.nrows();
    let mut residual = Matrix::identity(size, moments.0.ncols());
    residual.columns_mut(size, weights.ncols()).copy_from(&-weights);
    &residual * &moments.0 * residual.transpose()
}

/// A covariance's standard deviations, and its correlations' eigenvalues and axes, the largest first.
fn principal(covariance: &Matrix) -> (Vector, Vec<f64>, Matrix) {
    let size = covariance.nrows();
    let least = |k: usize| {
        LEAST_STEP * (FIRST_STEP[2 * k / size] * [FRESH_SIZE.bias, FRESH_SIZE.log_gain][2 * k / size]).powi(2)
    };
    let scales = Vector::from_fn(size, |k, _| covariance[(k, k)].max(least(k)).sqrt());
    let correlation =
        Matrix::from_fn(size, size, |a, b| if a == b { 1.0 } else { covariance[(a, b)] / (scales[a] * scales[b]) });
    let Some(eigen) = correlation.try_symmetric_eigen(1e-10, 100 * size) else {
        return (scales, vec![1.0; size], Matrix::identity(size, size));
    };
    let mut order: Vec<usize> = (0..size).collect();
    order.sort_by(|&a, &b| eigen.eigenvalues[b].total_cmp(&eigen.eigenvalues[a]));
    (scales, order.iter().map(|&k| eigen.eigenvalues[k].max(0.0)).collect(), eigen.eigenvectors.select_columns(&order))
}

/// A covariance of `count` observations, brought to the forecaster's form: factors plus a diagonal.
fn shaped(covariance: &Matrix, count: f64, settings: &FleetSettings) -> Matrix {
    let size = covariance.nrows();
    let (scales, values, axes) = principal(covariance);
    // Noise alone gives eigenvalues up to this multiple of one (Marchenko and Pastur).
    let edge = (1.0 + (SAMPLED_SHARE * size as f64 / count).sqrt()).powi(2);
    let factors = match settings.forecaster {
        Forecaster::Ar => 0,
        Forecaster::Factor => settings.factors.min(size - 1),
        Forecaster::Var => values.iter().take_while(|&&value| value > edge).count().min(size - 1),
    };
    let sample = &axes * Matrix::from_diagonal(&Vector::from_vec(values.clone())) * axes.transpose();
    // Factor analysis by EM, from the principal axes.
    let mut loadings = Matrix::from_fn(size, factors, |k, factor| axes[(k, factor)] * values[factor].sqrt());
    let own = |common: Matrix| Vector::from_fn(size, |k, _| (1.0 - common[(k, k)]).max(1.0 / (count + 10.0)));
    let mut unique = own(&loadings * loadings.transpose());
    for _ in 0..if factors > 0 { 8 } else { 0 } {
        let weighted = Matrix::from_fn(factors, size, |factor, k| loadings[(k, factor)] / unique[k]);
        let posterior = Whitener::new(Matrix::identity(factors, factors) + &weighted * &loadings).precision();
        let scores = &posterior * weighted;
        let cross = &sample * scores.transpose();
        loadings = &cross * Whitener::new(posterior + scores * &cross).precision();
        unique = own(&loadings * cross.transpose());
    }
    let mut shaped = &loadings * loadings.transpose() + Matrix::from_diagonal(&unique);
    if settings.forecaster == Forecaster::Var {
        // With many observations, the sample covariance takes over.
        let trust = count / (count + STEPS_PER_DIMENSION * size as f64);
        shaped = (1.0 - trust) * shaped + trust * sample;
    }
    shaped.map_with_location(|a, b, value| value * scales[a] * scales[b])
}

/// The matrix that moves `[earlier drifts, 1]` on by one episode.
fn companion(weights: &Matrix) -> Matrix {
    let (size, past) = weights.shape();
    Matrix::from_fn(past, past, |row, column| match row {
        _ if row < size => weights[(row, column)],
        _ if row == past - 1 => f64::from(column == row),
        _ => f64::from(column + size == row),
    })
}

/// Scales the weights so that no root of the autoregression is beyond [`MOST_KEPT`].
fn stable(mut weights: Matrix, order: usize) -> Matrix {
    let size = weights.nrows();
    let lags = weights.ncols() - 1;
    // The norms of high powers grow as the largest root does (Gelfand).
    let mut power = companion(&weights).view((0, 0), (lags, lags)).into_owned();
    let mut log_norm = 0.0;
    let mut log_root = 0.0;
    for squaring in 0..10 {
        let norm = power.norm().max(1e-300);
        log_root = (log_norm + norm.ln()) / f64::from(1 << squaring) * 2.0;
        log_norm = 2.0 * log_norm + norm.ln();
        power /= norm;
        power = &power * &power;
    }
    let shrink = (MOST_KEPT / log_root.exp()).min(1.0);
    (0..order).for_each(|lag| weights.columns_mut(lag * size, size).scale_mut(shrink.powi(lag as i32 + 1)));
    weights
}

#[cfg(test)]
mod tests;
