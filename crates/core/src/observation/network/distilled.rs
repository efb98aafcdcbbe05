//! The energy network that a diffusion model is distilled to: a quadratic term whose centre depends on the window, plus
//! two smooth layers. It takes one pass, where the diffusion model would need many.

use serde::{Deserialize, Serialize};

use super::energy::Energy;
use super::layers::{Dense, LANES, Lanes, each, exp};
use super::mixture::SHARPEST;

/// The layers see the target magnified by this, since its fine detail matters.
pub const MAGNIFIED: f32 = 4.0;

/// The context is the quadratic's centre, its log sharpness, the first layer's bias, and a constant.
#[derive(Clone, Serialize, Deserialize)]
pub struct Distilled {
    pub size: usize,
    pub layers: [Dense; 3],
}

/// A rectifier with a rounded corner, so that the energy has second derivatives.
#[inline(always)]
fn ramp(value: f32) -> f32 {
    0.5 * (value + (value * value + 1.0).sqrt())
}

impl Energy for Distilled {
    fn energies(&self, context: &[f32], targets: &[Lanes], energies: &mut [Lanes]) {
        energies_of(self, context, targets, energies);
    }
}

#[multiversion::multiversion(targets("x86_64+avx512f", "x86_64+avx2+fma"))]
fn energies_of(density: &Distilled, context: &[f32], targets: &[Lanes], energies: &mut [Lanes]) {
    let size = density.size;
    let [inner, middle, outer] = &density.layers;
    let room = |count: usize| vec![[0.0; LANES]; count];
    let [mut input, mut first, mut second] = [size, inner.bias.len(), middle.bias.len()].map(room);
    let (bias, constant) = context[2 * size..].split_at(inner.bias.len());
    for (block, energy) in targets.chunks_exact(size).zip(energies) {
        input.iter_mut().zip(block).for_each(|(input, target)| *input = each(|lane| MAGNIFIED * target[lane]));
        inner.apply_to_block(&input, bias, &mut first);
        first.as_flattened_mut().iter_mut().for_each(|value| *value = ramp(*value));
        middle.apply_to_block(&first, &middle.bias, &mut second);
        second.as_flattened_mut().iter_mut().for_each(|value| *value = ramp(*value));
        outer.apply_to_block(&second, constant, std::slice::from_mut(energy));
        for (axis, target) in block.iter().enumerate() {
            let sharpness = exp(context[size + axis].clamp(-SHARPEST, SHARPEST));
            let score = each(|lane| sharpness * (target[lane] - context[axis]));
            *energy = each(|lane| energy[lane] + 0.5 * score[lane] * score[lane]);
        }
    }
}
