//! The methods that the papers compare theirs with.

use super::drifts::Forecast;
use super::papers::{EVERY, intervals};
use super::rollout::{StateEstimator, undo};
use undrift_core::estimate::particles::proposal::FactoredNormal;
use undrift_core::forecast::conformal::MvNormal;
use undrift_core::numeric::kernels::{Whitener, gram};
use undrift_core::numeric::{Matrix, Random, Vector};
use undrift_core::observation::network::window::RowWindow;
use undrift_core::observation::network::{Density, Network};

/// Closest match draws so many from the belief, and as many from the forecast.
const SAMPLES: usize = 50;

#[derive(Clone, Copy, PartialEq)]
pub enum DriftSource {
    Nothing,
    Truth,
    Prior,
}

/// Undoes one drift all through the episode.
pub struct Fixed(pub DriftSource, pub Option<MvNormal>);

impl StateEstimator for Fixed {
    fn begin(&mut self, Forecast { spread, .. }: &Forecast, truth: &Vector) {
        let mean = [truth * 0.0, truth.clone(), spread.mean.clone()].into_iter().nth(self.0 as usize);
        self.1 = mean.map(|mean| MvNormal { mean, covariance: spread.covariance.clone() });
    }

    fn step(&mut self, row: &[f64]) -> Vec<f64> {
        self.1.as_ref().map_or_else(Vec::new, |spread| undo(row, &spread.mean))
    }

    fn end(&mut self) -> Vec<[f64; 2]> {
        self.1.iter().filter(|_| self.0 == DriftSource::Prior).flat_map(intervals).collect()
    }
}

/// FORL's fusion: in each dimension, the forecast's sample that is nearest to any of the belief's.
pub struct ClosestMatch<'a> {
    pub network: &'a Network,
    pub random: Random,
    /// The window, the rows so far, the forecast's samples, and the drift that was last put together from them.
    pub state: (RowWindow, usize, Vec<Vector>, Vector),
}

impl StateEstimator for ClosestMatch<'_> {
    fn begin(&mut self, forecast: &Forecast, _: &Vector) {
        let law = FactoredNormal::new(&forecast.spread);
        self.state = (RowWindow::default(), 0, (0..SAMPLES).map(|_| law.draw(&mut self.random)).collect(), law.mean);
    }

    fn step(&mut self, row: &[f64]) -> Vec<f64> {
        let ((window, rows, forecasts, drift), network) = (&mut self.state, self.network);
        window.push(&network.windowing, row.iter().copied());
        if let (Density::Mixture(observation), true) =
            (&network.law, *rows >= network.windowing.reach() && rows.is_multiple_of(EVERY))
        {
            let context = network.context(&network.embed(&network.windowing.split(window, *rows as f64).features));
            let believed: Vec<Vec<f32>> = (0..SAMPLES).map(|_| observation.draw(&context, &mut self.random)).collect();
            let states: Vec<Vec<f64>> = forecasts.iter().map(|drift| undo(row, drift)).collect();
            let channels = drift.len() / 2;
            for channel in 0..channels {
                let gap = |at: usize| {
                    believed
                        .iter()
                        .map(|state| (f64::from(state[channel]) - states[at][channel]).abs())
                        .fold(f64::MAX, f64::min)
                };
                let nearest =
                    (0..SAMPLES).map(|at| (gap(at), at)).min_by(|a, b| a.0.total_cmp(&b.0)).map_or(0, |best| best.1);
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
        let (known, next) = (
            Matrix::from_columns(&known).transpose(),
            Matrix::from_fn(pairs.len(), channels, |at, channel| pairs[at][1][channel]),
        );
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
    fn begin(&mut self, Forecast { spread, .. }: &Forecast, _: &Vector) {
        let channels = spread.mean.len() / 2;
        let line = |channel: usize| {
            let both = [channel, channels + channel];
            let mean = Vector::from_vec(vec![spread.mean[channel], spread.mean[channels + channel].exp()]);
            MvNormal { mean, covariance: spread.covariance.select_rows(&both).select_columns(&both) }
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
        self.last = self
            .lines
            .iter()
            .zip(row)
            .map(|(line, value)| (value - line.mean[0]) / line.mean[1].clamp(0.5, 2.0))
            .collect();
        self.last.clone()
    }
}
