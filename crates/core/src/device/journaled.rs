//! Makes the estimator's moves, and keeps whatever record of them is wanted: a journal for late
//! anchors, the makings of hindsight, and lessons for the fleet.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::anchors::PlacedAnchor;
use super::estimator::{Estimator, FilterOp};
use super::hindsight::recorder::Recorder;
use super::journal::{Journal, JournalEntry};
use super::setup::Setup;
use crate::estimate::anchoring::AnchorObservation;
use crate::estimate::filter::{ReadoutTime, STALE_EPISODES, SegmentPosterior};
use crate::forecast::prior::CohortPrior;
use crate::forecast::sufficient_stats::SufficientStats;

/// Where a device's rows have got to.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct DeviceClock {
    pub row: u64,
    pub seconds: f64,
    pub moment: ReadoutTime,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct JournaledFilter {
    pub estimator: Estimator,
    pub now: DeviceClock,
    pub journal: Option<Journal>,
    /// Not yet handed on.
    pub lessons: Vec<SufficientStats>,
    /// The fleet's latest, which is told again after a restart.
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
            lessons: Vec::new(),
            prior: None,
            recorder: setup.hindsight.then(|| Box::new(Recorder::new(setup))),
        }
    }

    pub fn make(&mut self, setup: &Setup, made: FilterOp) -> Vec<SegmentPosterior> {
        self.enter(setup, JournalEntry { seconds: self.now.seconds, moment: self.now.moment, made })
    }

    fn enter(&mut self, setup: &Setup, entry: JournalEntry) -> Vec<SegmentPosterior> {
        self.journal.iter_mut().for_each(|journal| journal.note(entry.clone(), &self.estimator));
        if let (Some(recorder), FilterOp::Round(_) | FilterOp::Seam | FilterOp::Jump { .. }) =
            (&mut self.recorder, &entry.made)
        {
            recorder.end_stretch(setup, &self.estimator, self.now, matches!(entry.made, FilterOp::Jump { .. }));
        }
        let prior = self.prior.as_deref().unwrap_or(&setup.prior);
        let measured = self.estimator.make(setup, prior, &entry.made, entry.moment, &mut self.lessons);
        if let (Some(recorder), &FilterOp::Anchor { channel, anchor_observation, .. }) =
            (&mut self.recorder, &entry.made)
        {
            let row = self.now.row
                - u64::from(entry.seconds < self.now.seconds && !anchor_observation.resets() && self.now.row > 0);
            recorder.visit(setup, &self.estimator, channel, anchor_observation, row, entry.moment.age);
        }
        measured
    }

    /// Uses an anchor now, or with `late` at its own place among the earlier moves.
    pub fn anchor(&mut self, setup: &Setup, placed: &PlacedAnchor, late: bool) {
        let age = self.now.moment.age + (placed.seconds - self.now.seconds) / setup.observation().spacing;
        for &(channel, anchor_observation) in &placed.anchor_observations {
            let made = FilterOp::Anchor { id: placed.notice.anchor.id.clone(), channel, anchor_observation };
            let entry = JournalEntry { seconds: placed.seconds, moment: ReadoutTime { age, ..self.now.moment }, made };
            match &mut self.journal {
                Some(journal) if late => journal.insert(entry),
                _ => drop(self.enter(setup, entry)),
            }
        }
    }

    /// Uses what anchors had shown before the first row. The sensor may have been put right since, so
    /// it counts as too old to say anything about the unit's normal.
    pub fn recall(&mut self, setup: &Setup, channel: usize, anchor_observation: AnchorObservation) {
        let moment = ReadoutTime { age: -2.0 * STALE_EPISODES, extra_variance: 0.0 };
        self.enter(
            setup,
            JournalEntry {
                seconds: self.now.seconds,
                moment,
                made: FilterOp::Anchor { id: None, channel, anchor_observation },
            },
        );
    }

    /// Brings the estimator up to date with anchors that came late or were taken out.
    pub fn revise(&mut self, setup: &Setup) {
        let prior = self.prior.as_deref().unwrap_or(&setup.prior);
        if let Some(revised) = self.journal.as_mut().and_then(|journal| journal.replay(setup, prior, &mut self.lessons))
        {
            self.estimator = revised;
        }
    }
}
