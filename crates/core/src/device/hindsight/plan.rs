//! Turns a device's recording into each channel's smoothed posterior, piece by piece of its rows.

use super::change_point::ChangePoint;
use super::recorder::{RecordedSegment, Recorder};
use super::visits::{self, CandidateJump, Interpolation};
use crate::calibration::Drift;
use crate::device::setup::Setup;
use crate::estimate::marginal::{Marginal, Slope};
use crate::estimate::readout::{AnchorPrior, healthy};
use crate::estimate::significance::significance;
use crate::estimate::smoother::{Smoothed, SmootherLink, smooth};

/// A ramp is applied in steps of about this many sigmas, and in at most `MOST_RAMP_STEPS` per segment.
const RAMP_STEP: f64 = 0.01;
const MOST_RAMP_STEPS: f64 = 32.0;
/// A step accounts for a change of drift if they differ by less than this factor.
const MATCHES: f64 = 1.6;
/// The segment's own estimate must also be within this share of the change from the blend that the step implies.
const BLENDED: f64 = 0.6;
/// A drift is judged again if a later anchor put this share of it down to the unit's normal.
const MISTAKEN: f64 = 0.2;

/// A channel's posterior from `row` until the next piece.
pub struct Piece {
    pub row: u64,
    pub marginal: Marginal,
}

/// `None` for a channel that is not estimated.
pub fn pieces(setup: &Setup, recorder: &Recorder, channel: usize) -> Option<Vec<Piece>> {
    let (group, place) = setup.places[channel]?;
    let group = &setup.observation().groups[group];
    let segments = &recorder.segments;
    let interpolation =
        Interpolation::new(&recorder.visits[channel], &jumps(setup, recorder, channel), segments.last()?.last_age);
    let mut smoothed = smoothed(segments, channel);
    for (known, (segment, shown)) in smoothed.iter_mut().zip(segments.iter().zip(normals_to_come(recorder, channel))) {
        // The normal may have moved after this segment, which then showed none of it.
        let anchored = interpolation.at(segment.rows.start, segment.first_age).and_then(|prior| prior.mean);
        let shown = anchored.map_or(shown, |anchored| shown.within(known.estimate.mean - anchored));
        if shown.size() > MISTAKEN * known.estimate.mean.size() {
            known.estimate.mean = known.estimate.mean - shown;
            let variance = segment.extra_variance + (MISTAKEN * shown.size()).powi(2);
            let revised = significance(group, &[(place, known.estimate.mean)], true, |_| variance, 1.0);
            known.significance = known.significance.min(revised);
        }
    }
    let mut jumps = interpolation.cuts();
    jumps.sort_unstable();
    let marginal = |known: Smoothed, extra_variance: f64, anchor_prior: Option<AnchorPrior>| {
        let mut marginal = healthy(group, place, extra_variance, anchor_prior);
        let estimate = known.estimate;
        let row_variance = anchor_prior.map_or(0.0, |prior| prior.row_variance);
        let apart = |drift: Drift, anchored: Drift| {
            significance(
                group,
                &[(place, drift - anchored)],
                known.p_ramp < 0.5,
                |_| extra_variance + row_variance,
                1.0,
            )
        };
        let anchored = anchor_prior.and_then(|anchor_prior| anchor_prior.mean);
        if known.probability > 1e-3 {
            let significance = match anchored {
                Some(anchored) => apart(estimate.mean, anchored),
                None if row_variance > 0.0 => apart(estimate.mean, Drift::NONE).min(known.significance),
                None => known.significance,
            };
            marginal.add(known.probability, significance, Some(estimate), Slope::default(), anchor_prior);
        }
        if let Some(anchored) = anchored {
            marginal.add(1.0 - known.probability, apart(Drift::NONE, anchored), None, Slope::default(), anchor_prior);
        }
        marginal
    };
    let mut pieces = Vec::new();
    for (index, segment) in segments.iter().enumerate().filter(|(_, segment)| !segment.rows.is_empty()) {
        let RecordedSegment { ref rows, first_age: first, last_age: last, .. } = *segment;
        let age =
            |row: f64| first + (last - first) * (row - rows.start as f64) / (rows.end - rows.start - 1).max(1) as f64;
        let SegmentSplit { row: split, before, after } = split(segment, channel, &smoothed, index);
        let bias = |row: f64| interpolation.at(rows.start, age(row)).map_or(0.0, visits::bias);
        let rise = (bias(rows.end as f64) - bias(rows.start as f64)).abs();
        let steps = (rise / RAMP_STEP).ceil().clamp(1.0, MOST_RAMP_STEPS) as u64;
        let mut cuts: Vec<u64> =
            (0..=steps).map(|step| rows.start + step * (rows.end - rows.start) / steps).chain([split]).collect();
        cuts.extend(jumps[jumps.partition_point(|&row| row <= rows.start)..].iter().take_while(|&&row| row < rows.end));
        cuts.sort_unstable();
        cuts.dedup();
        for piece in cuts.windows(2) {
            let anchor_prior = interpolation.at(piece[0], age(0.5 * (piece[0] + piece[1] - 1) as f64));
            let known = if piece[0] < split { before } else { after };
            pieces.push(Piece { row: piece[0], marginal: marginal(known, segment.extra_variance, anchor_prior) });
        }
    }
    Some(pieces)
}

fn of_channel<T>(items: &[(usize, T)], channel: usize) -> impl Iterator<Item = &T> {
    let from_first = &items[items.partition_point(|item| item.0 < channel)..];
    from_first.iter().take_while(move |item| item.0 == channel).map(|item| &item.1)
}

fn smoothed(segments: &[RecordedSegment], channel: usize) -> Vec<Smoothed> {
    let mut all = Vec::new();
    let mut later = None;
    for segment in segments.iter().rev() {
        let links: Vec<SmootherLink> = of_channel(&segment.links, channel).copied().collect();
        let (this, before) = smooth(&links, later);
        all.push(this);
        later = Some(before);
    }
    all.reverse();
    all
}

/// For each segment, how much of its apparent drift the next anchor showed to be the unit's normal.
fn normals_to_come(recorder: &Recorder, channel: usize) -> impl Iterator<Item = Drift> {
    let segments = &recorder.segments;
    let visits = &recorder.visits[channel];
    let normal =
        move |segment: &RecordedSegment| of_channel(&segment.normals, channel).next().copied().unwrap_or_default();
    segments.iter().map(move |segment| {
        let Some(visit) = visits.get(visits.partition_point(|visit| visit.row < segment.rows.end)) else {
            return Drift::NONE;
        };
        // It takes the rows after an anchor to tell a normal from a repair.
        let settled = segments.partition_point(|other| other.rows.end <= visit.row) + 1;
        normal(&segments[settled.min(segments.len() - 1)]) - normal(segment)
    })
}

/// Every step that could be the sensor's, by rising row. One found at a break is listed once.
fn jumps(setup: &Setup, recorder: &Recorder, channel: usize) -> Vec<CandidateJump> {
    if recorder.visits[channel].is_empty() || setup.is_controlled(channel) {
        return Vec::new();
    }
    let located = recorder.segments.iter().flat_map(|segment| of_channel(&segment.steps, channel));
    let mut jumps = recorder.breaks[channel].clone();
    let is_at_break = |row: u64| {
        let breaks = &recorder.breaks[channel];
        breaks.get(breaks.partition_point(|jump| jump.row + 4 < row)).is_some_and(|jump| jump.row <= row + 4)
    };
    for &ChangePoint { row, age, step, .. } in located.filter(|step| !is_at_break(step.row)) {
        jumps.push(CandidateJump { row, age, step, at_break: false });
    }
    jumps.sort_by_key(|jump| jump.row);
    jumps
}

/// The row within a segment at which the drift changed, and what it was before and after.
struct SegmentSplit {
    row: u64,
    before: Smoothed,
    after: Smoothed,
}

/// A segment with an unnoticed jump estimates a blend of both sides, so they are taken from its neighbours.
fn split(segment: &RecordedSegment, channel: usize, smoothed: &[Smoothed], index: usize) -> SegmentSplit {
    let this = smoothed[index];
    let before = if segment.cut_short { this } else { smoothed[index.max(1) - 1] };
    let after = smoothed.get(index + 1).copied().unwrap_or(this);
    let bias = |known: Smoothed| known.probability * known.significance * known.estimate.mean.bias;
    let change = bias(after) - bias(before);
    let rows = &segment.rows;
    let matches = |size: f64| (MATCHES.recip()..MATCHES).contains(&(size / change));
    let blend = |row: u64| bias(before) + change * (rows.end - row) as f64 / (rows.end - rows.start) as f64;
    let between = |row: u64| segment.cut_short || (bias(this) - blend(row)).abs() < BLENDED * change.abs();
    let found = of_channel(&segment.steps, channel).find(|step| {
        rows.contains(&step.row)
            && matches(step.step.size)
            && between(step.row)
            && (segment.cut_short || step.is_clear())
    });
    let whole = SegmentSplit { row: rows.start, before: this, after: this };
    found.map_or(whole, |step| SegmentSplit { row: step.row, before, after })
}
