//! The columns of a long table that do not go into its wide rows. One that may be the time, or that tells series
//! apart, must not be left out unasked.

use std::collections::{HashMap, HashSet};

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::DataType;

use super::names::{epoch_seconds, is_among, is_dated, is_time};
use super::readings::{CHANNEL, ReadingBatch, ReadingValue, Readings};
use super::series::SeriesDetector;
use crate::columns::{DEVICE, EPISODE, stamps};
use crate::header::Ambiguity;
use crate::text_values::number;
use crate::time::Clock;
use crate::time::spelling::is_moment;
use undrift_core::error::Result;

const SAMPLED_ROWS: usize = 8192;

/// A cell, with the time that its row was given.
struct TimedCell {
    text: String,
    seconds: f64,
}

pub struct DroppedColumns {
    /// Each column's name, and its first cells.
    samples: Vec<(String, Vec<TimedCell>)>,
    series: SeriesDetector,
}

/// Whether it holds times, or offsets from one, that say more than the rows' own.
fn may_be_time(name: &str, cells: &[TimedCell], dates: &Clock) -> bool {
    let is_named = is_time(name) || is_among(name, "dt offset offsetms ms millis nanos");
    let is_timely = |TimedCell { text, .. }: &&TimedCell| match number(text, false) {
        Some(_) => is_named || is_dated(text),
        None => is_moment(text),
    };
    let is_same = |TimedCell { text, seconds }: &TimedCell| {
        let own = epoch_seconds(text).or_else(|| Some(dates.parse(text, false)? as f64 / 1e9));
        own.is_some_and(|own| (own - seconds).abs() < 1e-3)
    };
    let mut at_each_time = HashMap::new();
    let follows_time =
        cells.iter().all(|cell| *at_each_time.entry(cell.seconds.to_bits()).or_insert(&cell.text) == &cell.text);
    let distinct = HashSet::<&String>::from_iter(cells.iter().map(|cell| &cell.text)).len();
    // Such as the day, or the start of the query.
    let is_coarser = distinct < 2 || follows_time && 2 * distinct < at_each_time.len();
    2 * cells.iter().filter(is_timely).count() > cells.len() && !is_coarser && !cells.iter().all(is_same)
}

impl DroppedColumns {
    pub fn new(readings: &Readings) -> Self {
        let free = readings.dropped.iter().filter(|column| !readings.settings.columns.contains_key(&column.name));
        let free = Vec::from_iter(free.filter(|column| !column.mostly.is_nested()));
        let samples = free.iter().map(|column| (column.name.clone(), Vec::new())).collect();
        Self { samples, series: SeriesDetector::new(free.into_iter()) }
    }

    /// `readings` must be [with the dropped columns](Readings::with_dropped).
    pub fn add(&mut self, batch: &RecordBatch, readings: &Readings) -> Result<()> {
        let column = |name: &str| readings.columns.place(name).map(|place| batch.column(place));
        let to_seconds = readings.columns.clock.to_seconds();
        let seconds = || stamps(batch).iter().map(|&stamp| to_seconds(stamp));
        for (name, cells) in self.samples.iter_mut().filter(|(_, cells)| cells.len() < SAMPLED_ROWS) {
            let Some(Ok(texts)) = column(name).map(|column| cast(column, &DataType::Utf8)) else { continue };
            let cell = |(text, seconds): (Option<&str>, f64)| Some(TimedCell { text: text?.to_owned(), seconds });
            cells.extend(texts.as_string::<i32>().iter().zip(seconds()).filter_map(cell).take(SAMPLED_ROWS));
        }
        let view = ReadingBatch::new(batch);
        let value =
            |row: usize| if let ReadingValue::Number(number) = view.said(row, readings) { Some(number) } else { None };
        let keys = [batch.column(DEVICE), batch.column(EPISODE), &batch[CHANNEL]];
        self.series.add(&keys, column, seconds().map(Some), value)
    }

    pub fn time_doubt(&self, table: &str, readings: &Readings) -> Result<Option<Ambiguity>> {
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

    pub fn series_doubt(&self, table: &str, readings: &Readings) -> Option<Ambiguity> {
        let name = self.series.splitting()?;
        let ignored = format!("input.columns.{name}.ignore=true");
        let question = format!(
            "{table}: `{name}` splits a tag's readings into regular series that run at the same time. If it names machines, give --device {name}; if it says what was measured, set input.tag={name}; if the readings are one series, set {ignored}."
        );
        let has_device = readings.columns.roles.device.is_some();
        Some(Ambiguity::new(if has_device { String::new() } else { format!("input.device={name}") }, question))
    }
}
