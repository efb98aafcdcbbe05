//! Settles what a time column's spelling leaves open: what its numbers count, and the order of its dates.

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::DataType;

use super::formatted;
use super::parts::{is_count, joined};
use super::spelling::{ParsedTime, SECOND};
use crate::header::{Ambiguity, Header};
use crate::read::InputTable;
use crate::settings::input::{DateOrder, InputSettings, TimeUnitSetting};
use crate::text_values::{loose, number, words};
use undrift_core::error::{Error, Result};
use undrift_core::model::roles::TimeKind;

const HALF_DAY: i64 = 12 * 3600 * SECOND;
/// The years 2000 to 2100, in seconds since 1970 and in a spreadsheet's days.
const EPOCHS: std::ops::Range<f64> = 946_684_800.0..4_102_444_800.0;
const SERIALS: std::ops::Range<f64> = 36_526.0..73_050.0;
const EPOCH_UNITS: [(TimeUnitSetting, &str); 4] = [
    (TimeUnitSetting::EpochS, "seconds"),
    (TimeUnitSetting::EpochMs, "milliseconds"),
    (TimeUnitSetting::EpochUs, "microseconds"),
    (TimeUnitSetting::EpochNs, "nanoseconds"),
];
const FIRST_ROWS: usize = 1000;
const SCAN_ROWS: usize = 65_536;

pub struct TimeInference<'a> {
    pub tables: &'a [InputTable],
    pub parts: &'a [String],
    pub settings: &'a mut InputSettings,
    pub notes: &'a mut Vec<String>,
}

/// What all of a column's dates show, for each of [`DateOrder::ALL`].
#[derive(Default)]
struct DateStats {
    /// The first that this order can read, and not the other usual one.
    only: [Option<String>; 3],
    valid: [u64; 3],
    /// How often the date changes between rows that this order puts less than half a day apart.
    midnights: [u64; 3],
    /// The first whose order matters.
    first: Option<(String, ParsedTime)>,
    last: [Option<i64>; 3],
    /// The days from each row to the next, added up.
    travel: [u64; 3],
}

impl DateStats {
    fn add(&mut self, written: ParsedTime, place: impl Fn() -> String) {
        let mut walls = DateOrder::ALL.map(|order| written.wall(order));
        walls[2] = walls[2].filter(|_| !written.has_whole_year());
        for (order, wall) in walls.iter().enumerate().filter_map(|(order, wall)| Some((order, (*wall)?))) {
            self.valid[order] += 1;
            let crosses = |last: i64| {
                last.abs_diff(wall) < HALF_DAY as u64 && last.div_euclid(2 * HALF_DAY) != wall.div_euclid(2 * HALF_DAY)
            };
            self.midnights[order] += u64::from(self.last[order].is_some_and(crosses));
            self.travel[order] += self.last[order].map_or(0, |last| last.abs_diff(wall) / (2 * HALF_DAY) as u64);
            if order < 2 && walls[1 - order].is_none() {
                self.only[order].get_or_insert_with(&place);
            }
        }
        self.last = walls;
        if !written.is_same_either_way() {
            self.first.get_or_insert_with(|| (place(), written));
        }
    }

    /// `hint` is what the column's name or unit says.
    fn order(&self, hint: Option<DateOrder>, mark: Option<char>) -> Option<DateOrder> {
        let best = self.valid.iter().max()?;
        let mut fit = Vec::from_iter(DateOrder::ALL.into_iter().filter(|&order| self.valid[order as usize] == *best));
        let crossing = Vec::from_iter(fit.iter().copied().filter(|&order| self.midnights[order as usize] > 0));
        if let Some(hint) = hint.filter(|hint| fit.contains(hint)) {
            return Some(hint);
        }
        fit = if crossing.is_empty() { fit } else { crossing };
        // A year of two digits seldom comes first, but for dates with dashes, or those that would leap by years.
        let is_steadier = |order: &DateOrder| self.travel[DateOrder::YearFirst as usize] < self.travel[*order as usize];
        if fit.len() > 1 && fit.last() == Some(&DateOrder::YearFirst) {
            let is_rival = mark == Some('-') || fit[..fit.len() - 1].iter().all(is_steadier);
            if is_rival {
                return None;
            }
        }
        fit.pop_if(|order| *order == DateOrder::YearFirst).filter(|_| fit.is_empty()).or(match fit[..] {
            [order] => Some(order),
            _ => (mark == Some('.')).then_some(DateOrder::DayFirst),
        })
    }
}

/// The order of a small table's dates, given each with its place. `usual` holds where they leave it open.
pub fn date_order<'a>(
    cells: impl Iterator<Item = (&'a str, String)>,
    usual: Option<DateOrder>,
) -> Result<Option<DateOrder>> {
    let mut dates = DateStats::default();
    for (text, place) in cells {
        if let Some(written) = ParsedTime::read(text).filter(|written| !written.is_plain()) {
            dates.add(written, || format!("{place}: `{text}`"));
        }
    }
    let Some((first, written)) = dates.first.as_ref().filter(|_| dates.valid != [0; 3]) else { return Ok(usual) };
    match (dates.order(usual, written.mark), &dates.only) {
        (found, [Some(day), Some(month), _]) if found != Some(DateOrder::YearFirst) => Err(Error::failure(format!(
            "{day} has the day first, but {month} has the month first. Write them alike, best as 2026-12-31."
        ))),
        (None, _) => Err(Error::failure(format!(
            "{first} can be read as several dates, and no other row tells which. Write them as 2026-12-31, or set input.date_order."
        ))),
        (found, _) => Ok(found),
    }
}

/// Whether it could be a time since 1970, in one of the usual units.
pub fn may_be_epoch(count: f64) -> bool {
    EPOCH_UNITS.iter().any(|(unit, _)| is_epoch(count, *unit))
}

fn is_epoch(count: f64, unit: TimeUnitSetting) -> bool {
    EPOCHS.contains(&(count * unit.nanoseconds() as f64 / 1e9))
}

fn hinted(header: &Header, parts: &[String]) -> Option<DateOrder> {
    let said =
        loose(&format!("{} {}", parts[0], header.units.get(&parts[0]).map_or("", String::as_str))).replace('.', "");
    let is_spread = parts.len() > 2 && said.starts_with('y');
    let patterns = [
        ("yymmdd", DateOrder::YearFirst),
        ("ddmm", DateOrder::DayFirst),
        ("ttmm", DateOrder::DayFirst),
        ("mmdd", DateOrder::MonthFirst),
    ];
    patterns.into_iter().find(|(pattern, _)| is_spread || said.contains(pattern)).map(|(_, order)| order)
}

fn texts(batch: &RecordBatch, parts: &[String]) -> Result<Vec<Option<String>>> {
    let Some(column) = joined(batch, parts, false)?.and_then(|column| cast(&column, &DataType::Utf8).ok()) else {
        return Ok(Vec::new());
    };
    Ok(column.as_string::<i32>().iter().map(|cell| Some(cell?.trim().to_owned())).collect())
}

impl TimeInference<'_> {
    /// `trained` is the kind of time that a model needs.
    pub fn settle(mut self, trained: Option<TimeKind>) -> Result<Option<Ambiguity>> {
        let is_typed = |table: &InputTable| matches!(self.parts, [name] if table.header.column(name).is_none_or(|column| column.mostly.is_temporal()));
        let tables = Vec::from_iter(self.tables.iter().filter(|table| !self.parts.is_empty() && !is_typed(table)));
        if self.settings.time_format.as_ref().is_some_and(|format| !format.is_empty()) {
            return Ok(None);
        }
        let (mut numbers, mut open) = (Vec::new(), Vec::new());
        for table in tables {
            let Some(chunk) = table.skim(self.parts, FIRST_ROWS)?.next().transpose()? else { continue };
            let cells = Vec::from_iter(texts(&chunk.batch, self.parts)?.into_iter().flatten());
            if is_count(self.parts, &table.header) {
                let decimal_comma = matches!(self.parts, [name] if table.header.decimal_comma(name));
                numbers.extend(cells.iter().filter_map(|cell| number(cell, decimal_comma)));
            } else if cells
                .iter()
                .filter_map(|cell| ParsedTime::read(cell))
                .any(|written| !written.has_date() || !written.is_plain())
            {
                open.push(table);
            }
        }
        if !numbers.is_empty()
            && self.settings.time_unit.is_none()
            && trained.is_none_or(|kind| kind == TimeKind::Dated)
        {
            if let Some(doubt) = self.mixed_units(&numbers) {
                return Ok(Some(doubt));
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
        // A logger writes 0 until its clock is set.
        numbers.sort_by(f64::total_cmp);
        let numbers = &numbers[numbers.len() / 20..numbers.len() - numbers.len() / 20];
        let (name, low, high) = (&self.parts[0], numbers[0], numbers[numbers.len() - 1]);
        let is_whole = self.parts.len() == 1;
        let is_compact = |(digits, format): &(i32, &str)| {
            let years = 1990.0 * 10f64.powi(digits - 4)..2100.0 * 10f64.powi(digits - 4);
            is_whole
                && numbers
                    .iter()
                    .all(|number| years.contains(number) && formatted(&number.to_string(), format).is_some())
        };
        if let Some((_, format)) =
            [(8, "%Y%m%d"), (12, "%Y%m%d%H%M"), (14, "%Y%m%d%H%M%S")].into_iter().find(is_compact)
        {
            self.notes.push(format!("`{name}` is read as dates like {format}; if it is a count, set input.time_unit."));
            self.settings.time_format = Some(format.to_owned());
            return;
        }
        let fits = |(unit, _): &(TimeUnitSetting, &str)| is_epoch(low, *unit) && is_epoch(high, *unit);
        let is_elapsed = words(name).iter().any(|word| ["elapsed", "boot", "uptime", "step"].contains(&word.as_str()));
        if let Some((unit, counts)) = EPOCH_UNITS.into_iter().find(fits).filter(|_| !is_elapsed) {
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
        let (mut dates, mut clocks, mut wrapped) = (DateStats::default(), 0, None);
        for table in tables {
            let mut last: Option<i64> = None;
            for chunk in table.skim(self.parts, SCAN_ROWS)? {
                let chunk = chunk?;
                for (row, text) in texts(&chunk.batch, self.parts)?.into_iter().enumerate() {
                    let Some((written, text)) = text.and_then(|text| Some((ParsedTime::read(&text)?, text))) else {
                        continue;
                    };
                    let place = || {
                        format!(
                            "{}:{}: `{text}` in column `{}`",
                            table.header.name,
                            chunk.origin.position(row),
                            self.parts[0]
                        )
                    };
                    if let Some(clock) = written.clock.filter(|_| !written.has_date()) {
                        clocks += 1;
                        wrapped =
                            wrapped.or_else(|| last.filter(|last| (last - clock).abs() > HALF_DAY).map(|_| place()));
                        last = Some(clock);
                    } else if !written.is_plain() {
                        dates.add(written, place);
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
        let (first, written) = dates.first.as_ref().filter(|_| dates.valid != [0; 3])?;
        let (asked, found) = (self.settings.date_order, dates.order(hint, written.mark));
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
