//! The fleet's collection, on differential dataflow. Each lesson that enters or leaves a window is
//! a difference; the sums by cohort are kept up to date from those alone.

use std::collections::BTreeMap;

use differential_dataflow::AsCollection;
use differential_dataflow::operators::CountTotal;
use serde::{Deserialize, Serialize};
use timely::dataflow::Stream;
use timely::dataflow::operators::vec::Map;

use undrift_core::forecast::Cohort;
use undrift_core::forecast::fleet_stats::FleetStats;
use undrift_core::forecast::sufficient_stats::SumKind;
use undrift_core::forecast::window::SumChange;

/// What devices taught in one epoch is used from this many epochs later. Workers may be so far apart.
pub const LAG: u64 = 3;

/// What every worker is told about one epoch.
#[derive(Clone, Serialize, Deserialize)]
pub enum FleetUpdate {
    /// A cohort's sum now has this value, or with `times` of −1 no longer has it.
    Sum { cohort: Cohort, slot: SumKind, values: Vec<i64>, times: i64 },
    /// A cohort's new scores in order, which its adaptive sets follow.
    Scores { cohort: Cohort, scores: Vec<(u32, u16)> },
}

/// Both streams carry each record's time.
pub fn sums<'scope>(
    changes: Stream<'scope, u64, Vec<(u64, SumChange)>>,
) -> Stream<'scope, u64, Vec<(u64, FleetUpdate)>> {
    let differences = changes.map(|(epoch, (key, values))| (key, epoch, values)).as_collection();
    let totals = differences.count_total().inner;
    totals.map(|(((cohort, slot), values), epoch, times)| {
        (epoch, FleetUpdate::Sum { cohort, slot, values, times: times as i64 })
    })
}

/// One worker's copy of what the fleet knows.
#[derive(Serialize, Deserialize)]
pub struct Replica {
    pub fleet_stats: FleetStats,
    waiting: BTreeMap<u64, Vec<FleetUpdate>>,
}

impl Replica {
    pub fn new(fleet_stats: FleetStats) -> Self {
        Self { fleet_stats, waiting: BTreeMap::new() }
    }

    /// Without the window, no lesson can be taken back from the sums, so they fade as a model's do.
    pub fn restore(&mut self, saved: Self, keeps_window: bool) {
        self.fleet_stats.restore(saved.fleet_stats);
        self.waiting = saved.waiting;
        if !keeps_window {
            self.catch_up(u64::MAX);
            self.fleet_stats.inherit();
        }
    }

    pub fn hear(&mut self, epoch: u64, news: FleetUpdate) {
        self.waiting.entry(epoch).or_default().push(news);
    }

    /// Takes in all that is to be known in this epoch, which must have been heard by now.
    pub fn catch_up(&mut self, epoch: u64) {
        while let Some(due) = self.waiting.first_entry().filter(|due| due.key() + LAG <= epoch) {
            let (sums, scores): (Vec<FleetUpdate>, Vec<FleetUpdate>) =
                due.remove().into_iter().partition(|news| matches!(news, FleetUpdate::Sum { .. }));
            for news in sums.into_iter().chain(scores) {
                match news {
                    FleetUpdate::Sum { cohort, slot, values, times } => {
                        self.fleet_stats.change(&cohort, slot, &values, times)
                    }
                    FleetUpdate::Scores { cohort, scores } => self.fleet_stats.adapt(&cohort, &scores),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests;
