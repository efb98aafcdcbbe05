//! How each device's times follow one another in a file: whether an hour comes twice, or a counter starts again.

use std::ops::RangeInclusive;

use arrow_array::cast::AsArray;
use arrow_array::timezone::Tz;
use arrow_array::{Array, ArrayRef};
use arrow_schema::DataType;
use chrono::MappedLocalTime;
use rustc_hash::FxHashMap;

use crate::read::{InputTable, SCAN_ROWS};
use crate::table::cells::strings;
use crate::table::columns::Columns;
use crate::table::episode_id::{EpisodeId, EpisodeIds};
use crate::table::header::{Ambiguity, Header};
use crate::table::normalise::keys;
use crate::time::{Clock, zone};
use undrift_core::error::Result;

/// A file's opening has at most so many rows, and about so many cells.
const OPENING_ROWS: usize = 8192;
const OPENING_CELLS: usize = 1 << 18;
const HALF_HOUR: f64 = 1800.0;
/// One zone for each date and hour at which clocks are put back.
const ZONES: &str = "Europe/Berlin Europe/London Europe/Helsinki America/New_York Australia/Sydney Pacific/Auckland \
    America/Santiago America/Sao_Paulo Africa/Cairo Asia/Jerusalem";

const SET_ZONE: &str = "input.zone";
/// In loose spelling.
const ZONE_COLUMNS: &str = "tz tzcd timezone zeitzone utcoffset tzoffset gmtoffset";

#[derive(Default)]
pub struct Timeline {
    /// Counts of the steps from a device's row to its next, by their sign.
    rising: StepCounts,
    falling: StepCounts,
    tied: StepCounts,
    /// The place where a numeric time first fell below a tenth of its previous value.
    restart: Option<String>,
    /// The range of the stamps in the file's first rows, which are called its opening.
    pub opening: Option<RangeInclusive<i64>>,
    /// How many rows of the whole file are in that range.
    pub rows_in_opening: usize,
    /// Whether a device left that range and came back to it later in the file.
    pub returns: bool,
    /// Whether some times name no zone.
    is_local: bool,
}

#[derive(Default)]
struct StepCounts {
    count: usize,
    /// Those that tie or turn round within an hour that some zone's clocks show twice, and the first of them.
    in_repeated_hour: usize,
    first: Option<RepeatedHour>,
}

struct RepeatedHour {
    place: String,
    zone: &'static str,
}

struct LatestTime {
    episode: Option<EpisodeId>,
    stamp: i64,
    /// The last step that was not zero, in seconds.
    step: f64,
}

/// Finds a zone in which a local time comes twice. Results are cached for each half hour.
pub struct Zones {
    set: Option<Tz>,
    known: FxHashMap<i64, Option<&'static str>>,
}

impl Zones {
    pub fn new(clock: &Clock) -> Self {
        Self { set: clock.zone, known: FxHashMap::default() }
    }

    /// The zone's name, or [`SET_ZONE`] if it is the one in the settings.
    pub fn showing_twice(&mut self, seconds: f64) -> Option<&'static str> {
        let is_twice = |zone: Tz| matches!(zone::instants(&zone, seconds as i64, 1), MappedLocalTime::Ambiguous(..));
        let search = || match self.set {
            Some(zone) if is_twice(zone) => Some(SET_ZONE),
            _ => ZONES.split(' ').find(|name| name.parse().is_ok_and(is_twice)),
        };
        *self.known.entry((seconds / HALF_HOUR).floor() as i64).or_insert_with(search)
    }
}

pub fn opening_rows(table: &InputTable) -> usize {
    (OPENING_CELLS / table.header.columns.len().max(1)).min(OPENING_ROWS)
}

/// Judges by the first time that is not null.
fn lacks_a_zone(times: &ArrayRef, clock: &Clock) -> Result<bool> {
    if times.data_type().is_temporal() {
        return Ok(matches!(times.data_type(), DataType::Timestamp(_, None)));
    }
    let Some(row) = (0..times.len()).find(|&row| times.is_valid(row)) else { return Ok(false) };
    Ok(clock.is_local(strings(&times.slice(row, 1))?.value(0).trim()))
}

impl Timeline {
    pub fn scan(table: &InputTable, columns: &Columns, tag: Option<&String>) -> Result<Self> {
        let Columns { roles, clock, .. } = columns;
        // A count may start again in each episode, so its steps count only within one.
        let episode = if clock.is_numeric() { roles.episode.as_ref() } else { None };
        let names = Vec::from_iter(roles.device.iter().chain(episode).chain(tag).chain(&clock.parts));
        let may_be_local = !clock.is_numeric() && table.header.utc_offset(&clock.parts).is_none();
        let to_seconds = clock.to_seconds();
        let mut timeline = Self::default();
        let mut devices = FxHashMap::<String, LatestTime>::default();
        let mut zones = Zones::new(clock);
        let mut key = String::new();
        for chunk in table.skim(&names, SCAN_ROWS)? {
            let chunk = chunk?;
            let keys = keys(&chunk.batch, &table.header, columns)?;
            let episodes = episode.map(|_| EpisodeIds::new(&keys.episodes)).transpose()?;
            let is_local = may_be_local && keys.times.as_ref().map_or(Ok(false), |times| lacks_a_zone(times, clock))?;
            timeline.is_local |= is_local;
            let tags = tag.and_then(|tag| chunk.batch.column_by_name(tag)).map(|tags| strings(tags)).transpose()?;
            if timeline.opening.is_none() {
                let first = || keys.stamps.iter().take(opening_rows(table)).flatten();
                timeline.opening = first().min().zip(first().max()).map(|(from, until)| from..=until);
            }
            let is_in_opening = |stamp: i64| timeline.opening.as_ref().is_some_and(|span| span.contains(&stamp));
            timeline.rows_in_opening += keys.stamps.iter().flatten().filter(|&stamp| is_in_opening(stamp)).count();
            for (row, (device, stamp)) in keys.devices.as_string::<i32>().iter().zip(&keys.stamps).enumerate() {
                let Some((mut device, stamp)) = device.zip(stamp) else { continue };
                if let Some(tags) = &tags {
                    key.clear();
                    key.extend([device, "\0", tags.value(row)]);
                    device = &key;
                }
                let is_same_episode = |latest: &&mut LatestTime| {
                    episodes.as_ref().zip(latest.episode.as_ref()).is_none_or(|(ids, id)| ids.is(row, id))
                };
                let Some(latest) = devices.get_mut(device).filter(is_same_episode) else {
                    let episode = episodes.as_ref().map(|ids| ids.get(row));
                    devices.insert(device.to_owned(), LatestTime { episode, stamp, step: 0.0 });
                    continue;
                };
                let place = || format!("{}:{}", table.header.name, chunk.origin.position(row));
                let before = to_seconds(latest.stamp);
                let now = to_seconds(stamp);
                let step = now - before;
                timeline.returns |= is_in_opening(stamp) && !is_in_opening(latest.stamp);
                if clock.is_numeric() && (0.0..before / 10.0).contains(&now) {
                    timeline.restart.get_or_insert_with(place);
                }
                let steps = match stamp.cmp(&latest.stamp) {
                    std::cmp::Ordering::Greater => &mut timeline.rising,
                    std::cmp::Ordering::Less => &mut timeline.falling,
                    std::cmp::Ordering::Equal => &mut timeline.tied,
                };
                steps.count += 1;
                // The clocks go back by an hour less one step. A row that is merely late goes back by little.
                let turns = step * latest.step < 0.0 && step.abs() + 2.0 * latest.step.abs() >= HALF_HOUR;
                // With a zone, earlier rows tell which pass a row is in, unless sorting has merged the passes.
                let is_unclear = match clock.zone {
                    Some(_) => step == 0.0 && latest.step.abs() < HALF_HOUR,
                    None => step == 0.0 || turns && step.abs() < 2.0 * HALF_HOUR,
                };
                if is_local
                    && is_unclear
                    && let Some(zone) = zones.showing_twice(now)
                    && zones.showing_twice(before) == Some(zone)
                    && (zone == SET_ZONE) == clock.zone.is_some()
                {
                    steps.in_repeated_hour += 1;
                    steps.first.get_or_insert_with(|| RepeatedHour { place: place(), zone });
                }
                latest.stamp = stamp;
                if step != 0.0 {
                    latest.step = step;
                }
            }
        }
        Ok(timeline)
    }

    /// The steps against the file's main direction. `None` if it has none, as when its rows are shuffled.
    fn exceptions(&self) -> Option<&StepCounts> {
        let pairs = [(&self.rising, &self.falling), (&self.falling, &self.rising)];
        pairs.into_iter().find(|(most, others)| most.count > 5 * others.count).map(|(_, others)| others)
    }

    pub fn is_mostly_ordered(&self) -> bool {
        self.exceptions().is_some()
    }

    /// Whether no device has two rows at one time.
    pub fn is_strictly_ordered(&self) -> bool {
        self.tied.count == 0 && self.rising.count.min(self.falling.count) == 0
    }

    pub fn zone_ambiguity(&self, table: &InputTable, columns: &Columns) -> Option<Ambiguity> {
        self.zone_elsewhere(&table.header, columns).or_else(|| self.repeated_hour(columns))
    }

    /// A line above the header, or a column, may name the zone that the times lack.
    fn zone_elsewhere(&self, header: &Header, columns: &Columns) -> Option<Ambiguity> {
        if !self.is_local || columns.clock.zone.is_some() {
            return None;
        }
        let column = || Some(format!("the column `{}`", header.find(ZONE_COLUMNS.split(' '))?.name));
        let place = header.line_about_zone.as_ref().map(|line| format!("the line `{line}`")).or_else(column)?;
        let question = format!(
            "{}: the times in `{}` name no zone, but {place} does. Set input.zone to it, as Europe/Berlin, +01:00 or UTC.",
            header.name, columns.roles.time
        );
        Some(Ambiguity::new("", question))
    }

    /// Asks about an hour that comes twice. In hourly or sorted rows, it shows only as tied times.
    fn repeated_hour(&self, columns: &Columns) -> Option<Ambiguity> {
        let tied = (2 * self.tied.in_repeated_hour > self.tied.count).then_some(&self.tied);
        let RepeatedHour { place, zone } =
            self.exceptions().into_iter().chain(tied).find_map(|steps| steps.first.as_ref())?;
        if *zone == SET_ZONE {
            let question = format!(
                "{place}: the rows have been sorted by local time, so the two passes through the hour that comes twice cannot be told apart. Export them as they were logged, or in UTC; or set input.trust_times=true to put both in the first."
            );
            return Some(Ambiguity::new("", question));
        }
        let question = format!(
            "{place}: in `{}` an hour comes twice, as when the clocks go back in {zone}, but the times name no zone. Set input.zone to theirs, or to UTC if they are right as they are.",
            columns.roles.time
        );
        Some(Ambiguity::new(format!("input.zone={zone}"), question))
    }

    pub fn restart(&self, columns: &Columns) -> Option<Ambiguity> {
        if self.rising.count <= 5 * self.falling.count {
            return None;
        }
        let question = format!(
            "{}: `{}` starts again here, as a counter does that wraps or is reset, so sorting by it would shuffle the rows. Give --time '' to take them in their order, or name the trip's column with --episode; if they are merely out of order, set input.trust_times=true.",
            self.restart.as_ref()?,
            columns.roles.time
        );
        Some(Ambiguity::new("input.time=", question))
    }
}
