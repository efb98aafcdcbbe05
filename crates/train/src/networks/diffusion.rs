//! Trains a conditional diffusion model, and distils it to an [energy](undrift_core::observation::network::distilled).
//!
//! The denoiser learns the noise `ε` in `target + level × ε`, at every level. A drifted target may lie far from the
//! reference, where the score at a low level was never learned. So the energy is fitted at all levels, to
//! `∇energy × LOW_LEVEL² / level = ε`: the score that the denoised target would give at the low level.

use candle_core::{Result, Tensor};
use rand::RngExt;
use rand_distr::StandardNormal;

use super::trainer::{EMBEDDING, Encoder, Layer, MiniBatch, Trainer, TrainingPlan, constant, row_sums};
use undrift_core::numeric::Random;
use undrift_core::observation::network::distilled::{Distilled, MAGNIFIED};
use undrift_core::observation::network::window::Windowing;
use undrift_core::observation::network::{Density, Network};

/// The range of the noise levels, and the low level whose score the energy has, in sigmas.
const LEVELS: std::ops::Range<f32> = 0.03..1.0;
const LOW_LEVEL: f64 = 0.15;
const DENOISER_WIDTH: usize = 128;
const WIDTH: usize = 48;

struct Noised {
    targets: Tensor,
    noise: Tensor,
    /// Each row's noise level, repeated in every column.
    levels: Tensor,
}

impl Noised {
    fn new(targets: &Tensor, random: &mut Random) -> Result<Self> {
        let (rows, size) = targets.dims2()?;
        let levels =
            Vec::from_iter((0..rows).map(|_| LEVELS.start * (LEVELS.end / LEVELS.start).powf(random.random())));
        let noise = constant(rows, size, |_, _| random.sample(StandardNormal))?;
        let levels = constant(rows, size, |row, _| levels[row])?;
        Ok(Self { targets: (targets + (&noise * &levels)?)?, noise, levels })
    }
}

struct Denoiser {
    encoder: Encoder,
    /// The target's mean given the window, and the logarithm of its standard deviation.
    mean: Layer,
    log_std_dev: Layer,
    layers: [Layer; 3],
}

impl Denoiser {
    /// The noise that a normal distribution round `mean` would imply, plus the layers' correction.
    fn noise(&self, embedding: &Tensor, noised: &Noised) -> Result<Tensor> {
        let spread = ((self.log_std_dev.apply(embedding)? * 2.0)?.exp()? + noised.levels.sqr()?)?.sqrt()?;
        let apart = ((&noised.targets - self.mean.apply(embedding)?)? / &spread)?;
        let magnified = (&noised.targets * f64::from(MAGNIFIED))?;
        let level = noised.levels.narrow(1, 0, 1)?.log()?;
        let input = Tensor::cat(&[&apart, &magnified, &level, embedding], 1)?;
        let hidden = self.layers[1].apply(&self.layers[0].apply(&input)?.relu()?)?.relu()?;
        ((apart * &noised.levels)? / spread)? + self.layers[2].apply(&hidden)?
    }
}

/// The activation `(x + √(x² + 1)) / 2`, and its derivative.
fn ramp(value: &Tensor) -> Result<(Tensor, Tensor)> {
    let root = (value.sqr()? + 1.0)?.sqrt()?;
    Ok((((value + &root)? * 0.5)?, (value / root)?.affine(0.5, 0.5)?))
}

/// `None` if training diverged.
pub fn train(plan: TrainingPlan<'_>, windowing: &Windowing) -> Result<Option<Network>> {
    let plan = TrainingPlan { steps: plan.steps.div_ceil(2), ..plan };
    let mut trainer = Trainer::new(plan.seed);
    let size = plan.training.target_size();
    let teacher = Denoiser {
        encoder: trainer.encoder(plan)?,
        mean: trainer.layer(EMBEDDING, size, 0.1)?,
        log_std_dev: trainer.layer(EMBEDDING, size, 0.05)?,
        layers: [
            trainer.layer(2 * size + 1 + EMBEDDING, DENOISER_WIDTH, 1.0)?,
            trainer.layer(DENOISER_WIDTH, DENOISER_WIDTH, 1.0)?,
            trainer.layer(DENOISER_WIDTH, size, 0.05)?,
        ],
    };
    let denoising = |batch: &MiniBatch, random: &mut Random| {
        let noised = Noised::new(&batch.targets, random)?;
        row_sums(&(teacher.noise(&teacher.encoder.embed(&batch.features)?, &noised)? - &noised.noise)?.sqr()?)
    };
    if !trainer.descend(plan, &denoising)? {
        return Ok(None);
    }

    let [centre, sharpness] = [trainer.layer(EMBEDDING, size, 0.1)?, trainer.biased(EMBEDDING, size, 0.05, |_| 0.5)?];
    let [of_window, offset] = [trainer.layer(EMBEDDING, WIDTH, 0.5)?, trainer.layer(EMBEDDING, 1, 0.1)?];
    let layers =
        [trainer.biased(size, WIDTH, 1.5, |_| 0.0)?, trainer.layer(WIDTH, WIDTH, 1.0)?, trainer.layer(WIDTH, 1, 0.5)?];
    let distilling = |batch: &MiniBatch, random: &mut Random| {
        let embedding = teacher.encoder.embed(&batch.features)?.detach();
        let noised = Noised::new(&batch.targets, random)?;
        let inner = (layers[0].weights()? * f64::from(MAGNIFIED))?;
        let outer = layers[2].weights()?;
        let (first, first_slope) = ramp(&(noised.targets.matmul(&inner)? + of_window.apply(&embedding)?)?)?;
        let (second, second_slope) = ramp(&layers[1].apply(&first)?)?;
        let apart = (&noised.targets - centre.apply(&embedding)?)?;
        let pull = (&apart * (sharpness.apply(&embedding)? * 2.0)?.exp()?)?;
        // candle has no second derivatives, so the energy's gradient is spelled out.
        let by_second = (constant(apart.dim(0)?, 1, |_, _| 1.0)?.matmul(&outer.t()?)? * second_slope)?;
        let gradient = ((by_second.matmul(&layers[1].weights()?.t()?)? * first_slope)?.matmul(&inner.t()?)? + &pull)?;
        let found = ((gradient * LOW_LEVEL.powi(2))? / &noised.levels)?;
        let mismatch = row_sums(&(found - teacher.noise(&embedding, &noised)?.detach())?.sqr()?)?;
        // Matching gradients leaves a constant free for each window. This puts healthy targets' energy near `−size`.
        let energy = (second.matmul(&outer)? + (row_sums(&(apart * pull)?)? * 0.5)?)?.detach();
        let is_near = noised.levels.narrow(1, 0, 1)?.lt(LOW_LEVEL)?.to_dtype(energy.dtype())?;
        let excess = ((energy + offset.apply(&embedding)?)? + size as f64)?;
        mismatch + (((excess.sqr()? + 1.0)?.sqrt()? * is_near)? * 0.02)?
    };
    if !trainer.descend(plan, &distilling)? {
        return Ok(None);
    }
    let density =
        Density::Distilled(Distilled { size, layers: [layers[0].export()?, layers[1].export()?, layers[2].export()?] });
    teacher.encoder.into_network(&[&centre, &sharpness, &of_window, &offset], density, plan, windowing).map(Some)
}
