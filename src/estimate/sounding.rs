//! What a network makes of a segment: a likelihood over the drift, as a few heavy-tailed bumps.
//!
//! It is a second measurement beside the linear one. So every story is weighed against it, and exact
//! health, anchors, forecasts and hindsight work as they do without it.

use serde::{Deserialize, Serialize};

use super::particles::settings::Output;
use crate::belief::relation::Relation;
use crate::numeric::{Matrix, Vector, Whitener, softmax};

/// The linear measurement is of the same rows, and shares some of the error. This factor on the variance
/// keeps the two together from being too sure.
pub const OVERLAP: f64 = 2.0;

/// That is the safe side for deciding. Intervals take this share of the variance.
pub const UNPADDED: f64 = 0.65;

/// By group; empty where all are linear.
pub type Soundings = Vec<Option<Sounding>>;

pub struct Bump {
    pub drift: Vector,
    pub covariance: Matrix,
    pub log_mass: f64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Sounding {
    /// Each acts on the biases and then the log gains.
    pub bumps: Vec<Relation>,
    /// Each story takes its likeliest bump alone.
    pub commits: bool,
}

impl Sounding {
    /// `doubt` is a factor on the variances. `None` unless all numbers are finite.
    pub fn new(bumps: Vec<Bump>, doubt: f64, degrees_of_freedom: f64, output: Output) -> Option<Self> {
        let mut chances: Vec<f64> = bumps.iter().map(|bump| bump.log_mass).collect();
        softmax(&mut chances);
        let relation = |(Bump { drift, covariance, .. }, chance): (Bump, f64)| {
            let Whitener { inverse_root, log_volume } = Whitener::new(covariance * (OVERLAP * doubt));
            Relation {
                centres: Matrix::from_columns(&[&inverse_root * drift]),
                weights: inverse_root,
                log_mode_shares: vec![0.0],
                log_volume,
                degrees_of_freedom,
                chance: chance.max(f64::MIN_POSITIVE),
                remembers: false,
                began_late: false,
            }
        };
        let is_finite = chances.iter().all(|chance| chance.is_finite());
        let bumps: Vec<Relation> = bumps.into_iter().zip(chances).map(relation).collect();
        let is_sound = |bump: &Relation| bump.weights.iter().chain(&bump.centres).all(|value| value.is_finite());
        (is_finite && !bumps.is_empty() && bumps.iter().all(is_sound))
            .then_some(Self { bumps, commits: output == Output::Map })
    }

    /// The log evidence of a story that is sure of the truth; none is likely to do much better.
    pub fn hope(&self) -> f64 {
        let of = |bump: &Relation| bump.chance.ln() - bump.log_volume - 0.25 * bump.centres.nrows() as f64;
        self.bumps.iter().map(of).fold(f64::MIN, f64::max)
    }
}
