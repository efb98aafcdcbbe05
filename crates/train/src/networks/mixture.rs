//! Trains a [conditional mixture](undrift_core::observation::network::mixture) by maximum likelihood.

use candle_core::{Result, Tensor};
use rand::RngExt;

use super::trainer::{EMBEDDING, MiniBatch, Trainer, TrainingPlan, constant, row_sums};
use undrift_core::numeric::Random;
use undrift_core::observation::network::mixture::Mixture;
use undrift_core::observation::network::window::Windowing;
use undrift_core::observation::network::{Density, Network};

/// The components have about this many axes together, which bounds what an energy costs.
const AXES: usize = 320;
/// The windows that are needed for each component.
const WINDOWS_EACH: usize = 1500;

/// Minimises `−ln Σ softmax(logits) × N(sheared target; centre, exp(−sharpness)²)`. `None` if training diverged.
pub fn train(plan: TrainingPlan<'_>, windowing: &Windowing) -> Result<Option<Network>> {
    let mut trainer = Trainer::new(plan.seed);
    let examples = plan.training;
    let size = examples.target_size();
    let count = (AXES / size).min(examples.count / WINDOWS_EACH).max(2);
    let width = count * size;
    // Each component starts at the target of a random example.
    let homes: Vec<usize> = (0..count).map(|_| trainer.random.random_range(0..examples.count)).collect();
    let encoder = trainer.encoder(plan)?;
    let logits = trainer.layer(EMBEDDING, count, 0.1)?;
    let centres = trainer.biased(EMBEDDING, width, 0.1, |at| examples.targets[homes[at / size] * size + at % size])?;
    let sharpness = trainer.biased(EMBEDDING, width, 0.05, |_| 0.5)?;
    let shears = trainer.variable(&constant(size, width, |_, _| 0.0)?)?;
    let below = constant(size, width, |axis, at| f32::from(axis < at % size))?;
    let diagonal = constant(size, width, |axis, at| f32::from(axis == at % size))?;
    let loss = |batch: &MiniBatch, _: &mut Random| {
        let embedding = encoder.embed(&batch.features)?;
        let rows = batch.targets.dim(0)?;
        let sheared = batch.targets.matmul(&((shears.as_tensor() * &below)? + &diagonal)?)?;
        let (logs, logits) = (sharpness.apply(&embedding)?, logits.apply(&embedding)?);
        let scores = ((sheared - centres.apply(&embedding)?)? * logs.exp()?)?;
        let by_axis = (logs - (scores.sqr()? * 0.5)?)?.reshape((rows * count, size))?;
        let densities = (row_sums(&by_axis)?.reshape((rows, count))? + &logits)?;
        log_sums(&logits)? - log_sums(&densities)?
    };
    if !trainer.descend(plan, &loss)? {
        return Ok(None);
    }
    let columns: Vec<Vec<f32>> = shears.t()?.to_vec2()?;
    let shears = columns.iter().enumerate().flat_map(|(at, column)| &column[..at % size]).copied().collect();
    let density = Density::Mixture(Mixture::new(size, shears));
    encoder.into_network(&[&logits, &centres, &sharpness], density, plan, windowing).map(Some)
}

/// The logarithm of the sum of each row's exponentials.
fn log_sums(values: &Tensor) -> Result<Tensor> {
    let top = values.detach().max_keepdim(1)?;
    row_sums(&(values - top.broadcast_as(values.shape())?)?.exp()?)?.log()? + top
}
