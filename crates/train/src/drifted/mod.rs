//! Finds the segments of a reference in which a sensor had drifted.
//!
//! Drifted segments would mask one another if they were all fitted, so this is a forward search:
//! 1. For each channel, fit the regression without the segments in which that channel looks most drifted.
//! 2. Flag those of them that a drift, and nothing else, [explains](explain).
//! 3. Refit without the flagged segments and flag again, until nothing changes. Each segment that returns widens the
//!    residuals, so the process's own unusual episodes return step by step.

mod explain;
mod scorer;

use rayon::prelude::*;

use crate::group::GroupColumns;
use crate::suspects::{MOST_FAULTY, ReferenceFault, SuspectSegment};
use crate::training_set::TrainingSet;
use explain::Explanation;
use scorer::{ScoringContext, SegmentScorer};
use undrift_core::numeric::Moments;

/// With fewer whole segments, too few would be left to fit to.
const FEWEST_SEGMENTS: usize = 20;
/// How many times step 1 chooses a channel's most drifted segments.
const NARROWINGS: usize = 2;
/// The most refits in step 3, which converges well before.
const MOST_REFITS: usize = 10;
/// Short segments are scored at this many stages below the last, so down to about an eighth of its length.
const SHORTER_STAGES: usize = 3;
/// The strength that flags a segment by itself. It is raised when few segments were fitted.
const THRESHOLD: f64 = 6.0;
/// A run of this many segments with the same drift needs less: `RUN_THRESHOLD` on average and `LEAST_IN_RUN` in each.
const RUN: usize = 3;
const RUN_THRESHOLD: f64 = 4.0;
const LEAST_IN_RUN: f64 = 2.5;

pub fn find<'a>(set: &TrainingSet<'a>) -> Vec<SuspectSegment<'a>> {
    let found: Vec<Explanation> = set.groups.par_iter().flat_map_iter(|members| in_group(set, members)).collect();
    let suspects = found.iter().flat_map(|Explanation { segment, drifts, .. }| {
        drifts.iter().map(|&(column, drift)| SuspectSegment {
            segment: set.plan.segments[*segment],
            column,
            fault: ReferenceFault::Drift { bias: drift.bias * set.norms.sigma[column], gain: drift.log_gain.exp() },
        })
    });
    suspects.collect()
}

fn in_group(set: &TrainingSet<'_>, members: &GroupColumns) -> Vec<Explanation> {
    let summaries = &set.summaries;
    let last = set.plan.lengths.openings.len() - 1;
    let reaching = |stage: usize| (0..summaries.len()).filter(move |&index| summaries[index].openings.len() > stage);
    let whole: Vec<usize> = reaching(last).collect();
    if whole.len() < FEWEST_SEGMENTS {
        return Vec::new();
    }
    let context = ScoringContext::new(set, members);
    let most = (MOST_FAULTY * whole.len() as f64) as usize;
    let naive = context.fit(last, whole.clone());
    let unmasked = |place: usize| {
        let mut scorer = None;
        let mut aside = Vec::new();
        for _ in 0..NARROWINGS {
            aside = scorer.as_ref().unwrap_or(&naive).most_drifted(place, &whole, most);
            let kept = whole.iter().copied().filter(|at| aside.binary_search(at).is_err());
            scorer = Some(context.fit(last, kept.collect()));
        }
        flagged(set, scorer.as_ref().unwrap_or(&naive), &aside)
    };
    let mut found: Vec<Explanation> = (0..members.free_gain.len()).into_par_iter().flat_map_iter(unmasked).collect();
    found.sort_by(|a, b| b.strength.total_cmp(&a.strength));
    let mut seen = std::collections::HashSet::new();
    found.retain(|explanation| seen.insert(explanation.segment));
    found.truncate(most);
    for _ in 0..MOST_REFITS {
        let fitted = without(whole.iter().copied(), &found);
        if found.is_empty() || found.len() > most {
            return Vec::new();
        }
        found = flagged(set, &context.fit(last, fitted.clone()), &whole);
        if without(whole.iter().copied(), &found) == fitted {
            break;
        }
    }
    for stage in (0..last).rev().take(SHORTER_STAGES) {
        let short: Vec<usize> = reaching(stage).filter(|&index| summaries[index].openings.len() == stage + 1).collect();
        if !short.is_empty() {
            found.extend(flagged(set, &context.fit(stage, without(reaching(stage + 1), &found)), &short));
        }
    }
    found
}

fn without(segments: impl Iterator<Item = usize>, found: &[Explanation]) -> Vec<usize> {
    segments.filter(|&index| found.iter().all(|explanation| explanation.segment != index)).collect()
}

/// Those of the `segments`, which are in order, whose drift is strong enough alone or as part of a run.
fn flagged(set: &TrainingSet<'_>, scorer: &SegmentScorer<'_>, segments: &[usize]) -> Vec<Explanation> {
    let threshold = THRESHOLD * (1.0 + scorer.scarcity());
    let explained: Vec<Explanation> = segments.par_iter().map(|&segment| scorer.explain(segment)).collect();
    let lead = |explanation: &Explanation| {
        let (column, drift) = explanation.drifts.first()?;
        (explanation.strength > LEAST_IN_RUN).then_some((*column, drift.bias > 0.0))
    };
    let goes_on = |before: &Explanation, next: &Explanation| {
        let (from, to) = (&set.summaries[before.segment], &set.summaries[next.segment]);
        // Only segments that are too short for this scorer may lie between the two.
        let adjoin = set.summaries[before.segment + 1..next.segment].iter().all(|between| !scorer.reaches(between));
        from.device == to.device && adjoin && lead(before).is_some() && lead(before) == lead(next)
    };
    let runs = explained.chunk_by(goes_on).flat_map(|run| {
        let strength = run.iter().map(|explanation| explanation.strength).collect::<Moments>().mean;
        let lasts = run.len() >= RUN && strength > RUN_THRESHOLD;
        run.iter().filter(move |explanation| lasts || explanation.strength > threshold)
    });
    runs.cloned().collect()
}
