//! The one place where all devices' lessons and alarms meet, in an order that no worker decides.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::fleet::News;
use super::shift::ShiftWatch;
use super::summary::Findings;
use crate::forecast::lesson::Lesson;
use crate::forecast::settings::FleetSettings;
use crate::forecast::window::{Change, Window};
use crate::io::write::tables::AlarmRecord;

/// What one device has to tell the fleet after one epoch.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Bulletin {
    pub device: String,
    pub cohort: String,
    /// This is its first.
    pub arrives: bool,
    pub episodes_ended: u64,
    pub lessons: Vec<Lesson>,
    /// Each says too whether it is from the device's first episodes.
    pub alarms: Vec<(AlarmRecord, bool)>,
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

pub struct Intake {
    window: Window,
    /// By cohort; `None` where devices are to be independent of one another.
    watches: Option<BTreeMap<String, ShiftWatch>>,
    /// Alarms before this stamp are not written.
    from: i64,
    findings: Findings,
}

impl Intake {
    pub fn new(settings: &FleetSettings, from: i64) -> Self {
        Self {
            window: Window::new(settings.window),
            watches: settings.learn.then(BTreeMap::new),
            from,
            findings: Findings::default(),
        }
    }

    /// Takes all of one epoch's bulletins.
    pub fn take(&mut self, mut bulletins: Vec<Bulletin>) -> Digest {
        let mut digest = Digest::default();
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
                for lesson in lessons.drain(..).filter(|lesson| lesson.revised || !watch.is_open()) {
                    scores.extend(lesson.scores().filter(|_| !lesson.revised));
                    self.window.take(&cohort, device, lesson, &mut digest.changes);
                }
            }
            digest.scores.extend((!scores.is_empty()).then_some(News::Scores { cohort, scores }));
        }
        digest.alarms.retain(|record| record.stamp >= self.from);
        self.findings.add_alarms(&digest.alarms);
        digest
    }

    pub fn findings(&self) -> Findings {
        let mut findings = self.findings.clone();
        self.watches.iter().flatten().filter_map(|(_, watch)| watch.open()).for_each(|alarm| findings.add_shift(alarm));
        findings
    }
}
