//! Trains each kind of network on a known distribution, and checks the energy that the run-time kernels give.

use rand::RngExt;
use rand_distr::StandardNormal;

use super::examples::Examples;
use super::train_kind;
use super::trainer::TrainingPlan;
use undrift_core::numeric::seeded;
use undrift_core::observation::network::window::{Encoding, Windowing};
use undrift_core::observation::network::{Network, NetworkKind};

const NOISE: f32 = 0.2;

/// The first target follows the feature, and the second the first.
fn examples(count: usize, seed: u64) -> Examples {
    let mut examples = Examples { count, ..Examples::default() };
    let mut random = seeded(seed, 0);
    for _ in 0..count {
        let draws: [f32; 3] = std::array::from_fn(|_| random.sample(StandardNormal));
        let first = 0.5 * draws[0] + NOISE * draws[1];
        examples.features.push(draws[0]);
        examples.targets.extend([first, 0.3 - first + NOISE * draws[2]]);
    }
    examples
}

fn trained(kind: NetworkKind, steps: usize, learning_rate: f64) -> Result<Network, String> {
    let windowing =
        Windowing { encoding: Encoding::Scaled, lags: vec![1], steps: vec![1.0], floors: vec![0.0], whole: 1.0 };
    let plan =
        TrainingPlan { training: &examples(5000, 0), held_out: &examples(1000, 1), steps, learning_rate, seed: 0 };
    train_kind(kind, plan, &windowing)
}

#[test]
fn the_mixture_and_the_flow_reach_the_laws_entropy() {
    let held_out = examples(4000, 2);
    let entropy = 1.0 + (std::f32::consts::TAU * NOISE * NOISE).ln();
    for kind in [NetworkKind::Mixture, NetworkKind::Flow] {
        let network = trained(kind, 400, 0.01).unwrap();
        let energy =
            |(feature, target): (&f32, &[f32])| network.energy(&network.context(&network.embed(&[*feature])), target);
        let mean = held_out.features.iter().zip(held_out.targets.chunks(2)).map(energy).sum::<f32>() / 4000.0;
        assert!((mean - entropy).abs() < 0.1, "{kind:?}: {mean} for {entropy}");
    }
}

#[test]
fn the_distilled_energy_is_lowest_at_the_laws_mode() {
    let network = trained(NetworkKind::Diffusion, 2000, 0.01).unwrap();
    for feature in [-1.0, 0.0, 1.0] {
        let context = network.context(&network.embed(&[feature]));
        let grid = (0..101 * 101).map(|at| [at / 101, at % 101].map(|step| step as f32 * 0.03 - 1.5));
        let (_, [first, second]) =
            grid.map(|point| (network.energy(&context, &point), point)).min_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
        assert!(
            (first - 0.5 * feature).abs() < NOISE && (second - 0.3 + 0.5 * feature).abs() < NOISE,
            "{feature}: {first}, {second}"
        );
    }
}

#[test]
fn training_that_diverges_gives_no_network() {
    for kind in [NetworkKind::Mixture, NetworkKind::Flow, NetworkKind::Diffusion] {
        assert!(trained(kind, 100, 1e6).is_err_and(|why| why.contains("diverged")), "{kind:?}");
    }
}
