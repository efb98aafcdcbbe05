//! What a checkpoint says: the manifest of its files, and how far the run has got.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema};
use serde::{Deserialize, Serialize};

use super::blob::Blob;
use crate::feed::anchor_log::AnchorLog;
use crate::feed::files::FileProgress;
use crate::feed::live::StreamProgress;
use crate::report::WorkerReport;
use crate::shared::Pass;
use crate::summary::{RunSummary, WorkerCounts};
use undrift_connectors::files::pending::PendingFiles;
use undrift_core::error::Result;
use undrift_core::model::roles::Roles;
use undrift_core::store::cache::FINGERPRINT;
use undrift_formats::columns::Columns;
use undrift_formats::header::{Column, Header};
use undrift_formats::rejects::RowCounts;
use undrift_formats::settings::input::InputSettings;
use undrift_formats::wire::WireBatch;
use undrift_formats::write::style::OutputStyle;
use undrift_runtime::monitor::Monitor;

/// All devices are written anew once the blobs hold twice as many states as there are devices, or are so many.
const MOST_BLOBS: usize = 512;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Manifest {
    pub number: u64,
    /// The same in all of a folder's checkpoints.
    pub run: String,
    /// In milliseconds since 1970.
    pub begun: i64,
    /// The checkpoint of another folder that this run was started from.
    pub origin: Option<String>,
    /// The last checkpoint from before the model or the settings were changed, which is kept.
    pub before_change: Option<u64>,
    /// Those that bear on the results and are not the default.
    pub settings: BTreeMap<String, String>,
    /// The hash of the run's model, and of the one that the states were made with.
    pub model: String,
    pub states_model: Option<String>,
    /// Of the estimator that wrote the caches in the states.
    #[serde(default)]
    pub fingerprint: String,
    /// `None` until the first row has come.
    pub understanding: Option<InputSchema>,
    pub reading: InputProgress,
    pub book: AnchorLog,
    pub epoch: u64,
    /// Whether the states are saved at all.
    pub is_resumable: bool,
    /// A device's state is in the last that holds it.
    pub devices: Vec<Blob>,
    pub held: u64,
    pub fleet: Option<Blob>,
    pub counts: WorkerCounts,
    pub shelf: PendingFiles,
    /// The alarms that the webhook has yet to accept.
    pub webhook: Vec<String>,
    /// If the run has ended.
    pub summary: Option<RunSummary>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub enum InputProgress {
    #[default]
    Nothing,
    Files(FileProgress),
    Stream(StreamProgress),
}

impl InputProgress {
    pub fn tally(&self) -> RowCounts {
        match self {
            Self::Nothing => RowCounts::default(),
            Self::Files(read) => read.tally(),
            Self::Stream(read) => read.tally(),
        }
    }
}

/// The input's columns and their roles, which decide the tables' columns.
#[derive(Clone, Serialize, Deserialize)]
pub struct InputSchema {
    pub roles: Roles,
    /// Batches of no rows, with the type that holds all of each column's values, and most.
    types: [WireBatch; 2],
    /// The input settings, with all that was found out, as JSON.
    settings: String,
    #[serde(default)]
    pub style: OutputStyle,
}

impl InputSchema {
    pub fn new(columns: &[Column], roles: Roles, settings: &InputSettings) -> Self {
        let batch = |of: fn(&Column) -> &DataType| {
            let fields =
                Vec::from_iter(columns.iter().map(|column| Field::new(&column.name, of(column).clone(), true)));
            RecordBatch::new_empty(Arc::new(Schema::new(fields))).into()
        };
        let settings = InputSettings { paths: Vec::new(), ..settings.clone() }.to_json().to_string();
        Self {
            roles,
            settings,
            style: OutputStyle::default(),
            types: [batch(|column| &column.data_type), batch(|column| &column.mostly)],
        }
    }

    pub fn header(&self) -> Header {
        let [all, most] = self.types.each_ref().map(|types| types.batch.schema_ref().fields());
        let column = |(all, most): (&Arc<Field>, &Arc<Field>)| Column {
            mostly: most.data_type().clone(),
            ..Column::new(all.name(), all.data_type().clone())
        };
        Header::new("the input", all.iter().zip(most).map(column).collect())
    }

    pub fn settings(&self) -> Result<InputSettings> {
        InputSettings::from_json(&self.settings)
    }

    pub fn columns(&self) -> Result<Columns> {
        Columns::new(&[self.header()], self.roles.clone(), &self.settings()?)
    }
}

impl Manifest {
    pub fn rows_in(&self) -> u64 {
        let tally = self.reading.tally();
        tally.accepted + tally.rejected + tally.skipped - self.counts.unselected
    }

    pub fn keeps_caches(&self) -> bool {
        self.fingerprint == FINGERPRINT || self.blobs().next().is_none()
    }

    /// Hindsight's first pass makes nothing but caches, so without them it must be done again.
    pub fn has_lost_its_survey(&self) -> bool {
        !self.keeps_caches() && matches!(&self.reading, InputProgress::Files(read) if read.pass == Pass::Survey)
    }

    pub fn needs_compacting(&self) -> bool {
        self.devices.len() > MOST_BLOBS || self.devices.iter().map(|blob| blob.entries).sum::<u64>() > 2 * self.held
    }

    pub fn blobs(&self) -> impl Iterator<Item = &Blob> {
        self.devices.iter().chain(&self.fleet)
    }

    pub fn models(&self) -> impl Iterator<Item = &String> {
        self.states_model.iter().chain([&self.model]).filter(|_| self.is_resumable)
    }

    /// Takes all workers' reports of one moment.
    pub fn absorb(&mut self, reports: &mut [WorkerReport], whole: bool, monitor: &Monitor) {
        self.held = reports.iter().map(|report| report.held).sum();
        if whole || reports.iter().flat_map(|report| &report.devices).map(|blob| blob.entries).sum::<u64>() == self.held
        {
            self.devices.clear();
        }
        for report in reports {
            self.devices.extend(report.devices.take());
            self.fleet = report.fleet.take().or(self.fleet.take());
            self.shelf.waiting.append(&mut report.segments);
            self.counts.add(&report.counts);
            monitor.rows_skipped.inc_by(report.counts.skipped);
        }
        self.states_model = Some(self.model.clone());
        self.fingerprint = FINGERPRINT.to_owned();
        self.show(monitor);
    }

    pub fn show(&self, monitor: &Monitor) {
        monitor.devices.set(self.held as i64);
        monitor.conformal_coverage.set(self.counts.conformal_coverage().unwrap_or(f64::NAN));
    }
}
