//! One worker's state: it carries out the orders that reach it, and is saved and restored as a whole.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use crate::aggregator::{AggregatedEpoch, DeviceUpdate, FleetAggregator};
use crate::checkpoint::blob::{Blob, BlobWriter};
use crate::devices::{DeviceOutput, Devices, Emit, TableBatch};
use crate::fleet::{FleetUpdate, Replica};
use crate::keyed::DeviceState;
use crate::protocol::{Command, ReportRequest};
use crate::report::WorkerReport;
use crate::shared::{Pass, Shared};
use crate::worker::TICKS;
use undrift_connectors::files::staging::StagingWriter;
use undrift_core::error::Result;
use undrift_core::files::sync;
use undrift_core::store::cache::Cache;
use undrift_core::store::version1;
use undrift_runtime::monitor::Monitor;

pub struct WorkerState {
    shared: Arc<Shared>,
    monitor: Arc<Monitor>,
    seat: (usize, usize),
    devices: RefCell<Devices>,
    /// Only the first worker's is used.
    intake: RefCell<FleetAggregator>,
    sink: RefCell<StagingWriter>,
    fleet_has_changed: Cell<bool>,
}

impl WorkerState {
    pub fn restore(shared: &Arc<Shared>, seat: (usize, usize), monitor: &Arc<Monitor>) -> Result<Self> {
        let (mut replica, mut intake) =
            (Replica::new(shared.setup.fleet_stats()), FleetAggregator::new(&shared.setup.fleet, shared.period.start));
        // Lessons are in their model's terms, so a new one starts from its own.
        let keeps_lessons = shared.earlier.is_none();
        let keeps_window = keeps_lessons && shared.brief.keeps_caches;
        if let Some(blob) = &shared.brief.fleet {
            blob.read(&shared.checkpoints, |name, entry| {
                match name {
                    "replica" if keeps_lessons => replica.restore(entry.decode(version1::replica)?, keeps_window),
                    "intake" if seat.0 == 0 => intake.restore(entry.decode(version1::intake)?),
                    "window" if seat.0 == 0 && keeps_window => intake.window = entry.cached()?,
                    _ => {}
                }
                Ok(())
            })?;
        }
        let state = Self {
            devices: Devices::restore(shared.clone(), seat, replica)?.into(),
            intake: intake.into(),
            sink: StagingWriter::new(shared.filing.clone(), seat.0).into(),
            fleet_has_changed: (!keeps_window).into(),
            shared: shared.clone(),
            monitor: monitor.clone(),
            seat,
        };
        state.show_alarms();
        Ok(state)
    }

    pub fn pass(&self) -> Pass {
        self.devices.borrow().pass
    }

    pub fn hear(&self, epoch: u64, news: FleetUpdate) {
        self.devices.borrow_mut().replica.hear(epoch, news);
    }

    pub fn digest(&self, bulletins: Vec<DeviceUpdate>) -> AggregatedEpoch {
        self.fleet_has_changed.set(self.fleet_has_changed.get() || !bulletins.is_empty());
        let digest = self.intake.borrow_mut().take(bulletins);
        if !digest.alarms.is_empty() {
            self.show_alarms();
        }
        digest
    }

    fn show_alarms(&self) {
        for (kind, count) in self.intake.borrow().open_alarms().filter(|_| self.seat.0 == 0) {
            self.monitor.open_alarms.get_or_create(&[("kind", kind.name().to_owned())]).set(count);
        }
    }

    pub fn write(&self, written: &TableBatch) -> Result<()> {
        self.sink.borrow_mut().write(written.table, &written.batch)
    }

    pub fn carry_out(&self, order: Command, time: u64, emit: Emit<'_>) -> Result<()> {
        let mut devices = self.devices.borrow_mut();
        devices.replica.catch_up(time / TICKS);
        match order {
            Command::Rows(share) => devices.process(share, emit),
            Command::Anchors(name, notices) => devices.tell(&name, notices, emit),
            Command::RollCall(now) => {
                devices.call_roll(now, emit);
                Ok(())
            }
            Command::Close { shard, heard_before, listened } => {
                if let Some(listened) = listened {
                    let look = |state: &mut DeviceState, shared: &Shared, records: &mut _| {
                        state.look_at_wall_clock(listened, shared, records);
                    };
                    devices.sweep(shard, |_| true, look, emit)?;
                }
                devices.sweep(shard, |state| state.is_open() && state.heard_at < heard_before, DeviceState::rest, emit)
            }
            Command::Adopt { shard } => devices.sweep(shard, |_| true, DeviceState::adopt, emit),
            Command::Turn => {
                devices.turn();
                self.intake.replace(FleetAggregator::new(&self.shared.setup.fleet, self.shared.period.start));
                self.fleet_has_changed.set(true);
                Ok(())
            }
            Command::Report(request) => {
                self.report(&mut devices, request, time).map(|report| emit(DeviceOutput::Report(report.into())))
            }
        }
    }

    fn report(
        &self,
        devices: &mut Devices,
        ReportRequest { whole, is_last }: ReportRequest,
        time: u64,
    ) -> Result<WorkerReport> {
        let (brief, mut report) = (&self.shared.brief, devices.report(is_last));
        let name = |kind: &str| format!("{kind}-{}-{time}-{}.state", brief.attempt, self.seat.0);
        report.segments = self.sink.borrow_mut().close()?;
        if brief.saves_state {
            report.devices = devices.save(name("devices"), whole)?;
        }
        // Only the machine that wrote a file knows whether the shared folder has all of it.
        if let Some(filing) = self.shared.filing.as_ref().filter(|_| self.seat.0 >= brief.workers) {
            report.segments.iter().try_for_each(|segment| sync(&filing.staging.join(&segment.name)))?;
            report.devices.iter().try_for_each(|blob| sync(&self.shared.checkpoints.join(&blob.name)))?;
        }
        if self.seat.0 == 0 {
            self.intake.borrow_mut().report(&mut report, devices.pass != Pass::Survey);
            if brief.saves_state && self.fleet_has_changed.take() {
                report.fleet = Some(self.save_fleet(name("fleet"), &devices.replica)?);
            }
            if is_last && brief.saves_model {
                devices.replica.catch_up(u64::MAX);
                report.census.warm_start.fleet = devices.replica.fleet_stats.learned();
            }
        }
        Ok(report)
    }

    fn save_fleet(&self, name: String, replica: &Replica) -> Result<Blob> {
        let mut writer = BlobWriter::create(&self.shared.checkpoints, name, self.seat)?;
        writer.add("replica", replica)?;
        writer.add("intake", &*self.intake.borrow())?;
        writer.add("window", &Cache::new(&self.intake.borrow().window)?)?;
        writer.finish()
    }
}
