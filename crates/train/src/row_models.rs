//! The two parts of a group's model that are fitted on rows and not on episodes: the hint and the jump test.

use crate::replay::{BlockChanges, EpisodeSummary};
use undrift_core::numeric::Matrix;
use undrift_core::numeric::kernels::{Whitener, gram};
use undrift_core::observation::features::{FeatureLayout, LEVEL, TREND};
use undrift_core::observation::jumps::{JumpTest, held};
use undrift_core::observation::summary::LAGS;

/// More rows than this add nothing to a regression of a hundred weights.
const MOST_ROWS: usize = 40_000;
/// A jump must score this many times the reference's highest score, and at least this many standard errors. The margins
/// are wide because the test runs every few rows, and real steps have heavy tails.
const JUMP_MARGIN: f64 = 3.0;
const LEAST_JUMP_SCORE: f64 = 6.0;
/// The least standard deviation of a change between blocks, in sigmas.
const FINEST_CHANGE: f64 = 0.03;

/// Regresses each channel's value on the last steps of all channels and the last values of the inputs. A bias does not
/// show in steps, so it does not show in this prediction, the hint. The hint's mean over a segment is linear in the
/// features, and those weights are returned.
pub fn fit_hint(episodes: &[&EpisodeSummary], columns: &[usize], layout: FeatureLayout, width: usize) -> Matrix {
    let rows: usize = episodes.iter().map(|episode| episode.screened.len() / width).sum();
    let size = LAGS * layout.columns + 1;
    let mut table = Vec::new();
    let every_row =
        episodes.iter().flat_map(|episode| (0..episode.screened.len() / width).map(move |row| (episode, row)));
    // An odd stride does not lock on to the usual episode lengths.
    for (episode, row) in every_row.step_by((rows / MOST_ROWS) | 1) {
        let at = |back: usize, place: usize| episode.screened[row.saturating_sub(back) * width + columns[place]];
        let start = table.len();
        let term =
            |lag, place| if place < layout.channels { at(lag, place) - at(lag + 1, place) } else { at(lag, place) };
        for place in 0..layout.columns {
            table.extend((0..LAGS).map(|lag| term(lag, place)));
        }
        table.push(1.0);
        table.extend((0..layout.channels).map(|place| at(0, place)));
        table[start..].iter_mut().filter(|value| value.is_nan()).for_each(|value| *value = 0.0);
    }
    let table = Matrix::from_vec(size + layout.channels, table.len() / (size + layout.channels), table);
    let products = &table * table.transpose();
    let mut information = products.view((0, 0), (size, size)).into_owned();
    (0..size).for_each(|k| information[(k, k)] = 1.001 * information[(k, k)] + 1e-9);
    let weights = Whitener::new(information).precision() * products.view((0, size), (size, layout.channels));

    let mut hint = Matrix::zeros(layout.channels, layout.features());
    for (place, lag) in (0..layout.columns).flat_map(|place| (0..LAGS).map(move |lag| (place, lag))) {
        let mut add = |feature: usize, sign: f64| {
            hint.column_mut(layout.feature(place, feature)).axpy(
                sign,
                &weights.row(place * LAGS + lag).transpose(),
                1.0,
            )
        };
        if place < layout.channels {
            add(TREND + lag, 1.0);
        } else {
            // The mean of a lagged input lacks the last rows, and has the first in their place.
            add(LEVEL, 1.0);
            (0..lag).for_each(|skipped| add(TREND + skipped, -1.0));
        }
    }
    hint
}

/// Fits the precision of healthy changes between block means, and each channel's limit on its score. `None` if the
/// reference has too few blocks of this size.
pub fn fit_jump_test(
    episodes: &[&EpisodeSummary],
    size: usize,
    columns: &[usize],
    channels: usize,
) -> Option<JumpTest> {
    let pick = |change: &[f64], at: usize| if change[columns[at]].is_nan() { 0.0 } else { change[columns[at]] };
    let pairs = Vec::from_iter(episodes.iter().flat_map(|episode| &episode.changes[size]));
    if pairs.len() < 5 * columns.len().max(20) {
        return None;
    }
    let changes = Matrix::from_fn(pairs.len(), columns.len(), |row, at| pick(&pairs[row].now, at));
    let floor = Matrix::identity(columns.len(), columns.len()) * FINEST_CHANGE.powi(2);
    let mut test = JumpTest {
        precision: Whitener::new(gram(&changes) / pairs.len() as f64 + floor).precision(),
        limits: vec![LEAST_JUMP_SCORE; channels],
    };
    for BlockChanges { now, before } in pairs {
        let [now, before] = [now, before].map(|change| test.scores((0..columns.len()).map(|at| pick(change, at))));
        for (limit, (now, before)) in test.limits.iter_mut().zip(now.iter().zip(&before)) {
            *limit = limit.max(JUMP_MARGIN * held(*now, *before));
        }
    }
    Some(test)
}
