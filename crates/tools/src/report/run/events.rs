//! Alarms and anchors.

use std::collections::BTreeMap;

use arrow::array::Array;
use serde::Serialize;

use super::fleet::{Axis, EpisodeEstimate, FleetStatus};
use super::posteriors::ESTIMATE;
use super::tables::scan;
use undrift_core::calibration::Verdict;
use undrift_core::calibration::anchor::AnchorValue;
use undrift_core::device::anchors::{ReceivedAnchor, settled};
use undrift_core::error::Result;
use undrift_core::text::short;
use undrift_engine::checkpoint::snapshot::Snapshot;
use undrift_formats::write::tables::OutputTable;

#[derive(Clone, Default, Serialize)]
pub struct TimelineEvent {
    pub at: f64,
    /// `None` if it is about all.
    #[serde(skip)]
    pub channel: Option<usize>,
    /// `raised`, `cleared` or `anchor`.
    pub what: &'static str,
    pub kind: String,
    pub text: String,
    /// What an anchor found.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bias: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reference: Option<f64>,
}

/// A bias that was measured from outside.
pub struct MeasuredBias {
    /// The places of its device and its channel.
    pub sensor: (usize, usize),
    pub at: f64,
    pub bias: f64,
}

fn described(fact: AnchorValue, mean: Option<f64>) -> TimelineEvent {
    let event = |kind: &str, text: String| TimelineEvent {
        what: "anchor",
        kind: kind.to_owned(),
        text,
        ..TimelineEvent::default()
    };
    let right = |kind: &str, text: &str| TimelineEvent { bias: Some(0.0), ..event(kind, text.to_owned()) };
    match fact {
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

/// Returns the checks that the intervals can be held against, in the order of their sensors and times.
pub fn read_anchors(snapshot: &Snapshot, fleet: &mut FleetStatus) -> Result<Vec<MeasuredBias>> {
    let Some((ledger, understanding)) =
        snapshot.ledger.as_ref().and_then(|ledger| Some((ledger, ledger.understanding.as_ref()?)))
    else {
        return Ok(Vec::new());
    };
    let (clock, mut by_device, mut checks) =
        (understanding.columns()?.clock, BTreeMap::<&str, Vec<ReceivedAnchor>>::new(), Vec::new());
    for (number, notice) in ledger.book.notices().into_iter().enumerate() {
        by_device.entry(&notice.device).or_default().push(ReceivedAnchor {
            anchor: notice.anchor.clone(),
            received: notice.received,
            number,
        });
    }
    for (name, notices) in by_device {
        let Some(device) = fleet.knows(name).then(|| fleet.place(name)).flatten() else { continue };
        for ReceivedAnchor { anchor, .. } in settled(notices.iter()) {
            let channel = anchor
                .channel
                .as_deref()
                .map_or((fleet.basis.channels.len() == 1).then_some(0), |name| fleet.channel(name));
            let at = if clock.is_numeric() { clock.count(anchor.seconds) } else { anchor.seconds };
            let event = TimelineEvent {
                at,
                channel,
                ..described(anchor.fact, channel.map(|place| fleet.basis.channels[place].mean))
            };
            // Hindsight has seen the check.
            let is_test = matches!(anchor.fact, AnchorValue::Measured { .. }) && !fleet.basis.hindsight;
            checks.extend(channel.zip(event.bias).filter(|_| is_test).map(|(channel, bias)| MeasuredBias {
                sensor: (device, channel),
                at,
                bias,
            }));
            fleet.devices[device].events.push(event);
        }
    }
    checks.sort_by(|a, b| a.sensor.cmp(&b.sensor).then(a.at.total_cmp(&b.at)));
    Ok(checks)
}

/// After the posteriors, since an alarm in an episode that is still open is newer than they are.
pub fn read_alarms(snapshot: &Snapshot, fleet: &mut FleetStatus) -> Result<()> {
    let texts = ["id", "device", "channel", "kind", "state", "episode", "message"];
    let mut open_shifts = BTreeMap::new();
    scan(snapshot.files(OutputTable::Alarms), &[&texts[..], &["time", "due"]].concat(), &ESTIMATE, |rows| {
        let [ids, names, channels, kinds, states, episodes, messages] = texts.map(|name| rows.texts(name));
        let (ids, names, channels, kinds, states, episodes, messages) =
            (ids?, names?, channels?, kinds?, states?, episodes?, messages?);
        let (times, dues, estimates) = (rows.times("time")?, rows.times("due")?, rows.numbers(ESTIMATE)?);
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
            let [bias, low, high, gain @ ..] = estimates.each_ref().map(|column| column[row] as f32);
            let verdict = if what == "raised" { Verdict::Drifted } else { Verdict::Unknown };
            take_alarm(
                fleet,
                device,
                event.clone(),
                EpisodeEstimate { at: event.at, bias: [bias, low, high], gain, verdict },
                due,
            );
        }
        Ok(())
    })?;
    fleet.events =
        open_shifts.into_values().filter(|shift| shift.iter().all(|event| event.what == "raised")).flatten().collect();
    Ok(())
}

fn take_alarm(
    fleet: &mut FleetStatus,
    device: usize,
    event: TimelineEvent,
    estimate: EpisodeEstimate,
    due: Option<f64>,
) {
    let (device, since) = (&mut fleet.devices[device], (event.what == "raised").then_some(event.at));
    match (event.kind.as_str(), event.channel.map(|channel| &mut device.sensors[channel])) {
        ("process_change", _) => device.changed_since = since,
        ("stuck", Some(sensor)) => sensor.stuck_since = since,
        ("due", Some(sensor)) => (sensor.due_since, sensor.due) = (since, due),
        ("drift", Some(sensor)) if sensor.latest.is_none_or(|latest| latest.at < event.at) => {
            (sensor.drift_since, sensor.latest) = (since, Some(estimate));
        }
        // The posteriors know only in which episode it was raised.
        ("drift", Some(sensor)) if since.is_some() && sensor.drift_since.is_some() => {
            let is_earlier_incident = |at: &f64| sensor.calm_at.is_some_and(|calm| *at <= calm);
            sensor.drift_since = since.filter(|at| !is_earlier_incident(at)).or(sensor.drift_since);
        }
        _ => {}
    }
    device.events.push(event);
}
