//! Reads the alarms and the anchors into each device's timeline.

use std::collections::BTreeMap;

use arrow_array::Array;

use super::fleet::{DeviceStatus, FleetStatus, TimelineEvent};
use super::history::{Axis, Band, EpisodeEstimate};
use super::tables::{ESTIMATE, scan};
use undrift_core::calibration::Verdict;
use undrift_core::calibration::anchor::AnchorValue;
use undrift_core::device::anchors::{ReceivedAnchor, settled};
use undrift_core::error::Result;
use undrift_core::text::short;
use undrift_engine::checkpoint::snapshot::Snapshot;
use undrift_formats::write::tables::OutputTable;

/// A bias that an anchor measured.
pub struct MeasuredBias {
    /// The indices of its device and its channel.
    pub sensor: (usize, usize),
    pub at: f64,
    pub bias: f64,
}

fn described(anchor_value: AnchorValue, mean: Option<f64>) -> TimelineEvent {
    let anchor = TimelineEvent { what: "anchor", ..TimelineEvent::default() };
    let event = |kind: &str, text: String| TimelineEvent { kind: kind.to_owned(), text, ..anchor.clone() };
    let right = |kind: &str, text: &str| TimelineEvent { bias: Some(0.0), ..event(kind, text.to_owned()) };
    match anchor_value {
        AnchorValue::Reading(value) => {
            TimelineEvent { reference: Some(value), ..event("reading", format!("The true value was {value}.")) }
        }
        AnchorValue::Measured { gain, offset } => TimelineEvent {
            bias: mean.map(|mean| (gain - 1.0) * mean + offset),
            ..event("measured", format!("A check found a gain of {gain:.3} and an offset of {}.", short(offset)))
        },
        AnchorValue::Calibrated => right("calibrated", "The sensor was calibrated."),
        AnchorValue::Replaced => right("replaced", "The sensor was replaced."),
        AnchorValue::Confirmed => event("confirmed", "Someone looked, and it was the sensor.".to_owned()),
        AnchorValue::NotDrift | AnchorValue::Withdrawn => {
            right("not_drift", "Someone looked, and the sensor was right.")
        }
    }
}

/// Returns the measured biases that can test the intervals, sorted by sensor and time.
pub fn read_anchors(snapshot: &Snapshot, fleet: &mut FleetStatus) -> Result<Vec<MeasuredBias>> {
    let Some(manifest) = &snapshot.manifest else { return Ok(Vec::new()) };
    let Some(schema) = &manifest.schema else { return Ok(Vec::new()) };
    let clock = schema.columns()?.clock;
    let mut by_device = BTreeMap::<&str, Vec<ReceivedAnchor>>::new();
    let mut checks = Vec::new();
    for (number, record) in manifest.anchor_log.records().into_iter().enumerate() {
        let anchor = ReceivedAnchor { anchor: record.anchor.clone(), received: record.received, number };
        by_device.entry(&record.device).or_default().push(anchor);
    }
    for (name, records) in by_device {
        let Some(device) = fleet.knows(name).then(|| fleet.place(name)).flatten() else { continue };
        for ReceivedAnchor { anchor, .. } in settled(records.iter()) {
            let only = (fleet.metadata.channels.len() == 1).then_some(0);
            let channel = anchor.channel.as_deref().map_or(only, |name| fleet.channel(name));
            let at = if clock.is_numeric() { clock.count(anchor.seconds) } else { anchor.seconds };
            let mean = channel.map(|place| fleet.metadata.channels[place].mean);
            let event = TimelineEvent { at, channel, ..described(anchor.fact, mean) };
            // With hindsight the intervals have already used the measurement, so it cannot test them.
            let is_test = matches!(anchor.fact, AnchorValue::Measured { .. }) && !fleet.metadata.hindsight;
            if is_test && let Some((channel, bias)) = channel.zip(event.bias) {
                checks.push(MeasuredBias { sensor: (device, channel), at, bias });
            }
            fleet.devices[device].events.push(event);
        }
    }
    checks.sort_by(|a, b| a.sensor.cmp(&b.sensor).then(a.at.total_cmp(&b.at)));
    Ok(checks)
}

/// Must follow the posteriors, since an alarm in an episode that is still open is newer than they are.
pub fn read_alarms(snapshot: &Snapshot, fleet: &mut FleetStatus) -> Result<()> {
    let texts = ["id", "device", "channel", "kind", "state", "episode", "message"];
    let mut open_shifts = BTreeMap::new();
    scan(snapshot.files(OutputTable::Alarms), &[&texts[..], &["time", "due"]].concat(), &ESTIMATE, |rows| {
        let [ids, names, channels, kinds, states, episodes, messages] = texts.map(|name| rows.texts(name));
        let (ids, names, channels, kinds, states, episodes, messages) =
            (ids?, names?, channels?, kinds?, states?, episodes?, messages?);
        let times = rows.times("time")?;
        let dues = rows.times("due")?;
        let estimates = rows.numbers(ESTIMATE)?;
        for row in 0..rows.count() {
            let what = if states.value(row) == "raised" { "raised" } else { "cleared" };
            let channel = channels.is_valid(row).then(|| fleet.channel(channels.value(row))).flatten();
            let (kind, text) = (kinds.value(row).to_owned(), messages.value(row).to_owned());
            let mut event = TimelineEvent { at: times[row], channel, what, kind, text, ..TimelineEvent::default() };
            if names.is_null(row) {
                let shift: &mut Vec<TimelineEvent> = open_shifts.entry(ids.value(row).to_owned()).or_default();
                shift.push(event);
                continue;
            }
            let Some(device) = fleet.place(names.value(row)) else { continue };
            let mut due = Some(dues[row]).filter(|due| due.is_finite());
            if fleet.axis == Axis::Episode {
                let number = fleet.episode_places.get(&(device, episodes.value(row).to_owned()));
                (event.at, due) = (number.copied().unwrap_or(fleet.devices[device].episodes + 1).into(), None);
            }
            let [bias, gain] = [0, 3].map(|first| Band::read(&estimates[first..], row));
            let verdict = if what == "raised" { Verdict::Drifted } else { Verdict::Unknown };
            let estimate = EpisodeEstimate { at: event.at, bias, gain, verdict };
            take_alarm(&mut fleet.devices[device], event, estimate, due);
        }
        Ok(())
    })?;
    fleet.events =
        open_shifts.into_values().filter(|shift| shift.iter().all(|event| event.what == "raised")).flatten().collect();
    Ok(())
}

fn take_alarm(device: &mut DeviceStatus, event: TimelineEvent, estimate: EpisodeEstimate, due: Option<f64>) {
    let since = (event.what == "raised").then_some(event.at);
    match (event.kind.as_str(), event.channel.map(|channel| &mut device.sensors[channel])) {
        ("process_change", _) => device.changed_since = since,
        ("stuck", Some(sensor)) => sensor.stuck_since = since,
        ("due", Some(sensor)) => (sensor.due_since, sensor.due) = (since, due),
        ("drift", Some(sensor)) if sensor.latest.is_none_or(|latest| latest.at < event.at) => {
            (sensor.drift_since, sensor.latest) = (since, Some(estimate));
        }
        // The posteriors give only the episode in which it was raised, and the alarm gives the time.
        ("drift", Some(sensor)) if since.is_some() && sensor.drift_since.is_some() => {
            let is_earlier_incident = |at: &f64| sensor.calm_at.is_some_and(|calm| *at <= calm);
            sensor.drift_since = since.filter(|at| !is_earlier_incident(at)).or(sensor.drift_since);
        }
        _ => {}
    }
    device.events.push(event);
}
