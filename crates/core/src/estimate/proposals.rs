//! Proposes the single-channel faults that would explain what a hypothesis leaves unexplained. There
//! are too many to carry them all, so each is first scored by a two-parameter regression.

use super::hypothesis::{BIAS, ChannelFault, Hypothesis, NORMAL_BIAS, Transition};
use super::measurement::Measurement;
use super::network::NetworkLikelihood;
use super::predict::begin_creeping;
use super::update::{CandidateUpdate, Candidates, Update};
use crate::calibration::{Drift, JUMP_SIZE};
use crate::forecast::transitions::{Rate, TransitionPrior};
use crate::numeric::kernels::dot;
use crate::observation::Group;
use crate::observation::residual::ResidualModel;
use crate::tuning::Tuning;

/// Sizes have a power-law tail: each class is this much larger than the last.
const LARGER: f64 = 4.0;
/// The largest standard deviation of a new log gain; beyond it, linearising fails.
const WIDEST_LOG_GAIN: f64 = 1.0;
/// At most this many channels are tried per hypothesis.
const CANDIDATES: usize = 2;
/// A candidate whose rough log evidence is this far below the best one's is not tried.
const OUTDONE: f64 = 3.0;
/// A creep is proposed for a channel that is off by this many standard errors.
const LEAST_LEAN: f64 = 1.0;
/// A size is ordinary for its class within this many standard deviations.
const ORDINARY: f64 = 2.5;

/// What is expected of the segment.
#[derive(Clone, Copy)]
pub struct ProposalPrior<'a> {
    pub expected: &'a TransitionPrior,
    /// This is the device's first segment.
    pub first: bool,
    /// An anchor has settled these channels' drift for this segment.
    pub anchored: &'a [bool],
}

/// A rough fit of one channel's jump under one candidate.
#[derive(Clone, Copy)]
struct JumpFit {
    candidate: usize,
    log_evidence: f64,
    size: Drift,
    error: Drift,
}

/// Every channel's rough fit under every candidate that a hypothesis was weighed with.
pub struct JumpFits {
    /// Channel by channel.
    fits: Vec<JumpFit>,
    candidates: usize,
    /// Which of a channel's fits is under the hypothesis's own best candidate.
    best: usize,
}

impl JumpFits {
    pub fn new(update: &Update, seen: &Measurement<'_>) -> Self {
        Self::by(update, seen, |candidate, channel, by_bias, by_gain| {
            let relation = seen.relation(&seen.candidates[candidate]);
            seen.by_bias(relation, channel, &seen.raw[channel], by_bias);
            seen.by_log_gain(relation, channel, &seen.raw[channel], by_gain);
            relation
        })
    }

    /// `update` is by the network likelihood.
    pub fn by_network(update: &Update, seen: &Measurement<'_>, network: &NetworkLikelihood) -> Self {
        Self::by(update, seen, |candidate, channel, by_bias, by_gain| {
            let component = &network.components[candidate];
            by_bias.copy_from_slice(component.columns(channel, 1));
            by_gain.copy_from_slice(component.columns(seen.group.layout.channels + channel, 1));
            component
        })
    }

    /// `slopes` adds how a candidate's residual varies with a channel's bias and log gain, and returns the candidate.
    fn by<'a>(
        update: &Update,
        seen: &Measurement<'_>,
        slopes: impl Fn(usize, usize, &mut [f64], &mut [f64]) -> &'a ResidualModel,
    ) -> Self {
        let channels = seen.group.layout.channels;
        let (mut room, mut fits) = (vec![0.0; 4 * channels], Vec::with_capacity(channels * update.fits.len()));
        for (channel, fit) in (0..channels).flat_map(|channel| update.fits.iter().map(move |fit| (channel, fit))) {
            room.fill(0.0);
            let (by_bias, by_gain) = room.split_at_mut(2 * channels);
            let relation = slopes(fit.candidate, channel, by_bias, by_gain);
            if !seen.group.free_gain[channel] {
                by_gain.fill(0.0);
            }
            fits.push(screen(fit, relation, by_bias, by_gain, seen.observed[channel].shape.level));
        }
        Self {
            fits,
            candidates: update.fits.len(),
            best: update.fits.iter().position(|fit| fit.candidate == update.best().candidate).unwrap_or(0),
        }
    }

    fn likeliest(&self, channel: usize) -> JumpFit {
        let fits = &self.fits[channel * self.candidates..][..self.candidates];
        fits.iter().fold(fits[0], |best, &fit| if fit.log_evidence > best.log_evidence { fit } else { best })
    }

    fn by_channel(&self) -> impl Iterator<Item = (usize, &[JumpFit])> {
        self.fits.chunks_exact(self.candidates).enumerate()
    }
}

/// Jumps that might reach a log weight of `worthwhile`, and the oddities that would look the same;
/// each with the candidates that suit it.
pub fn jumps(
    parent: &Hypothesis,
    screened: &JumpFits,
    seen: &Measurement<'_>,

    odds: ProposalPrior<'_>,
    worthwhile: f64,
) -> Vec<(Hypothesis, Candidates)> {
    let channels = parent.channels() as f64;
    let tuning = &seen.group.tuning;
    let some_jump = if odds.first { tuning.first_jump_chance } else { odds.expected.chance(Rate::Jump) };
    let (jump_chance, transient_chance) = (
        |channel: usize| some_jump * odds.expected.jump_shares[channel],
        odds.expected.chance(Rate::Transient) / channels,
    );

    let usual = odds.expected.size(Rate::JumpSize);
    let is_open = |channel: usize| odds.anchored[channel] || parent.fault(channel).is_none_or(ChannelFault::is_drift);
    let open = screened.by_channel().filter(|(channel, _)| is_open(*channel));
    let needed = |channel: usize| worthwhile - (parent.weight * jump_chance(channel)).ln();
    let mut candidates: Vec<_> = open
        .map(|(channel, fits)| (channel, fits, screened.likeliest(channel)))
        .filter(|(channel, _, best)| best.log_evidence > needed(*channel))
        .collect();
    candidates.sort_by(|a, b| b.2.log_evidence.total_cmp(&a.2.log_evidence));
    let mut born = Vec::new();
    for &(channel, fits, best) in candidates
        .iter()
        .take(CANDIDATES)
        .filter(|(.., best)| best.log_evidence > candidates[0].2.log_evidence - 2.0 * OUTDONE)
    {
        let mut add = |fault: ChannelFault, chance: f64, size: Drift| {
            let mut hypothesis = Hypothesis { weight: parent.weight * chance, ..parent.clone() };
            if fault.is_drift() && odds.anchored[channel] && tuning.anchored_baseline > 0.0 {
                // The sensor is known not to have moved, so it is the unit that differs.
                hypothesis.add_process_noise(seen.group, channel, NORMAL_BIAS, size);
            } else {
                hypothesis.set_fault(channel, fault);
                hypothesis.add_process_noise(seen.group, channel, BIAS, size);
                hypothesis.transition =
                    if fault.is_drift() { Transition::Jump(channel) } else { hypothesis.transition };
            }
            born.push((
                hypothesis,
                Candidates::Only(
                    fits.iter()
                        .filter(|fit| fit.log_evidence > best.log_evidence - OUTDONE)
                        .map(|fit| fit.candidate)
                        .collect(),
                ),
            ));
        };
        let (jump, class) = widened(usual, best.size, tuning);
        let (jump_chance, rarity) = (jump_chance(channel), tuning.size_class_rarity.powf(class));
        add(
            parent.fault(channel).filter(|fault| fault.is_drift()).unwrap_or(ChannelFault::Jumped),
            jump_chance / rarity,
            jump,
        );
        if parent.fault(channel).is_none() {
            let (transient, class) = widened(seen.stage.transient[channel], best.size, tuning);
            // Sensors do fail grossly, but a process seldom goes far beyond its own record.
            let odd_rarity = tuning.size_class_rarity.powf(class.powf(tuning.transient_exponent));
            add(ChannelFault::Transient, transient_chance / odd_rarity, transient);
        }
    }
    born
}

/// A creep never surprises, so it is begun for the channels that lean furthest in this episode.
pub fn creeps(parent: &Hypothesis, screened: &JumpFits, group: &Group, odds: ProposalPrior<'_>) -> Vec<Hypothesis> {
    let lean = |JumpFit { size, error, .. }: JumpFit| (size.bias / error.bias).hypot(size.log_gain / error.log_gain);
    let open = screened.by_channel().filter(|(channel, _)| parent.fault(*channel).is_none());
    let mut leaning: Vec<(usize, f64)> = open
        .map(|(channel, fits)| (channel, lean(fits[screened.best])))
        .filter(|&(channel, lean)| lean > LEAST_LEAN && !odds.anchored[channel])
        .collect();
    leaning.sort_by(|a, b| b.1.total_cmp(&a.1));
    let weight = parent.weight * odds.expected.chance(Rate::Creep) / parent.channels() as f64;
    let slope = odds.expected.size(Rate::RampSlope);
    let begin = |&(channel, _): &(usize, f64)| {
        begin_creeping(Hypothesis { weight, ..parent.clone() }, group, channel, slope, odds.first)
    };
    leaning.iter().take(CANDIDATES).map(begin).collect()
}

/// The smallest class of sizes that makes `found` ordinary, and its number.
fn widened(usual: Drift, found: Drift, tuning: &Tuning) -> (Drift, f64) {
    let class = |found: f64, usual: f64| {
        (found.abs() / usual / ORDINARY).log(LARGER).ceil().clamp(0.0, tuning.largest_size_class)
    };
    let (of_bias, of_gain) = (class(found.bias, usual.bias), class(found.log_gain, usual.log_gain));
    let class = of_bias.max(of_gain);
    // A gross bias often comes with a gross gain, but a still grosser one does not make it wilder.
    let log_gain = (usual.log_gain * LARGER.powf(of_gain.max(class.min(1.0)))).min(WIDEST_LOG_GAIN);
    (Drift { bias: usual.bias * LARGER.powf(class), log_gain }, class)
}

/// Regresses a fit's residual on a channel's two slopes. `level` is the channel's.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512vl+avx512dq", "x86_64+avx2"))]
fn screen(fit: &CandidateUpdate, relation: &ResidualModel, by_bias: &[f64], by_gain: &[f64], level: f64) -> JumpFit {
    let residual = fit.residual.as_slice();
    let ridge = Drift {
        bias: (LARGER * JUMP_SIZE.bias + level.abs()).powi(-2),
        log_gain: (LARGER * JUMP_SIZE.log_gain).powi(-2),
    };
    let (bias, gain, both) =
        (dot(by_bias, by_bias) + ridge.bias, dot(by_gain, by_gain) + ridge.log_gain, dot(by_bias, by_gain));
    let (pull_bias, pull_gain) = (-dot(by_bias, residual), -dot(by_gain, residual));
    let volume = (bias * gain - both * both).max(ridge.bias * ridge.log_gain);
    let size = Drift {
        bias: (gain * pull_bias - both * pull_gain) / volume,
        log_gain: (bias * pull_gain - both * pull_bias) / volume,
    };
    let (before, count) =
        (relation.degrees_of_freedom + dot(residual, residual), relation.degrees_of_freedom + residual.len() as f64);
    let after = (before - size.bias * pull_bias - size.log_gain * pull_gain).max(relation.degrees_of_freedom);
    // The fit gained, less the price of two more parameters.
    let gained = 0.5 * count * (before / after).ln()
        - 0.5 * (volume * (JUMP_SIZE.bias * JUMP_SIZE.log_gain).powi(2)).max(1.0).ln();
    let noise = (after / (count - 2.0)).max(1.0);
    let error = Drift { bias: (noise * gain / volume).sqrt(), log_gain: (noise * bias / volume).sqrt() };
    JumpFit { candidate: fit.candidate, log_evidence: fit.log_evidence + gained, size, error }
}
