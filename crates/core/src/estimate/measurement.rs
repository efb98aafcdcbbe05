//! The Student-t synthetic likelihood of a segment's summary statistics. Candidate `k` has the residual
//! `r_k(θ) = W_k [s(θ), memories]`, where `s(θ)` are the features of the rows corrected by `θ`, and `J = exp(−Σ γ)`.

use std::cell::OnceCell;

use super::hypothesis::{MEMORY, NORMAL_GAIN, SLOTS, apparent_in, entry, is_log_gain};
use super::likelihood::{Likelihood, Linearisation};
use super::solve::Jacobian;
use crate::calibration::Drift;
use crate::numeric::kernels::{add_columns, add_scaled};
use crate::numeric::{Matrix, Vector};
use crate::observation::features::{
    CorrectedFeatures, FEATURES, LEAST_SEEN, LEVEL, LOG_ROUGH, LOG_SPREAD, MEMORIES, ObservedStats,
};
use crate::observation::norms::ColumnNorms;
use crate::observation::residual::{DegradedFeature, ResidualModel};
use crate::observation::summary::SummaryStats;
use crate::observation::{Group, Stage};

/// A missing channel's level and size may be this many times further out than in the reference.
const MISSING_SPREAD: f64 = 30.0;

pub struct Measurement<'a> {
    pub group: &'a Group,
    pub stage: &'a Stage,
    /// For each of the group's columns: its statistics, and their features with no drift corrected.
    pub observed: Vec<ObservedStats>,
    pub raw: Vec<CorrectedFeatures>,
    /// The features of `raw`, one column after another.
    pub features: Vec<f64>,
    candidates: Vec<CandidateModel<'a>>,
    /// The features that are missing or blurred.
    degraded: Vec<DegradedFeature>,
}

/// One of the stage's residual models. Most updates try only the first, so its products are computed on demand.
struct CandidateModel<'a> {
    trained: &'a ResidualModel,
    widened: OnceCell<ResidualModel>,
    log_prior: f64,
    /// The weights times the uncorrected features.
    base: OnceCell<Vector>,
}

impl<'a> Measurement<'a> {
    /// `episodes` is how many episodes' worth of rows each channel's memories rest on.
    pub fn new(
        group: &'a Group,
        stage: &'a Stage,
        norms: &ColumnNorms,
        stats: &[SummaryStats],
        episodes: &[f64],
    ) -> Self {
        let observed = Vec::from_iter(group.columns.iter().map(|&column| ObservedStats::new(stats, norms, column)));
        let raw: Vec<CorrectedFeatures> = observed.iter().map(|column| column.undo(Drift::NONE)).collect();
        let features = raw.iter().map(|column| column.features).collect::<Vec<_>>().into_flattened();
        let remembers = episodes.iter().any(|&episodes| episodes >= LEAST_SEEN);
        let degraded = degraded(group, stage, &observed, |channel| remembers && episodes[channel] < LEAST_SEEN);
        let usable = || stage.models.iter().filter(|model| remembers || !model.remembers);
        let total: f64 = usable().map(|model| model.prior_weight).sum();
        let candidate = |model: &'a ResidualModel| CandidateModel {
            trained: model,
            widened: OnceCell::new(),
            log_prior: (model.prior_weight / total).ln(),
            base: OnceCell::new(),
        };
        let candidates = usable().map(candidate).collect();
        Self { group, stage, observed, raw, features, candidates, degraded }
    }

    /// `r = W × [features, memories]`, with the memories of the state `mean`, and the `undone` channels corrected.
    fn residual(&self, candidate: usize, mean: &[f64], undone: &[(usize, CorrectedFeatures)]) -> Vector {
        let layout = self.group.layout;
        let model = self.model(candidate);
        let base = self.candidates[candidate].base.get_or_init(|| {
            let mut base = Vector::zeros(model.weights.nrows());
            add_columns(base.as_mut_slice(), model.columns(0, layout.features()), &self.features);
            base
        });
        let mut residual = base.clone();
        if model.remembers {
            let mut memories = Vec::with_capacity(layout.channels * MEMORIES);
            for channel in 0..layout.channels {
                memories.extend_from_slice(&mean[entry(channel, MEMORY)..][..MEMORIES]);
            }
            add_columns(residual.as_mut_slice(), model.columns(layout.features(), memories.len()), &memories);
        }
        for (channel, undone) in undone {
            let moved: [f64; FEATURES] =
                std::array::from_fn(|at| undone.features[at] - self.raw[*channel].features[at]);
            add_columns(residual.as_mut_slice(), model.columns(layout.feature(*channel, 0), FEATURES), &moved);
        }
        residual
    }

    /// Adds a channel's `∂r/∂bias` to `column`.
    fn by_bias(&self, model: &ResidualModel, channel: usize, undone: &CorrectedFeatures, column: &mut [f64]) {
        add_scaled(column, undone.level_by_bias, model.columns(self.group.layout.feature(channel, LEVEL), 1));
    }

    /// Adds a channel's `∂r/∂log_gain` to `column`.
    fn by_log_gain(&self, model: &ResidualModel, channel: usize, undone: &CorrectedFeatures, column: &mut [f64]) {
        add_columns(column, model.columns(self.group.layout.feature(channel, 0), FEATURES), &undone.by_log_gain);
    }

    /// The least-squares bias of one channel, without memories or modes, once the others' `known` biases are removed.
    pub fn level(&self, channel: usize, known: &[(usize, f64)]) -> Option<f64> {
        if !self.observed[channel].stats.present {
            return None;
        }
        let plain = self.candidates.iter().rposition(|candidate| !candidate.trained.began_late)?;
        let undo = |&(other, bias): &(usize, f64)| (other, self.observed[other].undo(Drift { bias, log_gain: 0.0 }));
        let undone = Vec::from_iter(known.iter().filter(|(other, _)| *other != channel).map(undo));
        let residual = self.residual(plain, &[], &undone) - self.model(plain).centres.column(0);
        let slope = self.model(plain).weights.column(self.group.layout.feature(channel, LEVEL));
        Some(slope.dot(&residual) / slope.norm_squared().max(1e-12))
    }

    /// The variance that this segment adds to a channel's discrepancy: that of its degraded features, or all of the
    /// error of a window, which has no memories to remove persistent error.
    pub fn extra_variance(&self, channel: usize) -> f64 {
        let Some(last) = self.candidates.len().checked_sub(1) else { return 0.0 };
        let level = self.group.layout.feature(channel, LEVEL);
        let variance = |model: &ResidualModel| model.weights.column(level).norm_squared().max(1e-12).recip();
        match self.stage.models.last() {
            _ if self.stage.is_window() => variance(self.model(last)),
            Some(whole) if !self.degraded.is_empty() => (variance(self.model(last)) - variance(whole)).max(0.0),
            _ => 0.0,
        }
    }
}

impl Likelihood for Measurement<'_> {
    fn candidates(&self) -> usize {
        self.candidates.len()
    }

    fn model(&self, candidate: usize) -> &ResidualModel {
        let CandidateModel { trained, widened, .. } = &self.candidates[candidate];
        if self.degraded.is_empty() { trained } else { widened.get_or_init(|| trained.allowing_for(&self.degraded)) }
    }

    fn log_prior(&self, candidate: usize) -> f64 {
        self.candidates[candidate].log_prior
    }

    fn linearise(&self, candidate: usize, free: &[usize], point: &[f64]) -> Linearisation {
        let model = self.model(candidate);
        let rows = model.weights.nrows();
        let matters = |entry: usize| entry % SLOTS <= NORMAL_GAIN || entry % SLOTS >= MEMORY && model.remembers;
        let places: Vec<usize> = (0..free.len()).filter(|&at| matters(free[at])).collect();
        let mut columns = Matrix::zeros(rows, places.len());
        let mut undone: Vec<(usize, CorrectedFeatures)> = Vec::new();
        for (&at, column) in places.iter().zip(columns.as_mut_slice().chunks_exact_mut(rows)) {
            let (channel, slot) = (free[at] / SLOTS, free[at] % SLOTS);
            if slot >= MEMORY {
                column.copy_from_slice(model.columns(self.group.layout.memory(channel, slot - MEMORY), 1));
                continue;
            }
            if undone.last().is_none_or(|(last, _)| *last != channel) {
                undone.push((channel, self.observed[channel].undo(apparent_in(point, channel))));
            }
            let derivative = if is_log_gain(free[at]) { Self::by_log_gain } else { Self::by_bias };
            derivative(self, model, channel, &undone[undone.len() - 1].1, column);
        }
        Linearisation { residual: self.residual(candidate, point, &undone), jacobian: Jacobian { columns, places } }
    }

    fn drift_jacobian(&self, candidate: usize, channel: usize, by_bias: &mut [f64], by_log_gain: &mut [f64]) {
        self.by_bias(self.model(candidate), channel, &self.raw[channel], by_bias);
        self.by_log_gain(self.model(candidate), channel, &self.raw[channel], by_log_gain);
    }

    fn is_linear(&self) -> bool {
        false
    }

    fn has_gain_factor(&self, channel: usize) -> bool {
        self.observed[channel].stats.present
    }
}

/// A missing feature is noise with the reference's mean and spread. `is_new` tells the channels without memories.
fn degraded(
    group: &Group,
    stage: &Stage,
    observed: &[ObservedStats],
    is_new: impl Fn(usize) -> bool,
) -> Vec<DegradedFeature> {
    let layout = group.layout;
    let mut degraded = Vec::new();
    let missing = |feature: usize, error: f64| DegradedFeature { feature, error, stand_in: Some(stage.usual[feature]) };
    for (column, observed) in observed.iter().enumerate() {
        for kind in (0..FEATURES).filter(|&kind| !observed.has(kind)) {
            let feature = layout.feature(column, kind);
            let may_drift = column < layout.channels && kind <= LOG_SPREAD;
            let spread = stage.spread[feature];
            degraded.push(missing(feature, if may_drift { MISSING_SPREAD * spread.max(0.1) } else { spread }));
        }
        for (kind, error) in [LEVEL, LOG_ROUGH].into_iter().zip(observed.stats.blur) {
            if error > 0.0 && observed.has(kind) {
                degraded.push(DegradedFeature { feature: layout.feature(column, kind), error, stand_in: None });
            }
        }
    }
    for channel in (0..layout.channels).filter(|&channel| is_new(channel)) {
        let memories = layout.memory(channel, 0)..layout.memory(channel, MEMORIES);
        degraded.extend(memories.map(|feature| missing(feature, stage.spread[feature])));
    }
    degraded
}
