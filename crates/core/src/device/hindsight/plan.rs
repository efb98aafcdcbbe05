//! Turns a device's record into what is believed of each channel, piece by piece of its rows.

use super::recorder::{RecordedSegment, Recorder};
use super::visits::{CandidateJump, Interpolation};
use crate::calibration::Drift;
use crate::device::setup::Setup;
use crate::estimate::marginal::Marginal;
use crate::estimate::readout::{AnchorPrior, healthy};
use crate::estimate::significance::significance;
use crate::estimate::smoother::{Smoothed, SmootherLink, smooth};

/// A ramp is applied in steps of about this many sigmas, and no more than so many in a stretch.
const RAMP_STEP: f64 = 0.01;
const MOST_RAMP_STEPS: f64 = 32.0;
/// A step accounts for a change of drift if they differ by less than this factor.
const MATCHES: f64 = 1.6;
/// And if the stretch's own estimate is within this share of the change from the blend that it implies.
const BLENDED: f64 = 0.6;
/// A drift is judged again if a later anchor put this share of it down to the unit's normal.
const MISTAKEN: f64 = 0.2;

/// Each piece's first row, and the channel's posterior from there on.
pub type Pieces = Vec<(u64, Marginal)>;

/// `None` for a channel that is not estimated.
pub fn pieces(setup: &Setup, record: &Recorder, channel: usize) -> Option<Pieces> {
    let (group, place) = setup.places[channel]?;
    let (group, stretches) = (&setup.observation().groups[group], &record.stretches);
    let mut smoothed = smoothed(stretches, channel);
    for (known, (stretch, shown)) in smoothed.iter_mut().zip(stretches.iter().zip(normals_to_come(record, channel))) {
        if shown.size() > MISTAKEN * known.estimate.mean.size() {
            known.estimate.mean = known.estimate.mean - shown;
            known.significance = known.significance.min(significance(
                group,
                &[(place, known.estimate.mean)],
                true,
                |_| stretch.extra_variance + (MISTAKEN * shown.size()).powi(2),
                1.0,
            ));
        }
    }
    let joined = Interpolation::new(&record.visits[channel], &leaps(record, channel), stretches.last()?.ages[1]);
    let mut leaps = joined.cuts();
    leaps.sort_unstable();
    let marginal = |known: Smoothed, extra_variance: f64, anchor_prior: Option<AnchorPrior>| {
        let (mut marginal, estimate) = (healthy(group, place, extra_variance, anchor_prior), known.estimate);
        let apart = |drift: Drift, standing: Drift| {
            significance(group, &[(place, drift - standing)], known.creeps < 0.5, |_| extra_variance, 1.0)
        };
        let standing = anchor_prior.and_then(|anchor_prior| anchor_prior.mean);
        if known.chance > 1e-3 {
            let significance = standing.map_or(known.significance, |standing| apart(estimate.mean, standing));
            marginal.add(known.chance, significance, Some((estimate.mean, estimate.variance)), [0.0; 2], anchor_prior);
        }
        standing.inspect(|&standing| {
            marginal.add(1.0 - known.chance, apart(Drift::NONE, standing), None, [0.0; 2], anchor_prior)
        });
        marginal
    };
    let mut pieces = Vec::new();
    for (index, stretch) in stretches.iter().enumerate().filter(|(_, stretch)| !stretch.rows.is_empty()) {
        let (rows, [first, last]) = (stretch.rows.clone(), stretch.ages);
        let age =
            |row: f64| first + (last - first) * (row - rows.start as f64) / (rows.end - rows.start - 1).max(1) as f64;
        let (split, before, after) = split(stretch, channel, &smoothed, index);
        let bias = |row: f64| {
            joined.at(rows.start, age(row)).and_then(|anchor_prior| anchor_prior.mean).map_or(0.0, |drift| drift.bias)
        };
        let steps = ((bias(rows.end as f64) - bias(rows.start as f64)).abs() / RAMP_STEP)
            .ceil()
            .clamp(1.0, MOST_RAMP_STEPS) as u64;
        let mut cuts: Vec<u64> =
            (0..=steps).map(|step| rows.start + step * (rows.end - rows.start) / steps).chain([split]).collect();
        cuts.extend(leaps[leaps.partition_point(|&row| row <= rows.start)..].iter().take_while(|&&row| row < rows.end));
        cuts.sort_unstable();
        cuts.dedup();
        for piece in cuts.windows(2) {
            let anchor_prior = joined.at(piece[0], age(0.5 * (piece[0] + piece[1] - 1) as f64));
            pieces.push((
                piece[0],
                marginal(if piece[0] < split { before } else { after }, stretch.extra_variance, anchor_prior),
            ));
        }
    }
    Some(pieces)
}

fn of_channel<T>(items: &[(usize, T)], channel: usize) -> impl Iterator<Item = &T> {
    items[items.partition_point(|item| item.0 < channel)..]
        .iter()
        .take_while(move |item| item.0 == channel)
        .map(|item| &item.1)
}

fn smoothed(stretches: &[RecordedSegment], channel: usize) -> Vec<Smoothed> {
    let (mut all, mut later) = (Vec::new(), None);
    for stretch in stretches.iter().rev() {
        let links: Vec<SmootherLink> = of_channel(&stretch.links, channel).copied().collect();
        let (this, before) = smooth(&links, later);
        all.push(this);
        later = Some(before);
    }
    all.reverse();
    all
}

/// For each stretch, how much of what it took for drift the next anchor showed to be the unit's normal.
fn normals_to_come(record: &Recorder, channel: usize) -> impl Iterator<Item = Drift> {
    let (stretches, visits) = (&record.stretches, &record.visits[channel]);
    let normal =
        move |stretch: &RecordedSegment| of_channel(&stretch.normals, channel).next().copied().unwrap_or_default();
    stretches.iter().map(move |stretch| {
        let Some(visit) = visits.get(visits.partition_point(|visit| visit.row < stretch.rows.end)) else {
            return Drift::NONE;
        };
        // It takes the rows after an anchor to tell a normal from a repair.
        let settled = stretches.partition_point(|other| other.rows.end <= visit.row) + 1;
        normal(&stretches[settled.min(stretches.len() - 1)]) - normal(stretch)
    })
}

/// Every step that could be the sensor's, by rising row. One found at a break is listed once.
fn leaps(record: &Recorder, channel: usize) -> Vec<CandidateJump> {
    if record.visits[channel].is_empty() {
        return Vec::new();
    }
    let located = record.stretches.iter().flat_map(|stretch| of_channel(&stretch.steps, channel));
    let mut leaps = record.breaks[channel].clone();
    let is_at_break = |row: u64| {
        let breaks = &record.breaks[channel];
        breaks.get(breaks.partition_point(|leap| leap.row + 4 < row)).is_some_and(|leap| leap.row <= row + 4)
    };
    leaps.extend(located.filter(|step| !is_at_break(step.row)).map(|step| CandidateJump {
        row: step.row,
        age: step.age,
        step: step.step,
        at_break: false,
    }));
    leaps.sort_by_key(|leap| leap.row);
    leaps
}

/// The row within a stretch at which the drift changed, and what it was before and after. A stretch
/// with a jump that went unnoticed has a blend of both, so they are taken from its neighbours.
fn split(stretch: &RecordedSegment, channel: usize, smoothed: &[Smoothed], index: usize) -> (u64, Smoothed, Smoothed) {
    let this = smoothed[index];
    let before = if stretch.cut_short { this } else { smoothed[index.max(1) - 1] };
    let after = smoothed.get(index + 1).copied().unwrap_or(this);
    let bias = |known: Smoothed| known.chance * known.significance * known.estimate.mean.bias;
    let (change, rows) = (bias(after) - bias(before), &stretch.rows);
    let matches = |size: f64| (MATCHES.recip()..MATCHES).contains(&(size / change));
    let blend = |row: u64| bias(before) + change * (rows.end - row) as f64 / (rows.end - rows.start) as f64;
    let between = |row: u64| stretch.cut_short || (bias(this) - blend(row)).abs() < BLENDED * change.abs();
    let found = of_channel(&stretch.steps, channel).find(|step| {
        rows.contains(&step.row)
            && matches(step.step.size)
            && between(step.row)
            && (stretch.cut_short || step.is_clear())
    });
    found.map_or((rows.start, this, this), |step| (step.row, before, after))
}
