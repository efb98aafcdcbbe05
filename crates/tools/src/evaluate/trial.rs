//! One family of drift: put on a temporary copy of the logs, run, and read back from the tables.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, Float64Array, Int64Array, RecordBatch, StringArray};

use super::logs::{DeviceLog, Logs};
use super::scores::TrialTotals;
use undrift_core::calibration::Drift;
use undrift_core::device::settings::AnchorSettings;
use undrift_core::error::{Error, Result};
use undrift_core::forecast::settings::FleetSettings;
use undrift_core::model::Model;
use undrift_engine::pipeline::Pipeline;
use undrift_engine::pipeline::operation::CheckpointSettings;
use undrift_formats::floats;
use undrift_formats::settings::input::InputSettings;
use undrift_formats::settings::{FileFormat, OutputSettings};
use undrift_formats::write::file::reader;
use undrift_formats::write::parquet::{ParquetFile, ROW_GROUP_BYTES};
use undrift_runtime::progress::Progress;
use undrift_train::families::{Family, Planned, Planner};

/// The copy's own columns, under names that no channel has. The model's columns follow.
const KEYS: [&str; 5] = ["evaluate:device", "evaluate:episode", "evaluate:time", "evaluate:row", "evaluate:learn"];

pub struct Trial<'a> {
    logs: &'a Logs,
    model: &'a Model,
    /// Each is named by its place.
    units: Vec<DriftedDevice<'a>>,
}

/// One copy of a device, with its drift.
struct DriftedDevice<'a> {
    log: &'a DeviceLog,
    plan: Vec<Planned>,
}

impl DriftedDevice<'_> {
    /// The rows of an episode that its drift applies to.
    fn drifting(&self, episode: usize) -> Range<usize> {
        let rows = self.log.episode(episode);
        rows.start + (self.plan[episode].after * rows.len() as f64) as usize..rows.end
    }

    fn drift(&self, episode: usize, row: usize, column: usize) -> Drift {
        let planned = self.plan[episode].drifts.get(column).filter(|_| self.drifting(episode).contains(&row));
        planned.copied().unwrap_or(Drift::NONE)
    }

    /// The runs of rows in which a channel's bias is past `tolerance` sigmas.
    fn incidents(&self, channel: usize, tolerance: f64) -> Vec<Range<usize>> {
        let past = |episode: &usize| self.plan[*episode].drifts[channel].bias.abs() > tolerance;
        let episodes: Vec<usize> = (0..self.plan.len()).filter(past).collect();
        let runs = episodes.chunk_by(|before, next| before + 1 == *next);
        runs.map(|run| self.drifting(run[0]).start..self.drifting(run[run.len() - 1]).end).collect()
    }
}

impl<'a> Trial<'a> {
    pub fn new(logs: &'a Logs, model: &'a Model, family: Family, seed: u64) -> Self {
        let mut planner = Planner::new(family, model.channels().len(), seed);
        let copies = if family == Family::None { 1 } else { logs.copies() };
        let units = (0..copies)
            .flat_map(|_| &logs.devices)
            .map(|log| DriftedDevice { log, plan: planner.device(log.episodes()) });
        Self { logs, model, units: units.collect() }
    }

    /// Returns each channel's counts. `tolerances` are in the channels' units.
    pub fn run(&self, settings: &Pipeline, tolerances: &[f64]) -> Result<Vec<TrialTotals>> {
        let scratch = tempfile::tempdir().map_err(|cause| Error::writing(&std::env::temp_dir(), cause))?;
        let (copy, out) = (scratch.path().join("logs.parquet"), scratch.path().join("out"));
        self.write(&copy)?;
        let [device, episode, time, _, learn] = KEYS.map(|name| Some(name.to_owned()));
        let (paths, dedupe) = (vec![copy.display().to_string()], settings.input.dedupe);
        let pipeline = Pipeline {
            input: InputSettings {
                paths,
                device,
                episode,
                time,
                learn,
                dedupe,
                time_unit: self.logs.columns.clock.unit,
                forget_training: true,
                ..InputSettings::default()
            },
            output: OutputSettings { dir: Some(out.clone()), ..OutputSettings::default() },
            // They tell of the real sensors, and would contradict the drift.
            anchors: AnchorSettings::default(),
            fleet: FleetSettings { cohort: None, forecasts: Vec::new(), save: None, ..settings.fleet.clone() },
            checkpoint: CheckpointSettings { enabled: false, ..CheckpointSettings::default() },
            cluster: Default::default(),
            monitor: Default::default(),
            stream: Default::default(),
            ..settings.clone()
        };
        undrift_engine::job::run(&pipeline, &Default::default(), &Progress::silent())?;
        let mut counts = vec![TrialTotals::default(); tolerances.len()];
        self.score_values(&out, &mut counts)?;
        self.score_posteriors(&out, &mut counts)?;
        self.score_alarms(&out, tolerances, &mut counts)?;
        Ok(counts)
    }

    fn sigma(&self, channel: usize) -> f64 {
        self.model.observation().norms.sigma[channel]
    }

    /// The healthy value, and what the drifted sensor reads.
    fn values(&self, unit: &DriftedDevice<'_>, episode: usize, row: usize, column: usize) -> (f64, f64) {
        let healthy = unit.log.values[row * self.logs.columns.values.len() + column];
        let calibration =
            unit.drift(episode, row, column).in_units(self.model.observation().norms.mean[column], self.sigma(column));
        (healthy, calibration.gain * healthy + calibration.offset)
    }

    fn write(&self, path: &Path) -> Result<()> {
        let mut rows: Vec<[usize; 3]> = Vec::new();
        for (place, DriftedDevice { log, .. }) in self.units.iter().enumerate() {
            rows.extend(
                (0..log.episodes()).flat_map(|episode| log.episode(episode).map(move |row| [place, episode, row])),
            );
        }
        let numbers = |key: usize| Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row[key] as i64)));
        let stamps = rows.iter().map(|&[unit, _, row]| self.units[unit].log.stamps[row]);
        let learn: Vec<bool> = rows.iter().map(|&[unit, _, row]| self.units[unit].log.learn[row]).collect();
        let times = self.logs.columns.clock.column(Int64Array::from_iter_values(stamps))?;
        let keys: [ArrayRef; 5] = [numbers(0), numbers(1), times, numbers(2), Arc::new(BooleanArray::from(learn))];
        let values = self.model.columns().into_iter().enumerate().map(|(column, name)| {
            let read = rows.iter().map(|&[unit, episode, row]| self.values(&self.units[unit], episode, row, column).1);
            let read: Float64Array = read.map(|value| (!value.is_nan()).then_some(value)).collect();
            (name, Arc::new(read) as ArrayRef)
        });
        let batch = RecordBatch::try_from_iter(KEYS.into_iter().zip(keys).chain(values))?;
        let mut file = ParquetFile::create(path, batch.schema(), ROW_GROUP_BYTES)?;
        file.write(&batch)?;
        file.close()
    }

    /// Each row's unit and episode.
    fn owners(&self, batch: &RecordBatch) -> Result<Vec<(usize, usize)>> {
        let (units, episodes) = (floats(&batch["device"])?, floats(&batch["episode"])?);
        Ok(units.iter().zip(&episodes).map(|(&unit, &episode)| (unit as usize, episode as usize)).collect())
    }

    fn channel(&self, names: &StringArray, row: usize) -> Option<usize> {
        self.model.channels().iter().position(|name| name == names.value(row))
    }

    fn score_values(&self, out: &Path, counts: &mut [TrialTotals]) -> Result<()> {
        for batch in table(out, "corrected")? {
            let (owners, rows) = (self.owners(&batch)?, floats(&batch[KEYS[3]])?);
            for (channel, counts) in counts.iter_mut().enumerate() {
                // By place, since a channel may have been renamed.
                let corrected = floats(batch.column(KEYS.len() + channel))?;
                for ((&(unit, episode), &row), corrected) in owners.iter().zip(&rows).zip(&corrected) {
                    let (healthy, read) = self.values(&self.units[unit], episode, row as usize, channel);
                    let [before, after] = [read, *corrected].map(|value| {
                        (self.model.quirks().beside(channel, value, healthy) - healthy) / self.sigma(channel)
                    });
                    counts.add_value(before, after);
                }
            }
        }
        Ok(())
    }

    fn score_posteriors(&self, out: &Path, counts: &mut [TrialTotals]) -> Result<()> {
        for batch in table(out, "posteriors")? {
            let (low, high, alarm) = (floats(&batch["bias_lo"])?, floats(&batch["bias_hi"])?, floats(&batch["alarm"])?);
            for (row, (unit, episode)) in self.owners(&batch)?.into_iter().enumerate() {
                let Some(channel) = self.channel(batch["channel"].as_string(), row) else { continue };
                let drift = self.units[unit].plan[episode].drifts[channel];
                if drift == Drift::NONE {
                    counts[channel].false_alarms.add(alarm[row]);
                } else {
                    let bias = drift.bias * self.sigma(channel);
                    counts[channel].covered.add(f64::from(low[row] <= bias && bias <= high[row]));
                }
            }
        }
        Ok(())
    }

    fn score_alarms(&self, out: &Path, tolerances: &[f64], counts: &mut [TrialTotals]) -> Result<()> {
        // By unit and channel: the rows at which a drift alarm was raised (true) or cleared.
        let mut events: HashMap<(usize, usize), Vec<(usize, bool)>> = HashMap::new();
        for batch in table(out, "alarms")? {
            let [kinds, states, names] = ["kind", "state", "channel"].map(|name| batch[name].as_string::<i32>());
            let stamps = self.logs.columns.clock.stamps(&batch["time"], false)?;
            for (row, (unit, episode)) in self.owners(&batch)?.into_iter().enumerate() {
                let Some(channel) = self.channel(names, row).filter(|_| kinds.value(row) == "drift") else { continue };
                let (log, raised) = (self.units[unit].log, states.value(row) == "raised");
                let rows = log.episode(episode);
                let at = rows.start + log.stamps[rows].partition_point(|&stamp| stamp < stamps.value(row));
                events.entry((unit, channel)).or_default().push((at, raised));
            }
        }
        events.values_mut().for_each(|events| events.sort_by_key(|(row, _)| *row));
        for (place, unit) in self.units.iter().enumerate() {
            for (channel, counts) in counts.iter_mut().enumerate() {
                let events = events.get(&(place, channel)).map_or(&[][..], Vec::as_slice);
                for rows in unit.incidents(channel, tolerances[channel] / self.sigma(channel)) {
                    let (earlier, later) = events.split_at(events.partition_point(|(row, _)| *row < rows.start));
                    let already = earlier.last().filter(|(_, raised)| *raised).map(|_| 0);
                    let first = later.iter().find(|(row, raised)| *raised && rows.contains(row));
                    counts.add_incident(already.or(first.map(|(row, _)| row - rows.start)));
                }
            }
        }
        Ok(())
    }
}

/// All of an output table.
fn table(out: &Path, name: &str) -> Result<Vec<RecordBatch>> {
    let mut batches = Vec::new();
    for file in undrift_connectors::files::listing::Listing::new(&[out.join(name).display().to_string()], None)?.files {
        for batch in reader(&file.path, FileFormat::Parquet)? {
            batches.push(batch?);
        }
    }
    Ok(batches)
}
