//! One pass over an input's rows, for its devices, its pace and each column's values.

use std::collections::HashSet;

use arrow::array::{AsArray, RecordBatch};
use rustc_hash::FxHashMap;
use serde::Serialize;

use undrift_core::error::Result;
use undrift_core::numeric::Moments;
use undrift_formats::columns::{Columns, DEVICE, EPISODE, stamps};
use undrift_formats::episode_id::{EpisodeId, EpisodeIds};
use undrift_formats::observations::Observations;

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
    /// In seconds.
    pub span: Option<[f64; 2]>,
    /// Rows that have the time of their device's last, and of those, the ones that have its values too.
    pub shared_times: u64,
    pub repeats: u64,
    pub off: u64,
    /// How many steps between a device's rows there are, by their length to three digits.
    steps: FxHashMap<u64, u64>,
    values: Vec<(Moments, [f64; 2], u64)>,
}

#[derive(Default)]
pub struct DeviceProfile {
    last: Option<(f64, u64)>,
    episode: Option<EpisodeId>,
    pub episodes: HashSet<EpisodeId>,
}

impl Profile {
    pub fn add(&mut self, batch: &RecordBatch, columns: &Columns) -> Result<()> {
        let (evidence, names, to_seconds) =
            (Observations::new(batch, columns)?, batch.column(DEVICE).as_string::<i32>(), columns.clock.to_seconds());
        let ids = columns.roles.episode.as_ref().map(|_| EpisodeIds::new(batch.column(EPISODE))).transpose()?;
        self.values.resize(evidence.values.len(), (Moments::default(), [f64::INFINITY, f64::NEG_INFINITY], 0));
        for (row, &stamp) in stamps(batch).iter().enumerate() {
            let (seconds, mut digest) = (to_seconds(stamp), 0u64);
            for (place, (moments, [low, high], missing)) in
                self.values.iter_mut().enumerate().filter(|(place, _)| evidence.is_new(row, *place))
            {
                let value = evidence.values[place][row];
                moments.add(value);
                (*low, *high, *missing) = (low.min(value), high.max(value), *missing + u64::from(!value.is_finite()));
                digest = digest.rotate_left(7).wrapping_mul(31) ^ value.to_bits();
            }
            self.span = Some(self.span.map_or([seconds; 2], |[first, last]| [first.min(seconds), last.max(seconds)]));
            self.off += u64::from(!evidence.learns(row));
            let device = match self.devices.get_mut(names.value(row)) {
                Some(device) => device,
                None => self.devices.entry(names.value(row).to_owned()).or_default(),
            };
            if let Some(ids) = ids.as_ref().filter(|ids| !device.episode.as_ref().is_some_and(|id| ids.is(row, id))) {
                device.episodes.insert(device.episode.insert(ids.get(row)).clone());
            }
            match device.last.replace((seconds, digest)) {
                Some((last, same)) if last == seconds => {
                    (self.shared_times, self.repeats) =
                        (self.shared_times + 1, self.repeats + u64::from(same == digest));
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

    /// The median step, how many are over three times that, and the longest.
    pub fn pace(&self) -> Option<(f64, u64, f64)> {
        let mut steps = Vec::from_iter(self.steps.iter().map(|(bits, count)| (f64::from_bits(*bits), *count)));
        steps.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (all, mut passed) = (steps.iter().map(|(_, count)| count).sum::<u64>(), 0);
        let is_middle = |(_, count): &&(f64, u64)| {
            passed += count;
            2 * passed >= all
        };
        let usual = steps.iter().find(is_middle)?.0;
        Some((
            usual,
            steps.iter().filter(|(step, _)| *step > 3.0 * usual).map(|(_, count)| count).sum(),
            steps.last()?.0,
        ))
    }

    pub fn channels(&self, columns: &Columns) -> Vec<ChannelFacts> {
        let facts = |(place, name): (usize, &String)| {
            let (moments, [low, high], missing) = self.values.get(place).copied().unwrap_or_default();
            let [mean, min, max] = [moments.mean, low, high].map(|figure| (moments.count > 0.0).then_some(figure));
            ChannelFacts { name: name.clone(), mean, min, max, values: moments.count as u64, missing }
        };
        columns.roles.values().enumerate().map(facts).collect()
    }
}
