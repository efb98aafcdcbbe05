//! A normalising flow: the window shifts and scales the target, and then each coupling moves half
//! of its axes by what the other half and the window say. What comes out is standard normal.

use serde::{Deserialize, Serialize};

use super::energy::Energy;
use super::layers::{Dense, LANES, Lanes, each, exp, larger};

/// The most that the window, and one coupling, change the logarithm of an axis's scale.
pub const FIRST_STRETCH: f32 = 5.0;
pub const STRETCH: f32 = 2.0;

/// The context is each axis's shift, each one's log scale, and then each coupling's first bias.
#[derive(Clone, Serialize, Deserialize)]
pub struct Flow {
    pub size: usize,
    /// From the axes that stay to every axis's shift, and then each one's log scale.
    pub couplings: Vec<[Dense; 3]>,
}

/// Whether a coupling moves an axis. Pairs of couplings split the axes by one binary digit after another.
pub fn moves(size: usize, coupling: usize, axis: usize) -> bool {
    let digits = (size.max(2) - 1).ilog2() as usize + 1;
    (axis >> (coupling / 2 % digits)) % 2 == coupling % 2
}

/// Near `value` while that is small, and never beyond `limit`.
#[inline(always)]
fn bounded(value: f32, limit: f32) -> f32 {
    value / (1.0 + value * value / (limit * limit)).sqrt()
}

impl Energy for Flow {
    fn energies(&self, context: &[f32], targets: &[Lanes], energies: &mut [Lanes]) {
        energies_of(self, context, targets, energies);
    }
}

#[multiversion::multiversion(targets("x86_64+avx512f", "x86_64+avx2+fma"))]
fn energies_of(flow: &Flow, context: &[f32], targets: &[Lanes], energies: &mut [Lanes]) {
    let size = flow.size;
    let width = flow.couplings.first().map_or(1, |layers| layers[0].bias.len());
    let room = |count: usize| vec![[0.0; LANES]; count];
    let [mut state, mut kept, mut first, mut second, mut change] = [size, size, width, width, 2 * size].map(room);
    for (block, energy) in targets.chunks_exact(size).zip(energies) {
        let mut sum = [0.5 * size as f32 * std::f32::consts::TAU.ln(); LANES];
        for axis in 0..size {
            let log_scale = bounded(context[size + axis], FIRST_STRETCH);
            let scale = exp(log_scale);
            state[axis] = each(|lane| (block[axis][lane] - context[axis]) * scale);
            sum = each(|lane| sum[lane] - log_scale);
        }
        for (number, (layers, bias)) in flow.couplings.iter().zip(context[2 * size..].chunks_exact(width)).enumerate() {
            (0..size).for_each(|axis| kept[axis] = if moves(size, number, axis) { [0.0; LANES] } else { state[axis] });
            layers[0].apply_to_block(&kept, bias, &mut first);
            first.as_flattened_mut().iter_mut().for_each(|value| *value = larger(*value, 0.0));
            layers[1].apply_to_block(&first, &layers[1].bias, &mut second);
            second.as_flattened_mut().iter_mut().for_each(|value| *value = larger(*value, 0.0));
            layers[2].apply_to_block(&second, &layers[2].bias, &mut change);
            for axis in (0..size).filter(|&axis| moves(size, number, axis)) {
                let log_scale = each(|lane| bounded(change[size + axis][lane], STRETCH));
                state[axis] = each(|lane| (state[axis][lane] - change[axis][lane]) * exp(log_scale[lane]));
                sum = each(|lane| sum[lane] - log_scale[lane]);
            }
        }
        for value in &state {
            sum = each(|lane| sum[lane] + 0.5 * value[lane] * value[lane]);
        }
        *energy = sum;
    }
}
