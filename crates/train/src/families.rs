//! The families of drift that validation and `evaluate` add to healthy logs. All sizes are in sigmas.

use std::ops::Range;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use serde::Serialize;

use undrift_core::calibration::Drift;

/// A fault's bias is two to four times the default tolerance, so it plainly matters.
const FAULT_BIAS: Range<f64> = 1.0..2.0;
/// The standard deviation of a drifted sensor's log gain.
const LOG_GAIN: f64 = 0.15;
/// A gross fault, such as a wrong range, is this many times a usual one.
const GROSS: f64 = 4.0;
/// In episodes: how long a fault lasts, and how long the sensors are healthy before it.
const FAULT_EPISODES: Range<usize> = 6..15;
const CALM_EPISODES: Range<usize> = 3..9;
/// The share of its episode after which a jump comes.
const JUMP_AT: Range<f64> = 0.25..0.75;
/// The share of a device's log after which ageing begins.
const AGEING_FROM: Range<f64> = 0.0..0.5;
/// The autoregressive coefficient: the share of a drift that carries over to the next episode.
const PERSISTENCE: f64 = 0.9;
/// The share of an autoregressive step's variance that comes from a cause common to the device, such as heat.
const COMMON: f64 = 0.75;
/// The probability of a shock in an episode, and its size as a multiple of the usual step.
const SHOCK_PROBABILITY: f64 = 0.08;
const SHOCK_SIZE: f64 = 4.0;
const REGIMES: usize = 3;
const SWITCH_PROBABILITY: f64 = 0.15;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(into = "&'static str")]
pub enum Family {
    None,
    Step,
    GrossStep,
    MidEpisodeJump,
    Ramp,
    Wander,
    Shocks,
    Regimes,
    Fresh,
}

pub const FAMILIES: [Family; 9] = [
    Family::None,
    Family::Step,
    Family::GrossStep,
    Family::MidEpisodeJump,
    Family::Ramp,
    Family::Wander,
    Family::Shocks,
    Family::Regimes,
    Family::Fresh,
];

impl From<Family> for &'static str {
    fn from(family: Family) -> Self {
        ["none", "step", "gross_step", "mid_episode_jump", "ramp", "wander", "shocks", "regimes", "fresh"]
            [family as usize]
    }
}

/// One episode's drift.
#[derive(Clone)]
pub struct Planned {
    pub drifts: Vec<Drift>,
    /// The share of the episode that passes, with healthy sensors, before the drift applies.
    pub after: f64,
}

/// Draws each device's drift in turn.
pub struct Planner {
    family: Family,
    random: ChaCha8Rng,
    /// For each channel, which way the common cause pushes it. The whole fleet shares this.
    loadings: Vec<f64>,
    /// The faults so far. Channels take them in turn, so that each gets its share.
    faults: usize,
}

impl Planner {
    pub fn new(family: Family, channels: usize, seed: u64) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        random.set_stream(family as u64);
        let mut planner = Self { family, random, loadings: Vec::new(), faults: 0 };
        planner.loadings = (0..channels).map(|_| planner.sign()).collect();
        planner
    }

    pub fn device(&mut self, episodes: usize) -> Vec<Planned> {
        let mut plan = vec![Planned { drifts: vec![Drift::NONE; self.loadings.len()], after: 0.0 }; episodes];
        match self.family {
            Family::None => {}
            Family::Step | Family::MidEpisodeJump => self.steps(&mut plan, 1.0),
            Family::GrossStep => self.steps(&mut plan, GROSS),
            Family::Ramp => self.ramps(&mut plan),
            Family::Wander => self.autoregressive(&mut plan, 0.0),
            Family::Shocks => self.autoregressive(&mut plan, SHOCK_PROBABILITY),
            Family::Regimes => self.regimes(&mut plan),
            Family::Fresh => plan.iter_mut().for_each(|episode| episode.drifts = self.draw_all()),
        }
        plan
    }

    fn normal(&mut self) -> f64 {
        self.random.sample(StandardNormal)
    }

    fn sign(&mut self) -> f64 {
        if self.random.random_bool(0.5) { 1.0 } else { -1.0 }
    }

    fn fault(&mut self) -> (usize, Drift) {
        self.faults += 1;
        let drift =
            Drift { bias: self.sign() * self.random.random_range(FAULT_BIAS), log_gain: LOG_GAIN * self.normal() };
        ((self.faults - 1) % self.loadings.len(), drift)
    }

    fn draw_all(&mut self) -> Vec<Drift> {
        (0..self.loadings.len()).map(|_| Drift { bias: self.normal(), log_gain: LOG_GAIN * self.normal() }).collect()
    }

    /// One sensor at a time goes wrong, and is repaired without notice.
    fn steps(&mut self, plan: &mut [Planned], size: f64) {
        let mut start = self.random.random_range(1..=(plan.len() / 2).clamp(1, CALM_EPISODES.end));
        while start < plan.len() {
            let (channel, drift) = self.fault();
            let length = self.random.random_range(FAULT_EPISODES);
            plan[start..].iter_mut().take(length).for_each(|episode| episode.drifts[channel] = drift * size);
            if self.family == Family::MidEpisodeJump {
                plan[start].after = self.random.random_range(JUMP_AT);
            }
            start += length + self.random.random_range(CALM_EPISODES);
        }
    }

    /// A quarter of the sensors, but at least one and at most two, drift linearly until the log ends.
    fn ramps(&mut self, plan: &mut [Planned]) {
        let episodes = plan.len() as f64;
        for _ in 0..(self.loadings.len() / 4).clamp(1, 2) {
            let (channel, last) = self.fault();
            let from = self.random.random_range(AGEING_FROM) * episodes;
            for (number, episode) in plan.iter_mut().enumerate().skip(from as usize + 1) {
                episode.drifts[channel] = last * ((number as f64 + 1.0 - from) / (episodes - from));
            }
        }
    }

    /// `next = PERSISTENCE × last + step`. Apart from shocks, the steps keep the standard deviation at one sigma.
    fn autoregressive(&mut self, plan: &mut [Planned], shock_probability: f64) {
        let mut drifts = vec![Drift::NONE; self.loadings.len()];
        for (number, episode) in plan.iter_mut().enumerate() {
            let usual = if number == 0 { 1.0 } else { (1.0 - PERSISTENCE * PERSISTENCE).sqrt() };
            let shock = if number > 0 && self.random.random_bool(shock_probability) { SHOCK_SIZE } else { 1.0 };
            let (common, own) = (self.normal(), self.draw_all());
            for ((drift, own), loading) in drifts.iter_mut().zip(own).zip(&self.loadings) {
                let step = COMMON.sqrt() * loading * common + (1.0 - COMMON).sqrt() * own.bias;
                drift.bias = PERSISTENCE * drift.bias + usual * shock * step;
                drift.log_gain = PERSISTENCE * drift.log_gain + usual * own.log_gain;
            }
            episode.drifts.clone_from(&drifts);
        }
    }

    /// The device switches among a few calibrations of all its sensors.
    fn regimes(&mut self, plan: &mut [Planned]) {
        let regimes = [(); REGIMES].map(|()| self.draw_all());
        let mut current = 0;
        for episode in plan {
            if self.random.random_bool(SWITCH_PROBABILITY) {
                current = (current + self.random.random_range(1..REGIMES)) % REGIMES;
            }
            episode.drifts.clone_from(&regimes[current]);
        }
    }
}
