//! All that is kept of one device, and how its rows become records.

pub mod ingest;
mod presence;
pub mod stored;

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::aggregator::{DeviceUpdate, PackedSufficientStats};
use crate::dedupe::Deduplicator;
use crate::parts::EpisodePartCounts;
use crate::processor::RowProcessor;
use crate::report::DeviceTotals;
use crate::rows::BatchRows;
use crate::shared::Shared;
use crate::summary::Attention;
use ingest::{IngestContext, Scratch};
use presence::Presence;
use undrift_core::device::alarms::AlarmKind;
use undrift_core::device::anchors::ReceivedAnchor;
use undrift_core::device::lateness::Lateness;
use undrift_core::device::setup::Setup;
use undrift_core::device::{Device, DeviceEvent};
use undrift_core::forecast::fleet_stats::FleetStats;
use undrift_core::forecast::supplied::SuppliedForecast;
use undrift_formats::episode_id::EpisodeId;
use undrift_formats::write::tables::{AlarmRecord, CorrectionRecord, EpisodeRecord};

/// In a device's first episodes, an alarm is about how it arrived.
const YOUNG_EPISODES: i64 = 2;

pub struct DeviceState {
    machine: RowProcessor,
    /// The latest, which may have been closed.
    episode: Option<EpisodeState>,
    parts: EpisodePartCounts,
    opened: i64,
    lateness: Lateness,
    /// The late rows so far, which the device itself has not counted.
    late: u64,
    repeats: Option<Box<Deduplicator>>,
    /// Holds the device's name and cohort, and what it has yet to tell the fleet.
    bulletin: DeviceUpdate,
    open_alarms: Vec<AlarmRecord>,
    /// Each channel's, at the end of the last episode written; empty if none was.
    biases: Vec<f64>,
    /// When its last row was read, in milliseconds since 1970.
    pub heard_at: i64,
    /// Since the last checkpoint.
    pub has_changed: bool,
    presence: Presence,
}

#[derive(Clone, Serialize, Deserialize)]
struct EpisodeState {
    is_open: bool,
    id: EpisodeId,
    part: u32,
    span: [i64; 2],
    /// Some of its rows are in the period that is written.
    written: bool,
}

#[derive(Default)]
pub struct OutputRecords {
    events: Vec<DeviceEvent>,
    pub corrections: Vec<CorrectionRecord>,
    pub episodes: Vec<EpisodeRecord>,
    /// The number of each anchor that could not be used, and why.
    pub refused: Vec<(usize, String)>,
    pub forecasts_used: u64,
}

impl DeviceState {
    pub fn new(name: &str, shared: &Shared) -> Self {
        Self::with(name.to_owned(), RowProcessor::Causal(Box::new(Device::new(&shared.setup, name)))).listening(shared)
    }

    fn with(device: String, machine: RowProcessor) -> Self {
        let (episode, parts, opened, lateness, late, repeats, open_alarms, biases, heard_at) = Default::default();
        let bulletin = DeviceUpdate { device, ..DeviceUpdate::default() };
        Self {
            machine,
            episode,
            parts,
            opened,
            lateness,
            late,
            repeats,
            bulletin,
            open_alarms,
            biases,
            heard_at,
            has_changed: true,
            presence: Presence::default(),
        }
    }

    /// Makes it ready for anchors at any time, if the run has a topic of them.
    pub fn listening(mut self, shared: &Shared) -> Self {
        self.machine
            .device()
            .filter(|_| shared.rows_kept > 0)
            .into_iter()
            .for_each(|device| device.listen(shared.rows_kept));
        self
    }

    pub fn is_open(&self) -> bool {
        self.episode.as_ref().is_some_and(|episode| episode.is_open)
    }

    pub fn tell(
        &mut self,
        notices: Vec<ReceivedAnchor>,
        shared: &Shared,
        fleet_stats: &mut FleetStats,
        records: &mut OutputRecords,
    ) {
        self.has_changed = true;
        let Some(device) = self.machine.device() else { return };
        if self.episode.is_none() {
            // Before its first row, a device is told all at once.
            let all = [device.announced(), &notices].concat();
            *self = Self::new(&self.bulletin.device, shared);
            return self.machine.device().into_iter().for_each(|device| device.expect(&all));
        }
        device.advise(fleet_stats.prior(&self.bulletin.cohort));
        notices.into_iter().for_each(|notice| device.tell(&shared.setup, notice, &mut records.events));
        self.file(shared, records);
    }

    /// Ends the episode of a device that is silent, or whose input has ended.
    pub fn rest(&mut self, shared: &Shared, records: &mut OutputRecords) {
        self.close(&shared.setup, shared, records);
        // Otherwise each silent device would keep one of the fleet's old priors alive.
        self.machine.device().into_iter().for_each(|device| device.advise(shared.setup.prior.clone()));
    }

    /// Moves it from the earlier model to the run's.
    pub fn adopt(&mut self, shared: &Shared, records: &mut OutputRecords) {
        let Some(earlier) = &shared.earlier else { return };
        self.has_changed = true;
        self.close(earlier, shared, records);
        self.bulletin.lessons.clear();
        let Some(device) = self.machine.device() else { return };
        if self.episode.is_some() {
            device.adopt(&self.bulletin.device, earlier, &shared.setup, &mut records.events);
            self.file(shared, records);
        } else {
            self.tell(Vec::new(), shared, &mut shared.setup.fleet_stats(), records);
        }
    }

    /// Starts it again for hindsight's second pass, with the plan that the first has made.
    pub fn into_backfill(self, shared: &Shared) -> Self {
        let standing = self.machine.standing(&shared.setup);
        let machine = match self.machine {
            RowProcessor::Causal(device) if self.episode.is_some() => {
                RowProcessor::Backfill(Box::new(device.into_backfill(&shared.setup)), standing)
            }
            unseen => unseen,
        };
        Self::with(self.bulletin.device, machine)
    }

    pub fn count_in(&self, census: &mut DeviceTotals, Shared { setup, brief, .. }: &Shared) {
        let name = &self.bulletin.device;
        census.anchors_waiting += self.machine.anchors_waiting() as u64;
        if self.episode.is_none() {
            return census.unseen.extend(matches!(self.machine, RowProcessor::Causal(_)).then(|| name.clone()));
        }
        census.warm_start.devices.extend(brief.saves_model.then(|| (name.clone(), self.machine.standing(setup))));
        if self.biases.is_empty() && !self.episode.as_ref().is_some_and(|episode| episode.written) {
            return;
        }
        census.devices += 1;
        for record @ AlarmRecord { alarm, .. } in &self.open_alarms {
            let channel = setup.model.channels().iter().position(|name| Some(name) == alarm.channel.as_ref());
            let drifted =
                channel.filter(|_| matches!(alarm.kind, AlarmKind::Drift | AlarmKind::Suspect | AlarmKind::Due));
            // Its alarm may have been raised for a bias, before the matrix was found.
            let mixed = drifted.and_then(|channel| self.machine.mixed(setup, channel));
            let (drifted, plain) = (drifted.filter(|_| mixed.is_none()), Attention::of(record));
            let bias =
                |channel: usize| {
                    self.biases.get(channel).copied().filter(|_| !self.is_open()).unwrap_or_else(|| {
                        self.machine.drift(channel).0.bias * setup.observation().norms.sigma[channel]
                    })
                };
            census.attention.push(Attention {
                bias: drifted.map(bias),
                gain: drifted.map(|channel| self.machine.drift(channel).0.log_gain.exp()),
                tolerance: drifted.map(|channel| setup.tolerance(channel)),
                corrected: channel.is_some_and(|channel| self.machine.applier().corrects(channel)),
                message: mixed.unwrap_or(plain.message),
                ..plain
            });
        }
    }

    /// Takes what the device has to tell the fleet, if anything.
    pub fn bulletin(&mut self) -> Option<DeviceUpdate> {
        let DeviceUpdate { device, cohort, .. } = &self.bulletin;
        let next = (!self.bulletin.is_empty()).then(|| DeviceUpdate {
            device: device.clone(),
            cohort: cohort.clone(),
            ..DeviceUpdate::default()
        })?;
        Some(std::mem::replace(&mut self.bulletin, next))
    }

    pub fn take(&mut self, range: Range<usize>, taking: IngestContext<'_>, room: &mut Scratch) {
        (self.has_changed, self.bulletin.arrives) = (true, self.episode.is_none());
        // An endless episode is given new priors too.
        if let Some(device) = self.machine.device().filter(|_| self.episode.is_some()) {
            device.advise(taking.fleet_stats.prior(&self.bulletin.cohort));
        }
        ingest::take_rows(self, range, taking, room);
    }

    fn open(
        &mut self,
        rows: &BatchRows,
        row: usize,
        shared: &Shared,
        fleet_stats: &mut FleetStats,
        records: &mut OutputRecords,
    ) {
        let id = rows.episodes.as_ref().map_or(EpisodeId::Number(self.opened), |ids| ids.get(row));
        let part = self.parts.open(&id);
        rows.cohort(row).into_iter().for_each(|cohort| self.bulletin.cohort = cohort.into());
        if let Some(device) = self.machine.device() {
            device.advise(fleet_stats.prior(&self.bulletin.cohort));
            if let Some(forecast) = shared.forecasts.get(&self.bulletin.device, &id).filter(|_| part == 0) {
                device.supply(SuppliedForecast::clone(&forecast));
                records.forecasts_used += 1;
            }
        }
        self.episode =
            Some(EpisodeState { is_open: true, id, part, span: [rows.stamps.value(row); 2], written: false });
        self.opened += 1;
    }

    fn close(&mut self, setup: &Setup, shared: &Shared, records: &mut OutputRecords) {
        if let Some(episode) = self.episode.as_mut().filter(|episode| episode.is_open) {
            (episode.is_open, self.has_changed) = (false, true);
            self.machine.end_episode(setup, &mut records.events);
            self.file(shared, records);
        }
    }

    /// Corrects it with what is in force, and learns nothing from it.
    #[cold]
    fn take_late(&mut self, values: &[f64], shared: &Shared, records: &mut OutputRecords) {
        self.machine.device().into_iter().for_each(|device| device.bound(&shared.setup, values, &mut records.events));
        self.file(shared, records);
        self.late += 1;
    }

    /// Turns the events of the episode's latest row into records.
    fn file(&mut self, shared: &Shared, records: &mut OutputRecords) {
        if let Some(open) = &self.episode {
            self.file_at(open.span[1], shared, records);
        }
    }

    fn file_at(&mut self, stamp: i64, shared: &Shared, records: &mut OutputRecords) {
        let Some(open) = &self.episode else { return };
        let device: Arc<str> = self.bulletin.device.as_str().into();
        for event in records.events.drain(..) {
            match event {
                DeviceEvent::Applied { channel, from_row, calibration, weights, reason } => {
                    records.corrections.push(CorrectionRecord {
                        device: device.clone(),
                        channel,
                        stamp,
                        from_row: from_row + self.late,
                        calibration,
                        weights,
                        reason,
                    });
                }
                DeviceEvent::Alarm(alarm) if stamp < shared.period.end => {
                    let due = alarm.due_in.map(|time| shared.schemas.columns.clock.later(stamp, time));
                    let record = AlarmRecord {
                        device: Some(device.to_string()),
                        episode: Some(open.id.clone()),
                        stamp,
                        due,
                        alarm,
                    };
                    self.open_alarms.retain(|other| {
                        (other.alarm.kind, &other.alarm.channel) != (record.alarm.kind, &record.alarm.channel)
                    });
                    self.open_alarms.extend(record.alarm.raised.then(|| record.clone()));
                    self.bulletin.alarms.push((record, self.opened <= YOUNG_EPISODES));
                }
                DeviceEvent::Alarm(_) => {}
                DeviceEvent::Episode(report) => {
                    self.bulletin.episodes_ended += 1;
                    if open.written {
                        self.biases = report.posteriors.iter().map(|posterior| posterior.bias.mean).collect();
                        records.episodes.push(EpisodeRecord {
                            device: device.clone(),
                            id: open.id.clone(),
                            part: open.part,
                            span: open.span,
                            report,
                        });
                    }
                }
                DeviceEvent::Lesson(lesson) => self.bulletin.lessons.push(PackedSufficientStats::new(&lesson)),
                DeviceEvent::Refused { number, why } => records.refused.push((number, why)),
            }
        }
    }
}
