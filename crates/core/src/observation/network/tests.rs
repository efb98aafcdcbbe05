//! The kernels against plain arithmetic in double precision, and the densities against their integrals.

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;

use super::distilled::{Distilled, MAGNIFIED};
use super::energy::by_differences;
use super::flow::{FIRST_STRETCH, Flow, STRETCH, moves};
use super::layers::{Dense, LANES, Lanes, each, exp, ln};
use super::mixture::Mixture;
use super::window::{Centre, Encoding, RowWindow, Windowing};
use super::{Density, NetworkKind};

const KINDS: [NetworkKind; 3] = [NetworkKind::Mixture, NetworkKind::Flow, NetworkKind::Diffusion];
const COMPONENTS: usize = 5;
const WIDTH: usize = 10;

pub fn numbers(count: usize, size: f32, random: &mut ChaCha8Rng) -> Vec<f32> {
    (0..count).map(|_| size * random.sample::<f32, _>(StandardNormal)).collect()
}

fn dense(inputs: usize, outputs: usize, random: &mut ChaCha8Rng) -> Dense {
    let weights = numbers(inputs * outputs, 0.5 / (inputs as f32).sqrt(), random);
    Dense { weights, bias: numbers(outputs, 0.2, random) }
}

/// With random weights, and a head's output for it.
pub fn any_density(kind: NetworkKind, size: usize, random: &mut ChaCha8Rng) -> (Density, Vec<f32>) {
    let mut layers = |outputs| [dense(size, WIDTH, random), dense(WIDTH, WIDTH, random), dense(WIDTH, outputs, random)];
    let (density, head) = match kind {
        NetworkKind::Flow => {
            (Density::Flow(Flow { size, couplings: (0..4).map(|_| layers(2 * size)).collect() }), 2 * size + 4 * WIDTH)
        }
        NetworkKind::Diffusion => (Density::Distilled(Distilled { size, layers: layers(1) }), 2 * size + WIDTH + 1),
        NetworkKind::Mixture => {
            let shears = numbers(COMPONENTS * size * (size - 1) / 2, 0.3, random);
            (Density::Mixture(Mixture::new(size, shears)), COMPONENTS * (1 + 2 * size))
        }
    };
    (density, numbers(head, 0.4, random))
}

fn through(layer: &Dense, input: &[f64], bias: &[f32], bend: fn(f64) -> f64) -> Vec<f64> {
    let sum = |out: usize| {
        input.iter().enumerate().map(|(at, value)| value * f64::from(layer.weights[at * bias.len() + out])).sum::<f64>()
    };
    (0..bias.len()).map(|out| bend(sum(out) + f64::from(bias[out]))).collect()
}

/// One target's energy, from the formulas alone.
pub fn plain_energy(density: &Density, head: &[f32], target: &[f64]) -> f64 {
    let size = target.len();
    let of = |at: usize| f64::from(head[at]);
    let normal = |score: f64| 0.5 * (score * score + std::f64::consts::TAU.ln());
    match density {
        Density::Mixture(mixture) => {
            let mut shears = mixture.shears.iter();
            let mut component = |number: usize| {
                let mut energy = |axis: usize| {
                    let sheared: f64 = (0..axis).map(|other| target[other] * f64::from(*shears.next().unwrap())).sum();
                    let [centre, log] = [0, COMPONENTS * size].map(|skip| of(COMPONENTS + skip + number * size + axis));
                    normal(log.exp() * (target[axis] + sheared - centre)) - log
                };
                (of(number) - (0..size).map(&mut energy).sum::<f64>()).exp()
            };
            (0..COMPONENTS).map(|number| of(number).exp()).sum::<f64>().ln()
                - (0..COMPONENTS).map(&mut component).sum::<f64>().ln()
        }
        Density::Flow(flow) => {
            let bounded = |value: f64, limit: f32| value / (value / f64::from(limit)).hypot(1.0);
            let logs: Vec<f64> = (0..size).map(|axis| bounded(of(size + axis), FIRST_STRETCH)).collect();
            let mut state: Vec<f64> = (0..size).map(|axis| (target[axis] - of(axis)) * logs[axis].exp()).collect();
            let mut stretched: f64 = logs.iter().sum();
            for (number, [first, second, third]) in flow.couplings.iter().enumerate() {
                let kept: Vec<f64> =
                    (0..size).map(|axis| state[axis] * f64::from(!moves(size, number, axis))).collect();
                let hidden = through(first, &kept, &head[2 * size + number * WIDTH..][..WIDTH], |value| value.max(0.0));
                let hidden = through(second, &hidden, &second.bias, |value| value.max(0.0));
                let change = through(third, &hidden, &third.bias, |value| value);
                for axis in (0..size).filter(|&axis| moves(size, number, axis)) {
                    let log = bounded(change[size + axis], STRETCH);
                    (state[axis], stretched) = ((state[axis] - change[axis]) * log.exp(), stretched + log);
                }
            }
            state.into_iter().map(normal).sum::<f64>() - stretched
        }
        Density::Distilled(Distilled { layers: [first, second, third], .. }) => {
            let ramp = |value: f64| 0.5 * (value + value.hypot(1.0));
            let input: Vec<f64> = target.iter().map(|value| value * f64::from(MAGNIFIED)).collect();
            let hidden = through(second, &through(first, &input, &head[2 * size..][..WIDTH], ramp), &second.bias, ramp);
            let bowl: f64 =
                (0..size).map(|axis| 0.5 * (of(size + axis).exp() * (target[axis] - of(axis))).powi(2)).sum();
            bowl + through(third, &hidden, &head[2 * size + WIDTH..], |value| value)[0]
        }
    }
}

fn energies(density: &Density, head: &[f32], targets: &[Vec<f32>]) -> Vec<f32> {
    let block =
        |block: &[Vec<f32>]| (0..block[0].len()).map(|axis| each(|lane| block[lane][axis])).collect::<Vec<Lanes>>();
    let (blocks, mut energies): (Vec<Lanes>, _) =
        (targets.chunks(LANES).flat_map(block).collect(), vec![[0.0; LANES]; targets.len() / LANES]);
    density.energy().energies(&density.energy().prepare(head.to_vec()), &blocks, &mut energies);
    energies.concat()
}

#[test]
fn the_quick_functions_agree_with_the_library() {
    for step in -800..=800 {
        let power = step as f32 * 0.0999;
        assert!((f64::from(exp(power)) / f64::from(power).exp() - 1.0).abs() < 2e-5, "{power}");
        assert!((ln(power.exp()) - power).abs() < 2e-5, "{power}");
    }
    assert!(exp(f32::NEG_INFINITY) < 1e-30 && exp(f32::INFINITY).is_finite() && exp(f32::NAN).is_finite());
}

#[test]
fn vectorised_energies_are_the_scalar_ones() {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    for (kind, size) in KINDS.into_iter().flat_map(|kind| [2, 3, 8, 14].map(|size| (kind, size))) {
        let (density, head) = any_density(kind, size, &mut random);
        let targets: Vec<Vec<f32>> = (0..3 * LANES).map(|_| numbers(size, 1.0, &mut random)).collect();
        for (target, energy) in targets.iter().zip(energies(&density, &head, &targets)) {
            let exact = plain_energy(&density, &head, &target.iter().map(|&value| value.into()).collect::<Vec<_>>());
            let error = (f64::from(energy) - exact).abs();
            assert!(error < 1e-4 * (1.0 + exact.abs()), "{kind:?} of {size}: {energy} for {exact}");
        }
    }
}

#[test]
fn the_densities_of_the_flow_and_the_mixture_integrate_to_one() {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let [mixture, flow, _] = KINDS;
    for (kind, size, points) in [(flow, 2, 400usize), (flow, 2, 400), (flow, 3, 96), (mixture, 2, 400)] {
        let (density, head) = any_density(kind, size, &mut random);
        let step = 24.0 / points as f32;
        let point =
            |at: usize| (0..size).map(|axis| (at / points.pow(axis as u32) % points) as f32 * step - 12.0).collect();
        let grid: Vec<Vec<f32>> = (0..points.pow(size as u32)).map(point).collect();
        let mass = |energy: f32| f64::from((-energy).exp() * step.powi(size as i32));
        let total: f64 = energies(&density, &head, &grid).into_iter().map(mass).sum();
        assert!((total - 1.0).abs() < 5e-3, "{kind:?} of {size}: {total}");
    }
}

#[test]
fn the_mixtures_own_derivatives_are_those_by_differences() {
    let mut random = ChaCha8Rng::seed_from_u64(2);
    for _ in 0..20 {
        let (density, head) = any_density(NetworkKind::Mixture, 4, &mut random);
        let context = density.energy().prepare(head);
        let target = numbers(4, 0.6, &mut random);
        let [mut own, mut other] = [[0.0; 20]; 2];
        let ((gradient, curvature), (slope, bend)) = (own.split_at_mut(4), other.split_at_mut(4));
        let energy = density.energy().expand(&context, &target, gradient, curvature);
        assert!((energy - by_differences(density.energy(), &context, &target, slope, bend)).abs() < 1e-3);
        // Components with a slight share are left out of the mixture's own.
        let agrees = own.iter().zip(other).all(|(own, other)| (own - other).abs() < 0.1 + 0.05 * other.abs());
        assert!(agrees, "{own:?} {other:?}");
    }
}

#[test]
fn the_mixtures_draws_follow_its_density() {
    let mut random = ChaCha8Rng::seed_from_u64(3);
    let (density, head) = any_density(NetworkKind::Mixture, 2, &mut random);
    let (Density::Mixture(mixture), context) = (&density, density.energy().prepare(head.clone())) else {
        unreachable!()
    };
    let is_in_square = |draw: &Vec<f32>| draw.iter().all(|value| (0.0..1.0).contains(value));
    let share = (0..40_000).map(|_| mixture.draw(&context, &mut random)).filter(is_in_square).count() as f64 / 40_000.0;
    let in_cell =
        |at: usize| (-plain_energy(&density, &head, &[at / 50, at % 50].map(|step| (step as f64 + 0.5) / 50.0))).exp();
    assert!((share - (0..2500).map(in_cell).sum::<f64>() / 2500.0).abs() < 0.005);
}

#[test]
fn no_gain_or_offset_moves_the_features() {
    let mut random = ChaCha8Rng::seed_from_u64(4);
    let (gains, offsets) = ([1.7, 0.4, 1.0], [-3.0, 0.8, 0.0]);
    let encodings = [Centre::Mean, Centre::Median, Centre::Huber].map(Encoding::Logarithms);
    for encoding in encodings.into_iter().chain([Encoding::Scaled, Encoding::Raw]) {
        let lags = Windowing::geometric_lags(21);
        let windowing = Windowing { encoding, lags, steps: vec![1.0; 2], floors: vec![1e-9; 2], whole: 100.0 };
        let [mut healthy, mut drifted] = [RowWindow::default(), RowWindow::default()];
        let mut moved = 0f32;
        for age in 0..60 {
            let row: Vec<f64> = numbers(3, 1.0, &mut random).into_iter().map(f64::from).collect();
            healthy.push(&windowing, row.iter().copied());
            drifted.push(&windowing, (0..3).map(|column| gains[column] * row[column] + offsets[column]));
            let [before, after] = [&healthy, &drifted].map(|window| windowing.split(window, age.into()));
            if age >= 21 || !matches!(encoding, Encoding::Logarithms(_)) {
                moved = before.features.iter().zip(&after.features).map(|(a, b)| (a - b).abs()).fold(moved, f32::max);
            }
            if encoding == Encoding::Scaled && age > 0 {
                assert!((after.target[2] - before.target[2] - 1.7f32.ln()).abs() < 1e-5);
            }
        }
        assert_eq!(moved < 1e-4, encoding != Encoding::Raw, "{encoding:?}: {moved}");
    }
}

#[test]
fn a_channel_at_rest_is_flagged_and_says_nothing_of_its_gain() {
    for encoding in [Encoding::Scaled, Encoding::Logarithms(Centre::Huber)] {
        let windowing = Windowing { encoding, lags: vec![1, 2], steps: vec![1.0], floors: vec![0.01], whole: 100.0 };
        let mut window = RowWindow::default();
        (0..3).for_each(|_| assert!(window.push(&windowing, [2.0].into_iter())));
        let split = windowing.split(&window, 3.0);
        assert!(split.features.iter().chain(&split.target).all(|value| value.is_finite()));
        assert_eq!((split.features.last(), split.scaled), (Some(&1.0), vec![false]));
    }
}
