//! A device's recent moves, kept so that an anchor can be put among them late, or taken out.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::estimator::{Estimator, FilterOp};
use super::setup::Setup;
use crate::estimate::anchoring::AnchorObservation;
use crate::estimate::filter::ReadoutTime;
use crate::forecast::prior::CohortPrior;
use crate::forecast::sufficient_stats::SufficientStats;

/// A page holds this many episodes, and so many whole pages are kept.
const PAGE: u64 = 32;
const PAGES: usize = 4;
pub const EPISODES_KEPT: u64 = PAGE * PAGES as u64;

#[derive(Clone, Serialize, Deserialize)]
pub struct JournalEntry {
    pub seconds: f64,
    pub moment: ReadoutTime,
    pub made: FilterOp,
}

#[derive(Clone, Serialize, Deserialize)]
struct JournalPage {
    /// As it was before the page's moves, all of which came after this time.
    estimator: Estimator,
    after: f64,
    entries: Vec<JournalEntry>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Journal {
    pages: VecDeque<JournalPage>,
    /// The first page that has changed since the moves were played.
    changed: Option<usize>,
    /// For each revision that is known to come: the time that it goes back to, and when it comes.
    needs: Vec<(f64, f64)>,
}

impl Journal {
    pub fn new(estimator: &Estimator, needs: Vec<(f64, f64)>) -> Self {
        let first = JournalPage { estimator: estimator.clone(), after: f64::MIN, entries: Vec::new() };
        Self { pages: VecDeque::from([first]), changed: None, needs }
    }

    /// `estimator` has yet to make the move.
    pub fn note(&mut self, entry: JournalEntry, estimator: &Estimator) {
        let full = self.pages.back().filter(|page| estimator.round >= page.estimator.round + PAGE);
        if let (Some(last), FilterOp::Round(_)) = (full.and_then(|page| page.entries.last()), &entry.made) {
            self.needs.retain(|&(_, comes)| comes >= last.seconds);
            let needed_from = self.needs.iter().map(|need| need.0).fold(f64::MAX, f64::min);
            self.pages.push_back(JournalPage {
                estimator: estimator.clone(),
                after: last.seconds,
                entries: Vec::new(),
            });
            while self.pages.len() > PAGES + 1 && self.pages[1].after < needed_from && self.changed.is_none() {
                self.pages.pop_front();
            }
        }
        self.pages.back_mut().into_iter().zip([entry]).for_each(|(page, entry)| page.entries.push(entry));
    }

    pub fn reaches(&self, seconds: f64) -> bool {
        seconds > self.pages[0].after
    }

    /// Whether any move is later than this.
    pub fn has_passed(&self, seconds: f64) -> bool {
        for entry in self.pages.iter().rev().flat_map(|page| page.entries.iter().rev()) {
            // Only anchors can be out of order.
            if entry.seconds > seconds || !matches!(entry.made, FilterOp::Anchor { .. }) {
                return entry.seconds > seconds;
            }
        }
        false
    }

    fn mark(&mut self, page: usize) {
        self.changed = Some(self.changed.map_or(page, |other| other.min(page)));
    }

    /// Takes out the anchor with this id, and returns whether it was there.
    pub fn remove(&mut self, id: &str) -> bool {
        let is_it =
            |entry: &JournalEntry| matches!(&entry.made, FilterOp::Anchor { id: Some(other), .. } if other == id);
        let Some(first) = self.pages.iter().position(|page| page.entries.iter().any(is_it)) else { return false };
        self.pages.iter_mut().for_each(|page| page.entries.retain(|entry| !is_it(entry)));
        self.mark(first);
        true
    }

    /// Puts an anchor where it would be had it come in time.
    pub fn insert(&mut self, mut entry: JournalEntry) {
        let resets = matches!(entry.made, FilterOp::Anchor { anchor_observation: AnchorObservation::Reset { .. }, .. });
        let page = self.pages.partition_point(|page| page.after < entry.seconds).max(1) - 1;
        let entries = &mut self.pages[page].entries;
        let mut at = entries.iter().position(|other| other.seconds >= entry.seconds).unwrap_or(entries.len());
        let begins = |other: &JournalEntry| {
            matches!(other.made, FilterOp::Round(_)) && (resets || other.seconds == entry.seconds)
        };
        let opens = entries.get(at).is_some_and(begins);
        at += usize::from(opens);
        at += entries[at..]
            .iter()
            .take_while(|other| other.seconds == entry.seconds && matches!(other.made, FilterOp::Anchor { .. }))
            .count();
        // A segment that a reset fell into is of two calibrations, and evidence of neither.
        let is_cut = |other: &JournalEntry| matches!(other.made, FilterOp::Learn { .. });
        if resets && !opens && entries.get(at).is_some_and(is_cut) {
            entries.remove(at);
        }
        entry.moment.extra_variance = entries.get(at.max(1) - 1).map_or(0.0, |before| before.moment.extra_variance);
        entries.insert(at, entry);
        self.mark(page);
    }

    /// Plays the moves again if they have changed, and returns the estimator that they now give.
    pub fn replay(
        &mut self,
        setup: &Setup,
        prior: &CohortPrior,
        lessons: &mut Vec<SufficientStats>,
    ) -> Option<Estimator> {
        let (first, mut revised) = (self.changed.take()?, Vec::new());
        let mut estimator = self.pages[first].estimator.clone();
        for page in self.pages.range_mut(first..) {
            page.estimator = estimator.clone();
            page.entries
                .iter()
                .for_each(|entry| drop(estimator.make(setup, prior, &entry.made, entry.moment, &mut revised)));
        }
        lessons.extend(revised.into_iter().map(|lesson| SufficientStats { revised: true, ..lesson }));
        Some(estimator)
    }
}
