//! The E-step of EM: adds `Σ_h w_h E[statistic | h]` to the sufficient statistics that priors are fitted to.

use super::autoregression::SHOCK;
use super::hypothesis::{BIAS, BIAS_RATE, ChannelFault, Hypothesis, LAST_BIAS, Transition, drift_in, entries, pair_in};
use super::readout::Readout;
use crate::calibration::Drift;
use crate::forecast::history::History;
use crate::forecast::transitions::Rate;
use crate::forecast::{REGIMES, Regime};
use crate::numeric::{Matrix, Vector};

/// A hypothesis with less weight than this does not count toward the sizes of redraws and steps.
const LEAST_WEIGHT: f64 = 0.02;

pub struct EStep<'a> {
    pub readout: Readout<'a>,
    /// Whether the segment is the first of its episode, and of its device.
    pub opens: bool,
    pub first: bool,
    /// Whether the time since the last episode was unusual, and whether the device had a calibration to return to.
    pub uneven: bool,
    pub could_return: bool,
    /// The autoregression's regressors after the latest drift.
    pub regressors: &'a Vector,
}

impl EStep<'_> {
    /// A drift is weighted by its significance; otherwise a changed process would make the fleet expect drift.
    pub fn count(&self, hypothesis: &Hypothesis, stats: &mut History) {
        let weight = hypothesis.weight;
        let mean = &hypothesis.state.mean;
        let transitions = &mut stats.transitions;
        let significances = self.readout.own_significances(hypothesis);
        let significance = |channel: usize| significances.iter().find(|one| one.0 == channel).map_or(0.0, |one| one.1);
        let squares = |channel: usize, slot: usize| {
            pair_in(mean, channel, slot).map(|mean| mean * mean) + hypothesis.variance(channel, slot)
        };
        let regime_weight = weight * if hypothesis.regime == Regime::Sparse { 1.0 } else { significance(0) };
        if self.opens {
            transitions.count(Rate::Faulty, weight * self.readout.clear_fault(hypothesis), weight);
        }
        if self.first {
            transitions.count_move(None, hypothesis.regime, regime_weight);
        }
        for from in REGIMES {
            transitions.count_move(Some(from), hypothesis.regime, regime_weight * hypothesis.origin[from as usize]);
        }
        let moves_on = hypothesis.regime == Regime::Autoregressive || hypothesis.has_fault(ChannelFault::Ramp);
        if self.uneven && self.opens && moves_on {
            transitions.count(Rate::ByClock, weight * f64::from(hypothesis.transition == Transition::ByClock), weight);
        }
        match hypothesis.transition {
            Transition::Jump(channel) if !self.first && hypothesis.regime == Regime::Sparse => {
                transitions.count_jump(channel, weight * significance(channel));
                transitions.count_size(Rate::JumpSize, squares(channel, BIAS), weight * significance(channel));
            }
            Transition::Repair(ChannelFault::Ramp) => transitions.count(Rate::RampRepair, weight, weight),
            Transition::Repair(_) => transitions.count(Rate::Repair, weight, weight),
            _ => {}
        }
        if hypothesis.regime == Regime::Sparse && self.opens {
            transitions.count(Rate::Jump, 0.0, weight);
            transitions.count(Rate::Ramp, 0.0, weight);
            transitions.count(
                Rate::Transient,
                weight * f64::from(hypothesis.has_fault(ChannelFault::Transient)),
                weight,
            );
        }
        for &(channel, fault) in hypothesis.faults.iter().filter(|(_, fault)| self.opens && fault.is_drift()) {
            let weight = weight * significance(channel);
            if self.first {
                transitions.count_arrival(channel, drift_in(mean, channel), weight);
            }
            if fault == ChannelFault::Jumped {
                transitions.count(Rate::Repair, 0.0, weight);
                continue;
            }
            transitions.count(Rate::RampRepair, 0.0, weight);
            transitions.count_size(Rate::RampSlope, squares(channel, BIAS_RATE), weight);
            // A ramp's start is never observed. One that has gone on for n episodes counts as 1/n of a start.
            let pace = (pair_in(mean, channel, BIAS_RATE).size() / drift_in(mean, channel).size().max(1e-9)).min(0.5);
            transitions.count(Rate::Ramp, weight * pace, 0.0);
        }
        if regime_weight < LEAST_WEIGHT || hypothesis.transition == Transition::Supplied {
            return;
        }
        if hypothesis.regime == Regime::Redraw && self.opens {
            let returned = matches!(hypothesis.transition, Transition::Return(_));
            if self.could_return {
                transitions.count(Rate::Return, regime_weight * f64::from(returned), regime_weight);
            }
            let total = (0..hypothesis.channels()).fold(Drift::NONE, |sum, channel| sum + squares(channel, BIAS));
            let mean_square = total * (1.0 / hypothesis.channels() as f64);
            transitions.count_size(Rate::FreshSize, mean_square, regime_weight * f64::from(!returned));
        }
        // A shock is weighted by the inverse of its variance factor, as in EM for a Student-t.
        match hypothesis.transition {
            Transition::Step => stats.moments.add(regime_weight, &self.moments(hypothesis)),
            Transition::Shock => stats.moments.add(regime_weight / SHOCK, &self.moments(hypothesis)),
            _ => {}
        }
    }

    /// `E[z zᵀ]` for `z = [drift, last drift, other regressors]`.
    fn moments(&self, hypothesis: &Hypothesis) -> Matrix {
        let both = hypothesis.state.block(&[BIAS, LAST_BIAS].map(|slot| entries(hypothesis.channels(), slot)).concat());
        let mean = Vector::from_iterator(
            both.mean.len() + self.regressors.len(),
            both.mean.iter().chain(self.regressors).copied(),
        );
        let mut moments = &mean * mean.transpose();
        let mut corner = moments.view_mut((0, 0), both.covariance.shape());
        corner += both.covariance;
        moments
    }
}
