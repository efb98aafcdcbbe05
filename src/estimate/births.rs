//! Proposes the single-channel jumps that would explain what a story leaves unexplained. There are
//! too many to carry them all, so each is first scored by a two-parameter regression.

use serde::{Deserialize, Serialize};

use super::measurement::Measurement;
use super::story::{BIAS, Fault, Story};
use super::update::{Fit, Update};
use crate::calibration::Drift;
use crate::numeric::dot;
use crate::tune;

/// The standard deviation of an ordinary jump.
const JUMP_SIZE: Drift = Drift { bias: 1.5, log_gain: 0.15 };
/// Jumps have a power-law tail: each class is this much larger than the last, and this much rarer.
const LARGER: f64 = 4.0;
const RARER: f64 = 8.0;
/// At most this many channels are tried per story.
const CANDIDATES: usize = 2;
/// The largest standard deviation of a jump's log gain; beyond it, linearising fails.
const WIDEST_LOG_GAIN: f64 = 1.0;

/// A rival whose rough log evidence is this far below the best one's is not tried.
const OUTDONE: f64 = 3.0;

/// A rough fit of one channel's jump under one rival.
struct Rough {
    rival: usize,
    log_evidence: f64,
    size: Drift,
    error: Drift,
}

/// For each channel, the largest new drift that the segment's earlier stages leave room for.
/// Anything larger began in mid-segment without a step, as the process does and sensors seldom do.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Ceilings(Vec<Drift>);

impl Ceilings {
    pub fn lower(&mut self, update: &Update, seen: &Measurement<'_>) {
        let channels = seen.group.layout.channels;
        self.0.resize(channels, Drift { bias: f64::MAX, log_gain: f64::MAX });
        let mut slopes = vec![0.0; 4 * channels];
        for (channel, ceiling) in self.0.iter_mut().enumerate() {
            let Rough { size, error, .. } = screen(update.best(), seen, channel, &mut slopes);
            let room = tune("ROOM", 4.0);
            ceiling.bias = ceiling.bias.min(1.5 * size.bias.abs() + room * error.bias);
            ceiling.log_gain = ceiling.log_gain.min(1.5 * size.log_gain.abs() + room * error.log_gain);
        }
    }

    fn rule_out(&self, channel: usize, size: Drift) -> bool {
        self.0.get(channel).is_some_and(|ceiling| size.bias.abs() > ceiling.bias || size.log_gain.abs() > ceiling.log_gain)
    }
}

/// New stories that might reach a log weight of `worthwhile`, each with the rivals that suit it.
pub fn propose(parent: &Story, update: &Update, seen: &Measurement<'_>, ceilings: &Ceilings, first: bool, worthwhile: f64) -> Vec<(Story, Vec<usize>)> {
    let channels = parent.channels();
    let jump_chance = if first { tune("JUMP0", 0.1) } else { tune("JUMP", 0.03) } / channels as f64;
    let oddity_chance = tune("ODD", 0.15) / channels as f64;
    let needed = worthwhile - (parent.weight * jump_chance).ln();
    let mut slopes = vec![0.0; 4 * channels];
    let mut candidates: Vec<(usize, Vec<Rough>)> = Vec::new();
    for channel in (0..channels).filter(|&channel| parent.fault(channel).is_none_or(Fault::is_drift)) {
        let fits = update.fits.iter().map(|fit| screen(fit, seen, channel, &mut slopes));
        let mut fits: Vec<Rough> = fits.filter(|fit| fit.log_evidence > needed - OUTDONE).collect();
        fits.sort_by(|a, b| b.log_evidence.total_cmp(&a.log_evidence));
        if fits.first().is_some_and(|best| best.log_evidence > needed) {
            candidates.push((channel, fits));
        }
    }
    candidates.sort_by(|a, b| b.1[0].log_evidence.total_cmp(&a.1[0].log_evidence));
    let mut born = Vec::new();
    for (channel, fits) in candidates.iter().take(CANDIDATES) {
        let (channel, size) = (*channel, fits[0].size);
        if fits[0].log_evidence < candidates[0].1[0].log_evidence - 2.0 * OUTDONE {
            break;
        }
        let suited: Vec<usize> = fits.iter().filter(|fit| fit.log_evidence > fits[0].log_evidence - OUTDONE).map(|fit| fit.rival).collect();
        let mut add = |fault: Fault, chance: f64, size: Drift| {
            let mut story = Story { weight: parent.weight * chance, ..parent.clone() };
            story.set_fault(channel, fault);
            story.loosen(seen.group, channel, BIAS, size);
            born.push((story, suited.clone()));
        };
        let (late, (jump, rarity)) = (ceilings.rule_out(channel, size), widened(JUMP_SIZE, size));
        add(parent.fault(channel).unwrap_or(Fault::Jumped), jump_chance / rarity * if late { tune("LATE", 0.05) } else { 1.0 }, jump);
        if parent.fault(channel).is_none() {
            let (oddity, odd_rarity) = widened(seen.stage.oddity[channel], size);
            let late_chance = if late { jump_chance / rarity } else { 0.0 };
            add(Fault::Oddity, (oddity_chance / odd_rarity).max(late_chance), oddity);
        }
    }
    born
}

/// The smallest class of sizes that makes `found` ordinary, and how much rarer that class is.
fn widened(usual: Drift, found: Drift) -> (Drift, f64) {
    let class = |found: f64, usual: f64| (found.abs() / usual / tune("APART", 2.5)).log(LARGER).ceil().max(0.0);
    let (bias, log_gain) = (class(found.bias, usual.bias), class(found.log_gain, usual.log_gain));
    let class = bias.max(log_gain);
    let wider = LARGER.powf(class);
    (Drift { bias: usual.bias * wider, log_gain: (usual.log_gain * wider).min(WIDEST_LOG_GAIN) }, RARER.powf(class))
}

/// Regresses a fit's leftover on the channel's two slopes. `slopes` is room for them.
fn screen(fit: &Fit, seen: &Measurement<'_>, channel: usize, slopes: &mut [f64]) -> Rough {
    let (relation, leftover) = (&*seen.rivals[fit.rival].relation, fit.leftover.as_slice());
    slopes.fill(0.0);
    let (by_bias, by_gain) = slopes.split_at_mut(leftover.len());
    seen.by_bias(relation, channel, &seen.raw[channel], by_bias);
    if seen.group.free_gain[channel] {
        seen.by_log_gain(relation, channel, &seen.raw[channel], by_gain);
    }
    let ridge = Drift { bias: (LARGER * JUMP_SIZE.bias).powi(-2), log_gain: (LARGER * JUMP_SIZE.log_gain).powi(-2) };
    let (bias, gain, both) = (dot(by_bias, by_bias) + ridge.bias, dot(by_gain, by_gain) + ridge.log_gain, dot(by_bias, by_gain));
    let (pull_bias, pull_gain) = (-dot(by_bias, leftover), -dot(by_gain, leftover));
    let volume = bias * gain - both * both;
    let size = Drift { bias: (gain * pull_bias - both * pull_gain) / volume, log_gain: (bias * pull_gain - both * pull_bias) / volume };
    let before = relation.degrees_of_freedom + dot(leftover, leftover);
    let after = (before - size.bias * pull_bias - size.log_gain * pull_gain).max(relation.degrees_of_freedom);
    let occam = 0.5 * (volume * (JUMP_SIZE.bias * JUMP_SIZE.log_gain).powi(2)).max(1.0).ln();
    let gained = 0.5 * (relation.degrees_of_freedom + leftover.len() as f64) * (before / after).ln();
    let noise = (after / (relation.degrees_of_freedom + leftover.len() as f64 - 2.0)).max(1.0);
    let error = Drift { bias: (noise * gain / volume).sqrt(), log_gain: (noise * bias / volume).sqrt() };
    Rough { rival: fit.rival, log_evidence: fit.log_evidence + gained - occam, size, error }
}
