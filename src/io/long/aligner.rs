//! Gathers each device's readings into rows. A row is complete once a later reading has come.

use std::collections::BTreeMap;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};

use super::pivot::{Pivot, Row, Slot, Value};
use super::readings::{Said, View};
use crate::error::Result;
use crate::io::cells::real;
use crate::io::columns::{DEVICE, EPISODE, stamps};
use crate::io::episode_id::{EpisodeId, EpisodeIds};
use crate::io::message::layout::MESSAGE;
use crate::io::rejects::Tally;
use crate::io::text_values::{is_error_text, is_missing};

/// So many rows of one time, or tags without a slot, wait for their fellows.
const MOST_OPEN: usize = 4096;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Aligner {
    devices: BTreeMap<String, Track>,
}

/// A value, and its time in seconds.
type Reading = (Value, f64);

#[derive(Clone, Default, Serialize, Deserialize)]
struct Track {
    episode: Option<EpisodeId>,
    point: i64,
    /// For each slot: the readings that wait for the rows of `point`, and the last that was in a row.
    waiting: Vec<Vec<Reading>>,
    held: Vec<Option<Reading>>,
    extra: Vec<(String, Value)>,
    /// On a stream, the last message that went into a row, by which the row is known.
    message: String,
    /// In milliseconds since 1970.
    heard_at: i64,
}

fn value(said: Said<'_>, slot: Option<&Slot>, tally: &mut Tally) -> Value {
    match (said, slot.map(|slot| slot.is_numeric)) {
        (Said::Number(number), Some(false)) => return Value::Word(number.to_string()),
        (Said::Number(number), _) => return Value::Number(number),
        (Said::Word(word), Some(false) | None) => return Value::Word(word.to_owned()),
        // Among words, `Fault` and `Shutdown` are states.
        (Said::Nothing(word), Some(false)) if is_error_text(word) && !is_missing(word) => {
            return Value::Word(word.to_owned());
        }
        (Said::Nothing(""), _) => {}
        (Said::Word(word) | Said::Nothing(word), _) => tally.count_missing(word),
        (Said::Bad(quality), _) => tally.count_missing(&format!("quality {quality}")),
    }
    Value::Missing
}

impl Track {
    fn new(pivot: &Pivot, episode: Option<EpisodeId>, point: i64) -> Self {
        Self {
            episode,
            point,
            waiting: vec![Vec::new(); pivot.slots.len()],
            held: vec![None; pivot.slots.len()],
            ..Self::default()
        }
    }

    fn is_open(&self) -> bool {
        !self.extra.is_empty() || self.waiting.iter().any(|readings| !readings.is_empty())
    }

    /// Of several readings for one point, a grid takes the last. Without one, each has a row.
    fn add(&mut self, pivot: &Pivot, slot: usize, reading: Reading) {
        let waiting = &mut self.waiting[slot];
        match waiting.last_mut().filter(|_| pivot.grid.is_regular() || slot < pivot.readings.kept.len()) {
            Some(last) if last.1 > reading.1 => {}
            Some(last) => *last = reading,
            None => waiting.push(reading),
        }
    }

    fn is_held(&self, pivot: &Pivot, slot: usize, seconds: f64) -> bool {
        self.held[slot].as_ref().is_some_and(|(_, since)| {
            pivot.slots[slot].lasts || seconds - since <= pivot.stale * (1.0 + 1e-6) && pivot.stale > 0.0
        })
    }

    /// The row of the open point that takes the readings of this rank.
    fn row(&mut self, pivot: &Pivot, device: &str, rank: usize) -> Row {
        let stamp = pivot.grid.stamp(self.point);
        let seconds = pivot.readings.columns.clock.to_seconds()(stamp);
        let cell = |slot: usize| {
            let new = self.waiting[slot].get(rank).cloned();
            let is_new = new.is_some();
            self.held[slot] = new.or(self.held[slot].take());
            let shown = self.held[slot].as_ref().filter(|_| is_new || self.is_held(pivot, slot, seconds));
            (shown.map_or(Value::Missing, |(value, _)| value.clone()), is_new)
        };
        let cells = (0..pivot.slots.len()).map(cell).collect();
        let member = |(tag, value): (String, Value)| match value {
            Value::Missing => (tag, serde_json::Value::Null),
            Value::Number(number) => (tag, number.into()),
            Value::Word(word) => (tag, word.into()),
        };
        let extra = (!self.extra.is_empty())
            .then(|| serde_json::Value::Object(self.extra.drain(..).map(member).collect()).to_string());
        let message = if rank == 0 { self.message.clone() } else { format!("{}+{rank}", self.message) };
        Row { device: device.to_owned(), episode: self.episode.clone(), stamp, cells, extra, message }
    }

    fn close(&mut self, pivot: &Pivot, device: &str, rows: &mut Vec<Row>) {
        let count = self.waiting.iter().map(Vec::len).max().unwrap_or(0).max(usize::from(!self.extra.is_empty()));
        rows.extend((0..count).map(|rank| self.row(pivot, device, rank)));
        self.waiting.iter_mut().for_each(Vec::clear);
    }

    /// The points between have rows for as long as some sensor's value is held.
    fn advance(&mut self, pivot: &Pivot, device: &str, point: i64, rows: &mut Vec<Row>) {
        self.close(pivot, device, rows);
        let seconds = pivot.readings.columns.clock.to_seconds();
        for between in (self.point + 1..point).take_while(|_| pivot.grid.is_regular()) {
            let now = seconds(pivot.grid.stamp(between));
            if !(0..pivot.slots.len()).any(|slot| !pivot.slots[slot].lasts && self.is_held(pivot, slot, now)) {
                break;
            }
            self.point = between;
            rows.push(self.row(pivot, device, 0));
        }
        self.point = point;
    }
}

impl Aligner {
    /// Takes readings in the order of their device's time, and gives the rows that they complete.
    /// One that is late has a row of its own.
    pub fn add(&mut self, pivot: &Pivot, batch: &RecordBatch, now: i64, tally: &mut Tally) -> Result<RecordBatch> {
        let (readings, view, mut rows) = (&pivot.readings, View::new(batch), Vec::new());
        let (devices, seconds) = (batch.column(DEVICE).as_string::<i32>(), readings.columns.clock.to_seconds());
        let episodes =
            readings.columns.roles.episode.as_ref().map(|_| EpisodeIds::new(batch.column(EPISODE))).transpose()?;
        let kept = readings.kept.iter().filter_map(|column| readings.columns.place(&column.name));
        let kept = kept.map(|place| Ok(cast(batch.column(place), &DataType::Utf8)?)).collect::<Result<Vec<_>>>()?;
        let messages = batch.column_by_name(MESSAGE).and_then(|ids| ids.as_string_opt::<i32>());
        for (row, &stamp) in stamps(batch).iter().enumerate() {
            let (device, tag, point) = (devices.value(row), view.channels.value(row), pivot.grid.point(stamp));
            let slot = pivot.places.get(tag).copied();
            if slot.is_none() && !pivot.has_extra {
                (tally.readings, tally.unselected) = (tally.readings - 1, tally.unselected + 1);
                continue;
            }
            let fresh = || Track::new(pivot, episodes.as_ref().map(|ids| ids.get(row)), point);
            let track = match self.devices.get_mut(device) {
                Some(track) => track,
                None => self.devices.entry(device.to_owned()).or_insert_with(fresh),
            };
            let is_same = episodes.as_ref().zip(track.episode.as_ref()).is_none_or(|(ids, id)| ids.is(row, id));
            let mut late = (point < track.point && (is_same || !readings.columns.clock.is_numeric())).then(fresh);
            let track = late.as_mut().unwrap_or(track);
            if !is_same {
                track.close(pivot, device, &mut rows);
                // A set point outlasts the episode, unless the time starts again.
                *track = Track {
                    held: if point < track.point { fresh().held } else { std::mem::take(&mut track.held) },
                    ..fresh()
                };
            }
            let is_full = slot.map_or(track.extra.len(), |slot| track.waiting[slot].len()) >= MOST_OPEN;
            if point > track.point || is_full {
                track.advance(pivot, device, point, &mut rows);
            }
            for (slot, texts) in kept.iter().enumerate().filter(|(_, texts)| texts.is_valid(row)) {
                let text = texts.as_string::<i32>().value(row);
                let said =
                    real(text, false).filter(|_| pivot.slots[slot].is_numeric).map_or(Said::Word(text), Said::Number);
                track.add(pivot, slot, (value(said, pivot.slots.get(slot), tally), seconds(stamp)));
            }
            let value = value(view.said(row, readings), slot.map(|slot| &pivot.slots[slot]), tally);
            match slot {
                Some(slot) => track.add(pivot, slot, (value, seconds(stamp))),
                None => track.extra.push((tag.to_owned(), value)),
            }
            messages.inspect(|ids| ids.value(row).clone_into(&mut track.message));
            track.heard_at = now;
            late.into_iter().for_each(|mut track| track.close(pivot, device, &mut rows));
        }
        pivot.batch(&rows, tally)
    }

    /// The open rows of the devices that have been silent since then.
    pub fn flush(&mut self, pivot: &Pivot, heard_before: i64, tally: &mut Tally) -> Result<RecordBatch> {
        let mut rows = Vec::new();
        for (device, track) in
            self.devices.iter_mut().filter(|(_, track)| track.heard_at < heard_before && track.is_open())
        {
            track.close(pivot, device, &mut rows);
        }
        pivot.batch(&rows, tally)
    }
}
