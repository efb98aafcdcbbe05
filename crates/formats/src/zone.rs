//! Times that name no zone, where the user has. When the clocks change, an hour comes twice or never.

use std::collections::BTreeMap;

use arrow::array::timezone::Tz;
use arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use chrono::{DateTime, MappedLocalTime, Offset, TimeZone};
use serde::{Deserialize, Serialize};

use crate::header::{Ambiguity, Header};
use crate::rejects::RejectReason;
use crate::settings::input::InputSettings;
use crate::time::Clock;
use crate::time::spelling::{abbreviates_a_zone, stated_offset};
use undrift_core::error::{Error, Result};

/// Half of the clocks' usual change.
const COARSE_SECONDS: i64 = 1800;

/// Before the columns' names are made alike, which loses their offsets.
pub fn read_offsets(header: &mut Header) {
    for column in &mut header.columns {
        let texts = [Some(&column.name), header.units.get(&column.name)];
        column.utc_offset = texts.into_iter().flatten().find_map(|text| Some(stated_offset(text)?.seconds));
    }
}

/// Moves the stamps of those `times` that name no zone, which were read as if in UTC, from this offset to UTC.
pub fn from_offset(stamps: Int64Array, times: &ArrayRef, clock: &Clock, seconds: i64) -> Result<Int64Array> {
    if clock.is_numeric() || matches!(times.data_type(), DataType::Timestamp(_, Some(_))) {
        return Ok(stamps);
    }
    let texts = cast(times, &DataType::Utf8)?;
    let shift = |(stamp, text): (Option<i64>, Option<&str>)| {
        let is_local = times.data_type().is_temporal() || clock.is_local(text?.trim());
        stamp?.checked_sub(if is_local { seconds * clock.ticks_per_second() } else { 0 })
    };
    Ok(stamps.iter().zip(texts.as_string::<i32>()).map(shift).collect())
}

/// Where the time's name or unit speaks of a zone that would not be the one in force.
pub fn doubt(header: &Header, time: &[String], settings: &InputSettings) -> Option<Ambiguity> {
    match &settings.zone {
        _ if header.utc_offset(time).is_some() => None,
        Some(_) => denied_zone(header, time, settings),
        None => unset_zone(header, time),
    }
}

/// The words of a header that name a zone other than UTC.
fn zone_in(text: &str) -> Option<&str> {
    let words = || text.split([' ', ',', ';', '\t', '"', '(', ')', '[', ']']);
    let is_named = |word: &&str| {
        word.contains('/') && word.parse::<Tz>().is_ok()
            || ["UTC+", "UTC-", "GMT+", "GMT-"].iter().any(|start| word.starts_with(start))
    };
    // In lower case, some abbreviations are words.
    let is_short = |word: &&str| {
        abbreviates_a_zone(&word.to_uppercase()) && !["est", "Est", "west", "West", "ist", "Ist"].contains(word)
    };
    let season = ["Standard Time", "Daylight Time", "Summer Time"].into_iter().find(|season| text.contains(season));
    words().find(is_named).or_else(|| words().flat_map(|word| word.split(['_', ':', '='])).find(is_short)).or(season)
}

/// Whether a line such as `Time zone: UTC-05:00` names a zone other than UTC.
pub fn is_stated_in(line: &str) -> bool {
    line.to_lowercase().contains("zone")
        && (stated_offset(line).is_some_and(|stated| stated.seconds != 0)
            || stated_offset(line).is_none() && zone_in(line).is_some())
}

/// An abbreviation is written for the whole year as often as for its own season, so it is no offset.
fn unset_zone(header: &Header, time: &[String]) -> Option<Ambiguity> {
    let mut own = time.iter().filter(|name| header.column(name).is_some_and(|column| !column.mostly.is_numeric()));
    own.find_map(|name| {
        let texts = [Some(name), header.units.get(name)];
        let zone = texts.into_iter().flatten().find_map(|text| zone_in(text))?;
        let question = format!(
            "{}: column `{name}` says that it is in {zone}. Set input.zone to a name such as Europe/Berlin if its clock changes in summer, or else to an offset such as +01:00.",
            header.name
        );
        Some(Ambiguity::new(if zone.contains('/') { format!("input.zone={zone}") } else { String::new() }, question))
    })
}

fn denied_zone(header: &Header, time: &[String], settings: &InputSettings) -> Option<Ambiguity> {
    let is_utc =
        |text: &str| text.split([' ', '(', ')', '[', ']', '_', '/']).any(|word| word.eq_ignore_ascii_case("utc"));
    let zone = settings.zone.as_ref().filter(|zone| !zone.is_empty() && !is_utc(zone) && *zone != "+00:00")?;
    let says_utc = |name: &&String| is_utc(name) || header.units.get(*name).is_some_and(|unit| is_utc(unit));
    let name = time.iter().filter(|name| header.column(name).is_some()).find(says_utc)?;
    let question = format!(
        "{}: column `{name}` says that it is in UTC, but the settings or the model say {zone}. Set input.zone=UTC.",
        header.name
    );
    Some(Ambiguity::new("input.zone=UTC", question))
}

pub fn parse(name: &str) -> Result<Tz> {
    name.parse().map_err(|_| {
        Error::usage(format!(
            "the setting `input.zone` is `{name}`, which is no time zone. Write it like Europe/Berlin or +02:00."
        ))
    })
}

/// The stamps at which the zone's clocks show `wall`, the earlier first.
pub fn instants(zone: &Tz, wall: i64, ticks: i64) -> MappedLocalTime<i64> {
    let Some(shown) = DateTime::from_timestamp(wall.div_euclid(ticks), 0) else { return MappedLocalTime::None };
    zone.offset_from_local_datetime(&shown.naive_utc())
        .map(|offset| wall.saturating_sub(ticks * i64::from(offset.fix().local_minus_utc())))
}

/// Each device's last stamp and its last step, which tell the two passes through an hour apart.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LastSteps {
    devices: BTreeMap<String, (i64, i64)>,
    /// The same for each tag of a device.
    tags: BTreeMap<String, BTreeMap<String, (i64, i64)>>,
    /// Where the rows' order is the time: the number of each device's first row.
    first: i64,
}

/// Copies the name only when it is new.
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

    /// `stamps` are those of `times`, read as if in UTC. A row whose time cannot be placed gets a flaw.
    pub fn localise(
        &mut self,
        stamps: Int64Array,
        times: &ArrayRef,
        (devices, tags): (&ArrayRef, Option<&ArrayRef>),
        clock: &Clock,
        flaws: &mut BTreeMap<usize, RejectReason>,
    ) -> Result<Int64Array> {
        let is_zoned = matches!(times.data_type(), DataType::Timestamp(_, Some(_)));
        let Some(zone) = clock.zone.as_ref().filter(|_| !is_zoned && !clock.is_numeric()) else { return Ok(stamps) };
        let (texts, devices) = (cast(times, &DataType::Utf8)?, devices.as_string::<i32>());
        let mut place = |row: usize, wall: i64| {
            let (text, device) = (texts.as_string::<i32>().value(row).trim(), devices.value(row));
            let is_local = times.data_type().is_temporal() || clock.is_local(text);
            let tag = tags.map(|tags| tags.as_string::<i32>().value(row));
            // Tags share their times, so where those are far apart, only a tag's own last one tells the next.
            let last = self.devices.get(device).copied();
            let is_coarse = last.is_some_and(|(_, step)| step.abs() >= COARSE_SECONDS * clock.ticks_per_second());
            let last = tag.filter(|_| is_coarse).and_then(|tag| self.tags.get(device)?.get(tag).copied()).or(last);
            let found = match if is_local {
                instants(zone, wall, clock.ticks_per_second())
            } else {
                MappedLocalTime::Single(wall)
            } {
                MappedLocalTime::Single(stamp) => Ok(stamp),
                MappedLocalTime::None => Err("the time does not exist in input.zone, where the clocks skipped it"),
                MappedLocalTime::Ambiguous(first, second) => {
                    let is_next = |stamp: &i64| {
                        last.is_some_and(|(last, step)| {
                            stamp.abs_diff(last.saturating_add(step)) < first.abs_diff(second) / 2
                        })
                    };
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
                Err(kind) => {
                    _ = flaws.entry(row).or_insert(RejectReason { kind: kind.to_owned(), value: Some(text.to_owned()) })
                }
            }
            found.ok()
        };
        Ok((0..stamps.len()).map(|row| stamps.is_valid(row).then(|| place(row, stamps.value(row))).flatten()).collect())
    }
}
