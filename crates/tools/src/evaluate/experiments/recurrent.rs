//! A baseline: a small gated recurrent network that estimates the drift from drifted rows. It is trained on the
//! reference with random drift added.

use candle_core::{Result, Tensor};
use rand::RngExt;
use rand_distr::StandardNormal;

use super::drifts::{Forecast, sizes};
use super::rollout::{StateEstimator, undo};
use undrift_core::numeric::{Random, Vector, seeded};
use undrift_core::observation::network::layers::Dense;
use undrift_train::networks::examples::Examples;
use undrift_train::networks::trainer::{Layer, MiniBatch, Trainer, TrainingPlan, constant, row_sums};

const WIDTH: usize = 32;
/// The network reads one row in `STRIDE`, and is trained on sequences of `LENGTH` such rows.
const STRIDE: usize = 5;
const LENGTH: usize = 40;
const DRIFTS_PER_EPISODE: usize = 40;

pub struct Trained {
    /// The gate, the candidate for the state, and the answer in units of the drift's size.
    layers: [Dense; 3],
}

/// A row, and how its channels have changed since the last that was read.
fn input(row: &[f64], last: &[f64], channels: usize) -> impl Iterator<Item = f32> {
    let changes = row.iter().zip(last).take(channels).map(|(now, before)| 3.0 * (now - before));
    row.iter().copied().chain(changes).map(|value| value as f32)
}

fn examples(episodes: &[Vec<Vec<f64>>], channels: usize, random: &mut Random) -> Examples {
    let mut examples = Examples::default();
    for rows in episodes.iter().flat_map(|rows| std::iter::repeat_n(rows, DRIFTS_PER_EPISODE)) {
        let draw = Vector::from_fn(2 * channels, |_, _| random.sample::<f64, _>(StandardNormal));
        let drift = draw.component_mul(&sizes(channels));
        let drifted = |row: &Vec<f64>| {
            let of = |(column, value): (usize, &f64)| {
                if column < channels { drift[channels + column].exp() * value + drift[column] } else { *value }
            };
            row.iter().enumerate().map(of).collect()
        };
        let read: Vec<Vec<f64>> = rows.iter().step_by(STRIDE).take(LENGTH).map(drifted).collect();
        examples.features.extend((0..LENGTH).flat_map(|at| input(&read[at], &read[at.max(1) - 1], channels)));
        examples.targets.extend(draw.iter().map(|&part| part as f32));
        examples.count += 1;
    }
    examples
}

impl Trained {
    /// `episodes` are healthy rows in sigmas.
    pub fn new(episodes: &[Vec<Vec<f64>>], channels: usize, steps: usize) -> Result<Self> {
        let mut trainer = Trainer::new(0);
        let (held_out, training) = episodes.split_at(episodes.len() / 8);
        let [training, held_out] = [training, held_out].map(|episodes| examples(episodes, channels, &mut seeded(0, 4)));
        let inputs = training.feature_size() / LENGTH;
        let layers: [Layer; 3] = [
            trainer.biased(inputs + WIDTH, WIDTH, 0.5, |_| -1.0)?,
            trainer.layer(inputs + WIDTH, WIDTH, 0.7)?,
            trainer.layer(WIDTH, 2 * channels, 0.3)?,
        ];
        let loss = |batch: &MiniBatch, _: &mut Random| {
            let rows = batch.targets.dim(0)?;
            let mut state = constant(rows, WIDTH, |_, _| 0.0)?;
            let mut squares = constant(rows, 2 * channels, |_, _| 0.0)?;
            for at in 0..LENGTH {
                let both = Tensor::cat(&[&batch.features.narrow(1, at * inputs, inputs)?.contiguous()?, &state], 1)?;
                let gate = squash(&layers[0].apply(&both)?)?.affine(0.5, 0.5)?;
                let candidate = squash(&layers[1].apply(&both)?)?;
                state = (&state + (gate * (candidate - &state)?)?)?;
                squares = (squares + (layers[2].apply(&state)? - &batch.targets)?.sqr()?)?;
            }
            row_sums(&squares)? / LENGTH as f64
        };
        let plan = TrainingPlan { training: &training, held_out: &held_out, steps, learning_rate: 0.01, seed: 0 };
        trainer.descend(plan, &loss)?;
        Ok(Self { layers: [layers[0].export()?, layers[1].export()?, layers[2].export()?] })
    }
}

/// `x / √(x² + 1)`, which lies between −1 and 1, and is quicker than the hyperbolic tangent.
fn squash(value: &Tensor) -> Result<Tensor> {
    value / (value.sqr()? + 1.0)?.sqrt()?
}

pub struct Recurrent<'a> {
    pub trained: &'a Trained,
    pub state: RecurrentState,
}

#[derive(Default)]
pub struct RecurrentState {
    hidden: Vec<f32>,
    /// The last row that was read.
    last: Vec<f64>,
    rows: usize,
    drift: Vector,
}

impl StateEstimator for Recurrent<'_> {
    fn begin(&mut self, _: &Forecast, truth: &Vector) {
        let drift = Vector::zeros(truth.len());
        self.state = RecurrentState { hidden: vec![0.0; WIDTH], drift, ..RecurrentState::default() };
    }

    fn step(&mut self, row: &[f64]) -> Vec<f64> {
        let RecurrentState { hidden: state, last, rows, drift } = &mut self.state;
        let [gate, candidate, answer] = &self.trained.layers;
        if rows.is_multiple_of(STRIDE) {
            let channels = drift.len() / 2;
            let both: Vec<f32> =
                input(row, if *rows == 0 { row } else { last }, channels).chain(state.iter().copied()).collect();
            let squashed = |layer: &Dense| layer.apply(&both).into_iter().map(|value| value / value.hypot(1.0));
            for ((state, gate), candidate) in state.iter_mut().zip(squashed(gate)).zip(squashed(candidate)) {
                *state += 0.5 * (gate + 1.0) * (candidate - *state);
            }
            *drift = Vector::from_iterator(2 * channels, answer.apply(state).into_iter().map(f64::from))
                .component_mul(&sizes(channels));
            *last = row.to_vec();
        }
        *rows += 1;
        undo(row, drift)
    }
}
