//! Converts local times to UTC. When the clocks change, an hour is skipped or comes twice.

use std::collections::BTreeMap;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, Int64Array};
use arrow_schema::DataType;
use chrono::MappedLocalTime;
use serde::{Deserialize, Serialize};

use super::Clock;
use super::zone::instants;
use crate::table::cells::strings;
use crate::table::rejects::{RejectReason, rejection_of};
use undrift_core::error::Result;

/// Half of the hour by which clocks usually change.
const COARSE_SECONDS: i64 = 1800;

/// Moves the stamps of those `times` that name no zone, which were read as if in UTC, from this offset to UTC.
pub fn from_offset(stamps: Int64Array, times: &ArrayRef, clock: &Clock, seconds: i64) -> Result<Int64Array> {
    if clock.is_numeric() || matches!(times.data_type(), DataType::Timestamp(_, Some(_))) {
        return Ok(stamps);
    }
    let shift = |(stamp, text): (Option<i64>, Option<&str>)| {
        let is_local = times.data_type().is_temporal() || clock.is_local(text?.trim());
        stamp?.checked_sub(if is_local { seconds * clock.ticks_per_second() } else { 0 })
    };
    Ok(stamps.iter().zip(&strings(times)?).map(shift).collect())
}

/// Each device's last stamp and its last step, which tell the two passes through an hour apart.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LastSteps {
    devices: BTreeMap<String, (i64, i64)>,
    /// The same for each tag of each device, in long form.
    tags: BTreeMap<String, BTreeMap<String, (i64, i64)>>,
    /// Where the rows' order is the time: the number of each device's first row.
    first: i64,
}

/// Updates an entry, which starts as `first`. The name is copied only when it is new.
fn change<Value>(all: &mut BTreeMap<String, Value>, name: &str, first: Value, change: impl FnOnce(&mut Value)) {
    match all.get_mut(name) {
        Some(value) => change(value),
        None => change(all.entry(name.to_owned()).or_insert(first)),
    }
}

impl LastSteps {
    pub fn counting_from(first: u64) -> Self {
        Self { first: first as i64, ..Self::default() }
    }

    /// Numbers each device's rows.
    pub fn count(&mut self, devices: &ArrayRef) -> Int64Array {
        let number = |device: Option<&str>| match self.devices.get_mut(device.unwrap_or("")) {
            Some((last, _)) => {
                *last += 1;
                *last
            }
            None => self.devices.entry(device.unwrap_or("").to_owned()).or_insert((self.first, 1)).0,
        };
        Int64Array::from_iter_values(devices.as_string::<i32>().iter().map(number))
    }

    /// Moves `stamps`, which are `times` read as if in UTC, from the clock's zone to UTC. A time that the zone skips is
    /// rejected, and so is one that comes twice unless the previous step predicts which pass it is in.
    pub fn localise(
        &mut self,
        stamps: Int64Array,
        times: &ArrayRef,
        devices: &ArrayRef,
        tags: Option<&ArrayRef>,
        clock: &Clock,
        reasons: &mut BTreeMap<usize, RejectReason>,
    ) -> Result<Int64Array> {
        let is_zoned = matches!(times.data_type(), DataType::Timestamp(_, Some(_)));
        let Some(zone) = &clock.zone else { return Ok(stamps) };
        if is_zoned || clock.is_numeric() {
            return Ok(stamps);
        }
        let texts = strings(times)?;
        let devices = devices.as_string::<i32>();
        let mut place = |row: usize, wall: i64| {
            let (text, device) = (texts.value(row).trim(), devices.value(row));
            let is_local = times.data_type().is_temporal() || clock.is_local(text);
            let tag = tags.map(|tags| tags.as_string::<i32>().value(row));
            // Tags repeat one another's times. With long steps, only a tag's own last time predicts its next.
            let last = self.devices.get(device).copied();
            let is_coarse = last.is_some_and(|(_, step)| step.abs() >= COARSE_SECONDS * clock.ticks_per_second());
            let of_tag = || self.tags.get(device)?.get(tag?).copied();
            let last = if is_coarse { of_tag().or(last) } else { last };
            let ticks = clock.ticks_per_second();
            let candidates = if is_local { instants(zone, wall, ticks) } else { MappedLocalTime::Single(wall) };
            let found = match candidates {
                MappedLocalTime::Single(stamp) => Ok(stamp),
                MappedLocalTime::None => Err("the time does not exist in input.zone, where the clocks skipped it"),
                MappedLocalTime::Ambiguous(first, second) => {
                    let expected = last.map(|(last, step)| last.saturating_add(step));
                    let is_next =
                        |stamp: &i64| expected.is_some_and(|at| stamp.abs_diff(at) < first.abs_diff(second) / 2);
                    [first, second].into_iter().find(is_next).ok_or(
                        "the time comes twice in input.zone, and its device's last rows do not tell which this is",
                    )
                }
            };
            match found {
                Ok(stamp) => {
                    let go_on = |(last, step): &mut (i64, i64)| {
                        (*last, *step) = (stamp, if stamp == *last { *step } else { stamp.saturating_sub(*last) });
                    };
                    change(&mut self.devices, device, (stamp, 0), go_on);
                    if let Some(tag) = tag {
                        change(&mut self.tags, device, BTreeMap::new(), |own| change(own, tag, (stamp, 0), go_on));
                    }
                }
                Err(kind) => _ = reasons.entry(row).or_insert(rejection_of(kind, text)),
            }
            found.ok()
        };
        Ok((0..stamps.len()).map(|row| stamps.is_valid(row).then(|| place(row, stamps.value(row))).flatten()).collect())
    }
}
