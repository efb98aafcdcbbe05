//! All that is kept of one device, and how its rows become records.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::devices::Shared;
use super::intake::Bulletin;
use super::machine::Machine;
use super::parts::Parts;
use super::rows::Rows;
use crate::device::Event;
use crate::forecast::knowledge::Knowledge;
use crate::forecast::supplied::Supplied;
use crate::io::episode_id::EpisodeId;
use crate::io::write::tables::{AlarmRecord, CorrectionRecord, EpisodeRecord};

/// In a device's first episodes, an alarm is about how it arrived.
const YOUNG_EPISODES: i64 = 2;

#[derive(Serialize, Deserialize)]
pub struct Keyed {
    pub machine: Machine,
    episode: Option<Open>,
    parts: Parts,
    opened: i64,
    /// With `dedupe`: the bits of the rows seen at the latest time.
    latest: (i64, HashSet<Vec<u64>>),
    /// Holds the device's name and cohort, and what it has yet to tell the fleet.
    bulletin: Bulletin,
    pub open_alarms: Vec<AlarmRecord>,
    /// Each channel's, at the end of the last episode written; empty if none was.
    pub biases: Vec<f64>,
}

#[derive(Serialize, Deserialize)]
struct Open {
    id: EpisodeId,
    part: u32,
    span: [i64; 2],
    /// Some of its rows are in the period that is written.
    written: bool,
}

#[derive(Default)]
pub struct Records {
    events: Vec<Event>,
    pub corrections: Vec<CorrectionRecord>,
    pub episodes: Vec<EpisodeRecord>,
    /// The number of each anchor that could not be used, and why.
    pub refused: Vec<(usize, String)>,
    pub forecasts_used: u64,
}

impl Keyed {
    pub fn new(name: &str, machine: Machine) -> Self {
        Self {
            machine,
            episode: None,
            parts: Parts::default(),
            opened: 0,
            latest: (0, HashSet::new()),
            bulletin: Bulletin { device: name.to_owned(), arrives: true, ..Bulletin::default() },
            open_alarms: Vec::new(),
            biases: Vec::new(),
        }
    }

    /// Takes what the device has to tell the fleet, if anything.
    pub fn bulletin(&mut self) -> Option<Bulletin> {
        let Bulletin { device, cohort, .. } = &self.bulletin;
        let next = (!self.bulletin.is_empty()).then(|| Bulletin {
            device: device.clone(),
            cohort: cohort.clone(),
            ..Bulletin::default()
        })?;
        Some(std::mem::replace(&mut self.bulletin, next))
    }

    pub fn take(
        &mut self,
        rows: &mut Rows,
        range: Range<usize>,
        shared: &Shared,
        knowledge: &mut Knowledge,
        records: &mut Records,
    ) {
        // An endless episode is given new priors too.
        if let Some(device) = self.machine.device().filter(|_| self.episode.is_some()) {
            device.advise(knowledge.prior(&self.bulletin.cohort));
        }
        take_rows(self, rows, range, shared, knowledge, records);
    }

    fn open(&mut self, rows: &Rows, row: usize, shared: &Shared, knowledge: &mut Knowledge, records: &mut Records) {
        let id = rows.episodes.as_ref().map_or(EpisodeId::Number(self.opened), |ids| ids.get(row));
        let part = self.parts.open(&id);
        rows.cohort(row).into_iter().for_each(|cohort| self.bulletin.cohort = cohort);
        if let Some(device) = self.machine.device() {
            device.advise(knowledge.prior(&self.bulletin.cohort));
            if let Some(forecast) = shared.facts.forecasts.get(&self.bulletin.device, &id).filter(|_| part == 0) {
                device.supply(Supplied::clone(&forecast));
                records.forecasts_used += 1;
            }
        }
        self.episode = Some(Open { id, part, span: [rows.stamps.value(row); 2], written: false });
        self.opened += 1;
    }

    pub fn close(&mut self, shared: &Shared, records: &mut Records) {
        if self.episode.is_some() {
            self.machine.end_episode(&shared.setup, &mut records.events);
            self.file(shared, records);
            self.episode = None;
        }
    }

    fn repeats(&mut self, stamp: i64, values: &[f64], same_episode: bool) -> bool {
        if std::mem::replace(&mut self.latest.0, stamp) != stamp || !same_episode {
            self.latest.1.clear();
        }
        !self.latest.1.insert(values.iter().map(|value| value.to_bits()).collect())
    }

    /// Turns the events of the open episode's latest row into records.
    fn file(&mut self, shared: &Shared, records: &mut Records) {
        let Some(open) = &self.episode else { return };
        let (device, stamp): (Arc<str>, i64) = (self.bulletin.device.as_str().into(), open.span[1]);
        for event in records.events.drain(..) {
            match event {
                Event::Applied { channel, from_row, calibration, reason } => {
                    records.corrections.push(CorrectionRecord {
                        device: device.clone(),
                        channel,
                        stamp,
                        from_row,
                        calibration,
                        reason,
                    });
                }
                Event::Alarm(alarm) if stamp < shared.period.end => {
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
                Event::Alarm(_) => {}
                Event::Episode(report) => {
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
                Event::Lesson(lesson) => self.bulletin.lessons.push(lesson),
                Event::Refused { number, why } => records.refused.push((number, why)),
            }
        }
    }
}

/// The hot loop. The per-row code is inlined here, so that it is compiled for the widest vectors.
#[multiversion::multiversion(targets("x86_64+avx2"))]
fn take_rows(
    state: &mut Keyed,
    rows: &mut Rows,
    range: Range<usize>,
    shared: &Shared,
    knowledge: &mut Knowledge,
    records: &mut Records,
) {
    let (setup, to_seconds) = (&shared.setup, shared.schemas.columns.clock.to_seconds());
    let mut values = vec![0.0; shared.schemas.columns.values.len()];
    for row in range {
        let (learn, stamp) = (rows.read(row, &mut values), rows.stamps.value(row));
        let (seconds, written) = (to_seconds(stamp), shared.period.contains(&stamp));
        let goes_on = state.episode.as_ref().is_some_and(|open| match &rows.episodes {
            Some(ids) => ids.is(row, &open.id),
            None => !state.machine.is_cut(setup, seconds),
        });
        let repeats = shared.dedupe && state.repeats(stamp, &values, goes_on || rows.episodes.is_none());
        if repeats || !written {
            rows.left_out.push(row);
            rows.unselected += usize::from(!written);
        }
        if repeats {
            continue;
        }
        if !goes_on {
            state.close(shared, records);
            state.open(rows, row, shared, knowledge, records);
        }
        state.machine.push(setup, seconds, &values, learn, written, &mut records.events);
        if let Some(open) = &mut state.episode {
            (open.span[1], open.written) = (stamp, open.written || written);
        }
        if !records.events.is_empty() {
            state.file(shared, records);
        }
        if let Some(number) = rows.numbers.get_mut(row) {
            *number = state.opened - 1;
        }
        if written {
            rows.correct(row, &values, &state.machine, setup);
        }
    }
}
