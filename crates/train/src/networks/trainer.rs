//! What all networks' training shares: layers, seeded mini-batches, and AdamW with early stopping.

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::{AdamW, Optimizer, ParamsAdamW};
use rand::RngExt;
use rand_distr::StandardNormal;

use super::examples::Examples;
use undrift_core::numeric::{Random, quantile, seeded};
use undrift_core::observation::network::layers::Dense;
use undrift_core::observation::network::window::Windowing;
use undrift_core::observation::network::{Density, Network};

pub const BATCH: usize = 256;
const HIDDEN: usize = 128;
pub const EMBEDDING: usize = 64;
/// The noise added to targets, in sigmas. It bounds a density's sharpness, and smooths a quantised sensor.
const DITHER: f32 = 0.02;
const WEIGHT_DECAY: f64 = 0.02;
const LONGEST_GRADIENT: f64 = 10.0;
/// How many times the held-out loss is checked, and on how many windows.
const CHECKS: usize = 24;
const CHECKED: usize = 2048;
/// The held-out loss of a window is capped at this quantile, as a run also caps the evidence of one window.
const BOUNDED: f64 = 0.98;
/// The share of the held-out windows whose energy counts as ordinary.
const ORDINARY: f64 = 0.8;
/// After `PATIENCE` checks without a better loss, the best weights are restored and the rate is multiplied by `LOWER`.
const PATIENCE: usize = 3;
const LOWER: f64 = 0.3;
/// Training ends after this many such restarts.
const MOST_SETBACKS: usize = 3;

#[derive(Clone, Copy)]
pub struct TrainingPlan<'a> {
    pub training: &'a Examples,
    pub held_out: &'a Examples,
    pub steps: usize,
    pub learning_rate: f64,
    pub seed: u64,
}

/// A dense layer. The last row of its weights is the bias.
pub struct Layer(Var);

impl Layer {
    pub fn apply(&self, input: &Tensor) -> Result<Tensor> {
        // Adding a bias by broadcasting makes candle's backward pass several times slower.
        let ones = Tensor::ones((input.dim(0)?, 1), DType::F32, &Device::Cpu)?;
        Tensor::cat(&[input, &ones], 1)?.matmul(&self.0)
    }

    pub fn weights(&self) -> Result<Tensor> {
        self.0.narrow(0, 0, self.0.dim(0)? - 1)
    }

    pub fn export(&self) -> Result<Dense> {
        let mut weights: Vec<f32> = self.0.flatten_all()?.to_vec1()?;
        let bias = weights.split_off(weights.len() - self.0.dim(1)?);
        Ok(Dense { weights, bias })
    }
}

/// Layers side by side, as one.
fn joined(layers: &[&Layer]) -> Result<Dense> {
    let tensors = Vec::from_iter(layers.iter().map(|layer| layer.0.as_tensor()));
    Layer(Var::from_tensor(&Tensor::cat(&tensors, 1)?)?).export()
}

pub struct Encoder([Layer; 2]);

impl Encoder {
    pub fn embed(&self, features: &Tensor) -> Result<Tensor> {
        self.0[1].apply(&self.0[0].apply(features)?.relu()?)?.relu()
    }

    pub fn into_network(
        self,
        head: &[&Layer],
        density: Density,
        plan: TrainingPlan<'_>,
        windowing: &Windowing,
    ) -> Result<Network> {
        let encoder = self.0.iter().map(Layer::export).collect::<Result<_>>()?;
        let windowing = windowing.clone();
        let domain = plan.training.domain();
        let network = Network { windowing, encoder, head: joined(head)?, density, domain, ordinary: 0.0 };
        let examples = plan.held_out;
        let features = examples.features.chunks_exact(examples.feature_size());
        let windows = features.zip(examples.targets.chunks_exact(examples.target_size()));
        let energy = |(features, target)| f64::from(network.energy(&network.context(&network.embed(features)), target));
        let mut energies: Vec<f64> = windows.step_by(examples.count.div_ceil(CHECKED)).map(energy).collect();
        Ok(Network { ordinary: quantile(&mut energies, ORDINARY).unwrap_or(0.0) as f32, ..network })
    }
}

pub fn constant(rows: usize, columns: usize, mut of: impl FnMut(usize, usize) -> f32) -> Result<Tensor> {
    let values = (0..rows * columns).map(|at| of(at / columns, at % columns));
    Tensor::from_vec(values.collect(), (rows, columns), &Device::Cpu)
}

/// Each row's sum, as a column.
pub fn row_sums(values: &Tensor) -> Result<Tensor> {
    values.matmul(&constant(values.dim(1)?, 1, |_, _| 1.0)?)
}

pub struct MiniBatch {
    pub features: Tensor,
    pub targets: Tensor,
}

impl MiniBatch {
    fn drawn(examples: &Examples, count: usize, random: &mut Random) -> Result<Self> {
        let picks = Vec::from_iter((0..count).map(|_| random.random_range(0..examples.count)));
        let (features, targets) = (examples.feature_size(), examples.target_size());
        let dithered = |row: usize, axis: usize| {
            examples.targets[picks[row] * targets + axis] + DITHER * random.sample::<f32, _>(StandardNormal)
        };
        let features = constant(count, features, |row, at| examples.features[picks[row] * features + at])?;
        Ok(Self { features, targets: constant(count, targets, dithered)? })
    }
}

/// Each example's loss, as a column.
pub type Loss<'a> = &'a dyn Fn(&MiniBatch, &mut Random) -> Result<Tensor>;

pub struct Trainer {
    /// The variables that the next call of `descend` trains.
    variables: Vec<Var>,
    pub random: Random,
}

impl Trainer {
    pub fn new(seed: u64) -> Self {
        Self { variables: Vec::new(), random: seeded(seed, 1) }
    }

    pub fn variable(&mut self, start: &Tensor) -> Result<Var> {
        self.variables.push(Var::from_tensor(start)?);
        Ok(self.variables[self.variables.len() - 1].clone())
    }

    /// He initialisation times `scale`. `bias` gives each output's initial bias.
    pub fn biased(&mut self, inputs: usize, outputs: usize, scale: f32, bias: impl Fn(usize) -> f32) -> Result<Layer> {
        let size = scale * (2.0 / inputs as f32).sqrt();
        let start = constant(inputs + 1, outputs, |input, output| match input == inputs {
            true => bias(output),
            false => size * self.random.sample::<f32, _>(StandardNormal),
        })?;
        self.variable(&start).map(Layer)
    }

    pub fn layer(&mut self, inputs: usize, outputs: usize, scale: f32) -> Result<Layer> {
        self.biased(inputs, outputs, scale, |_| 0.0)
    }

    pub fn encoder(&mut self, plan: TrainingPlan<'_>) -> Result<Encoder> {
        Ok(Encoder([self.layer(plan.training.feature_size(), HIDDEN, 1.0)?, self.layer(HIDDEN, EMBEDDING, 1.0)?]))
    }

    /// Keeps the weights with the best held-out loss, and returns whether they beat the initial ones.
    pub fn descend(&mut self, plan: TrainingPlan<'_>, loss: Loss<'_>) -> Result<bool> {
        let variables = std::mem::take(&mut self.variables);
        let checked = MiniBatch::drawn(plan.held_out, CHECKED, &mut self.random)?;
        let check = || -> Result<f64> {
            let losses = loss(&checked, &mut seeded(plan.seed, 2))?.flatten_all()?.to_vec1::<f32>()?;
            let mut losses: Vec<f64> = losses.into_iter().map(f64::from).collect();
            let bound = quantile(&mut losses, BOUNDED).unwrap_or(0.0);
            Ok(losses.iter().map(|&loss| if loss > bound { bound } else { loss }).sum::<f64>() / CHECKED as f64)
        };
        let copy = || variables.iter().map(|variable| variable.detach().copy()).collect::<Result<Vec<_>>>();
        let restore = |kept: &[Tensor]| variables.iter().zip(kept).try_for_each(|(variable, kept)| variable.set(kept));
        let optimiser = || {
            AdamW::new(variables.clone(), ParamsAdamW { beta2: 0.99, weight_decay: WEIGHT_DECAY, ..Default::default() })
        };
        let first = check()?;
        let mut best = first;
        let mut kept = copy()?;
        let mut adam = optimiser()?;
        let mut rate = plan.learning_rate;
        let mut waited = 0;
        let mut setbacks = 0;
        for step in 1..=plan.steps {
            undrift_runtime::interrupt::check();
            let done = step as f64 / plan.steps as f64;
            adam.set_learning_rate(rate * (step as f64 / 50.0).min(1.0) * (2.0 * (1.0 - done)).clamp(0.01, 1.0));
            let batch = MiniBatch::drawn(plan.training, BATCH, &mut self.random)?;
            take_step(&mut adam, &variables, &loss(&batch, &mut self.random)?.mean_all()?)?;
            if !step.is_multiple_of(plan.steps.div_ceil(CHECKS)) && step < plan.steps {
                continue;
            }
            let now = check()?;
            waited = if now < best { 0 } else { waited + 1 };
            if now < best {
                (best, kept) = (now, copy()?);
            } else if waited == PATIENCE || !now.is_finite() {
                restore(&kept)?;
                (adam, rate, waited, setbacks) = (optimiser()?, rate * LOWER, 0, setbacks + 1);
            }
            if setbacks == MOST_SETBACKS {
                break;
            }
        }
        restore(&kept)?;
        Ok(best < first)
    }
}

/// Skips a gradient that is not finite, and clips one that is longer than `LONGEST_GRADIENT`.
fn take_step(adam: &mut AdamW, variables: &[Var], loss: &Tensor) -> Result<()> {
    let mut gradients = loss.backward()?;
    let mut squares = 0.0;
    for gradient in variables.iter().filter_map(|variable| gradients.get(variable)) {
        squares += gradient.flatten_all()?.to_vec1::<f32>()?.iter().map(|&part| f64::from(part * part)).sum::<f64>();
    }
    if !squares.is_finite() {
        return Ok(());
    }
    for variable in variables {
        if squares.sqrt() > LONGEST_GRADIENT
            && let Some(gradient) = gradients.remove(variable)
        {
            gradients.insert(variable, (gradient * (LONGEST_GRADIENT / squares.sqrt()))?);
        }
    }
    adam.step(&gradients)
}
