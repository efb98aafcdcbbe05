//! Notices that a device has stopped reporting, by the fleet's clock or the wall's.

use serde::{Deserialize, Serialize};

use super::{DeviceState, OutputRecords};
use crate::protocol::ListeningPeriod;
use crate::shared::Shared;
use undrift_core::device::DeviceEvent;
use undrift_core::device::alarms::{Alarm, AlarmKind};
use undrift_core::device::silence::{Pauses, SilenceLimits};
use undrift_core::text::duration;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Presence {
    /// The fleet's clock at the first roll call after the device's last row; `None` until then.
    quiet_since: Option<f64>,
    pauses: Pauses,
    /// The stamp at which the open alarm was raised.
    raised_at: Option<i64>,
    /// How many have been cleared, which tells the incidents apart.
    incidents: u64,
}

impl Presence {
    /// Takes the seconds between two rows. Those that are on pace are too few to count, so a batch of them need not.
    #[inline(always)]
    pub fn add_pause(&mut self, length: f64, now: f64, limits: &SilenceLimits) {
        if !limits.is_set {
            self.pauses.add(length, limits.device, now);
        }
    }
}

impl DeviceState {
    /// `now` is the fleet's clock.
    pub fn answer_roll_call(&mut self, now: f64, shared: &Shared, records: &mut OutputRecords) {
        self.has_changed |= self.presence.quiet_since.is_none();
        let since = *self.presence.quiet_since.get_or_insert(now);
        self.raise_if_silent(now - since, " while other devices went on", shared, records);
    }

    pub fn look_at_wall_clock(&mut self, listened: ListeningPeriod, shared: &Shared, records: &mut OutputRecords) {
        let milliseconds = listened.until.saturating_sub(self.heard_at.max(listened.from));
        self.raise_if_silent(milliseconds as f64 / 1000.0, "", shared, records);
    }

    fn raise_if_silent(&mut self, quiet: f64, meanwhile: &str, shared: &Shared, records: &mut OutputRecords) {
        let (limits, clock) = (&shared.setup.silence, &shared.schemas.columns.clock);
        if quiet < limits.device || self.presence.raised_at.is_some() {
            return;
        }
        let Some(last) = self.episode.as_ref().map(|episode| episode.span[1]) else { return };
        let seconds = clock.to_seconds()(last);
        let limit = if limits.is_set { limits.device } else { self.presence.pauses.limit(limits.device, seconds) };
        if quiet < limit {
            return;
        }
        let stamp = if clock.is_numeric() { last } else { clock.later(last, limit) };
        self.presence.raised_at = Some(stamp);
        let message = format!(
            "The device has gone silent: after {}, it sent no row for {}{meanwhile}. Check its power and its connection.",
            clock.spell(seconds),
            duration(limit)
        );
        self.file_silence(true, stamp, message, shared, records);
    }

    /// Before the device's next rows are taken, of which the first has this stamp. They were read at `read_at`.
    pub fn hear(&mut self, stamp: i64, read_at: i64, shared: &Shared, records: &mut OutputRecords) {
        let waited = read_at.saturating_sub(std::mem::replace(&mut self.heard_at, read_at)) as f64 / 1000.0;
        self.presence.quiet_since = None;
        let Some(raised_at) = self.presence.raised_at.take() else { return };
        self.file_silence(
            false,
            stamp.max(raised_at.saturating_add(1)),
            "The device is reporting again.".to_owned(),
            shared,
            records,
        );
        self.presence.incidents += 1;
        // A device that sends its rows in batches pauses on the wall clock, and its rows' times do not show it.
        let (limits, to_seconds) = (&shared.setup.silence, shared.schemas.columns.clock.to_seconds());
        let shown = self.episode.as_ref().map_or(0.0, |episode| to_seconds(stamp) - to_seconds(episode.span[1]));
        if shared.brief.is_stream && 2.0 * shown < waited {
            self.presence.add_pause(waited, to_seconds(stamp), limits);
        }
    }

    fn file_silence(
        &mut self,
        raised: bool,
        stamp: i64,
        message: String,
        shared: &Shared,
        records: &mut OutputRecords,
    ) {
        self.has_changed = true;
        records.events.push(DeviceEvent::Alarm(Alarm::new(
            AlarmKind::Silent,
            None,
            (raised, self.presence.incidents),
            message,
        )));
        self.file_at(stamp, shared, records);
    }
}
