//! The settings for learning from the fleet.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::{Result, check_rules};

/// The form of the autoregressive forecast, for devices whose sensors all move from episode to episode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Forecaster {
    /// Every bias and gain may depend on the past of every other, with shrinkage.
    #[default]
    Var,
    /// Channels move together only through a few common factors.
    Factor,
    /// Each bias and gain follows its own past alone.
    Ar,
}

/// What devices learn from one another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct FleetSettings {
    /// False freezes the fleet prior at the model's, so that a device's output depends on its own rows alone.
    pub learn: bool,
    /// The column whose values divide the fleet into cohorts, such as a model or a site.
    pub cohort: Option<String>,
    /// How many of each cohort's latest episodes are learned from.
    pub window: usize,
    /// The form of the autoregressive forecast, for devices whose sensors all move from episode to episode.
    pub forecaster: Forecaster,
    /// How many past episodes that forecast looks at.
    pub order: usize,
    /// The number of common factors of the forecaster `factor`.
    pub factors: usize,
    /// The share of the episodes that the conformal sets cover.
    pub coverage: f64,
    /// Adapt the conformal sets to recent misses, so that they keep their coverage when the fleet changes.
    pub adaptive: bool,
    /// Confine the prior to the conformal set, apart from its safety component.
    pub truncate: bool,
    /// For `run`: tables of the user's own forecasts.
    pub forecasts: Vec<String>,
    /// For `run`: write a copy of the model that also holds what the run learned.
    pub save: Option<std::path::PathBuf>,
}

impl Default for FleetSettings {
    fn default() -> Self {
        Self {
            learn: true,
            cohort: None,
            window: 2000,
            forecaster: Forecaster::Var,
            order: 1,
            factors: 2,
            coverage: 0.9,
            adaptive: true,
            truncate: false,
            forecasts: Vec::new(),
            save: None,
        }
    }
}

impl FleetSettings {
    pub fn check(&self) -> Result<()> {
        check_rules(&[
            ((10..=100_000).contains(&self.window), "fleet.window", "from 10 to 100000"),
            ((1..=4).contains(&self.order), "fleet.order", "from 1 to 4"),
            ((1..=24).contains(&self.factors), "fleet.factors", "from 1 to 24"),
            (self.coverage > 0.0 && self.coverage < 1.0, "fleet.coverage", "between 0 and 1, such as 0.9"),
        ])
    }
}
