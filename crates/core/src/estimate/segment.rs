//! What the filter is given about a segment, and the list of its sources of evidence.

use serde::{Deserialize, Serialize};

use super::drift_likelihood::DriftLikelihood;
use super::dynamics::DynamicsLikelihood;
use super::likelihood::Likelihood;
use crate::observation::Stage;
use crate::observation::norms::ColumnNorms;
use crate::observation::summary::SummaryStats;

/// When a posterior is read, and how far the model can be trusted then.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct ReadoutTime {
    /// The time since the device's first row, in usual episodes.
    pub age: f64,
    /// The variance added to the discrepancy, as when the inputs are outside the reference's range.
    pub extra_variance: f64,
}

pub struct SegmentInput<'a> {
    pub stage: &'a Stage,
    pub norms: &'a ColumnNorms,
    pub summaries: &'a [SummaryStats],
    pub network: Option<&'a DriftLikelihood>,
    /// Its steps take the place of the summary statistics, which would confirm whatever a policy is shown.
    pub dynamics: Option<&'a DynamicsLikelihood>,
    pub time: ReadoutTime,
}

impl SegmentInput<'_> {
    /// The likelihoods that are applied, in this order, after that of the summary statistics or of the steps.
    pub fn further(&self) -> Vec<&dyn Likelihood> {
        let sources = [self.network, self.dynamics.and_then(|dynamics| dynamics.places.as_ref())];
        sources.into_iter().flatten().map(|source| source as &dyn Likelihood).collect()
    }

    /// Whether a network or the dynamics contribute. The group's discrepancy was calibrated with them.
    pub fn is_aided(&self) -> bool {
        self.network.is_some() || self.dynamics.is_some_and(|dynamics| dynamics.has_steps)
    }
}
