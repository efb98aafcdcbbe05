//! Bayes-FORL and AFORL as the papers describe them: without the linear model, without a healthy state, and with no
//! memory between episodes but the forecast.

use std::ops::RangeInclusive;

use super::drifts::{Forecast, sizes};
use super::rollout::{StateEstimator, undo};
use undrift_core::estimate::particles::cloud::ParticleCloud;
use undrift_core::estimate::particles::potential::Potential;
use undrift_core::estimate::particles::proposal::InitialProposal;
use undrift_core::estimate::particles::selector::AforlSelector;
use undrift_core::estimate::particles::settings::{AforlSettings, ParticleSettings, PointEstimate};
use undrift_core::estimate::particles::windows::WindowSample;
use undrift_core::forecast::conformal::MvNormal;
use undrift_core::numeric::{Matrix, Random, Vector};
use undrift_core::observation::network::CalibratedNetwork;

/// The estimate is updated once in this many rows.
pub const EVERY: usize = 8;
/// The safety component is this many times as wide as the drift.
const BROAD: f64 = 2.0;
const NINETY_PERCENT: f64 = 1.645;

/// Each bias's 90% interval.
pub fn intervals(gaussian: &MvNormal) -> Vec<RangeInclusive<f64>> {
    let of = |channel: usize| {
        let half = NINETY_PERCENT * gaussian.std_dev(channel);
        gaussian.mean[channel] - half..=gaussian.mean[channel] + half
    };
    (0..gaussian.mean.len() / 2).map(of).collect()
}

fn start(Forecast { gaussian, .. }: &Forecast, safety: f64) -> InitialProposal {
    let covariance = Matrix::from_diagonal(&sizes(gaussian.mean.len() / 2).map(|size| (BROAD * size).powi(2)));
    InitialProposal::new(gaussian, &MvNormal { mean: gaussian.mean.clone(), covariance }, safety)
}

#[derive(Clone, Copy, PartialEq)]
pub struct Options {
    pub particles: usize,
    pub moves: usize,
    /// Whether the likelihood has its calibrated weight; otherwise each window counts in full.
    pub tempered: bool,
    pub safety: f64,
    /// The coverage of the conformal set that the forecast is truncated to.
    pub truncation: Option<f64>,
    pub output: PointEstimate,
}

impl Options {
    pub const USUAL: Self =
        Self { particles: 256, moves: 2, tempered: true, safety: 0.1, truncation: None, output: PointEstimate::Mean };
}

pub struct BayesForl<'a> {
    pub nonlinear: &'a CalibratedNetwork,
    pub options: Options,
    pub random: Random,
    pub state: Option<EpisodeSearch<ParticleCloud>>,
}

/// A method's state within one episode.
pub struct EpisodeSearch<Search> {
    sample: WindowSample,
    search: Search,
    drift: Vector,
}

impl<Search> EpisodeSearch<Search> {
    fn new(search: Search, forecast: &Forecast) -> Self {
        Self { sample: WindowSample::default(), search, drift: forecast.gaussian.mean.clone() }
    }
}

impl StateEstimator for BayesForl<'_> {
    fn begin(&mut self, forecast: &Forecast, _: &Vector) {
        let start = start(forecast, self.options.safety);
        let start = match self.options.truncation {
            Some(coverage) => start.within(&forecast.gaussian, forecast.radius(coverage), &mut self.random),
            None => start,
        };
        let cloud = ParticleCloud::drawn(start, self.options.particles, &mut self.random);
        self.state = Some(EpisodeSearch::new(cloud, forecast));
    }

    fn step(&mut self, row: &[f64]) -> Vec<f64> {
        let Some(EpisodeSearch { sample, search: cloud, drift }) = &mut self.state else { return Vec::new() };
        let Options { moves, tempered, output, .. } = self.options;
        let network = &self.nonlinear.network;
        let settings = ParticleSettings { moves, windows: 32, ..ParticleSettings::default() };
        sample.push(network, row.iter().copied(), sample.rows as f64, settings.windows);
        if (sample.rows as usize).is_multiple_of(EVERY) || sample.rows.is_power_of_two() {
            let beta = if tempered { self.nonlinear.calibration(sample.rows as f64).beta } else { sample.rows as f64 };
            let potential = Potential::new(network, &sample.windows, 1.0);
            let likelihood =
                |points: &Matrix| potential.energies(points).into_iter().map(|energy| -beta * energy).collect();
            cloud.advance(&likelihood, &settings, &mut self.random);
            *drift =
                if output == PointEstimate::Map { cloud.likeliest() } else { cloud.moments(&cloud.weights()).mean };
        }
        undo(row, drift)
    }

    fn end(&mut self) -> Vec<RangeInclusive<f64>> {
        self.state.iter().flat_map(|state| intervals(&state.search.moments(&state.search.weights()))).collect()
    }
}

pub struct Aforl<'a> {
    pub nonlinear: &'a CalibratedNetwork,
    pub random: Random,
    pub state: Option<EpisodeSearch<(AforlSelector, InitialProposal)>>,
}

impl StateEstimator for Aforl<'_> {
    fn begin(&mut self, forecast: &Forecast, _: &Vector) {
        self.state = Some(EpisodeSearch::new((AforlSelector::default(), start(forecast, 0.0)), forecast));
    }

    fn step(&mut self, row: &[f64]) -> Vec<f64> {
        let Some(EpisodeSearch { sample, search: (selector, prior), drift }) = &mut self.state else {
            return Vec::new();
        };
        let network = &self.nonlinear.network;
        sample.push(network, row.iter().copied(), sample.rows as f64, usize::MAX);
        let is_due = (sample.rows as usize).is_multiple_of(EVERY);
        let last = sample.windows.pop();
        if is_due && let Some(window) = last {
            let free_gain = vec![true; drift.len() / 2];
            selector.select(network, &window, prior, &free_gain, &AforlSettings::default(), &mut self.random);
            if let Some(estimate) = selector.estimate() {
                *drift = estimate;
            }
        }
        undo(row, drift)
    }
}
