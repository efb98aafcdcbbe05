//! Time zones: their names in settings and headers, and the instants that a local time can mean.

use arrow_array::timezone::Tz;
use chrono::{DateTime, MappedLocalTime, Offset, TimeZone};

use super::spelling::{abbreviates_a_zone, stated_offset};
use undrift_core::error::{Error, Result};

/// The part of a header that names a zone other than UTC.
pub fn zone_in(text: &str) -> Option<&str> {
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
        && stated_offset(line).map_or_else(|| zone_in(line).is_some(), |stated| stated.seconds != 0)
}

pub fn parse(name: &str) -> Result<Tz> {
    name.parse().map_err(|_| {
        Error::usage(format!(
            "the setting `input.zone` is `{name}`, which is no time zone. Write it like Europe/Berlin or +02:00."
        ))
    })
}

/// The stamps at which the zone's local time is `wall`, the earlier first. `ticks` is the stamps' count per second.
pub fn instants(zone: &Tz, wall: i64, ticks: i64) -> MappedLocalTime<i64> {
    let Some(shown) = DateTime::from_timestamp(wall.div_euclid(ticks), 0) else { return MappedLocalTime::None };
    zone.offset_from_local_datetime(&shown.naive_utc())
        .map(|offset| wall.saturating_sub(ticks * i64::from(offset.fix().local_minus_utc())))
}
