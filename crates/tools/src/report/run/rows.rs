//! Reads the `corrected` and `corrections` tables into each device's counts and [trace](super::trace).

use arrow_array::Array;
use arrow_array::cast::AsArray;

use super::fleet::FleetStatus;
use super::history::Axis;
use super::tables::scan;
use super::trace::CorrectionChange;
use undrift_core::calibration::{Calibration, Status};
use undrift_core::error::Result;
use undrift_engine::checkpoint::snapshot::Snapshot;
use undrift_formats::table::cells::floats;
use undrift_formats::write::tables::OutputTable;

/// A device that no other table had gets its charts from `give_detail`, if it is among the first `most_devices`.
pub fn read_corrected(
    snapshot: &Snapshot,
    fleet: &mut FleetStatus,
    most_devices: usize,
    give_detail: impl Fn(&mut FleetStatus, usize),
) -> Result<()> {
    let columns = Vec::from_iter(snapshot.metadata.channels.iter().map(|channel| channel.column.as_str()));
    scan(snapshot.files(OutputTable::Corrected), &["device", "time", "status"], &columns, |rows| {
        let (names, times, statuses) = (rows.texts("device")?, rows.times("time")?, rows.texts("status")?);
        let values = columns.iter().map(|name| floats(rows.column(name)?)).collect::<Result<Vec<_>>>()?;
        let mut last = None;
        for row in 0..rows.count() {
            let name = names.value(row);
            let known = fleet.devices.len();
            // The CSV writer puts an apostrophe before a name that a spreadsheet would take for a formula.
            let place = last.filter(|(last, _)| *last == name).map(|(_, place)| place).or_else(|| {
                let bare = name.strip_prefix('\'').filter(|bare| !fleet.knows(name) && fleet.knows(bare));
                fleet.place(bare.unwrap_or(name))
            });
            let Some(place) = place else { continue };
            last = Some((name, place));
            if place == known && place < most_devices {
                give_detail(fleet, place);
            }
            let device = &mut fleet.devices[place];
            let is_late = statuses.value(row) == Status::Late.name();
            if !is_late && let Some(detail) = &mut device.detail {
                detail.trace.offer(times[row], device.rows, || values.iter().map(|column| column[row]).collect());
            }
            (device.rows, device.late) = (device.rows + 1, device.late + u64::from(is_late));
            for (sensor, column) in device.sensors.iter_mut().zip(&values) {
                if column[row].is_nan() { sensor.missing += 1 } else { sensor.last_value_row = device.rows }
            }
        }
        Ok(())
    })?;
    if fleet.axis != Axis::Episode {
        for detail in fleet.devices.iter_mut().filter_map(|device| device.detail.as_mut()) {
            detail.trace.samples.sort_by(|a, b| a.time.total_cmp(&b.time));
        }
    }
    Ok(())
}

pub fn read_corrections(snapshot: &Snapshot, fleet: &mut FleetStatus) -> Result<()> {
    let numbers = ["from_row", "gain", "offset"];
    scan(snapshot.files(OutputTable::Corrections), &["device", "channel", "valid_from", "weights"], &numbers, |rows| {
        let (names, channels, times) = (rows.texts("device")?, rows.texts("channel")?, rows.times("valid_from")?);
        let [from_rows, gains, offsets] = rows.numbers(numbers)?;
        let lists = rows.column("weights")?.as_list_opt::<i32>();
        for row in 0..rows.count() {
            let Some((place, channel)) = fleet.place(names.value(row)).zip(fleet.channel(channels.value(row))) else {
                continue;
            };
            let weights =
                lists.filter(|lists| lists.is_valid(row)).map(|lists| floats(&lists.value(row))).transpose()?;
            let device = &mut fleet.devices[place];
            let calibration = Calibration { gain: gains[row], offset: offsets[row] };
            device.sensors[channel].is_corrected = calibration != Calibration::EXACT || weights.is_some();
            if let Some(detail) = &mut device.detail {
                let change = CorrectionChange { channel, calibration, weights: weights.map(|all| all.to_vec()) };
                detail.trace.change(fleet.axis, times[row], from_rows[row] as u64, change);
            }
        }
        Ok(())
    })
}
