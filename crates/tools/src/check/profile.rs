//! One pass over an input's rows, for its devices, its pace and each column's values.

use std::collections::HashSet;

use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use rustc_hash::FxHashMap;
use serde::Serialize;

use undrift_core::error::Result;
use undrift_core::numeric::Moments;
use undrift_formats::table::columns::{Columns, DEVICE, EPISODE, stamps};
use undrift_formats::table::episode_id::{EpisodeId, EpisodeIds};
use undrift_formats::table::observations::Observations;

#[derive(Clone, Serialize)]
pub struct ChannelFacts {
    pub name: String,
    /// Of the values that are not missing; null if there are none.
    pub mean: Option<f64>,
    pub min: Option<f64>,
    pub max: Option<f64>,
    pub values: u64,
    pub missing: u64,
}

#[derive(Default)]
pub struct Profile {
    pub devices: FxHashMap<String, DeviceProfile>,
    pub first_seconds: Option<f64>,
    pub last_seconds: Option<f64>,
    /// Rows with the same time as their device's previous row; and of those, the ones with the same values too.
    pub shared_times: u64,
    pub repeats: u64,
    pub off: u64,
    /// A histogram of the steps between a device's rows, by the bits of their length rounded to three digits.
    steps: FxHashMap<u64, u64>,
    values: Vec<ColumnProfile>,
}

#[derive(Clone, Copy, Default)]
struct ColumnProfile {
    moments: Moments,
    min: f64,
    max: f64,
    missing: u64,
}

/// The steps between a device's rows. A gap is a step over three times the median.
#[derive(Clone, Copy)]
pub struct StepSummary {
    pub median: f64,
    pub gaps: u64,
    pub longest: f64,
}

#[derive(Default)]
pub struct DeviceProfile {
    /// The time of its last row, and a hash of that row's values.
    last: Option<(f64, u64)>,
    episode: Option<EpisodeId>,
    pub episodes: HashSet<EpisodeId>,
}

impl Profile {
    pub fn add(&mut self, batch: &RecordBatch, columns: &Columns) -> Result<()> {
        let observations = Observations::new(batch, columns)?;
        let names = batch.column(DEVICE).as_string::<i32>();
        let to_seconds = columns.clock.to_seconds();
        let ids = columns.roles.episode.as_ref().map(|_| EpisodeIds::new(batch.column(EPISODE))).transpose()?;
        let empty = ColumnProfile { min: f64::INFINITY, max: f64::NEG_INFINITY, ..ColumnProfile::default() };
        self.values.resize(observations.values.len(), empty);
        for (row, &stamp) in stamps(batch).iter().enumerate() {
            let seconds = to_seconds(stamp);
            let mut digest = 0u64;
            for (place, column) in self.values.iter_mut().enumerate().filter(|(at, _)| observations.is_new(row, *at)) {
                let value = observations.values[place][row];
                column.moments.add(value);
                (column.min, column.max) = (column.min.min(value), column.max.max(value));
                column.missing += u64::from(!value.is_finite());
                digest = digest.rotate_left(7).wrapping_mul(31) ^ value.to_bits();
            }
            self.first_seconds = Some(self.first_seconds.map_or(seconds, |first| first.min(seconds)));
            self.last_seconds = Some(self.last_seconds.map_or(seconds, |last| last.max(seconds)));
            self.off += u64::from(!observations.learns(row));
            let device = match self.devices.get_mut(names.value(row)) {
                Some(device) => device,
                None => self.devices.entry(names.value(row).to_owned()).or_default(),
            };
            if let Some(ids) = ids.as_ref().filter(|ids| !device.episode.as_ref().is_some_and(|id| ids.is(row, id))) {
                device.episodes.insert(device.episode.insert(ids.get(row)).clone());
            }
            match device.last.replace((seconds, digest)) {
                Some((last, same)) if last == seconds => {
                    self.shared_times += 1;
                    self.repeats += u64::from(same == digest);
                }
                Some((last, _)) if last < seconds => {
                    let unit = 10f64.powi(2 - (seconds - last).log10().floor() as i32);
                    *self.steps.entry((((seconds - last) * unit).round() / unit).to_bits()).or_default() += 1;
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub fn pace(&self) -> Option<StepSummary> {
        let mut steps = Vec::from_iter(self.steps.iter().map(|(bits, count)| (f64::from_bits(*bits), *count)));
        steps.sort_by(|a, b| a.0.total_cmp(&b.0));
        let all = steps.iter().map(|(_, count)| count).sum::<u64>();
        let mut passed = 0;
        let is_middle = |(_, count): &&(f64, u64)| {
            passed += count;
            2 * passed >= all
        };
        let median = steps.iter().find(is_middle)?.0;
        let gaps = steps.iter().filter(|(step, _)| *step > 3.0 * median).map(|(_, count)| count).sum();
        Some(StepSummary { median, gaps, longest: steps.last()?.0 })
    }

    pub fn channels(&self, columns: &Columns) -> Vec<ChannelFacts> {
        let facts = |(place, name): (usize, &String)| {
            let ColumnProfile { moments, min, max, missing } = self.values.get(place).copied().unwrap_or_default();
            let [mean, min, max] = [moments.mean, min, max].map(|value| (moments.count > 0.0).then_some(value));
            ChannelFacts { name: name.clone(), mean, min, max, values: moments.count as u64, missing }
        };
        columns.roles.values().enumerate().map(facts).collect()
    }
}
