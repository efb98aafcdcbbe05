//! Detects a time column whose name or unit states another zone than the one in which it would be read.

use crate::settings::input::InputSettings;
use crate::table::header::{Ambiguity, Header};
use crate::time::zone::zone_in;

/// Asks if the header names a zone while `input.zone` is unset, or names UTC while it is set to another zone.
pub fn detect(header: &Header, time: &[String], settings: &InputSettings) -> Option<Ambiguity> {
    match &settings.zone {
        _ if header.utc_offset(time).is_some() => None,
        Some(_) => denied_zone(header, time, settings),
        None => unset_zone(header, time),
    }
}

/// An abbreviation such as CET is often written all year round, so it cannot be taken as a fixed offset.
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
