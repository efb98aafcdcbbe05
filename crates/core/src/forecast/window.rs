//! Keeps the statistics of each cohort's latest episodes, and reports what enters and what leaves.

use std::collections::{BTreeMap, HashMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::Cohort;
use super::sufficient_stats::{FixedPointSums, SufficientStats, SumKind};

type StatsKey = (String, u64);

/// A sum to add; a retraction is negated.
pub type SumChange = ((Cohort, SumKind), Vec<i64>);

/// The changes to each cohort's sums.
#[derive(Default)]
pub struct CohortChanges(BTreeMap<Cohort, FixedPointSums<i64>>);

impl CohortChanges {
    fn add(&mut self, cohort: &Cohort, stats: &SufficientStats, sign: i64) {
        stats.add_to(self.0.entry(cohort.clone()).or_default(), sign);
    }

    pub fn into_list(self) -> Vec<SumChange> {
        let of = |(cohort, sums): (Cohort, FixedPointSums<i64>)| {
            sums.into_iter().map(move |(kind, values)| ((cohort.clone(), kind), values))
        };
        self.0.into_iter().flat_map(of).collect()
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct StatsWindow {
    capacity: usize,
    /// By cohort, the oldest first.
    queues: BTreeMap<Cohort, VecDeque<StatsKey>>,
    held: HashMap<StatsKey, (Cohort, SufficientStats)>,
}

impl StatsWindow {
    pub fn new(episodes: usize) -> Self {
        // An episode gives three entries: its transitions, its scores and its trial.
        Self { capacity: 3 * episodes, queues: BTreeMap::new(), held: HashMap::new() }
    }

    /// A revision takes its original's place, unless that has left or never entered.
    pub fn take(&mut self, cohort: &Cohort, device: &str, stats: SufficientStats, changes: &mut CohortChanges) {
        let name = (device.to_owned(), stats.number);
        if let Some((cohort, held)) = self.held.get_mut(&name) {
            changes.add(cohort, held, -1);
            changes.add(cohort, &stats, 1);
            *held = stats;
        } else if !stats.revised {
            changes.add(cohort, &stats, 1);
            self.held.insert(name.clone(), (cohort.clone(), stats));
            let queue = self.queues.entry(cohort.clone()).or_default();
            queue.push_back(name);
            if queue.len() > self.capacity
                && let Some((cohort, old)) = queue.pop_front().and_then(|name| self.held.remove(&name))
            {
                changes.add(&cohort, &old, -1);
            }
        }
    }
}
