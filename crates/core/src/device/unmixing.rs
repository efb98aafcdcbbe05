//! How a device uses its [unmixer](super::unmixer).

use super::anchors::PlacedAnchor;
use super::applied::Reason;
use super::setup::Setup;
use super::unmixer::Unmixer;
use super::{Device, DeviceEvent};
use crate::calibration::{Drift, Interval, Posterior, Verdict};

impl Device {
    /// The row as it is evidence, and whether the mixing has changed with it.
    #[cold]
    pub(super) fn unmixed(&mut self, setup: &Setup, row: &[f64], follows: bool, learn: bool) -> (Vec<f64>, bool) {
        let (mut row, tracker) = (row.to_vec(), &mut self.tracker);
        let (Some(coupling), Some(unmixer)) = (&setup.observation().coupling, &mut tracker.unmixer) else {
            return (row, false);
        };
        if self.episode.is_none() && learn {
            unmixer.begin_episode(coupling);
        } else if !follows {
            unmixer.interrupt();
        }
        let drift = |place: usize| {
            tracker.marginals[coupling.columns[place]].as_ref().map_or(Drift::NONE, |marginal| marginal.mean())
        };
        let has_changed = learn && unmixer.observe(coupling, &mut row, drift, self.rows);
        unmixer.unmix(&mut row);
        (row, has_changed)
    }

    /// What was learned of the gains and offsets was under another mixing.
    #[cold]
    pub(super) fn remix(&mut self, setup: &Setup, events: &mut Vec<DeviceEvent>) {
        self.tracker.begin_anew(setup);
        self.judge.review(setup, &mut self.tracker);
        self.decide(setup, Reason::Drift, events);
        self.watch.after_refresh(setup, &self.tracker, &self.judge, self.rows, &[], events);
    }

    /// What to tell the user of a channel, if it is mixed.
    pub fn mixed(&self, setup: &Setup, channel: usize) -> Option<String> {
        Some(self.tracker.mix(channel)?.complaint(setup.model.name(channel)))
    }

    /// Drops the matrix if this anchor says that a sensor in it has been put right.
    pub(super) fn unmix_no_more_after(&mut self, setup: &Setup, placed: &PlacedAnchor) {
        let ends = placed.resets()
            && placed.anchor_observations.iter().any(|(channel, _)| self.tracker.mix(*channel).is_some());
        if let Some(coupling) = setup.observation().coupling.as_ref().filter(|_| ends) {
            self.tracker.unmixer = Some(Box::new(Unmixer::new(coupling)));
            self.tracker.begin_anew(setup);
        }
    }

    /// Restates the posteriors of mixed channels, which are of the unmixed values, for the sensors themselves.
    pub(super) fn restate_mixed(&self, setup: &Setup, posteriors: &mut [Posterior]) {
        let (Some(coupling), Some(unmixer)) = (&setup.observation().coupling, &self.tracker.unmixer) else { return };
        let Some(mixing) = unmixer.mixing() else { return };
        let bias = |place: usize| posteriors[coupling.columns[place]].bias.mean / coupling.sigma[place];
        let biases: Vec<f64> = (0..coupling.channels).map(bias).collect();
        for (place, &channel) in coupling.columns[..coupling.channels]
            .iter()
            .enumerate()
            .filter(|(_, channel)| unmixer.mix(**channel).is_some())
        {
            let (own, posterior) = (mixing[(place, place)], &mut posteriors[channel]);
            let of_others =
                (0..biases.len()).filter(|&other| other != place).map(|other| mixing[(place, other)] * biases[other]);
            let leaked = of_others.sum::<f64>() * coupling.sigma[place];
            let through = |interval: Interval, more: f64| {
                let Interval { mean, low, high } = interval.map(|value| own * value + more);
                Interval { mean, low: low.min(high), high: low.max(high) }
            };
            let (gain, bias) = (through(posterior.gain, 0.0), through(posterior.bias, leaked));
            let (forecast, conformal) =
                (through(posterior.forecast, leaked), posterior.conformal.map(|set| through(set, leaked)));
            let offset = bias.mean - (gain.mean - 1.0) * coupling.mean[place];
            *posterior = Posterior {
                gain,
                offset,
                bias,
                p_drift: 1.0,
                verdict: Verdict::Drifted,
                forecast,
                conformal,
                ..*posterior
            };
        }
    }
}
