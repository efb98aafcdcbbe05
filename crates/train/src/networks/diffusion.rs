//! Trains a conditional diffusion model, and distils it to an [energy](undrift_core::observation::network::distilled).
//!
//! The diffusion model learns to tell the noise in a noised target, at every level. A drifted target may
//! lie far from the reference, where the score at a low level was never learned. So the energy's gradient
//! is matched at all levels, to the score that the denoised target would give at the low one.

use candle_core::{Result, Tensor};
use rand::RngExt;
use rand_distr::StandardNormal;

use super::trainer::{EMBEDDING, Encoder, Layer, MiniBatch, Trainer, TrainingPlan, constant, row_sums};
use undrift_core::numeric::Random;
use undrift_core::observation::network::distilled::{Distilled, MAGNIFIED};
use undrift_core::observation::network::window::Windowing;
use undrift_core::observation::network::{Density, Network};

/// The range of the noise, and the low level whose score the energy has, in sigmas.
const LEVELS: [f32; 2] = [0.03, 1.0];
const LOW_LEVEL: f64 = 0.15;
const DENOISER_WIDTH: usize = 128;
const WIDTH: usize = 48;

struct Noised {
    targets: Tensor,
    noise: Tensor,
    /// Each row's, in every column.
    levels: Tensor,
}

impl Noised {
    fn new(targets: &Tensor, random: &mut Random) -> Result<Self> {
        let (rows, size) = targets.dims2()?;
        let levels: Vec<f32> = (0..rows).map(|_| LEVELS[0] * (LEVELS[1] / LEVELS[0]).powf(random.random())).collect();
        let (noise, levels) =
            (constant(rows, size, |_, _| random.sample(StandardNormal))?, constant(rows, size, |row, _| levels[row])?);
        Ok(Self { targets: (targets + (&noise * &levels)?)?, noise, levels })
    }
}

struct Denoiser {
    encoder: Encoder,
    /// The window's own guess at the target, and the logarithm of that guess's error.
    guess: [Layer; 2],
    layers: [Layer; 3],
}

impl Denoiser {
    /// The noise as a Gaussian round the guess would have it, and what the layers add to that.
    fn noise(&self, embedding: &Tensor, noised: &Noised) -> Result<Tensor> {
        let spread = ((self.guess[1].apply(embedding)? * 2.0)?.exp()? + noised.levels.sqr()?)?.sqrt()?;
        let apart = ((&noised.targets - self.guess[0].apply(embedding)?)? / &spread)?;
        let (magnified, level) = ((&noised.targets * f64::from(MAGNIFIED))?, noised.levels.narrow(1, 0, 1)?.log()?);
        let input = Tensor::cat(&[&apart, &magnified, &level, embedding], 1)?;
        let hidden = self.layers[1].apply(&self.layers[0].apply(&input)?.relu()?)?.relu()?;
        ((apart * &noised.levels)? / spread)? + self.layers[2].apply(&hidden)?
    }
}

/// The distilled energy's ramp, and its derivative.
fn ramp(value: &Tensor) -> Result<(Tensor, Tensor)> {
    let root = (value.sqr()? + 1.0)?.sqrt()?;
    Ok((((value + &root)? * 0.5)?, (value / root)?.affine(0.5, 0.5)?))
}

/// `None` if training diverged.
pub fn train(course: TrainingPlan<'_>, windowing: &Windowing) -> Result<Option<Network>> {
    let course = TrainingPlan { steps: course.steps.div_ceil(2), ..course };
    let (mut learner, size) = (Trainer::new(course.seed), course.taught.sizes().1);
    let teacher = Denoiser {
        encoder: learner.encoder(course)?,
        guess: [learner.layer(EMBEDDING, size, 0.1)?, learner.layer(EMBEDDING, size, 0.05)?],
        layers: [
            learner.layer(2 * size + 1 + EMBEDDING, DENOISER_WIDTH, 1.0)?,
            learner.layer(DENOISER_WIDTH, DENOISER_WIDTH, 1.0)?,
            learner.layer(DENOISER_WIDTH, size, 0.05)?,
        ],
    };
    let denoising = |batch: &MiniBatch, random: &mut Random| {
        let noised = Noised::new(&batch.targets, random)?;
        row_sums(&(teacher.noise(&teacher.encoder.embed(&batch.features)?, &noised)? - &noised.noise)?.sqr()?)
    };
    if !learner.descend(course, &denoising)? {
        return Ok(None);
    }

    let [centre, sharpness] = [learner.layer(EMBEDDING, size, 0.1)?, learner.biased(EMBEDDING, size, 0.05, |_| 0.5)?];
    let [of_window, offset] = [learner.layer(EMBEDDING, WIDTH, 0.5)?, learner.layer(EMBEDDING, 1, 0.1)?];
    let layers =
        [learner.biased(size, WIDTH, 1.5, |_| 0.0)?, learner.layer(WIDTH, WIDTH, 1.0)?, learner.layer(WIDTH, 1, 0.5)?];
    let distilling = |batch: &MiniBatch, random: &mut Random| {
        let (embedding, noised) =
            (teacher.encoder.embed(&batch.features)?.detach(), Noised::new(&batch.targets, random)?);
        let (inner, outer) = ((layers[0].weights()? * f64::from(MAGNIFIED))?, layers[2].weights()?);
        let (first, first_slope) = ramp(&(noised.targets.matmul(&inner)? + of_window.apply(&embedding)?)?)?;
        let (second, second_slope) = ramp(&layers[1].apply(&first)?)?;
        let apart = (&noised.targets - centre.apply(&embedding)?)?;
        let pull = (&apart * (sharpness.apply(&embedding)? * 2.0)?.exp()?)?;
        // candle has no second derivatives, so the energy's gradient is spelled out.
        let by_second = (constant(apart.dim(0)?, 1, |_, _| 1.0)?.matmul(&outer.t()?)? * second_slope)?;
        let gradient = ((by_second.matmul(&layers[1].weights()?.t()?)? * first_slope)?.matmul(&inner.t()?)? + &pull)?;
        let found = ((gradient * LOW_LEVEL.powi(2))? / &noised.levels)?;
        let mismatch = row_sums(&(found - teacher.noise(&embedding, &noised)?.detach())?.sqr()?)?;
        // Gradients leave a constant of the window open. It is set so that healthy targets lie well below unknown ones.
        let energy = (second.matmul(&outer)? + (row_sums(&(apart * pull)?)? * 0.5)?)?.detach();
        let is_near = noised.levels.narrow(1, 0, 1)?.lt(LOW_LEVEL)?.to_dtype(energy.dtype())?;
        let excess = ((energy + offset.apply(&embedding)?)? + size as f64)?;
        mismatch + (((excess.sqr()? + 1.0)?.sqrt()? * is_near)? * 0.02)?
    };
    if !learner.descend(course, &distilling)? {
        return Ok(None);
    }
    let law =
        Density::Distilled(Distilled { size, layers: [layers[0].export()?, layers[1].export()?, layers[2].export()?] });
    teacher.encoder.into_network(&[&centre, &sharpness, &of_window, &offset], law, course, windowing).map(Some)
}
