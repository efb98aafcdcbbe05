//! A pump fills one tank, which drains into a second, whose level is to follow a set point.

use rand::RngExt;

use super::Plant;
use crate::simulate::machine::normal;
use undrift_core::numeric::Random;

/// A tank drains this much in a row, times the root of its level. A full pump gives that at level one.
const DRAIN: f64 = 0.08;
/// The probability in each row of a new set point.
const CHANGE: f64 = 0.012;
const RIPPLE: f64 = 0.002;
/// A row's reward is one half when the level is this far from the set point.
const CLOSE: f64 = 0.03;

#[derive(Clone)]
pub struct Tanks {
    levels: [f64; 2],
    outflow: f64,
    wanted: f64,
}

fn any_level(random: &mut Random) -> f64 {
    random.random_range(0.2..0.8)
}

impl Plant for Tanks {
    const NAME: &'static str = "tanks";
    const CHANNELS: &'static [&'static str] = &["upper", "lower", "outflow"];
    const ACTIONS: &'static [&'static str] = &["pump"];
    const ROWS: usize = 200;

    fn new(random: &mut Random) -> Self {
        let levels = [any_level(random), any_level(random)];
        Self { levels, outflow: DRAIN * levels[1].sqrt(), wanted: any_level(random) }
    }

    fn state(&self) -> Vec<f64> {
        vec![self.levels[0], self.levels[1], self.outflow]
    }

    fn nudge(&mut self, by: &[f64]) {
        self.levels = [0, 1].map(|tank| (self.levels[tank] + by[tank]).max(0.0));
    }

    fn act(&self, estimate: &[f64]) -> Vec<f64> {
        let pump = self.wanted.sqrt() + 2.5 * (self.wanted - estimate[1]) + (self.wanted - estimate[0]);
        vec![(2.0 * pump / 1.2 - 1.0).clamp(-1.0, 1.0)]
    }

    fn step(&mut self, action: &[f64], random: &mut Random) -> f64 {
        let flows = [0.6 * (action[0] + 1.0), self.levels[0].sqrt(), self.levels[1].sqrt()].map(|flow| DRAIN * flow);
        self.levels =
            [0, 1].map(|tank| (self.levels[tank] + flows[tank] - flows[tank + 1] + RIPPLE * normal(random)).max(0.0));
        self.outflow = DRAIN * self.levels[1].sqrt() + 0.5 * RIPPLE * normal(random);
        let other = any_level(random);
        self.wanted = if random.random_bool(CHANGE) { other } else { self.wanted };
        (1.0 + ((self.levels[1] - self.wanted) / CLOSE).powi(2)).recip()
    }
}
