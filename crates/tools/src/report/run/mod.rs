//! The report of a run, from its folder alone.
//!
//! One pass over the small [tables] finds where each sensor of the [fleet] stands. The most urgent
//! devices then get a [history] and a [trace], and the page gets as much of these [facts] as it has room for.

mod episodes;
mod events;
mod fleet;
mod history;
mod payload;
mod posteriors;
mod tables;
mod trace;

use std::path::Path;

use serde::Serialize;
use serde_json::{Value, json};

use super::page;
use fleet::{Detail, FleetStatus, SensorState};
use history::SensorHistory;
use trace::Trace;
use undrift_connectors::files::folder::REPORT;
use undrift_core::error::{Error, Result};
use undrift_core::text::listed;
use undrift_engine::checkpoint::snapshot::Snapshot;
use undrift_runtime::progress::Progress;

/// No more sensors' charts than this could find room.
const MOST_DETAILED: usize = 200_000;
/// The points of all charts of a kind together, and the fewest and the most of one.
const POINTS: usize = 1_500_000;
const FEWEST_POINTS: usize = 16;
const MOST_POINTS: usize = 400;

#[derive(Serialize)]
pub struct WrittenReport {
    pub report: String,
    pub bytes: usize,
    /// `finished`, `stopped`, `unfinished` or `empty`.
    pub run: &'static str,
    pub devices: usize,
    pub sensors: usize,
    /// Those with an open `drift`, `due` or `stuck` alarm, and those that are suspect.
    pub sensors_to_see: usize,
    /// What the page had room for.
    pub devices_shown: usize,
    pub sensors_charted: usize,
}

/// With `only` these devices, if any are named.
pub fn of_run(root: &Path, file: Option<&Path>, only: &[String], progress: &Progress) -> Result<WrittenReport> {
    file.map_or(Ok(()), super::check_name)?;
    progress.begin("Reading the results", None);
    let snapshot = Snapshot::take(root)?;
    let mut fleet = FleetStatus::new(&snapshot.basis, only);
    let stretches = episodes::read(&snapshot, &mut fleet)?;
    let checks = events::read_anchors(&snapshot, &mut fleet)?;
    let coverages = posteriors::read_states(&snapshot, &mut fleet, &checks)?;
    events::read_alarms(&snapshot, &mut fleet)?;
    read_details(&snapshot, &mut fleet)?;
    let absent = Vec::from_iter(only.iter().filter(|name| !fleet.knows(name)));
    if !absent.is_empty() {
        return Err(Error::usage(format!(
            "{} has no results of {}. Check --devices.",
            root.display(),
            listed(&absent)
        )));
    }

    let packed = payload::pack(&fleet, &fleet.by_urgency());
    let mut states = [0; SensorState::Stuck as usize + 1];
    fleet.devices.iter().flat_map(|device| &device.sensors).for_each(|sensor| states[sensor.state() as usize] += 1);
    let run = match &snapshot.summary {
        None => "empty",
        Some(_) if !snapshot.has_ended => "unfinished",
        Some(summary) if summary.stopped => "stopped",
        Some(_) => "finished",
    };
    let (devices_shown, path) = (packed.devices.len(), file.map_or_else(|| root.join(REPORT), Path::to_owned));
    let mut facts = json!({
        "name": root.canonicalize().ok().and_then(|whole| Some(whole.file_name()?.to_string_lossy().into_owned())),
        "written": undrift_formats::time::now() / 1000,
        "run": run,
        "axis": fleet.axis,
        "basis": fleet.basis,
        "summary": summary(&snapshot),
        "flaws": snapshot.ledger.as_ref().map(|ledger| ledger.reading.tally().flaws),
        "isSelection": !only.is_empty(),
        "deviceCount": fleet.devices.len(),
        "states": states,
        "shifts": fleet.events,
        "stretches": stretches,
        "coverages": coverages,
    });
    (facts["devices"], facts["blocks"]) = (packed.devices.into(), packed.blocks.into());
    Ok(WrittenReport {
        bytes: page::write(&path, &page::RUN, &facts)?,
        report: path.display().to_string(),
        run,
        devices: fleet.devices.len(),
        sensors: states.iter().sum(),
        sensors_to_see: states[SensorState::Due as usize..].iter().sum(),
        devices_shown,
        sensors_charted: packed.charted,
    })
}

fn read_details(snapshot: &Snapshot, fleet: &mut FleetStatus) -> Result<()> {
    let channels = fleet.basis.channels.len().max(1);
    let most_devices = MOST_DETAILED / channels;
    let expected = fleet.devices.len().max(snapshot.ledger.as_ref().map_or(0, |ledger| ledger.held as usize));
    let expected = fleet.most_devices().unwrap_or(expected).clamp(1, most_devices);
    let points = (POINTS / (expected * channels)).clamp(FEWEST_POINTS, MOST_POINTS);
    let give_detail = |fleet: &mut FleetStatus, place: usize| {
        let device = &mut fleet.devices[place];
        let histories = vec![SensorHistory::new(device.episodes, points); channels];
        device.detail = Some(Box::new(Detail { histories, trace: Trace::new(2 * points) }));
    };
    fleet.by_urgency().into_iter().take(most_devices).for_each(|place| give_detail(fleet, place));
    posteriors::read_histories(snapshot, fleet)?;
    trace::read_rows(snapshot, fleet, |fleet, place| _ = (place < most_devices).then(|| give_detail(fleet, place)))?;
    trace::read_corrections(snapshot, fleet)
}

/// Without the open alarms, which the page has from the tables.
fn summary(snapshot: &Snapshot) -> Value {
    let mut summary = json!(snapshot.summary);
    summary.as_object_mut().map(|fields| fields.remove("attention"));
    summary
}
