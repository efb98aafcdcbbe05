//! One pass over a long table's files, for its tags, their kinds, their qualities and their pace.

use std::collections::{BTreeMap, HashMap};

use arrow::array::AsArray;
use arrow::datatypes::DataType;

use super::pivot::{MOST_HOLD, USUAL_HOLD};
use super::readings::{Readings, Said, View};
use crate::error::{Error, Result};
use crate::io::columns::{DEVICE, stamps};
use crate::io::header::{Column, Doubt};
use crate::io::read::{MOST_COLUMNS, Table, Wish};
use crate::io::rejects::MOST_KINDS;
use crate::io::settings::{Marker, Span};
use crate::io::text_values::loose;
use crate::numeric::{quantile, stable_hash};
use crate::text::listed;

const SCAN_ROWS: usize = 65_536;
const SAMPLED: usize = 512;
/// The lengths that a grid is rounded up to, in seconds, times a power of ten below the first.
const ROUND: [f64; 16] =
    [1.0, 2.0, 5.0, 10.0, 15.0, 20.0, 30.0, 60.0, 120.0, 300.0, 600.0, 900.0, 1800.0, 3600.0, 21_600.0, 86_400.0];

#[derive(Default)]
struct Tag {
    name: String,
    numbers: u64,
    words: u64,
    /// The qualities that its values had; the empty one stands for none.
    qualities: Vec<String>,
    /// Of the first device that has it: the last time, and the first steps.
    first: Option<(String, f64)>,
    steps: Vec<f64>,
}

#[derive(Default)]
pub struct Survey {
    tags: Vec<Tag>,
    qualities: BTreeMap<String, u64>,
    /// The tags at some instants of some devices, chosen by their hash.
    instants: BTreeMap<u64, Vec<usize>>,
}

fn rounded(seconds: f64) -> f64 {
    let scale = 10f64.powf(-seconds.log10().floor().min(0.0));
    ROUND.into_iter().find(|round| *round >= 0.95 * seconds * scale).map_or(seconds.round(), |round| round / scale)
}

impl Survey {
    /// Tags that differ from one another only in case or spacing keep their names.
    pub fn of(tables: &[Table], readings: &mut Readings) -> Result<Self> {
        let mut spellings = std::mem::take(&mut readings.spellings);
        let mut survey = Self::as_written(tables, readings)?;
        let mut alike = HashMap::<String, Vec<&str>>::new();
        survey.tags.iter().for_each(|tag| alike.entry(loose(&tag.name)).or_default().push(&tag.name));
        alike.into_values().filter(|names| names.len() > 1).flatten().for_each(|name| spellings.learn(name));
        survey.tags.iter_mut().for_each(|tag| tag.name = spellings.of(&tag.name).to_owned());
        readings.spellings = spellings;
        Ok(survey)
    }

    fn as_written(tables: &[Table], readings: &Readings) -> Result<Self> {
        let (mut survey, mut places, mut paces) =
            (Self::default(), HashMap::<String, usize>::new(), Default::default());
        let seconds = readings.columns.clock.to_seconds();
        for table in tables {
            for chunk in table.read(|_| Wish::AsWritten, SCAN_ROWS)? {
                let (batch, _) = readings.take(chunk?, &table.header, (&mut Default::default(), &mut paces))?;
                let (view, devices) = (View::new(&batch), batch.column(DEVICE).as_string::<i32>());
                for (row, &stamp) in stamps(&batch).iter().enumerate() {
                    let name = view.channels.value(row);
                    let place = places.get(name).copied().unwrap_or(survey.tags.len());
                    if place == MOST_COLUMNS {
                        return Err(Error::failure(format!(
                            "{} has too many tags: the limit is {MOST_COLUMNS}. If they name the device too, split them with input.tag_pattern, such as {{device}}.{{channel}}.",
                            table.header.name
                        )));
                    }
                    if place == survey.tags.len() {
                        places.insert(name.to_owned(), place);
                        survey.tags.push(Tag { name: name.to_owned(), ..Tag::default() });
                    }
                    survey.add_value(place, &view.value(row, readings), view.quality(row).unwrap_or(""));
                    survey.add_time(place, devices.value(row), seconds(stamp));
                }
            }
        }
        Ok(survey)
    }

    fn add_value(&mut self, place: usize, said: &Said<'_>, quality: &str) {
        let tag = &mut self.tags[place];
        match said {
            Said::Number(_) => tag.numbers += 1,
            Said::Word(_) => tag.words += 1,
            Said::Nothing(_) | Said::Bad(_) => return,
        }
        if tag.qualities.len() < MOST_KINDS && tag.qualities.iter().all(|known| known != quality) {
            tag.qualities.push(quality.to_owned());
        }
        if let Some(count) = self.qualities.get_mut(quality) {
            *count += 1;
        } else if !quality.is_empty() && self.qualities.len() < MOST_KINDS {
            self.qualities.insert(quality.to_owned(), 1);
        }
    }

    fn add_time(&mut self, place: usize, device: &str, seconds: f64) {
        let tag = &mut self.tags[place];
        let (first, last) = tag.first.get_or_insert_with(|| (device.to_owned(), seconds));
        if first == device && *last != seconds && tag.steps.len() < SAMPLED {
            tag.steps.push((seconds - std::mem::replace(last, seconds)).abs());
        }
        let rank = stable_hash(device.as_bytes(), seconds.to_bits());
        if self.instants.len() < SAMPLED || self.instants.last_key_value().is_some_and(|(last, _)| rank <= *last) {
            let tags = self.instants.entry(rank).or_default();
            tags.extend((!tags.contains(&place)).then_some(place));
            if self.instants.len() > SAMPLED {
                self.instants.pop_last();
            }
        }
    }

    /// Where no quality is a usual good one, a code that nearly all values have must be it.
    pub fn settle_good(&self, readings: &mut Readings, notes: &mut Vec<String>) -> Option<Doubt> {
        let (commonest, count) = self.qualities.iter().max_by_key(|(_, count)| **count)?;
        if !readings.settings.good.is_empty() || self.qualities.keys().any(|quality| readings.is_good(quality)) {
            return None;
        }
        let (column, all) =
            (readings.settings.quality.clone().unwrap_or_default(), self.qualities.values().sum::<u64>());
        readings.settings.good = vec![Marker::Word(commonest.clone())];
        if 10 * count >= 8 * all && !commonest.to_lowercase().starts_with("bad") {
            notes.push(format!(
                "Nearly all values have `{column}` {commonest}, so that is taken for good; input.good says otherwise."
            ));
            return None;
        }
        let qualities = listed(&Vec::from_iter(self.qualities.keys()));
        Some(Doubt::new(
            format!("input.good={commonest}"),
            format!(
                "column `{column}` holds {qualities}. Say which are good with input.good, or set input.quality to ''."
            ),
        ))
    }

    /// Sets the grid and the staleness, unless the user has set the grid. Tags that mostly share their
    /// times need none; others get the usual step of the middle one. A slow tag is held for two of its steps.
    pub fn settle_grid(&self, readings: &mut Readings, notes: &mut Vec<String>) {
        let span = |seconds: f64| {
            if readings.columns.clock.is_numeric() { Span::Number(seconds) } else { Span::Text(format!("{seconds}s")) }
        };
        let mut steps = Vec::from_iter(self.tags.iter().filter_map(|tag| quantile(&mut tag.steps.clone(), 0.5)));
        let [step, slowest] = [0.5, 1.0].map(|share| quantile(&mut steps, share).map_or(0.0, rounded));
        let count = |least: usize| self.instants.values().map(Vec::len).filter(|&tags| tags >= least).sum::<usize>();
        let (is_sparse, settings) =
            (steps.len() > 1 && 2 * count(2.max(steps.len().min(16) / 4)) < count(1), &mut readings.settings);
        if settings.grid.is_some() {
            return;
        }
        settings.grid = Some(if is_sparse { span(step) } else { Span::Number(0.0) });
        notes.extend(is_sparse.then(|| {
            format!(
                "The tags do not share their times, so they are aligned to a grid of {}; input.grid sets another.",
                span(step)
            )
        }));
        if slowest > step && settings.stale.is_none() {
            let stale =
                settings.stale.insert(span(rounded((2.0 * slowest).clamp(USUAL_HOLD * step, 0.1 * MOST_HOLD * step))));
            notes.push(format!("A value is held for {stale} at most; input.stale sets another limit."));
        }
    }

    /// A column for each tag that has had a good value, or is `needed`; and the names of the others.
    pub fn columns(&self, readings: &Readings, needed: &[String]) -> (Vec<Column>, Vec<&str>) {
        let is_heard = |tag: &&Tag| {
            needed.contains(&tag.name)
                || tag.qualities.iter().any(|quality| quality.is_empty() || readings.is_good(quality))
        };
        let (heard, silent): (Vec<&Tag>, Vec<&Tag>) = self.tags.iter().partition(is_heard);
        let column = |tag: &Tag| {
            Column::new(&tag.name, if tag.words > tag.numbers { DataType::Utf8 } else { DataType::Float64 })
        };
        (heard.into_iter().map(column).collect(), silent.into_iter().map(|tag| tag.name.as_str()).collect())
    }
}
