//! Questions about an input whose every row reads well, but whose whole may mean something else.

mod half_days;
pub mod hidden_numbers;
mod overlap;
pub mod series;
mod timeline;

use crate::columns::Columns;
use crate::context::IoContext;
use crate::header::Ambiguity;
use crate::read::InputTable;
use crate::settings::input::InputSettings;
use timeline::Timeline;
use undrift_core::error::Result;

/// A missing key shows in any file, so only so many are searched for one.
const MOST_SEARCHED_FILES: usize = 8;

/// The first reason to think that sorting by time would shuffle rows that do not belong together.
/// The `settings` have all that was found out, and the `connector`'s only what was asked for.
pub fn about_order(
    tables: &[InputTable],
    columns: &Columns,
    settings: &InputSettings,
    connector: &IoContext,
) -> Result<Option<Ambiguity>> {
    if settings.trust_times || columns.roles.time.is_empty() {
        return Ok(None);
    }
    if let Some(doubt) = overlap::doubt(tables, columns, settings)? {
        return Ok(Some(doubt));
    }
    if let Some(doubt) = half_days::doubt(tables, columns, settings)? {
        return Ok(Some(doubt));
    }
    for (number, table) in tables.iter().enumerate() {
        let timeline = Timeline::scan(table, columns, None)?;
        let mut doubt = timeline.zone_doubt(table, columns);
        // Rows are expected to share times in a long table that is read as it is.
        if doubt.is_none() && number < MOST_SEARCHED_FILES && connector.input.tag.as_deref() != Some("") {
            doubt = series::doubt(table, columns, settings, &connector.names, &timeline)?;
        }
        if let Some(doubt) = doubt.or_else(|| timeline.restart(columns)) {
            return Ok(Some(doubt));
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
        if let Some(doubt) = timeline.zone_doubt(table, columns).or_else(|| timeline.restart(columns)) {
            return Ok(Some(doubt));
        }
    }
    Ok(None)
}
