//! Events in a machine or its logging during which every sensor is right, so that any correction is harm.

use std::ops::Range;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use serde::Serialize;

use super::logs::{DeviceLog, Logs};
use undrift_core::model::Model;
use undrift_core::numeric::quantile;

/// In a shutdown, a channel that has no resting value settles this many sigmas below its mean.
const SETTLED_SIGMAS: Range<f64> = 3.0..6.0;
/// The time constant of a shutdown, as a share of an episode; and the noise at rest, in sigmas.
const TIME_CONSTANT: Range<f64> = 0.01..0.2;
const RESTING_NOISE: f64 = 0.01;
/// A cap lies at this quantile of the values that it is put on.
const CAP_QUANTILE: Range<f64> = 0.3..0.6;
/// The rows of a moving mean, and those between two values that a historian keeps.
const FILTER_ROWS: Range<usize> = 4..12;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(into = "&'static str")]
pub enum ProcessEvent {
    Shutdown,
    Capped,
    Smoothed,
    Interpolated,
}

pub const EVENTS: [ProcessEvent; 4] =
    [ProcessEvent::Shutdown, ProcessEvent::Capped, ProcessEvent::Smoothed, ProcessEvent::Interpolated];

impl From<ProcessEvent> for &'static str {
    fn from(event: ProcessEvent) -> Self {
        ["shutdown", "capped", "smoothed", "interpolated"][event as usize]
    }
}

impl ProcessEvent {
    /// The logs with this event in the middle third of each device's rows. An event in a single channel takes the
    /// channels in turn, and the devices are copied if they are too few for that.
    pub fn put_on(self, logs: &Logs, model: &Model, seed: u64) -> Logs {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let channels = model.channels().len();
        let width = logs.columns.values.len();
        let copies = if self == Self::Shutdown { 1 } else { channels.div_ceil(logs.devices.len()).min(logs.copies()) };
        let first = random.random_range(0..channels);
        let mut devices: Vec<DeviceLog> = (0..copies).flat_map(|_| &logs.devices).cloned().collect();
        for (number, log) in devices.iter_mut().enumerate() {
            let rows = log.stamps.len();
            let during = &mut log.values[rows / 3 * width..2 * rows / 3 * width];
            let mut edit = |column: usize, change: &mut dyn FnMut(&mut [f64])| {
                let present = during.iter_mut().skip(column).step_by(width).filter(|value| value.is_finite());
                let mut cells = Vec::from_iter(present);
                let mut series = Vec::from_iter(cells.iter().map(|value| **value));
                change(&mut series);
                cells.iter_mut().zip(series).for_each(|(cell, value)| **cell = value);
            };
            let channel = (first + number) % channels;
            match self {
                Self::Shutdown => {
                    for channel in 0..channels {
                        edit(channel, &mut |series| settle(series, model, channel, &mut random));
                    }
                    (channels..channels + model.roles().actions.len()).for_each(|action| edit(action, &mut withdraw));
                }
                Self::Capped => edit(channel, &mut |series| cap(series, random.random_range(CAP_QUANTILE))),
                Self::Smoothed => edit(channel, &mut |series| smooth(series, random.random_range(FILTER_ROWS))),
                Self::Interpolated => {
                    edit(channel, &mut |series| interpolate(series, random.random_range(FILTER_ROWS)))
                }
            }
        }
        Logs { devices, columns: logs.columns.clone(), ..*logs }
    }
}

/// A first-order lag from the first value to a resting level.
fn settle(series: &mut [f64], model: &Model, channel: usize, random: &mut ChaCha8Rng) {
    let Some(&start) = series.first() else { return };
    let norms = &model.observation().norms;
    let reporting = model.reporting().column(channel);
    let (mean, sigma) = (norms.mean[channel], norms.sigma[channel]);
    let floor = if reporting.never_negative { 0.0 } else { f64::MIN };
    let level = reporting.resting.unwrap_or(mean - sigma * random.random_range(SETTLED_SIGMAS)).max(floor);
    let time_constant = random.random_range(TIME_CONSTANT) * model.observation().whole_episode();
    for (row, value) in series.iter_mut().enumerate() {
        let noise = RESTING_NOISE * sigma * random.sample::<f64, _>(StandardNormal);
        *value = (level + (start - level) * libm::exp(-(row as f64) / time_constant) + noise).max(floor);
    }
}

/// An action stays at the value nearest zero that it has.
fn withdraw(series: &mut [f64]) {
    if let Some(least) = series.iter().copied().min_by(|a, b| a.abs().total_cmp(&b.abs())) {
        series.fill(least);
    }
}

fn cap(series: &mut [f64], share: f64) {
    if let Some(limit) = quantile(&mut series.to_vec(), share) {
        series.iter_mut().for_each(|value| *value = value.min(limit));
    }
}

/// A moving mean of the last `rows` values.
fn smooth(series: &mut [f64], rows: usize) {
    for row in (0..series.len()).rev() {
        let window = &series[(row + 1).saturating_sub(rows)..=row];
        series[row] = window.iter().sum::<f64>() / window.len() as f64;
    }
}

/// Keeps one value in `rows`, and interpolates linearly between them.
fn interpolate(series: &mut [f64], rows: usize) {
    for kept in (rows..series.len()).step_by(rows) {
        let from = series[kept - rows];
        let to = series[kept];
        (1..rows).for_each(|row| series[kept - rows + row] = from + (to - from) * row as f64 / rows as f64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_event_logs_what_its_name_says() {
        let after = |change: fn(&mut [f64])| {
            let mut series = [4.0, 0.0, 8.0, 2.0, 6.0, 1.0];
            change(&mut series);
            series
        };
        assert_eq!(after(|series| cap(series, 0.4)), [2.0, 0.0, 2.0, 2.0, 2.0, 1.0]);
        assert_eq!(after(|series| smooth(series, 2)), [4.0, 2.0, 4.0, 5.0, 4.0, 3.5]);
        assert_eq!(after(|series| interpolate(series, 4)), [4.0, 4.5, 5.0, 5.5, 6.0, 1.0]);
    }
}
