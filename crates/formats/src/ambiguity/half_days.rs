//! Detects a twelve-hour clock that has lost its AM and PM. It gives mornings and afternoons the same stamps, so
//! sorting by time would interleave their rows.

use arrow_array::cast::AsArray;
use rustc_hash::FxHashMap;

use crate::read::InputTable;
use crate::settings::input::InputSettings;
use crate::table::columns::Columns;
use crate::table::header::Ambiguity;
use crate::table::normalise::keys;
use undrift_core::error::Result;

/// At most this many rows are read. For most inputs, the first chunk has an hour above 12, which ends the search.
const MOST_ROWS: usize = 1 << 18;
const CHUNK_ROWS: usize = 4096;
const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;
/// The hours that such a clock shows, as bits: 0 to 11, or 1 to 12.
const DIALS: [u32; 2] = [0xfff, 0xfff << 1];

/// The hours that occur, as bits, and counts of the steps from a device's row to its next.
#[derive(Default)]
struct HalfDaySteps {
    hours: u32,
    forward: usize,
    /// Steps to the same stamp.
    tied: usize,
    /// Steps back by more than ten hours, within one date.
    wrapped: usize,
    /// The place of the first tied or wrapped step.
    first: Option<String>,
}

impl HalfDaySteps {
    fn fits_a_dial(&self) -> bool {
        DIALS.iter().any(|dial| self.hours & !dial == 0)
    }

    /// As logged, the time goes back at one o'clock. If sorted, all twelve hours occur and each stamp comes twice.
    fn suggest_half_days(&self) -> bool {
        let is_as_logged = self.wrapped > 0 && self.forward > 5 * self.wrapped;
        let is_sorted =
            DIALS.contains(&self.hours) && (self.forward / 2..=self.forward + self.forward / 8).contains(&self.tied);
        is_as_logged || is_sorted
    }
}

/// A user who gives `input.time_format` has said what the hours mean.
pub fn detect(tables: &[InputTable], columns: &Columns, settings: &InputSettings) -> Result<Option<Ambiguity>> {
    let clock = &columns.clock;
    if clock.is_numeric() || settings.time_format.is_some() || settings.time_unit.is_some() {
        return Ok(None);
    }
    let names = Vec::from_iter(columns.roles.device.iter().chain(&clock.parts));
    let mut latest = FxHashMap::<String, i64>::default();
    let mut steps = HalfDaySteps::default();
    let mut rows = 0;
    'tables: for table in tables {
        for chunk in table.skim(&names, CHUNK_ROWS)? {
            let chunk = chunk?;
            let keys = keys(&chunk.batch, &table.header, columns)?;
            for (row, (device, stamp)) in keys.devices.as_string::<i32>().iter().zip(&keys.stamps).enumerate() {
                let Some((device, stamp)) = device.zip(stamp) else { continue };
                let seconds = stamp.div_euclid(clock.ticks_per_second());
                steps.hours |= 1 << (seconds.rem_euclid(DAY) / HOUR);
                let Some(last) = latest.get_mut(device).map(|last| std::mem::replace(last, stamp)) else {
                    latest.insert(device.to_owned(), stamp);
                    continue;
                };
                let before = last.div_euclid(clock.ticks_per_second());
                let wraps = before - seconds > 10 * HOUR && before.div_euclid(DAY) == seconds.div_euclid(DAY);
                steps.forward += usize::from(stamp > last);
                steps.tied += usize::from(stamp == last);
                steps.wrapped += usize::from(wraps);
                if wraps || stamp == last {
                    steps.first.get_or_insert_with(|| format!("{}:{}", table.header.name, chunk.origin.position(row)));
                }
            }
            rows += chunk.batch.num_rows();
            if !steps.fits_a_dial() {
                return Ok(None);
            }
            if rows >= MOST_ROWS {
                break 'tables;
            }
        }
    }
    let Some(place) = &steps.first else { return Ok(None) };
    if !steps.suggest_half_days() {
        return Ok(None);
    }
    let question = format!(
        "{place}: `{}` seems to be a twelve-hour clock without AM and PM: it has no hour after 12, and a device goes through the same times twice, so mornings and afternoons cannot be told apart. Export the times with 24 hours, or with AM and PM; if they are right as they are, set input.trust_times=true.",
        columns.roles.time
    );
    Ok(Some(Ambiguity::new("", question)))
}
