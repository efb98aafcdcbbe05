//! The report of a run, from its folder alone.
//!
//! 1. `episodes`, `events` and `posteriors` read the small `tables`, and fill in each sensor's status in `fleet`.
//! 2. The most urgent devices get charts: a `history` of their episodes, and a `trace` of their `rows`.
//! 3. `payload` packs as much of that as fits in the page.

mod episodes;
mod events;
mod fleet;
mod history;
mod payload;
mod posteriors;
mod rows;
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

/// The most sensors whose charts could fit in a page.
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
    /// How many fitted in the page.
    pub devices_shown: usize,
    pub sensors_charted: usize,
}

/// Reports on `only` these devices, if any are named.
pub fn of_run(root: &Path, file: Option<&Path>, only: &[String], progress: &Progress) -> Result<WrittenReport> {
    file.map_or(Ok(()), super::check_name)?;
    progress.begin("Reading the results", None);
    let snapshot = Snapshot::take(root)?;
    let mut fleet = FleetStatus::new(&snapshot.metadata, only);
    let periods = episodes::read(&snapshot, &mut fleet)?;
    let checks = events::read_anchors(&snapshot, &mut fleet)?;
    let coverages = posteriors::read_states(&snapshot, &mut fleet, &checks)?;
    events::read_alarms(&snapshot, &mut fleet)?;
    read_details(&snapshot, &mut fleet)?;
    let absent = Vec::from_iter(only.iter().filter(|name| !fleet.knows(name)));
    if !absent.is_empty() {
        let absent = listed(&absent);
        return Err(Error::usage(format!("{} has no results of {absent}. Check --devices.", root.display())));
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
    let devices_shown = packed.devices.len();
    let path = file.map_or_else(|| root.join(REPORT), Path::to_owned);
    let mut facts = json!({
        "name": root.canonicalize().ok().and_then(|whole| Some(whole.file_name()?.to_string_lossy().into_owned())),
        "written": undrift_formats::time::now() / 1000,
        "run": run,
        "axis": fleet.axis,
        "basis": fleet.metadata,
        "summary": summary(&snapshot),
        "flaws": snapshot.manifest.as_ref().map(|manifest| manifest.progress.row_counts().reasons),
        "isSelection": !only.is_empty(),
        "deviceCount": fleet.devices.len(),
        "states": states,
        "shifts": fleet.events,
        "stretches": periods,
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
    let channels = fleet.metadata.channels.len().max(1);
    let most_devices = MOST_DETAILED / channels;
    let expected = fleet.devices.len().max(snapshot.manifest.as_ref().map_or(0, |manifest| manifest.held as usize));
    let expected = fleet.most_devices().unwrap_or(expected).clamp(1, most_devices);
    let points = (POINTS / (expected * channels)).clamp(FEWEST_POINTS, MOST_POINTS);
    let give_detail = |fleet: &mut FleetStatus, place: usize| {
        let device = &mut fleet.devices[place];
        let histories = vec![SensorHistory::new(device.episodes, points); channels];
        device.detail = Some(Box::new(Detail { histories, trace: Trace::new(2 * points) }));
    };
    fleet.by_urgency().into_iter().take(most_devices).for_each(|place| give_detail(fleet, place));
    posteriors::read_histories(snapshot, fleet)?;
    rows::read_corrected(snapshot, fleet, most_devices, give_detail)?;
    rows::read_corrections(snapshot, fleet)
}

/// Without the open alarms, which the page has from the tables.
fn summary(snapshot: &Snapshot) -> Value {
    let mut summary = json!(snapshot.summary);
    summary.as_object_mut().map(|fields| fields.remove("attention"));
    summary
}
