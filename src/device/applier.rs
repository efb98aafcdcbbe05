//! What is being applied to a device's channels, and the audit trail of its changes.

use serde::{Deserialize, Serialize};

use super::applied::{Applied, Reason};
use super::{Event, Setup};
use crate::calibration::{Calibration, Drift};

#[derive(Clone, Serialize, Deserialize)]
pub struct Applier {
    /// What was decided for each channel, and what is in force; a wild reading can part them.
    pub decided: Vec<Applied>,
    in_force: Vec<Applied>,
    /// The channels that are being corrected, and how.
    pub corrections: Vec<(usize, Calibration)>,
}

impl Applier {
    pub fn new(channels: usize) -> Self {
        let none = vec![Applied::default(); channels];
        Self { decided: none.clone(), in_force: none, corrections: Vec::new() }
    }

    pub fn decide(
        &mut self,
        setup: &Setup,
        channel: usize,
        (applied, reason): (Applied, Reason),
        row: u64,
        events: &mut Vec<Event>,
    ) {
        self.decided[channel] = applied;
        self.enforce(setup, channel, (applied, reason), row, events);
    }

    /// Restates what is applied, which stays the same in the channels' own units.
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
    pub fn bound(&mut self, setup: &Setup, values: &[f64], row: u64, events: &mut Vec<Event>) {
        let norms = &setup.belief().norms;
        for &channel in &setup.bounded {
            let scaled = (values[channel] - norms.mean[channel]) / norms.sigma[channel];
            let applied = self.decided[channel].for_reading(scaled, &setup.policies[channel]);
            self.enforce(setup, channel, (applied, Reason::Bounded), row, events);
        }
    }

    fn enforce(
        &mut self,
        setup: &Setup,
        channel: usize,
        (applied, reason): (Applied, Reason),
        row: u64,
        events: &mut Vec<Event>,
    ) {
        if std::mem::replace(&mut self.in_force[channel], applied) == applied {
            return;
        }
        let norms = &setup.belief().norms;
        let calibration = applied.drift().in_units(norms.mean[channel], norms.sigma[channel]);
        self.corrections.retain(|(corrected, _)| *corrected != channel);
        if calibration != Calibration::EXACT {
            self.corrections.push((channel, calibration));
        }
        // The audit trail has one row for a channel and a row, however often it changed there.
        let is_this = |event: &Event| matches!(event, Event::Applied { channel: other, from_row, .. } if (*other, *from_row) == (channel, row));
        let anchored = |event: &Event| is_this(event) && matches!(event, Event::Applied { reason: Reason::Anchor, .. });
        let reason = if reason == Reason::Drift && events.iter().any(anchored) { Reason::Anchor } else { reason };
        events.retain(|event| !is_this(event));
        events.push(Event::Applied { channel, from_row: row, calibration, reason });
    }
}
