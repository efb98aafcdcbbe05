//! Measures each channel's step across a break in the rows.

use serde::{Deserialize, Serialize};

use super::clock::DeviceClock;
use crate::observation::ObservationModel;
use crate::observation::breaks::{BreakKind, BreakStep, SETTLING_ROWS, StepDistribution, step};
use crate::observation::screen::{Screen, WILDEST};

#[derive(Clone, Serialize, Deserialize)]
pub struct BreakCrossing {
    pub kind: BreakKind,
    /// Each channel's last value before the break and first after it, in sigmas; NaN where there was none.
    before: Vec<f64>,
    first: Vec<f64>,
    /// The first row after the break, and its time.
    pub row: u64,
    pub seconds: f64,
    /// The channels whose step is ignored, because an anchor since the break says more about them.
    pub settled: Vec<usize>,
}

impl BreakCrossing {
    /// `None` if the reference had too few such breaks.
    pub fn new(observation: &ObservationModel, kind: BreakKind, screen: &Screen, now: DeviceClock) -> Option<Self> {
        let value = |channel: usize| if screen.stale[channel] > 0.0 { f64::NAN } else { screen.value[channel] };
        let before = observation.breaks.contains_key(&kind).then(|| (0..observation.channels).map(value).collect())?;
        Some(Self { kind, before, first: Vec::new(), row: now.row, seconds: now.seconds, settled: Vec::new() })
    }

    /// Takes a row after the break, and returns the steps once they have settled.
    pub fn take(&mut self, model: &ObservationModel, values: &[f64], row: u64) -> Option<Vec<(usize, BreakStep)>> {
        let scaled = |channel: usize| (values[channel] - model.norms.mean[channel]) / model.norms.sigma[channel];
        if self.first.is_empty() {
            self.first = (0..model.channels).map(scaled).collect();
        }
        let of = |(channel, &distribution): (usize, &StepDistribution)| {
            let size = step(self.before[channel], self.first[channel], scaled(channel));
            (channel, BreakStep { size, distribution, is_sharp: false })
        };
        let steps = model.breaks[&self.kind].iter().enumerate().map(of).filter(|(_, step)| step.size.abs() < WILDEST);
        (row + 1 >= self.row + SETTLING_ROWS as u64).then(|| steps.collect())
    }
}
