//! A device as it is stored: what it has concluded and done, by field names, and the rest as a
//! [cache](crate::store::cache). Without the cache it starts again from its summary, as after
//! [a change of model](Device::adopt).

use serde::{Deserialize, Serialize};

use super::alarm_monitor::open::OpenAlarm;
use super::anchors::AnchorQueue;
use super::applier::Applier;
use super::setup::Setup;
use super::unmixer::StoredUnmixer;
use super::{Device, warm};
use crate::error::Error;
use crate::model::warm_start::DeviceSummary;
use crate::store::DecodeError;
use crate::store::cache::Cache;

#[derive(Serialize, Deserialize)]
pub struct StoredDevice {
    rows: u64,
    last_seconds: Option<f64>,
    learning: bool,
    episode: Option<StoredEpisode>,
    /// `None` before the first row, unless the model knew the device.
    summary: Option<DeviceSummary>,
    applier: Applier,
    mixing: Option<StoredUnmixer>,
    alarms: Vec<OpenAlarm>,
    anchors: AnchorQueue,
    anchor_is_news: bool,
    /// The whole [`Device`] but its applier and its anchors.
    #[serde(default)]
    cache: Cache,
}

/// The open episode so far.
#[derive(Serialize, Deserialize)]
struct StoredEpisode {
    rows: u64,
    off_pace: u64,
    heard: Vec<bool>,
}

impl StoredDevice {
    pub fn new(device: &Device, setup: &Setup) -> Result<Self, Error> {
        let concluded =
            || (device.rows > 0).then(|| warm::standing(setup, &device.tracker, &device.judge, &device.anchors));
        Ok(Self {
            rows: device.rows,
            last_seconds: device.last_seconds,
            learning: device.learning,
            episode: device.episode.as_ref().map(|open| StoredEpisode {
                rows: open.rows,
                off_pace: open.off_pace,
                heard: open.heard.clone(),
            }),
            summary: device.standing.clone().or_else(concluded),
            applier: device.applier.clone(),
            mixing: device.tracker.unmixer.as_ref().map(|unmixer| unmixer.found()),
            alarms: device.watch.open_alarms(&device.liveness),
            anchors: device.anchors.clone(),
            anchor_is_news: device.anchor_is_news,
            cache: Cache::new(device)?,
        })
    }

    /// With `keeps_cache`, the device goes on bit for bit. `setup` has the model that it was saved with.
    pub fn restore(self, setup: &Setup, name: &str, keeps_cache: bool) -> Result<Device, DecodeError> {
        if keeps_cache {
            Ok(Device { applier: self.applier, anchors: self.anchors, ..self.cache.open()? })
        } else {
            Ok(self.rebuild(setup, name))
        }
    }

    fn rebuild(self, setup: &Setup, name: &str) -> Device {
        let mut device = Device::new(setup, name);
        // These give it a journal if its anchors may need one.
        device.expect(&self.anchors.announced);
        if self.anchors.rows_kept > 0 {
            device.listen(self.anchors.rows_kept);
        }
        device.anchors = self.anchors;
        device.standing = self.summary;
        device.rows = self.rows;
        device.last_seconds = self.last_seconds;
        device.learning = self.learning;
        if let Some(summary) = &mut device.standing
            && self.rows > 0
        {
            summary.anchors = device.anchors.digests(setup, summary.seconds);
            device.tracker.journaled.now.row = self.rows - 1;
            device.tracker.journaled.now.seconds = summary.seconds;
        }
        if let (Some(unmixer), Some(mixing)) = (&mut device.tracker.unmixer, self.mixing) {
            unmixer.take_up(mixing);
        }
        if let Some(episode) = self.episode {
            device.applier = self.applier.clone();
            device.reopen(setup, episode);
        }
        // What is applied stays as it was until new evidence changes it, so the audit trail needs no entry.
        device.applier = self.applier;
        device.anchor_is_news = self.anchor_is_news;
        self.alarms.into_iter().for_each(|alarm| device.watch.reopen(&mut device.liveness, alarm));
        device
    }
}

impl Device {
    /// Goes on with an episode from the summary alone. Its report will count all its rows.
    fn reopen(&mut self, setup: &Setup, episode: StoredEpisode) {
        self.begin_episode(setup, Vec::new(), &mut Vec::new());
        // The next rows are from the middle of an episode, and must not be judged as its opening.
        self.tracker.pause(setup);
        if let Some(open) = &mut self.episode {
            open.rows = episode.rows;
            open.off_pace = episode.off_pace;
            open.heard = episode.heard;
        }
    }
}
