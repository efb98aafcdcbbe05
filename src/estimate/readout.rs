//! Reads the reported posterior off the stories, with the lasting model error added.

use super::attribution::blame;
use super::marginal::{Marginal, Part};
use super::story::{BIAS, Fault, LOG_GAIN, Story, drift_in, entry};
use crate::belief::Group;
use crate::calibration::Drift;
use crate::forecast::{FRESH_SIZE, Regime};
use crate::numeric::{Matrix, Vector};

/// A story with less of the weight than this is left out.
pub const REPORTED: f64 = 1e-3;
/// The share of the lasting error's variance that a story's own variance does not already hold.
const UNCOUNTED: f64 = 0.7;

/// Each channel's posterior before any story is added: healthy, as far as could be seen. `doubt`
/// is extra variance of a channel's lasting error.
pub fn healthy(group: &Group, doubt: impl Fn(usize) -> f64) -> Vec<Marginal> {
    let marginal = |channel: usize| {
        let error = group.lasting.error(channel);
        let hidden =
            |error: f64, prior: f64| (1.0 / (error * error + doubt(channel)) + 1.0 / (prior * prior)).sqrt().recip();
        let log_gain = if group.free_gain[channel] { hidden(error.log_gain, FRESH_SIZE.log_gain) } else { 0.0 };
        Marginal { parts: Vec::new(), unseen: Drift { bias: hidden(error.bias, FRESH_SIZE.bias), log_gain } }
    };
    (0..group.layout.channels).map(marginal).collect()
}

/// A story's state, before or after an update.
pub struct Account<'a> {
    pub story: &'a Story,
    pub weight: f64,
    pub mean: &'a [f64],
    pub variance: &'a dyn Fn(usize) -> f64,
}

impl Account<'_> {
    pub fn add_to(&self, marginals: &mut [Marginal], group: &Group, doubt: impl Fn(usize) -> f64) {
        if self.weight < REPORTED {
            return;
        }
        for (channel, blame) in blames(group, self.story, self.mean, doubt) {
            let Marginal { parts, unseen } = &mut marginals[channel];
            let deviation = |slot: usize, lasting: f64| {
                ((self.variance)(entry(channel, slot)) + UNCOUNTED * lasting * lasting).sqrt()
            };
            let deviation =
                Drift { bias: deviation(BIAS, unseen.bias), log_gain: deviation(LOG_GAIN, unseen.log_gain) };
            parts.push(Part { weight: self.weight, blame, mean: drift_in(self.mean, channel), deviation });
        }
    }
}

/// Of the mixture, over each channel's bias and then each one's log gain. A story's drift counts
/// as far as it is blamed on the sensors.
pub fn covariance(stories: &[Story], group: &Group, doubt: f64) -> Matrix {
    let channels = group.layout.channels;
    let (mut mean, mut second) = (Vector::zeros(2 * channels), Matrix::zeros(2 * channels, 2 * channels));
    for story in stories.iter().filter(|story| story.weight > REPORTED) {
        let (state, blamed) = (&story.state, blames(group, story, &story.state.mean, |_| doubt));
        let both = |&(channel, blame): &(usize, f64)| {
            [(channel, entry(channel, BIAS), blame), (channels + channel, entry(channel, LOG_GAIN), blame)]
        };
        for (row, first, blame) in blamed.iter().flat_map(both) {
            mean[row] += story.weight * blame * state.mean[first];
            for (column, other, other_blame) in blamed.iter().flat_map(both) {
                let product = state.mean[first] * state.mean[other] + state.covariance_of(first, other);
                second[(row, column)] += story.weight * blame.min(other_blame) * product;
            }
        }
    }
    second.ger(-1.0, &mean, &mean, 1.0);
    for (channel, Marginal { unseen, .. }) in healthy(group, |_| doubt).into_iter().enumerate() {
        second[(channel, channel)] += unseen.bias.powi(2);
        second[(channels + channel, channels + channel)] += unseen.log_gain.powi(2);
    }
    second.fill_upper_triangle_with_lower_triangle();
    second
}

/// For each channel that a story holds to be off, the chance that the sensor is to blame. In a
/// sparse story, each fault must also stand by itself.
fn blames(group: &Group, story: &Story, mean: &[f64], doubt: impl Fn(usize) -> f64) -> Vec<(usize, f64)> {
    let drifts: Vec<(usize, Drift)> = story.drifted().map(|channel| (channel, drift_in(mean, channel))).collect();
    let sudden = |one: &(usize, Drift)| story.fault(one.0) == Some(Fault::Jumped);
    let together = blame(&group.lasting, &drifts, drifts.iter().any(sudden), &doubt);
    let alone = |one: &(usize, Drift)| {
        if story.regime == Regime::Sparse { blame(&group.lasting, &[*one], sudden(one), &doubt) } else { 1.0 }
    };
    drifts.iter().map(|one| (one.0, together.min(alone(one)))).collect()
}
