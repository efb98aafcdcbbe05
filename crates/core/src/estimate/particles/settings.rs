//! The settings of the particles and of AFORL's candidates. They apply only where the model has a network.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::{Result, check_rules};

/// Which point of a posterior with several modes is reported and applied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PointEstimate {
    /// The mean over all modes.
    #[default]
    Mean,
    /// The likeliest mode alone.
    Map,
}

/// Bayes-FORL's sampler.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ParticleSettings {
    /// The number of particles.
    pub count: usize,
    /// The particles are resampled when the effective sample size falls below this share of their number.
    pub resample_below: f64,
    /// The number of Metropolis moves that each particle makes after a resampling.
    pub moves: usize,
    /// The share of the particles drawn from a broad prior, in case the forecast and the linear posterior are wrong.
    pub safety: f64,
    /// The most windows of rows that the network evaluates; those of a longer segment are subsampled evenly.
    pub windows: usize,
    /// The factor by which a window's weight shrinks with each later row; 1 forgets nothing.
    pub forgetting: f64,
    /// A factor on the temperature that `train` measured; above 1, the network counts for less.
    pub temperature: f64,
    /// Which point of the posterior is reported and applied.
    pub output: PointEstimate,
    /// The seed of the particles' random numbers.
    pub seed: u64,
}

impl Default for ParticleSettings {
    fn default() -> Self {
        Self {
            count: 256,
            resample_below: 0.5,
            moves: 2,
            safety: 0.3,
            windows: 64,
            forgetting: 1.0,
            temperature: 1.0,
            output: PointEstimate::Mean,
            seed: 0,
        }
    }
}

/// AFORL's selector.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AforlSettings {
    /// How many candidates an episode starts with.
    pub candidates: usize,
    /// The largest number of candidates.
    pub most_candidates: usize,
    /// The number of candidates grows while the best two scores are closer than this.
    pub confident_gap: f64,
    /// The residual that a good candidate may leave, in sigmas.
    pub noise: f64,
    /// The lowest and the highest gain that a fit may have.
    pub gains: [f64; 2],
}

impl Default for AforlSettings {
    fn default() -> Self {
        Self { candidates: 16, most_candidates: 256, confident_gap: 1.0, noise: 0.05, gains: [0.5, 2.0] }
    }
}

pub fn check(particles: &ParticleSettings, aforl: &AforlSettings) -> Result<()> {
    let is_share = |share: f64| (0.0..=1.0).contains(&share);
    let is_size = |size: f64| (1e-3..=1e3).contains(&size);
    let &ParticleSettings { count, resample_below, moves, safety, windows, forgetting, temperature, .. } = particles;
    let &AforlSettings { candidates, most_candidates, confident_gap, noise, gains: [low, high] } = aforl;
    let holds_one = (1e-3..=1.0).contains(&low) && (1.0..=1e3).contains(&high);
    check_rules(&[
        ((16..=65_536).contains(&count), "particles.count", "from 16 to 65536"),
        (is_share(resample_below), "particles.resample_below", "from 0 to 1"),
        (moves <= 100, "particles.moves", "at most 100"),
        (is_share(safety), "particles.safety", "from 0 to 1"),
        ((2..=4096).contains(&windows), "particles.windows", "from 2 to 4096"),
        (is_share(forgetting) && forgetting > 0.0, "particles.forgetting", "above 0, and at most 1"),
        (is_size(temperature), "particles.temperature", "from 0.001 to 1000"),
        ((2..=65_536).contains(&most_candidates), "aforl.most_candidates", "from 2 to 65536"),
        ((2..=most_candidates).contains(&candidates), "aforl.candidates", "from 2 to aforl.most_candidates"),
        (confident_gap >= 0.0, "aforl.confident_gap", "zero or more"),
        (is_size(noise), "aforl.noise", "from 0.001 to 1000"),
        (holds_one, "aforl.gains", "two gains above zero with 1 between them, such as [0.5, 2]"),
    ])
}
