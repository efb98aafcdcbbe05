//! Finds a column without a role that splits the rows into regular series, which run at the same time.
//! Such a column names machines or tags, and their rows must not be read as one log.

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use rustc_hash::FxHashMap;

use crate::error::Result;
use crate::io::columns::Columns;
use crate::io::header::{Column, Doubt, Header};
use crate::io::normalise::keys;
use crate::io::read::Table;
use crate::io::settings::InputSettings;
use crate::io::text_values::{loose, number};
use crate::numeric::quantile;

/// The sample: so many columns; so many logs, each of one device, episode and tag; and of each log, the first rows
/// of so many series.
const MOST_COLUMNS: usize = 16;
const MOST_LOGS: usize = 16;
const MOST_SERIES: usize = 64;
const MOST_POINTS: usize = 256;
const SCAN_ROWS: usize = 65_536;
/// A wide table that has a device already is looked at for so many rows.
const ENOUGH_ROWS: usize = 1 << 18;
/// Two steps are alike if they differ by at most this share.
const JITTER: f64 = 0.25;
/// A series is regular if this share of its steps are alike, and at least so many.
const REGULAR_SHARE: f64 = 0.7;
const FEWEST_STEPS: usize = 3;

#[derive(Clone, Copy)]
struct Point {
    seconds: f64,
    value: f64,
}

/// A log's first points, by what the column says in their rows.
type Split = FxHashMap<String, Vec<Point>>;

pub struct Series {
    /// Each column's name, and how it splits each log.
    columns: Vec<(String, Vec<Split>)>,
    logs: FxHashMap<String, usize>,
}

fn is_label(column: &Column) -> bool {
    let plain = if let DataType::Dictionary(_, values) = &column.mostly { values } else { &column.mostly };
    plain.is_string() || plain.is_integer() && loose(&column.name).ends_with("id")
}

fn are_alike(step: f64, other: f64) -> bool {
    step > 0.0 && (step - other).abs() <= JITTER * other
}

fn mean_change<'a>(pairs: impl Iterator<Item = [&'a Point; 2]>) -> f64 {
    let changes = pairs.map(|[from, to]| (to.value - from.value).abs()).filter(|change| change.is_finite());
    let (sum, count) = changes.fold((0.0, 0.0), |(sum, count), change| (sum + change, count + 1.0));
    sum / count
}

/// Whether at least two series, with half of the points, keep their pace while others' rows come between their own.
/// A state that comes and goes does not. A label that cycles through one regular log, such as the weekday, does;
/// so such a log must also have values that jump from series to series.
fn runs_in_parallel(split: &Split) -> bool {
    let mut all = Vec::from_iter(
        split.values().zip(0usize..).flat_map(|(own, series)| own.iter().zip(std::iter::repeat(series))),
    );
    all.sort_by(|a, b| a.0.seconds.total_cmp(&b.0.seconds));
    let mut ranks = vec![Vec::<usize>::new(); split.len()];
    all.iter().enumerate().for_each(|(rank, &(_, series))| ranks[series].push(rank));
    let step = |from: usize, to: usize| all[to].0.seconds - all[from].0.seconds;
    let keeps_pace = |own: &&Vec<usize>| {
        let crossed = Vec::from_iter(own.windows(3).filter(|three| three[2] > three[1] + 1));
        let even = crossed.iter().filter(|three| are_alike(step(three[1], three[2]), step(three[0], three[1]))).count();
        even >= FEWEST_STEPS && even as f64 >= REGULAR_SHARE * crossed.len() as f64
    };
    let parallel = Vec::from_iter(ranks.iter().filter(keeps_pace).map(Vec::len));
    if parallel.len() < 2 || 2 * parallel.iter().sum::<usize>() < all.len() {
        return false;
    }
    let mut steps = Vec::from_iter((1..all.len()).map(|rank| step(rank - 1, rank)));
    let usual = quantile(&mut steps, 0.5).unwrap_or(0.0);
    let even = steps.iter().filter(|&&step| are_alike(step, usual)).count();
    let across = mean_change(all.windows(2).filter(|two| two[0].1 != two[1].1).map(|two| [two[0].0, two[1].0]));
    let within = mean_change(ranks.iter().flat_map(|own| own.windows(2)).map(|two| [all[two[0]].0, all[two[1]].0]));
    (even as f64) < REGULAR_SHARE * steps.len() as f64 || across > 2.0 * within
}

impl Series {
    /// For those of the columns without a role that may be labels.
    pub fn new<'a>(free: impl Iterator<Item = &'a Column>) -> Self {
        let labels = free.filter(|column| is_label(column)).take(MOST_COLUMNS);
        let columns = labels.map(|column| (column.name.clone(), vec![Split::default(); MOST_LOGS])).collect();
        Self { columns, logs: FxHashMap::default() }
    }

    /// Rows that agree in all `keys` are one log. `column` finds a column by its name in the input.
    pub fn add<'a>(
        &mut self,
        keys: &[&ArrayRef],
        column: impl Fn(&str) -> Option<&'a ArrayRef>,
        seconds: impl Iterator<Item = Option<f64>>,
        value: impl Fn(usize) -> Option<f64>,
    ) -> Result<()> {
        if self.columns.is_empty() {
            return Ok(());
        }
        let texts = |column: &ArrayRef| Ok(cast(column, &DataType::Utf8)?.as_string::<i32>().clone());
        let keys = keys.iter().map(|key| texts(key)).collect::<Result<Vec<_>>>()?;
        let labels = self.columns.iter().map(|(name, _)| column(name).map(texts).transpose());
        let labels = labels.collect::<Result<Vec<_>>>()?;
        let mut key = String::new();
        for (row, seconds) in seconds.enumerate().filter_map(|(row, seconds)| Some((row, seconds?))) {
            key.clear();
            key.extend(keys.iter().filter(|part| part.is_valid(row)).flat_map(|part| [part.value(row), "\0"]));
            if self.logs.len() < MOST_LOGS && !self.logs.contains_key(&key) {
                self.logs.insert(key.clone(), self.logs.len());
            }
            let Some(&log) = self.logs.get(&key) else { continue };
            for ((_, splits), labels) in self.columns.iter_mut().zip(&labels) {
                let Some(labels) = labels.as_ref().filter(|labels| labels.is_valid(row)) else { continue };
                let (split, label) = (&mut splits[log], labels.value(row));
                if split.len() < MOST_SERIES && !split.contains_key(label) {
                    split.insert(label.to_owned(), Vec::new());
                }
                if let Some(points) = split.get_mut(label).filter(|points| points.len() < MOST_POINTS) {
                    points.push(Point { seconds, value: value(row).unwrap_or(f64::NAN) });
                }
            }
        }
        Ok(())
    }

    /// The first column that splits one of the logs.
    pub fn splitting(&self) -> Option<&str> {
        self.columns.iter().find(|(_, splits)| splits.iter().any(runs_in_parallel)).map(|(name, _)| name.as_str())
    }
}

/// For a table that has been taken for wide, though nobody said so.
pub fn doubt(tables: &[Table], all: &Header, columns: &Columns, settings: &InputSettings) -> Result<Option<Doubt>> {
    let is_free = |column: &&Column| {
        columns.place(&column.name).is_some() && settings.named_columns().all(|name| name != column.name)
    };
    let free = Vec::from_iter(all.columns.iter().filter(is_free));
    let numeric = Vec::from_iter(free.iter().filter(|column| column.mostly.is_numeric() && !is_label(column)));
    let may_be_tags = numeric.len() < 2;
    let mut series = Series::new(free.iter().copied());
    let roles = &columns.roles;
    if series.columns.is_empty() || roles.time.is_empty() || !may_be_tags && settings.device.as_deref() == Some("") {
        return Ok(None);
    }
    let value = numeric.iter().find(|column| column.mostly.is_floating()).or(numeric.first());
    let value = value.map_or("", |column| &column.name);
    let labels = series.columns.iter().map(|(name, _)| name);
    let wanted = roles.device.iter().chain(&roles.episode).chain(&columns.clock.parts).chain(labels);
    let wanted = Vec::from_iter(wanted.cloned().chain([value.to_owned()]));
    let mut rows = 0;
    'tables: for table in tables {
        for chunk in table.skim(&wanted, SCAN_ROWS)? {
            let batch = chunk?.batch;
            add_wide(&mut series, &batch, &table.header, columns, value)?;
            rows += batch.num_rows();
            if roles.device.is_some() && rows >= ENOUGH_ROWS {
                break 'tables;
            }
        }
    }
    let Some(name) = series.splitting() else { return Ok(None) };
    let is_device = roles.device.is_none() && !may_be_tags;
    let question = format!(
        "{}: `{name}` splits the rows into regular series that run at the same time. If it names machines, give --device {name}; if it says what was measured, set input.tag={name} and name the values' column with input.value; if the rows are one log, set input.tag to ''.",
        all.name
    );
    Ok(Some(Doubt::new(format!("input.{}={name}", if is_device { "device" } else { "tag" }), question)))
}

fn add_wide(series: &mut Series, batch: &RecordBatch, table: &Header, columns: &Columns, value: &str) -> Result<()> {
    let keys = keys(batch, table, columns)?;
    let values = batch.column_by_name(value).map(|values| cast(values, &DataType::Utf8)).transpose()?;
    let decimal_comma = table.decimal_comma(value);
    let value = |row: usize| {
        let texts = values.as_ref()?.as_string::<i32>();
        texts.is_valid(row).then(|| number(texts.value(row), decimal_comma)).flatten()
    };
    let to_seconds = columns.clock.to_seconds();
    let seconds = keys.stamps.iter().map(|stamp| stamp.map(&to_seconds));
    series.add(&[&keys.devices, &keys.episodes], |name| batch.column_by_name(name), seconds, value)
}
