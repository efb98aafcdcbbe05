//! Fits the observation model of one group of channels: the residual models of each stage, the discrepancy, and the
//! jump tests.

use rayon::prelude::*;

use crate::design::DeclaredChannels;
use crate::replay::{EpisodeSummary, StageLengths};
use crate::residuals::{Candidate, Fitter, StageSamples, in_runs};
use crate::{row_models, scatter};
use undrift_core::calibration::{Drift, FRESH_SIZE};
use undrift_core::numeric::kernels::{Whitener, gram};
use undrift_core::numeric::{Matrix, Vector, stable_hash};
use undrift_core::observation::discrepancy::{Discrepancy, LEAST_BAR};
use undrift_core::observation::features::{
    FEATURES, FeatureLayout, LEAST_SEEN, LEVEL, LOG_ROUGH, LOG_SPREAD, MEMORIES, ObservedStats, USUAL_ROUGH,
    memory_rates, memory_targets,
};
use undrift_core::observation::norms::ColumnNorms;
use undrift_core::observation::residual::ResidualModel;
use undrift_core::observation::summary::SummaryStats;
use undrift_core::observation::{Group, Stage};

/// Model error counts as lasting if it survives averaging over a run of this many episodes.
const RUN: usize = 8;
/// Few runs give a singular covariance, so this share of what independent episodes would give is added to it.
const SINGLE_SHARE: f64 = 0.5;
/// The safety margins make a posterior's variance a quarter too large, as measured on known drift. This undoes that.
const UNPADDED: f64 = 0.8;
/// The probability that an episode's first rows were not logged.
const LATE_START: f64 = 0.02;

/// The columns of one group, and what is declared about its channels.
pub struct GroupColumns {
    /// The channels, then the inputs.
    pub columns: Vec<usize>,
    pub free_gain: Vec<bool>,
    pub declared: DeclaredChannels,
}

impl GroupColumns {
    pub fn channels(&self) -> &[usize] {
        &self.columns[..self.free_gain.len()]
    }
}

pub fn fit(episodes: &[&EpisodeSummary], members: &GroupColumns, norms: &ColumnNorms, lengths: &StageLengths) -> Group {
    let GroupColumns { columns, free_gain, declared } = members;
    let layout = FeatureLayout { channels: free_gain.len(), columns: columns.len() };
    let hint = row_models::fit_hint(episodes, columns, layout, norms.mean.len());
    let fitter = Fitter { layout, hint: &hint, declared };
    let features = |stats: &[SummaryStats]| column_features(stats, columns, norms);
    let whole = lengths.openings.last().map_or(1.0, |&length| length as f64);
    let memories = memories(episodes, layout, &hint, |episode| {
        let reached = episode.openings.len() - 1;
        (features(&episode.openings[reached]), lengths.openings[reached] as f64 / whole)
    });
    let forgetful = vec![0.0; layout.channels * MEMORIES];
    let table = |stage: usize, opening: bool| {
        let rows = episodes.iter().zip(&memories).filter_map(|(episode, memory)| {
            let stats = if opening { episode.openings.get(stage) } else { episode.windows.get(stage) }?;
            let memory = if opening { memory.as_ref() } else { None };
            Some(([features(stats), memory.unwrap_or(&forgetful).clone()].concat(), memory.is_some()))
        });
        let (rows, remembers): (Vec<_>, Vec<bool>) = rows.unzip();
        let remembering = (0..rows.len()).filter(|&row| remembers[row]).collect();
        StageSamples { features: complete(&rows, layout), remembering }
    };
    let opening = |stage: usize| fitter.stage(&table(stage, true), lengths.openings[stage] as f64 / whole);
    let mut openings: Vec<Stage> = (0..lengths.openings.len()).into_par_iter().map(opening).collect();
    let mut windows: Vec<Stage> =
        (0..lengths.windows.len()).into_par_iter().map(|stage| fitter.stage(&table(stage, false), 0.0)).collect();
    share_transients(&mut openings, &lengths.openings);
    share_transients(&mut windows, &lengths.windows);
    let last = lengths.openings.len() - 1;
    for (opening, window) in openings[..last].iter_mut().zip(&windows) {
        let late =
            |plain: &ResidualModel| ResidualModel { prior_weight: LATE_START, began_late: true, ..plain.clone() };
        opening.models.extend(window.models.last().map(late));
    }
    let full = Vec::from_iter(episodes.iter().copied().filter(|episode| episode.openings.len() > last));
    let discrepancy = discrepancy(&fitter, &table(last, true), &full, &openings[last]);
    let jumps = (0..lengths.block_sizes)
        .map_while(|size| row_models::fit_jump_test(episodes, size, columns, layout.channels))
        .collect();
    Group {
        columns: columns.clone(),
        layout,
        free_gain: free_gain.clone(),
        shares_gain: false,
        hint,
        openings,
        windows,
        discrepancy,
        unpadded: UNPADDED,
        jumps,
        nonlinear: None,
        dynamics: None,
        tuning: Default::default(),
    }
}

/// Transients are too rare for each stage to see its own, so the stages pool them. A stage of length `n` takes the
/// largest of `size × min(1, m / n)` over the stages of length `m`: a short transient is diluted in a long segment.
fn share_transients(stages: &mut [Stage], lengths: &[usize]) {
    let found: Vec<Vec<Drift>> = stages.iter().map(|stage| stage.transient.clone()).collect();
    for (stage, &length) in stages.iter_mut().zip(lengths) {
        for (sizes, &found_at) in found.iter().zip(lengths) {
            let dilution = (found_at as f64 / length as f64).min(1.0);
            for (own, size) in stage.transient.iter_mut().zip(sizes) {
                *own = own.zip(*size, |own, size| own.max(dilution * size));
            }
        }
    }
}

/// The features of these columns, end to end; NaN where one is missing.
pub fn column_features(stats: &[SummaryStats], columns: &[usize], norms: &ColumnNorms) -> Vec<f64> {
    let of_column = |&column: &usize| {
        let observed = ObservedStats::new(stats, norms, column);
        let features = observed.undo(Drift::NONE).features;
        (0..FEATURES).map(move |feature| if observed.has(feature) { features[feature] } else { f64::NAN })
    };
    columns.iter().flat_map(of_column).collect()
}

/// A healthy device's memories at the start of each episode, if it has any: `memory += rate × (target − memory)`.
/// `ending` gives an episode's last features, and its length as a share of a whole one.
fn memories(
    episodes: &[&EpisodeSummary],
    layout: FeatureLayout,
    hint: &Matrix,
    ending: impl Fn(&EpisodeSummary) -> (Vec<f64>, f64),
) -> Vec<Option<Vec<f64>>> {
    let mut held = vec![0.0; layout.channels * MEMORIES];
    let mut seen = vec![0.0; layout.channels];
    let mut remembered = Vec::new();
    for episode in episodes {
        if !episode.follows {
            seen.fill(0.0);
        }
        let known = |at: usize| if seen[at / MEMORIES] >= LEAST_SEEN { held[at] } else { f64::NAN };
        remembered.push(seen.iter().any(|&seen| seen >= LEAST_SEEN).then(|| (0..held.len()).map(known).collect()));
        let (features, share) = ending(episode);
        let or_zero = features.iter().map(|&value| if value.is_nan() { 0.0 } else { value });
        let hints = hint * Vector::from_iterator(features.len(), or_zero);
        for channel in (0..layout.channels).filter(|&channel| !features[layout.feature(channel, LEVEL)].is_nan()) {
            let rates = memory_rates(seen[channel], share);
            let targets = memory_targets(&features[channel * FEATURES..], hints[channel]);
            let has_roughness = !features[layout.feature(channel, LOG_ROUGH)].is_nan();
            for memory in (0..MEMORIES).filter(|&memory| memory != USUAL_ROUGH || has_roughness) {
                let held = &mut held[channel * MEMORIES + memory];
                *held += rates[memory] * (targets[memory] - *held);
            }
            seen[channel] += share;
        }
    }
    remembered
}

/// Hot-deck imputation: fills each NaN from another row. That keeps a feature's spread and weakens its correlations, so
/// missing values only make the model more cautious.
pub fn complete(rows: &[Vec<f64>], layout: FeatureLayout) -> Matrix {
    let mut features = Matrix::from_fn(rows.len(), layout.size(), |row, feature| rows[row][feature]);
    for (feature, mut column) in features.column_iter_mut().enumerate() {
        let donors: Vec<f64> = column.iter().copied().filter(|value| !value.is_nan()).collect();
        for (row, value) in column.iter_mut().enumerate().filter(|(_, value)| value.is_nan()) {
            let draw = stable_hash(&(row as u64).to_le_bytes(), (feature / FEATURES) as u64) as usize;
            *value = donors.get(draw % donors.len().max(1)).copied().unwrap_or(0.0);
        }
    }
    features
}

/// Measures the model error that lasts. `C` is the covariance of the held-out residuals' means over runs of episodes,
/// averaged over folds by device and by time. With `J` the residuals' Jacobian in the drift, `precision = Jᵀ C⁻¹ J`.
fn discrepancy(fitter: &Fitter<'_>, table: &StageSamples, episodes: &[&EpisodeSummary], stage: &Stage) -> Discrepancy {
    let count = episodes.len();
    let channels = fitter.layout.channels;
    let mut by_time: Vec<usize> = (0..count).collect();
    by_time.sort_by(|&a, &b| episodes[a].began.total_cmp(&episodes[b].began));
    let device_folds = in_runs(count);
    let mut time_folds = vec![0; count];
    by_time.iter().zip(&device_folds).for_each(|(&row, &fold)| time_folds[row] = fold);
    let mut covariance = Matrix::zeros(2 * channels, 2 * channels);
    let mut persistence = 0.0;
    let mut weights = Matrix::zeros(0, 0);
    for folds in [device_folds, time_folds] {
        let (linear, errors) = fitter.validated(&table.features, &folds, Candidate::PLAIN);
        let each = scatter::fit(&errors, &fitter.floors(), scatter::WHOLE).matrix;
        let run = |first: usize| {
            let rows = first..count.min(first + RUN);
            let length = rows.take_while(|&row| episodes[row].device == episodes[first].device).count();
            errors.rows(first, length).row_sum() / length as f64
        };
        let starts = (0..count).filter(|&row| {
            row == 0
                || episodes[row - 1].device != episodes[row].device
                || episodes.get(row + RUN - 1).is_some_and(|last| last.device == episodes[row].device)
        });
        let runs = Matrix::from_rows(&starts.map(run).collect::<Vec<_>>());
        covariance += 0.5 * (gram(&runs) / runs.nrows() as f64 + SINGLE_SHARE * &each / RUN as f64);
        let levels = errors.columns(0, channels);
        let pulls = levels * Whitener::new(each.view((0, 0), (channels, channels)).into_owned()).precision();
        persistence += 0.5 * (pulls.rows(1, count - 1).dot(&levels.rows(0, count - 1)) / pulls.dot(&levels)).max(0.0);
        weights = linear.weights;
    }
    // The residuals' derivative by each channel's bias and log gain, at the reference's mean.
    let by_drift = |weights: &Matrix, k: usize| {
        let column = |feature: usize| weights.column(fitter.layout.feature(k % channels, feature));
        if k < channels { column(LEVEL).into_owned() } else { column(LOG_ROUGH) + column(LOG_SPREAD) }
    };
    let slope = Matrix::from_columns(&(0..2 * channels).map(|k| by_drift(&weights, k)).collect::<Vec<_>>());
    let plain = stage.models.iter().find(|model| model.centres.ncols() == 1);
    let error = |k: usize| plain.map_or(f64::MAX, |model| by_drift(&model.weights, k).norm().recip());
    let precision = gram(&(Whitener::new(covariance).inverse_root * slope));
    let one_episode = (0..channels).map(|at| Drift { bias: error(at), log_gain: error(channels + at) }).collect();
    // With autocorrelation ρ, the reference has (1 + ρ) / (1 − ρ) times fewer independent runs than it seems to.
    let bar = LEAST_BAR * ((1.0 + persistence) / (1.0 - persistence).max(0.02)).sqrt();
    Discrepancy { together: together(&precision), precision, one_episode, bar }
}

/// The variance of each channel's estimated drift that a lasting error of precision `Λ` causes when all channels drift:
/// `diag(P Λ P)`, where `P = (Λ + prior precision)⁻¹`.
pub fn together(precision: &Matrix) -> Vec<Drift> {
    let channels = precision.nrows() / 2;
    let fresh =
        Vector::from_fn(2 * channels, |k, _| if k < channels { FRESH_SIZE.bias } else { FRESH_SIZE.log_gain }.powi(-2));
    let posterior = Whitener::new(precision + Matrix::from_diagonal(&fresh)).precision();
    let variances = (&posterior * precision * &posterior).diagonal();
    (0..channels).map(|channel| Drift { bias: variances[channel], log_gain: variances[channels + channel] }).collect()
}
