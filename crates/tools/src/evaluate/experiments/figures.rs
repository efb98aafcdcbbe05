//! The papers' figures, each with its standard error.
//!
//! A device's episodes depend on one another, so errors come from leaving out one device at a time.

use serde::Serialize;

use super::rollout::{DISCOUNT, Rollout};
use undrift_core::numeric::Moments;

/// CVaR is the mean of the worst errors above this quantile.
pub const TAIL: f64 = 0.95;

/// Each device's episodes.
pub type Runs = Vec<Vec<Rollout>>;

#[derive(Clone, Copy, Serialize)]
pub struct Metric {
    pub value: f64,
    pub standard_error: f64,
}

#[derive(Clone, Serialize)]
pub struct ExperimentMetrics {
    /// Of the state, in sigmas: the mean over rows, each episode's worst, and the discounted mean.
    pub mean_error: Metric,
    pub worst_error: Metric,
    pub discounted_error: Metric,
    pub cvar: Metric,
    #[serde(rename = "return")]
    pub total: Metric,
    /// The share of the return that drift costs without correction, and that is won back.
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

fn worst(outcome: &Rollout) -> f64 {
    outcome.errors.iter().copied().fold(0.0, f64::max)
}

fn cvar(mut values: Vec<f64>) -> f64 {
    values.sort_by(|a, b| b.total_cmp(a));
    mean(values.iter().copied().take((((1.0 - TAIL) * values.len() as f64).round() as usize).max(1)))
}

/// `of` is given the device to leave out, if any.
fn jackknife(devices: usize, of: impl Fn(Option<usize>) -> f64) -> Metric {
    let each: Moments = (0..devices).map(|device| of(Some(device))).collect();
    Metric { value: of(None), standard_error: each.deviation() * (devices as f64 - 1.0).sqrt() }
}

fn values(runs: &Runs, left_out: Option<usize>, of: impl Fn(&Rollout) -> f64) -> impl Iterator<Item = f64> {
    runs.iter()
        .enumerate()
        .filter(move |(device, _)| Some(*device) != left_out)
        .flat_map(|(_, episodes)| episodes)
        .map(of)
}

impl ExperimentMetrics {
    pub fn new(runs: &Runs, [none, oracle]: [&Runs; 2], bound_factor: f64) -> Self {
        let average = |of: &dyn Fn(&Rollout) -> f64| jackknife(runs.len(), |left_out| mean(values(runs, left_out, of)));
        let total = |runs: &Runs, left_out| mean(values(runs, left_out, |outcome| outcome.total));
        let discounted = |runs: &Runs, left_out| mean(values(runs, left_out, |outcome| outcome.discounted));
        let curve: Vec<f64> =
            (0..runs[0][0].errors.len()).map(|row| mean(values(runs, None, |outcome| outcome.errors[row]))).collect();
        Self {
            mean_error: average(&|outcome| mean(outcome.errors.iter().copied())),
            worst_error: average(&worst),
            discounted_error: average(&|outcome| {
                outcome.errors.iter().rfold(0.0, |later, error| (1.0 - DISCOUNT) * error + DISCOUNT * later)
            }),
            cvar: jackknife(runs.len(), |left_out| cvar(values(runs, left_out, worst).collect())),
            total: average(&|outcome| outcome.total),
            recovered: jackknife(runs.len(), |out| {
                (total(runs, out) - total(none, out)) / (total(oracle, out) - total(none, out))
            }),
            gap: jackknife(runs.len(), |left_out| discounted(oracle, left_out) - discounted(runs, left_out)),
            bound: bound_factor * curve.iter().copied().fold(0.0, f64::max),
            coverage: runs[0][0].covered.map(|_| average(&|outcome| outcome.covered.unwrap_or(0.0))),
            curve,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_jackknife_of_a_mean_is_its_standard_error_and_cvar_is_the_mean_of_the_tail() {
        let values = [1.0, 2.0, 4.0, 9.0];
        let figure = jackknife(4, |out| mean((0..4).filter(|&at| Some(at) != out).map(|at| values[at])));
        assert!(
            (figure.value - 4.0).abs() < 1e-12 && (figure.standard_error - (38.0f64 / 3.0 / 4.0).sqrt()).abs() < 1e-12
        );
        assert_eq!(cvar((1..=100).map(f64::from).collect()), 98.0);
    }
}
