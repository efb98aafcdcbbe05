//! The papers' two methods by themselves, as they are written: no linear belief, no healthy state, and no
//! memory from one episode to the next but the forecast.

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

/// The estimate is renewed once in so many rows.
pub const EVERY: usize = 8;
/// The safety component is this many times as wide as the drift.
const BROAD: f64 = 2.0;
const NINETY_PERCENT: f64 = 1.645;

pub fn intervals(spread: &MvNormal) -> Vec<[f64; 2]> {
    let of = |channel: usize| {
        [-1.0, 1.0].map(|side| spread.mean[channel] + side * NINETY_PERCENT * spread.deviation(channel))
    };
    (0..spread.mean.len() / 2).map(of).collect()
}

fn start(Forecast { spread, .. }: &Forecast, safety: f64) -> InitialProposal {
    let covariance = Matrix::from_diagonal(&sizes(spread.mean.len() / 2).map(|size| (BROAD * size).powi(2)));
    InitialProposal::new(spread, &MvNormal { mean: spread.mean.clone(), covariance }, safety)
}

#[derive(Clone, Copy, PartialEq)]
pub struct Options {
    pub particles: usize,
    pub moves: usize,
    /// At the temperature that held-out episodes gave; otherwise each window counts in full.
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
    pub state: Option<(WindowSample, ParticleCloud, Vector)>,
}

impl StateEstimator for BayesForl<'_> {
    fn begin(&mut self, forecast: &Forecast, _: &Vector) {
        let start = start(forecast, self.options.safety);
        let start = match self.options.truncation {
            Some(coverage) => start.within(&forecast.spread, forecast.radius(coverage), &mut self.random),
            None => start,
        };
        let cloud = ParticleCloud::drawn(start, self.options.particles, &mut self.random);
        self.state = Some((WindowSample::default(), cloud, forecast.spread.mean.clone()));
    }

    fn step(&mut self, row: &[f64]) -> Vec<f64> {
        let (Some((trail, cloud, drift)), Options { moves, tempered, output, .. }) = (&mut self.state, self.options)
        else {
            return Vec::new();
        };
        let (network, settings) =
            (&self.nonlinear.network, ParticleSettings { moves, windows: 32, ..ParticleSettings::default() });
        trail.push(network, row.iter().copied(), trail.rows as f64, settings.windows);
        if (trail.rows as usize).is_multiple_of(EVERY) || trail.rows.is_power_of_two() {
            let worth = if tempered { self.nonlinear.rung(trail.rows as f64).worth } else { trail.rows as f64 };
            let potential = Potential::new(network, &trail.glimpses, 1.0);
            let likelihood =
                |points: &Matrix| potential.energies(points).into_iter().map(|energy| -worth * energy).collect();
            cloud.advance(&likelihood, &settings, &mut self.random);
            *drift = if output == PointEstimate::Map { cloud.likeliest() } else { cloud.spread(&cloud.weights()).mean };
        }
        undo(row, drift)
    }

    fn end(&mut self) -> Vec<[f64; 2]> {
        self.state.iter().flat_map(|(_, cloud, _)| intervals(&cloud.spread(&cloud.weights()))).collect()
    }
}

pub struct Aforl<'a> {
    pub nonlinear: &'a CalibratedNetwork,
    pub random: Random,
    pub state: Option<(WindowSample, AforlSelector, InitialProposal, Vector)>,
}

impl StateEstimator for Aforl<'_> {
    fn begin(&mut self, forecast: &Forecast, _: &Vector) {
        self.state = Some((
            WindowSample::default(),
            AforlSelector::default(),
            start(forecast, 0.0),
            forecast.spread.mean.clone(),
        ));
    }

    fn step(&mut self, row: &[f64]) -> Vec<f64> {
        let (Some((trail, selector, prior, drift)), network) = (&mut self.state, &self.nonlinear.network) else {
            return Vec::new();
        };
        trail.push(network, row.iter().copied(), trail.rows as f64, usize::MAX);
        let is_due = (trail.rows as usize).is_multiple_of(EVERY);
        if let Some(glimpse) = trail.glimpses.pop().filter(|_| is_due) {
            selector.select(
                network,
                &glimpse,
                (prior, &vec![true; drift.len() / 2]),
                &AforlSettings::default(),
                &mut self.random,
            );
            selector.estimate().into_iter().for_each(|estimate| *drift = estimate);
        }
        undo(row, drift)
    }
}
