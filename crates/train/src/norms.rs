//! Measures each column by itself: its mean and sigma, its usual steps, and the limits for spikes and stuck values.

use crate::replay::{ReferenceEpisode, values_of};
use undrift_core::model::roles::Roles;
use undrift_core::numeric::{Moments, quantile};
use undrift_core::observation::norms::{ColumnNorms, NO_DROP_OUT, Pace};

/// Steps beyond this quantile, times the margin, are spikes. The reference may hold a few.
const STEP_QUANTILE: f64 = 0.9995;
const MARGIN: f64 = 1.5;
/// In sigmas: no smaller step, and no smaller distance from the mean, is a spike.
const LEAST_STEP_LIMIT: f64 = 0.5;
const LEAST_REACH: f64 = 4.0;
/// The floor under a logarithm, as a share of the typical size.
const FLOOR_SHARE: f64 = 0.1;
/// Steps are comparable if their duration is within this factor of the reference's usual range.
const PACE_MARGIN: f64 = 1.3;

/// `moments` are each column's, over the whole reference.
pub fn measure(episodes: &[ReferenceEpisode<'_>], moments: &[Moments], roles: &Roles) -> ColumnNorms {
    let mut norms = ColumnNorms { pace: pace(episodes), ..ColumnNorms::default() };
    for (column, moments) in moments.iter().enumerate() {
        let sigma = if moments.std_dev() > 0.0 { moments.std_dev() } else { 1.0 };
        let (mut steps, mut sizes, mut gaps, mut spreads) = (Vec::new(), Vec::new(), Vec::new(), Moments::default());
        let mut last = f64::NAN;
        let mut flat = 0.0;
        let mut longest_flat = 0f64;
        for episode in episodes {
            let mut last_row = None;
            let mut within = Moments::default();
            let values = episode.rows().map(|row| (row[column] - moments.mean) / sigma);
            for (row, value) in values.enumerate().filter(|(_, value)| value.is_finite()) {
                if let Some(before) = last_row {
                    steps.push((value - last).abs());
                    gaps.push((row - before - 1) as f64);
                }
                flat = if value == last && (episode.follows || last_row.is_some()) { flat + 1.0 } else { 0.0 };
                (last, last_row, longest_flat) = (value, Some(row), longest_flat.max(flat));
                sizes.push(value.abs());
                within.add(value);
            }
            spreads.add(within.std_dev());
        }
        let mean_step = steps.iter().sum::<f64>() / steps.len().max(1) as f64;
        let extreme = |values: &mut [f64]| MARGIN * quantile(values, STEP_QUANTILE).unwrap_or(0.0);
        let step_limit = extreme(&mut steps).max(LEAST_STEP_LIMIT);
        norms.mean.push(moments.mean);
        norms.sigma.push(sigma);
        let squares = steps.iter().map(|step| step.min(step_limit).powi(2));
        norms.step.push((squares.sum::<f64>() / steps.len().max(1) as f64).sqrt());
        norms.step_limit.push(step_limit);
        norms.reach.push(extreme(&mut sizes).max(LEAST_REACH).max(step_limit));
        norms.flat_limit.push(MARGIN * longest_flat + 2.0);
        norms.usual_gap.push(quantile(&mut gaps, 0.95).unwrap_or(0.0));
        norms.rough_floor.push(FLOOR_SHARE * mean_step + 1e-9);
        norms.spread_floor.push(FLOOR_SHARE * spreads.mean + 1e-9);
    }
    let is_never_zero = |&column: &usize| {
        values_of(episodes, column).filter(|value| value.is_finite()).all(|value| value * moments[column].mean > 0.0)
    };
    norms.drop_out = vec![NO_DROP_OUT; moments.len()];
    roles.sensors().filter(is_never_zero).for_each(|column| norms.drop_out[column] = 0.0);
    norms
}

fn pace(episodes: &[ReferenceEpisode<'_>]) -> Pace {
    let mut steps: Vec<f64> =
        episodes.iter().flat_map(|episode| episode.seconds.windows(2).map(|pair| pair[1] - pair[0])).collect();
    let mut at = |share: f64| quantile(&mut steps, share).unwrap_or(0.0);
    Pace { typical: at(0.5), shortest: at(0.02) / PACE_MARGIN, longest: at(0.98) * PACE_MARGIN }
}
