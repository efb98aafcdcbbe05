//! AFORL: generates candidate windows from invariant features, fits each one's gains and offsets to
//! the observed window, and selects the candidate whose fit and prior are best together.

use serde::{Deserialize, Serialize};

use super::proposal::InitialProposal;
use super::settings::AforlSettings;
use super::windows::EmbeddedWindow;
use crate::calibration::FRESH_SIZE;
use crate::numeric::{Matrix, Random, Vector, quantile};
use crate::observation::network::window::Windowing;
use crate::observation::network::{Density, Network};

/// The factor by which the candidates grow while the selector is unsure.
const GROWTH: f64 = 1.5;
/// The estimate is smoothed over at most this many selections, thinned evenly.
const MOST_PICKS: usize = 128;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct AforlSelector {
    candidates: usize,
    picks: Vec<Vector>,
    /// For the latest selection: its lead in score, and the least standard deviation of a channel in its window.
    pub score_gap: f64,
    pub excitation: f64,
}

/// A channel's rows in a window that is given as a target.
fn rows(windowing: &Windowing, target: &[f32], channel: usize) -> Vec<f64> {
    let channels = windowing.channels();
    let level = f64::from(target[channel]);
    let changes = &target[channels + channel * (target.len() / channels - 1)..];
    let earlier = windowing.knots(channel).zip(changes).map(|((_, unit), &change)| level + unit * f64::from(change));
    earlier.chain([level]).collect()
}

/// `observed ≈ gain × candidate + bias`.
pub struct LineFit {
    pub gain: f64,
    pub bias: f64,
    pub residual: f64,
    pub excitation: f64,
}

/// Least squares, with a ridge toward the gain `expected`; the gain is then clamped to `gains`.
pub fn fit(observed: &[f64], candidate: &[f64], expected: f64, ridge: f64, [low, high]: [f64; 2]) -> LineFit {
    let count = observed.len() as f64;
    let [seen, level] = [observed, candidate].map(|values| values.iter().sum::<f64>() / count);
    let apart = || observed.iter().zip(candidate).map(|(observed, candidate)| (observed - seen, candidate - level));
    let (products, squares) =
        apart().fold((0.0, 0.0), |(products, squares), (o, c)| (products + o * c, squares + c * c));
    let gain = ((products + ridge * expected) / (squares + ridge)).clamp(low, high);
    let residual = apart().map(|(observed, candidate)| (observed - gain * candidate).powi(2)).sum();
    LineFit { gain, bias: seen - gain * level, residual, excitation: (squares / count).sqrt() }
}

impl AforlSelector {
    /// Adds the selected candidate's drift to the selections, unless the window is not full.
    pub fn select(
        &mut self,
        network: &Network,
        window: &EmbeddedWindow,
        prior: &InitialProposal,
        free_gain: &[bool],
        settings: &AforlSettings,
        random: &mut Random,
    ) {
        let windowing = &network.windowing;
        let (Density::Mixture(generator), true) = (&network.density, window.is_full) else { return };
        let channels = windowing.channels();
        let context = network.context(&window.embedding);
        let observed: Vec<Vec<f64>> = (0..channels).map(|channel| rows(windowing, &window.target, channel)).collect();
        // The ridge is equivalent to a prior on the gain that is as wide as a redraw.
        let ridge = (settings.noise / FRESH_SIZE.log_gain).powi(2);
        self.candidates = self.candidates.max(settings.candidates);
        let mut drifts = Matrix::zeros(2 * channels, self.candidates);
        let mut fits = vec![(0.0, f64::MAX); self.candidates];
        for (mut drift, (score, excitation)) in drifts.column_iter_mut().zip(&mut fits) {
            let candidate = generator.draw(&context, random);
            for channel in 0..channels {
                let gains = if free_gain[channel] { settings.gains } else { [1.0; 2] };
                let expected = prior.expected.mean[channels + channel].exp();
                let line = fit(&observed[channel], &rows(windowing, &candidate, channel), expected, ridge, gains);
                (drift[channel], drift[channels + channel]) = (line.bias, line.gain.ln());
                *score -= 0.5 * line.residual / (settings.noise * settings.noise);
                *excitation = excitation.min(line.excitation);
            }
        }
        let scores = prior.log_densities(&drifts).into_iter().zip(&fits).map(|(prior, fit)| prior + fit.0);
        let mut ranked: Vec<(usize, f64)> = scores.enumerate().filter(|(_, score)| score.is_finite()).collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        let &[(best, top), (_, second), ..] = ranked.as_slice() else { return };
        (self.score_gap, self.excitation) = (top - second, fits[best].1);
        if self.score_gap < settings.confident_gap {
            self.candidates = ((GROWTH * self.candidates as f64).ceil() as usize).min(settings.most_candidates);
        }
        if self.picks.len() >= MOST_PICKS {
            self.picks = self.picks.iter().step_by(2).cloned().collect();
        }
        self.picks.push(drifts.column(best).into_owned());
    }

    /// The median of the selections. `None` until a window is full: till then, the prior stands.
    pub fn estimate(&self) -> Option<Vector> {
        let median = |axis: usize| quantile(&mut self.picks.iter().map(|pick| pick[axis]).collect::<Vec<_>>(), 0.5);
        Some(Vector::from_fn(self.picks.first()?.len(), |axis, _| median(axis).unwrap_or(0.0)))
    }
}
