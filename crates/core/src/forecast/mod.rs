//! The empirical-Bayes prior for a device's next episode, learned from its own past and from the fleet's.
//!
//! Each finished episode gives additive [statistics](sufficient_stats) in fixed point. A sliding [window] of them is
//! summed into the [fleet_stats], which give each cohort a [prior]: the rates of [transitions], an
//! [autoregression](var), and the radii of the [conformal] sets. A device blends that with its own [history].

pub mod conformal;
pub mod fleet_stats;
pub mod history;
pub mod moments;
pub mod prior;
pub mod settings;
pub mod sufficient_stats;
pub mod supplied;
pub mod transitions;
pub mod var;
pub mod window;

use serde::{Deserialize, Serialize};

/// How a device's sensors are behaving as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Regime {
    /// All but a few are exactly healthy.
    Sparse,
    /// All are off, and stay as they are.
    Steady,
    /// All move a little from episode to episode.
    Autoregressive,
    /// All have just taken another calibration.
    Redraw,
}

pub const REGIMES: [Regime; 4] = [Regime::Sparse, Regime::Steady, Regime::Autoregressive, Regime::Redraw];

/// A probability for each of [`REGIMES`].
pub type ByRegime = [f64; 4];

/// A cohort's name. The usual one is empty, and empty `String`s point at no memory, which makes comparing them
/// very slow on some processors.
pub type Cohort = std::sync::Arc<str>;
