//! Energy evaluations a second on one thread, beside the same networks compiled by JAX.
//!
//! `PYTHON` names an interpreter that has JAX. The networks have the sizes that `train` gives four channels.

use std::error::Error;
use std::hint::black_box;
use std::process::{Command, Stdio};
use std::time::Instant;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use undrift_core::observation::network::energy::Energy;
use undrift_core::observation::network::layers::{Dense, LANES, Lanes, each};
use undrift_core::observation::network::{distilled::Distilled, flow::Flow, mixture::Mixture};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const PARTICLES: usize = 256;
const WINDOWS: usize = 64;
const SIZE: usize = 8;
const COMPONENTS: usize = 40;
const COUPLINGS: usize = 6;
const FLOW_WIDTH: usize = 32;
const DISTILLED_WIDTH: usize = 48;
const ROUNDS: usize = 200;

fn numbers(count: usize, size: f32, random: &mut ChaCha8Rng) -> Vec<f32> {
    (0..count).map(|_| random.random_range(-size..size)).collect()
}

fn layers(widths: [usize; 4], random: &mut ChaCha8Rng) -> [Dense; 3] {
    let mut dense = |inputs: usize, outputs: usize| Dense {
        weights: numbers(inputs * outputs, (inputs as f32).sqrt().recip(), random),
        bias: numbers(outputs, 0.2, random),
    };
    [0, 1, 2].map(|layer| dense(widths[layer], widths[layer + 1]))
}

/// Its `energies`, and the `seconds` of its best round.
fn peer(case: &Value) -> Result<Value> {
    let python = std::env::var("PYTHON").unwrap_or_else(|_| "python3".to_owned());
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/networks/peer.py");
    let mut child = Command::new(python).arg(script).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let sent = child.stdin.take().map(|input| serde_json::to_writer(std::io::BufWriter::new(input), case));
    let output = child.wait_with_output()?;
    if !output.status.success() {
        return Err("the peer failed. Install JAX with `pip install jax`, and set PYTHON to its interpreter.".into());
    }
    sent.transpose()?;
    Ok(serde_json::from_slice(&output.stdout)?)
}

fn compare(name: &str, law: &(impl Energy + serde::Serialize), head: usize, random: &mut ChaCha8Rng) -> Result<()> {
    let heads: Vec<Vec<f32>> = (0..WINDOWS).map(|_| numbers(head, 0.7, random)).collect();
    let targets: Vec<Vec<f32>> = (0..PARTICLES).map(|_| numbers(SIZE, 1.5, random)).collect();
    let blocks: Vec<Lanes> =
        targets.chunks(LANES).flat_map(|block| (0..SIZE).map(|axis| each(|lane| block[lane][axis]))).collect();
    let mut energies = vec![[[0.0; LANES]; PARTICLES / LANES]; WINDOWS];
    let round = |_| {
        let began = Instant::now();
        for (head, energies) in heads.iter().zip(&mut energies) {
            law.energies(&law.prepare(head.clone()), black_box(&blocks), energies);
        }
        began.elapsed().as_secs_f64()
    };
    let own = (0..ROUNDS).map(round).fold(f64::MAX, f64::min);

    let answer = peer(&json!({"name": name, "law": law, "heads": heads, "targets": targets, "rounds": ROUNDS}))?;
    let (theirs, other): (Vec<f32>, f64) = serde_json::from_value(json!([answer["energies"], answer["seconds"]]))?;
    let ours = energies.as_flattened().as_flattened();
    if ours.len() != theirs.len()
        || !ours.iter().zip(theirs).all(|(ours, theirs)| (ours - theirs).abs() < 1e-3 * (1.0 + theirs.abs()))
    {
        return Err(format!("the two disagree about the energies of the {name}").into());
    }
    let millions = |seconds: f64| (WINDOWS * PARTICLES) as f64 / seconds / 1e6;
    println!("{name:10} {:8.2} {:8.2} {:6.2}", millions(own), millions(other), other / own);
    Ok(())
}

fn main() -> Result<()> {
    let random = &mut ChaCha8Rng::seed_from_u64(0);
    println!(
        "Million energies a second, at {PARTICLES} particles:\n{:10} {:>8} {:>8} {:>6}",
        "", "undrift", "JAX", "ratio"
    );
    let mixture = Mixture::new(SIZE, numbers(COMPONENTS * SIZE * (SIZE - 1) / 2, 0.3, random));
    compare("mixture", &mixture, COMPONENTS * (1 + 2 * SIZE), random)?;
    let couplings = (0..COUPLINGS).map(|_| layers([SIZE, FLOW_WIDTH, FLOW_WIDTH, 2 * SIZE], random)).collect();
    compare("flow", &Flow { size: SIZE, couplings }, 2 * SIZE + COUPLINGS * FLOW_WIDTH, random)?;
    let distilled = Distilled { size: SIZE, layers: layers([SIZE, DISTILLED_WIDTH, DISTILLED_WIDTH, 1], random) };
    compare("diffusion", &distilled, 2 * SIZE + DISTILLED_WIDTH + 1, random)
}
