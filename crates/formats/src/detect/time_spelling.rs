//! Infers what a time column's spelling leaves open: the unit of its numbers, and the order of its dates.

use arrow_array::RecordBatch;

use crate::read::{InputTable, SCAN_ROWS};
use crate::settings::input::InputSettings;
use crate::settings::{DateOrder, TimeUnitSetting};
use crate::table::cells::strings;
use crate::table::header::{Ambiguity, Header};
use crate::time::formatted;
use crate::time::parts::{is_count, joined};
use crate::time::spelling::{EPOCHS, ParsedTime, SECOND};
use crate::values::text::{loose, number, words};
use undrift_core::error::{Error, Result};
use undrift_core::model::roles::TimeKind;

const HALF_DAY: i64 = 12 * 3600 * SECOND;
/// The years 2000 to 2100, in a spreadsheet's days.
const SERIALS: std::ops::Range<f64> = 36_526.0..73_050.0;
const EPOCH_UNITS: [(TimeUnitSetting, &str); 4] = [
    (TimeUnitSetting::EpochS, "seconds"),
    (TimeUnitSetting::EpochMs, "milliseconds"),
    (TimeUnitSetting::EpochUs, "microseconds"),
    (TimeUnitSetting::EpochNs, "nanoseconds"),
];
/// Dates that are written as one number, by its count of digits.
const COMPACT_FORMATS: [(i32, &str); 3] = [(8, "%Y%m%d"), (12, "%Y%m%d%H%M"), (14, "%Y%m%d%H%M%S")];
const FIRST_ROWS: usize = 1000;

pub struct TimeInference<'a> {
    pub tables: &'a [InputTable],
    pub parts: &'a [String],
    pub settings: &'a mut InputSettings,
    pub notes: &'a mut Vec<String>,
}

/// The evidence in a column's dates. Each array has an entry for each of [`DateOrder::ALL`].
#[derive(Default)]
struct DateStats {
    /// The place of the first date that only this order can read, of day first and month first.
    only: [Option<String>; 3],
    valid: [u64; 3],
    /// How often the date changes between rows that this order puts less than half a day apart.
    midnights: [u64; 3],
    /// The first date whose day and month differ, and its place.
    first: Option<(String, ParsedTime)>,
    last: [Option<i64>; 3],
    /// The days from each row to the next, added up.
    total_days: [u64; 3],
}

impl DateStats {
    fn add(&mut self, parsed: ParsedTime, place: impl Fn() -> String) {
        let walls = DateOrder::ALL.map(|order| parsed.wall(order));
        for (order, wall) in walls.iter().enumerate().filter_map(|(order, wall)| Some((order, (*wall)?))) {
            self.valid[order] += 1;
            let crosses = |last: i64| {
                last.abs_diff(wall) < HALF_DAY as u64 && last.div_euclid(2 * HALF_DAY) != wall.div_euclid(2 * HALF_DAY)
            };
            self.midnights[order] += u64::from(self.last[order].is_some_and(crosses));
            self.total_days[order] += self.last[order].map_or(0, |last| last.abs_diff(wall) / (2 * HALF_DAY) as u64);
            if order < 2 && walls[1 - order].is_none() {
                self.only[order].get_or_insert_with(&place);
            }
        }
        self.last = walls;
        if !parsed.is_same_either_way() {
            self.first.get_or_insert_with(|| (place(), parsed));
        }
    }

    fn first_ambiguous(&self) -> Option<&(String, ParsedTime)> {
        if self.valid == [0; 3] { None } else { self.first.as_ref() }
    }

    /// `hint` is what the column's name or unit says.
    fn order(&self, hint: Option<DateOrder>, separator: Option<char>) -> Option<DateOrder> {
        let best = self.valid.iter().max()?;
        let mut fit = Vec::from_iter(DateOrder::ALL.into_iter().filter(|&order| self.valid[order as usize] == *best));
        let crossing = Vec::from_iter(fit.iter().copied().filter(|&order| self.midnights[order as usize] > 0));
        if let Some(hint) = hint.filter(|hint| fit.contains(hint)) {
            return Some(hint);
        }
        fit = if crossing.is_empty() { fit } else { crossing };
        // A two-digit year seldom comes first. It is a rival only with dashes, or if other orders jump further.
        let is_steadier =
            |order: &DateOrder| self.total_days[DateOrder::YearFirst as usize] < self.total_days[*order as usize];
        if let [others @ .., DateOrder::YearFirst] = &fit[..]
            && !others.is_empty()
            && (separator == Some('-') || others.iter().all(is_steadier))
        {
            return None;
        }
        match fit[..] {
            [order] | [order, DateOrder::YearFirst] => Some(order),
            _ => (separator == Some('.')).then_some(DateOrder::DayFirst),
        }
    }
}

/// The order of the dates in a small table, whose cells come with their places. `usual` breaks a tie.
pub fn date_order<'a>(
    cells: impl Iterator<Item = (&'a str, String)>,
    usual: Option<DateOrder>,
) -> Result<Option<DateOrder>> {
    let mut dates = DateStats::default();
    for (text, place) in cells {
        if let Some(parsed) = ParsedTime::read(text).filter(|parsed| !parsed.is_unambiguous()) {
            dates.add(parsed, || format!("{place}: `{text}`"));
        }
    }
    let Some((first, parsed)) = dates.first_ambiguous() else { return Ok(usual) };
    match (dates.order(usual, parsed.separator), &dates.only) {
        (found, [Some(day), Some(month), _]) if found != Some(DateOrder::YearFirst) => Err(Error::failure(format!(
            "{day} has the day first, but {month} has the month first. Write them alike, best as 2026-12-31."
        ))),
        (None, _) => Err(Error::failure(format!(
            "{first} can be read as several dates, and no other row tells which. Write them as 2026-12-31, or set input.date_order."
        ))),
        (found, _) => Ok(found),
    }
}

fn is_epoch(count: f64, unit: TimeUnitSetting) -> bool {
    EPOCHS.contains(&(count * unit.nanoseconds() as f64 / 1e9))
}

fn hinted(header: &Header, parts: &[String]) -> Option<DateOrder> {
    let text =
        loose(&format!("{} {}", parts[0], header.units.get(&parts[0]).map_or("", String::as_str))).replace('.', "");
    let is_spread = parts.len() > 2 && text.starts_with('y');
    let patterns = [
        ("yymmdd", DateOrder::YearFirst),
        ("ddmm", DateOrder::DayFirst),
        ("ttmm", DateOrder::DayFirst),
        ("mmdd", DateOrder::MonthFirst),
    ];
    patterns.into_iter().find(|(pattern, _)| is_spread || text.contains(pattern)).map(|(_, order)| order)
}

fn texts(batch: &RecordBatch, parts: &[String]) -> Result<Vec<Option<String>>> {
    let Some(column) = joined(batch, parts, false)?.and_then(|column| strings(&column).ok()) else {
        return Ok(Vec::new());
    };
    Ok(column.iter().map(|cell| Some(cell?.trim().to_owned())).collect())
}

impl TimeInference<'_> {
    /// Writes what it infers into the settings. `trained` is the kind of time that the model needs, if there is one.
    pub fn settle(mut self, trained: Option<TimeKind>) -> Result<Option<Ambiguity>> {
        let is_typed = |table: &InputTable| match self.parts {
            [name] => table.header.column(name).is_none_or(|column| column.mostly.is_temporal()),
            parts => parts.is_empty(),
        };
        let tables = Vec::from_iter(self.tables.iter().filter(|table| !is_typed(table)));
        if self.settings.time_format.as_ref().is_some_and(|format| !format.is_empty()) {
            return Ok(None);
        }
        let is_open = |parsed: ParsedTime| !parsed.has_date() || !parsed.is_unambiguous();
        let (mut numbers, mut open) = (Vec::new(), Vec::new());
        for table in tables {
            let Some(chunk) = table.skim(self.parts, FIRST_ROWS)?.next().transpose()? else { continue };
            let cells = Vec::from_iter(texts(&chunk.batch, self.parts)?.into_iter().flatten());
            if is_count(self.parts, &table.header) {
                let decimal_comma = matches!(self.parts, [name] if table.header.decimal_comma(name));
                numbers.extend(cells.iter().filter_map(|cell| number(cell, decimal_comma)));
            } else if cells.iter().filter_map(|cell| ParsedTime::read(cell)).any(is_open) {
                open.push(table);
            }
        }
        if !numbers.is_empty()
            && self.settings.time_unit.is_none()
            && trained.is_none_or(|kind| kind == TimeKind::Dated)
        {
            if let Some(ambiguity) = self.mixed_units(&numbers) {
                return Ok(Some(ambiguity));
            }
            self.settle_numbers(numbers, trained.is_some());
        }
        self.settle_texts(&open)
    }

    fn mixed_units(&self, numbers: &[f64]) -> Option<Ambiguity> {
        let is_common = |(unit, _): &&(TimeUnitSetting, &str)| {
            20 * numbers.iter().filter(|&&count| is_epoch(count, *unit)).count() > numbers.len()
        };
        let [(_, first), (_, second), ..] = Vec::from_iter(EPOCH_UNITS.iter().filter(is_common))[..] else {
            return None;
        };
        let question = format!(
            "`{}` seems to count {first} since 1970 in some rows, and {second} in others. Bring them to one unit, or run the files apart; if it is a count, set input.time_unit.",
            self.parts[0]
        );
        Some(Ambiguity::new("", question))
    }

    fn settle_numbers(&mut self, mut numbers: Vec<f64>, must_be_dated: bool) {
        // The lowest and highest 5% are left out, since a logger writes 0 until its clock is set.
        numbers.sort_by(f64::total_cmp);
        let numbers = &numbers[numbers.len() / 20..numbers.len() - numbers.len() / 20];
        let name = &self.parts[0];
        let low = numbers[0];
        let high = numbers[numbers.len() - 1];
        let is_whole = self.parts.len() == 1;
        let is_compact = |(digits, format): &(i32, &str)| {
            let years = 1990.0 * 10f64.powi(digits - 4)..2100.0 * 10f64.powi(digits - 4);
            let is_date = |number: &f64| years.contains(number) && formatted(&number.to_string(), format).is_some();
            is_whole && numbers.iter().all(is_date)
        };
        if let Some((_, format)) = COMPACT_FORMATS.into_iter().find(is_compact) {
            self.notes.push(format!("`{name}` is read as dates like {format}; if it is a count, set input.time_unit."));
            self.settings.time_format = Some(format.to_owned());
            return;
        }
        let fits = |(unit, _): &(TimeUnitSetting, &str)| is_epoch(low, *unit) && is_epoch(high, *unit);
        let is_elapsed = words(name).iter().any(|word| ["elapsed", "boot", "uptime", "step"].contains(&word.as_str()));
        if let Some((unit, counts)) = EPOCH_UNITS.into_iter().find(fits)
            && !is_elapsed
        {
            self.notes.push(format!(
                "`{name}` is read as {counts} since 1970; if it counts from another start, set input.time_unit."
            ));
            self.settings.time_unit = Some(unit);
        } else if SERIALS.contains(&low) && SERIALS.contains(&high) && !is_elapsed && is_whole {
            // Seconds since midnight lie here too, but seldom have the many decimals of a day's fraction.
            let has_fractions = numbers.iter().any(|number| ((number * 1e3).round() - number * 1e3).abs() > 1e-4)
                && high - low < 0.5 * numbers.len() as f64;
            let is_serial = must_be_dated || has_fractions || loose(name).contains("dat");
            self.settings.time_unit = is_serial.then_some(TimeUnitSetting::Serial);
            self.notes.push(match is_serial {
                true => format!("`{name}` is read as a spreadsheet's dates; if it is a count, set input.time_unit."),
                false => format!(
                    "`{name}` is read as a count; if it holds a spreadsheet's dates, set input.time_unit=serial."
                ),
            });
        }
    }

    fn settle_texts(&mut self, tables: &[&InputTable]) -> Result<Option<Ambiguity>> {
        let mut dates = DateStats::default();
        let mut clocks = 0;
        let mut wrapped = None;
        for table in tables {
            let mut last: Option<i64> = None;
            for chunk in table.skim(self.parts, SCAN_ROWS)? {
                let chunk = chunk?;
                for (row, text) in texts(&chunk.batch, self.parts)?.into_iter().enumerate() {
                    let Some((parsed, text)) = text.and_then(|text| Some((ParsedTime::read(&text)?, text))) else {
                        continue;
                    };
                    let position = chunk.origin.position(row);
                    let place = || format!("{}:{position}: `{text}` in column `{}`", table.header.name, self.parts[0]);
                    if let Some(clock) = parsed.time_of_day() {
                        clocks += 1;
                        if last.is_some_and(|last| (last - clock).abs() > HALF_DAY) {
                            wrapped.get_or_insert_with(place);
                        }
                        last = Some(clock);
                    } else if !parsed.is_unambiguous() {
                        dates.add(parsed, place);
                    }
                }
            }
        }
        if clocks > dates.valid.iter().sum::<u64>() && self.settings.time_unit.is_none() {
            self.settings.time_unit = Some(TimeUnitSetting::ElapsedS);
            self.notes.push(format!("`{}` has no date, so it is read as seconds since midnight.", self.parts[0]));
            let question = |place: String| {
                format!(
                    "{place} seems to have passed midnight, and has no date. Give the date's column too, as --time DATE,TIME; or give --time '' for the rows' order."
                )
            };
            return Ok(wrapped.map(|place| Ambiguity::new("input.time=", question(place))));
        }
        Ok(tables.first().and_then(|table| self.settle_order(&dates, hinted(&table.header, self.parts))))
    }

    fn settle_order(&mut self, dates: &DateStats, hint: Option<DateOrder>) -> Option<Ambiguity> {
        let (first, parsed) = dates.first_ambiguous()?;
        let asked = self.settings.date_order;
        let found = dates.order(hint, parsed.separator);
        self.settings.date_order = asked.or(found).or(Some(DateOrder::DayFirst));
        let remedy = "Set input.date_order to day_first or month_first";
        let (setting, question) = match (asked, &dates.only) {
            (Some(DateOrder::DayFirst), [None, Some(other), _]) => (
                "month_first",
                format!("{other} has the month first, but the settings or the model say day first. {remedy}."),
            ),
            (Some(DateOrder::MonthFirst), [Some(other), None, _]) => (
                "day_first",
                format!("{other} has the day first, but the settings or the model say month first. {remedy}."),
            ),
            (None, [Some(day), Some(month), _]) if found != Some(DateOrder::YearFirst) => (
                "day_first",
                format!(
                    "{day} has the day first, but {month} has the month first. {remedy}, and the others are rejected; or run the files apart."
                ),
            ),
            (None, _) if found.is_none() && dates.valid[2] >= dates.valid[0].max(dates.valid[1]) => (
                "year_first",
                format!("{first} may have the year first, and no other row tells. {remedy}, or to year_first."),
            ),
            (None, _) if found.is_none() => {
                ("day_first", format!("{first} may have the day or the month first, and no other row tells. {remedy}."))
            }
            _ => return None,
        };
        Some(Ambiguity::new(format!("input.date_order={setting}"), question))
    }
}
