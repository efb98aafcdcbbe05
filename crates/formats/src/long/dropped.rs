//! Checks the columns of a long table that do not go into its wide rows. The user is asked before one is dropped that
//! may be the time, or that tells series apart.

use std::collections::{HashMap, HashSet};

use arrow_array::{Array, RecordBatch, StringArray};
use rustc_hash::FxHashMap;

use super::names::{is_dated, is_time};
use super::readings::{ReadingBatch, ReadingValue, Readings};
use crate::ambiguity::parallel::{SeriesPoint, runs_in_parallel};
use crate::table::cells::strings;
use crate::table::columns::{CHANNEL, DEVICE, EPISODE, stamps};
use crate::table::header::{Ambiguity, Column, value_type_of};
use crate::time::Clock;
use crate::time::spelling::{epoch_seconds, is_date_or_time};
use crate::values::text::{is_among, loose, number};
use undrift_core::error::Result;

const SAMPLED_ROWS: usize = 8192;
/// Limits of the sample: label columns; logs, each of one device, episode and tag; series per log; and rows per series.
const MOST_COLUMNS: usize = 16;
const MOST_LOGS: usize = 16;
const MOST_SERIES: usize = 64;
const MOST_POINTS: usize = 256;

/// A cell, with the time that its row was given.
struct TimedCell {
    text: String,
    seconds: f64,
}

/// A column that may name a machine or a tag.
struct LabelColumn {
    name: String,
    /// For each log: its first points, by the label in their rows.
    splits: Vec<FxHashMap<String, Vec<SeriesPoint>>>,
}

#[derive(Default)]
pub struct DroppedColumns {
    /// Each column's name, and its first cells.
    samples: Vec<(String, Vec<TimedCell>)>,
    labels: Vec<LabelColumn>,
    /// The number of each sampled log, by its device, episode and tag.
    logs: FxHashMap<String, usize>,
}

fn is_label(column: &Column) -> bool {
    let plain = value_type_of(&column.mostly);
    plain.is_string() || plain.is_integer() && loose(&column.name).ends_with("id")
}

/// Whether the column holds times, or offsets from one, that differ from the rows' own and are at least as fine.
fn may_be_time(name: &str, cells: &[TimedCell], dates: &Clock) -> bool {
    let is_named = is_time(name) || is_among(name, "dt offset offsetms ms millis nanos");
    let is_timely = |TimedCell { text, .. }: &&TimedCell| match number(text, false) {
        Some(_) => is_named || is_dated(text),
        None => is_date_or_time(text),
    };
    let is_same = |TimedCell { text, seconds }: &TimedCell| {
        let own = number(text, false).and_then(epoch_seconds).or_else(|| Some(dates.parse(text, false)? as f64 / 1e9));
        own.is_some_and(|own| (own - seconds).abs() < 1e-3)
    };
    let mut at_each_time = HashMap::new();
    let follows_time =
        cells.iter().all(|cell| *at_each_time.entry(cell.seconds.to_bits()).or_insert(&cell.text) == &cell.text);
    let distinct = HashSet::<&String>::from_iter(cells.iter().map(|cell| &cell.text)).len();
    // A coarser time is, for example, the day or the start of the query.
    let is_coarser = distinct < 2 || follows_time && 2 * distinct < at_each_time.len();
    2 * cells.iter().filter(is_timely).count() > cells.len() && !is_coarser && !cells.iter().all(is_same)
}

impl DroppedColumns {
    pub fn new(readings: &Readings) -> Self {
        let free = readings.dropped.iter().filter(|column| !readings.settings.columns.contains_key(&column.name));
        let free = Vec::from_iter(free.filter(|column| !column.mostly.is_nested()));
        let samples = free.iter().map(|column| (column.name.clone(), Vec::new())).collect();
        let labels = free.iter().filter(|column| is_label(column)).take(MOST_COLUMNS);
        let labels = labels
            .map(|column| LabelColumn { name: column.name.clone(), splits: vec![FxHashMap::default(); MOST_LOGS] });
        Self { samples, labels: labels.collect(), logs: FxHashMap::default() }
    }

    /// `readings` must be [with the dropped columns](Readings::with_dropped).
    pub fn add(&mut self, batch: &RecordBatch, readings: &Readings) -> Result<()> {
        let column = |name: &str| readings.columns.place(name).map(|place| batch.column(place));
        let to_seconds = readings.columns.clock.to_seconds();
        let seconds = || stamps(batch).iter().map(|&stamp| to_seconds(stamp));
        for (name, cells) in self.samples.iter_mut().filter(|(_, cells)| cells.len() < SAMPLED_ROWS) {
            let Some(Ok(texts)) = column(name).map(|column| strings(column)) else { continue };
            let cell = |(text, seconds): (Option<&str>, f64)| Some(TimedCell { text: text?.to_owned(), seconds });
            cells.extend(texts.iter().zip(seconds()).filter_map(cell).take(SAMPLED_ROWS));
        }
        if self.labels.is_empty() {
            return Ok(());
        }
        let parsed = ReadingBatch::new(batch);
        let keys = [strings(batch.column(DEVICE))?, strings(batch.column(EPISODE))?, strings(&batch[CHANNEL])?];
        let labels = self.labels.iter().map(|label| column(&label.name).map(|cells| strings(cells)).transpose());
        let labels: Vec<Option<StringArray>> = labels.collect::<Result<_>>()?;
        let mut key = String::new();
        for (row, seconds) in seconds().enumerate() {
            key.clear();
            key.extend(keys.iter().filter(|part| part.is_valid(row)).flat_map(|part| [part.value(row), "\0"]));
            if self.logs.len() < MOST_LOGS && !self.logs.contains_key(&key) {
                self.logs.insert(key.clone(), self.logs.len());
            }
            let Some(&log) = self.logs.get(&key) else { continue };
            for (column, labels) in self.labels.iter_mut().zip(&labels) {
                let Some(labels) = labels.as_ref().filter(|labels| labels.is_valid(row)) else { continue };
                let (split, label) = (&mut column.splits[log], labels.value(row));
                if split.len() < MOST_SERIES && !split.contains_key(label) {
                    split.insert(label.to_owned(), Vec::new());
                }
                if let Some(points) = split.get_mut(label).filter(|points| points.len() < MOST_POINTS) {
                    let value =
                        if let ReadingValue::Number(it) = parsed.good_value(row, readings) { it } else { f64::NAN };
                    points.push(SeriesPoint { seconds, value });
                }
            }
        }
        Ok(())
    }

    pub fn time_ambiguity(&self, table: &str, readings: &Readings) -> Result<Option<Ambiguity>> {
        let dates = Clock::dated(&readings.settings)?;
        let Some((name, _)) = self.samples.iter().find(|(name, cells)| may_be_time(name, cells, &dates)) else {
            return Ok(None);
        };
        let time = &readings.columns.roles.time;
        let rival = if time.is_empty() { String::new() } else { format!(", as does `{time}`") };
        let question = format!(
            "{table}: `{name}` looks like the time of the readings{rival}. Name the column that holds it with --time."
        );
        Ok(Some(Ambiguity::new(format!("input.time={}", if time.is_empty() { name } else { time }), question)))
    }

    pub fn series_ambiguity(&self, table: &str, readings: &Readings) -> Option<Ambiguity> {
        let name = &self.labels.iter().find(|label| label.splits.iter().any(runs_in_parallel))?.name;
        let ignored = format!("input.columns.{name}.ignore=true");
        let question = format!(
            "{table}: `{name}` splits a tag's readings into regular series that run at the same time. If it names machines, give --device {name}; if it says what was measured, set input.tag={name}; if the readings are one series, set {ignored}."
        );
        let has_device = readings.columns.roles.device.is_some();
        Some(Ambiguity::new(if has_device { String::new() } else { format!("input.device={name}") }, question))
    }
}
