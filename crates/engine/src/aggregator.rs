//! The one place where all devices' lessons and alarms meet, in an order that no worker decides.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::fleet::FleetUpdate;
use crate::report::WorkerReport;
use crate::shift::ShiftDetector;
use crate::summary::{Attention, WorkerCounts};
use undrift_core::device::alarms::AlarmKind;
use undrift_core::forecast::Cohort;
use undrift_core::forecast::settings::FleetSettings;
use undrift_core::forecast::sufficient_stats::SufficientStats;
use undrift_core::forecast::window::{CohortChanges, StatsWindow, SumChange};
use undrift_formats::write::tables::AlarmRecord;

const KINDS: [AlarmKind; 8] = [
    AlarmKind::Drift,
    AlarmKind::Stuck,
    AlarmKind::ProcessChange,
    AlarmKind::Due,
    AlarmKind::ForecastMiss,
    AlarmKind::FleetShift,
    AlarmKind::Suspect,
    AlarmKind::Silent,
];

/// What one device has to tell the fleet after one epoch.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct DeviceUpdate {
    pub device: String,
    pub cohort: Cohort,
    /// This is its first.
    pub arrives: bool,
    pub episodes_ended: u64,
    pub lessons: Vec<PackedSufficientStats>,
    /// Each says too whether it is from the device's first episodes.
    pub alarms: Vec<(AlarmRecord, bool)>,
}

/// A whole fleet may end its episodes in one epoch, so lessons wait in postcard's short integers.
#[derive(Clone, Serialize, Deserialize)]
pub struct PackedSufficientStats(#[serde(with = "serde_bytes")] Box<[u8]>);

impl PackedSufficientStats {
    pub fn new(lesson: &SufficientStats) -> Self {
        Self(postcard::to_stdvec(lesson).unwrap_or_default().into())
    }

    fn unpack(&self) -> Option<SufficientStats> {
        let lesson = postcard::from_bytes(&self.0).ok();
        debug_assert!(lesson.is_some(), "a lesson must unpack as it was packed");
        lesson
    }
}

impl DeviceUpdate {
    pub fn is_empty(&self) -> bool {
        !self.arrives && self.episodes_ended == 0 && self.lessons.is_empty() && self.alarms.is_empty()
    }
}

#[derive(Default)]
pub struct AggregatedEpoch {
    pub changes: Vec<SumChange>,
    pub scores: Vec<FleetUpdate>,
    pub alarms: Vec<AlarmRecord>,
}

#[derive(Serialize, Deserialize)]
pub struct FleetAggregator {
    /// Stored apart, as a cache.
    #[serde(skip)]
    pub window: StatsWindow,
    /// By cohort; `None` where devices are to be independent of one another.
    watches: Option<BTreeMap<Cohort, ShiftDetector>>,
    /// Alarms before this stamp are not written.
    from: i64,
    /// How many of those written are open, by kind.
    open: BTreeMap<AlarmKind, i64>,
    /// Since the last report.
    #[serde(skip)]
    counts: WorkerCounts,
}

impl FleetAggregator {
    pub fn new(settings: &FleetSettings, from: i64) -> Self {
        Self {
            window: StatsWindow::new(settings.window),
            watches: settings.learn.then(BTreeMap::new),
            from,
            open: Default::default(),
            counts: WorkerCounts::default(),
        }
    }

    /// Takes all but the window.
    pub fn restore(&mut self, saved: Self) {
        *self = Self { window: std::mem::take(&mut self.window), ..saved };
    }

    /// Takes all of one epoch's bulletins.
    pub fn take(&mut self, mut bulletins: Vec<DeviceUpdate>) -> AggregatedEpoch {
        let (mut digest, mut changes) = (AggregatedEpoch::default(), CohortChanges::default());
        bulletins.sort_by(|a, b| (&a.cohort, &a.device).cmp(&(&b.cohort, &b.device)));
        for bulletins in bulletins.chunk_by_mut(|a, b| a.cohort == b.cohort) {
            let cohort = bulletins[0].cohort.clone();
            let Some(watch) = self.watches.as_mut().map(|watches| watches.entry(cohort.clone()).or_default()) else {
                digest.alarms.extend(
                    bulletins.iter_mut().flat_map(|bulletin| bulletin.alarms.drain(..)).map(|(alarm, _)| alarm),
                );
                continue;
            };
            digest.alarms.extend(watch.take(&cohort, bulletins));
            let mut scores = Vec::new();
            for DeviceUpdate { device, lessons, .. } in bulletins {
                // A shift says nothing about how sensors usually drift, but a revision still holds.
                for lesson in lessons
                    .drain(..)
                    .filter_map(|lesson| lesson.unpack())
                    .filter(|lesson| lesson.revised || !watch.is_open())
                {
                    scores.extend(lesson.scores.iter().filter(|_| !lesson.revised));
                    self.window.take(&cohort, device, lesson, &mut changes);
                }
            }
            digest.scores.extend((!scores.is_empty()).then_some(FleetUpdate::Scores { cohort, scores }));
        }
        digest.changes = changes.into_list();
        digest.alarms.retain(|record| record.stamp >= self.from);
        for AlarmRecord { alarm, .. } in &digest.alarms {
            *self.open.entry(alarm.kind).or_default() += if alarm.raised { 1 } else { -1 };
            *if alarm.raised { &mut self.counts.raised } else { &mut self.counts.cleared } += 1;
        }
        digest
    }

    pub fn open_alarms(&self) -> impl Iterator<Item = (AlarmKind, i64)> {
        KINDS.into_iter().map(|kind| (kind, self.open.get(&kind).copied().unwrap_or(0)))
    }

    pub fn report(&mut self, report: &mut WorkerReport, were_written: bool) {
        let counts = std::mem::take(&mut self.counts);
        if were_written {
            report.counts.add(&counts);
            report
                .census
                .attention
                .extend(self.watches.iter().flatten().filter_map(|(_, watch)| watch.open()).map(Attention::of));
        }
    }
}
