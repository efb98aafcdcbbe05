//! Which of a table's columns hold the time, judged by their names and their first rows.

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::DataType;

use super::inference::may_be_epoch;
use super::parts::fraction_digits;
use super::spelling::{ParsedTime, dotted_clock, is_moment};
use crate::header::{Ambiguity, Header};
use crate::text_values::{is_missing, loose, number, words};
use undrift_core::text::listed;

const TIME_WORDS: &str = "time timestamp stamp tstamp datetime date datum zeit zeitstempel uhrzeit heure fecha hora tiempo temps epoch elapsed";
/// In loose spelling, the likeliest first.
const USUAL: [&str; 8] = ["time", "timestamp", "datetime", "dateandtime", "ts", "t", "step", "timestep"];
const CALENDAR: [&str; 6] = [
    "year yy yyyy yr jahr",
    "month mm mo mon monat",
    "day dd dy tag",
    "hour hh hr hours stunde",
    "minute mm min mn minutes",
    "second ss sec seconds sekunde",
];

pub fn speaks_of_time(words: &[String]) -> bool {
    words.iter().any(|word| TIME_WORDS.split(' ').any(|known| known == word))
}

#[derive(Clone, Copy, PartialEq)]
enum TimeContent {
    Instants,
    Dates,
    TimesOfDay,
    Numbers,
    Other,
}

struct TimeCandidate<'a> {
    name: &'a str,
    holds: TimeContent,
    varies: bool,
    /// Some cell is the same as the one before.
    repeats: bool,
    /// Most cells are like `18.05.30`, and most hold something like `18:05`.
    may_be_dotted_clock: bool,
    has_colons: bool,
    numbers: Vec<f64>,
}

fn holds(cell: &str, decimal_comma: bool) -> TimeContent {
    match ParsedTime::read(cell).filter(|_| is_moment(cell)) {
        _ if number(cell, decimal_comma).is_some() => TimeContent::Numbers,
        Some(written) if !written.has_date() => TimeContent::TimesOfDay,
        Some(written) if written.clock.unwrap_or(0) == 0 => TimeContent::Dates,
        Some(_) => TimeContent::Instants,
        None => TimeContent::Other,
    }
}

fn has_hour_and_minute(cell: &str) -> bool {
    let is_clock = |five: &[u8]| five[2] == b':' && [0, 1, 3, 4].iter().all(|&at| five[at].is_ascii_digit());
    cell.len() <= 40 && cell.matches(':').count() <= 3 && cell.as_bytes().windows(5).any(is_clock)
}

impl<'a> TimeCandidate<'a> {
    /// `None` for a column without values.
    fn new(name: &'a str, column: &ArrayRef, decimal_comma: bool) -> Option<Self> {
        let column =
            if let DataType::Duration(_) = column.data_type() { &cast(column, &DataType::Int64).ok()? } else { column };
        let texts = cast(column, &DataType::Utf8).ok().filter(|_| !column.data_type().is_nested())?;
        let cells = Vec::from_iter(texts.as_string::<i32>().iter().flatten().filter(|cell| !is_missing(cell)));
        let kinds = Vec::from_iter(cells.iter().map(|cell| holds(cell, decimal_comma)));
        let count = |kind: TimeContent| kinds.iter().filter(|&&other| other == kind).count();
        let most = [
            TimeContent::Other,
            TimeContent::Numbers,
            TimeContent::TimesOfDay,
            TimeContent::Dates,
            TimeContent::Instants,
        ]
        .into_iter()
        .max_by_key(|&kind| count(kind))?;
        let are_most = |holds: fn(&str) -> bool| 2 * cells.iter().filter(|cell| holds(cell)).count() > cells.len();
        Some(Self {
            name,
            repeats: cells.windows(2).any(|pair| pair[0] == pair[1]),
            may_be_dotted_clock: cells.iter().all(|cell| dotted_clock(cell).is_some() || !is_moment(cell))
                && are_most(|cell| dotted_clock(cell).is_some()),
            has_colons: are_most(has_hour_and_minute),
            holds: if most == TimeContent::Dates && count(TimeContent::Instants) > 0 {
                TimeContent::Instants
            } else {
                most
            },
            varies: cells.first().map(|first| cells.iter().any(|cell| cell != first))?,
            numbers: cells.iter().filter_map(|cell| number(cell, decimal_comma)).collect(),
        })
    }

    fn is_called(&self, names: &str) -> bool {
        names.split(' ').any(|name| name == loose(self.name))
    }

    fn moves_one_way(&self) -> bool {
        let count = |rises: bool| {
            self.numbers.windows(2).filter(|pair| pair[0] != pair[1] && (pair[0] < pair[1]) == rises).count()
        };
        self.varies && 10 * count(true).min(count(false)) <= count(true).max(count(false))
    }
}

/// The likeliest, and then those that are as likely.
fn rivals<'a>(mut all: Vec<&'a TimeCandidate<'a>>) -> Vec<&'a str> {
    let rank = |one: &TimeCandidate<'_>| {
        (
            USUAL.iter().position(|usual| *usual == loose(one.name)).unwrap_or(USUAL.len()),
            !one.varies,
            !speaks_of_time(&words(one.name)),
        )
    };
    let best = all.iter().map(|one| rank(one)).min();
    all.retain(|one| Some(rank(one)) == best);
    all.iter().map(|one| one.name).collect()
}

/// The columns from `from` on in [`CALENDAR`], as far as they are there.
fn calendar<'a>(all: &[TimeCandidate<'a>], from: usize) -> Vec<&'a str> {
    let mut found = Vec::new();
    for names in &CALENDAR[from..] {
        let Some(part) = all.iter().find(|one| one.is_called(names) && !found.contains(&one.name)) else { break };
        found.push(part.name);
    }
    found
}

/// `18.05.30` could be a date. It is the time of day if its column is not named as a date, and another holds that.
fn spot_dotted_clock(all: &mut [TimeCandidate<'_>]) {
    let is_dated = |one: &TimeCandidate<'_>| loose(one.name).contains("dat");
    let is_clock = |one: &TimeCandidate<'_>| {
        one.may_be_dotted_clock
            && !is_dated(one)
            && (one.holds == TimeContent::Other || speaks_of_time(&words(one.name)))
    };
    let has_date = all.iter().any(|one| !is_clock(one) && (one.holds == TimeContent::Dates || is_dated(one)));
    if let Some(clock) = all.iter_mut().find(|one| has_date && is_clock(one)) {
        clock.holds = TimeContent::TimesOfDay;
    }
}

/// The columns of a time that is split into whole seconds and their fraction, as `stamp.sec` and `stamp.nanosec`
/// are. `time` is the column that has been chosen so far, if any.
fn with_fraction(all: &[TimeCandidate<'_>], time: &str) -> Option<String> {
    let is_pair = |[whole, fraction]: &&[TimeCandidate<'_>; 2]| {
        let Some(digits) = fraction_digits(fraction.name) else { return false };
        let is_within = |number: &f64| number.fract() == 0.0 && (0.0..10f64.powi(digits as i32)).contains(number);
        let (mut stem, mut own_stem) = (words(whole.name), words(fraction.name));
        own_stem.pop();
        let is_bare = own_stem.is_empty() || own_stem == stem;
        let is_seconds = stem.pop().is_some_and(|last| ["s", "sec", "secs", "seconds"].contains(&last.as_str()));
        let is_twin = is_seconds
            && stem == own_stem
            && whole.holds == TimeContent::Numbers
            && (time.is_empty() || time == whole.name);
        (is_twin || is_bare && time == whole.name && whole.repeats)
            && fraction.holds == TimeContent::Numbers
            && fraction.numbers.iter().all(is_within)
            && whole.numbers.iter().all(|number| number.fract() == 0.0)
    };
    all.array_windows().find(is_pair).map(|[whole, fraction]| format!("{},{}", whole.name, fraction.name))
}

/// Without a time the rows' order is taken, so a column that may be the time must not be passed over in silence.
fn unread_time(header: &Header, all: &[TimeCandidate<'_>]) -> Option<Ambiguity> {
    let is_epoch =
        |one: &TimeCandidate<'_>| one.moves_one_way() && one.numbers.iter().all(|&count| may_be_epoch(count));
    let may_be_time = |one: &&TimeCandidate<'_>| match one.holds {
        TimeContent::Numbers => is_epoch(one),
        _ => one.varies && (one.has_colons || one.may_be_dotted_clock),
    };
    let name = all.iter().find(may_be_time)?.name;
    let question = format!(
        "{}: no column is named or written as a time, but `{name}` looks like one. Name it with --time, with input.time_format if it is text; or give --time '' for the rows' order.",
        header.name
    );
    Some(Ambiguity::new(format!("input.time={name}"), question))
}

/// As `input.time` would say it. The columns that are `taken` have other roles.
pub fn choose(header: &Header, rows: &RecordBatch, taken: &[String]) -> (String, Option<Ambiguity>) {
    let columns =
        rows.schema_ref().fields().iter().zip(rows.columns()).filter(|(field, _)| !taken.contains(field.name()));
    let mut all =
        Vec::from_iter(columns.filter_map(|(field, column)| {
            TimeCandidate::new(field.name(), column, header.decimal_comma(field.name()))
        }));
    spot_dotted_clock(&mut all);
    let of = |kind: TimeContent| Vec::from_iter(all.iter().filter(|one| one.holds == kind));
    let [instants, dates, clocks] =
        [TimeContent::Instants, TimeContent::Dates, TimeContent::TimesOfDay].map(|kind| rivals(of(kind)));
    let is_counting = |one: &&TimeCandidate<'_>| {
        one.is_called(&USUAL[..5].join(" "))
            || one.is_called("date")
            || one.moves_one_way() && (one.is_called(&USUAL.join(" ")) || speaks_of_time(&words(one.name)))
    };
    let counts = rivals(of(TimeContent::Numbers).into_iter().filter(is_counting).collect());
    let (spread, hours) = (calendar(&all, 0), calendar(&all, 3));
    let of_day = match clocks.first() {
        Some(&clock) => {
            let is_finer = |word: &String| {
                ["fract", "fraction", "millisecond", "milliseconds", "millis", "msec"].contains(&word.as_str())
            };
            let next = all.iter().skip_while(|one| one.name != clock).nth(1);
            let finer = next.filter(|one| one.is_called("ms") || words(one.name).iter().any(is_finer));
            [clock].into_iter().chain(finer.map(|one| one.name)).collect()
        }
        None => hours,
    };
    let own = all.iter().find(|one| one.is_called("time"));
    // Hours beside a date would pass for a count.
    let is_within_day = |one: &TimeCandidate<'_>| {
        of(TimeContent::Dates).iter().any(|date| date.varies)
            && one.numbers.iter().all(|&number| number <= 240_000.0)
            && !one.numbers.is_sorted()
    };
    let with_day = |date: &[&str]| [date, &of_day].concat().join(",");
    let compact = all.iter().find(|one| one.is_called("date") && !clocks.is_empty()).map(|one| one.name);
    let (time, others) = match (own, &instants[..], dates.first().copied().or(compact)) {
        (Some(own), _, Some(date)) if own.holds == TimeContent::Numbers && is_within_day(own) => {
            (format!("{date},{}", own.name), vec![date, own.name])
        }
        (Some(own), ..) if [TimeContent::Instants, TimeContent::Numbers].contains(&own.holds) => {
            (own.name.to_owned(), Vec::new())
        }
        (_, [first, ..], date) if date.is_none() || clocks.is_empty() => ((*first).to_owned(), instants.clone()),
        (.., Some(date)) if !of_day.is_empty() => {
            (with_day(&[date]), if clocks.len() > 1 { clocks.clone() } else { dates.clone() })
        }
        _ if spread.len() > 3 => (spread.join(","), Vec::new()),
        _ if spread.len() == 3 && (counts.is_empty() || !clocks.is_empty()) => (with_day(&spread), Vec::new()),
        _ => match [&counts, &clocks, &dates].into_iter().find(|names| !names.is_empty()) {
            Some(names) => (names[0].to_owned(), names.clone()),
            None => (
                header.find(USUAL[..3].iter().copied()).map_or(String::new(), |column| column.name.clone()),
                Vec::new(),
            ),
        },
    };
    if let Some(split) = with_fraction(&all, &time) {
        return (split, None);
    }
    if time.is_empty() {
        return (time, unread_time(header, &all));
    }
    let question = format!(
        "{}: the time may be in {}. Name its column with --time, or several with commas between.",
        header.name,
        listed(&others)
    );
    let doubt = (others.len() > 1).then(|| Ambiguity::new(format!("input.time={time}"), question));
    (time, doubt)
}
