//! How a device uses its [unmixer](super::unmixer).

use super::Device;
use super::anchors::PlacedAnchor;
use super::setup::Setup;
use super::unmixer::Unmixer;
use crate::calibration::{Drift, Interval, Posterior, Verdict};

impl Device {
    /// Writes the row with its saturation filled in and its channels unmixed. Returns whether the mixing has changed.
    #[cold]
    pub(super) fn unmix(&mut self, setup: &Setup, observed: &[f64], is_regular: bool, row: &mut Vec<f64>) -> bool {
        observed.clone_into(row);
        let Self { tracker, learning, .. } = self;
        let (Some(coupling), Some(unmixer)) = (&setup.observation().coupling, &mut tracker.unmixer) else {
            return false;
        };
        if self.episode.is_none() && *learning {
            unmixer.begin_episode(coupling);
        } else if !(*learning && is_regular) {
            unmixer.interrupt();
        }
        let drift = |place: usize| {
            tracker.marginals[coupling.columns[place]].as_ref().map_or(Drift::NONE, |marginal| marginal.mean())
        };
        let has_changed = *learning && unmixer.observe(coupling, row, drift, self.rows);
        unmixer.unmix(row);
        has_changed
    }

    /// What to tell the user of a channel, if it is mixed.
    pub fn mixed(&self, setup: &Setup, channel: usize) -> Option<String> {
        Some(self.tracker.mix(channel)?.complaint(setup.model.name(channel)))
    }

    /// Drops the matrix if this anchor says that a sensor in it has been put right.
    pub(super) fn reset_unmixing(&mut self, setup: &Setup, placed: &PlacedAnchor) {
        let ends = placed.resets()
            && placed.anchor_observations.iter().any(|(channel, _)| self.tracker.mix(*channel).is_some());
        if ends && let Some(coupling) = &setup.observation().coupling {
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
        let channels = coupling.columns[..coupling.channels].iter().enumerate();
        for (place, &channel) in channels.filter(|(_, channel)| unmixer.mix(**channel).is_some()) {
            let own = mixing[(place, place)];
            let posterior = &mut posteriors[channel];
            let of_others =
                (0..biases.len()).filter(|&other| other != place).map(|other| mixing[(place, other)] * biases[other]);
            let leaked = of_others.sum::<f64>() * coupling.sigma[place];
            let through = |interval: Interval, more: f64| {
                let Interval { mean, low, high } = interval.map(|value| own * value + more);
                Interval { mean, low: low.min(high), high: low.max(high) }
            };
            posterior.gain = through(posterior.gain, 0.0);
            posterior.bias = through(posterior.bias, leaked);
            posterior.offset = posterior.bias.mean - (posterior.gain.mean - 1.0) * coupling.mean[place];
            posterior.forecast = through(posterior.forecast, leaked);
            posterior.conformal = posterior.conformal.map(|set| through(set, leaked));
            posterior.p_drift = 1.0;
            posterior.verdict = Verdict::Drifted;
        }
    }
}
