//! Runs a plant in closed loop, and records what the papers measure.

use std::ops::RangeInclusive;

use rand::RngExt;
use rand_distr::StandardNormal;

use super::drifts::Forecast;
use crate::simulate::loops::Plant;
use undrift_core::numeric::{Random, Vector, quantile, seeded};
use undrift_core::observation::norms::ColumnNorms;

pub const DISCOUNT: f64 = 0.99;
/// The autoregressive noise on the actions: its largest size in the reference, its size in the field, its coefficient.
pub const REFERENCE_NOISE: f64 = 0.8;
const FIELD_NOISE: f64 = 0.2;
const NOISE_PERSISTENCE: f64 = 0.85;
/// Lipschitz constants are measured by nudges of `NUDGE` sigmas, at `STATES` states, with `ROLLOUTS` rollouts at each.
const NUDGE: f64 = 0.1;
const STATES: u64 = 48;
const ROLLOUTS: u64 = 16;

/// Estimates the state from drifted rows. Rows are the channels and then the last actions, in sigmas.
pub trait StateEstimator {
    /// `truth` is for the oracle alone.
    fn begin(&mut self, forecast: &Forecast, truth: &Vector);

    /// Returns the estimated true values of the channels.
    fn step(&mut self, row: &[f64]) -> Vec<f64>;

    /// Each bias's 90% interval, if it has any.
    fn end(&mut self) -> Vec<RangeInclusive<f64>> {
        Vec::new()
    }
}

pub fn undo(row: &[f64], drift: &Vector) -> Vec<f64> {
    let channels = drift.len() / 2;
    (0..channels).map(|channel| (row[channel] - drift[channel]) * (-drift[channels + channel]).exp()).collect()
}

pub struct Rollout {
    /// At each row, the length of the state's error, in sigmas.
    pub errors: Vec<f64>,
    pub total: f64,
    pub discounted: f64,
    /// The share of the biases that their intervals held.
    pub covered: Option<f64>,
}

/// Runs an episode, and returns its rewards. `observe` gives the controller's input from the plant and the last action.
pub fn drive<P: Plant>(
    mut plant: P,
    noise: f64,
    random: &mut Random,
    mut observe: impl FnMut(&P, &[f64]) -> Vec<f64>,
) -> Vec<f64> {
    let (mut action, mut disturbances) = (vec![0.0; P::ACTIONS.len()], vec![0.0; P::ACTIONS.len()]);
    let step = |_| {
        let wanted = plant.act(&observe(&plant, &action));
        for ((action, disturbance), wanted) in action.iter_mut().zip(&mut disturbances).zip(wanted) {
            let std_dev = noise * (1.0 - NOISE_PERSISTENCE * NOISE_PERSISTENCE).sqrt();
            *disturbance = NOISE_PERSISTENCE * *disturbance + std_dev * random.sample::<f64, _>(StandardNormal);
            *action = (wanted + *disturbance).clamp(-1.0, 1.0);
        }
        plant.step(&action, random)
    };
    (0..P::ROWS).map(step).collect()
}

fn discounted(rewards: &[f64]) -> f64 {
    rewards.iter().rfold(0.0, |later, reward| reward + DISCOUNT * later)
}

/// For one seed, every method gets the same start and the same noise.
pub fn episode<P: Plant>(
    estimator: &mut dyn StateEstimator,
    (drift, forecast): &(Vector, Forecast),
    norms: &ColumnNorms,
    seed: u64,
) -> Rollout {
    let mut random = seeded(seed, 1);
    let mut errors = Vec::with_capacity(P::ROWS);
    let channels = P::CHANNELS.len();
    estimator.begin(forecast, drift);
    let rewards = drive(P::new(&mut random), FIELD_NOISE, &mut random, |plant, action| {
        let scaled = |(column, value): (usize, &f64)| (value - norms.mean[column]) / norms.sigma[column];
        let truth: Vec<f64> = plant.state().iter().chain(action).enumerate().map(scaled).collect();
        let mut row = truth.clone();
        (0..channels)
            .for_each(|channel| row[channel] = drift[channels + channel].exp() * row[channel] + drift[channel]);
        let estimate = estimator.step(&row);
        errors
            .push(estimate.iter().zip(&truth).map(|(estimate, truth)| (estimate - truth).powi(2)).sum::<f64>().sqrt());
        estimate.iter().enumerate().map(|(column, value)| value * norms.sigma[column] + norms.mean[column]).collect()
    });
    let intervals = estimator.end();
    let held = intervals.iter().zip(drift).filter(|(interval, bias)| interval.contains(*bias)).count();
    let covered = (!intervals.is_empty()).then(|| held as f64 / channels as f64);
    Rollout { errors, total: rewards.iter().sum(), discounted: discounted(&rewards), covered }
}

/// The factor on the largest mean error in Bayes-FORL's bound on the value lost: `L_Q (1 + L_π) / (1 − γ)`.
/// Both constants are the largest slopes found at some of the oracle's states, so they are lower bounds.
pub fn bound_factor<P: Plant>(norms: &ColumnNorms) -> f64 {
    let slopes = |seed: u64| {
        let mut random = seeded(seed, 2);
        let mut visited = Vec::new();
        drive(P::new(&mut random), FIELD_NOISE, &mut random, |plant, _| {
            visited.push(plant.clone());
            plant.state()
        });
        let plant = &visited[P::ROWS / 2];
        let direction = Vector::from_fn(P::CHANNELS.len(), |_, _| random.sample::<f64, _>(StandardNormal));
        let by: Vec<f64> =
            direction.normalize().iter().zip(&norms.sigma).map(|(part, sigma)| NUDGE * part * sigma).collect();
        let mut nudged = plant.clone();
        nudged.nudge(&by);
        let value = |plant: &P| {
            let of = |rollout: u64| {
                discounted(&drive(plant.clone(), FIELD_NOISE, &mut seeded(rollout, 3), |plant, _| plant.state()))
            };
            (0..ROLLOUTS).map(of).sum::<f64>() / ROLLOUTS as f64
        };
        let [action, other] = [plant, &nudged].map(|plant| Vector::from_vec(plant.act(&plant.state())));
        ((value(plant) - value(&nudged)).abs() / NUDGE, (action - other).norm() / NUDGE)
    };
    let (mut of_value, mut of_policy): (Vec<f64>, Vec<f64>) = (0..STATES).map(slopes).unzip();
    let [of_value, of_policy] = [&mut of_value, &mut of_policy].map(|slopes| quantile(slopes, 1.0).unwrap_or(0.0));
    of_value * (1.0 + of_policy) / (1.0 - DISCOUNT)
}
