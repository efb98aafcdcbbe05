//! A group's relations, fitted to some segments, as a measure for any segment.

use rayon::prelude::*;

use super::explain::{Explanation, WhitenedSegment};
use crate::fit::TrainingSet;
use crate::group::{GroupColumns, complete, views};
use crate::replay::{EpisodeSummary, ReferenceEpisode};
use crate::residuals::{Fitter, in_runs};
use crate::row_models::fit_hint;
use crate::scatter;
use undrift_core::calibration::Drift;
use undrift_core::numeric::kernels::{Whitener, gram};
use undrift_core::numeric::{Matrix, Moments, Vector};
use undrift_core::observation::features::{FeatureLayout, LEVEL, LOG_ROUGH, ObservedStats, VIEWS};
use undrift_core::observation::summary::SummaryStats;

/// In standard deviations from a feature's mean.
const FITTED_RANGE: f64 = 3.0;
/// Drift of all channels can mimic any kind of episode, so it is an explanation only where this
/// many segments have shown the kinds that there are.
const PLENTY: usize = 50;
/// Each further look finds more of a large gain; a slight one moves no feature out of its range.
const SECOND_LOOKS: usize = 2;
const SLIGHT_LOG_GAIN: f64 = 0.2;
/// A channel that rests this many times as long as in any fitted segment only looks as if its gain
/// had fallen: no drift makes values repeat.
const REST_MARGIN: usize = 4;

/// What all of a group's judges share.
pub struct ScoringContext<'a> {
    recipe: &'a TrainingSet<'a>,
    members: &'a GroupColumns,
    layout: FeatureLayout,
    hint: Matrix,
    /// By segment and channel, the most rows on end that held one value.
    rests: Vec<Vec<usize>>,
}

pub struct SegmentScorer<'a> {
    examiner: &'a ScoringContext<'a>,
    stage: usize,
    /// The segments that were fitted, in order, and a column of whitened held-out errors for each.
    core: Vec<usize>,
    held_out: Matrix,
    /// `weights × features − centre` are any other segment's.
    weights: Matrix,
    centre: Vector,
    /// Each feature's moments, and each channel's sigma, over the core.
    usual: Vec<Moments>,
    sigmas: Vec<f64>,
    longest_rests: Vec<usize>,
}

fn longest_rest(segment: ReferenceEpisode<'_>, column: usize) -> usize {
    let values: Vec<f64> = segment.rows().map(|row| row[column]).filter(|value| value.is_finite()).collect();
    values.chunk_by(f64::eq).map(<[f64]>::len).max().unwrap_or(0)
}

impl<'a> ScoringContext<'a> {
    pub fn new(recipe: &'a TrainingSet<'a>, members: &'a GroupColumns) -> Self {
        let layout = FeatureLayout { channels: members.free_gain.len(), columns: members.columns.len() };
        let every: Vec<&EpisodeSummary> = recipe.replayed.iter().collect();
        let hint = fit_hint(&every, &members.columns, layout, recipe.norms.mean.len());
        let rests = |&segment: &ReferenceEpisode<'_>| {
            members.columns[..layout.channels].iter().map(|&column| longest_rest(segment, column)).collect()
        };
        Self { recipe, members, layout, hint, rests: recipe.plan.segments.par_iter().map(rests).collect() }
    }

    fn channels(&self) -> &[usize] {
        &self.members.columns[..self.layout.channels]
    }

    fn shapes(&self, stage: usize, segment: usize) -> &[SummaryStats] {
        &self.recipe.replayed[segment].openings[stage]
    }

    /// Without memories, which would learn a lasting drift.
    fn features(&self, stage: usize, segment: usize) -> Vec<f64> {
        let mut features = views(self.shapes(stage, segment), &self.members.columns, &self.recipe.norms);
        features.resize(self.layout.size(), 0.0);
        features
    }

    pub fn fit(&self, stage: usize, core: Vec<usize>) -> SegmentScorer<'_> {
        let rows = core.iter().map(|&segment| (self.features(stage, segment), false));
        let table = complete(rows.collect(), self.layout).features;
        let fitter = Fitter { layout: self.layout, hint: &self.hint, declared: &self.members.declared };
        let (linear, held_out) = fitter.validated(&table, &in_runs(core.len()), false, false);
        let root = Whitener::new(scatter::fit(&held_out, &fitter.floors(), scatter::WHOLE).matrix).inverse_root;
        let sigma = |&column: &usize| {
            let shapes = core.iter().map(|&segment| self.shapes(stage, segment)[column]).filter(|shape| shape.present);
            let within: Moments = shapes.clone().map(|shape| shape.spread.powi(2)).collect();
            (shapes.map(|shape| shape.level).collect::<Moments>().deviation().powi(2) + within.mean).sqrt()
        };
        let rest = |place: usize| core.iter().map(|&segment| self.rests[segment][place]).max().unwrap_or(0);
        SegmentScorer {
            longest_rests: (0..self.layout.channels).map(rest).collect(),
            examiner: self,
            stage,
            held_out: &root * held_out.transpose(),
            weights: &root * linear.weights,
            centre: &root * linear.centres.row(0).transpose(),
            usual: table.column_iter().map(|column| column.iter().copied().collect()).collect(),
            sigmas: self.channels().iter().map(sigma).collect(),
            core,
        }
    }
}

impl SegmentScorer<'_> {
    /// The errors that each segment has, over the segments that were fitted. The larger it is, the
    /// more kinds of healthy episode the core has missed.
    pub fn scarcity(&self) -> f64 {
        self.centre.len() as f64 / self.core.len() as f64
    }

    pub fn reaches(&self, segment: &EpisodeSummary) -> bool {
        segment.openings.len() > self.stage
    }

    /// The `count` segments in which a drift of one channel would explain most, in order.
    pub fn most_drifted(&self, place: usize, segments: &[usize], count: usize) -> Vec<usize> {
        let relief = |&segment: &usize| (self.with_case(segment, &[], |case| case.relief(place)), segment);
        let mut ranked: Vec<(f64, usize)> = segments.par_iter().map(relief).collect();
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        let mut chosen: Vec<usize> = ranked.iter().take(count).map(|(_, segment)| *segment).collect();
        chosen.sort_unstable();
        chosen
    }

    pub fn explain(&self, segment: usize) -> Explanation {
        undrift_runtime::interrupt::point();
        let (mut drifts, mut strength) = self.with_case(segment, &[], |case| case.best());
        // A gain itself takes a channel's features out of their range, so it is undone before they are doubted.
        for _ in 0..SECOND_LOOKS {
            if drifts.iter().all(|(_, drift)| drift.log_gain.abs() < SLIGHT_LOG_GAIN) {
                break;
            }
            (drifts, strength) = self.with_case(segment, &drifts, |case| case.best());
        }
        let rests = &self.examiner.rests[segment];
        if drifts.iter().any(|&(place, _)| rests[place] > REST_MARGIN * self.longest_rests[place]) {
            strength = 0.0;
        }
        let drifts = drifts.into_iter().map(|(place, drift)| (self.examiner.channels()[place], drift)).collect();
        Explanation { segment, drifts, strength }
    }

    /// The standard error with which a feature counts. An absent one may have been anything usual.
    /// And a relation is not trusted beyond the range that it was fitted on, except in the features
    /// that show drift; otherwise a kind of episode that the core lacks would look drifted.
    fn doubt(&self, feature: usize, value: f64) -> f64 {
        let usual = self.usual[feature];
        let shows_drift = feature / VIEWS < self.sigmas.len() && [LEVEL, LOG_ROUGH].contains(&(feature % VIEWS));
        match value {
            _ if value.is_nan() => usual.deviation(),
            _ if shows_drift => 0.0,
            _ => (value - usual.mean).abs() - FITTED_RANGE * usual.deviation(),
        }
    }

    fn with_case<T>(&self, segment: usize, supposed: &[(usize, Drift)], look: impl Fn(&WhitenedSegment<'_>) -> T) -> T {
        let examiner = self.examiner;
        let mut features = Vector::from_vec(examiner.features(self.stage, segment));
        let observe =
            |&column: &usize| ObservedStats::new(examiner.shapes(self.stage, segment), &examiner.recipe.norms, column);
        let observed: Vec<ObservedStats> = examiner.channels().iter().map(observe).collect();
        let mut undone = features.clone();
        for &(place, drift) in supposed {
            let views = observed[place].undo(drift).views.into_iter().enumerate();
            views
                .filter(|(view, _)| observed[place].has(*view))
                .for_each(|(view, value)| undone[place * VIEWS + view] = value);
        }
        let doubts: Vec<(usize, f64)> =
            (0..features.len()).map(|at| (at, self.doubt(at, undone[at]))).filter(|(_, doubt)| *doubt > 0.0).collect();
        let is_whole = features.iter().all(|value| !value.is_nan());
        features
            .iter_mut()
            .zip(&self.usual)
            .filter(|(value, _)| value.is_nan())
            .for_each(|(value, usual)| *value = usual.mean);
        let mut errors = match self.core.binary_search(&segment) {
            Ok(row) if is_whole => self.held_out.column(row).into_owned(),
            _ => &self.weights * features - &self.centre,
        };
        let widened = (!doubts.is_empty()).then(|| {
            let noise =
                Matrix::from_fn(doubts.len(), errors.len(), |k, row| self.weights[(row, doubts[k].0)] * doubts[k].1);
            let root = Whitener::new(Matrix::identity(errors.len(), errors.len()) + gram(&noise)).inverse_root;
            errors = &root * &errors;
            root * &self.weights
        });
        look(&WhitenedSegment {
            errors,
            weights: widened.as_ref().unwrap_or(&self.weights),
            observed,
            free_gain: &examiner.members.free_gain,
            sigmas: &self.sigmas,
            all_may_drift: self.core.len() >= PLENTY,
        })
    }
}
