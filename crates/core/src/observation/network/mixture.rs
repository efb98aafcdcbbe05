//! A mixture of Gaussians whose weights, centres and widths depend on the window.
//!
//! In component `k`, `sharpness × (shear × target − centre)` is standard normal. The shear is
//! lower triangular with ones on its diagonal, and is the same for all windows.

use std::sync::OnceLock;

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
    size: usize,
    /// For each component, the entries below the diagonal, row by row.
    pub shears: Vec<f32>,
    /// The same in full, by rows and by columns, each padded to whole chunks.
    #[serde(skip)]
    lines: OnceLock<[Vec<ComponentLanes>; 2]>,
}

/// Derivatives are of one target, so they are vectorised over its axes, this many at a time.
const CHUNK: usize = 8;
type ComponentLanes = [f32; CHUNK];

/// One component, as a context holds it.
struct MixtureComponent<'a> {
    number: usize,
    log_weight: f32,
    /// The log density at its centre, times its weight.
    log_height: f32,
    shear: &'a [f32],
    centre: &'a [f32],
    sharpness: &'a [f32],
}

impl MixtureComponent<'_> {
    #[inline(always)]
    fn row(&self, axis: usize) -> &[f32] {
        &self.shear[(axis * axis - axis) / 2..][..axis]
    }
}

impl Mixture {
    pub fn new(size: usize, shears: Vec<f32>) -> Self {
        Self { size, shears, lines: OnceLock::new() }
    }

    fn lines(&self) -> &[Vec<ComponentLanes>; 2] {
        let size = self.size;
        let chunks = self.size.div_ceil(CHUNK);
        let unpack = |by_columns: bool| {
            let mut lines = Vec::new();
            for shear in self.shears.chunks_exact(size * (size - 1) / 2) {
                let mut square = vec![[0.0; CHUNK]; size * chunks];
                for (row, column) in (0..size).flat_map(|row| (0..=row).map(move |column| (row, column))) {
                    let (line, place) = if by_columns { (column, row) } else { (row, column) };
                    square[line * chunks + place / CHUNK][place % CHUNK] =
                        if row == column { 1.0 } else { shear[(row * row - row) / 2 + column] };
                }
                lines.extend(square);
            }
            lines
        };
        self.lines.get_or_init(|| [false, true].map(unpack))
    }

    /// `size` is the mixture's.
    #[inline(always)]
    fn component<'a>(&'a self, size: usize, entry: &'a [f32]) -> MixtureComponent<'a> {
        let number = entry[0] as u32 as usize;
        let below = size * (size - 1) / 2;
        MixtureComponent {
            number,
            shear: &self.shears[number * below..][..below],
            log_weight: entry[1],
            log_height: entry[2],
            centre: &entry[3..][..size],
            sharpness: &entry[3 + size..][..size],
        }
    }

    fn components<'a>(&'a self, context: &'a [f32]) -> impl Iterator<Item = MixtureComponent<'a>> {
        context.chunks_exact(3 + 2 * self.size).map(|entry| self.component(self.size, entry))
    }

    pub fn draw(&self, context: &[f32], random: &mut impl Rng) -> Vec<f32> {
        let mut left: f32 = random.random();
        let reaches = |component: &MixtureComponent<'_>| {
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
        let size = self.size;
        let count = head.len() / (1 + 2 * self.size);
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
    let size = mixture.size;
    let mut densities: Vec<Lanes> = Vec::with_capacity(context.len() / (3 + 2 * size));
    for (block, energy) in targets.chunks_exact(size).zip(energies) {
        densities.clear();
        let mut top = [f32::MIN; LANES];
        for entry in context.chunks_exact(3 + 2 * size) {
            let component = mixture.component(size, entry);
            let mut squares = [0.0; LANES];
            let mut shear = component.shear.iter();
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

#[inline(always)]
fn add_scaled(sums: &mut [ComponentLanes], weight: f32, values: &[ComponentLanes]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum = std::array::from_fn(|at| sum[at] + weight * value[at]);
    }
}

/// Adds the outer product of a vector's first `length` entries to a matrix whose rows are as long as the vector.
#[inline(always)]
fn add_square(matrix: &mut [ComponentLanes], weight: f32, vector: &[ComponentLanes], length: usize) {
    for (row, left) in matrix.chunks_exact_mut(vector.len()).zip(&vector.as_flattened()[..length]) {
        add_scaled(row, weight * left, &vector[..length.div_ceil(CHUNK)]);
    }
}

#[multiversion::multiversion(targets("x86_64+avx2"))]
fn expand(mixture: &Mixture, context: &[f32], target: &[f32], gradient: &mut [f32], curvature: &mut [f32]) -> f32 {
    // With few channels, the loops cost more than their bodies unless the compiler knows their length.
    match mixture.size {
        4 => expand_in(4, mixture, context, target, gradient, curvature),
        6 => expand_in(6, mixture, context, target, gradient, curvature),
        8 => expand_in(8, mixture, context, target, gradient, curvature),
        size => expand_in(size, mixture, context, target, gradient, curvature),
    }
}

/// The second derivative is the components' mean precision, less the covariance of their gradients.
#[inline(always)]
fn expand_in(
    size: usize,
    mixture: &Mixture,
    context: &[f32],
    target: &[f32],
    gradient: &mut [f32],
    curvature: &mut [f32],
) -> f32 {
    let chunks = size.div_ceil(CHUNK);
    let [rows, columns] = mixture.lines();
    let target = &target[..size];
    let square = size * chunks;
    let count = context.len() / (3 + 2 * size);
    let mut room = vec![[0.0; CHUNK]; (count + size + 2) * chunks];
    let (scores, room) = room.split_at_mut(count * chunks);
    let (bends, room) = room.split_at_mut(square);
    let (slope, own) = room.split_at_mut(chunks);
    let mut densities = Vec::with_capacity(count);
    let mut top = f32::MIN;
    for (entry, scores) in context.chunks_exact(3 + 2 * size).zip(scores.chunks_exact_mut(chunks)) {
        let component = mixture.component(size, entry);
        let columns = &columns[component.number * square..][..square];
        for (chunk, scores) in scores.iter_mut().enumerate() {
            let mut sum = [0.0; CHUNK];
            for axis in 0..size.min((chunk + 1) * CHUNK) {
                sum = std::array::from_fn(|at| sum[at] + target[axis] * columns[axis * chunks + chunk][at]);
            }
            *scores = sum;
        }
        let scores = &mut scores.as_flattened_mut()[..size];
        let mut squares = 0.0;
        for (axis, score) in scores.iter_mut().enumerate() {
            *score = component.sharpness[axis] * (*score - component.centre[axis]);
            squares += *score * *score;
        }
        densities.push(component.log_height - 0.5 * squares);
        top = larger(component.log_height - 0.5 * squares, top);
    }
    densities.iter_mut().for_each(|density| *density = exp(*density - top));
    let total: f32 = densities.iter().sum();
    for (at, density) in densities.into_iter().enumerate() {
        let share = density / total;
        if share < SLIGHT {
            continue;
        }
        let component = mixture.component(size, &context[at * (3 + 2 * size)..]);
        let scores = &scores[at * chunks..][..chunks];
        let rows = rows[component.number * square..][..square].chunks_exact(chunks);
        own.fill([0.0; CHUNK]);
        for (axis, ((row, score), sharpness)) in rows.zip(scores.as_flattened()).zip(component.sharpness).enumerate() {
            add_scaled(own, sharpness * score, row);
            add_square(bends, share * sharpness * sharpness, row, axis + 1);
        }
        add_scaled(slope, share, own);
        add_square(bends, -share, own, size);
    }
    add_square(bends, 1.0, slope, size);
    gradient.copy_from_slice(&slope.as_flattened()[..size]);
    for (row, bend) in curvature.chunks_exact_mut(size).zip(bends.chunks_exact(chunks)) {
        row.copy_from_slice(&bend.as_flattened()[..size]);
    }
    -top - ln(total)
}
