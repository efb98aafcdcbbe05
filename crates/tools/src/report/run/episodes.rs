//! What the `episodes` table tells: how long each device's past is, and whether the conformal sets held.

use super::fleet::{Axis, FleetStatus};
use super::tables::scan;
use undrift_core::error::Result;
use undrift_engine::checkpoint::snapshot::Snapshot;
use undrift_formats::write::tables::OutputTable;

const MOST_STRETCHES: usize = 24;
/// A share of fewer episodes than this is mostly chance.
const FEWEST_EPISODES: usize = 20;

/// Episodes that follow one another across the fleet.
#[derive(serde::Serialize)]
pub struct CoveragePeriod {
    pub until: f64,
    pub episodes: usize,
    pub held: usize,
}

pub fn read(snapshot: &Snapshot, fleet: &mut FleetStatus) -> Result<Vec<CoveragePeriod>> {
    let (files, mut restarts, mut is_dated, mut sets) = (snapshot.files(OutputTable::Episodes), 0i64, true, Vec::new());
    scan(files, &["device", "start", "end"], &["rows", "in_conformal_set"], |rows| {
        let (names, starts, ends) = (rows.texts("device")?, rows.times("start")?, rows.times("end")?);
        let [lengths, held] = rows.numbers(["rows", "in_conformal_set"])?;
        is_dated = rows.is_dated("end")?;
        for row in 0..rows.count() {
            let Some(place) = fleet.place(names.value(row)) else { continue };
            let device = &mut fleet.devices[place];
            restarts += device.last_end.replace(ends[row]).map_or(0, |end| if starts[row] < end { 1 } else { -1 });
            (device.episodes, device.last_episode_rows) = (device.episodes + 1, lengths[row] as u64);
            sets.extend((!held[row].is_nan()).then_some((ends[row], device.episodes, held[row] == 1.0)));
        }
        Ok(())
    })?;
    let clock = snapshot.ledger.as_ref().and_then(|ledger| ledger.understanding.as_ref()?.columns().ok());
    fleet.axis = match clock.map_or(is_dated, |columns| !columns.clock.is_numeric()) {
        true => Axis::Date,
        false if restarts > 0 => Axis::Episode,
        false => Axis::Number,
    };
    if fleet.axis == Axis::Episode {
        sets.iter_mut().for_each(|(end, number, _)| *end = f64::from(*number));
        fleet.devices.iter_mut().for_each(|device| device.last_end = Some(device.episodes.into()));
        number_episodes(snapshot, fleet)?;
    }
    sets.sort_by(|a, b| a.0.total_cmp(&b.0));
    let count = (sets.len() / FEWEST_EPISODES).clamp(1, MOST_STRETCHES).min(sets.len());
    let stretch = |index: usize| {
        let sets = &sets[index * sets.len() / count..(index + 1) * sets.len() / count];
        CoveragePeriod {
            until: sets[sets.len() - 1].0,
            episodes: sets.len(),
            held: sets.iter().filter(|set| set.2).count(),
        }
    };
    Ok((0..count).map(stretch).collect())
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
