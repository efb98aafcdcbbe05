//! The incidents that are open. They are stored durably, unlike the rest of an [`AlarmMonitor`].

use serde::{Deserialize, Serialize};

use super::AlarmMonitor;
use crate::device::alarms::{AlarmKind, Incident};
use crate::device::liveness::Liveness;

#[derive(Serialize, Deserialize)]
pub struct OpenAlarm {
    kind: AlarmKind,
    /// The sensor's place in a row, unless the alarm is about the whole device.
    column: Option<usize>,
    since_row: u64,
}

impl AlarmMonitor {
    pub fn open_alarms(&self, liveness: &Liveness) -> Vec<OpenAlarm> {
        let of_device = [(AlarmKind::ProcessChange, &self.process), (AlarmKind::ForecastMiss, &self.missed)];
        let of_sensors = [
            (AlarmKind::Drift, &self.drift),
            (AlarmKind::Suspect, &self.suspect),
            (AlarmKind::Stuck, &liveness.stuck),
            (AlarmKind::Silent, &liveness.silent),
            (AlarmKind::Due, &self.due),
        ];
        let mut all = Vec::from_iter(of_device.map(|(kind, incident)| (kind, None, incident)));
        for (kind, incidents) in of_sensors {
            all.extend(incidents.iter().map(|(column, incident)| (kind, Some(column), incident)));
        }
        let open = all.into_iter().filter_map(|(kind, column, incident)| Some((kind, column, incident.since_row()?)));
        open.map(|(kind, column, since_row)| OpenAlarm { kind, column, since_row }).collect()
    }

    /// Takes an incident as raised already. A kind that is added here belongs in [`AlarmMonitor::open_alarms`] too.
    pub fn reopen(&mut self, liveness: &mut Liveness, OpenAlarm { kind, column, since_row }: OpenAlarm) {
        let column = column.unwrap_or_default();
        let open = |incident: &mut Incident| *incident = Incident::raised_at(since_row);
        liveness.is_alert |= matches!(kind, AlarmKind::Stuck | AlarmKind::Silent);
        match kind {
            AlarmKind::Drift => self.drift.change(column, open),
            AlarmKind::Suspect => self.suspect.change(column, open),
            AlarmKind::Stuck => liveness.stuck.change(column, open),
            AlarmKind::Silent => liveness.silent.change(column, open),
            AlarmKind::Due => self.due.change(column, open),
            AlarmKind::ProcessChange => open(&mut self.process),
            AlarmKind::ForecastMiss => open(&mut self.missed),
            AlarmKind::FleetShift => {}
        }
    }
}
