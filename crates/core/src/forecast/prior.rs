//! The prior that a cohort's devices share.

use std::sync::OnceLock;

use super::moments::VarMoments;
use super::settings::FleetSettings;
use super::transitions::TransitionStats;
use super::var::Var;
use crate::decision::recurrence::TrialCounts;

pub struct CohortPrior {
    pub groups: Vec<GroupPrior>,
    /// The radius of the joint conformal set, and then of each channel's; infinite while scores are too few.
    pub radii: Vec<f64>,
    pub trials: TrialCounts,
}

pub struct GroupPrior {
    pub transitions: TransitionStats,
    moments: VarMoments,
    channels: usize,
    /// Fitted when first needed: many priors are replaced before any episode begins.
    var: OnceLock<Var>,
}

impl GroupPrior {
    pub fn new(transitions: TransitionStats, moments: VarMoments, channels: usize) -> Self {
        Self { transitions, moments, channels, var: OnceLock::new() }
    }

    pub fn var(&self, blind: &[usize], settings: &FleetSettings) -> &Var {
        self.var.get_or_init(|| Var::fit_with_blind(&self.moments, self.channels, blind, settings))
    }
}
