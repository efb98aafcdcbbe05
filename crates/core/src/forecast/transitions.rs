//! How often sensors jump, ramp, get repaired or return to an earlier calibration, and by how much. Each rate is a
//! ratio of two sums, so the counts of devices can be added up.

use serde::{Deserialize, Serialize};

use super::{ByRegime, Regime};
use crate::calibration::{Drift, FRESH_SIZE, JUMP_SIZE};
use crate::tuning::Tuning;

#[derive(Clone, Copy)]
pub enum Rate {
    /// The probability per episode that some channel jumps, and that one begins to ramp.
    Jump,
    Ramp,
    /// The probability per episode that a jump, and that a ramp, is repaired without notice.
    Repair,
    RampRepair,
    /// The probability that a redraw is a return to an earlier calibration.
    Return,
    /// The probability that drift advances with the clock, and not with the count of episodes.
    ByClock,
    /// The share of the episodes in which the rows alone clearly show some sensor to be off.
    Faulty,
    /// The probability per episode that the process mimics a fault of some channel, and then stops.
    Transient,
    /// Each size takes two places: the mean square of the bias, and of the log gain.
    JumpSize = 8,
    FreshSize = 10,
    RampSlope = 12,
}

pub const RATES: usize = 14;

/// Each rate's prior mean, and how many observations that is worth.
const PSEUDO_COUNTS: [(f64, f64); RATES] = [
    (0.03, 60.0),
    (0.03, 60.0),
    (0.08, 25.0),
    (0.02, 50.0),
    (0.3, 2.0),
    (0.5, 2.0),
    (0.0, 10.0),
    (0.15, 30.0),
    (JUMP_SIZE.bias * JUMP_SIZE.bias, 3.0),
    (JUMP_SIZE.log_gain * JUMP_SIZE.log_gain, 3.0),
    (FRESH_SIZE.bias * FRESH_SIZE.bias, 3.0),
    (FRESH_SIZE.log_gain * FRESH_SIZE.log_gain, 3.0),
    (0.0036 * FRESH_SIZE.bias * FRESH_SIZE.bias, 10.0),
    (0.0036 * FRESH_SIZE.log_gain * FRESH_SIZE.log_gain, 10.0),
];

/// Pseudo-counts of transitions from one regime (row) to the next (column); the last row is for first episodes. The
/// sparse regime is sticky, so that leaving it takes evidence.
const PSEUDO_MOVES: [ByRegime; 5] = [
    [20.0, 0.0, 0.01, 0.01],
    [0.05, 3.0, 0.05, 0.4],
    [0.05, 0.05, 6.0, 0.1],
    [0.03, 0.7, 0.3, 0.7],
    [2.7, 0.0, 0.15, 0.15],
];
/// The guess that all channels jump equally often is worth this many jumps for each.
const EVEN_JUMPS: f64 = 2.0;

#[derive(Clone, Serialize, Deserialize)]
pub struct TransitionStats {
    /// Counts from each regime, and then of first episodes.
    moves: [ByRegime; 5],
    ratios: [[f64; 2]; RATES],
    channels: Vec<ChannelStats>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct ChannelStats {
    jumps: f64,
    /// Over devices that arrived with this channel alone or among few off: their number, and the
    /// sums of the bias, its square, the log gain and its square.
    arrivals: [f64; 5],
}

/// The prior for one channel that new devices often start with off.
pub struct InitialOffset {
    pub channel: usize,
    pub probability: f64,
    pub mean: Drift,
    pub std_dev: Drift,
}

impl TransitionStats {
    pub fn none(channels: usize) -> Self {
        Self { moves: [[0.0; 4]; 5], ratios: [[0.0; 2]; RATES], channels: vec![ChannelStats::default(); channels] }
    }

    /// Every sum, in the order in which models store them.
    pub fn sums(&mut self) -> impl Iterator<Item = &mut f64> {
        let by_channel = self.channels.iter_mut().flat_map(|own| [&mut own.jumps].into_iter().chain(&mut own.arrivals));
        self.moves.as_flattened_mut().iter_mut().chain(self.ratios.as_flattened_mut()).chain(by_channel)
    }

    pub fn count(&mut self, rate: Rate, sum: f64, weight: f64) {
        let ratio = &mut self.ratios[rate as usize];
        *ratio = [ratio[0] + sum, ratio[1] + weight];
    }

    /// A size counts as at most four times the prior's, so that one outlier has little effect.
    pub fn count_size(&mut self, size: Rate, squares: Drift, weight: f64) {
        for (at, square) in [(size as usize, squares.bias), (size as usize + 1, squares.log_gain)] {
            self.ratios[at][0] += weight * square.min(16.0 * PSEUDO_COUNTS[at].0);
            self.ratios[at][1] += weight;
        }
    }

    pub fn count_move(&mut self, from: Option<Regime>, to: Regime, weight: f64) {
        self.moves[from.map_or(4, |from| from as usize)][to as usize] += weight;
    }

    pub fn count_jump(&mut self, channel: usize, weight: f64) {
        self.count(Rate::Jump, weight, 0.0);
        self.channels[channel].jumps += weight;
    }

    pub fn forget(&mut self, channel: usize) {
        self.channels[channel] = ChannelStats::default();
    }

    pub fn count_arrival(&mut self, channel: usize, Drift { bias, log_gain }: Drift, weight: f64) {
        let seen = [1.0, bias, bias * bias, log_gain, log_gain * log_gain];
        self.channels[channel].arrivals.iter_mut().zip(seen).for_each(|(sum, value)| *sum += weight * value);
    }

    /// The channels that more than one new device has started with off, commonest first.
    pub fn arrivals(&self) -> Vec<InitialOffset> {
        let devices = self.moves[4][Regime::Sparse as usize] + 1.0;
        let arrival = |(channel, own): (usize, &ChannelStats)| {
            let [count, bias, bias_square, gain, gain_square] = own.arrivals;
            let std_dev = |sum: f64, square: f64, usual: f64| {
                (((square - sum * sum / count).max(0.0) + 0.25 * usual * usual) / count).sqrt()
            };
            (count > 1.5).then(|| InitialOffset {
                channel,
                probability: (count / devices).min(0.95),
                mean: Drift { bias: bias / count, log_gain: gain / count },
                std_dev: Drift {
                    bias: std_dev(bias, bias_square, JUMP_SIZE.bias),
                    log_gain: std_dev(gain, gain_square, JUMP_SIZE.log_gain),
                },
            })
        };
        let mut arrivals: Vec<InitialOffset> = self.channels.iter().enumerate().filter_map(arrival).collect();
        arrivals.sort_by(|a, b| b.probability.total_cmp(&a.probability));
        arrivals
    }
}

/// One device's rates: `(pseudo-sum + trust × fleet's sum + own sum) / (the same of the counts)`.
#[derive(Clone, Serialize, Deserialize)]
pub struct TransitionPrior {
    moves: [ByRegime; 5],
    rates: [f64; RATES],
    /// Each channel's share of the jumps.
    pub jump_shares: Vec<f64>,
}

impl TransitionPrior {
    pub fn new(fleet: &TransitionStats, own: &TransitionStats, tuning: &Tuning) -> Self {
        let trust = |prior: f64, seen: f64| (tuning.fleet_worth * prior / seen).min(1.0);
        let moves = std::array::from_fn(|from| {
            let (prior, seen) = (PSEUDO_MOVES[from], fleet.moves[from]);
            let worth: f64 = prior.iter().sum();
            let trust = trust(worth, seen.iter().sum::<f64>().max(1e-9));
            let counts: ByRegime = std::array::from_fn(|to| prior[to] + trust * seen[to] + own.moves[from][to]);
            let total: f64 = counts.iter().sum();
            std::array::from_fn(|to| (counts[to] / total).max(tuning.safety_share * prior[to] / worth))
        });
        let rates: [f64; RATES] = std::array::from_fn(|rate| {
            let ((guess, worth), seen, own) = (PSEUDO_COUNTS[rate], fleet.ratios[rate], own.ratios[rate]);
            let trust = trust(worth, seen[1].max(1e-9));
            let value = (guess * worth + trust * seen[0] + own[0]) / (worth + trust * seen[1] + own[1]);
            let is_probability = rate < Rate::JumpSize as usize;
            value.max(tuning.safety_share * guess).min(if is_probability { 0.98 } else { f64::MAX })
        });
        let jumps = |(fleet, own): (&ChannelStats, &ChannelStats)| EVEN_JUMPS + fleet.jumps + own.jumps;
        let mut jump_shares: Vec<f64> = fleet.channels.iter().zip(&own.channels).map(jumps).collect();
        let total = jump_shares.iter().sum::<f64>();
        let least = tuning.safety_share / jump_shares.len() as f64;
        jump_shares.iter_mut().for_each(|share| *share = (*share / total).max(least));
        Self { moves, rates, jump_shares }
    }

    /// The probability of each regime after `from`, or in a device's first episode.
    pub fn regimes(&self, from: Option<Regime>) -> ByRegime {
        self.moves[from.map_or(4, |from| from as usize)]
    }

    pub fn probability(&self, rate: Rate) -> f64 {
        self.rates[rate as usize]
    }

    /// The factor on the odds that a departure is drift and not discrepancy. Where sensors are
    /// often clearly off, an unclear case is likelier to be one too.
    pub fn prior_odds(&self, tuning: &Tuning) -> f64 {
        tuning.most_prior_odds.powf((2.0 * self.probability(Rate::Faulty)).min(1.0))
    }

    pub fn size(&self, size: Rate) -> Drift {
        Drift { bias: self.rates[size as usize].sqrt(), log_gain: self.rates[size as usize + 1].sqrt() }
    }

    /// Makes a jump likelier as far as drift goes by the clock and `gap` is longer than usual.
    pub fn allow_for(&mut self, gap: f64) {
        let exposure = 1.0 + self.probability(Rate::ByClock) * (gap - 1.0);
        let jump = &mut self.rates[Rate::Jump as usize];
        *jump = (1.0 - (1.0 - *jump).powf(exposure)).min(jump.max(0.3));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Models store these sums by position, so another layout needs a new format version.
    #[test]
    fn the_stored_layout_is_that_of_format_one() {
        let mut transitions = TransitionStats::none(2);
        transitions.count(Rate::Transient, 1.0, 0.0);
        transitions.count(Rate::RampSlope, 0.0, 2.0);
        transitions.count_jump(1, 3.0);
        let stored: Vec<(usize, f64)> =
            transitions.sums().map(|sum| *sum).enumerate().filter(|one| one.1 != 0.0).collect();
        assert_eq!((transitions.sums().count(), stored), (60, vec![(20, 3.0), (34, 1.0), (45, 2.0), (54, 3.0)]));
    }
}
