//! The arithmetic of trained networks, on one input or on a block of particles.
//!
//! Each lane of a block is one particle, and lanes never mix. A multiplication is fused with an
//! addition only where the code says so, so every CPU gives the same bits.

use serde::{Deserialize, Serialize};

pub const LANES: usize = 16;
/// One number for each particle of a block.
pub type Lanes = [f32; LANES];

#[inline(always)]
pub fn each(of: impl Fn(usize) -> f32) -> Lanes {
    let mut lanes = [0.0; LANES];
    for (lane, value) in lanes.iter_mut().enumerate() {
        *value = of(lane);
    }
    lanes
}

#[inline(always)]
fn fused(mut sum: Lanes, weight: f32, values: &Lanes) -> Lanes {
    for lane in 0..LANES {
        sum[lane] = weight.mul_add(values[lane], sum[lane]);
    }
    sum
}

/// The larger, in the form that compiles to one instruction.
#[inline(always)]
pub fn larger(left: f32, right: f32) -> f32 {
    if left > right { left } else { right }
}

/// To about six digits, for powers from −80 to 80; the library's cannot be vectorised.
#[inline(always)]
pub fn exp(power: f32) -> f32 {
    // Adding this leaves the nearest whole number in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    let twos = -larger(-larger(power, -80.0), -80.0) * std::f32::consts::LOG2_E;
    let rounded = twos + ROUNDER;
    let rest = (twos - (rounded - ROUNDER)) * std::f32::consts::LN_2;
    let series = 1.0 + rest * (1.0 + rest * (0.5 + rest * (1.0 / 6.0 + rest * (1.0 / 24.0 + rest * (1.0 / 120.0)))));
    f32::from_bits(series.to_bits().wrapping_add(rounded.to_bits() << 23))
}

/// To about six digits, for ordinary positive numbers.
#[inline(always)]
pub fn ln(value: f32) -> f32 {
    let twos = (value.to_bits().wrapping_sub(std::f32::consts::FRAC_1_SQRT_2.to_bits()) as i32) >> 23;
    let rest = f32::from_bits(value.to_bits().wrapping_sub((twos << 23) as u32));
    let ratio = (rest - 1.0) / (rest + 1.0);
    let square = ratio * ratio;
    twos as f32 * std::f32::consts::LN_2 + 2.0 * ratio * (1.0 + square * (1.0 / 3.0 + square * (0.2 + square / 7.0)))
}

/// `output = input × weights + bias`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Dense {
    /// A row for each input.
    pub weights: Vec<f32>,
    pub bias: Vec<f32>,
}

impl Dense {
    pub fn apply(&self, input: &[f32]) -> Vec<f32> {
        apply(self, input)
    }

    /// `bias` takes the place of the layer's own, so that a window's part can be added once.
    #[inline(always)]
    pub fn apply_to_block(&self, input: &[Lanes], bias: &[f32], output: &mut [Lanes]) {
        const TOGETHER: usize = 8;
        let width = self.bias.len();
        let (groups, rest) = output[..width].as_chunks_mut::<TOGETHER>();
        let done = groups.len() * TOGETHER;
        for (group, first) in groups.iter_mut().zip((0..).step_by(TOGETHER)) {
            let [mut a, mut b, mut c, mut d, mut e, mut f, mut g, mut h] =
                std::array::from_fn(|k| [bias[first + k]; LANES]);
            for (value, row) in input.iter().zip(self.weights.chunks_exact(width)) {
                let weights = &row[first..][..TOGETHER];
                (a, b, c, d) = (
                    fused(a, weights[0], value),
                    fused(b, weights[1], value),
                    fused(c, weights[2], value),
                    fused(d, weights[3], value),
                );
                (e, f, g, h) = (
                    fused(e, weights[4], value),
                    fused(f, weights[5], value),
                    fused(g, weights[6], value),
                    fused(h, weights[7], value),
                );
            }
            *group = [a, b, c, d, e, f, g, h];
        }
        for (output, at) in rest.iter_mut().zip(done..) {
            let mut sum = [bias[at]; LANES];
            for (value, row) in input.iter().zip(self.weights.chunks_exact(width)) {
                sum = fused(sum, row[at], value);
            }
            *output = sum;
        }
    }
}

#[multiversion::multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn apply(layer: &Dense, input: &[f32]) -> Vec<f32> {
    let mut output = layer.bias.clone();
    for (&value, row) in input.iter().zip(layer.weights.chunks_exact(layer.bias.len())) {
        if value != 0.0 {
            output.iter_mut().zip(row).for_each(|(sum, weight)| *sum += weight * value);
        }
    }
    output
}
