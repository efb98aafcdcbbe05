//! The one place where all devices' lessons and alarms meet, in an order that no worker decides.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::fleet::News;
use super::report::Report;
use super::shift::ShiftWatch;
use super::summary::{Attention, Counts};
use crate::device::AlarmKind;
use crate::forecast::Cohort;
use crate::forecast::lesson::SufficientStats;
use crate::forecast::settings::FleetSettings;
use crate::forecast::window::{Change, Changes, Window};
use crate::io::write::tables::AlarmRecord;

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
pub struct Bulletin {
    pub device: String,
    pub cohort: Cohort,
    /// This is its first.
    pub arrives: bool,
    pub episodes_ended: u64,
    pub lessons: Vec<Packed>,
    /// Each says too whether it is from the device's first episodes.
    pub alarms: Vec<(AlarmRecord, bool)>,
}

/// A whole fleet may end its episodes in one epoch, so lessons wait in postcard's short integers.
#[derive(Clone, Serialize, Deserialize)]
pub struct Packed(#[serde(with = "serde_bytes")] Box<[u8]>);

impl Packed {
    pub fn new(lesson: &SufficientStats) -> Self {
        Self(postcard::to_stdvec(lesson).unwrap_or_default().into())
    }

    fn unpack(&self) -> Option<SufficientStats> {
        let lesson = postcard::from_bytes(&self.0).ok();
        debug_assert!(lesson.is_some(), "a lesson must unpack as it was packed");
        lesson
    }
}

impl Bulletin {
    pub fn is_empty(&self) -> bool {
        !self.arrives && self.episodes_ended == 0 && self.lessons.is_empty() && self.alarms.is_empty()
    }
}

#[derive(Default)]
pub struct Digest {
    pub changes: Vec<Change>,
    pub scores: Vec<News>,
    pub alarms: Vec<AlarmRecord>,
}

#[derive(Serialize, Deserialize)]
pub struct Intake {
    /// Stored apart, as a cache.
    #[serde(skip)]
    pub window: Window,
    /// By cohort; `None` where devices are to be independent of one another.
    watches: Option<BTreeMap<Cohort, ShiftWatch>>,
    /// Alarms before this stamp are not written.
    from: i64,
    /// How many of those written are open, by kind.
    open: BTreeMap<AlarmKind, i64>,
    /// Since the last report.
    #[serde(skip)]
    counts: Counts,
}

impl Intake {
    pub fn new(settings: &FleetSettings, from: i64) -> Self {
        Self {
            window: Window::new(settings.window),
            watches: settings.learn.then(BTreeMap::new),
            from,
            open: Default::default(),
            counts: Counts::default(),
        }
    }

    /// Takes all but the window.
    pub fn restore(&mut self, saved: Self) {
        *self = Self { window: std::mem::take(&mut self.window), ..saved };
    }

    /// Takes all of one epoch's bulletins.
    pub fn take(&mut self, mut bulletins: Vec<Bulletin>) -> Digest {
        let (mut digest, mut changes) = (Digest::default(), Changes::default());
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
            for Bulletin { device, lessons, .. } in bulletins {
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
            digest.scores.extend((!scores.is_empty()).then_some(News::Scores { cohort, scores }));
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

    pub fn report(&mut self, report: &mut Report, were_written: bool) {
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
