//! What all devices of a run share: the model, and the user's settings resolved against it.

use super::settings::{ByChannel, ChannelSettings, CorrectionSettings, Policy};
use crate::belief::Belief;
use crate::calibration::Interval;
use crate::error::{Error, Result};
use crate::estimate::Marginal;
use crate::model::{Cuts, Model};
use crate::text::unknown_name;

#[derive(Clone)]
pub struct Setup {
    pub model: Model,
    pub policies: Vec<Policy>,
    /// Where episodes end, if no column says so.
    pub cuts: Option<Cuts>,
    /// The probability that intervals hold.
    pub level: f64,
    /// Whether episodes are reported with their joint covariance.
    pub covariance: bool,
    /// The channels that have a `max_correction`.
    pub bounded: Vec<usize>,
}

impl Setup {
    pub fn new(model: &Model, all: &CorrectionSettings, by_channel: &ByChannel) -> Result<Self> {
        for (name, own) in by_channel {
            let Some(channel) = model.channels().iter().position(|channel| channel == name) else {
                return Err(Error::usage(format!(
                    "settings under `channels`: {}",
                    unknown_name("channel", name, model.channels())
                )));
            };
            let card = &model.cards()[channel];
            if own.regulated && !card.regulated
                || own.offset_only && !card.offset_only
                || !own.redundant_with.is_empty() && !card.redundant
            {
                return Err(Error::usage(format!(
                    "channel `{name}` is declared regulated, offset-only or redundant, but the model was trained without that. Give the same setting to `undrift train`."
                )));
            }
        }
        Ok(Self::resolve(model, all, by_channel))
    }

    pub fn with_defaults(model: &Model) -> Self {
        Self::resolve(model, &CorrectionSettings::default(), &ByChannel::new())
    }

    fn resolve(model: &Model, all: &CorrectionSettings, by_channel: &ByChannel) -> Self {
        let plain = ChannelSettings::default();
        let policy = |(channel, name): (usize, &String)| {
            Policy::new(
                all,
                by_channel.get(name).unwrap_or(&plain),
                model.belief().norms.sigma[channel],
                model.cards()[channel].corrects,
            )
        };
        let policies: Vec<Policy> = model.channels().iter().enumerate().map(policy).collect();
        let bounded = (0..policies.len()).filter(|&channel| policies[channel].max_correction.is_finite()).collect();
        let cuts = model.roles().episode.is_none().then(|| model.cuts());
        Self { model: model.clone(), policies, cuts, level: all.interval, covariance: false, bounded }
    }

    /// In the channel's units.
    pub fn tolerance(&self, channel: usize) -> f64 {
        self.policies[channel].tolerance * self.belief().norms.sigma[channel]
    }

    #[inline(always)]
    pub fn belief(&self) -> &Belief {
        self.model.belief()
    }

    /// The bias, in the channel's units.
    pub fn bias(&self, channel: usize, marginal: &Marginal) -> Interval {
        marginal.interval(self.level, |drift| drift.bias).map(|bias| bias * self.belief().norms.sigma[channel])
    }

    /// The bias and the gain.
    pub fn intervals(&self, channel: usize, marginal: &Marginal) -> (Interval, Interval) {
        (self.bias(channel, marginal), marginal.interval(self.level, |drift| drift.log_gain).map(f64::exp))
    }
}
