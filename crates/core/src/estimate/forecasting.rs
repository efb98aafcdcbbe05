//! One group's link to [`crate::forecast`]: it builds each episode's prior, and collects each posterior's statistics.

use serde::{Deserialize, Serialize};

use super::autoregression::Autoregressive;
use super::beam::Beam;
use super::e_step::EStep;
use super::hypothesis::{BIAS, Hypothesis, LAST_BIAS, Transition, entries};
use super::predict::{self, Prediction};
use super::readout::{AnchorPrior, Readout};
use crate::calibration::Drift;
use crate::forecast::Regime;
use crate::forecast::conformal::PackedNormal;
use crate::forecast::history::{History, PackedHistory};
use crate::forecast::prior::GroupPrior;
use crate::forecast::settings::{FleetSettings, Forecaster};
use crate::forecast::supplied::SuppliedForecast;
use crate::forecast::transitions::TransitionPrior;
use crate::numeric::Vector;
use crate::observation::Group;
use crate::tuning::Tuning;

/// What is known of an episode before it begins.
#[derive(Clone, Copy)]
pub struct EpisodePrior<'a> {
    pub prior: &'a GroupPrior,
    pub settings: &'a FleetSettings,
    /// The time since the last episode began, as a multiple of the usual; one, unless it is unusual.
    pub gap: f64,
    /// For the model's channels.
    pub supplied: Option<&'a SuppliedForecast>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ForecastState {
    pub transitions: TransitionPrior,
    history: PackedHistory,
    /// The sufficient statistics that have not been taken yet.
    stats: Option<Box<History>>,
    /// The calibrations that all channels have held for a while, the latest last.
    calibrations: Vec<PackedNormal>,
    /// Whether the latest of them is the present one.
    holding: bool,
    /// The autoregression's other regressors: the drifts before the latest, and a one for the intercept.
    regressors: Vector,
    supplied: Option<Box<SuppliedForecast>>,
    /// Whether no segment of this episode has been learned yet.
    opens: bool,
    first: bool,
    uneven: bool,
}

impl ForecastState {
    pub fn new(channels: usize) -> Self {
        let none = History::none(channels);
        Self {
            transitions: TransitionPrior::new(&none.transitions, &none.transitions, &Tuning::default()),
            history: PackedHistory::new(none),
            stats: None,
            calibrations: Vec::new(),
            holding: false,
            regressors: Vector::zeros(0),
            supplied: None,
            opens: false,
            first: true,
            uneven: false,
        }
    }

    fn channels(&self) -> usize {
        self.transitions.jump_shares.len()
    }

    fn earlier(&self) -> &[PackedNormal] {
        &self.calibrations[..self.calibrations.len() - usize::from(self.holding)]
    }

    pub fn predict(
        &mut self,
        hypotheses: Vec<Hypothesis>,
        group: &Group,
        episode: EpisodePrior<'_>,
        first: bool,
        has_last: bool,
    ) -> Beam {
        let EpisodePrior { prior, settings, gap, .. } = episode;
        let var = prior.var(group.blind(), settings);
        let drifts = entries(group.layout.channels, BIAS);
        if self.regressors.is_empty() {
            self.regressors = Vector::zeros(drifts.len() * (settings.order - 1)).push(1.0);
        }
        let history = self.history.unpack(self.channels());
        self.transitions = TransitionPrior::new(&prior.transitions, &history.transitions, &group.tuning);
        self.transitions.allow_for(gap);
        (self.opens, self.first, self.uneven) = (true, first, gap != 1.0);
        let step = history.step(var, settings.forecaster != Forecaster::Ar);
        let prediction = Prediction {
            group,
            transitions: &self.transitions,
            autoregression: Autoregressive { var, step: &step, regressors: self.regressors.clone(), has_last },
            gap,
            earlier: self.earlier().iter().map(PackedNormal::unpack).collect(),
            arrivals: first.then(|| prior.transitions.arrivals()),
        };
        let beam = Beam::new(&prediction.of(hypotheses)).with_step(step);
        self.supplied = episode.supplied.and_then(|supplied| supplied.within(group.channels())).map(Box::new);
        match &self.supplied {
            Some(supplied) => Beam::new(&predict::supplied(beam.hypotheses(), group, supplied)),
            None => beam,
        }
    }

    /// Whether the user's forecast covers a channel in this episode.
    pub fn is_supplied(&self, channel: usize) -> bool {
        self.supplied.as_ref().is_some_and(|supplied| supplied.channels.contains(&channel))
    }

    /// The user's forecast for a channel in this episode.
    pub fn supplied(&self, channel: usize) -> Option<AnchorPrior> {
        let SuppliedForecast { channels, mean, covariance } = self.supplied.as_deref()?;
        let at = channels.iter().position(|&other| other == channel)?;
        let pair = |of: &dyn Fn(usize) -> f64| Drift { bias: of(at), log_gain: of(channels.len() + at) };
        let mean = pair(&|k| mean[k]);
        let std_dev = pair(&|k| covariance[(k, k)].max(1e-12).sqrt());
        let prior =
            AnchorPrior { mean: Some(mean), std_dev, slope: Default::default(), fact: Some(mean), row_variance: 0.0 };
        (mean != Drift::NONE).then_some(prior)
    }

    /// `hypotheses` are a finished segment's posterior.
    pub fn learn(&mut self, hypotheses: &[Hypothesis], readout: Readout<'_>) {
        let Self { opens, uneven, .. } = *self;
        let kept = readout.group.tuning.calibrations_kept as usize;
        let first = self.first && opens;
        let could_return = !self.earlier().is_empty() && !self.first;
        let e_step = EStep { readout, opens, first, uneven, could_return, regressors: &self.regressors };
        let channels = self.channels();
        let stats = self.stats.get_or_insert_with(|| Box::new(History::none(channels)));
        hypotheses.iter().for_each(|hypothesis| e_step.count(hypothesis, stats));
        self.opens = false;
        let Some(lead) = hypotheses.iter().max_by(|a, b| a.weight.total_cmp(&b.weight)) else { return };
        if opens && self.regressors.len() > 1 {
            let last = lead.state.block(&entries(lead.channels(), LAST_BIAS)).mean;
            let lags = self.regressors.len() - 1;
            self.regressors.as_mut_slice()[..lags].rotate_right(last.len());
            self.regressors.rows_mut(0, last.len()).copy_from(&last);
        }
        let holds = lead.regime == Regime::Steady || matches!(lead.transition, Transition::Return(_));
        match lead.transition {
            Transition::Return(number) if number < self.calibrations.len() => drop(self.calibrations.remove(number)),
            _ if holds && self.holding => drop(self.calibrations.pop()),
            _ => {}
        }
        if holds {
            self.calibrations.drain(..self.calibrations.len().saturating_sub(kept));
            self.calibrations.push(PackedNormal::new(&lead.state.block(&entries(channels, BIAS))));
        }
        self.holding = holds;
    }

    pub fn take_stats(&mut self) -> History {
        let mut stats = self.stats.take().map_or_else(|| History::none(self.channels()), |stats| *stats);
        self.change_history(|history| history.add(&mut stats));
        stats
    }

    fn change_history(&mut self, change: impl FnOnce(&mut History)) {
        let mut history = self.history.unpack(self.channels());
        change(&mut history);
        self.history = PackedHistory::new(history);
    }

    /// After a sensor was reset, the device cannot return to an earlier calibration.
    pub fn forget(&mut self, channel: usize, replaced: bool) {
        (self.calibrations, self.holding) = (Vec::new(), false);
        if replaced {
            self.change_history(|history| history.forget(channel));
        }
    }
}
