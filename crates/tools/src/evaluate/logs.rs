//! As much of the healthy logs as can be tried in reasonable time: whole devices chosen at random,
//! and where even a few are too long, their beginnings.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::Int64Type;

use undrift_connectors::files::input::InputFiles;
use undrift_core::error::{Error, Result};
use undrift_core::model::Model;
use undrift_core::model::domains::Domains;
use undrift_core::model::roles::EpisodeLimits;
use undrift_core::model::special_values::SpecialValues;
use undrift_core::numeric::stable_hash;
use undrift_engine::job::roles::roles_in;
use undrift_engine::pipeline::Pipeline;
use undrift_formats::columns::{Columns, DEVICE, EPISODE, STAMP};
use undrift_formats::episode_id::{EpisodeId, EpisodeIds};
use undrift_formats::observations::{Observations, Placement};
use undrift_runtime::progress::Progress;

/// The values that one trial may hold, which bounds its memory and its time.
const MOST_VALUES: usize = 4 << 20;
/// Ending an episode takes about as long as this many rows.
const EPISODE_ROWS: usize = 200;
/// With no more devices than this, the logs are cut short and no longer thinned.
const FEWEST_DEVICES: usize = 8;
/// Small logs are tried several times over, each with other drift, until there are this many
/// episodes for each channel. That gives each channel a few faults of its own.
const EPISODES_PER_CHANNEL: usize = 60;
const MOST_COPIES: usize = 16;
/// A fault needs an episode before it, and some to be found in.
const FEWEST_EPISODES: usize = 3;
const SORT_BYTES: usize = 128 << 20;

pub struct Logs {
    pub columns: Arc<Columns>,
    pub devices: Vec<DeviceLog>,
    /// In the whole input.
    pub rows: u64,
    pub device_count: usize,
}

#[derive(Clone, Default)]
pub struct DeviceLog {
    pub stamps: Vec<i64>,
    /// Row after row, in the order of the model's columns.
    pub values: Vec<f64>,
    pub learn: Vec<bool>,
    /// The rows at which episodes begin.
    starts: Vec<usize>,
    current: Option<EpisodeId>,
}

impl DeviceLog {
    pub fn episodes(&self) -> usize {
        self.starts.len()
    }

    pub fn episode(&self, number: usize) -> Range<usize> {
        self.starts[number]..self.starts.get(number + 1).copied().unwrap_or(self.stamps.len())
    }

    /// In rows.
    fn cost(&self) -> usize {
        self.stamps.len() + EPISODE_ROWS * self.starts.len()
    }
}

struct LogSampler {
    cuts: EpisodeLimits,
    domains: Domains,
    /// By a random rank.
    kept: BTreeMap<u64, DeviceLog>,
    seen: HashSet<u64>,
    /// No device of this rank or a later one is kept.
    cutoff: u64,
    cost: usize,
}

fn budget(columns: &Columns) -> usize {
    MOST_VALUES / (columns.values.len() + 2)
}

impl LogSampler {
    fn add(&mut self, batch: &RecordBatch, columns: &Columns, quirks: &SpecialValues) -> Result<()> {
        let (evidence, mut shown, mut room) =
            (Observations::new(batch, columns)?, vec![0.0; columns.values.len()], Vec::new());
        let ids = columns.roles.episode.as_ref().map(|_| EpisodeIds::new(batch.column(EPISODE))).transpose()?;
        let (names, stamps) =
            (batch.column(DEVICE).as_string::<i32>(), batch.column(STAMP).as_primitive::<Int64Type>());
        let (to_seconds, budget) = (columns.clock.to_seconds(), budget(columns));
        for (row, &stamp) in stamps.values().iter().enumerate() {
            let rank = stable_hash(names.value(row).as_bytes(), 0);
            self.seen.insert(rank);
            if rank >= self.cutoff || self.cost > budget || evidence.placement(row) != Placement::OnGrid {
                continue;
            }
            let log = self.kept.entry(rank).or_default();
            let begins = match (&ids, log.stamps.last()) {
                (_, None) => true,
                (Some(ids), _) => !log.current.as_ref().is_some_and(|id| ids.is(row, id)),
                (None, Some(&last)) => {
                    let rows = log.episode(log.episodes() - 1).len() as u64;
                    self.cuts.ends_episode(to_seconds(stamp) - to_seconds(last), rows)
                }
            };
            if begins {
                log.current = ids.as_ref().map(|ids| ids.get(row));
                log.starts.push(log.stamps.len());
            }
            log.stamps.push(stamp);
            evidence.show(row..row + 1, quirks, &mut shown);
            self.domains.screen(&mut shown);
            log.values.extend_from_slice(evidence.heard(row, columns, &shown, &mut room));
            log.learn.push(evidence.learns(row) && !quirks.is_off(&shown));
            self.cost += 1 + EPISODE_ROWS * usize::from(begins);
            while self.cost > budget && self.kept.len() > FEWEST_DEVICES {
                let Some((rank, dropped)) = self.kept.pop_last() else { break };
                (self.cutoff, self.cost) = (rank, self.cost - dropped.cost());
            }
        }
        Ok(())
    }
}

impl Logs {
    pub fn read(inputs: &[String], model: &Model, pipeline: &Pipeline, progress: &Progress) -> Result<Self> {
        let files = InputFiles::open(
            inputs,
            &pipeline.connector(&Default::default(), progress).for_model(model)?,
            Some(model),
        )?;
        let roles = roles_in(&files.columns()?, model, &files.settings, progress)?;
        let source = files.with_roles(roles)?;
        source.notes.iter().for_each(|note| progress.note(note));
        let (columns, cuts) = (source.columns.clone(), pipeline.episodes.or(model.cuts()));
        let mut sampler = LogSampler {
            cuts,
            domains: Domains::new(model),
            kept: BTreeMap::new(),
            seen: HashSet::new(),
            cutoff: u64::MAX,
            cost: 0,
        };
        progress.begin("Reading", source.rows());
        let (batches, tally) = source.read(&std::env::temp_dir(), SORT_BYTES, |_, _| Ok(()))?;
        for batch in batches {
            let batch = batch?;
            sampler.add(&batch, &columns, model.quirks())?;
            progress.advance(batch.num_rows());
        }
        let tally = tally.get();
        tally.absentees(&pipeline.input.devices).inspect(|note| progress.note(note));
        tally.failure().map_or(Ok(()), |why| Err(Error::failure(why)))?;
        tally.explanation().iter().for_each(|reason| progress.note(&format!("Rows rejected: {reason}")));
        if sampler.kept.values().all(|log| log.episodes() < FEWEST_EPISODES) {
            return Err(Error::failure(format!(
                "no device in the logs has {FEWEST_EPISODES} episodes, so there is no room for drift to begin and be found. Give longer logs, or cut shorter episodes with --episode '' and episodes.max_rows; check --from, --until and --devices if you gave them."
            )));
        }
        Ok(Self {
            columns,
            devices: sampler.kept.into_values().collect(),
            rows: tally.accepted,
            device_count: sampler.seen.len(),
        })
    }

    pub fn kept_rows(&self) -> usize {
        self.devices.iter().map(|log| log.stamps.len()).sum()
    }

    pub fn episodes(&self) -> usize {
        self.devices.iter().map(DeviceLog::episodes).sum()
    }

    /// How many times over each device gets drift.
    pub fn copies(&self) -> usize {
        let wanted = (EPISODES_PER_CHANNEL * self.columns.roles.channels.len()).div_ceil(self.episodes());
        let affordable = budget(&self.columns) / self.devices.iter().map(DeviceLog::cost).sum::<usize>();
        wanted.min(affordable).clamp(1, MOST_COPIES)
    }
}
