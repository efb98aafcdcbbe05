//! The interface that all kinds of network share.

use super::layers::{LANES, Lanes};

/// The step of finite differences. It is about as fine as the noise that targets are trained with.
const STEP: f32 = 0.04;

/// `−log p(target | window)`, up to a constant of the window.
pub trait Energy {
    /// Turns the head's output into the window's context.
    fn prepare(&self, head: Vec<f32>) -> Vec<f32> {
        head
    }

    /// `targets` are blocks of particles, each with an entry per dimension. `energies` has one entry per block.
    fn energies(&self, context: &[f32], targets: &[Lanes], energies: &mut [Lanes]);

    /// Returns the energy of one target, and fills in its first and second derivatives.
    fn expand(&self, context: &[f32], target: &[f32], gradient: &mut [f32], curvature: &mut [f32]) -> f32 {
        by_differences(self, context, target, gradient, curvature)
    }
}

/// Evaluates the target, a step either way along each axis, and the same along each pair's diagonal.
pub fn by_differences(
    density: &(impl Energy + ?Sized),
    context: &[f32],
    target: &[f32],
    gradient: &mut [f32],
    curvature: &mut [f32],
) -> f32 {
    let size = target.len();
    let pairs = || (0..size).flat_map(|first| (0..=first).map(move |second| (first, second)));
    let blocks = (1 + size * (size + 1)).div_ceil(LANES);
    let mut points: Vec<Lanes> = (0..blocks).flat_map(|_| target.iter().map(|&value| [value; LANES])).collect();
    for (number, (first, second)) in pairs().enumerate() {
        for (point, step) in [(2 * number + 1, STEP), (2 * number + 2, -STEP)] {
            for axis in [first, second] {
                points[point / LANES * size + axis][point % LANES] = target[axis] + step;
            }
        }
    }
    let mut energies = vec![[0.0; LANES]; blocks];
    density.energies(context, &points, &mut energies);
    let energies = energies.as_flattened();
    let ends = |first: usize, second: usize| &energies[first * (first + 1) + 2 * second + 1..][..2];
    let bend = |first, second| (ends(first, second).iter().sum::<f32>() - 2.0 * energies[0]) / (STEP * STEP);
    for (first, second) in pairs() {
        let mut value = bend(first, second);
        if first == second {
            gradient[first] = (ends(first, first)[0] - ends(first, first)[1]) / (2.0 * STEP);
        } else {
            value = 0.5 * (value - bend(first, first) - bend(second, second));
        }
        (curvature[first * size + second], curvature[second * size + first]) = (value, value);
    }
    energies[0]
}
