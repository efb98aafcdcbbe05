//! Applies operations to the estimator, and keeps the records that are wanted of them: a journal for late
//! anchors, the recording for hindsight, and sufficient statistics for the fleet.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::anchors::PlacedAnchor;
use super::clock::DeviceClock;
use super::estimator::{Estimator, FilterOp};
use super::hindsight::recorder::Recorder;
use super::journal::{Journal, JournalEntry};
use super::setup::Setup;
use crate::estimate::anchoring::AnchorObservation;
use crate::estimate::filter::{STALE_EPISODES, SegmentPosterior};
use crate::estimate::segment::ReadoutTime;
use crate::forecast::prior::CohortPrior;
use crate::forecast::sufficient_stats::SufficientStats;

#[derive(Clone, Serialize, Deserialize)]
pub struct JournaledFilter {
    pub estimator: Estimator,
    pub now: DeviceClock,
    pub journal: Option<Journal>,
    /// Those that have not yet been emitted as events.
    pub sufficient_stats: Vec<SufficientStats>,
    /// The fleet's latest prior. It is given again after a restart.
    #[serde(skip)]
    pub prior: Option<Arc<CohortPrior>>,
    pub recorder: Option<Box<Recorder>>,
}

impl JournaledFilter {
    pub fn new(setup: &Setup, seed: u64) -> Self {
        Self {
            estimator: Estimator::new(setup, seed),
            now: DeviceClock::default(),
            journal: None,
            sufficient_stats: Vec::new(),
            prior: None,
            recorder: setup.hindsight.then(|| Box::new(Recorder::new(setup))),
        }
    }

    pub fn apply(&mut self, setup: &Setup, op: FilterOp) -> Vec<SegmentPosterior> {
        self.record_and_apply(setup, JournalEntry { seconds: self.now.seconds, time: self.now.time, op })
    }

    fn record_and_apply(&mut self, setup: &Setup, entry: JournalEntry) -> Vec<SegmentPosterior> {
        if let Some(journal) = &mut self.journal {
            journal.note(entry.clone(), &self.estimator);
        }
        if let Some(recorder) = &mut self.recorder
            && let FilterOp::Round(_) | FilterOp::Seam | FilterOp::Jump { .. } = entry.op
        {
            recorder.end_segment(setup, &self.estimator, self.now, matches!(entry.op, FilterOp::Jump { .. }));
        }
        let prior = self.prior.as_deref().unwrap_or(&setup.prior);
        let measured = self.estimator.apply(setup, prior, &entry.op, entry.time, &mut self.sufficient_stats);
        if let Some(recorder) = &mut self.recorder
            && let FilterOp::Anchor { channel, anchor_observation, .. } = entry.op
        {
            let is_past = entry.seconds < self.now.seconds && !anchor_observation.resets() && self.now.row > 0;
            let row = self.now.row - u64::from(is_past);
            recorder.visit(setup, &self.estimator, channel, anchor_observation, row, entry.time.age);
        }
        measured
    }

    /// Uses an anchor now, or with `late` inserts it at its own time among the earlier operations.
    pub fn anchor(&mut self, setup: &Setup, placed: &PlacedAnchor, late: bool) {
        let age = self.now.time.age + (placed.seconds - self.now.seconds) / setup.observation().spacing;
        for &(channel, anchor_observation) in &placed.anchor_observations {
            let op = FilterOp::Anchor { id: placed.entry.anchor.id.clone(), channel, anchor_observation };
            let entry = JournalEntry { seconds: placed.seconds, time: ReadoutTime { age, ..self.now.time }, op };
            match &mut self.journal {
                Some(journal) if late => journal.insert(entry),
                _ => drop(self.record_and_apply(setup, entry)),
            }
        }
    }

    /// Uses what anchors had shown before the first row. The sensor may have been put right since, so
    /// it counts as too old to say anything about the unit's normal.
    pub fn recall(&mut self, setup: &Setup, channel: usize, anchor_observation: AnchorObservation) {
        let time = ReadoutTime { age: -2.0 * STALE_EPISODES, extra_variance: 0.0 };
        let op = FilterOp::Anchor { id: None, channel, anchor_observation };
        self.record_and_apply(setup, JournalEntry { seconds: self.now.seconds, time, op });
    }

    /// Brings the estimator up to date with anchors that came late or were taken out.
    pub fn revise(&mut self, setup: &Setup) {
        let prior = self.prior.as_deref().unwrap_or(&setup.prior);
        let Some(journal) = &mut self.journal else { return };
        if let Some(revised) = journal.replay(setup, prior, &mut self.sufficient_stats) {
            self.estimator = revised;
        }
    }
}
