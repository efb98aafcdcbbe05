//! Reads the `episodes` table: each device's number of episodes, and how often the conformal sets held.

use super::fleet::FleetStatus;
use super::history::Axis;
use super::tables::scan;
use undrift_core::error::Result;
use undrift_engine::checkpoint::snapshot::Snapshot;
use undrift_formats::write::tables::OutputTable;

const MOST_PERIODS: usize = 24;
/// A coverage over fewer episodes than this is mostly noise.
const FEWEST_EPISODES: usize = 20;

/// Consecutive episodes across the fleet, and how many of their conformal sets held.
#[derive(serde::Serialize)]
pub struct CoveragePeriod {
    pub until: f64,
    pub episodes: usize,
    pub held: usize,
}

/// Whether the conformal set of a device's episode held.
struct SetOutcome {
    end: f64,
    number: u32,
    held: bool,
}

pub fn read(snapshot: &Snapshot, fleet: &mut FleetStatus) -> Result<Vec<CoveragePeriod>> {
    let files = snapshot.files(OutputTable::Episodes);
    let mut restarts = 0i64;
    let mut is_dated = true;
    let mut sets = Vec::new();
    scan(files, &["device", "start", "end"], &["rows", "in_conformal_set"], |rows| {
        let (names, starts, ends) = (rows.texts("device")?, rows.times("start")?, rows.times("end")?);
        let [lengths, held] = rows.numbers(["rows", "in_conformal_set"])?;
        is_dated = rows.is_dated("end")?;
        for row in 0..rows.count() {
            let Some(place) = fleet.place(names.value(row)) else { continue };
            let device = &mut fleet.devices[place];
            restarts += device.last_end.replace(ends[row]).map_or(0, |end| if starts[row] < end { 1 } else { -1 });
            device.episodes += 1;
            device.last_episode_rows = lengths[row] as u64;
            if !held[row].is_nan() {
                sets.push(SetOutcome { end: ends[row], number: device.episodes, held: held[row] == 1.0 });
            }
        }
        Ok(())
    })?;
    let clock = snapshot.manifest.as_ref().and_then(|manifest| manifest.schema.as_ref()?.columns().ok());
    fleet.axis = match clock.map_or(is_dated, |columns| !columns.clock.is_numeric()) {
        true => Axis::Date,
        false if restarts > 0 => Axis::Episode,
        false => Axis::Number,
    };
    if fleet.axis == Axis::Episode {
        sets.iter_mut().for_each(|set| set.end = f64::from(set.number));
        fleet.devices.iter_mut().for_each(|device| device.last_end = Some(device.episodes.into()));
        number_episodes(snapshot, fleet)?;
    }
    sets.sort_by(|a, b| a.end.total_cmp(&b.end));
    let count = (sets.len() / FEWEST_EPISODES).clamp(1, MOST_PERIODS).min(sets.len());
    let period = |index: usize| {
        let sets = &sets[index * sets.len() / count..(index + 1) * sets.len() / count];
        let held = sets.iter().filter(|set| set.held).count();
        CoveragePeriod { until: sets[sets.len() - 1].end, episodes: sets.len(), held }
    };
    Ok((0..count).map(period).collect())
}

fn number_episodes(snapshot: &Snapshot, fleet: &mut FleetStatus) -> Result<()> {
    let mut counts = vec![0; fleet.devices.len()];
    scan(snapshot.files(OutputTable::Episodes), &["device", "episode"], &[], |rows| {
        let (names, episodes) = (rows.texts("device")?, rows.texts("episode")?);
        for row in 0..rows.count() {
            let Some(place) = fleet.place(names.value(row)) else { continue };
            counts[place] += 1;
            fleet.episode_places.insert((place, episodes.value(row).to_owned()), counts[place]);
        }
        Ok(())
    })
}
