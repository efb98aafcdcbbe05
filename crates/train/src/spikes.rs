//! Finds the segments of a reference in which a sensor spiked.
//!
//! A spike is a value far from the median of its neighbours. Some processes are spiky themselves,
//! but their peaks come in all heights, while a fault's stand apart from every healthy segment's.

use rayon::prelude::*;

use crate::replay::ReferenceEpisode;
use crate::suspects::{MOST_FAULTY, ReferenceFault, SuspectSegment};
use undrift_core::model::roles::Roles;
use undrift_core::numeric::Moments;

/// The longest spike, in rows. The median is over this many on either side.
const LONGEST: usize = 3;
/// A spike is this many times as high as the highest ordinary peak, and this many sigmas.
const APART: f64 = 2.0;
const LEAST_SIGMAS: f64 = 4.5;

pub fn find<'a>(segments: &[ReferenceEpisode<'a>], roles: &Roles) -> Vec<SuspectSegment<'a>> {
    roles.sensors().collect::<Vec<_>>().into_par_iter().flat_map_iter(|column| in_column(segments, column)).collect()
}

fn in_column<'a>(segments: &[ReferenceEpisode<'a>], column: usize) -> Vec<SuspectSegment<'a>> {
    let mut smoothed = Moments::default();
    let mut peaks: Vec<(f64, ReferenceEpisode<'a>)> =
        segments.iter().filter_map(|&segment| Some((highest_peak(segment, column, &mut smoothed)?, segment))).collect();
    peaks.sort_by(|a, b| a.0.abs().total_cmp(&b.0.abs()));
    let surely_healthy = ((1.0 - MOST_FAULTY) * peaks.len() as f64).ceil() as usize;
    let stands_apart = |&rank: &usize| {
        let height = peaks[rank].0.abs();
        let below = peaks[rank - 1].0.abs();
        // In a column that is flat but for its peaks, such as a pulse, the peaks are the signal.
        below > 0.0 && height > APART * below && height > LEAST_SIGMAS * smoothed.std_dev()
    };
    let first = (surely_healthy.max(1)..peaks.len()).find(stands_apart).unwrap_or(peaks.len());
    let suspect = |&(height, segment)| SuspectSegment { segment, column, fault: ReferenceFault::Spike(height) };
    peaks[first..].iter().map(suspect).collect()
}

/// The furthest that a value lies from its neighbours' median. The medians go into `smoothed`.
fn highest_peak(segment: ReferenceEpisode<'_>, column: usize, smoothed: &mut Moments) -> Option<f64> {
    const WIDTH: usize = 2 * LONGEST + 1;
    let values = Vec::from_iter(segment.present(column));
    let last_start = values.len().checked_sub(WIDTH)?;
    let mut highest = 0f64;
    for (row, value) in values.iter().enumerate() {
        let start = row.saturating_sub(LONGEST).min(last_start);
        let mut near: [f64; WIDTH] = std::array::from_fn(|step| values[start + step]);
        let median = *near.select_nth_unstable_by(LONGEST, f64::total_cmp).1;
        smoothed.add(median);
        highest = if (value - median).abs() > highest.abs() { value - median } else { highest };
    }
    Some(highest)
}
