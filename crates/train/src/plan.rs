//! Decides how long a segment is, and the lengths (stages) at which its summary statistics are modelled.

use crate::replay::{ReferenceEpisode, StageLengths};
use undrift_core::numeric::quantile;
use undrift_core::observation::jumps::{DELAY, block_rows};

/// With fewer episodes than this, they are cut into about `WHEN_CUT` segments.
pub const ENOUGH_EPISODES: usize = 20;
const WHEN_CUT: usize = 60;
/// Longer episodes are cut, so that the reference that fits in memory still holds many segments.
const LONGEST_SEGMENT: usize = 4096;
const MOST_BLOCK_SIZES: usize = 3;

#[derive(Clone)]
pub struct SegmentPlan<'a> {
    pub lengths: StageLengths,
    /// Whether episodes are cut into several segments.
    pub seamless: bool,
    pub segments: Vec<ReferenceEpisode<'a>>,
}

pub fn plan<'a>(episodes: &[ReferenceEpisode<'a>]) -> SegmentPlan<'a> {
    let mut sizes: Vec<f64> = episodes.iter().map(|episode| episode.seconds.len() as f64).collect();
    let rows = sizes.iter().sum::<f64>() as usize;
    let median = quantile(&mut sizes, 0.5).unwrap_or(1.0) as usize;
    let scarce = episodes.len() < ENOUGH_EPISODES;
    let pieces = median.div_ceil(if scarce { whole_when_cut(rows) } else { LONGEST_SEGMENT });
    let whole = median / pieces;
    let seamless = pieces > 1;
    let segments =
        if seamless { episodes.iter().flat_map(|&episode| cut(episode, whole)).collect() } else { episodes.to_vec() };
    let block_sizes = (0..MOST_BLOCK_SIZES).take_while(|&size| (DELAY + 1) * block_rows(size) <= whole).count();
    let openings = stage_lengths(whole);
    // A window nearly as long as an episode could only start where openings do.
    let windows = openings.iter().copied().filter(|&length| length == 1 || 5 * length <= 3 * whole).collect();
    let lengths = StageLengths { openings, windows, block_sizes };
    SegmentPlan { lengths, seamless, segments }
}

/// The length of a segment, when a reference with this many rows has too few episodes and is cut.
pub fn whole_when_cut(rows: usize) -> usize {
    (rows / WHEN_CUT).clamp(8, LONGEST_SEGMENT / 4)
}

fn cut(episode: ReferenceEpisode<'_>, rows: usize) -> impl Iterator<Item = ReferenceEpisode<'_>> {
    let width = episode.values.len() / episode.seconds.len();
    let pieces = episode.seconds.chunks(rows).zip(episode.values.chunks(rows * width)).enumerate();
    pieces.map(move |(piece, (seconds, values))| ReferenceEpisode {
        follows: episode.follows || piece > 0,
        places: &episode.places[piece * rows..],
        seconds,
        values,
        ..episode
    })
}

/// Lengths from one to `top`, each about twice the last.
fn stage_lengths(top: usize) -> Vec<usize> {
    let steps = (top as f64).log2().ceil().max(1.0);
    let mut lengths: Vec<usize> =
        (0..=steps as usize).map(|step| (top as f64).powf(step as f64 / steps).round() as usize).collect();
    lengths.dedup();
    lengths
}
