//! The time column. Whatever its type, each time becomes a *stamp*: an integer in the same order.

pub mod local;
pub mod parts;
pub mod spelling;
pub mod zone;

use arrow_array::cast::AsArray;
use arrow_array::timezone::Tz;
use arrow_array::types::{Float64Type, Int64Type};
use arrow_array::{Array, ArrayRef, Float64Array, Int64Array, RecordBatch};
use arrow_cast::cast;
use arrow_cast::parse::{string_to_datetime, string_to_timestamp_nanos};
use arrow_schema::{DataType, TimeUnit};
use chrono::{DateTime, FixedOffset, NaiveDate, NaiveDateTime};

use crate::settings::input::InputSettings;
use crate::settings::{DateOrder, DurationSetting, TimeSetting, TimeUnitSetting};
use crate::table::cells::strings;
use crate::table::header::Header;
use crate::values::text;
use spelling::{ParsedTime, SECOND, billionths};
use undrift_core::error::{Error, Result};
use undrift_core::model::roles::TimeKind;

/// The day that spreadsheets count from, in days before 1970.
const SERIAL_DAYS: f64 = 25_569.0;

pub fn utc(unit: TimeUnit) -> DataType {
    DataType::Timestamp(unit, Some("UTC".into()))
}

/// The machine's clock, in milliseconds since 1970.
pub fn now() -> i64 {
    chrono::Utc::now().timestamp_millis()
}

/// The type that a time column has in the output, if it can be one.
fn output_type(input: &DataType) -> Option<DataType> {
    match input {
        // Parquet has no timestamps in seconds.
        DataType::Timestamp(TimeUnit::Second, _) | DataType::Date32 | DataType::Date64 => {
            Some(utc(TimeUnit::Millisecond))
        }
        DataType::Timestamp(unit, _) => Some(utc(*unit)),
        DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View | DataType::Null => Some(utc(TimeUnit::Nanosecond)),
        DataType::Dictionary(_, values) => output_type(values),
        DataType::Duration(_) | DataType::Time32(_) | DataType::Time64(_) => Some(DataType::Float64),
        other if other.is_integer() || other.is_floating() => Some(other.clone()),
        other => other.is_numeric().then_some(DataType::Float64),
    }
}

#[derive(Clone)]
pub struct Clock {
    /// The type of the time column in the output.
    pub data_type: DataType,
    /// The input's columns that hold the time. It is empty if the rows' order is the time.
    pub parts: Vec<String>,
    pub format: Option<String>,
    pub order: Option<DateOrder>,
    pub unit: Option<TimeUnitSetting>,
    /// The zone of times that name none. [`Clock::stamps`] and [`Clock::parse`] do not apply it; their callers do.
    pub zone: Option<Tz>,
}

/// Maps a float's bits to an integer that sorts as the float does. It is its own inverse.
pub fn ordered(bits: i64) -> i64 {
    bits ^ ((bits >> 63) as u64 >> 1) as i64
}

fn float_stamp(value: f64) -> Option<i64> {
    value.is_finite().then(|| ordered(value.to_bits() as i64))
}

/// A count since an epoch, in nanoseconds since 1970. Plain decimals are converted exactly, without a float.
fn counted(text: &str, unit: TimeUnitSetting, decimal_comma: bool) -> Option<i64> {
    let (whole, fraction) = text.split_once(if decimal_comma { ',' } else { '.' }).unwrap_or((text, "0"));
    if unit != TimeUnitSetting::Serial && text::is_digits(whole) && text::is_digits(fraction) {
        let within = billionths(fraction) * unit.nanoseconds() / SECOND;
        return whole.parse::<i64>().ok()?.checked_mul(unit.nanoseconds())?.checked_add(within);
    }
    let count = text::number(text, decimal_comma).filter(|count| count.is_finite())?;
    // A serial date is rounded to a millisecond, and other floats to a microsecond, which is their precision.
    let (count, tick) = if unit == TimeUnitSetting::Serial { (count - SERIAL_DAYS, 1_000_000) } else { (count, 1_000) };
    ((count * (unit.nanoseconds() as f64 / tick as f64)).round() as i64).checked_mul(tick)
}

pub fn formatted(text: &str, format: &str) -> Option<i64> {
    let zoned = DateTime::parse_from_str(text, format).map(|time| time.naive_utc());
    let time = zoned.or_else(|_| NaiveDateTime::parse_from_str(text, format));
    time.or_else(|_| NaiveDate::parse_from_str(text, format).map(Into::into)).ok()?.and_utc().timestamp_nanos_opt()
}

impl Clock {
    /// For ISO 8601 in UTC, or for numbers.
    pub fn plain(data_type: DataType) -> Self {
        Self { data_type, parts: Vec::new(), format: None, order: None, unit: None, zone: None }
    }

    /// For dates in nanoseconds, spelled as the settings say.
    pub fn dated(settings: &InputSettings) -> Result<Self> {
        Ok(Self {
            format: settings.time_format.clone().filter(|format| !format.is_empty()),
            order: settings.date_order,
            unit: settings.time_unit,
            zone: settings.zone.as_deref().map(zone::parse).transpose()?,
            ..Self::plain(utc(TimeUnit::Nanosecond))
        })
    }

    /// The clock for a time in these columns. `None` if their type cannot hold a time.
    pub fn of(self, parts: Vec<String>, all: &Header) -> Option<Self> {
        let data_type = match &parts[..] {
            [] => DataType::Int64,
            [name] => {
                let written = &all.column(name)?.mostly;
                let is_dated = self.format.is_some() || self.unit.is_some_and(TimeUnitSetting::is_dated);
                match output_type(written)? {
                    own if written.is_temporal() => own,
                    _ if is_dated => self.data_type,
                    own if self.unit.is_some() && !own.is_numeric() => DataType::Float64,
                    own => own,
                }
            }
            _ if parts::is_count(&parts, all) && !self.unit.is_some_and(TimeUnitSetting::is_dated) => DataType::Float64,
            _ => self.data_type,
        };
        Some(Self { data_type, parts, ..self })
    }

    /// The times of some rows, as they are written.
    pub fn written(&self, batch: &RecordBatch) -> Result<Option<ArrayRef>> {
        parts::joined(batch, &self.parts, self.format.is_some())
    }

    /// Whether the text is a local time, which names no zone or offset.
    pub fn is_local(&self, text: &str) -> bool {
        let read_in = |seconds: i32| string_to_datetime(&FixedOffset::east_opt(seconds)?, text).ok();
        match (self.format.as_deref().filter(|format| formatted(text, format).is_some()), self.unit) {
            (Some(format), _) => !format.contains("%s") && DateTime::parse_from_str(text, format).is_err(),
            (_, Some(unit)) if unit.is_dated() && counted(text, unit, text.contains(',')).is_some() => {
                unit == TimeUnitSetting::Serial
            }
            _ if read_in(0).is_some() => read_in(0) != read_in(3600),
            _ => ParsedTime::read(text).is_some_and(|written| written.offset.is_none()),
        }
    }

    /// Parses a single time, in the clock's zone. Without neighbouring rows, one in a repeated hour gives `None`.
    fn parse_alone(&self, text: &str) -> Option<i64> {
        let stamp = self.parse(text, false)?;
        match &self.zone {
            Some(zone) if !self.is_numeric() && self.is_local(text) => {
                zone::instants(zone, stamp, self.ticks_per_second()).single()
            }
            _ => Some(stamp),
        }
    }

    /// How many of a numeric time's units make a second.
    fn counts_per_second(&self) -> f64 {
        let unit = self.unit.filter(|unit| self.is_numeric() && !unit.is_dated());
        unit.map_or(1.0, |unit| (SECOND / unit.nanoseconds()) as f64)
    }

    pub fn is_numeric(&self) -> bool {
        self.data_type.is_numeric()
    }

    pub fn kind(&self) -> TimeKind {
        match &self.data_type {
            counted if counted.is_floating() => TimeKind::Real,
            counted if counted.is_numeric() => TimeKind::Whole,
            _ => TimeKind::Dated,
        }
    }

    pub fn ticks_per_second(&self) -> i64 {
        match self.data_type {
            DataType::Timestamp(TimeUnit::Millisecond, _) => 1_000,
            DataType::Timestamp(TimeUnit::Microsecond, _) => 1_000_000,
            DataType::Timestamp(TimeUnit::Nanosecond, _) => 1_000_000_000,
            _ => self.counts_per_second() as i64,
        }
    }

    /// Seconds since 1970, or the value of a numeric time. The same instant gives the same float
    /// in every unit.
    pub fn to_seconds(&self) -> impl Fn(i64) -> f64 + use<> {
        let (floating, ticks) = (self.data_type.is_floating(), self.ticks_per_second());
        move |stamp| {
            if floating {
                f64::from_bits(ordered(stamp) as u64) / ticks as f64
            } else {
                (stamp / ticks) as f64 + (stamp % ticks) as f64 / ticks as f64
            }
        }
    }

    /// Null where the time is missing or cannot be read. A time without a zone is taken as UTC.
    pub fn stamps(&self, column: &ArrayRef, decimal_comma: bool) -> Result<Int64Array> {
        let column = match column.data_type() {
            DataType::Dictionary(_, values) => cast(column, values)?,
            _ => column.clone(),
        };
        let is_count = column.data_type().is_numeric() && !self.is_numeric();
        if let Some(unit) =
            self.unit.filter(|&unit| is_count && column.data_type().is_integer() && unit != TimeUnitSetting::Serial)
        {
            let counts = cast(&column, &DataType::Int64)?;
            return Ok(counts.as_primitive::<Int64Type>().unary_opt(|count| count.checked_mul(unit.nanoseconds())));
        }
        if is_count || column.data_type().is_string() {
            return Ok(strings(&column)?.iter().map(|text| self.parse(text?.trim(), decimal_comma)).collect());
        }
        let finest = match column.data_type() {
            DataType::Duration(_) => Some(DataType::Duration(TimeUnit::Nanosecond)),
            DataType::Time32(_) | DataType::Time64(_) => Some(DataType::Time64(TimeUnit::Nanosecond)),
            _ => None,
        };
        if let Some(finest) = finest {
            let (ticks, scale) = (cast(&cast(&column, &finest)?, &DataType::Int64)?, self.counts_per_second());
            return Ok(ticks.as_primitive::<Int64Type>().unary_opt(|ticks| float_stamp(ticks as f64 / 1e9 * scale)));
        }
        if self.data_type.is_floating() {
            return Ok(cast(&column, &DataType::Float64)?.as_primitive::<Float64Type>().unary_opt(float_stamp));
        }
        let column = match &self.data_type {
            DataType::Timestamp(unit, _) => cast(&column, &DataType::Timestamp(*unit, None))?,
            _ => column,
        };
        Ok(cast(&column, &DataType::Int64)?.as_primitive::<Int64Type>().clone())
    }

    pub fn parse(&self, text: &str, decimal_comma: bool) -> Option<i64> {
        if self.data_type.is_floating() {
            let of_day = || Some(ParsedTime::read(text)?.time_of_day()? as f64 / 1e9);
            let count = text::number(text, decimal_comma).or_else(|| Some(of_day()? * self.counts_per_second()));
            return count.and_then(float_stamp);
        }
        if self.is_numeric() {
            return text.parse().ok();
        }
        let own = match (&self.format, self.unit) {
            (Some(format), _) => formatted(text, format),
            (None, Some(unit)) if unit.is_dated() => counted(text, unit, decimal_comma),
            _ => None,
        };
        let usual = || if self.format.is_some() { None } else { ParsedTime::read(text)?.instant(self.order) };
        let nanoseconds = own.or_else(|| string_to_timestamp_nanos(text).ok()).or_else(usual)?;
        Some(nanoseconds.div_euclid(SECOND / self.ticks_per_second()))
    }

    /// A time from another table, on the scale of [`Clock::to_seconds`]. It may be finer than the
    /// logs' times, and in ISO 8601 whatever their format.
    pub fn seconds_in(&self, text: &str, decimal_comma: bool) -> Option<f64> {
        if self.is_numeric() {
            let counted = Self { data_type: DataType::Float64, ..self.clone() };
            let value = f64::from_bits(ordered(counted.parse(text, decimal_comma)?) as u64);
            let rounded = if self.data_type == DataType::Float32 { f64::from(value as f32) } else { value };
            return rounded.is_finite().then_some(rounded / self.counts_per_second());
        }
        let finest = Self { data_type: utc(TimeUnit::Nanosecond), ..self.clone() };
        finest.parse_alone(text).map(finest.to_seconds())
    }

    /// The stamp of `--from` or `--until`.
    pub fn bound(&self, time: &TimeSetting, flag: &str) -> Result<i64> {
        let text = match time {
            TimeSetting::Step(step) => step.to_string(),
            TimeSetting::Number(number) => number.to_string(),
            TimeSetting::Text(text) => text.clone(),
        };
        let number = || text.parse::<f64>().ok().filter(|number| self.is_numeric() && number.is_finite());
        self.parse_alone(&text).or_else(|| Some(number()?.ceil() as i64)).ok_or_else(|| {
            let example = if self.is_numeric() {
                "a number, as the time column holds"
            } else {
                "a time such as 2026-03-01 or 2026-03-01T08:00:00Z"
            };
            Error::usage(format!("{flag} `{text}` cannot be read. Give {example}."))
        })
    }

    /// The stamp that is `seconds` after this one.
    pub fn later(&self, stamp: i64, seconds: f64) -> i64 {
        match self.data_type.is_floating() {
            true => float_stamp((self.to_seconds()(stamp) + seconds) * self.counts_per_second()).unwrap_or(stamp),
            false => stamp.saturating_add((seconds * self.ticks_per_second() as f64).round() as i64),
        }
    }

    /// A length of time on the scale of [`Clock::to_seconds`]. If it has a unit, a numeric time is taken as seconds.
    pub fn length(&self, duration: &DurationSetting, setting: &str) -> Result<f64> {
        duration.seconds(self.is_numeric()).filter(|length| *length > 0.0).ok_or_else(|| {
            let example = if self.is_numeric() {
                "a number above zero, in the units of the time column"
            } else {
                "a number above zero and its unit, such as 90s, 15min, 12h, 14d or 2w"
            };
            Error::usage(format!("{setting} `{duration}` is no length of time. Give {example}."))
        })
    }

    /// Converts a value of [`Clock::to_seconds`] back to the units of a numeric time column.
    pub fn count(&self, seconds: f64) -> f64 {
        let count = seconds * self.counts_per_second();
        if self.data_type.is_floating() { count } else { count.round() }
    }

    /// Formats a value of [`Clock::to_seconds`] for a message.
    pub fn spell(&self, seconds: f64) -> String {
        match DateTime::from_timestamp_millis((1000.0 * seconds).round() as i64) {
            Some(date) if !self.is_numeric() => date.to_rfc3339_opts(chrono::SecondsFormat::AutoSi, true),
            _ => self.count(seconds).to_string(),
        }
    }

    /// Converts stamps to a column of the output's type.
    pub fn column(&self, stamps: Int64Array) -> Result<ArrayRef> {
        if self.data_type.is_floating() {
            let floats: Float64Array = stamps.unary(|stamp| f64::from_bits(ordered(stamp) as u64));
            return Ok(cast(&floats, &self.data_type)?);
        }
        Ok(cast(&stamps, &self.data_type)?)
    }
}
