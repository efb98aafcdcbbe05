//! Finds the segments of a reference in which a sensor had drifted.
//!
//! Drifted segments would hide one another if they were fitted. So for each channel, the relations
//! are first fitted without the segments in which that channel looks most drifted. Then all come
//! back but those that a drift, and nothing else, [explains](explain). Each that comes back widens
//! the errors, so a process's own tail of odd episodes returns step by step, and only what stands
//! apart stays out.

mod explain;
mod scorer;

use rayon::prelude::*;

use crate::fit::TrainingSet;
use crate::group::GroupColumns;
use crate::suspects::{MOST_FAULTY, ReferenceFault, SuspectSegment};
use explain::Explanation;
use scorer::{ScoringContext, SegmentScorer};
use undrift_core::numeric::Moments;

/// With fewer whole segments, too few are left to say what is usual.
const FEWEST_SEGMENTS: usize = 20;
/// How often a channel's most drifted segments are chosen anew.
const NARROWINGS: usize = 2;
/// The segments that stay out settle well within this many fits.
const MOST_WIDENINGS: usize = 10;
/// Short segments are judged at this many stages below the last, so down to about an eighth of it.
const SHORTER_STAGES: usize = 3;
/// The strength that convicts one segment by itself, where there are plenty to compare it with.
const BAR: f64 = 6.0;
/// A drift that lasts this many segments needs less: this on average, and that in each.
const SPELL: usize = 3;
const SPELL_BAR: f64 = 4.0;
const LEAST_IN_SPELL: f64 = 2.5;

pub fn find<'a>(recipe: &TrainingSet<'a>) -> Vec<SuspectSegment<'a>> {
    let found: Vec<Explanation> = recipe.groups.par_iter().flat_map_iter(|members| in_group(recipe, members)).collect();
    let suspects = found.iter().flat_map(|Explanation { segment, drifts, .. }| {
        drifts.iter().map(|&(column, drift)| SuspectSegment {
            segment: recipe.plan.segments[*segment],
            column,
            fault: ReferenceFault::Drift { bias: drift.bias * recipe.norms.sigma[column], gain: drift.log_gain.exp() },
        })
    });
    suspects.collect()
}

fn in_group(recipe: &TrainingSet<'_>, members: &GroupColumns) -> Vec<Explanation> {
    let (replayed, last) = (&recipe.replayed, recipe.plan.lengths.openings.len() - 1);
    let reaching = |stage: usize| (0..replayed.len()).filter(move |&index| replayed[index].openings.len() > stage);
    let whole: Vec<usize> = reaching(last).collect();
    if whole.len() < FEWEST_SEGMENTS {
        return Vec::new();
    }
    let (examiner, most) = (ScoringContext::new(recipe, members), (MOST_FAULTY * whole.len() as f64) as usize);
    let naive = examiner.fit(last, whole.clone());
    let unmasked = |place: usize| {
        let mut judge = None;
        let mut aside = Vec::new();
        for _ in 0..NARROWINGS {
            aside = judge.as_ref().unwrap_or(&naive).most_drifted(place, &whole, most);
            judge =
                Some(examiner.fit(last, whole.iter().copied().filter(|at| aside.binary_search(at).is_err()).collect()));
        }
        convicted(recipe, judge.as_ref().unwrap_or(&naive), &aside)
    };
    let mut found: Vec<Explanation> = (0..members.free_gain.len()).into_par_iter().flat_map_iter(unmasked).collect();
    found.sort_by(|a, b| b.strength.total_cmp(&a.strength));
    let mut seen = std::collections::HashSet::new();
    found.retain(|explanation| seen.insert(explanation.segment));
    found.truncate(most);
    for _ in 0..MOST_WIDENINGS {
        let core = without(whole.iter().copied(), &found);
        if found.is_empty() || found.len() > most {
            return Vec::new();
        }
        found = convicted(recipe, &examiner.fit(last, core.clone()), &whole);
        if without(whole.iter().copied(), &found) == core {
            break;
        }
    }
    for stage in (0..last).rev().take(SHORTER_STAGES) {
        let short: Vec<usize> = reaching(stage).filter(|&index| replayed[index].openings.len() == stage + 1).collect();
        if !short.is_empty() {
            found.extend(convicted(recipe, &examiner.fit(stage, without(reaching(stage + 1), &found)), &short));
        }
    }
    found
}

fn without(segments: impl Iterator<Item = usize>, found: &[Explanation]) -> Vec<usize> {
    segments.filter(|&index| found.iter().all(|explanation| explanation.segment != index)).collect()
}

/// Those of some segments, given in order, that have drifted beyond doubt.
fn convicted(recipe: &TrainingSet<'_>, judge: &SegmentScorer<'_>, segments: &[usize]) -> Vec<Explanation> {
    let bar = BAR * (1.0 + judge.scarcity());
    let explained: Vec<Explanation> = segments.par_iter().map(|&segment| judge.explain(segment)).collect();
    let lead = |explanation: &Explanation| {
        let first = explanation.drifts.first().filter(|_| explanation.strength > LEAST_IN_SPELL);
        first.map(|(column, drift)| (*column, drift.bias > 0.0))
    };
    let goes_on = |before: &Explanation, next: &Explanation| {
        let (from, to) = (&recipe.replayed[before.segment], &recipe.replayed[next.segment]);
        // Only segments too short to be judged here may lie between.
        let adjoin = recipe.replayed[before.segment + 1..next.segment].iter().all(|between| !judge.reaches(between));
        from.device == to.device && adjoin && lead(before).is_some() && lead(before) == lead(next)
    };
    let spells = explained.chunk_by(goes_on).flat_map(|spell| {
        let strength = spell.iter().map(|explanation| explanation.strength).collect::<Moments>().mean;
        let discrepancy = spell.len() >= SPELL && strength > SPELL_BAR;
        spell.iter().filter(move |explanation| discrepancy || explanation.strength > bar)
    });
    spells.cloned().collect()
}
