//! What "in order" means for an input, and whether it is so already.
//!
//! Rows are ordered by time. But where a numeric time starts again in each episode, as a step
//! count does, they are ordered by episode first.

pub mod sort;

use std::collections::HashMap;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, Int64Array};

use crate::read::{InputTable, SCAN_ROWS};
use crate::table::columns::Columns;
use crate::table::episode_id::{EpisodeId, EpisodeIds};
use crate::table::normalise::{KeyColumns, keys};
use undrift_core::error::Result;

/// This many episodes are enough to tell whether time starts again.
const SAMPLED_EPISODES: usize = 4096;

/// The episode's rank, which is 0 unless rows are ordered by episode, and then the stamp.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SortKey {
    pub episode: i64,
    pub stamp: i64,
}

#[derive(Clone, Default)]
pub struct RowOrder {
    pub is_by_episode: bool,
    /// Whether the newest row comes first. Of rows that share a time, the last is then the earliest.
    pub is_reversed: bool,
    /// Episodes with text for names are ranked in the order in which they first appear.
    ranks: HashMap<(String, EpisodeId), i64>,
}

impl RowOrder {
    pub fn choose(tables: &[InputTable], columns: &Columns) -> Result<Self> {
        let is_by_episode = columns.clock.is_numeric()
            && !columns.roles.time.is_empty()
            && columns.roles.episode.is_some()
            && time_starts_again(tables, columns)?;
        Ok(Self { is_by_episode, ..Self::default() })
    }

    pub fn forwards(self) -> Self {
        Self { is_reversed: false, ..self }
    }

    pub fn keys(&mut self, devices: &ArrayRef, episodes: &ArrayRef, stamps: &Int64Array) -> Result<Vec<SortKey>> {
        if !self.is_by_episode {
            return Ok(stamps.values().iter().map(|&stamp| SortKey { episode: 0, stamp }).collect());
        }
        let episodes = EpisodeIds::new(episodes)?;
        let mut rank = |row: usize| match episodes.get(row) {
            EpisodeId::Number(number) => number,
            text => {
                let next = self.ranks.len() as i64;
                *self.ranks.entry((devices.as_string::<i32>().value(row).to_owned(), text)).or_insert(next)
            }
        };
        Ok(stamps.values().iter().enumerate().map(|(row, &stamp)| SortKey { episode: rank(row), stamp }).collect())
    }

    /// Whether the input is already in order. It reads only the key columns, and stops at the first unordered chunk.
    pub fn holds_in(&mut self, tables: &[InputTable], columns: &Columns) -> Result<bool> {
        let roles = &columns.roles;
        let mut only = Vec::from_iter(&columns.clock.parts);
        if self.is_by_episode {
            only.extend(roles.device.iter().chain(&roles.episode));
        }
        let mut last = SortKey { episode: i64::MIN, stamp: i64::MIN };
        for table in tables {
            for chunk in table.skim(&only, SCAN_ROWS)? {
                let KeyColumns { devices, episodes, stamps, .. } = keys(&chunk?.batch, &table.header, columns)?;
                let keys = self.keys(&devices, &episodes, &stamps)?.into_iter().enumerate();
                let keys = Vec::from_iter(keys.filter(|(row, _)| stamps.is_valid(*row)).map(|(_, key)| key));
                if !keys.is_sorted() || keys.first().is_some_and(|first| *first < last) {
                    let falls = keys.windows(2).map(|pair| pair[0].cmp(&pair[1]) as i64).sum::<i64>();
                    self.is_reversed = falls > 0;
                    return Ok(false);
                }
                last = keys.last().copied().unwrap_or(last);
            }
        }
        Ok(true)
    }
}

/// Whether most episodes begin before their device's previous episode is half over.
fn time_starts_again(tables: &[InputTable], columns: &Columns) -> Result<bool> {
    let roles = &columns.roles;
    let only = Vec::from_iter(roles.device.iter().chain(&roles.episode).chain(&columns.clock.parts));
    let seconds = columns.clock.to_seconds();
    let mut spans: HashMap<String, HashMap<EpisodeId, (f64, f64)>> = HashMap::new();
    let mut sampled = 0;
    for table in tables {
        for chunk in table.skim(&only, SCAN_ROWS)? {
            let keys = keys(&chunk?.batch, &table.header, columns)?;
            let devices = keys.devices.as_string::<i32>();
            let episodes = EpisodeIds::new(&keys.episodes)?;
            for row in (0..devices.len()).filter(|&row| keys.stamps.is_valid(row) && keys.episodes.is_valid(row)) {
                // Few devices are sampled, so that each has several episodes in the sample.
                if spans.len() < SAMPLED_EPISODES / 64 && !spans.contains_key(devices.value(row)) {
                    spans.insert(devices.value(row).to_owned(), HashMap::new());
                }
                let Some(of_device) = spans.get_mut(devices.value(row)) else { continue };
                let time = seconds(keys.stamps.value(row));
                match of_device.get_mut(&episodes.get(row)) {
                    Some(span) => *span = (span.0.min(time), span.1.max(time)),
                    None if sampled < SAMPLED_EPISODES => {
                        of_device.insert(episodes.get(row), (time, time));
                        sampled += 1;
                    }
                    None => {}
                }
            }
        }
    }
    let mut votes = 0i64;
    for of_device in spans.values() {
        let mut spans: Vec<(f64, f64)> = of_device.values().copied().collect();
        spans.sort_by(|a, b| a.0.total_cmp(&b.0).then(b.1.total_cmp(&a.1)));
        votes +=
            spans.windows(2).map(|pair| if pair[1].0 <= 0.5 * (pair[0].0 + pair[0].1) { 1 } else { -1 }).sum::<i64>();
    }
    Ok(votes > 0)
}
