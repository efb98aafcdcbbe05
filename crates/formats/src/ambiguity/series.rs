//! Detects a wide table with several series that would be read as one, since the column that names them has no role.

use std::hash::{Hash, Hasher};

use arrow_array::{Array, StringArray};
use rustc_hash::{FxHashMap, FxHashSet, FxHasher};

use super::parallel::{SeriesPoint, runs_in_parallel};
use super::timeline::{Timeline, Zones, opening_rows};
use crate::read::InputTable;
use crate::read::chunk::Projection;
use crate::settings::input::InputSettings;
use crate::table::cells::strings;
use crate::table::columns::{Columns, learn_column};
use crate::table::header::{Ambiguity, Column, value_type_of};
use crate::table::normalise::keys;
use crate::time::Clock;
use crate::time::parts::{fraction_digits, has_time_word};
use crate::time::spelling::is_date_or_time;
use crate::values::text::{number, words};
use undrift_core::error::Result;

const DEVICE_WORDS: &str = "device machine asset unit serial turbine vehicle station site location node equipment";
/// A smaller sample is not judged.
const FEWEST_ROWS: usize = 8;
/// The sample has at most this many times the rows of the file's opening.
const MOST_OPENINGS: usize = 4;

pub fn may_name_a_device(column: &str) -> bool {
    names_a_machine(column) || words(column).last().is_some_and(|word| word == "id")
}

/// Whether the name is like `asset` or `device_id`, and unlike `product_id`.
fn names_a_machine(column: &str) -> bool {
    let last = words(column).into_iter().rfind(|word| word != "id");
    last.is_some_and(|word| DEVICE_WORDS.split(' ').any(|known| known == word))
}

/// A sampled row, with hashes in place of its texts.
#[derive(Clone, PartialEq, Eq, Hash)]
struct SeriesRow {
    /// The device and the episode.
    series: u64,
    stamp: i64,
    /// The cell of each column that might be a key.
    labels: Vec<u64>,
    values: u64,
    /// The bits of its first measurement.
    value: u64,
}

/// The rows of a file that fall within the times of its opening, in the file's order and without exact repeats.
#[derive(Default)]
struct SeriesSample {
    rows: Vec<SeriesRow>,
    positions: Vec<u64>,
    /// Which of the columns that might be keys hold dates or times of day.
    holds_times: Vec<bool>,
}

fn hash<'a>(cells: impl IntoIterator<Item = &'a StringArray>, row: usize) -> u64 {
    let mut hasher = FxHasher::default();
    for column in cells {
        column.is_valid(row).then(|| column.value(row)).hash(&mut hasher);
    }
    hasher.finish()
}

/// The columns that hold numbers with decimals, or else whole ones.
fn measurements<'a>(table: &'a InputTable, columns: &Columns) -> Vec<&'a Column> {
    let is_number = |column: &&Column| column.mostly.is_numeric() && columns.place(&column.name).is_some();
    let numbers = table.header.columns.iter().filter(is_number);
    let (real, whole): (Vec<_>, _) = numbers.partition(|column| column.mostly.is_floating());
    if real.is_empty() { whole } else { real }
}

impl SeriesSample {
    fn read(table: &InputTable, columns: &Columns, labels: &[&Column], timeline: &Timeline) -> Result<Self> {
        let mut sample = Self { holds_times: vec![false; labels.len()], ..Self::default() };
        let Some(span) = &timeline.opening else { return Ok(sample) };
        let numbers = measurements(table, columns);
        let mut seen = FxHashSet::default();
        let mut taken = 0;
        for chunk in table.read(|_| Projection::AsWritten, opening_rows(table))? {
            let chunk = chunk?;
            let keys = keys(&chunk.batch, &table.header, columns)?;
            let within = |row: &usize| keys.stamps.is_valid(*row) && span.contains(&keys.stamps.value(*row));
            let rows = Vec::from_iter((0..chunk.batch.num_rows()).filter(within));
            if rows.is_empty() && !timeline.returns {
                break;
            }
            let Some(&first) = rows.first() else { continue };
            let text_of = |column: &Column| strings(&chunk.batch[column.name.as_str()]);
            let series = [strings(&keys.devices)?, strings(&keys.episodes)?];
            let labels = labels.iter().map(|column| text_of(column)).collect::<Result<Vec<_>>>()?;
            let values = numbers.iter().map(|column| text_of(column)).collect::<Result<Vec<_>>>()?;
            let measured = |row: usize| number(values.first()?.value(row), numbers.first()?.decimal_comma);
            for (holds_times, cells) in sample.holds_times.iter_mut().zip(&labels) {
                *holds_times |= is_date_or_time(cells.value(first));
            }
            taken += rows.len();
            for at in rows {
                let row = SeriesRow {
                    series: hash(&series, at),
                    stamp: keys.stamps.value(at),
                    labels: labels.iter().map(|cells| hash([cells], at)).collect(),
                    values: hash(&values, at),
                    value: measured(at).unwrap_or(f64::NAN).to_bits(),
                };
                if seen.insert(row.clone()) {
                    sample.rows.push(row);
                    sample.positions.push(chunk.origin.position(at));
                }
            }
            if taken >= timeline.rows_in_opening.min(MOST_OPENINGS * opening_rows(table)) {
                break;
            }
        }
        Ok(sample)
    }

    /// The positions of the rows that return, with other values, to a time that their series had left. An hour that
    /// comes twice when clocks go back does not count, since [`Timeline`] reports that.
    fn revisits(&self, clock: &Clock) -> Vec<u64> {
        let mut zones = Zones::new(clock);
        let to_seconds = clock.to_seconds();
        let mut latest = FxHashMap::default();
        let mut values = FxHashMap::default();
        let mut positions = Vec::new();
        for (row, &position) in self.rows.iter().zip(&self.positions) {
            let has_left = latest.insert(row.series, row.stamp) != Some(row.stamp);
            if *values.entry((row.series, row.stamp)).or_insert(row.values) != row.values
                && has_left
                && (clock.is_numeric() || zones.showing_twice(to_seconds(row.stamp)).is_none())
            {
                positions.push(position);
            }
        }
        positions
    }
}

/// Statistics of the rows in time order, after each series is split into parts by one column's labels.
struct LabelSplit {
    /// The mean number of parts of a series, and of rows of a part.
    parts: f64,
    rows_per_part: f64,
    /// The rows that still share their time with the one before in their part.
    ties: usize,
    /// The rows whose label differs from that of the row before in their series.
    changes: usize,
    /// Whether the parts of some series are regular and run at the same time.
    is_regular: bool,
}

impl LabelSplit {
    fn new(sorted: &[&SeriesRow], label: usize, columns: &Columns) -> Self {
        let to_seconds = columns.clock.to_seconds();
        let mut series = FxHashMap::<u64, FxHashMap<u64, Vec<SeriesPoint>>>::default();
        for row in sorted {
            let point = SeriesPoint { seconds: to_seconds(row.stamp), value: f64::from_bits(row.value) };
            series.entry(row.series).or_default().entry(row.labels[label]).or_default().push(point);
        }
        let parts = Vec::from_iter(series.values().flat_map(FxHashMap::values));
        let neighbours = parts.iter().flat_map(|points| points.windows(2));
        let changes =
            |pair: &&[&SeriesRow]| pair[0].series == pair[1].series && pair[0].labels[label] != pair[1].labels[label];
        Self {
            parts: parts.len() as f64 / series.len() as f64,
            rows_per_part: sorted.len() as f64 / parts.len() as f64,
            ties: neighbours.filter(|pair| pair[0].seconds == pair[1].seconds).count(),
            changes: sorted.windows(2).filter(changes).count(),
            is_regular: series.values().any(runs_in_parallel),
        }
    }
}

/// The columns without a role that could tell rows apart.
fn labels<'a>(table: &'a InputTable, columns: &Columns, settings: &InputSettings, taken: &[String]) -> Vec<&'a Column> {
    let is_free = |name: &str| {
        columns.place(name).is_some()
            && name != learn_column(settings)
            && !name.starts_with("undrift:")
            && !settings.named_columns().chain(taken.iter().map(String::as_str)).any(|named| named == name)
    };
    let is_label = |column: &&Column| {
        let plain = value_type_of(&column.mostly);
        plain.is_string() || plain.is_integer()
    };
    table.header.columns.iter().filter(is_label).filter(|column| is_free(&column.name)).collect()
}

/// Rows that share a time, with no column to tell them apart, come from a coarse clock and raise no question.
pub fn detect(
    table: &InputTable,
    columns: &Columns,
    settings: &InputSettings,
    taken: &[String],
    timeline: &Timeline,
) -> Result<Option<Ambiguity>> {
    let Columns { roles, clock, .. } = columns;
    let labels = labels(table, columns, settings, taken);
    let lacks_device = roles.device.is_none();
    let is_measured = |column: &&Column| {
        column.mostly.is_numeric() && columns.place(&column.name).is_some() && !may_name_a_device(&column.name)
    };
    let may_be_tags = table.header.columns.iter().filter(is_measured).count() < 2;
    let is_one_device = settings.device.as_deref() == Some("");
    if is_one_device && !may_be_tags || timeline.is_strictly_ordered() && labels.is_empty() {
        return Ok(None);
    }
    let sample = SeriesSample::read(table, columns, &labels, timeline)?;
    let mut sorted = Vec::from_iter(&sample.rows);
    if sorted.len() < FEWEST_ROWS {
        return Ok(None);
    }
    sorted.sort_by_key(|row| (row.series, row.stamp));
    let group_sizes =
        Vec::from_iter(sorted.chunk_by(|a, b| (a.series, a.stamp) == (b.series, b.stamp)).map(<[_]>::len));
    let ties = sorted.len() - group_sizes.len();
    let has_many_ties = 3 * ties >= sorted.len();
    let largest_group = group_sizes.iter().copied().max().unwrap_or(0) as f64;
    let (file, time) = (&table.header.name, &roles.time);
    let mut order = Vec::from_iter(0..labels.len());
    order.sort_by_key(|&label| !may_name_a_device(&labels[label].name));
    for label in order {
        let Column { name, mostly, .. } = labels[label];
        let split = LabelSplit::new(&sorted, label, columns);
        let breaks_ties = has_many_ties && 10 * split.ties <= ties;
        if sample.holds_times[label] || has_time_word(&words(name)) || fraction_digits(name).is_some() {
            if breaks_ties {
                let question = format!(
                    "{file}: many rows share their `{time}`, and `{name}` seems to hold a finer time. Name it with --time, alone or after `{time}` and a comma; if the times are right as they are, set input.trust_times=true."
                );
                return Ok(Some(Ambiguity::new("", question)));
            }
            continue;
        }
        // Whole numbers may be a channel, which tells rows apart by chance, or a cycle such as the hour.
        let is_named = may_name_a_device(name);
        let is_name = is_named || !mostly.is_integer();
        let interleaves = split.rows_per_part >= 3.0 && 3 * split.changes >= sorted.len();
        let is_key = breaks_ties && (is_name || split.parts <= 2.0 * largest_group)
            || is_name && (lacks_device && !is_one_device && names_a_machine(name) || split.is_regular);
        if !interleaves || !is_key {
            continue;
        }
        let runs = sample.rows.chunk_by(|a, b| a.labels[label] == b.labels[label]).count();
        let may_be_episode = clock.is_numeric() && roles.episode.is_none() && !is_named && 3 * runs <= sorted.len();
        let setting = match () {
            () if may_be_episode => format!("input.episode={name}"),
            () if lacks_device && (is_named || !may_be_tags) => format!("input.device={name}"),
            () if may_be_tags => format!("input.tag={name}"),
            () => String::new(),
        };
        let question = format!(
            "{file}: `{name}` splits the rows into several series that run side by side, and they would be read as one. If it names the machine or the trip, give it to --device or --episode; if it says what was measured, set input.tag, and input.value for the values' column; if they are one series, set input.trust_times=true."
        );
        return Ok(Some(Ambiguity::new(setting, question)));
    }
    let revisits = sample.revisits(clock);
    if is_one_device || revisits.len() < FEWEST_ROWS || !timeline.is_mostly_ordered() {
        return Ok(None);
    }
    let question = format!(
        "{file}:{}: from here `{time}` goes through earlier times again, with other values, so sorting by it would shuffle the rows. If they are of several machines or trips, name their column with --device or --episode; if the clock was set back, give --time '' to take the rows in their order; if they are right as they are, set input.trust_times=true.",
        revisits[0]
    );
    Ok(Some(Ambiguity::new("input.time=", question)))
}
