//! One worker's state. It executes the worker's commands, and is saved and restored as a whole.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use crate::aggregator::{AggregatedEpoch, FleetAggregator};
use crate::checkpoint::blob::{Blob, BlobWriter};
use crate::devices::{AggregatorInput, DeviceOutput, Devices, Emit, TableBatch};
use crate::fleet::{FleetUpdate, Replica};
use crate::keyed::DeviceState;
use crate::protocol::{Command, Pass, ReportRequest, TICKS, WorkerIndex};
use crate::report::WorkerReport;
use crate::shared::Shared;
use crate::update::DeviceUpdate;
use crate::worker_context::WorkerContext;
use undrift_connectors::files::staging::StagingWriter;
use undrift_core::error::Result;
use undrift_core::files::sync;
use undrift_core::store::cache::Cache;
use undrift_core::store::version1;

pub struct WorkerState {
    pub job: Arc<WorkerContext>,
    worker: WorkerIndex,
    devices: RefCell<Devices>,
    /// Only the first worker's is used.
    aggregator: RefCell<FleetAggregator>,
    sink: RefCell<StagingWriter>,
    fleet_has_changed: Cell<bool>,
}

impl WorkerState {
    pub fn restore(job: &Arc<WorkerContext>, worker: WorkerIndex) -> Result<Self> {
        let shared = &job.shared;
        let mut replica = Replica::new(shared.setup.fleet_stats());
        let mut aggregator = FleetAggregator::new(&shared.setup.fleet, shared.period.start);
        // Sufficient statistics are in their model's units, so a new model starts from its own.
        let keeps_stats = shared.earlier.is_none();
        let keeps_window = keeps_stats && shared.spec.keeps_caches;
        if let Some(blob) = &shared.spec.fleet {
            blob.read(&shared.checkpoints, |name, entry| {
                match name {
                    "replica" if keeps_stats => replica.restore(entry.decode(version1::replica)?, keeps_window),
                    "intake" if worker.index == 0 => aggregator.restore(entry.decode(version1::aggregator)?),
                    "window" if worker.index == 0 && keeps_window => aggregator.window = entry.cached()?,
                    _ => {}
                }
                Ok(())
            })?;
        }
        let state = Self {
            devices: Devices::restore(shared.clone(), worker, replica)?.into(),
            aggregator: aggregator.into(),
            sink: StagingWriter::new(shared.rolling.clone(), worker.index).into(),
            fleet_has_changed: (!keeps_window).into(),
            job: job.clone(),
            worker,
        };
        state.show_alarms();
        Ok(state)
    }

    pub fn pass(&self) -> Pass {
        self.devices.borrow().pass
    }

    pub fn receive(&self, epoch: u64, update: FleetUpdate) {
        self.devices.borrow_mut().replica.receive(epoch, update);
    }

    pub fn aggregate(&self, updates: Vec<DeviceUpdate>) -> AggregatedEpoch {
        self.fleet_has_changed.set(self.fleet_has_changed.get() || !updates.is_empty());
        let aggregated = self.aggregator.borrow_mut().take(updates);
        if !aggregated.alarms.is_empty() {
            self.show_alarms();
        }
        aggregated
    }

    fn show_alarms(&self) {
        if self.worker.index != 0 {
            return;
        }
        for (kind, count) in self.aggregator.borrow().open_alarms() {
            self.job.monitor.open_alarms.get_or_create(&[("kind", kind.name().to_owned())]).set(count);
        }
    }

    pub fn write(&self, written: &TableBatch) -> Result<()> {
        self.sink.borrow_mut().write(written.table, &written.rows.batch)
    }

    pub fn execute(&self, command: Command, time: u64, emit: Emit<'_>) -> Result<()> {
        let mut devices = self.devices.borrow_mut();
        devices.replica.catch_up(time / TICKS);
        match command {
            Command::Rows(keyed) => devices.process(keyed, emit),
            Command::Anchors(name, anchors) => devices.add_anchors(&name, anchors, emit),
            Command::RollCall(now) => {
                devices.call_roll(now, emit);
                Ok(())
            }
            Command::Close { shard, heard_before, listened } => {
                if let Some(listened) = listened {
                    let check = |state: &mut DeviceState, shared: &Shared, records: &mut _| {
                        state.check_wall_clock(listened, shared, records);
                    };
                    devices.sweep(shard, |_| true, check, emit)?;
                }
                let is_idle = |state: &DeviceState| state.is_open() && state.heard_at < heard_before;
                devices.sweep(shard, is_idle, DeviceState::end_episode, emit)
            }
            Command::Adopt { shard } => devices.sweep(shard, |_| true, DeviceState::adopt, emit),
            Command::Turn => {
                devices.turn();
                let Shared { setup, period, .. } = &*self.job.shared;
                self.aggregator.replace(FleetAggregator::new(&setup.fleet, period.start));
                self.fleet_has_changed.set(true);
                Ok(())
            }
            Command::Report(request) => {
                let report = self.report(&mut devices, request, time)?;
                emit(DeviceOutput::ForAggregator(AggregatorInput::Report(report.into())));
                Ok(())
            }
        }
    }

    fn report(&self, devices: &mut Devices, request: ReportRequest, time: u64) -> Result<WorkerReport> {
        let ReportRequest { whole, is_last } = request;
        let Shared { spec, rolling, checkpoints, .. } = &*self.job.shared;
        let mut report = devices.report(is_last);
        let name = |kind: &str| format!("{kind}-{}-{time}-{}.state", spec.attempt, self.worker.index);
        report.staged_files = self.sink.borrow_mut().close()?;
        if spec.saves_state {
            report.devices = devices.save(name("devices"), whole)?;
        }
        // Only the machine that wrote a file knows whether the shared folder has all of it.
        if let Some(rolling) = rolling
            && self.worker.index >= spec.workers
        {
            report.staged_files.iter().try_for_each(|staged_file| sync(&rolling.staging.join(&staged_file.name)))?;
            report.devices.iter().try_for_each(|blob| sync(&checkpoints.join(&blob.name)))?;
        }
        if self.worker.index == 0 {
            self.aggregator.borrow_mut().report(&mut report, devices.pass != Pass::Survey);
            if spec.saves_state && self.fleet_has_changed.take() {
                report.fleet = Some(self.save_fleet(name("fleet"), &devices.replica)?);
            }
            if is_last && spec.saves_model {
                devices.replica.catch_up(u64::MAX);
                report.totals.warm_start.fleet = devices.replica.fleet_stats.learned();
            }
        }
        Ok(report)
    }

    fn save_fleet(&self, name: String, replica: &Replica) -> Result<Blob> {
        let mut writer = BlobWriter::create(&self.job.shared.checkpoints, name, self.worker)?;
        writer.add("replica", replica)?;
        writer.add("intake", &*self.aggregator.borrow())?;
        writer.add("window", &Cache::new(&self.aggregator.borrow().window)?)?;
        writer.finish()
    }
}
