//! Fits everything that is believed about one group of channels.

use rayon::prelude::*;

use crate::design::DeclaredChannels;
use crate::replay::{EpisodeSummary, StageLengths};
use crate::residuals::{Fitter, StageSamples, in_runs};
use crate::{row_models, scatter};
use undrift_core::calibration::{Drift, FRESH_SIZE};
use undrift_core::numeric::kernels::{Whitener, gram};
use undrift_core::numeric::{Matrix, Vector, stable_hash};
use undrift_core::observation::discrepancy::{Discrepancy, LEAST_BAR};
use undrift_core::observation::features::{
    FeatureLayout, LEAST_SEEN, LEVEL, LOG_ROUGH, LOG_SPREAD, MEMORIES, ObservedStats, USUAL_ROUGH, VIEWS, memorable,
    memory_rates,
};
use undrift_core::observation::norms::ColumnNorms;
use undrift_core::observation::residual::ResidualModel;
use undrift_core::observation::summary::SummaryStats;
use undrift_core::observation::{Group, Stage};

/// Model error counts as lasting if it survives averaging over this many episodes.
const SPELL: usize = 8;

/// Few spells cannot fill a covariance, so this share of what independent episodes would give is
/// added to it.
const SINGLE_SHARE: f64 = 0.5;

/// Padding makes a posterior's variance about a quarter too large, as measured on known drift.
const UNPADDED: f64 = 0.8;

/// The chance that an episode's first rows were not logged.
const LATE_START: f64 = 0.02;

/// Which columns make a group.
pub struct GroupColumns {
    /// The channels, then the inputs.
    pub columns: Vec<usize>,
    pub free_gain: Vec<bool>,
    pub declared: DeclaredChannels,
}

pub fn fit(episodes: &[&EpisodeSummary], members: &GroupColumns, norms: &ColumnNorms, lengths: &StageLengths) -> Group {
    let GroupColumns { columns, free_gain, declared } = members;
    let layout = FeatureLayout { channels: free_gain.len(), columns: columns.len() };
    let hint = row_models::fit_hint(episodes, columns, layout, norms.mean.len());
    let fitter = Fitter { layout, hint: &hint, declared };
    let views = |shapes: &[SummaryStats]| views(shapes, columns, norms);
    let whole = lengths.openings.last().map_or(1.0, |&length| length as f64);
    let memories = memories(episodes, layout, &hint, |episode| {
        let reached = episode.openings.len() - 1;
        (views(&episode.openings[reached]), lengths.openings[reached] as f64 / whole)
    });
    let forgetful = vec![0.0; layout.channels * MEMORIES];
    let table = |stage: usize, opening: bool| {
        let rows = episodes.iter().zip(&memories).filter_map(|(episode, memory)| {
            let shapes = if opening { episode.openings.get(stage) } else { episode.windows.get(stage) }?;
            let memory = memory.as_ref().filter(|_| opening);
            Some(([views(shapes), memory.unwrap_or(&forgetful).clone()].concat(), memory.is_some()))
        });
        complete(rows.collect(), layout)
    };
    let mut openings: Vec<Stage> = (0..lengths.openings.len())
        .into_par_iter()
        .map(|stage| fitter.stage(&table(stage, true), lengths.openings[stage] as f64 / whole))
        .collect();
    let mut windows: Vec<Stage> =
        (0..lengths.windows.len()).into_par_iter().map(|stage| fitter.stage(&table(stage, false), 0.0)).collect();
    share_transients(&mut openings, &lengths.openings);
    share_transients(&mut windows, &lengths.windows);
    let last = lengths.openings.len() - 1;
    for (opening, window) in openings[..last].iter_mut().zip(&windows) {
        let late = |plain: &ResidualModel| ResidualModel { chance: LATE_START, began_late: true, ..plain.clone() };
        opening.relations.extend(window.relations.last().map(late));
    }
    let whole_episodes: Vec<&EpisodeSummary> =
        episodes.iter().copied().filter(|episode| episode.openings.len() > last).collect();
    let discrepancy = discrepancy(&fitter, &table(last, true), &whole_episodes, &openings[last]);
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
        tuning: Default::default(),
    }
}

/// Oddities are too rare for each stage to meet its own, so the stages pool them. One that shows
/// over a long segment shows as much over a short one; the other way round, it is diluted.
fn share_transients(stages: &mut [Stage], lengths: &[usize]) {
    let found: Vec<Vec<Drift>> = stages.iter().map(|stage| stage.transient.clone()).collect();
    for (stage, &length) in stages.iter_mut().zip(lengths) {
        for (sizes, &found_at) in found.iter().zip(lengths) {
            let dilution = (found_at as f64 / length as f64).min(1.0);
            for (own, size) in stage.transient.iter_mut().zip(sizes) {
                *own = Drift {
                    bias: own.bias.max(dilution * size.bias),
                    log_gain: own.log_gain.max(dilution * size.log_gain),
                };
            }
        }
    }
}

/// NaN where a view is missing.
pub fn views(shapes: &[SummaryStats], columns: &[usize], norms: &ColumnNorms) -> Vec<f64> {
    let of_column = |&column: &usize| {
        let observed = ObservedStats::new(shapes, norms, column);
        let views = observed.undo(Drift::NONE).views;
        (0..VIEWS).map(move |view| if observed.has(view) { views[view] } else { f64::NAN })
    };
    columns.iter().flat_map(of_column).collect()
}

/// What a healthy device would remember at the start of each episode, if anything.
fn memories(
    episodes: &[&EpisodeSummary],
    layout: FeatureLayout,
    hint: &Matrix,
    ending: impl Fn(&EpisodeSummary) -> (Vec<f64>, f64),
) -> Vec<Option<Vec<f64>>> {
    let (mut held, mut seen) = (vec![0.0; layout.channels * MEMORIES], vec![0.0; layout.channels]);
    let mut remembered = Vec::new();
    for episode in episodes {
        if !episode.follows {
            seen.fill(0.0);
        }
        let known = |at: usize| if seen[at / MEMORIES] >= LEAST_SEEN { held[at] } else { f64::NAN };
        remembered.push(seen.iter().any(|&seen| seen >= LEAST_SEEN).then(|| (0..held.len()).map(known).collect()));
        let (views, share) = ending(episode);
        let hints =
            hint * Vector::from_iterator(views.len(), views.iter().map(|view| if view.is_nan() { 0.0 } else { *view }));
        for channel in (0..layout.channels).filter(|&channel| !views[layout.view(channel, LEVEL)].is_nan()) {
            let (rates, targets) =
                (memory_rates(seen[channel], share), memorable(&views[channel * VIEWS..], hints[channel]));
            for memory in (0..MEMORIES)
                .filter(|&memory| memory != USUAL_ROUGH || !views[layout.view(channel, LOG_ROUGH)].is_nan())
            {
                held[channel * MEMORIES + memory] +=
                    rates[memory] * (targets[memory] - held[channel * MEMORIES + memory]);
            }
            seen[channel] += share;
        }
    }
    remembered
}

/// Fills each hole from another segment. That keeps a feature's spread and weakens its relations,
/// so holes make the belief more cautious and never less.
pub fn complete(rows: Vec<(Vec<f64>, bool)>, layout: FeatureLayout) -> StageSamples {
    let mut features = Matrix::from_fn(rows.len(), layout.size(), |row, feature| rows[row].0[feature]);
    for (feature, mut column) in features.column_iter_mut().enumerate() {
        let donors: Vec<f64> = column.iter().copied().filter(|value| !value.is_nan()).collect();
        for (row, value) in column.iter_mut().enumerate().filter(|(_, value)| value.is_nan()) {
            let draw = stable_hash(&(row as u64).to_le_bytes(), (feature / VIEWS) as u64) as usize;
            *value = donors.get(draw % donors.len().max(1)).copied().unwrap_or(0.0);
        }
    }
    StageSamples { features, remembering: (0..rows.len()).filter(|&row| rows[row].1).collect() }
}

/// Measures the error that lasts, on held-out devices and on held-out spans of time.
fn discrepancy(fitter: &Fitter<'_>, table: &StageSamples, episodes: &[&EpisodeSummary], stage: &Stage) -> Discrepancy {
    let (count, channels) = (episodes.len(), fitter.layout.channels);
    let mut by_time: Vec<usize> = (0..count).collect();
    by_time.sort_by(|&a, &b| episodes[a].began.total_cmp(&episodes[b].began));
    let (device_folds, mut time_folds) = (in_runs(count), vec![0; count]);
    by_time.iter().zip(&device_folds).for_each(|(&row, &fold)| time_folds[row] = fold);
    let mut covariance = Matrix::zeros(2 * channels, 2 * channels);
    let (mut persistence, mut weights) = (0.0, Matrix::zeros(0, 0));
    for folds in [device_folds, time_folds] {
        let (linear, errors) = fitter.validated(&table.features, &folds, false, false);
        let each = scatter::fit(&errors, &fitter.floors(), scatter::WHOLE).matrix;
        let spell = |first: usize| {
            let length = (first..count.min(first + SPELL))
                .take_while(|&row| episodes[row].device == episodes[first].device)
                .count();
            errors.rows(first, length).row_sum() / length as f64
        };
        let starts = (0..count).filter(|&row| {
            row == 0
                || episodes[row - 1].device != episodes[row].device
                || episodes.get(row + SPELL - 1).is_some_and(|last| last.device == episodes[row].device)
        });
        let spells = Matrix::from_rows(&starts.map(spell).collect::<Vec<_>>());
        covariance += 0.5 * (gram(&spells) / spells.nrows() as f64 + SINGLE_SHARE * &each / SPELL as f64);
        let levels = errors.columns(0, channels);
        let pulls = levels * Whitener::new(each.view((0, 0), (channels, channels)).into_owned()).precision();
        persistence += 0.5 * (pulls.rows(1, count - 1).dot(&levels.rows(0, count - 1)) / pulls.dot(&levels)).max(0.0);
        weights = linear.weights;
    }
    // How the errors move with each channel's bias and log gain, at the reference's mean.
    let by_drift = |weights: &Matrix, k: usize| {
        let column = |view: usize| weights.column(fitter.layout.view(k % channels, view));
        if k < channels { column(LEVEL).into_owned() } else { column(LOG_ROUGH) + column(LOG_SPREAD) }
    };
    let slope = Matrix::from_columns(&(0..2 * channels).map(|k| by_drift(&weights, k)).collect::<Vec<_>>());
    let plain = stage.relations.iter().find(|relation| relation.centres.ncols() == 1);
    let error = |k: usize| plain.map_or(f64::MAX, |relation| by_drift(&relation.weights, k).norm().recip());
    let precision = gram(&(Whitener::new(covariance).inverse_root * slope));
    Discrepancy {
        together: together(&precision),
        precision,
        one_episode: (0..channels)
            .map(|channel| Drift { bias: error(channel), log_gain: error(channels + channel) })
            .collect(),
        // Errors that persist leave the reference fewer independent spells than it seems to have.
        bar: LEAST_BAR * ((1.0 + persistence) / (1.0 - persistence).max(0.02)).sqrt(),
    }
}

/// The variance that a lasting error of this precision leaves in each channel's drift when all are off.
pub fn together(precision: &Matrix) -> Vec<Drift> {
    let channels = precision.nrows() / 2;
    let fresh =
        Vector::from_fn(2 * channels, |k, _| if k < channels { FRESH_SIZE.bias } else { FRESH_SIZE.log_gain }.powi(-2));
    // An estimate follows the error only as far as the evidence outweighs the prior.
    let posterior = Whitener::new(precision + Matrix::from_diagonal(&fresh)).precision();
    let variances = (&posterior * precision * &posterior).diagonal();
    (0..channels).map(|channel| Drift { bias: variances[channel], log_gain: variances[channels + channel] }).collect()
}
