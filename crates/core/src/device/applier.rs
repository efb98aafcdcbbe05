//! What is being applied to a device's channels, and the audit trail of its changes.

use serde::{Deserialize, Serialize};

use super::applied::{Applied, Decision, Reason};
use super::event::DeviceEvent;
use super::setup::Setup;
use super::unmixer::UnmixingRow;
use crate::calibration::{Calibration, Drift};
use crate::packed::PerChannel;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Applier {
    /// What was decided for each channel. What is in force differs while `max_correction` binds on a reading.
    pub decided: Vec<Applied>,
    in_force: Vec<Applied>,
    /// The channels that are being corrected, and how.
    corrections: Vec<(usize, Calibration)>,
    mixes: PerChannel<Option<UnmixingRow>>,
    /// The channels whose mix has changed since their correction was last put in force.
    remixed: Vec<usize>,
}

impl Applier {
    pub fn new(channels: usize) -> Self {
        let none = vec![Applied::default(); channels];
        Self { decided: none.clone(), in_force: none, ..Self::default() }
    }

    pub fn corrects(&self, channel: usize) -> bool {
        self.corrections.iter().any(|(corrected, _)| *corrected == channel)
    }

    /// Each corrected channel and its value in this row. A channel that is mixed with a missing one is left out.
    #[inline(always)]
    pub fn corrected(&self, row: &[f64]) -> impl Iterator<Item = (usize, f64)> {
        self.corrections.iter().filter_map(|&(channel, calibration)| {
            let observed = self.matrix_row(channel).map_or(row[channel], |mix| mix.of(row));
            (observed.is_finite() && row[channel].is_finite()).then(|| (channel, calibration.correct(observed)))
        })
    }

    /// As [`Applier::corrected`], with the values that the output gets: those that the channel's domain allows.
    #[inline(always)]
    pub fn written(&self, setup: &Setup, row: &[f64]) -> impl Iterator<Item = (usize, f64)> {
        let corrected = self.corrected(row);
        corrected.filter_map(|(channel, value)| Some((channel, setup.domains.written(channel, row[channel], value)?)))
    }

    /// The weights that unmix a channel. A reversal needs none, since it is a negative gain.
    #[inline(always)]
    fn matrix_row(&self, channel: usize) -> Option<&UnmixingRow> {
        self.mixes.get(channel)?.as_ref().filter(|mix| !mix.is_reversal())
    }

    /// Sets how a channel is unmixed, from its next decision on.
    pub fn mix(&mut self, channel: usize, mix: Option<&UnmixingRow>) {
        if self.mixes.get(channel).and_then(Option::as_ref) != mix {
            self.mixes.change(channel, |own| *own = mix.cloned());
            self.remixed.push(channel);
        }
    }

    pub fn decide(&mut self, setup: &Setup, channel: usize, next: Decision, row: u64, events: &mut Vec<DeviceEvent>) {
        self.decided[channel] = next.0;
        self.enforce(setup, channel, next, row, events);
    }

    /// Converts what is applied to another model's sigmas. It stays the same in the channels' own units.
    pub fn convert(&mut self, convert: impl Fn(usize, Drift) -> Drift) {
        for all in [&mut self.decided, &mut self.in_force] {
            for (channel, applied) in all.iter_mut().enumerate().filter(|(_, applied)| **applied != Applied::default())
            {
                *applied = Applied::undoing(convert(channel, applied.drift()));
            }
        }
    }

    /// Keeps the corrections within their bounds for these values.
    #[inline(always)]
    pub fn bound(&mut self, setup: &Setup, values: &[f64], row: u64, events: &mut Vec<DeviceEvent>) {
        let norms = &setup.observation().norms;
        for &channel in &setup.bounded {
            let scaled = (values[channel] - norms.mean[channel]) / norms.sigma[channel];
            let applied = self.decided[channel].for_reading(scaled, &setup.policies[channel]);
            self.enforce(setup, channel, (applied, Reason::Bounded), row, events);
        }
    }

    fn enforce(&mut self, setup: &Setup, channel: usize, next: Decision, row: u64, events: &mut Vec<DeviceEvent>) {
        let (applied, reason) = next;
        let is_remixed = self.remixed.extract_if(.., |other| *other == channel).count() > 0;
        if std::mem::replace(&mut self.in_force[channel], applied) == applied && !is_remixed {
            return;
        }
        let norms = &setup.observation().norms;
        let Calibration { gain, offset } = applied.drift().in_units(norms.mean[channel], norms.sigma[channel]);
        let mix = self.mixes.get(channel).and_then(Option::as_ref);
        let calibration = match mix {
            Some(mix) if mix.is_reversal() => Calibration { gain: -gain, offset: mix.constant - offset },
            Some(mix) => Calibration { gain, offset: offset - mix.constant },
            None => Calibration { gain, offset },
        };
        let reason = if mix.is_some() && reason == Reason::Cleared { Reason::Drift } else { reason };
        self.corrections.retain(|(corrected, _)| *corrected != channel);
        if calibration != Calibration::EXACT || mix.is_some() {
            self.corrections.push((channel, calibration));
        }
        let weight =
            |mix: &UnmixingRow, other: usize| mix.weights.iter().find(|one| one.0 == other).map_or(0.0, |one| one.1);
        let weights =
            self.matrix_row(channel).map(|mix| (0..self.decided.len()).map(|other| weight(mix, other)).collect());
        // The audit trail has one row for a channel and a row, however often it changed there.
        let is_this = |event: &DeviceEvent| event.applies(channel, row);
        let is_anchored = |event: &DeviceEvent| matches!(event, DeviceEvent::Applied { reason: Reason::Anchor, .. });
        let follows_anchor = reason == Reason::Drift && events.iter().any(|event| is_this(event) && is_anchored(event));
        let reason = if follows_anchor { Reason::Anchor } else { reason };
        events.retain(|event| !is_this(event));
        events.push(DeviceEvent::Applied { channel, from_row: row, calibration, weights, reason });
    }
}
