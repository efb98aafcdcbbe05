//! What a segment's posterior adds to the statistics that forecasts are made from.

use super::readout::Readout;
use super::story::{BIAS, BIAS_RATE, Fault, LAST_BIAS, Story, Turn, drift_in, entries, pair_in};
use super::wander::SHOCK;
use crate::calibration::Drift;
use crate::forecast::habits::Habit;
use crate::forecast::history::History;
use crate::forecast::{REGIMES, Regime};
use crate::numeric::{Matrix, Vector};

/// A story with less of the weight teaches nothing about sizes.
const TELLING: f64 = 0.02;

pub struct Teaching<'a> {
    pub readout: Readout<'a>,
    /// The segment is its episode's first, and its device's.
    pub opens: bool,
    pub first: bool,
    /// The time since the last episode was unusual, and the device had a calibration to return to.
    pub uneven: bool,
    pub could_return: bool,
    /// What the autoregression acts on beside the latest drift.
    pub rest: &'a Vector,
}

impl Teaching<'_> {
    /// Drift counts as far as it is blamed on the sensors, or a changed process would teach the
    /// fleet to expect it.
    pub fn count(&self, story: &Story, lesson: &mut History) {
        let (weight, mean, habits) = (story.weight, &story.state.mean, &mut lesson.habits);
        let blames = self.readout.own_blames(story);
        let blame = |channel: usize| blames.iter().find(|one| one.0 == channel).map_or(0.0, |one| one.1);
        let squares = |channel: usize, slot: usize| {
            pair_in(mean, channel, slot).zip(story.variance(channel, slot), |mean, variance| mean * mean + variance)
        };
        let regime_weight = weight * if story.regime == Regime::Sparse { 1.0 } else { blame(0) };
        if self.opens {
            habits.count(Habit::Faulty, weight * self.readout.clear_fault(story), weight);
        }
        if self.first {
            habits.count_move(None, story.regime, regime_weight);
        }
        for from in REGIMES {
            habits.count_move(Some(from), story.regime, regime_weight * story.origin[from as usize]);
        }
        let moves_on =
            story.regime == Regime::Wander || story.faults.iter().any(|(_, fault)| *fault == Fault::Creeping);
        if self.uneven && self.opens && moves_on {
            habits.count(Habit::ByClock, weight * f64::from(story.turn == Turn::ByClock), weight);
        }
        match story.turn {
            Turn::Jump(channel) if !self.first => {
                habits.count_jump(channel, weight * blame(channel));
                habits.count_size(Habit::JumpSize, squares(channel, BIAS), weight * blame(channel));
            }
            Turn::Repair(Fault::Creeping) => habits.count(Habit::CreepRepair, weight, weight),
            Turn::Repair(_) => habits.count(Habit::Repair, weight, weight),
            _ => {}
        }
        if story.regime == Regime::Sparse && self.opens {
            habits.count(Habit::Jump, 0.0, weight);
            habits.count(Habit::Creep, 0.0, weight);
            habits.count(
                Habit::Oddity,
                weight * f64::from(story.faults.iter().any(|(_, fault)| *fault == Fault::Oddity)),
                weight,
            );
        }
        for &(channel, fault) in story.faults.iter().filter(|(_, fault)| self.opens && fault.is_drift()) {
            let weight = weight * blame(channel);
            if self.first {
                habits.count_arrival(channel, drift_in(mean, channel), weight);
            }
            if fault == Fault::Jumped {
                habits.count(Habit::Repair, 0.0, weight);
                continue;
            }
            habits.count(Habit::CreepRepair, 0.0, weight);
            habits.count_size(Habit::CreepRate, squares(channel, BIAS_RATE), weight);
            // A creep is never seen beginning. One that has gone on for n episodes is an nth of a start.
            let pace = (pair_in(mean, channel, BIAS_RATE).size() / drift_in(mean, channel).size().max(1e-9)).min(0.5);
            habits.count(Habit::Creep, weight * pace, 0.0);
        }
        if regime_weight < TELLING || story.turn == Turn::Supplied {
            return;
        }
        if story.regime == Regime::Fresh && self.opens {
            let returned = matches!(story.turn, Turn::Return(_));
            if self.could_return {
                habits.count(Habit::Return, regime_weight * f64::from(returned), regime_weight);
            }
            let total = (0..story.channels()).fold(Drift::NONE, |sum, channel| sum + squares(channel, BIAS));
            habits.count_size(
                Habit::FreshSize,
                total * (1.0 / story.channels() as f64),
                regime_weight * f64::from(!returned),
            );
        }
        // A shock says as much about an ordinary step as its size allows, as in a Student-t fit.
        match story.turn {
            Turn::Step => lesson.moments.add(regime_weight, &self.moments(story)),
            Turn::Shock => lesson.moments.add(regime_weight / SHOCK, &self.moments(story)),
            _ => {}
        }
    }

    fn moments(&self, story: &Story) -> Matrix {
        let both = story.state.block(&[BIAS, LAST_BIAS].map(|slot| entries(story.channels(), slot)).concat());
        let mean = Vector::from_iterator(both.mean.len() + self.rest.len(), both.mean.iter().chain(self.rest).copied());
        let mut moments = &mean * mean.transpose();
        let mut corner = moments.view_mut((0, 0), both.covariance.shape());
        corner += both.covariance;
        moments
    }
}
