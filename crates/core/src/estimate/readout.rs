//! Turns the hypotheses into each channel's [`Marginal`], with the discrepancy's variance added.

use super::hypothesis::{BIAS, BIAS_RATE, ChannelFault, Hypothesis, LOG_GAIN, drift_in, entry};
use super::marginal::{DiagonalGaussian, Marginal, MarginalComponent, Slope};
use super::significance::significance;
use crate::calibration::{Drift, FRESH_SIZE};
use crate::forecast::Regime;
use crate::forecast::conformal::MvNormal;
use crate::numeric::kernels::add_outer;
use crate::numeric::{Matrix, Vector};
use crate::observation::Group;

/// A hypothesis with less of the weight than this is left out.
pub const REPORTED: f64 = 1e-3;

/// What is known of a channel from outside its rows. It replaces zero drift as the null hypothesis.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct AnchorPrior {
    /// `None` if the sensor is right.
    pub mean: Option<Drift>,
    pub std_dev: Drift,
    pub slope: Slope,
    /// The drift that anchors or a supplied forecast show. It leaves out jumps that only the rows have shown.
    pub fact: Option<Drift>,
    /// The variance that this sensor's anchors add to the discrepancy, because they have found the rows to mislead. That
    /// happens where the unit's normal moves.
    pub row_variance: f64,
}

/// A channel's marginal before any hypothesis is added. The drift that could go unseen has the variance
/// `1 / (1 / (discrepancy² + extra_variance) + 1 / redraw²)`.
pub fn healthy(group: &Group, channel: usize, extra_variance: f64, anchor: Option<AnchorPrior>) -> Marginal {
    let hidden =
        |error: f64, prior: f64| (1.0 / (error * error + extra_variance) + 1.0 / (prior * prior)).sqrt().recip();
    let mut unseen = group.discrepancy.error(channel).zip(FRESH_SIZE, hidden);
    unseen.log_gain *= f64::from(group.free_gain[channel]);
    unseen = anchor.map_or(unseen, |anchor| unseen.zip(anchor.std_dev, f64::min));
    let discrepancy = unseen.map(|error| error * error) * group.discrepancy.uncounted();
    Marginal {
        unseen,
        scale: group.unpadded,
        discrepancy,
        anchored: anchor.and_then(|prior| prior.fact),
        hidden_share: group.tuning.hidden_share,
        ..Marginal::default()
    }
}

impl Marginal {
    /// Adds a hypothesis, whose `drift` is `None` if it has the channel healthy. The share of its weight that is not
    /// significant goes to the anchor prior.
    pub fn add(
        &mut self,
        weight: f64,
        significance: f64,
        drift: Option<DiagonalGaussian>,
        slope: Slope,
        anchor: Option<AnchorPrior>,
    ) {
        let part = drift.map(|DiagonalGaussian { mean, variance }| {
            let std_dev = (variance * self.scale + self.discrepancy).map(f64::sqrt);
            MarginalComponent { weight, significance, mean, std_dev, slope }
        });
        let Some(AnchorPrior { mean: Some(mean), mut std_dev, slope, .. }) = anchor else {
            return self.parts.extend(part);
        };
        if let Some(part) = part {
            self.parts.push(MarginalComponent { weight: weight * significance, significance: 1.0, ..part });
            // A hypothesis that agrees with the anchor prior narrows it.
            std_dev = std_dev.zip(part.std_dev.zip(part.mean - mean, f64::hypot), f64::min);
        }
        let weight = weight * (1.0 - significance);
        self.parts.push(MarginalComponent { weight, significance: 1.0, mean, std_dev, slope });
    }
}

/// The variance added to one channel's discrepancy, in judging a drift and in bounding one that went unseen.
pub struct ExtraVariance {
    pub significance: f64,
    pub unseen: f64,
}

#[derive(Clone, Copy)]
pub struct Readout<'a> {
    pub group: &'a Group,
    pub extra_variances: &'a [ExtraVariance],
    pub anchor_priors: &'a [Option<AnchorPrior>],
    /// How many episodes' worth of rows each channel has had.
    pub episodes: &'a [f64],
    pub prior_odds: f64,
}

impl Readout<'_> {
    pub fn healthy(&self) -> Vec<Marginal> {
        let of = |channel: usize| {
            let mut marginal =
                healthy(self.group, channel, self.extra_variances[channel].unseen, self.anchor_priors[channel]);
            let one_episode = self.group.discrepancy.one_episode[channel].zip(FRESH_SIZE, f64::min);
            // A device's first episodes set its memories, though they may hide a drift as large as one episode's error.
            // That variance falls as one over the number of episodes.
            let youth = self.group.tuning.youth / (self.episodes[channel] + 1.0);
            let unmet = one_episode * youth.sqrt();
            marginal.scale += youth;
            marginal.unmet = Drift { log_gain: unmet.log_gain * f64::from(self.group.free_gain[channel]), ..unmet }
                * f64::from(self.anchor_priors[channel].is_none());
            marginal
        };
        (0..self.anchor_priors.len()).map(of).collect()
    }

    /// Adds a hypothesis, whose state may have been updated to `mean` and `variance`.
    pub fn add(
        &self,
        marginals: &mut [Marginal],
        hypothesis: &Hypothesis,
        weight: f64,
        mean: &[f64],
        variance: impl Fn(usize) -> f64,
    ) {
        if weight < REPORTED {
            return;
        }
        for (channel, significance) in self.significances(hypothesis, mean, true) {
            let of = |slot: usize| variance(entry(channel, slot));
            // With no healthy channel to compare the others with, more of the discrepancy passes for drift.
            let dense = hypothesis.regime != Regime::Sparse && self.anchor_priors[channel].is_none();
            let discrepancy = self.group.discrepancy.together[channel]
                * (f64::from(dense) * self.group.tuning.dense_variance * self.group.discrepancy.uncounted());
            let variance = Drift {
                bias: of(BIAS) + discrepancy.bias,
                log_gain: of(LOG_GAIN) + discrepancy.log_gain * f64::from(self.group.free_gain[channel]),
            };
            let drift =
                hypothesis.holds_off(channel).then(|| DiagonalGaussian { mean: drift_in(mean, channel), variance });
            let slope = Slope { mean: mean[entry(channel, BIAS_RATE)], std_dev: of(BIAS_RATE).sqrt() };
            marginals[channel].add(weight, significance, drift, slope, self.anchor_priors[channel]);
        }
    }

    /// How clearly the rows alone show some sensor to be off in this hypothesis: from 0 at even odds to 1.
    pub fn clear_fault(&self, hypothesis: &Hypothesis) -> f64 {
        let significances = self.significances(hypothesis, &hypothesis.state.mean, false);
        significances.iter().map(|(_, significance)| 2.0 * significance - 1.0).fold(0.0, f64::max)
    }

    fn anchored(&self, channel: usize) -> Option<Drift> {
        self.anchor_priors[channel]?.mean
    }

    /// The significance of each channel that a hypothesis has off. It is one where an anchor prior has it off too.
    pub fn own_significances(&self, hypothesis: &Hypothesis) -> Vec<(usize, f64)> {
        let mut significances = self.significances(hypothesis, &hypothesis.state.mean, false);
        for (_, significance) in significances.iter_mut().filter(|(channel, _)| self.anchored(*channel).is_some()) {
            *significance = 1.0;
        }
        significances
    }

    /// The mixture's mean and covariance, with each hypothesis's drift weighted by its significance.
    pub fn spread(&self, hypotheses: &[Hypothesis]) -> MvNormal {
        let channels = self.anchor_priors.len();
        let (mut mean, mut second) = (Vector::zeros(2 * channels), Matrix::zeros(2 * channels, 2 * channels));
        for hypothesis in hypotheses.iter().filter(|hypothesis| hypothesis.weight > REPORTED) {
            let state = &hypothesis.state;
            let both = |&(channel, significance): &(usize, f64)| {
                [BIAS, LOG_GAIN].map(|slot| (slot * channels + channel, entry(channel, slot), significance))
            };
            let placed = |(row, entry, significance): (usize, usize, f64)| {
                Some((row, state.mean[entry], state.place(entry)?, significance))
            };
            let blamed: Vec<_> = self.own_significances(hypothesis).iter().flat_map(both).filter_map(placed).collect();
            for &(column, value, at, significance) in &blamed {
                mean[column] += hypothesis.weight * significance * value;
                for &(row, other, other_at, other_significance) in &blamed {
                    second[(row, column)] += hypothesis.weight
                        * significance.min(other_significance)
                        * (value * other + state.covariance[(other_at, at)]);
                }
            }
        }
        add_outer(&mut second, -1.0, mean.as_slice(), mean.as_slice());
        for (channel, Marginal { unseen, .. }) in self.healthy().into_iter().enumerate() {
            second[(channel, channel)] += unseen.bias.powi(2);
            second[(channels + channel, channels + channel)] += unseen.log_gain.powi(2);
        }
        second.fill_upper_triangle_with_lower_triangle();
        MvNormal { mean, covariance: second }
    }

    /// The significance of each channel's difference from its null hypothesis, which is no drift or the anchor prior.
    /// A fault of a sparse hypothesis, or a difference from anchors, must also be significant by itself.
    fn significances(&self, hypothesis: &Hypothesis, mean: &[f64], is_against_anchors: bool) -> Vec<(usize, f64)> {
        let standing = |channel: usize| if is_against_anchors { self.anchored(channel) } else { None };
        let apart = |channel: usize| match (hypothesis.holds_off(channel), standing(channel)) {
            (false, None) => None,
            (off, standing) => Some((channel, drift_in(mean, channel) * f64::from(off) - standing.unwrap_or_default())),
        };
        let drifts: Vec<(usize, Drift)> = (0..self.anchor_priors.len()).filter_map(apart).collect();
        let extra_variance = |channel: usize| self.extra_variances[channel].significance;
        let sparse = hypothesis.regime == Regime::Sparse;
        let sudden = |one: &(usize, Drift)| sparse && hypothesis.fault(one.0) != Some(ChannelFault::Ramp);
        let together = significance(self.group, &drifts, drifts.iter().any(sudden), extra_variance, self.prior_odds);
        let alone = |one: &(usize, Drift)| match self.anchor_priors[one.0]
            .filter(|prior| is_against_anchors && prior.row_variance > 0.0)
        {
            Some(prior) => {
                significance(self.group, &[*one], true, |channel| extra_variance(channel) + prior.row_variance, 1.0)
            }
            None if sparse => significance(self.group, &[*one], sudden(one), extra_variance, self.prior_odds),
            None => 1.0,
        };
        drifts.iter().map(|one| (one.0, together.min(alone(one)))).collect()
    }
}
