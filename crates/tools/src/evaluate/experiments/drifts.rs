//! The drifts of the papers' experiments, and the priors that a method may be given about them.
//!
//! A drift is a vector of each channel's bias and then each one's log gain, in sigmas.

use rand::RngExt;
use rand_distr::StandardNormal;

use undrift_core::forecast::conformal::MvNormal;
use undrift_core::forecast::moments::VarMoments;
use undrift_core::forecast::settings::{FleetSettings, Forecaster};
use undrift_core::forecast::var::Var;
use undrift_core::numeric::{Matrix, Random, Vector, quantile, seeded};

/// Standard deviations. In the maze, the bias is about two thirds of a cell.
pub const BIAS: f64 = 0.3;
pub const LOG_GAIN: f64 = 0.05;
const PERSISTENCE: f64 = 0.9;
/// The share of a step's variance that comes from a common cause: usually, and in [`Process::Factor`].
const COMMON: f64 = 0.5;
const COMMON_IN_FACTOR: f64 = 0.95;
const SHOCK_PROBABILITY: f64 = 0.08;
const SHOCK: f64 = 4.0;
const SWITCH_PROBABILITY: f64 = 0.15;
/// The standard deviation of the oracle prior's error, and of that prior, as a share of the drift's size.
const ORACLE_ERROR: f64 = 0.1;
/// The forecaster is fitted to this many revealed episodes, and its conformal set to as many more.
const REVEALED: usize = 200;

#[derive(Clone, Copy, PartialEq)]
pub enum Process {
    Var,
    Factor,
    Shocks,
    Independent,
    Regimes,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Gains {
    Diagonal,
    Uniform,
    /// Only every other channel's gain drifts.
    Subset,
}

#[derive(Clone, Copy, PartialEq)]
pub enum PriorKind {
    /// A vector autoregression on revealed drifts.
    Learned,
    /// The same for each channel by itself.
    PerChannel,
    Oracle,
    Uninformative,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Scenario {
    pub process: Process,
    pub gains: Gains,
    pub prior: PriorKind,
}

pub struct Forecast {
    pub gaussian: MvNormal,
    /// The conformal scores: the Mahalanobis distances of held-out drifts from their forecasts.
    pub scores: Vec<f64>,
}

impl Forecast {
    pub fn radius(&self, coverage: f64) -> f64 {
        quantile(&mut self.scores.clone(), coverage).unwrap_or(f64::INFINITY)
    }
}

pub fn sizes(channels: usize) -> Vector {
    Vector::from_fn(2 * channels, |axis, _| if axis < channels { BIAS } else { LOG_GAIN })
}

impl Scenario {
    pub const USUAL: Self = Self { process: Process::Var, gains: Gains::Diagonal, prior: PriorKind::Learned };

    /// A drift with unit variances. `common` is the share of the biases' variance that has a common cause.
    fn draw(self, channels: usize, common: f64, random: &mut Random) -> Vector {
        let mut normal = || random.sample::<f64, _>(StandardNormal);
        let (cause, shared) = (normal(), normal());
        Vector::from_fn(2 * channels, |axis, _| match (axis.checked_sub(channels), self.gains) {
            (None, _) => {
                common.sqrt() * cause * if axis % 3 == 1 { -1.0 } else { 1.0 } + (1.0 - common).sqrt() * normal()
            }
            (Some(_), Gains::Uniform) => shared,
            (Some(channel), Gains::Subset) if channel % 2 == 1 => 0.0,
            (Some(_), _) => normal(),
        })
    }

    fn series(self, channels: usize, episodes: usize, random: &mut Random) -> Vec<Vector> {
        let common = if self.process == Process::Factor { COMMON_IN_FACTOR } else { COMMON };
        let regimes = [(); 3].map(|()| self.draw(channels, 0.0, random));
        let mut drift = self.draw(channels, common, random);
        let mut regime = 0;
        let next = |_| {
            regime += if random.random_bool(SWITCH_PROBABILITY) { random.random_range(1..3) } else { 0 };
            let is_shock = self.process == Process::Shocks && random.random_bool(SHOCK_PROBABILITY);
            let step = (1.0 - PERSISTENCE * PERSISTENCE).sqrt() * if is_shock { SHOCK } else { 1.0 };
            drift = match self.process {
                Process::Independent => self.draw(channels, 0.0, random),
                Process::Regimes => regimes[regime % 3].clone(),
                _ => &drift * PERSISTENCE + self.draw(channels, common, random) * step,
            };
            drift.component_mul(&sizes(channels))
        };
        (0..episodes).map(next).collect()
    }

    /// One device's drifts, each with its forecast. The drifts do not depend on the kind of prior.
    pub fn device(self, channels: usize, episodes: usize, seed: u64) -> Vec<(Vector, Forecast)> {
        let series = self.series(channels, 2 * REVEALED + episodes, &mut seeded(seed, 0));
        let mut moments = VarMoments(Matrix::zeros(4 * channels + 1, 4 * channels + 1));
        for pair in series[..REVEALED].windows(2) {
            let both = Vector::from_iterator(4 * channels + 1, pair[1].iter().chain(&pair[0]).copied().chain([1.0]));
            moments.add(1.0, &(&both * both.transpose()));
        }
        let forecaster = if self.prior == PriorKind::PerChannel { Forecaster::Ar } else { Forecaster::Var };
        let var = Var::fit(&moments, channels, &FleetSettings { forecaster, ..FleetSettings::default() });
        let usual = Matrix::from_diagonal(&sizes(channels).map(|size| size * size));
        let gaussian = |at: usize| match self.prior {
            PriorKind::Learned | PriorKind::PerChannel => {
                MvNormal { mean: &var.weights * series[at - 1].push(1.0), covariance: var.step.clone() }
            }
            PriorKind::Uninformative => MvNormal { mean: Vector::zeros(2 * channels), covariance: &usual * 4.0 },
            PriorKind::Oracle => {
                let around = MvNormal { mean: series[at].clone(), covariance: &usual * ORACLE_ERROR * ORACLE_ERROR };
                MvNormal { mean: around.draw(seed ^ (at as u64) << 20), ..around }
            }
        };
        let scores: Vec<f64> =
            (REVEALED..2 * REVEALED).map(|at| gaussian(at).squared_distance(&series[at]).sqrt()).collect();
        (2 * REVEALED..series.len())
            .map(|at| (series[at].clone(), Forecast { gaussian: gaussian(at), scores: scores.clone() }))
            .collect()
    }
}
