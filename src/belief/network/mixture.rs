//! A mixture of Gaussians whose weights, centres and widths depend on the window.
//!
//! In component `k`, `sharpness × (shear × target − centre)` is standard normal. The shear is
//! lower triangular with ones on its diagonal, and is the same for all windows.

use rand::{Rng, RngExt};
use rand_distr::StandardNormal;
use serde::{Deserialize, Serialize};

use super::energy::Energy;
use super::layers::{LANES, Lanes, each, exp, larger, ln};

/// A component whose log weight is this far below the heaviest is left out.
const NEGLIGIBLE: f32 = 8.0;
/// One with a smaller share of a target's density adds nothing to the derivatives.
const SLIGHT: f32 = 3e-3;
/// Bounds the log sharpness, so that a strange window cannot overflow it.
pub const SHARPEST: f32 = 6.0;
const HALF_LOG_TAU: f32 = 0.918_938_5;

#[derive(Clone, Serialize, Deserialize)]
pub struct Mixture {
    pub size: usize,
    /// For each component, the entries below the diagonal, row by row.
    pub shears: Vec<f32>,
}

/// One component, as a context holds it.
struct Component<'a> {
    log_weight: f32,
    /// The log density at its centre, times its weight.
    log_height: f32,
    shear: &'a [f32],
    centre: &'a [f32],
    sharpness: &'a [f32],
}

impl Component<'_> {
    #[inline(always)]
    fn row(&self, axis: usize) -> &[f32] {
        &self.shear[(axis * axis - axis) / 2..][..axis]
    }
}

impl Mixture {
    #[inline(always)]
    fn components<'a>(&'a self, context: &'a [f32]) -> impl Iterator<Item = Component<'a>> {
        let (size, below) = (self.size, self.size * (self.size - 1) / 2);
        context.chunks_exact(3 + 2 * size).map(move |entry| Component {
            shear: &self.shears[entry[0] as usize * below..][..below],
            log_weight: entry[1],
            log_height: entry[2],
            centre: &entry[3..][..size],
            sharpness: &entry[3 + size..],
        })
    }

    pub fn draw(&self, context: &[f32], random: &mut impl Rng) -> Vec<f32> {
        let mut left: f32 = random.random();
        let reaches = |component: &Component<'_>| {
            left -= component.log_weight.exp();
            left <= 0.0
        };
        let mut target = vec![0.0; self.size];
        let Some(component) = self.components(context).find(reaches).or_else(|| self.components(context).next()) else {
            return target;
        };
        for axis in 0..self.size {
            let sheared: f32 = component.row(axis).iter().zip(&target).map(|(by, value)| by * value).sum();
            let noise: f32 = random.sample(StandardNormal);
            target[axis] = component.centre[axis] + noise / component.sharpness[axis] - sheared;
        }
        target
    }
}

impl Energy for Mixture {
    /// The head gives every component's logit, then their centres, then their log sharpnesses.
    fn prepare(&self, head: Vec<f32>) -> Vec<f32> {
        let (size, count) = (self.size, head.len() / (1 + 2 * self.size));
        let (logits, rest) = head.split_at(count);
        let (centres, sharpnesses) = rest.split_at(count * size);
        let top = logits.iter().copied().fold(f32::MIN, f32::max);
        let log_total = top + ln(logits.iter().map(|logit| exp(logit - top)).sum());
        let mut context = Vec::with_capacity(head.len() + 2 * count);
        for (number, logit) in logits.iter().enumerate().filter(|(_, logit)| **logit > top - NEGLIGIBLE) {
            let logs = sharpnesses[number * size..][..size].iter().map(|log| log.clamp(-SHARPEST, SHARPEST));
            let log_height = logit - log_total + logs.clone().sum::<f32>() - size as f32 * HALF_LOG_TAU;
            context.extend([number as f32, logit - log_total, log_height]);
            context.extend(&centres[number * size..][..size]);
            context.extend(logs.map(exp));
        }
        context
    }

    fn energies(&self, context: &[f32], targets: &[Lanes], energies: &mut [Lanes]) {
        energies_of(self, context, targets, energies);
    }

    fn expand(&self, context: &[f32], target: &[f32], gradient: &mut [f32], curvature: &mut [f32]) -> f32 {
        expand(self, context, target, gradient, curvature)
    }
}

#[multiversion::multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn energies_of(mixture: &Mixture, context: &[f32], targets: &[Lanes], energies: &mut [Lanes]) {
    let mut densities: Vec<Lanes> = Vec::with_capacity(context.len() / (3 + 2 * mixture.size));
    for (block, energy) in targets.chunks_exact(mixture.size).zip(energies) {
        densities.clear();
        let mut top = [f32::MIN; LANES];
        for component in mixture.components(context) {
            let (mut squares, mut shear) = ([0.0; LANES], component.shear.iter());
            for (axis, (centre, sharpness)) in component.centre.iter().zip(component.sharpness).enumerate() {
                let mut apart = each(|lane| block[axis][lane] - centre);
                for (earlier, by) in block[..axis].iter().zip(&mut shear) {
                    apart = each(|lane| apart[lane] + by * earlier[lane]);
                }
                apart = each(|lane| sharpness * apart[lane]);
                squares = each(|lane| squares[lane] + apart[lane] * apart[lane]);
            }
            let density = each(|lane| component.log_height - 0.5 * squares[lane]);
            top = each(|lane| larger(density[lane], top[lane]));
            densities.push(density);
        }
        let mut total = [0.0; LANES];
        for density in &densities {
            total = each(|lane| total[lane] + exp(density[lane] - top[lane]));
        }
        *energy = each(|lane| -top[lane] - ln(total[lane]));
    }
}

/// The second derivative is the components' mean precision, less the covariance of their gradients.
#[multiversion::multiversion(targets("x86_64+avx2"))]
fn expand(mixture: &Mixture, context: &[f32], target: &[f32], gradient: &mut [f32], curvature: &mut [f32]) -> f32 {
    let size = mixture.size;
    let count = context.len() / (3 + 2 * size);
    let (mut scores, mut densities) = (Vec::with_capacity(count * size), Vec::with_capacity(count));
    let mut top = f32::MIN;
    for component in mixture.components(context) {
        let (first, mut density) = (scores.len(), component.log_height);
        // Most components are far off, which their first axes show.
        for axis in 0..size {
            let sheared: f32 = component.row(axis).iter().zip(target).map(|(by, value)| by * value).sum();
            let score = component.sharpness[axis] * (target[axis] + sheared - component.centre[axis]);
            scores.push(score);
            density -= 0.5 * score * score;
            if density < top - 2.0 * NEGLIGIBLE {
                break;
            }
        }
        scores.resize(first + size, 0.0);
        densities.push(density);
        top = top.max(density);
    }
    let total: f32 = densities.iter().map(|density| exp(density - top)).sum();
    gradient.fill(0.0);
    curvature.fill(0.0);
    let add_square = |curvature: &mut [f32], weight: f32, vector: &[f32]| {
        for (row, left) in curvature.chunks_exact_mut(size).zip(vector) {
            row.iter_mut().zip(vector).for_each(|(sum, right)| *sum += weight * left * right);
        }
    };
    let (mut own, mut row) = (vec![0.0; size], Vec::with_capacity(size));
    for ((component, scores), density) in mixture.components(context).zip(scores.chunks_exact(size)).zip(densities) {
        let share = exp(density - top) / total;
        if share < SLIGHT {
            continue;
        }
        own.fill(0.0);
        for (axis, (score, sharpness)) in scores.iter().zip(component.sharpness).enumerate() {
            row.clear();
            row.extend(component.row(axis).iter().chain(&[1.0]).map(|by| by * sharpness));
            own.iter_mut().zip(&row).for_each(|(sum, by)| *sum += by * score);
            add_square(curvature, share, &row);
        }
        gradient.iter_mut().zip(&own).for_each(|(sum, own)| *sum += share * own);
        add_square(curvature, -share, &own);
    }
    add_square(curvature, 1.0, gradient);
    -top - ln(total)
}
