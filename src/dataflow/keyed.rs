//! One worker's devices: the state that is kept by key, and the records that it gives.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use serde::{Deserialize, Serialize};

use super::memory::MemoryLimit;
use super::parcel::Parcel;
use super::parts::Parts;
use super::rows::Rows;
use super::summary::Findings;
use crate::device::{Device, Event, Setup};
use crate::error::Result;
use crate::io::episode_id::EpisodeId;
use crate::io::write::tables::{AlarmRecord, CorrectionRecord, EpisodeRecord, Schemas, Table};

/// Memory is checked, and finished episodes are handed on, after this many devices.
const CHECK_EVERY: usize = 256;

/// What all workers share, and none changes.
pub struct Shared {
    pub setup: Setup,
    pub schemas: Schemas,
    pub dedupe: bool,
    pub memory: MemoryLimit,
    pub workers: usize,
}

/// All that is kept of one device. It depends on that device's rows alone.
#[derive(Serialize, Deserialize)]
struct Keyed {
    device: Device,
    episode: Option<Open>,
    parts: Parts,
    opened: i64,
    /// With `dedupe`: the bits of the rows seen at the latest time.
    latest: (i64, HashSet<Vec<u64>>),
}

#[derive(Serialize, Deserialize)]
struct Open {
    id: EpisodeId,
    part: u32,
    span: [i64; 2],
}

#[derive(Default)]
struct Records {
    events: Vec<Event>,
    corrections: Vec<CorrectionRecord>,
    episodes: Vec<EpisodeRecord>,
    alarms: Vec<AlarmRecord>,
}

pub struct Devices {
    shared: Arc<Shared>,
    states: BTreeMap<Arc<str>, Keyed>,
    records: Records,
    pub findings: Findings,
}

pub type Emit<'a> = &'a mut dyn FnMut(Table, RecordBatch);

impl Devices {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, states: BTreeMap::new(), records: Records::default(), findings: Findings::default() }
    }

    pub fn process(&mut self, parcel: Parcel, emit: Emit<'_>) -> Result<()> {
        let shared = self.shared.clone();
        let (mut rows, mut start) = (Rows::new(parcel.rows, &shared.schemas)?, 0);
        for (index, end) in parcel.ends.into_iter().enumerate() {
            let name = self
                .states
                .get_key_value(rows.device(start))
                .map_or_else(|| rows.device(start).into(), |(name, _)| name.clone());
            let state = self.states.entry(name.clone()).or_insert_with(|| Keyed::new(&shared.setup));
            take_rows(state, &name, &mut rows, start..end, &shared, &mut self.records);
            start = end;
            if index % CHECK_EVERY == 0 {
                shared.memory.check(self.states.len() * shared.workers)?;
            }
        }
        self.findings.skipped += rows.skipped.len() as u64;
        let (batch, changed) = rows.finish(&shared.schemas)?;
        self.findings.rows += batch.num_rows() as u64;
        self.findings.changed += changed;
        emit(Table::Corrected, batch);
        self.flush(emit)
    }

    /// At the end of the input, closes some devices' last episodes. Returns whether any are left.
    pub fn close_some(&mut self, emit: Emit<'_>) -> Result<bool> {
        for (name, mut state) in std::iter::from_fn(|| self.states.pop_first()).take(CHECK_EVERY) {
            state.close(&name, &self.shared.setup, &mut self.records);
            let last = self.records.episodes.last().map_or(&[][..], |episode| &episode.report.posteriors);
            self.findings.add_device(&name, &state.device, last, &self.shared.setup);
        }
        self.flush(emit)?;
        Ok(!self.states.is_empty())
    }

    fn flush(&mut self, emit: Emit<'_>) -> Result<()> {
        let (Records { corrections, episodes, alarms, .. }, schemas) =
            (std::mem::take(&mut self.records), &self.shared.schemas);
        self.findings.add_records(&episodes, &alarms);
        emit(Table::Corrections, schemas.corrections(&corrections)?);
        emit(Table::Posteriors, schemas.posteriors(&episodes)?);
        emit(Table::Episodes, schemas.episodes(&episodes)?);
        emit(Table::Alarms, schemas.alarms(&alarms)?);
        Ok(())
    }
}

/// The hot loop. The per-row code is inlined here, so that it is compiled for the widest vectors.
#[multiversion::multiversion(targets("x86_64+avx2"))]
fn take_rows(
    state: &mut Keyed,
    name: &Arc<str>,
    rows: &mut Rows,
    range: Range<usize>,
    shared: &Shared,
    records: &mut Records,
) {
    let (setup, to_seconds) = (&shared.setup, shared.schemas.columns.clock.to_seconds());
    let mut values = vec![0.0; shared.schemas.columns.values.len()];
    for row in range {
        let (learn, stamp) = (rows.read(row, &mut values), rows.stamps.value(row));
        let seconds = to_seconds(stamp);
        let goes_on = state.episode.as_ref().is_some_and(|open| match &rows.episodes {
            Some(ids) => ids.is(row, &open.id),
            None => !state.device.is_cut(setup, seconds),
        });
        if shared.dedupe && state.repeats(stamp, &values, goes_on || rows.episodes.is_none()) {
            rows.skipped.push(row);
            continue;
        }
        if !goes_on {
            state.close(name, setup, records);
            let id = rows.episodes.as_ref().map_or(EpisodeId::Number(state.opened), |ids| ids.get(row));
            state.episode = Some(Open { part: state.parts.open(&id), id, span: [stamp; 2] });
            state.opened += 1;
        }
        state.device.push(setup, seconds, &values, learn, &mut records.events);
        if let Some(open) = &mut state.episode {
            open.span[1] = stamp;
            if !records.events.is_empty() {
                records.file(name, open);
            }
        }
        if let Some(number) = rows.numbers.get_mut(row) {
            *number = state.opened - 1;
        }
        rows.correct(row, &values, &state.device, setup);
    }
}

impl Keyed {
    fn new(setup: &Setup) -> Self {
        Self {
            device: Device::new(setup),
            episode: None,
            parts: Parts::default(),
            opened: 0,
            latest: (0, HashSet::new()),
        }
    }

    fn close(&mut self, name: &Arc<str>, setup: &Setup, records: &mut Records) {
        if let Some(open) = self.episode.take() {
            self.device.end_episode(setup, &mut records.events);
            records.file(name, &open);
        }
    }

    fn repeats(&mut self, stamp: i64, values: &[f64], same_episode: bool) -> bool {
        if std::mem::replace(&mut self.latest.0, stamp) != stamp || !same_episode {
            self.latest.1.clear();
        }
        !self.latest.1.insert(values.iter().map(|value| value.to_bits()).collect())
    }
}

impl Records {
    /// Turns the events of an episode's latest row into records.
    fn file(&mut self, name: &Arc<str>, open: &Open) {
        for event in self.events.drain(..) {
            let (device, stamp) = (name.clone(), open.span[1]);
            match event {
                Event::Applied { channel, from_row, calibration, reason } => {
                    self.corrections.push(CorrectionRecord { device, channel, stamp, from_row, calibration, reason });
                }
                Event::Alarm(alarm) => self.alarms.push(AlarmRecord { device, episode: open.id.clone(), stamp, alarm }),
                Event::Episode(report) => {
                    self.episodes.push(EpisodeRecord {
                        device,
                        id: open.id.clone(),
                        part: open.part,
                        span: open.span,
                        report,
                    });
                }
            }
        }
    }
}
