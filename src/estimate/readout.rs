//! Reads the reported posterior off the stories, with the lasting model error added.

use super::attribution::blame;
use super::marginal::{Marginal, Part};
use super::story::{BIAS, BIAS_RATE, Fault, LOG_GAIN, Story, drift_in, entry};
use crate::belief::Group;
use crate::calibration::{Drift, FRESH_SIZE};
use crate::forecast::Regime;
use crate::forecast::conformal::Spread;
use crate::numeric::{Matrix, Vector, add_outer};

/// A story with less of the weight than this is left out.
pub const REPORTED: f64 = 1e-3;

/// What is known of a channel from outside its rows. It takes the place of "healthy" as what stands
/// unless the rows are convincing.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct Vouch {
    /// `None` if the sensor is right.
    pub mean: Option<Drift>,
    pub deviation: Drift,
    /// Of the bias per episode, with its standard deviation.
    pub rate: [f64; 2],
}

/// A channel's posterior before any story is added: healthy, as far as could be seen. `doubt` is
/// extra variance of its lasting error.
pub fn healthy(group: &Group, channel: usize, doubt: f64, vouch: Option<Vouch>) -> Marginal {
    let hidden = |error: f64, prior: f64| (1.0 / (error * error + doubt) + 1.0 / (prior * prior)).sqrt().recip();
    let mut unseen = group.lasting.error(channel).zip(FRESH_SIZE, hidden);
    unseen.log_gain *= f64::from(group.free_gain[channel]);
    unseen = vouch.map_or(unseen, |vouch| unseen.zip(vouch.deviation, f64::min));
    let lasting = unseen.map(|error| error * error) * group.lasting.uncounted();
    Marginal {
        parts: Vec::new(),
        unseen,
        scale: group.unpadded,
        lasting,
        unmet: Drift::NONE,
        vouched: vouch.is_some_and(|vouch| vouch.mean.is_some()),
        suspicion: 1.0,
    }
}

impl Marginal {
    /// Adds what a story says: `None` for healthy, else the drift and its own variance. As far as
    /// that is not blamed on the sensor, what is vouched for stands.
    pub fn add(&mut self, weight: f64, blame: f64, told: Option<(Drift, Drift)>, rate: [f64; 2], vouch: Option<Vouch>) {
        let deviation = |variance: Drift| (variance * self.scale + self.lasting).map(f64::sqrt);
        let part = told.map(|(mean, variance)| Part { weight, blame, mean, deviation: deviation(variance), rate });
        let Some(Vouch { mean: Some(mean), deviation, rate }) = vouch else { return self.parts.extend(part) };
        self.parts.extend(part.map(|part| Part { weight: weight * blame, blame: 1.0, ..part }));
        // A story that agrees with it says how well.
        let agreed =
            part.map_or(deviation, |part| deviation.zip(part.deviation.zip(part.mean - mean, f64::hypot), f64::min));
        self.parts.push(Part { weight: weight * (1.0 - blame), blame: 1.0, mean, deviation: agreed, rate });
    }
}

#[derive(Clone, Copy)]
pub struct Readout<'a> {
    pub group: &'a Group,
    /// By channel: extra variance of the lasting error, for blame and for what may have gone unseen.
    pub doubts: &'a [[f64; 2]],
    pub vouches: &'a [Option<Vouch>],
    /// How many episodes' worth of rows each channel has had.
    pub seen: &'a [f64],
    pub suspicion: f64,
    /// The least blame on a story in which all channels are off. Before its rows are seen, such a
    /// story has no drift to show, and is believed as far as the fleet has borne out others.
    pub presumed: f64,
}

impl Readout<'_> {
    pub fn healthy(&self) -> Vec<Marginal> {
        let of = |channel: usize| {
            let mut marginal = healthy(self.group, channel, self.doubts[channel][1], self.vouches[channel]);
            let one_episode = self.group.lasting.one_episode[channel].zip(FRESH_SIZE, f64::min);
            // A device's first episodes are taken for its normal, though they may hide a drift as large
            // as one episode's error. That doubt fades as it is averaged over more.
            let youth = (self.seen[channel] + 1.0).recip();
            let unmet = one_episode * youth.sqrt();
            marginal.scale += youth;
            marginal.unmet = Drift { log_gain: unmet.log_gain * f64::from(self.group.free_gain[channel]), ..unmet }
                * f64::from(self.vouches[channel].is_none());
            Marginal { suspicion: self.suspicion, ..marginal }
        };
        (0..self.vouches.len()).map(of).collect()
    }

    /// Adds a story, whose state may have been updated to `mean` and `variance`.
    pub fn add(
        &self,
        marginals: &mut [Marginal],
        story: &Story,
        weight: f64,
        mean: &[f64],
        variance: impl Fn(usize) -> f64,
    ) {
        if weight < REPORTED {
            return;
        }
        for (channel, blame) in self.blames(story, mean, |channel| self.vouches[channel].and_then(|vouch| vouch.mean)) {
            let of = |slot: usize| variance(entry(channel, slot));
            // With no healthy channel to vouch for the others, more of the lasting error passes for drift.
            let dense = story.regime != Regime::Sparse && self.vouches[channel].is_none();
            let lasting = self.group.lasting.together[channel] * (f64::from(dense) * self.group.lasting.uncounted());
            let variance = Drift {
                bias: of(BIAS) + lasting.bias,
                log_gain: of(LOG_GAIN) + lasting.log_gain * f64::from(self.group.free_gain[channel]),
            };
            let told = story.holds_off(channel).then(|| (drift_in(mean, channel), variance));
            let rate = [mean[entry(channel, BIAS_RATE)], of(BIAS_RATE).sqrt()];
            marginals[channel].add(weight, blame, told, rate, self.vouches[channel]);
        }
    }

    /// How clearly the rows alone show some sensor to be off in this story: from 0 at even odds to 1.
    pub fn clear_fault(&self, story: &Story) -> f64 {
        self.blames(story, &story.state.mean, |_| None).iter().map(|one| 2.0 * one.1 - 1.0).fold(0.0, f64::max)
    }

    /// For each channel that a story holds to be off, the chance that it is; an anchored one is believed.
    pub fn own_blames(&self, story: &Story) -> Vec<(usize, f64)> {
        let mut blames = self.blames(story, &story.state.mean, |_| None);
        let is_off = |channel: usize| self.vouches[channel].is_some_and(|vouch| vouch.mean.is_some());
        blames.iter_mut().filter(|(channel, _)| is_off(*channel)).for_each(|(_, blame)| *blame = 1.0);
        blames
    }

    /// Of the mixture. A story's drift counts as far as it is blamed on the sensors.
    pub fn spread(&self, stories: &[Story]) -> Spread {
        let channels = self.vouches.len();
        let (mut mean, mut second) = (Vector::zeros(2 * channels), Matrix::zeros(2 * channels, 2 * channels));
        for story in stories.iter().filter(|story| story.weight > REPORTED) {
            let state = &story.state;
            let both = |&(channel, blame): &(usize, f64)| {
                [(channel, entry(channel, BIAS), blame), (channels + channel, entry(channel, LOG_GAIN), blame)]
            };
            let placed =
                |(row, entry, blame): (usize, usize, f64)| Some((row, state.mean[entry], state.place(entry)?, blame));
            let blamed: Vec<_> = self.own_blames(story).iter().flat_map(both).filter_map(placed).collect();
            for &(column, value, at, blame) in &blamed {
                mean[column] += story.weight * blame * value;
                for &(row, other, other_at, other_blame) in &blamed {
                    second[(row, column)] +=
                        story.weight * blame.min(other_blame) * (value * other + state.covariance[(other_at, at)]);
                }
            }
        }
        add_outer(&mut second, -1.0, mean.as_slice(), mean.as_slice());
        for (channel, Marginal { unseen, .. }) in self.healthy().into_iter().enumerate() {
            second[(channel, channel)] += unseen.bias.powi(2);
            second[(channels + channel, channels + channel)] += unseen.log_gain.powi(2);
        }
        second.fill_upper_triangle_with_lower_triangle();
        Spread { mean, covariance: second }
    }

    /// For each channel on which a story parts from what would otherwise stand, the chance that the
    /// sensor is to blame. In a sparse story, each fault must also stand by itself.
    fn blames(&self, story: &Story, mean: &[f64], standing: impl Fn(usize) -> Option<Drift>) -> Vec<(usize, f64)> {
        let apart = |channel: usize| match (story.holds_off(channel), standing(channel)) {
            (false, None) => None,
            (off, standing) => Some((channel, drift_in(mean, channel) * f64::from(off) - standing.unwrap_or_default())),
        };
        let drifts: Vec<(usize, Drift)> = (0..self.vouches.len()).filter_map(apart).collect();
        let (lasting, doubt) = (&self.group.lasting, |channel: usize| self.doubts[channel][0]);
        let sparse = story.regime == Regime::Sparse;
        let sudden = |one: &(usize, Drift)| sparse && story.fault(one.0) != Some(Fault::Creeping);
        let together = blame(lasting, &drifts, drifts.iter().any(sudden), doubt, self.suspicion);
        let alone = |one: &(usize, Drift)| {
            if sparse { blame(lasting, &[*one], sudden(one), doubt, self.suspicion) } else { 1.0 }
        };
        drifts
            .iter()
            .map(|one| (one.0, together.min(alone(one)).max(if sparse { 0.0 } else { self.presumed })))
            .collect()
    }
}
