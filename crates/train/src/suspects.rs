//! Leaves out the segments of a reference in which a sensor was at fault.
//!
//! Healthy logs have unusual episodes too, and a model that never saw them takes the next one for drift. So a segment
//! is left out only if it clearly has spikes or drift, and only if enough other segments have too.

use crate::plan::SegmentPlan;
use crate::replay::{ReferenceEpisode, values_of};
use undrift_core::numeric::Moments;

/// At most this share of the segments can be found at fault; the rest define what is healthy.
pub const MOST_FAULTY: f64 = 0.25;
/// Rarer faults cannot be told from the process's own rare events, and the model's heavy tails absorb them.
const LEAST_FAULTY: f64 = 0.03;
const FEWEST_FAULTY: usize = 3;

#[derive(Clone, Copy)]
pub enum ReferenceFault {
    /// Its height, in the column's units.
    Spike(f64),
    /// The bias is in the channel's units.
    Drift { bias: f64, gain: f64 },
}

pub struct SuspectSegment<'a> {
    pub segment: ReferenceEpisode<'a>,
    pub column: usize,
    pub fault: ReferenceFault,
}

/// The reference, less what has been left out so far.
pub struct CleanedReference<'a> {
    /// The rows that the norms are measured on, and each column's moments there.
    pub episodes: Vec<ReferenceEpisode<'a>>,
    pub moments: Vec<Moments>,
    pub plan: SegmentPlan<'a>,
    /// Device by device, in time order.
    pub suspects: Vec<SuspectSegment<'a>>,
}

/// Identifies a segment, and sorts segments as the plan does.
fn place(segment: &ReferenceEpisode<'_>) -> (usize, u64) {
    (segment.device, segment.places[0] as u64)
}

impl<'a> CleanedReference<'a> {
    pub fn new(episodes: &[ReferenceEpisode<'a>], plan: SegmentPlan<'a>, moments: &[Moments]) -> Self {
        Self { episodes: episodes.to_vec(), moments: moments.to_vec(), plan, suspects: Vec::new() }
    }

    /// Returns whether anything changed.
    pub fn leave_out(&mut self, found: Vec<SuspectSegment<'a>>) -> bool {
        let faulty: std::collections::HashSet<_> = found.iter().map(|suspect| place(&suspect.segment)).collect();
        let share = faulty.len() as f64 / self.plan.segments.len() as f64;
        if faulty.len() < FEWEST_FAULTY || !(LEAST_FAULTY..=MOST_FAULTY).contains(&share) {
            return false;
        }
        let mut after_kept = true;
        self.plan.segments.retain_mut(|segment| {
            segment.follows &= after_kept;
            after_kept = !faulty.contains(&place(segment));
            after_kept
        });
        // Segments beyond the plan's were not looked at, so they no longer count either.
        self.episodes.clone_from(&self.plan.segments);
        for (column, moments) in self.moments.iter_mut().enumerate() {
            *moments = values_of(&self.episodes, column).collect();
        }
        self.suspects.extend(found);
        self.suspects.sort_by_key(|suspect| (place(&suspect.segment), suspect.column));
        true
    }
}
