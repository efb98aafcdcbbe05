//! The pipeline file, which gathers every part's settings.

mod layers;

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use layers::Layers;

use crate::device::settings::{AlarmSettings, AnchorSettings, ByChannel, CorrectionSettings, DeviceSettings};
use crate::error::{Error, Result};
use crate::forecast::settings::FleetSettings;
use crate::io::settings::{InputSettings, OutputSettings, Span};
use crate::model::Cuts;

const VERSION: u32 = 1;
const MOST_WORKERS: usize = 256;

/// Every setting of `undrift train` and `undrift run`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Pipeline {
    /// The version of this file's format, which is 1.
    pub version: Option<u32>,
    /// The model file: `train` writes it, and `run` reads it.
    pub model: Option<PathBuf>,
    pub input: InputSettings,
    pub anchors: AnchorSettings,
    pub train: TrainSettings,
    pub episodes: EpisodeSettings,
    pub correction: CorrectionSettings,
    /// Settings for single channels, by name.
    pub channels: ByChannel,
    pub alarms: AlarmSettings,
    pub fleet: FleetSettings,
    pub output: OutputSettings,
    pub run: RunSettings,
}

/// What `train` learns from.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TrainSettings {
    /// Logs from healthy sensors: files, folders or globs.
    pub reference: Vec<String>,
    /// The sensors that may drift; by default, every numeric column that has no other role.
    pub channels: Vec<String>,
    /// Commands and set points, which are known exactly.
    pub actions: Vec<String>,
    /// Sensors that are evidence, and are never corrected.
    pub trusted: Vec<String>,
    /// Learn only from this long after each `calibrated`, `replaced` or `not_drift` anchor.
    pub healthy_for: Option<Span>,
    /// The reference is known to be healthy, so no episode is left out for drift or spikes.
    pub keep_all: bool,
}

/// Where episodes end in logs that have no episode column. `train` proposes both.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EpisodeSettings {
    /// A longer pause ends an episode: in seconds, or in the units of a numeric time column.
    pub gap: Option<f64>,
    /// The most rows in an episode.
    pub max_rows: Option<u64>,
}

/// What a run may use of the machine. These never change its results.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RunSettings {
    /// The number of threads; by default, one for each core.
    pub workers: Option<usize>,
    /// The run stops with a message beyond this many megabytes; by default, 80% of what is free.
    pub memory_mb: Option<u64>,
}

impl EpisodeSettings {
    pub fn or(self, proposed: Cuts) -> Cuts {
        Cuts { gap: self.gap.unwrap_or(proposed.gap), max_rows: self.max_rows.unwrap_or(proposed.max_rows) }
    }
}

impl RunSettings {
    pub fn workers(&self) -> usize {
        self.workers.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from).min(MOST_WORKERS))
    }
}

fn needed(what: &str, flag: &str, key: &str) -> Error {
    Error::usage(format!(
        "no {what} is named. Give {flag}, or set `{key}` in a pipeline file (`run FILE`, `train --pipeline FILE`)."
    ))
}

impl Pipeline {
    pub fn model(&self) -> Result<&Path> {
        self.model.as_deref().ok_or_else(|| needed("model file", "--model FILE", "model"))
    }

    pub fn reference(&self) -> Result<&[String]> {
        Some(self.train.reference.as_slice())
            .filter(|paths| !paths.is_empty())
            .ok_or_else(|| needed("healthy log", "an INPUT", "train.reference"))
    }

    /// The inputs, the model and the output folder.
    pub fn for_run(&self) -> Result<(&[String], &Path, &Path)> {
        if self.input.paths.is_empty() {
            return Err(needed("input", "--input INPUT", "input.paths"));
        }
        Ok((
            &self.input.paths,
            self.model()?,
            self.output.dir.as_deref().ok_or_else(|| needed("output folder", "--out DIR", "output.dir"))?,
        ))
    }

    pub fn device_settings(&self) -> DeviceSettings {
        let Self { correction, channels, alarms, anchors, fleet, .. } = self.clone();
        DeviceSettings { correction, channels, alarms, anchors, fleet }
    }

    /// The settings that bear on a run's results.
    pub fn deciding_settings(&self) -> Value {
        let input = InputSettings { paths: Vec::new(), ..self.input.clone() };
        let output = OutputSettings { dir: None, overwrite: false, ..self.output.clone() };
        let anchors = self.anchors.within;
        let fleet = FleetSettings { forecasts: Vec::new(), ..self.fleet.clone() };
        json!({"input": input, "episodes": self.episodes, "correction": self.correction, "channels": self.channels, "alarms": self.alarms, "anchors": anchors, "fleet": fleet, "output": output})
    }

    fn check(&self) -> Result<()> {
        let rules = [
            (
                self.version.is_none_or(|version| version == VERSION),
                "version",
                "1 for this undrift; a later one needs a newer release",
            ),
            (
                self.run.workers.is_none_or(|workers| (1..=MOST_WORKERS).contains(&workers)),
                "run.workers",
                "from 1 to 256",
            ),
            (self.run.memory_mb != Some(0), "run.memory_mb", "above zero"),
            (self.episodes.gap.is_none_or(|gap| gap > 0.0), "episodes.gap", "above zero"),
            (self.episodes.max_rows != Some(0), "episodes.max_rows", "above zero"),
            (
                self.input.separator.is_none_or(|mark| mark.is_ascii() && !"\"\r\n".contains(mark)),
                "input.separator",
                "one ASCII character, and no quote",
            ),
            (self.input.decimal.is_none_or(|mark| ".,".contains(mark)), "input.decimal", "\".\" or \",\""),
        ];
        match rules.into_iter().find(|(holds, ..)| !holds) {
            Some((_, key, rule)) => Err(Error::usage(format!("the setting `{key}` must be {rule}."))),
            None => crate::device::settings::check(&self.device_settings()),
        }
    }
}
