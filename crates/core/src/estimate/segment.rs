//! What the filter is given about a segment, and the list of its sources of evidence.

use serde::{Deserialize, Serialize};

use super::likelihood::Likelihood;
use super::network::NetworkLikelihood;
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
    pub network: Option<&'a NetworkLikelihood>,
    pub time: ReadoutTime,
}

impl SegmentInput<'_> {
    /// The likelihoods that are applied, in this order, after that of the summary statistics.
    pub fn further(&self) -> Vec<&dyn Likelihood> {
        let sources = [self.network.map(|network| network as &dyn Likelihood)];
        sources.into_iter().flatten().collect()
    }

    /// Whether a network contributes. Its group's discrepancy and intervals were calibrated with it.
    pub fn is_aided(&self) -> bool {
        self.network.is_some()
    }
}
