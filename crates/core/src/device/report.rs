//! What is said of an episode at its end.

use serde::{Deserialize, Serialize};

use super::estimator::ForecastScore;
use super::setup::Setup;
use crate::calibration::{Interval, Posterior, Verdict};
use crate::decision::Cause;
use crate::estimate::marginal::Marginal;
use crate::estimate::particles::smc::Diagnostics;
use crate::forecast::conformal::MvNormal;
use crate::numeric::{Matrix, Vector};

/// A channel is called healthy only if a bias past its tolerance is less likely than this.
const RULED_OUT: f64 = 0.05;

#[derive(Clone, Serialize, Deserialize)]
pub struct EpisodeReport {
    pub rows: u64,
    /// The rows that did not follow the last at the reference's pace.
    pub off_pace: u64,
    pub posteriors: Vec<Posterior>,
    /// Which channels the episode's rows were evidence about.
    pub heard: Vec<bool>,
    /// The posterior and the forecast, if covariances are asked for.
    pub joints: Option<[JointPosterior; 2]>,
    pub process_changed: bool,
    /// The residual's variance as a multiple of the reference's.
    pub misfit: f64,
    /// Above one, the episode is unlike the reference.
    pub novelty: f64,
    pub fit: ForecastScore,
    /// `None` on the linear path.
    pub diagnostics: Option<Diagnostics>,
}

impl EpisodeReport {
    /// `None` while the set is unbounded.
    pub fn in_conformal_set(&self) -> Option<bool> {
        self.fit.radius.is_finite().then_some(self.fit.score <= self.fit.radius)
    }
}

/// All of a posterior that does not follow from its marginal.
#[derive(Clone, Copy)]
pub struct PosteriorContext {
    pub is_changed: bool,
    /// Whether the decision holds the sensor to be off, and what it puts a departure down to.
    pub holds_off: bool,
    pub cause: Cause,
    pub heard: bool,
    pub alarm: bool,
    pub forecast: Option<Interval>,
    pub conformal: Option<Interval>,
}

pub fn posterior(setup: &Setup, channel: usize, marginal: &Marginal, known: PosteriorContext) -> Posterior {
    let ((bias, gain), p_drift) = (setup.intervals(channel, marginal), marginal.p_drift());
    let tolerance = setup.policies[channel].tolerance;
    let is_beyond = || marginal.beyond(setup.tuning(), tolerance) > 0.5;
    // A drift too small to be worth correcting is still reported.
    let is_slight = || known.cause == Cause::None && p_drift > 0.5 && setup.is_vouched_for(channel) && !is_beyond();
    let verdict = match () {
        () if known.is_changed => Verdict::ProcessChange,
        () if !known.holds_off && known.cause.is_suspect() && is_beyond() => Verdict::Suspect,
        () if !known.heard => Verdict::Unknown,
        () if known.holds_off || is_slight() => Verdict::Drifted,
        () if known.cause.is_suspect() => Verdict::Unknown,
        () if marginal.may_be_beyond(tolerance) < RULED_OUT => Verdict::Healthy,
        () => Verdict::Unknown,
    };
    let offset = bias.mean - (gain.mean - 1.0) * setup.observation().norms.mean[channel];
    let PosteriorContext { alarm, forecast, conformal, .. } = known;
    Posterior { gain, offset, bias, p_drift, verdict, alarm, forecast: forecast.unwrap_or(bias), conformal }
}

/// Over each channel's bias, in its own units, and then each one's log gain.
#[derive(Clone, Serialize, Deserialize)]
pub struct JointPosterior {
    pub mean: Vec<f64>,
    /// Row by row.
    pub covariance: Vec<f64>,
}

/// Groups are independent of one another.
pub fn joint(setup: &Setup, spreads: &[MvNormal]) -> JointPosterior {
    let (channels, observation, unknown) = (setup.places.len(), setup.observation(), Marginal::ignorant().unseen);
    let variance = |k: usize, _| if k < channels { unknown.bias } else { unknown.log_gain }.powi(2);
    let (mut mean, mut whole) =
        (vec![0.0; 2 * channels], Matrix::from_diagonal(&Vector::from_fn(2 * channels, variance)));
    let unit = |k: usize| observation.norms.sigma[..channels].get(k).copied().unwrap_or(1.0);
    for (spread, group) in spreads.iter().zip(&observation.groups) {
        let gains = group.channels().iter().map(|channel| channels + channel);
        let places: Vec<usize> = group.channels().iter().copied().chain(gains).collect();
        for ((column, &to), centre) in spread.padded().column_iter().zip(&places).zip(&spread.mean) {
            mean[to] = centre * unit(to);
            places.iter().zip(&column).for_each(|(&row, value)| whole[(row, to)] = *value);
        }
    }
    let covariance = whole.map_with_location(|row, column, value| value * (unit(row) * unit(column)));
    JointPosterior { mean, covariance: covariance.as_slice().to_vec() }
}
