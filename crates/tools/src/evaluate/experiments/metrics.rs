//! The experiments' results: the papers' metrics, each with its standard error.
//!
//! A device's episodes depend on one another, so errors come from leaving out one device at a time.

use serde::Serialize;

use super::plan::ResultTable;
use super::rollout::{DISCOUNT, Rollout};
use undrift_core::numeric::Moments;

/// CVaR is the mean of the episodes' worst errors above this quantile.
pub const TAIL: f64 = 0.95;

/// Each device's episodes.
pub type Runs = Vec<Vec<Rollout>>;

#[derive(Serialize)]
pub struct ResultRow {
    pub plant: &'static str,
    pub table: ResultTable,
    pub method: &'static str,
    pub variant: &'static str,
    #[serde(flatten)]
    pub metrics: ExperimentMetrics,
}

#[derive(Serialize)]
pub struct Experiments {
    pub seed: u64,
    pub devices: u64,
    /// The episodes of each device.
    pub episodes: usize,
    pub rows: Vec<ResultRow>,
    pub files: Vec<String>,
    /// The tables, in Markdown.
    #[serde(skip)]
    pub page: String,
}

#[derive(Clone, Copy, Serialize)]
pub struct Metric {
    pub value: f64,
    pub standard_error: f64,
}

#[derive(Clone, Serialize)]
pub struct ExperimentMetrics {
    /// The state's error, in sigmas: the mean over rows, each episode's worst, and the discounted mean.
    pub mean_error: Metric,
    pub worst_error: Metric,
    pub discounted_error: Metric,
    pub cvar: Metric,
    #[serde(rename = "return")]
    pub total: Metric,
    /// `(return − return without correction) / (oracle's return − return without correction)`.
    pub recovered: Metric,
    /// The discounted return that is lost against the oracle, and the papers' bound on it.
    pub gap: Metric,
    pub bound: f64,
    pub coverage: Option<Metric>,
    /// The mean error at each row of an episode.
    #[serde(skip)]
    pub curve: Vec<f64>,
}

fn mean(values: impl Iterator<Item = f64>) -> f64 {
    values.collect::<Moments>().mean
}

fn worst(rollout: &Rollout) -> f64 {
    rollout.errors.iter().copied().fold(0.0, f64::max)
}

fn cvar(mut values: Vec<f64>) -> f64 {
    values.sort_by(|a, b| b.total_cmp(a));
    mean(values.iter().copied().take((((1.0 - TAIL) * values.len() as f64).round() as usize).max(1)))
}

/// The jackknife's standard error. `of` is given the device to leave out, if any.
fn jackknife(devices: usize, of: impl Fn(Option<usize>) -> f64) -> Metric {
    let each: Moments = (0..devices).map(|device| of(Some(device))).collect();
    Metric { value: of(None), standard_error: each.std_dev() * (devices as f64 - 1.0).sqrt() }
}

fn values(runs: &Runs, left_out: Option<usize>, of: impl Fn(&Rollout) -> f64) -> impl Iterator<Item = f64> {
    let kept = runs.iter().enumerate().filter(move |(device, _)| Some(*device) != left_out);
    kept.flat_map(|(_, episodes)| episodes).map(of)
}

impl ExperimentMetrics {
    pub fn new(runs: &Runs, none: &Runs, oracle: &Runs, bound_factor: f64) -> Self {
        let average = |of: &dyn Fn(&Rollout) -> f64| jackknife(runs.len(), |left_out| mean(values(runs, left_out, of)));
        let total = |runs: &Runs, left_out| mean(values(runs, left_out, |rollout| rollout.total));
        let discounted = |runs: &Runs, left_out| mean(values(runs, left_out, |rollout| rollout.discounted));
        let curve: Vec<f64> =
            (0..runs[0][0].errors.len()).map(|row| mean(values(runs, None, |rollout| rollout.errors[row]))).collect();
        Self {
            mean_error: average(&|rollout| mean(rollout.errors.iter().copied())),
            worst_error: average(&worst),
            discounted_error: average(&|rollout| {
                rollout.errors.iter().rfold(0.0, |later, error| (1.0 - DISCOUNT) * error + DISCOUNT * later)
            }),
            cvar: jackknife(runs.len(), |left_out| cvar(values(runs, left_out, worst).collect())),
            total: average(&|rollout| rollout.total),
            recovered: jackknife(runs.len(), |out| {
                (total(runs, out) - total(none, out)) / (total(oracle, out) - total(none, out))
            }),
            gap: jackknife(runs.len(), |left_out| discounted(oracle, left_out) - discounted(runs, left_out)),
            bound: bound_factor * curve.iter().copied().fold(0.0, f64::max),
            coverage: runs[0][0].covered.map(|_| average(&|rollout| rollout.covered.unwrap_or(0.0))),
            curve,
        }
    }
}

pub fn without_repeats<T: PartialEq>(all: impl Iterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for one in all {
        if !kept.contains(&one) {
            kept.push(one);
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_jackknife_of_a_mean_is_its_standard_error_and_cvar_is_the_mean_of_the_tail() {
        let values = [1.0, 2.0, 4.0, 9.0];
        let metric = jackknife(4, |out| mean((0..4).filter(|&at| Some(at) != out).map(|at| values[at])));
        assert!(
            (metric.value - 4.0).abs() < 1e-12 && (metric.standard_error - (38.0f64 / 3.0 / 4.0).sqrt()).abs() < 1e-12
        );
        assert_eq!(cvar((1..=100).map(f64::from).collect()), 98.0);
    }
}
