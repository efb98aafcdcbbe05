//! Passes the reference through the same screen and summary that a run uses, and keeps what they
//! give at each stage.

use undrift_core::numeric::stable_hash;
use undrift_core::observation::ByColumn;
use undrift_core::observation::jumps::BlockMeans;
use undrift_core::observation::norms::{ColumnNorms, RowWeight, SamplingClock};
use undrift_core::observation::screen::Screen;
use undrift_core::observation::summary::{Summary, SummaryStats};

/// Consecutive rows of one device.
#[derive(Clone, Copy)]
pub struct ReferenceEpisode<'a> {
    pub device: usize,
    /// The episode before it in the list is the device's previous one.
    pub follows: bool,
    /// Each row's place in the whole reference, which orders the rows of all devices in time.
    pub places: &'a [f64],
    pub seconds: &'a [f64],
    /// Row after row, NaN where missing.
    pub values: &'a [f64],
}

impl<'a> ReferenceEpisode<'a> {
    pub fn rows(self) -> impl Iterator<Item = &'a [f64]> {
        self.values.chunks_exact((self.values.len() / self.seconds.len()).max(1))
    }
}

/// One episode, summarised.
pub struct EpisodeSummary {
    pub device: usize,
    pub follows: bool,
    pub began: f64,
    /// The shapes at each opening length that it reached.
    pub openings: Vec<Vec<SummaryStats>>,
    /// The shapes of one window of each length that fits, placed at random.
    pub windows: Vec<Vec<SummaryStats>>,
    /// The screened rows, NaN where stale.
    pub screened: Vec<f64>,
    /// For each block size, the last two changes between blocks, at every block.
    pub changes: Vec<Vec<[Vec<f64>; 2]>>,
}

#[derive(Clone)]
pub struct StageLengths {
    pub openings: Vec<usize>,
    pub windows: Vec<usize>,
    pub block_sizes: usize,
}

/// Shows `take` each row's number, the screen that has just taken it, and its tick.
pub fn screen_rows(
    episode: ReferenceEpisode<'_>,
    norms: &ColumnNorms,
    mut take: impl FnMut(usize, &Screen, RowWeight),
) {
    let mut screen = Screen::new(norms.mean.len());
    let mut metronome = SamplingClock::default();
    for (index, row) in episode.rows().enumerate() {
        let elapsed = index.checked_sub(1).map(|before| episode.seconds[index] - episode.seconds[before]);
        let tick = elapsed.map_or(Some(RowWeight::REGULAR), |elapsed| metronome.tick(norms.pace, elapsed));
        // A hole in the reference is taken as it comes, which only widens the errors measured.
        let tick = tick.unwrap_or(RowWeight { weight: 1.0, regular: false });
        screen.take(norms, row, tick);
        take(index, &screen, tick);
    }
}

pub fn replay(episode: ReferenceEpisode<'_>, norms: &ColumnNorms, lengths: &StageLengths) -> EpisodeSummary {
    undrift_runtime::interrupt::point();
    let (columns, rows) = (norms.mean.len(), episode.seconds.len());

    let fresh = || {
        let mut summary = Summary::default();
        summary.restart(columns);
        summary
    };
    let place = |length: usize| {
        stable_hash(&episode.places[0].to_le_bytes(), (length + episode.device) as u64) as usize % (rows - length + 1)
    };
    let fitting = lengths.windows.iter().filter(|&&length| length <= rows);
    let mut windows: Vec<_> = fitting.map(|&length| (place(length), length as f64, fresh())).collect();
    let (mut opening, mut blocks) = (fresh(), BlockMeans::default());
    blocks.restart(columns, lengths.block_sizes);
    let (mut openings, mut screened, mut changes) = (Vec::new(), Vec::new(), vec![Vec::new(); lengths.block_sizes]);
    screen_rows(episode, norms, |index, screen, tick| {
        screened.extend(
            screen.value.iter().zip(&screen.stale).map(|(&value, &stale)| if stale > 0.0 { f64::NAN } else { value }),
        );
        opening.add(norms, screen, tick);
        while lengths.openings.get(openings.len()).is_some_and(|&length| opening.length >= length as f64) {
            openings.push(opening.shapes(norms));
        }
        for (_, _, summary) in
            windows.iter_mut().filter(|(from, length, summary)| index >= *from && summary.length < *length)
        {
            summary.add(norms, screen, tick);
        }
        for (size, changes) in changes.iter_mut().enumerate().take(blocks.add(screen)) {
            let change = |back: usize| blocks.change(size, back, &screen.gain).map(ByColumn::into_vec);
            changes.extend(change(0).zip(change(1)).map(<[_; 2]>::from));
        }
    });
    let windows = windows.iter().map(|(_, _, summary)| summary.shapes(norms)).collect();
    EpisodeSummary {
        device: episode.device,
        follows: episode.follows,
        began: episode.places[0],
        openings,
        windows,
        screened,
        changes,
    }
}
