//! The ways in which simulated sensors go wrong.

use rand::RngExt;
use rand::rngs::ChaCha8Rng;

use super::machine::{SENSORS, normal};
use undrift_core::calibration::{Calibration, Drift};

/// Drifted devices take these in turn.
const FAULTS: [SimulatedFault; 4] =
    [SimulatedFault::Jump, SimulatedFault::Ageing, SimulatedFault::Repaired, SimulatedFault::AllAutoregressive];

#[derive(Clone, Copy)]
enum SimulatedFault {
    /// One sensor jumps in mid-episode, and stays off.
    Jump,
    /// One sensor drifts further with each episode.
    Ageing,
    /// One sensor jumps, and is later put right without notice.
    Repaired,
    /// Every sensor drifts autoregressively, as after a bad power supply.
    AllAutoregressive,
}

pub struct FaultSchedule {
    fault: Option<SimulatedFault>,
    channel: usize,
    size: Drift,
    /// The episode and the row at which it begins.
    onset: (usize, usize),
    episodes: usize,
    drifts: Vec<Drift>,
    calibrations: Vec<Calibration>,
    random: ChaCha8Rng,
}

impl FaultSchedule {
    /// `number` counts the drifted devices, and is `None` for a healthy one. Each episode has `rows` rows.
    pub fn new(number: Option<usize>, channels: usize, episodes: usize, rows: usize, mut random: ChaCha8Rng) -> Self {
        let sign = if random.random() { 1.0 } else { -1.0 };
        Self {
            fault: number.map(|number| FAULTS[number % FAULTS.len()]),
            channel: random.random_range(0..channels),
            size: Drift { bias: sign * random.random_range(1.0..2.0), log_gain: 0.1 * normal(&mut random) },
            onset: (random.random_range(episodes / 10..=episodes / 3), random.random_range(0..rows)),
            episodes,
            drifts: vec![Drift::NONE; channels],
            calibrations: vec![Calibration::EXACT; channels],
            random,
        }
    }

    /// Each channel's calibration at this row. Must be called for every row in turn.
    pub fn at(&mut self, episode: usize, row: usize) -> &[Calibration] {
        let may_change = episode >= self.onset.0 && (row == 0 || (episode, row) == self.onset);
        let (Some(fault), true) = (self.fault, may_change) else { return &self.calibrations };
        let age = (episode + 1 - self.onset.0) as f64 / (self.episodes - self.onset.0) as f64;
        let own = &mut self.drifts[self.channel];
        match fault {
            SimulatedFault::Jump if (episode, row) >= self.onset => *own = self.size,
            SimulatedFault::Ageing => *own = self.size * age,
            SimulatedFault::Repaired => *own = if age <= 0.6 { self.size } else { Drift::NONE },
            SimulatedFault::AllAutoregressive if row == 0 => {
                for drift in &mut self.drifts {
                    drift.bias = 0.95 * drift.bias + 0.2 * normal(&mut self.random);
                    drift.log_gain = 0.95 * drift.log_gain + 0.02 * normal(&mut self.random);
                }
            }
            SimulatedFault::Jump | SimulatedFault::AllAutoregressive => {}
        }
        for (channel, sensor) in (0..self.drifts.len()).zip(SENSORS.iter().cycle()) {
            self.calibrations[channel] = self.drifts[channel].in_units(sensor.mean, sensor.sigma);
        }
        &self.calibrations
    }
}
