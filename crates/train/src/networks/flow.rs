//! Trains a [conditional flow](undrift_core::observation::network::flow) by maximum likelihood.

use candle_core::{Result, Tensor};

use super::trainer::{EMBEDDING, Layer, MiniBatch, Trainer, TrainingPlan, constant, row_sums};
use undrift_core::numeric::Random;
use undrift_core::observation::network::flow::{FIRST_STRETCH, Flow, STRETCH, moves};
use undrift_core::observation::network::window::Windowing;
use undrift_core::observation::network::{Density, Network};

const COUPLINGS: usize = 6;
const WIDTH: usize = 32;

struct CouplingLayer {
    of_window: Layer,
    layers: [Layer; 3],
}

/// `x / √(1 + (x / limit)²)`, which stays within `±limit`.
fn bounded(value: &Tensor, limit: f32) -> Result<Tensor> {
    value / value.sqr()?.affine(f64::from(limit).powi(-2), 1.0)?.sqrt()?
}

/// Minimises `½ |z|² − Σ log scales`, where `z` is the target after all the layers. `None` if training diverged.
pub fn train(plan: TrainingPlan<'_>, windowing: &Windowing) -> Result<Option<Network>> {
    let mut trainer = Trainer::new(plan.seed);
    let size = plan.training.target_size();
    let encoder = trainer.encoder(plan)?;
    let [shift, stretch] = [trainer.layer(EMBEDDING, size, 0.1)?, trainer.layer(EMBEDDING, size, 0.05)?];
    let mut coupling = |_| {
        let layers = [
            trainer.layer(size, WIDTH, 1.0)?,
            trainer.layer(WIDTH, WIDTH, 1.0)?,
            trainer.layer(WIDTH, 2 * size, 0.02)?,
        ];
        Ok(CouplingLayer { of_window: trainer.layer(EMBEDDING, WIDTH, 0.5)?, layers })
    };
    let couplings: Vec<CouplingLayer> = (0..COUPLINGS).map(&mut coupling).collect::<Result<_>>()?;
    let loss = |batch: &MiniBatch, _: &mut Random| {
        let embedding = encoder.embed(&batch.features)?;
        let mut log_scales = bounded(&stretch.apply(&embedding)?, FIRST_STRETCH)?;
        let mut state = ((&batch.targets - shift.apply(&embedding)?)? * log_scales.exp()?)?;
        for (number, CouplingLayer { of_window, layers }) in couplings.iter().enumerate() {
            let moved = constant(state.dim(0)?, size, |_, axis| f32::from(moves(size, number, axis)))?;
            let kept = (&state * moved.affine(-1.0, 1.0)?)?;
            let hidden = (kept.matmul(&layers[0].weights()?)? + of_window.apply(&embedding)?)?.relu()?;
            let change = layers[2].apply(&layers[1].apply(&hidden)?.relu()?)?;
            let log_scale = bounded(&(change.narrow(1, size, size)? * &moved)?, STRETCH)?;
            state = ((state - (change.narrow(1, 0, size)? * &moved)?)? * log_scale.exp()?)?;
            log_scales = (log_scales + log_scale)?;
        }
        row_sums(&((state.sqr()? * 0.5)? - log_scales)?)
    };
    if !trainer.descend(plan, &loss)? {
        return Ok(None);
    }
    let export = |CouplingLayer { layers: [first, second, third], .. }: &CouplingLayer| {
        Ok([first.export()?, second.export()?, third.export()?])
    };
    let density = Density::Flow(Flow { size, couplings: couplings.iter().map(export).collect::<Result<_>>()? });
    let head: Vec<&Layer> = [&shift, &stretch].into_iter().chain(couplings.iter().map(|one| &one.of_window)).collect();
    encoder.into_network(&head, density, plan, windowing).map(Some)
}
