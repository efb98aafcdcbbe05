//! Reads the forecasts that a user made.
//!
//! Each row gives some channels of one episode's forecast, or of one sample of it. `parts` reads and combines the rows.

mod parts;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use arrow_cast::parse::string_to_timestamp_nanos;

use crate::records::{Record, RecordFile, Records, RejectsByFile, without_point};
use undrift_core::error::Result;
use undrift_core::forecast::supplied::SuppliedForecast;
use undrift_formats::table::episode_id::EpisodeId;
use undrift_formats::table::rejects::{Parsed, rejection, rejection_of};

/// The nanoseconds in each unit that an episode column of dates or timestamps may count in.
const TIME_UNITS: [i64; 5] = [86_400_000_000_000, 1_000_000_000, 1_000_000, 1_000, 1];

pub struct Forecasts {
    by_device: HashMap<String, HashMap<EpisodeKey, Arc<SuppliedForecast>>>,
    pub rejects: RejectsByFile,
    pub paths: Vec<PathBuf>,
}

/// An episode's name in a form that does not depend on the column's type, so that the logs and the table can differ.
#[derive(Clone, PartialEq, Eq, Hash)]
enum EpisodeKey {
    Named(String),
    Nanoseconds(i64),
}

impl EpisodeKey {
    fn new(text: &str) -> Self {
        string_to_timestamp_nanos(text).map_or_else(|_| Self::Named(plain(text).to_owned()), Self::Nanoseconds)
    }
}

fn plain(name: &str) -> &str {
    without_point(name).unwrap_or(name)
}

/// The rows about one device and episode.
#[derive(Default)]
struct ForecastRows<'a> {
    records: Vec<Record<'a>>,
    /// The parts by their `sample`. The key is `None` for rows that give a standard deviation or a covariance.
    parts: BTreeMap<Option<&'a str>, Vec<SuppliedForecast>>,
}

impl<'a> ForecastRows<'a> {
    fn add(&mut self, record: Record<'a>, part: SuppliedForecast, channels: &[String]) -> Parsed<()> {
        let sample = record.value("sample");
        if self.parts.keys().next().is_some_and(|other| other.is_some() != sample.is_some()) {
            return Err(rejection("this device and episode have both samples and a forecast with a spread"));
        }
        let parts = self.parts.entry(sample).or_default();
        if let Some(&twice) = parts.iter().flat_map(|earlier| &earlier.channels).find(|at| part.channels.contains(at)) {
            return Err(rejection_of("an earlier row has the same device, episode and channel", &channels[twice]));
        }
        parts.push(part);
        self.records.push(record);
        Ok(())
    }

    fn forecast(&self) -> Parsed<SuppliedForecast> {
        match self.parts.get(&None) {
            Some(independent) => Ok(parts::join(independent)),
            None => parts::summarise(&self.parts.values().map(|sample| parts::join(sample)).collect::<Vec<_>>()),
        }
    }
}

/// `sigmas` has an entry for each channel. `has_devices` says whether the logs have a device column.
pub fn read(inputs: &[String], channels: &[String], sigmas: &[f64], has_devices: bool) -> Result<Forecasts> {
    let records = Records::read(inputs)?;
    records.files.iter().try_for_each(|file| check_columns(file, has_devices))?;
    if !has_devices {
        records.check_one_device()?;
    }
    let mut gathered = HashMap::<_, ForecastRows<'_>>::new();
    let mut rejected = Vec::new();
    for record in records.rows() {
        let mut take = || {
            let device = record.device(has_devices).ok_or_else(|| rejection("the device is missing"))?;
            let episode = record.text("episode").ok_or_else(|| rejection("the episode is missing"))?;
            let part = parts::read(record, channels, sigmas)?;
            gathered.entry((plain(device), EpisodeKey::new(episode))).or_default().add(record, part, channels)
        };
        rejected.extend(take().err().map(|reason| (record, reason)));
    }
    let mut by_device: HashMap<String, HashMap<_, _>> = HashMap::new();
    for ((device, episode), rows) in gathered {
        match rows.forecast() {
            Ok(forecast) => _ = by_device.entry(device.to_owned()).or_default().insert(episode, Arc::new(forecast)),
            Err(reason) => rejected.extend(rows.records.iter().map(|&record| (record, reason.clone()))),
        }
    }
    Ok(Forecasts { by_device, rejects: records.rejects(rejected), paths: records.paths() })
}

fn check_columns(file: &RecordFile, has_devices: bool) -> Result<()> {
    let spread = if file.has("channel") { "bias_sd" } else { "covariance" };
    file.check_spelling(&["channel", "channels", "log_gain", "log_gain_sd", "bias_sd", "covariance", "sample"])?;
    if has_devices {
        file.require("device", "A table of forecasts needs it under that name, whatever the logs call it.")?;
    }
    file.require("episode", "A table of forecasts needs it, to say which episode each is for.")?;
    file.require("bias", "A table of forecasts needs it, in the channels' own units.")?;
    let remedy = "A table of forecasts needs `bias_sd` or `covariance`, or else samples that are numbered in `sample`.";
    let has_spread = ["sample", "bias_sd", "covariance"].iter().any(|column| file.has(column));
    if has_spread { Ok(()) } else { file.require(spread, remedy) }
}

impl Forecasts {
    pub fn get(&self, device: &str, episode: &EpisodeId) -> Option<Arc<SuppliedForecast>> {
        let episodes = self.by_device.get(plain(device))?;
        let found = match episode {
            EpisodeId::Text(text) => episodes.get(&EpisodeKey::new(text)),
            EpisodeId::Number(number) => episodes.get(&EpisodeKey::Named(number.to_string())).or_else(|| {
                TIME_UNITS.iter().find_map(|unit| episodes.get(&EpisodeKey::Nanoseconds(number.checked_mul(*unit)?)))
            }),
        };
        found.cloned()
    }

    /// The number of episodes that have a forecast.
    pub fn len(&self) -> usize {
        self.by_device.values().map(HashMap::len).sum()
    }
}
