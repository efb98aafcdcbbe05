//! The ways in which simulated sensors go wrong.

use rand::RngExt;
use rand::rngs::ChaCha8Rng;

use super::SimulatedFleet;
use super::machine::{SENSORS, normal};
use undrift_core::calibration::{Calibration, Drift};

/// Drifted devices take these in turn.
const FAULTS: [SimulatedFault; 4] =
    [SimulatedFault::Jump, SimulatedFault::Ageing, SimulatedFault::Repaired, SimulatedFault::AllWander];

#[derive(Clone, Copy)]
enum SimulatedFault {
    /// One sensor jumps in mid-episode, and stays off.
    Jump,
    /// One sensor creeps away, episode by episode.
    Ageing,
    /// One sensor jumps, and is later put right without notice.
    Repaired,
    /// Every sensor wanders, as after a bad power supply.
    AllWander,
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
    /// `number` counts the drifted devices.
    pub fn new(number: Option<usize>, fleet: &SimulatedFleet, mut random: ChaCha8Rng) -> Self {
        let channels = fleet.pumps * SENSORS.len();
        let sign = if random.random() { 1.0 } else { -1.0 };
        Self {
            fault: number.map(|number| FAULTS[number % FAULTS.len()]),
            channel: random.random_range(0..channels),
            size: Drift { bias: sign * random.random_range(1.0..2.0), log_gain: 0.1 * normal(&mut random) },
            onset: (random.random_range(fleet.episodes / 10..=fleet.episodes / 3), random.random_range(0..fleet.rows)),
            episodes: fleet.episodes,
            drifts: vec![Drift::NONE; channels],
            calibrations: vec![Calibration::EXACT; channels],
            random,
        }
    }

    /// Must be asked for every row in turn.
    pub fn at(&mut self, episode: usize, row: usize) -> &[Calibration] {
        let Some(fault) = self.fault.filter(|_| episode >= self.onset.0 && (row == 0 || (episode, row) == self.onset))
        else {
            return &self.calibrations;
        };
        let age = (episode + 1 - self.onset.0) as f64 / (self.episodes - self.onset.0) as f64;
        let own = &mut self.drifts[self.channel];
        match fault {
            SimulatedFault::Jump if (episode, row) >= self.onset => *own = self.size,
            SimulatedFault::Ageing => *own = Drift { bias: age * self.size.bias, log_gain: age * self.size.log_gain },
            SimulatedFault::Repaired => *own = if age <= 0.6 { self.size } else { Drift::NONE },
            SimulatedFault::AllWander if row == 0 => {
                for drift in &mut self.drifts {
                    drift.bias = 0.95 * drift.bias + 0.2 * normal(&mut self.random);
                    drift.log_gain = 0.95 * drift.log_gain + 0.02 * normal(&mut self.random);
                }
            }
            SimulatedFault::Jump | SimulatedFault::AllWander => {}
        }
        for ((calibration, drift), (_, usual, variation, _)) in
            self.calibrations.iter_mut().zip(&self.drifts).zip(SENSORS.iter().cycle())
        {
            *calibration = drift.in_units(*usual, *variation);
        }
        &self.calibrations
    }
}
