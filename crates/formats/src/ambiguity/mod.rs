//! Detects inputs whose rows can all be read, but which as a whole may mean something else. The user is then asked.

mod half_days;
pub mod hidden_numbers;
mod overlap;
pub mod parallel;
pub mod series;
pub mod stated_zone;
mod timeline;

use crate::context::IoContext;
use crate::read::InputTable;
use crate::settings::input::InputSettings;
use crate::table::columns::Columns;
use crate::table::header::Ambiguity;
use timeline::Timeline;
use undrift_core::error::Result;

/// A missing device or episode column shows in any file, so only this many are searched.
const MOST_SEARCHED_FILES: usize = 8;

/// The first sign that sorting by time would interleave rows that do not belong together. `settings` include what has
/// been detected, while those in `io` are only what the user gave.
pub fn about_order(
    tables: &[InputTable],
    columns: &Columns,
    settings: &InputSettings,
    io: &IoContext,
) -> Result<Option<Ambiguity>> {
    if settings.trust_times || columns.roles.time.is_empty() {
        return Ok(None);
    }
    if let Some(ambiguity) = overlap::detect(tables, columns, settings)? {
        return Ok(Some(ambiguity));
    }
    if let Some(ambiguity) = half_days::detect(tables, columns, settings)? {
        return Ok(Some(ambiguity));
    }
    for (number, table) in tables.iter().enumerate() {
        let timeline = Timeline::scan(table, columns, None)?;
        let mut ambiguity = timeline.zone_ambiguity(table, columns);
        // Rows are expected to share times in a long table that is read as it is.
        if ambiguity.is_none() && number < MOST_SEARCHED_FILES && io.input.tag.as_deref() != Some("") {
            ambiguity = series::detect(table, columns, settings, &io.names, &timeline)?;
        }
        if let Some(ambiguity) = ambiguity.or_else(|| timeline.restart(columns)) {
            return Ok(Some(ambiguity));
        }
    }
    Ok(None)
}

/// The same for a long table, in which each tag of a device has its own times.
pub fn about_readings(tables: &[InputTable], columns: &Columns, settings: &InputSettings) -> Result<Option<Ambiguity>> {
    if settings.trust_times || columns.roles.time.is_empty() {
        return Ok(None);
    }
    for table in tables {
        let timeline = Timeline::scan(table, columns, settings.tag.as_ref())?;
        if let Some(ambiguity) = timeline.zone_ambiguity(table, columns).or_else(|| timeline.restart(columns)) {
            return Ok(Some(ambiguity));
        }
    }
    Ok(None)
}
