//! A bounded sample of the reference, taken in one pass.
//!
//! Each device's rows are cut into long stretches, and each stretch gets a random rank. Whenever
//! the sample is too large, the last in rank is dropped. So every stretch has the same chance,
//! and episodes stay whole and beside their neighbours.

use std::collections::BTreeMap;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::Int64Type;
use rustc_hash::FxHashMap;

use super::calibrated::CalibratedPeriods;
use super::outliers::{fence, sound_moments};
use undrift_core::error::Result;
use undrift_core::model::roles::EpisodeLimits;
use undrift_core::model::special_values::SpecialValues;
use undrift_core::numeric::{Moments, quantile, stable_hash};
use undrift_formats::columns::{Columns, DEVICE, EPISODE, STAMP};
use undrift_formats::episode_id::{EpisodeId, EpisodeIds};
use undrift_formats::observations::{Observations, Placement};
use undrift_train::plan::{ENOUGH_EPISODES, whole_when_cut};
use undrift_train::replay::ReferenceEpisode;

/// 96 MiB of them.
const MOST_VALUES: usize = 12 << 20;
/// A full sample holds at least this many stretches.
const STRETCHES: usize = 16;
/// A pause ends an episode if it is this many times longer than nearly all steps.
const GAP_FACTOR: f64 = 20.0;

pub struct ReferenceSample {
    /// Each column's, over all rows.
    pub moments: Vec<Moments>,
    pub rows: u64,
    devices: FxHashMap<String, DeviceCounters>,
    /// By rank, device and number.
    stretches: BTreeMap<(u64, usize, u64), SampledRows>,
    /// No stretch of this rank or a later one is kept.
    cutoff: u64,
    kept_rows: usize,
    most_rows: usize,
}

struct DeviceCounters {
    index: usize,
    rows: u64,
    /// `None` after a row that may not be learned from.
    episode: Option<EpisodeId>,
    /// The time of its last row, and the longest between two, whether or not they may be learned from.
    last_seconds: f64,
    longest_pause: f64,
}

#[derive(Default)]
struct SampledRows {
    places: Vec<f64>,
    seconds: Vec<f64>,
    values: Vec<f64>,
    /// The rows at which episodes begin.
    starts: Vec<usize>,
    /// Each episode's name, after the place of its first row here.
    names: Vec<(f64, EpisodeId)>,
}

impl ReferenceSample {
    pub fn of_usual_size(columns: usize) -> Self {
        Self::new(columns, MOST_VALUES)
    }

    fn new(columns: usize, most_values: usize) -> Self {
        let (moments, most_rows) = (vec![Moments::default(); columns], most_values / (columns + 2));
        Self {
            moments,
            rows: 0,
            devices: FxHashMap::default(),
            stretches: BTreeMap::new(),
            cutoff: u64::MAX,
            kept_rows: 0,
            most_rows,
        }
    }

    pub fn devices(&self) -> usize {
        self.devices.values().filter(|seen| seen.rows > 0).count()
    }

    /// Of each device that had rows at two times.
    pub fn longest_pauses(&self) -> Vec<f64> {
        self.devices.values().map(|seen| seen.longest_pause).filter(|&pause| pause > 0.0).collect()
    }

    pub fn kept_rows(&self) -> usize {
        self.kept_rows
    }

    /// Whether so many of the last columns never had a value.
    pub fn lacks(&self, columns: usize) -> bool {
        self.moments.iter().rev().take(columns).all(|moments| moments.count == 0.0)
    }

    /// The names of the device and the episode that some of the sample's rows belong to.
    pub fn identify(&self, episode: &ReferenceEpisode<'_>) -> Option<(&str, &EpisodeId)> {
        let (device, _) = self.devices.iter().find(|(_, seen)| seen.index == episode.device)?;
        let own = self.stretches.iter().filter(|((_, device, _), _)| *device == episode.device);
        let begun = own.flat_map(|(_, stretch)| &stretch.names).filter(|(place, _)| *place <= episode.places[0]);
        Some((device, &begun.max_by(|a, b| a.0.total_cmp(&b.0))?.1))
    }

    /// With `calibrated`, a channel's values count only where that vouches for them.
    pub fn add(
        &mut self,
        batch: &RecordBatch,
        columns: &Columns,
        quirks: &SpecialValues,
        calibrated: Option<&CalibratedPeriods>,
    ) -> Result<()> {
        let evidence = Observations::new(batch, columns)?;
        let (names, stamps) =
            (batch.column(DEVICE).as_string::<i32>(), batch.column(STAMP).as_primitive::<Int64Type>());
        let ids = columns.roles.episode.as_ref().map(|_| EpisodeIds::new(batch.column(EPISODE))).transpose()?;
        let to_seconds = columns.clock.to_seconds();
        let (mut shown, mut room, mut taken) = (vec![0.0; columns.values.len()], Vec::new(), Vec::new());
        for row in (0..batch.num_rows()).filter(|&row| evidence.placement(row) == Placement::OnGrid) {
            let (name, index) = (names.value(row), self.devices.len());
            if !self.devices.contains_key(name) {
                self.devices.insert(
                    name.to_owned(),
                    DeviceCounters { index, rows: 0, episode: None, last_seconds: f64::MAX, longest_pause: 0.0 },
                );
            }
            let Some(seen) = self.devices.get_mut(name) else { continue };
            let seconds = to_seconds(stamps.value(row));
            seen.longest_pause = seen.longest_pause.max(seconds - seen.last_seconds);
            seen.last_seconds = seconds;
            evidence.show(row..row + 1, quirks, &mut shown);
            evidence.heard(row, columns, &shown, &mut room).clone_into(&mut taken);
            let vouched = calibrated.is_none_or(|calibrated| calibrated.blank_others(name, seconds, &mut taken));
            if !vouched || !evidence.learns(row) || quirks.is_off(&shown) {
                seen.episode = None;
                continue;
            }
            let begins = !seen.episode.as_ref().is_some_and(|id| ids.as_ref().is_none_or(|ids| ids.is(row, id)));
            if begins {
                seen.episode = Some(ids.as_ref().map_or(EpisodeId::Number(0), |ids| ids.get(row)));
            }
            self.moments.iter_mut().zip(&taken).for_each(|(moments, &value)| moments.add(value));
            let number = seen.rows / (self.most_rows / STRETCHES) as u64;
            let rank = stable_hash(name.as_bytes(), number);
            (seen.rows, self.rows) = (seen.rows + 1, self.rows + 1);
            if rank < self.cutoff {
                let stretch = self.stretches.entry((rank, seen.index, number)).or_default();
                stretch.starts.extend(begins.then_some(stretch.seconds.len()));
                if begins || stretch.names.is_empty() {
                    stretch.names.extend(seen.episode.clone().map(|id| (self.rows as f64, id)));
                }
                stretch.places.push(self.rows as f64);
                stretch.seconds.push(seconds);
                stretch.values.extend_from_slice(&taken);
                self.kept_rows += 1;
                self.trim();
            }
        }
        Ok(())
    }

    fn trim(&mut self) {
        while self.kept_rows > self.most_rows {
            let Some(((rank, ..), stretch)) = self.stretches.pop_last() else { return };
            (self.cutoff, self.kept_rows) = (rank, self.kept_rows - stretch.seconds.len());
        }
    }

    /// Returns how many values each column lost.
    pub fn remove_outliers(&mut self) -> Vec<usize> {
        let width = self.moments.len();
        let mut clean = |column: usize| {
            let mut values: Vec<&mut f64> = self
                .stretches
                .values_mut()
                .flat_map(|stretch| stretch.values.iter_mut().skip(column).step_by(width))
                .collect();
            let Some(fence) = fence(values.iter().map(|value| **value).collect()) else { return 0 };
            let impossible = values.iter_mut().filter(|value| value.is_finite() && !fence.contains(**value));
            let mut removed = 0;
            impossible.for_each(|value| (**value, removed) = (f64::NAN, removed + 1));
            self.moments[column] =
                sound_moments(self.moments[column], values.iter().map(|value| **value).collect(), removed);
            removed
        };
        (0..width).map(&mut clean).collect()
    }

    /// Device by device, in time order. With `cuts`, episodes also end where those say.
    pub fn episodes(&self, cuts: Option<EpisodeLimits>) -> Vec<ReferenceEpisode<'_>> {
        let mut stretches: Vec<_> =
            self.stretches.iter().map(|(&(_, device, number), stretch)| ((device, number), stretch)).collect();
        stretches.sort_by_key(|(place, _)| *place);
        let (mut episodes, width) = (Vec::new(), self.moments.len());
        for ((device, _), stretch) in stretches {
            let (mut starts, mut marked) = (Vec::new(), stretch.starts.iter().peekable());
            for row in 0..stretch.seconds.len() {
                let length = (row - starts.last().unwrap_or(&0)) as u64;
                if marked.next_if_eq(&&row).is_some()
                    || row > 0
                        && cuts.is_some_and(|cuts| {
                            cuts.ends_episode(stretch.seconds[row] - stretch.seconds[row - 1], length)
                        })
                {
                    starts.push(row);
                }
            }
            // The tail of an episode that began earlier is no opening, unless it is most of the stretch.
            if starts.first().is_none_or(|&first| 2 * first > stretch.seconds.len()) {
                starts.insert(0, 0);
            }
            starts.push(stretch.seconds.len());
            episodes.extend(starts.windows(2).enumerate().map(|(index, span)| ReferenceEpisode {
                device,
                follows: index > 0,
                places: &stretch.places[span[0]..span[1]],
                seconds: &stretch.seconds[span[0]..span[1]],
                values: &stretch.values[span[0] * width..span[1] * width],
            }));
        }
        episodes
    }

    /// `marked` says that a column marks the reference's episodes.
    pub fn propose_cuts(&self, marked: bool) -> EpisodeLimits {
        let steps = |episode: &ReferenceEpisode<'_>| {
            episode.seconds.windows(2).map(|pair| pair[1] - pair[0]).filter(|&step| step > 0.0).collect::<Vec<_>>()
        };
        let mut steps: Vec<f64> = self.episodes(None).iter().flat_map(steps).collect();
        let gap = quantile(&mut steps, 0.75).map_or(f64::MAX, |step| GAP_FACTOR * step);
        let episodes = self.episodes((!marked).then_some(EpisodeLimits { gap, max_rows: u64::MAX }));
        let mut lengths: Vec<f64> = episodes.iter().map(|episode| episode.seconds.len() as f64).collect();
        let natural = quantile(&mut lengths, 0.9).filter(|_| marked || episodes.len() >= ENOUGH_EPISODES);
        EpisodeLimits { gap, max_rows: natural.map_or(whole_when_cut(self.kept_rows) as u64, |long| 2 * long as u64) }
    }
}
