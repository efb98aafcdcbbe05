//! Runs a plant in closed loop, and records what the papers measure.

use rand::RngExt;
use rand_distr::StandardNormal;

use super::drifts::Forecast;
use crate::simulate::loops::Plant;
use undrift_core::numeric::{Random, Vector, quantile, seeded};
use undrift_core::observation::norms::ColumnNorms;

pub const DISCOUNT: f64 = 0.99;
/// Noise on the actions: its largest size in the reference, its size in the field, and the share that lasts a row.
pub const EXPLORING: f64 = 0.8;
const TREMBLING: f64 = 0.2;
const LASTING: f64 = 0.85;
/// Lipschitz constants are measured by nudges of this many sigmas, at so many states, each with so many rollouts.
const NUDGE: f64 = 0.1;
const STATES: u64 = 48;
const ROLLOUTS: u64 = 16;

/// Estimates the state from drifted rows. Rows are the channels and then the last actions, in sigmas.
pub trait StateEstimator {
    /// `truth` is for the oracle alone.
    fn begin(&mut self, forecast: &Forecast, truth: &Vector);

    /// Returns the channels.
    fn step(&mut self, row: &[f64]) -> Vec<f64>;

    /// Each bias's 90% interval, if it has any.
    fn end(&mut self) -> Vec<[f64; 2]> {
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

/// Drives the plant for an episode. `believe` is given the state and the last action, and says what the controller is told.
pub fn drive<P: Plant>(
    mut plant: P,
    noise: f64,
    random: &mut Random,
    mut believe: impl FnMut(&P, &[f64]) -> Vec<f64>,
) -> Vec<f64> {
    let (mut action, mut gusts) = (vec![0.0; P::ACTIONS.len()], vec![0.0; P::ACTIONS.len()]);
    let step = |_| {
        let wanted = plant.act(&believe(&plant, &action));
        for ((action, gust), wanted) in action.iter_mut().zip(&mut gusts).zip(wanted) {
            *gust =
                LASTING * *gust + noise * (1.0 - LASTING * LASTING).sqrt() * random.sample::<f64, _>(StandardNormal);
            *action = (wanted + *gust).clamp(-1.0, 1.0);
        }
        plant.step(&action, random)
    };
    (0..P::ROWS).map(step).collect()
}

fn discounted(rewards: &[f64]) -> f64 {
    rewards.iter().rfold(0.0, |later, reward| reward + DISCOUNT * later)
}

/// Every method meets the same start and the same noise for one seed.
pub fn episode<P: Plant>(
    estimator: &mut dyn StateEstimator,
    (drift, forecast): &(Vector, Forecast),
    norms: &ColumnNorms,
    seed: u64,
) -> Rollout {
    let (mut random, mut errors, channels) = (seeded(seed, 1), Vec::with_capacity(P::ROWS), P::CHANNELS.len());
    estimator.begin(forecast, drift);
    let rewards = drive(P::new(&mut random), TREMBLING, &mut random, |plant, action| {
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
    let held = intervals.iter().zip(drift).filter(|([low, high], bias)| (low..=high).contains(bias)).count();
    let covered = (!intervals.is_empty()).then(|| held as f64 / channels as f64);
    Rollout { errors, total: rewards.iter().sum(), discounted: discounted(&rewards), covered }
}

/// The factor on the largest mean error in Bayes-FORL's bound on the value lost: `L_Q (1 + L_π) / (1 − γ)`.
/// Both constants are the largest slopes met at some of the oracle's states, so the true ones are no smaller.
pub fn bound_factor<P: Plant>(norms: &ColumnNorms) -> f64 {
    let slopes = |seed: u64| {
        let (mut random, mut visited) = (seeded(seed, 2), Vec::new());
        drive(P::new(&mut random), TREMBLING, &mut random, |plant, _| {
            visited.push(plant.clone());
            plant.state()
        });
        let (plant, direction) =
            (&visited[P::ROWS / 2], Vector::from_fn(P::CHANNELS.len(), |_, _| random.sample::<f64, _>(StandardNormal)));
        let by: Vec<f64> =
            direction.normalize().iter().zip(&norms.sigma).map(|(part, sigma)| NUDGE * part * sigma).collect();
        let mut nudged = plant.clone();
        nudged.nudge(&by);
        let value = |plant: &P| {
            let of = |rollout: u64| {
                discounted(&drive(plant.clone(), TREMBLING, &mut seeded(rollout, 3), |plant, _| plant.state()))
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
