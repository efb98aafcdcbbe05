//! The backward pass of hindsight: a Rauch-Tung-Striebel smoother for each channel. With
//! `G = cov(before, now) / P_now`, each hypothesis gives `m_before += G (m_smoothed − m_now)` and
//! `P_before += G² (P_smoothed − P_now)`.

use super::hypothesis::{BIAS, ChannelFault, Hypothesis, LAST_BIAS, LOG_GAIN, entry, pair_in};
use super::marginal::DiagonalGaussian;
use super::readout::{REPORTED, Readout};
use crate::calibration::Drift;
use crate::numeric::log_normal;

/// One hypothesis's joint distribution of a channel's drift now and a segment before. `None` is exactly healthy.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct SmootherLink {
    weight: f64,
    significance: f64,
    is_ramp: bool,
    now: Option<DiagonalGaussian>,
    before: Option<DiagonalGaussian>,
    covariance: Drift,
}

/// One channel in one segment, given all rows.
#[derive(Clone, Copy, Default)]
pub struct Smoothed {
    /// The probability that the channel is off, and that its drift is then significant.
    pub probability: f64,
    pub significance: f64,
    /// The drift, given that the channel is off.
    pub estimate: DiagonalGaussian,
    /// The probability that it then ramped here from the segment before, and by how much.
    pub p_ramp: f64,
    rise: Drift,
}

/// By rising channel. Hypotheses in which a channel is and was healthy give no link.
pub fn links(hypotheses: &[Hypothesis], readout: Readout<'_>) -> Vec<(usize, SmootherLink)> {
    let mut links = Vec::new();
    for hypothesis in hypotheses.iter().filter(|hypothesis| hypothesis.weight > REPORTED) {
        let significances = readout.own_significances(hypothesis);
        for channel in 0..hypothesis.channels() {
            let of = |slot: usize| DiagonalGaussian {
                mean: pair_in(&hypothesis.state.mean, channel, slot),
                variance: hypothesis.variance(channel, slot),
            };
            let significance = significances.iter().find(|one| one.0 == channel).map(|one| one.1);
            let now = significance.map(|_| of(BIAS));
            let before = Some(of(LAST_BIAS)).filter(|last| last.variance.bias > 0.0);
            if now.is_some() || before.is_some() {
                let lagged = |at: usize| hypothesis.state.covariance_of(at, at + LAST_BIAS);
                let covariance =
                    Drift { bias: lagged(entry(channel, BIAS)), log_gain: lagged(entry(channel, LOG_GAIN)) };
                let is_ramp = hypothesis.fault(channel) == Some(ChannelFault::Ramp);
                let weight = hypothesis.weight;
                let significance = significance.unwrap_or(0.0);
                links.push((channel, SmootherLink { weight, significance, is_ramp, now, before, covariance }));
            }
        }
    }
    links.sort_by_key(|(channel, _)| *channel);
    links
}

/// The Gaussian with a mixture's moments, and the mixture's weight.
fn collapsed(parts: impl Iterator<Item = (f64, DiagonalGaussian)> + Clone) -> (f64, DiagonalGaussian) {
    let total: f64 = parts.clone().map(|(weight, _)| weight).sum();
    let average = |of: &dyn Fn(DiagonalGaussian) -> Drift| {
        parts.clone().fold(Drift::NONE, |sum, (weight, part)| sum + of(part) * (weight / total.max(1e-300)))
    };
    let mean = average(&|part| part.mean);
    let variance = average(&|part| part.variance + (part.mean - mean).map(|apart| apart * apart));
    (total, DiagonalGaussian { mean, variance })
}

/// One step backward. `later` is what the later segments say of this one, unless it is the last.
/// Returns this segment's estimate, and what it says of the one before.
pub fn smooth(links: &[SmootherLink], later: Option<Smoothed>) -> (Smoothed, Smoothed) {
    let off = || links.iter().filter_map(|link| Some((link, link.now?)));
    let (filtered, own) = collapsed(off().map(|(link, now)| (link.weight, now)));
    let mut this = later.unwrap_or(Smoothed { probability: filtered.min(1.0), estimate: own, ..Smoothed::default() });
    let DiagonalGaussian { mean, variance } = this.estimate;
    // Each hypothesis that holds it off gets its share by how well it agrees with what is known now.
    let agreement = |now: DiagonalGaussian| {
        later.map_or(1.0, |_| {
            log_normal(mean.bias - now.mean.bias, now.variance.bias + variance.bias + 1e-9).exp() + 1e-9
        })
    };
    let mut shares: Vec<f64> = off().map(|(link, now)| link.weight * agreement(now)).collect();
    let total: f64 = shares.iter().sum();
    shares.iter_mut().for_each(|share| *share /= total);
    let average =
        |of: fn(&SmootherLink) -> f64| off().zip(&shares).map(|((link, _), share)| share * of(link)).sum::<f64>();
    this.significance = this.significance.max(average(|link| link.significance));
    let mut before: Vec<(f64, DiagonalGaussian)> = Vec::new();
    for ((link, now), share) in off().zip(&shares) {
        let Some(last) = link.before else { continue };
        let slope = link.covariance.zip(now.variance, |tie, variance| tie / variance.max(1e-12));
        let times = |by: Drift| slope.zip(by, |slope, by| slope * by);
        let variance = (last.variance + times(times(variance - now.variance))).map(|variance| variance.max(1e-9));
        before
            .push((this.probability * share, DiagonalGaussian { mean: last.mean + times(mean - now.mean), variance }));
    }
    if shares.is_empty() {
        // A ramp is noticed late, so it is extrapolated backward until it reaches zero.
        let earlier = mean - this.rise;
        let goes_on = earlier.bias * mean.bias > 0.0 && earlier.bias.abs() < mean.bias.abs();
        before
            .extend(goes_on.then_some((this.probability * this.p_ramp, DiagonalGaussian { mean: earlier, variance })));
    } else {
        this.p_ramp = this.p_ramp.max(average(|link| f64::from(link.is_ramp)));
    }
    let goes_on: f64 = before.iter().map(|(weight, _)| weight).sum();
    let repaired = links.iter().filter(|link| link.now.is_none());
    let healthy = (1.0 - filtered).max(repaired.clone().map(|link| link.weight).sum());
    before.extend(repaired.filter_map(|link| Some(((1.0 - this.probability) * link.weight / healthy, link.before?))));
    let (probability, estimate) = collapsed(before.iter().copied());
    let kept = goes_on / probability.max(1e-300);
    let significance = kept * this.significance;
    let rise = mean - estimate.mean;
    (this, Smoothed { probability: probability.min(1.0), significance, estimate, p_ramp: kept * this.p_ramp, rise })
}
