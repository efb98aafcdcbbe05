//! Which of a table's columns hold the time, judged by their names and their first rows.

use arrow_array::{ArrayRef, RecordBatch};
use arrow_cast::cast;
use arrow_schema::DataType;

use crate::table::cells::strings;
use crate::table::header::{Ambiguity, Header};
use crate::time::parts::{fraction_digits, has_time_word};
use crate::time::spelling::{ParsedTime, dotted_clock, epoch_seconds, is_date_or_time};
use crate::values::text::{is_missing, loose, number, words};
use TimeContent::{Dates, Instants, Numbers, Other, TimesOfDay};
use undrift_core::text::listed;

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
    /// Whether some cell equals the one before it.
    repeats: bool,
    /// Whether most cells are like `18.05.30`, and whether most hold something like `18:05`.
    may_be_dotted_clock: bool,
    has_colons: bool,
    numbers: Vec<f64>,
}

fn holds(cell: &str, decimal_comma: bool) -> TimeContent {
    match ParsedTime::read(cell).filter(ParsedTime::is_valid) {
        _ if number(cell, decimal_comma).is_some() => Numbers,
        Some(parsed) if !parsed.has_date() => TimesOfDay,
        Some(parsed) if parsed.clock.unwrap_or(0) == 0 => Dates,
        Some(_) => Instants,
        None => Other,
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
        if column.data_type().is_nested() {
            return None;
        }
        let texts = strings(column).ok()?;
        let cells = Vec::from_iter(texts.iter().flatten().filter(|cell| !is_missing(cell)));
        let kinds = Vec::from_iter(cells.iter().map(|cell| holds(cell, decimal_comma)));
        let count = |kind: TimeContent| kinds.iter().filter(|&&other| other == kind).count();
        let most = [Other, Numbers, TimesOfDay, Dates, Instants].into_iter().max_by_key(|&kind| count(kind))?;
        let are_most = |holds: fn(&str) -> bool| 2 * cells.iter().filter(|cell| holds(cell)).count() > cells.len();
        Some(Self {
            name,
            repeats: cells.windows(2).any(|pair| pair[0] == pair[1]),
            may_be_dotted_clock: cells.iter().all(|cell| dotted_clock(cell).is_some() || !is_date_or_time(cell))
                && are_most(|cell| dotted_clock(cell).is_some()),
            has_colons: are_most(has_hour_and_minute),
            holds: if most == Dates && count(Instants) > 0 { Instants } else { most },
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

/// The names of the candidates that tie for the best rank.
fn likeliest<'a>(mut all: Vec<&'a TimeCandidate<'a>>) -> Vec<&'a str> {
    let rank = |one: &TimeCandidate<'_>| {
        let usual = USUAL.iter().position(|usual| *usual == loose(one.name)).unwrap_or(USUAL.len());
        (usual, !one.varies, !has_time_word(&words(one.name)))
    };
    let best = all.iter().map(|one| rank(one)).min();
    all.retain(|one| Some(rank(one)) == best);
    all.iter().map(|one| one.name).collect()
}

/// The columns for the fields of [`CALENDAR`] from `from` on, up to the first that is missing.
fn calendar<'a>(all: &[TimeCandidate<'a>], from: usize) -> Vec<&'a str> {
    let mut found = Vec::new();
    for names in &CALENDAR[from..] {
        let Some(part) = all.iter().find(|one| one.is_called(names) && !found.contains(&one.name)) else { break };
        found.push(part.name);
    }
    found
}

/// `18.05.30` could be a date. It is the time of day if its column is not named as a date, and another holds that.
fn find_dotted_clock(all: &mut [TimeCandidate<'_>]) {
    let is_dated = |one: &TimeCandidate<'_>| loose(one.name).contains("dat");
    let is_clock = |one: &TimeCandidate<'_>| {
        one.may_be_dotted_clock && !is_dated(one) && (one.holds == Other || has_time_word(&words(one.name)))
    };
    let has_date = all.iter().any(|one| !is_clock(one) && (one.holds == Dates || is_dated(one)));
    if let Some(clock) = all.iter_mut().find(|one| has_date && is_clock(one)) {
        clock.holds = TimesOfDay;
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
        let is_twin =
            is_seconds && stem == own_stem && whole.holds == Numbers && (time.is_empty() || time == whole.name);
        (is_twin || is_bare && time == whole.name && whole.repeats)
            && fraction.holds == Numbers
            && fraction.numbers.iter().all(is_within)
            && whole.numbers.iter().all(|number| number.fract() == 0.0)
    };
    all.array_windows().find(is_pair).map(|[whole, fraction]| format!("{},{}", whole.name, fraction.name))
}

/// Asks about a column that looks like a time but was not chosen, since the rows' order would be used silently.
fn unread_time(header: &Header, all: &[TimeCandidate<'_>]) -> Option<Ambiguity> {
    let is_epoch = |one: &TimeCandidate<'_>| {
        one.moves_one_way() && one.numbers.iter().all(|&count| epoch_seconds(count).is_some())
    };
    let may_be_time = |one: &&TimeCandidate<'_>| match one.holds {
        Numbers => is_epoch(one),
        _ => one.varies && (one.has_colons || one.may_be_dotted_clock),
    };
    let name = all.iter().find(may_be_time)?.name;
    let question = format!(
        "{}: no column is named or written as a time, but `{name}` looks like one. Name it with --time, with input.time_format if it is text; or give --time '' for the rows' order.",
        header.name
    );
    Some(Ambiguity::new(format!("input.time={name}"), question))
}

/// The value for `input.time`. It adds an ambiguity if the choice is not clear. The `taken` columns have other roles.
pub fn choose(header: &Header, rows: &RecordBatch, taken: &[String], ambiguities: &mut Vec<Ambiguity>) -> String {
    let columns =
        rows.schema_ref().fields().iter().zip(rows.columns()).filter(|(field, _)| !taken.contains(field.name()));
    let candidates =
        columns.map(|(field, cells)| TimeCandidate::new(field.name(), cells, header.decimal_comma(field.name())));
    let mut all = Vec::from_iter(candidates.flatten());
    find_dotted_clock(&mut all);
    let of = |kind: TimeContent| Vec::from_iter(all.iter().filter(|one| one.holds == kind));
    let [instants, dates, clocks] = [Instants, Dates, TimesOfDay].map(|kind| likeliest(of(kind)));
    let is_counting = |one: &&TimeCandidate<'_>| {
        one.is_called(&USUAL[..5].join(" "))
            || one.is_called("date")
            || one.moves_one_way() && (one.is_called(&USUAL.join(" ")) || has_time_word(&words(one.name)))
    };
    let counts = likeliest(of(Numbers).into_iter().filter(is_counting).collect());
    let fields = calendar(&all, 0);
    let hours = calendar(&all, 3);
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
    // A number beside a varying date may be a time of day, such as 1430, and must not be taken for a count.
    let is_within_day = |one: &TimeCandidate<'_>| {
        of(Dates).iter().any(|date| date.varies)
            && one.numbers.iter().all(|&number| number <= 240_000.0)
            && !one.numbers.is_sorted()
    };
    let with_day = |date: &[&str]| [date, &of_day].concat().join(",");
    let compact = all.iter().find(|one| one.is_called("date") && !clocks.is_empty()).map(|one| one.name);
    let by_name = header.find(USUAL[..3].iter().copied());
    let (time, others) = match (own, &instants[..], dates.first().copied().or(compact)) {
        (Some(own), _, Some(date)) if own.holds == Numbers && is_within_day(own) => {
            (format!("{date},{}", own.name), vec![date, own.name])
        }
        (Some(own), ..) if [Instants, Numbers].contains(&own.holds) => (own.name.to_owned(), Vec::new()),
        (_, [first, ..], date) if date.is_none() || clocks.is_empty() => ((*first).to_owned(), instants.clone()),
        (.., Some(date)) if !of_day.is_empty() => {
            (with_day(&[date]), if clocks.len() > 1 { clocks.clone() } else { dates.clone() })
        }
        _ if fields.len() > 3 => (fields.join(","), Vec::new()),
        _ if fields.len() == 3 && (counts.is_empty() || !clocks.is_empty()) => (with_day(&fields), Vec::new()),
        _ => match [&counts, &clocks, &dates].into_iter().find(|names| !names.is_empty()) {
            Some(names) => (names[0].to_owned(), names.clone()),
            None => (by_name.map_or(String::new(), |column| column.name.clone()), Vec::new()),
        },
    };
    if let Some(split) = with_fraction(&all, &time) {
        return split;
    }
    if time.is_empty() {
        ambiguities.extend(unread_time(header, &all));
    } else if others.len() > 1 {
        let question = format!(
            "{}: the time may be in {}. Name its column with --time, or several with commas between.",
            header.name,
            listed(&others)
        );
        ambiguities.push(Ambiguity::new(format!("input.time={time}"), question));
    }
    time
}
