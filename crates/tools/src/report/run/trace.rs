//! Evenly spaced rows of `corrected`, and the readings behind them, which `corrections` gives back.

use arrow::array::{Array, AsArray};

use super::fleet::{Axis, FleetStatus};
use super::tables::scan;
use undrift_core::calibration::{Calibration, Status};
use undrift_core::error::Result;
use undrift_core::numeric::{Matrix, Vector};
use undrift_engine::checkpoint::snapshot::Snapshot;
use undrift_engine::metadata::ChannelMetadata;
use undrift_formats::floats;
use undrift_formats::write::tables::OutputTable;

pub struct TraceSample {
    pub time: f64,
    pub row: u64,
    pub corrected: Vec<f64>,
    /// What came into force since the sample before, in order.
    changes: Vec<CorrectionChange>,
    /// It shares its time with a change, and may lie on either side of that.
    is_doubtful: bool,
}

#[derive(Clone)]
struct CorrectionChange {
    channel: usize,
    calibration: Calibration,
    weights: Option<Vec<f64>>,
}

pub struct Trace {
    samples: Vec<TraceSample>,
    pub stride: u64,
    most: usize,
}

impl Trace {
    pub fn new(most: usize) -> Self {
        Self { samples: Vec::new(), stride: 1, most }
    }

    fn offer(&mut self, time: f64, row: u64, values: impl FnOnce() -> Vec<f64>) {
        if row.is_multiple_of(self.stride) {
            self.samples.push(TraceSample { time, row, corrected: values(), changes: Vec::new(), is_doubtful: false });
        }
        if self.samples.len() > self.most {
            self.stride *= 2;
            self.samples.retain(|sample| sample.row.is_multiple_of(self.stride));
        }
    }

    /// By time where that is possible, since a stream's oldest files may have been moved away.
    fn change(&mut self, axis: Axis, (time, row): (f64, u64), change: CorrectionChange) {
        let first = self
            .samples
            .partition_point(|sample| if axis == Axis::Episode { sample.row < row } else { sample.time < time });
        let tied = self.samples[first..].iter_mut().take_while(|sample| axis != Axis::Episode && sample.time == time);
        tied.for_each(|sample| sample.is_doubtful |= sample.row < row);
        if let Some(sample) = self.samples.get_mut(first) {
            sample.changes.retain(|earlier| earlier.channel != change.channel);
            sample.changes.push(change);
        }
    }

    /// Each sample with its readings.
    pub fn with_readings(&self, channels: &[ChannelMetadata]) -> Vec<(&TraceSample, Vec<f64>)> {
        let (mut in_force, mut rows) = (vec![None; channels.len()], Vec::new());
        for sample in &self.samples {
            sample.changes.iter().for_each(|change| in_force[change.channel] = Some(change));
            rows.extend((!sample.is_doubtful).then(|| (sample, readings(&sample.corrected, &in_force, channels))));
        }
        rows
    }
}

/// Solves `corrected = (weights · readings − offset) / gain`.
fn readings(corrected: &[f64], in_force: &[Option<&CorrectionChange>], channels: &[ChannelMetadata]) -> Vec<f64> {
    let weights = |place: usize| in_force[place].and_then(|change| change.weights.as_deref());
    // A channel that is mixed with a missing one was left as it is.
    let is_whole =
        |weights: &[f64]| weights.iter().zip(corrected).all(|(weight, value)| *weight == 0.0 || !value.is_nan());
    let undone = |place: usize| match in_force[place].filter(|_| weights(place).is_none_or(is_whole)) {
        Some(CorrectionChange { calibration, .. }) => corrected[place] * calibration.gain + calibration.offset,
        None => corrected[place],
    };
    let mut values = Vec::from_iter((0..corrected.len()).map(undone));
    if in_force.iter().flatten().any(|change| change.weights.is_some()) {
        let entry = |row: usize, column: usize| match weights(row)
            .filter(|weights| is_whole(weights) && !corrected[row].is_nan())
        {
            Some(weights) => weights.get(column).copied().unwrap_or(0.0),
            None => f64::from(row == column),
        };
        let known =
            Vector::from_iterator(values.len(), values.iter().map(|value| if value.is_nan() { 0.0 } else { *value }));
        let solved = Matrix::from_fn(values.len(), values.len(), entry).lu().solve(&known);
        for (place, value) in values.iter_mut().enumerate().filter(|(_, value)| !value.is_nan()) {
            *value = solved.as_ref().map_or(f64::NAN, |solved| solved[place]);
        }
    }
    for ((value, channel), corrected) in values.iter_mut().zip(channels).zip(corrected) {
        if let Some([low, high]) = channel.angle.filter(|_| value != corrected) {
            *value = low + (*value - low).rem_euclid(high - low);
        }
    }
    values
}

/// `admit` may give a device that no other table knows its detail.
pub fn read_rows(snapshot: &Snapshot, fleet: &mut FleetStatus, admit: impl Fn(&mut FleetStatus, usize)) -> Result<()> {
    let columns = Vec::from_iter(snapshot.basis.channels.iter().map(|channel| channel.column.as_str()));
    scan(snapshot.files(OutputTable::Corrected), &["device", "time", "status"], &columns, |rows| {
        let (names, times, statuses) = (rows.texts("device")?, rows.times("time")?, rows.texts("status")?);
        let values = columns.iter().map(|name| floats(rows.column(name)?)).collect::<Result<Vec<_>>>()?;
        let mut last = None;
        for row in 0..rows.count() {
            let (name, known) = (names.value(row), fleet.devices.len());
            // CSV has an apostrophe before what a spreadsheet would compute.
            let place = last.filter(|(last, _)| *last == name).map(|(_, place)| place).or_else(|| {
                fleet.place(
                    name.strip_prefix('\'').filter(|bare| !fleet.knows(name) && fleet.knows(bare)).unwrap_or(name),
                )
            });
            let Some(place) = place else { continue };
            last = Some((name, place));
            (place == known).then(|| admit(fleet, place));
            let (device, is_late) = (&mut fleet.devices[place], statuses.value(row) == Status::Late.name());
            if let Some(detail) = device.detail.as_mut().filter(|_| !is_late) {
                detail.trace.offer(times[row], device.rows, || values.iter().map(|column| column[row]).collect());
            }
            (device.rows, device.late) = (device.rows + 1, device.late + u64::from(is_late));
            for (sensor, column) in device.sensors.iter_mut().zip(&values) {
                if column[row].is_nan() { sensor.missing += 1 } else { sensor.heard_until = device.rows }
            }
        }
        Ok(())
    })?;
    let is_timed = fleet.axis != Axis::Episode;
    for detail in fleet.devices.iter_mut().filter_map(|device| device.detail.as_mut()).filter(|_| is_timed) {
        detail.trace.samples.sort_by(|a, b| a.time.total_cmp(&b.time));
    }
    Ok(())
}

pub fn read_corrections(snapshot: &Snapshot, fleet: &mut FleetStatus) -> Result<()> {
    let numbers = ["from_row", "gain", "offset"];
    scan(snapshot.files(OutputTable::Corrections), &["device", "channel", "valid_from", "weights"], &numbers, |rows| {
        let (names, channels, times) = (rows.texts("device")?, rows.texts("channel")?, rows.times("valid_from")?);
        let ([from_rows, gains, offsets], lists) =
            (rows.numbers(numbers)?, rows.column("weights")?.as_list_opt::<i32>());
        for row in 0..rows.count() {
            let Some((place, channel)) = fleet.place(names.value(row)).zip(fleet.channel(channels.value(row))) else {
                continue;
            };
            let weights =
                lists.filter(|lists| lists.is_valid(row)).map(|lists| floats(&lists.value(row))).transpose()?;
            let (device, calibration) =
                (&mut fleet.devices[place], Calibration { gain: gains[row], offset: offsets[row] });
            device.sensors[channel].is_corrected = calibration != Calibration::EXACT || weights.is_some();
            if let Some(detail) = &mut device.detail {
                let change =
                    CorrectionChange { channel, calibration, weights: weights.map(|weights| weights.to_vec()) };
                detail.trace.change(fleet.axis, (times[row], from_rows[row] as u64), change);
            }
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mixed_readings_come_back_unless_one_of_them_is_missing() {
        let channel = serde_json::json!({"name": "", "column": "", "mean": 0, "sigma": 1, "tolerance": 1, "estimated": true, "corrects": true});
        let channels = vec![serde_json::from_value::<ChannelMetadata>(channel).unwrap(); 3];
        let change = |channel, gain, offset, weights| CorrectionChange {
            channel,
            calibration: Calibration { gain, offset },
            weights,
        };
        let (mixed, plain) = (change(0, 2.0, 1.0, Some(vec![1.0, 0.5, 0.0])), change(1, 0.5, -1.0, None));
        let in_force = [Some(&mixed), Some(&plain), None];
        // The readings 4, 6 and 9 are corrected to (4 + 3 − 1) / 2, (6 + 1) / 0.5 and 9.
        assert_eq!(readings(&[3.0, 14.0, 9.0], &in_force, &channels), [4.0, 6.0, 9.0]);
        let partial = readings(&[4.0, f64::NAN, 9.0], &in_force, &channels);
        assert_eq!((partial[0], partial[1].is_nan(), partial[2]), (4.0, true, 9.0));
    }
}
