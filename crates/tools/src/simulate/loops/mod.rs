//! Simulated machines in closed loop with a frozen controller, which acts on an estimate of the state.

pub mod maze;
pub mod tanks;

use undrift_core::numeric::Random;

pub trait Plant: Clone + Send + Sync {
    const NAME: &'static str;
    const CHANNELS: &'static [&'static str];
    const ACTIONS: &'static [&'static str];
    /// The rows in an episode.
    const ROWS: usize;

    /// A random state at the start of an episode.
    fn new(random: &mut Random) -> Self;

    fn state(&self) -> Vec<f64>;

    /// Moves the state, as far as the machine allows.
    fn nudge(&mut self, by: &[f64]);

    /// The controller. Each action is within plus and minus one.
    fn act(&self, estimate: &[f64]) -> Vec<f64>;

    /// Returns the reward.
    fn step(&mut self, action: &[f64], random: &mut Random) -> f64;
}
