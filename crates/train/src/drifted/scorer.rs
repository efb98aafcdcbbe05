//! A group's regression, fitted to some segments and used to score any segment for drift.

use rayon::prelude::*;

use super::explain::{Explanation, WhitenedSegment};
use crate::group::{GroupColumns, column_features, complete};
use crate::replay::{EpisodeSummary, ReferenceEpisode};
use crate::residuals::{Candidate, Fitter, in_runs};
use crate::row_models::fit_hint;
use crate::scatter;
use crate::training_set::TrainingSet;
use undrift_core::calibration::Drift;
use undrift_core::numeric::kernels::{Whitener, gram};
use undrift_core::numeric::{Matrix, Moments, Vector};
use undrift_core::observation::features::{FEATURES, FeatureLayout, LEVEL, LOG_ROUGH, ObservedStats};
use undrift_core::observation::summary::SummaryStats;

/// The regression is trusted within this many standard deviations of a feature's mean.
const FITTED_RANGE: f64 = 3.0;
/// Drift of all channels can mimic any kind of episode, so it is only tried when this many segments were fitted.
const PLENTY: usize = 50;
/// How many more times a segment is explained with its gain undone, unless the log gain is slight.
const GAIN_REFITS: usize = 2;
const SLIGHT_LOG_GAIN: f64 = 0.2;
/// A channel that holds one value this many times as long as in any fitted segment is stuck or resting, not drifted.
const REST_MARGIN: usize = 4;

/// What all of a group's scorers share.
pub struct ScoringContext<'a> {
    set: &'a TrainingSet<'a>,
    members: &'a GroupColumns,
    layout: FeatureLayout,
    hint: Matrix,
    /// By segment and channel, the longest run of equal values.
    rests: Vec<Vec<usize>>,
}

pub struct SegmentScorer<'a> {
    context: &'a ScoringContext<'a>,
    stage: usize,
    /// The segments that were fitted, in order, and a column of whitened held-out residuals for each.
    fitted: Vec<usize>,
    held_out: Matrix,
    /// Any other segment's whitened residuals are `weights × features − centre`.
    weights: Matrix,
    centre: Vector,
    /// Each feature's moments, and each channel's sigma, over the fitted segments.
    usual: Vec<Moments>,
    sigmas: Vec<f64>,
    longest_rests: Vec<usize>,
}

fn longest_rest(segment: ReferenceEpisode<'_>, column: usize) -> usize {
    Vec::from_iter(segment.present(column)).chunk_by(f64::eq).map(<[f64]>::len).max().unwrap_or(0)
}

impl<'a> ScoringContext<'a> {
    pub fn new(set: &'a TrainingSet<'a>, members: &'a GroupColumns) -> Self {
        let layout = FeatureLayout { channels: members.free_gain.len(), columns: members.columns.len() };
        let every: Vec<&EpisodeSummary> = set.summaries.iter().collect();
        let hint = fit_hint(&every, &members.columns, layout, set.norms.mean.len());
        let rests = |&segment: &ReferenceEpisode<'_>| {
            members.channels().iter().map(|&column| longest_rest(segment, column)).collect()
        };
        Self { set, members, layout, hint, rests: set.plan.segments.par_iter().map(rests).collect() }
    }

    fn stats(&self, stage: usize, segment: usize) -> &[SummaryStats] {
        &self.set.summaries[segment].openings[stage]
    }

    /// The memories are zero, since they would absorb a lasting drift.
    fn features(&self, stage: usize, segment: usize) -> Vec<f64> {
        let mut features = column_features(self.stats(stage, segment), &self.members.columns, &self.set.norms);
        features.resize(self.layout.size(), 0.0);
        features
    }

    pub fn fit(&self, stage: usize, fitted: Vec<usize>) -> SegmentScorer<'_> {
        let table = complete(&Vec::from_iter(fitted.iter().map(|&segment| self.features(stage, segment))), self.layout);
        let fitter = Fitter { layout: self.layout, hint: &self.hint, declared: &self.members.declared };
        let (linear, held_out) = fitter.validated(&table, &in_runs(fitted.len()), Candidate::PLAIN);
        let root = Whitener::new(scatter::fit(&held_out, &fitter.floors(), scatter::WHOLE).matrix).inverse_root;
        let sigma = |&column: &usize| {
            let stats = fitted.iter().map(|&segment| self.stats(stage, segment)[column]).filter(|one| one.present);
            let within: Moments = stats.clone().map(|one| one.spread.powi(2)).collect();
            (stats.map(|one| one.level).collect::<Moments>().std_dev().powi(2) + within.mean).sqrt()
        };
        let rest = |place: usize| fitted.iter().map(|&segment| self.rests[segment][place]).max().unwrap_or(0);
        SegmentScorer {
            longest_rests: (0..self.layout.channels).map(rest).collect(),
            context: self,
            stage,
            held_out: &root * held_out.transpose(),
            weights: &root * linear.weights,
            centre: &root * linear.centres.row(0).transpose(),
            usual: table.column_iter().map(|column| column.iter().copied().collect()).collect(),
            sigmas: self.members.channels().iter().map(sigma).collect(),
            fitted,
        }
    }
}

impl SegmentScorer<'_> {
    /// Residuals per segment ÷ fitted segments. The larger it is, the more kinds of healthy episode the fit missed.
    pub fn scarcity(&self) -> f64 {
        self.centre.len() as f64 / self.fitted.len() as f64
    }

    pub fn reaches(&self, segment: &EpisodeSummary) -> bool {
        segment.openings.len() > self.stage
    }

    /// The `count` segments in which a drift of one channel would explain most, in order.
    pub fn most_drifted(&self, place: usize, segments: &[usize], count: usize) -> Vec<usize> {
        let misfit_reduction =
            |&segment: &usize| (self.with_whitened(segment, &[], |whitened| whitened.misfit_reduction(place)), segment);
        let mut ranked: Vec<(f64, usize)> = segments.par_iter().map(misfit_reduction).collect();
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        let mut chosen: Vec<usize> = ranked.iter().take(count).map(|(_, segment)| *segment).collect();
        chosen.sort_unstable();
        chosen
    }

    pub fn explain(&self, segment: usize) -> Explanation {
        undrift_runtime::interrupt::check();
        let (mut drifts, mut strength) = self.with_whitened(segment, &[], |whitened| whitened.best());
        // A large gain moves a channel's features out of the fitted range, so undo it before widening their errors.
        for _ in 0..GAIN_REFITS {
            if drifts.iter().all(|(_, drift)| drift.log_gain.abs() < SLIGHT_LOG_GAIN) {
                break;
            }
            (drifts, strength) = self.with_whitened(segment, &drifts, |whitened| whitened.best());
        }
        let rests = &self.context.rests[segment];
        if drifts.iter().any(|&(place, _)| rests[place] > REST_MARGIN * self.longest_rests[place]) {
            strength = 0.0;
        }
        let drifts = drifts.into_iter().map(|(place, drift)| (self.context.members.channels()[place], drift)).collect();
        Explanation { segment, drifts, strength }
    }

    /// The standard deviation of a feature's own error, where positive. A missing feature has its usual spread. One
    /// beyond the fitted range has the excess, or an unseen kind of episode would look drifted; but the features that
    /// show drift are exact.
    fn std_dev(&self, feature: usize, value: f64) -> f64 {
        let usual = self.usual[feature];
        let shows_drift = feature / FEATURES < self.sigmas.len() && [LEVEL, LOG_ROUGH].contains(&(feature % FEATURES));
        match value {
            _ if value.is_nan() => usual.std_dev(),
            _ if shows_drift => 0.0,
            _ => (value - usual.mean).abs() - FITTED_RANGE * usual.std_dev(),
        }
    }

    /// Calls `then` on the whitened segment. The `supposed` drifts are undone only to find the features' errors.
    fn with_whitened<T>(
        &self,
        segment: usize,
        supposed: &[(usize, Drift)],
        then: impl Fn(&WhitenedSegment<'_>) -> T,
    ) -> T {
        let context = self.context;
        let mut features = Vector::from_vec(context.features(self.stage, segment));
        let observe =
            |&column: &usize| ObservedStats::new(context.stats(self.stage, segment), &context.set.norms, column);
        let observed: Vec<ObservedStats> = context.members.channels().iter().map(observe).collect();
        let mut undone = features.clone();
        for &(place, drift) in supposed {
            let values = observed[place].undo(drift).features;
            (0..FEATURES)
                .filter(|&at| observed[place].has(at))
                .for_each(|at| undone[place * FEATURES + at] = values[at]);
        }
        let std_devs = (0..features.len()).map(|at| (at, self.std_dev(at, undone[at])));
        let std_devs = Vec::from_iter(std_devs.filter(|(_, std_dev)| *std_dev > 0.0));
        let is_whole = features.iter().all(|value| !value.is_nan());
        for (value, usual) in features.iter_mut().zip(&self.usual).filter(|(value, _)| value.is_nan()) {
            *value = usual.mean;
        }
        let mut errors = match self.fitted.binary_search(&segment) {
            Ok(row) if is_whole => self.held_out.column(row).into_owned(),
            _ => &self.weights * features - &self.centre,
        };
        let widened = (!std_devs.is_empty()).then(|| {
            let noise = Matrix::from_fn(std_devs.len(), errors.len(), |k, row| {
                self.weights[(row, std_devs[k].0)] * std_devs[k].1
            });
            let root = Whitener::new(Matrix::identity(errors.len(), errors.len()) + gram(&noise)).inverse_root;
            errors = &root * &errors;
            root * &self.weights
        });
        then(&WhitenedSegment {
            errors,
            weights: widened.as_ref().unwrap_or(&self.weights),
            observed,
            free_gain: &context.members.free_gain,
            sigmas: &self.sigmas,
            all_may_drift: self.fitted.len() >= PLENTY,
        })
    }
}
