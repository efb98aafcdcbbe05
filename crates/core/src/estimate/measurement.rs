//! A segment's summary, made ready for any number of hypotheses to be weighed against it.

use std::cell::OnceCell;

use super::hypothesis::{MEMORY, entry};
use crate::calibration::Drift;
use crate::numeric::Vector;
use crate::numeric::kernels::{add_columns, add_scaled};
use crate::observation::features::{
    CorrectedFeatures, LEAST_SEEN, LEVEL, LOG_ROUGH, LOG_SPREAD, MEMORIES, ObservedStats, VIEWS,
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
    /// For each of the group's columns: as seen, and with no drift undone.
    pub observed: Vec<ObservedStats>,
    pub raw: Vec<CorrectedFeatures>,
    /// The views of `raw`, one column after another.
    pub views: Vec<f64>,
    pub candidates: Vec<CandidateModel<'a>>,
    /// The features that are missing or blurred.
    flaws: Vec<DegradedFeature>,
}

/// One of the stage's relations. Most looks try only the first, so the rest is worked out when it is needed.
pub struct CandidateModel<'a> {
    pub trained: &'a ResidualModel,
    flawed: OnceCell<ResidualModel>,
    pub log_chance: f64,
    /// The weights times the views as seen.
    base: OnceCell<Vector>,
}

impl<'a> Measurement<'a> {
    /// `seen` is how many episodes' worth of rows each channel's memories rest on.
    pub fn new(group: &'a Group, stage: &'a Stage, norms: &ColumnNorms, shapes: &[SummaryStats], seen: &[f64]) -> Self {
        let observed: Vec<ObservedStats> =
            group.columns.iter().map(|&column| ObservedStats::new(shapes, norms, column)).collect();
        let raw: Vec<CorrectedFeatures> = observed.iter().map(|column| column.undo(Drift::NONE)).collect();
        let views = raw.iter().map(|column| column.views).collect::<Vec<_>>().into_flattened();
        let remembers = seen.iter().any(|&seen| seen >= LEAST_SEEN);
        let flaws = flaws(group, stage, &observed, |channel| remembers && seen[channel] < LEAST_SEEN);
        let usable = || stage.relations.iter().filter(|relation| remembers || !relation.remembers);
        let total: f64 = usable().map(|relation| relation.chance).sum();
        let candidate = |relation: &'a ResidualModel| CandidateModel {
            trained: relation,
            flawed: OnceCell::new(),
            log_chance: (relation.chance / total).ln(),
            base: OnceCell::new(),
        };
        let candidates = usable().map(candidate).collect();
        Self { group, stage, observed, raw, views, candidates, flaws }
    }

    /// A candidate's relation, fitted to what is missing.
    pub fn relation<'b>(&self, candidate: &'b CandidateModel<'_>) -> &'b ResidualModel {
        match self.flaws.is_empty() {
            true => candidate.trained,
            false => candidate.flawed.get_or_init(|| candidate.trained.allowing_for(&self.flaws)),
        }
    }

    /// A candidate's residual, before any centre, given a hypothesis's memories and its corrected channels.
    pub fn residual(
        &self,
        candidate: &CandidateModel<'_>,
        mean: &[f64],
        undone: &[(usize, CorrectedFeatures)],
    ) -> Vector {
        let (layout, relation) = (self.group.layout, self.relation(candidate));
        let base = candidate.base.get_or_init(|| {
            let mut base = Vector::zeros(relation.weights.nrows());
            add_columns(base.as_mut_slice(), relation.columns(0, layout.views()), &self.views);
            base
        });
        let mut residual = base.clone();
        if relation.remembers {
            let mut memories = Vec::with_capacity(layout.channels * MEMORIES);
            (0..layout.channels)
                .for_each(|channel| memories.extend_from_slice(&mean[entry(channel, MEMORY)..][..MEMORIES]));
            add_columns(residual.as_mut_slice(), relation.columns(layout.views(), memories.len()), &memories);
        }
        for (channel, undone) in undone {
            let moved: [f64; VIEWS] = std::array::from_fn(|view| undone.views[view] - self.raw[*channel].views[view]);
            add_columns(residual.as_mut_slice(), relation.columns(layout.view(*channel, 0), VIEWS), &moved);
        }
        residual
    }

    /// Adds how the residual varies with a channel's bias to `slope`.
    pub fn by_bias(&self, relation: &ResidualModel, channel: usize, undone: &CorrectedFeatures, slope: &mut [f64]) {
        add_scaled(slope, undone.level_by_bias, relation.columns(self.group.layout.view(channel, LEVEL), 1));
    }

    /// Adds how the residual varies with a channel's log gain to `slope`.
    pub fn by_log_gain(&self, relation: &ResidualModel, channel: usize, undone: &CorrectedFeatures, slope: &mut [f64]) {
        add_columns(slope, relation.columns(self.group.layout.view(channel, 0), VIEWS), &undone.by_log_gain);
    }

    /// The bias that a channel shows by itself, without memory or modes, once the others have been
    /// relieved of the biases in `known`.
    pub fn level(&self, channel: usize, known: &[(usize, f64)]) -> Option<f64> {
        let plain = self
            .candidates
            .iter()
            .rfind(|candidate| !candidate.trained.began_late)
            .filter(|_| self.observed[channel].shape.present)?;
        let undo = |&(other, bias): &(usize, f64)| (other, self.observed[other].undo(Drift { bias, log_gain: 0.0 }));
        let undone: Vec<(usize, CorrectedFeatures)> =
            known.iter().filter(|(other, _)| *other != channel).map(undo).collect();
        let residual = self.residual(plain, &[], &undone) - self.relation(plain).centres.column(0);
        let slope = self.relation(plain).weights.column(self.group.layout.view(channel, LEVEL));
        Some(slope.dot(&residual) / slope.norm_squared().max(1e-12))
    }

    /// What this measurement adds to the variance of a channel's lasting error: the cost of missing
    /// and blurred features; and all of a window's error, since it has no memory to take out what lasts.
    pub fn blindness(&self, channel: usize) -> f64 {
        let (Some(now), Some(whole)) = (self.candidates.last(), self.stage.relations.last()) else { return 0.0 };
        let level = self.group.layout.view(channel, LEVEL);
        let variance = |relation: &ResidualModel| relation.weights.column(level).norm_squared().max(1e-12).recip();
        match (self.stage.is_window(), !self.flaws.is_empty()) {
            (true, _) => variance(self.relation(now)),
            (false, true) => (variance(self.relation(now)) - variance(whole)).max(0.0),
            (false, false) => 0.0,
        }
    }
}

/// A missing feature is noise with its reference mean and deviation. `unmet` says which channels'
/// memories are missing.
fn flaws(
    group: &Group,
    stage: &Stage,
    observed: &[ObservedStats],
    unmet: impl Fn(usize) -> bool,
) -> Vec<DegradedFeature> {
    let (layout, mut flaws) = (group.layout, Vec::new());
    let missing = |feature: usize, error: f64| DegradedFeature { feature, error, stand_in: Some(stage.usual[feature]) };
    for (column, observed) in observed.iter().enumerate() {
        for view in (0..VIEWS).filter(|&view| !observed.has(view)) {
            let (feature, may_drift) = (layout.view(column, view), column < layout.channels && view <= LOG_SPREAD);
            let spread = stage.spread[feature];
            flaws.push(missing(feature, if may_drift { MISSING_SPREAD * spread.max(0.1) } else { spread }));
        }
        let blurred = [LEVEL, LOG_ROUGH]
            .into_iter()
            .zip(observed.shape.blur)
            .filter(|&(view, error)| error > 0.0 && observed.has(view));
        flaws.extend(blurred.map(|(view, error)| DegradedFeature {
            feature: layout.view(column, view),
            error,
            stand_in: None,
        }));
    }
    for channel in (0..layout.channels).filter(|&channel| unmet(channel)) {
        let memories = layout.memory(channel, 0)..layout.memory(channel, MEMORIES);
        flaws.extend(memories.map(|feature| missing(feature, stage.spread[feature])));
    }
    flaws
}
