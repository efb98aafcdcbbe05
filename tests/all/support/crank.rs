//! A machine whose channels lie on a curve. An episode sees only a short piece of it, so no linear relation holds.

use std::sync::LazyLock;

use rand::RngExt;
use rand::rngs::ChaCha8Rng;

use super::{Folder, Log, normal};

pub const CHANNELS: [&str; 3] = ["angle", "reach", "lift"];

/// With the default method, trained once; and what `train` said.
pub static TRAINED: LazyLock<(Vec<u8>, serde_json::Value)> = LazyLock::new(|| {
    let folder = Folder::new();
    let report = folder.train(&reference(), "");
    (std::fs::read(folder.path("model")).unwrap(), report)
});

pub fn with_model() -> Folder {
    let folder = Folder::new();
    folder.write("model", &TRAINED.0);
    folder
}

/// Turns the crank by the load, and returns what healthy sensors then read.
pub fn turn(angle: &mut f64, load: f64, random: &mut ChaCha8Rng) -> [f64; 3] {
    *angle = (*angle + 0.04 * load).clamp(-2.0, 2.0);
    [*angle, 1.4 * (2.6 * *angle).sin(), 1.4 * (3.4 * *angle).cos()].map(|value| value + 0.01 * normal(random))
}

pub fn healthy(devices: usize, episodes: usize, seed: u64) -> Log {
    let (mut angle, mut load) = (0.0, 0.0);
    Log::from_rows(&[CHANNELS.as_slice(), &["load"]].concat(), devices, episodes, seed, |_, row, random| {
        angle = if row == 0 { random.random_range(-1.9..1.9) } else { angle };
        let read = turn(&mut angle, load, random);
        load = (0.9 * load + 0.3 * normal(random)).clamp(-1.0, 1.0);
        [read.as_slice(), &[load]].concat()
    })
}

pub fn reference() -> Log {
    healthy(12, 24, 700)
}
