//! Finds a column without a role that splits the rows into regular series, which run at the same time.
//! Such a column names machines or tags, and their rows must not be read as one log.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use rustc_hash::FxHashMap;

use crate::header::Column;
use crate::text_values::loose;
use undrift_core::error::Result;
use undrift_core::numeric::quantile;

/// The sample: so many columns; so many logs, each of one device, episode and tag; and of each log, the first rows
/// of so many series.
const MOST_COLUMNS: usize = 16;
const MOST_LOGS: usize = 16;
const MOST_SERIES: usize = 64;
const MOST_POINTS: usize = 256;
/// Two steps are alike if they differ by at most this share.
const JITTER: f64 = 0.25;
/// A series is regular if this share of its steps are alike, and at least so many.
const REGULAR_SHARE: f64 = 0.7;
const FEWEST_STEPS: usize = 3;

#[derive(Clone, Copy)]
pub struct SeriesPoint {
    pub seconds: f64,
    pub value: f64,
}

/// A log's first points, by what the column says in their rows.
type PointsByLabel = FxHashMap<String, Vec<SeriesPoint>>;

pub struct SeriesDetector {
    /// Each column's name, and how it splits each log.
    columns: Vec<(String, Vec<PointsByLabel>)>,
    logs: FxHashMap<String, usize>,
}

fn is_label(column: &Column) -> bool {
    let plain = if let DataType::Dictionary(_, values) = &column.mostly { values } else { &column.mostly };
    plain.is_string() || plain.is_integer() && loose(&column.name).ends_with("id")
}

fn are_alike(step: f64, other: f64) -> bool {
    step > 0.0 && (step - other).abs() <= JITTER * other
}

fn mean_change<'a>(pairs: impl Iterator<Item = [&'a SeriesPoint; 2]>) -> f64 {
    let changes = pairs.map(|[from, to]| (to.value - from.value).abs()).filter(|change| change.is_finite());
    let (sum, count) = changes.fold((0.0, 0.0), |(sum, count), change| (sum + change, count + 1.0));
    sum / count
}

/// Whether at least two series, with half of the points, keep their pace while others' rows come between their own.
/// A state that comes and goes does not. A label that cycles through one regular log, such as the weekday, does;
/// so such a log must also have values that jump from series to series.
pub fn runs_in_parallel<Label>(split: &FxHashMap<Label, Vec<SeriesPoint>>) -> bool {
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

impl SeriesDetector {
    /// For those of the columns without a role that may be labels.
    pub fn new<'a>(free: impl Iterator<Item = &'a Column>) -> Self {
        let labels = free.filter(|column| is_label(column)).take(MOST_COLUMNS);
        let columns = labels.map(|column| (column.name.clone(), vec![PointsByLabel::default(); MOST_LOGS])).collect();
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
                    points.push(SeriesPoint { seconds, value: value(row).unwrap_or(f64::NAN) });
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
