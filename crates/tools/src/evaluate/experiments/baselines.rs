//! The methods that the papers compare theirs with.

use std::ops::RangeInclusive;

use super::drifts::Forecast;
use super::papers::{EVERY, intervals};
use super::rollout::{StateEstimator, undo};
use undrift_core::estimate::particles::proposal::FactoredNormal;
use undrift_core::forecast::conformal::MvNormal;
use undrift_core::numeric::kernels::{Whitener, gram};
use undrift_core::numeric::{Matrix, Random, Vector};
use undrift_core::observation::network::window::RowWindow;
use undrift_core::observation::network::{Density, Network};

/// Closest match draws this many samples from the network, and as many from the forecast.
const SAMPLES: usize = 50;

#[derive(Clone, Copy, PartialEq)]
pub enum DriftSource {
    Nothing,
    Truth,
    Prior,
}

/// Undoes one fixed drift throughout the episode.
pub struct Fixed {
    pub source: DriftSource,
    pub drift: Option<MvNormal>,
}

impl StateEstimator for Fixed {
    fn begin(&mut self, Forecast { gaussian, .. }: &Forecast, truth: &Vector) {
        let mean = [truth * 0.0, truth.clone(), gaussian.mean.clone()].into_iter().nth(self.source as usize);
        self.drift = mean.map(|mean| MvNormal { mean, covariance: gaussian.covariance.clone() });
    }

    fn step(&mut self, row: &[f64]) -> Vec<f64> {
        self.drift.as_ref().map_or_else(Vec::new, |drift| undo(row, &drift.mean))
    }

    fn end(&mut self) -> Vec<RangeInclusive<f64>> {
        if self.source == DriftSource::Prior { self.drift.iter().flat_map(intervals).collect() } else { Vec::new() }
    }
}

/// FORL's fusion: in each dimension, the forecast's sample that is nearest to any of the network's.
pub struct ClosestMatch<'a> {
    pub network: &'a Network,
    pub random: Random,
    pub state: MatchState,
}

#[derive(Default)]
pub struct MatchState {
    window: RowWindow,
    rows: usize,
    /// Samples of the forecast, and the drift that was last put together from them.
    forecasts: Vec<Vector>,
    drift: Vector,
}

impl StateEstimator for ClosestMatch<'_> {
    fn begin(&mut self, forecast: &Forecast, _: &Vector) {
        let normal = FactoredNormal::new(&forecast.gaussian);
        let forecasts = (0..SAMPLES).map(|_| normal.draw(&mut self.random)).collect();
        self.state = MatchState { forecasts, drift: normal.mean, ..MatchState::default() };
    }

    fn step(&mut self, row: &[f64]) -> Vec<f64> {
        let MatchState { window, rows, forecasts, drift } = &mut self.state;
        let network = self.network;
        window.push(&network.windowing, row.iter().copied());
        let is_due = *rows >= network.windowing.reach() && rows.is_multiple_of(EVERY);
        if is_due && let Density::Mixture(mixture) = &network.density {
            let context = network.context(&network.embed(&network.windowing.split(window, *rows as f64).features));
            let drawn: Vec<Vec<f32>> = (0..SAMPLES).map(|_| mixture.draw(&context, &mut self.random)).collect();
            let states: Vec<Vec<f64>> = forecasts.iter().map(|drift| undo(row, drift)).collect();
            let channels = drift.len() / 2;
            for channel in 0..channels {
                let gap = |at: usize| {
                    let gaps = drawn.iter().map(|state| (f64::from(state[channel]) - states[at][channel]).abs());
                    gaps.fold(f64::MAX, f64::min)
                };
                let nearest = (0..SAMPLES).min_by(|&a, &b| gap(a).total_cmp(&gap(b))).unwrap_or(0);
                [channel, channels + channel].into_iter().for_each(|axis| drift[axis] = forecasts[nearest][axis]);
            }
        }
        *rows += 1;
        undo(row, drift)
    }
}

/// `state = weights × [last state, action, 1]`, and the variance of each channel's error.
pub struct Dynamics {
    weights: Matrix,
    variances: Vector,
}

impl Dynamics {
    pub fn fit(episodes: &[Vec<Vec<f64>>], channels: usize) -> Self {
        let pairs: Vec<&[Vec<f64>]> = episodes.iter().flat_map(|rows| rows.windows(2)).collect();
        let known: Vec<Vector> = pairs.iter().map(|pair| Self::known(&pair[0][..channels], &pair[1])).collect();
        let known = Matrix::from_columns(&known).transpose();
        let next = Matrix::from_fn(pairs.len(), channels, |at, channel| pairs[at][1][channel]);
        let weights = Whitener::new(gram(&known)).precision() * known.tr_mul(&next);
        Self { variances: (next - known * &weights).row_variance().transpose(), weights: weights.transpose() }
    }

    fn known(last: &[f64], row: &[f64]) -> Vector {
        Vector::from_vec([last, &row[last.len()..], &[1.0]].concat())
    }
}

/// Regresses each reading on what the dynamics predict from the last estimate, starting from the forecast.
pub struct DynamicsRegression<'a> {
    pub dynamics: &'a Dynamics,
    /// For each channel, over its bias and its gain.
    pub lines: Vec<MvNormal>,
    pub last: Vec<f64>,
}

impl StateEstimator for DynamicsRegression<'_> {
    fn begin(&mut self, Forecast { gaussian, .. }: &Forecast, _: &Vector) {
        let channels = gaussian.mean.len() / 2;
        let line = |channel: usize| {
            let both = [channel, channels + channel];
            let mean = Vector::from_vec(vec![gaussian.mean[channel], gaussian.mean[channels + channel].exp()]);
            MvNormal { mean, covariance: gaussian.covariance.select_rows(&both).select_columns(&both) }
        };
        (self.lines, self.last) = ((0..channels).map(line).collect(), Vec::new());
    }

    fn step(&mut self, row: &[f64]) -> Vec<f64> {
        if !self.last.is_empty() {
            let predicted = &self.dynamics.weights * Dynamics::known(&self.last, row);
            for (channel, MvNormal { mean, covariance }) in self.lines.iter_mut().enumerate() {
                let slope = Vector::from_vec(vec![1.0, predicted[channel]]);
                let cross = &*covariance * &slope;
                let variance = cross.dot(&slope) + self.dynamics.variances[channel];
                *mean += &cross * ((row[channel] - mean.dot(&slope)) / variance);
                covariance.ger(-variance.recip(), &cross, &cross, 1.0);
            }
        }
        let undone = |(line, value): (&MvNormal, &f64)| (value - line.mean[0]) / line.mean[1].clamp(0.5, 2.0);
        self.last = self.lines.iter().zip(row).map(undone).collect();
        self.last.clone()
    }
}
