//! The reference's episodes, and their summary statistics at each stage, computed by the same code as in a run.

use undrift_core::numeric::stable_hash;
use undrift_core::observation::jumps::BlockMeans;
use undrift_core::observation::norms::{ByColumn, ColumnNorms, RowWeight, SamplingClock};
use undrift_core::observation::screen::Screen;
use undrift_core::observation::summary::{Summary, SummaryStats};

/// Consecutive rows of one device.
#[derive(Clone, Copy)]
pub struct ReferenceEpisode<'a> {
    pub device: usize,
    /// The episode before it in the list is the device's previous one.
    pub follows: bool,
    /// Each row's position in the whole reference, which orders the rows of all devices in time.
    pub places: &'a [f64],
    pub seconds: &'a [f64],
    /// Row after row, NaN where missing.
    pub values: &'a [f64],
}

impl<'a> ReferenceEpisode<'a> {
    pub fn rows(self) -> impl Iterator<Item = &'a [f64]> {
        self.values.chunks_exact((self.values.len() / self.seconds.len()).max(1))
    }

    /// One column's values, without the missing ones.
    pub fn present(self, column: usize) -> impl Iterator<Item = f64> {
        self.rows().map(move |row| row[column]).filter(|value| value.is_finite())
    }
}

/// One column of all these episodes; NaN where missing.
pub fn values_of(episodes: &[ReferenceEpisode<'_>], column: usize) -> impl Iterator<Item = f64> {
    episodes.iter().flat_map(move |episode| episode.rows().map(move |row| row[column]))
}

/// One episode, summarised.
pub struct EpisodeSummary {
    pub device: usize,
    pub follows: bool,
    pub began: f64,
    /// Each column's statistics over the first rows, for each opening length that the episode reached.
    pub openings: Vec<Vec<SummaryStats>>,
    /// The same over one window of each length that fits, placed at random.
    pub windows: Vec<Vec<SummaryStats>>,
    /// The screened rows, NaN where stale.
    pub screened: Vec<f64>,
    /// For each block size and each block, the change between block means there and one block earlier.
    pub changes: Vec<Vec<BlockChanges>>,
}

#[derive(Clone)]
pub struct BlockChanges {
    pub now: Vec<f64>,
    pub before: Vec<f64>,
}

/// The stages' lengths in rows: openings start with the episode, and windows start anywhere in it.
#[derive(Clone)]
pub struct StageLengths {
    pub openings: Vec<usize>,
    pub windows: Vec<usize>,
    pub block_sizes: usize,
}

/// The row that the screen took last; NaN where stale.
pub fn fresh_values(screen: &Screen) -> impl Iterator<Item = f64> {
    screen.value.iter().zip(&screen.stale).map(|(&value, &stale)| if stale > 0.0 { f64::NAN } else { value })
}

/// Calls `take` with each row's index, the screen that has just taken the row, and the row's weight.
pub fn screen_rows(
    episode: ReferenceEpisode<'_>,
    norms: &ColumnNorms,
    mut take: impl FnMut(usize, &Screen, RowWeight),
) {
    let mut screen = Screen::new(norms.mean.len());
    let mut clock = SamplingClock::default();
    for (index, row) in episode.rows().enumerate() {
        let elapsed = index.checked_sub(1).map(|before| episode.seconds[index] - episode.seconds[before]);
        let weight = elapsed.map_or(Some(RowWeight::REGULAR), |elapsed| clock.advance(norms.pace, elapsed));
        // The row after a gap counts as one irregular row, which can only widen the errors that are measured.
        let weight = weight.unwrap_or(RowWeight { weight: 1.0, regular: false });
        screen.take(norms, row, weight);
        take(index, &screen, weight);
    }
}

pub fn replay(episode: ReferenceEpisode<'_>, norms: &ColumnNorms, lengths: &StageLengths) -> EpisodeSummary {
    undrift_runtime::interrupt::check();
    let (columns, rows) = (norms.mean.len(), episode.seconds.len());
    let place = |length: usize| {
        stable_hash(&episode.places[0].to_le_bytes(), (length + episode.device) as u64) as usize % (rows - length + 1)
    };
    let fitting = lengths.windows.iter().filter(|&&length| length <= rows);
    let mut windows: Vec<_> = fitting.map(|&length| (place(length), length as f64, Summary::new(columns))).collect();
    let mut opening = Summary::new(columns);
    let mut blocks = BlockMeans::new(columns, lengths.block_sizes);
    let mut openings = Vec::new();
    let mut screened = Vec::new();
    let mut changes = vec![Vec::new(); lengths.block_sizes];
    screen_rows(episode, norms, |index, screen, weight| {
        screened.extend(fresh_values(screen));
        opening.add(norms, screen, weight);
        while lengths.openings.get(openings.len()).is_some_and(|&length| opening.length >= length as f64) {
            openings.push(opening.stats(norms));
        }
        for (from, length, summary) in &mut windows {
            if index >= *from && summary.length < *length {
                summary.add(norms, screen, weight);
            }
        }
        for (size, changes) in changes.iter_mut().enumerate().take(blocks.add(screen)) {
            let change = |back: usize| blocks.change(size, back, &screen.gain).map(ByColumn::into_vec);
            changes.extend(change(0).zip(change(1)).map(|(now, before)| BlockChanges { now, before }));
        }
    });
    let windows = windows.iter().map(|(_, _, summary)| summary.stats(norms)).collect();
    let ReferenceEpisode { device, follows, places, .. } = episode;
    EpisodeSummary { device, follows, began: places[0], openings, windows, screened, changes }
}
