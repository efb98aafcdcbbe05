//! Which of a table's columns hold the time, judged by their names and their first rows.

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::DataType;

use super::spelling::{Written, is_moment};
use crate::io::header::{Doubt, Header};
use crate::io::text_values::{is_missing, loose, number, words};
use crate::text::listed;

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
enum Holds {
    Instants,
    Dates,
    TimesOfDay,
    Numbers,
    Other,
}

struct Candidate<'a> {
    name: &'a str,
    holds: Holds,
    varies: bool,
    numbers: Vec<f64>,
}

fn holds(cell: &str, decimal_comma: bool) -> Holds {
    match Written::read(cell).filter(|_| is_moment(cell)) {
        _ if number(cell, decimal_comma).is_some() => Holds::Numbers,
        Some(written) if !written.has_date() => Holds::TimesOfDay,
        Some(written) if written.clock.unwrap_or(0) == 0 => Holds::Dates,
        Some(_) => Holds::Instants,
        None => Holds::Other,
    }
}

impl<'a> Candidate<'a> {
    /// `None` for a column without values.
    fn new(name: &'a str, column: &ArrayRef, decimal_comma: bool) -> Option<Self> {
        let column =
            if let DataType::Duration(_) = column.data_type() { &cast(column, &DataType::Int64).ok()? } else { column };
        let texts = cast(column, &DataType::Utf8).ok().filter(|_| !column.data_type().is_nested())?;
        let cells = Vec::from_iter(texts.as_string::<i32>().iter().flatten().filter(|cell| !is_missing(cell)));
        let kinds = Vec::from_iter(cells.iter().map(|cell| holds(cell, decimal_comma)));
        let count = |kind: Holds| kinds.iter().filter(|&&other| other == kind).count();
        let most = [Holds::Other, Holds::Numbers, Holds::TimesOfDay, Holds::Dates, Holds::Instants]
            .into_iter()
            .max_by_key(|&kind| count(kind))?;
        Some(Self {
            name,
            holds: if most == Holds::Dates && count(Holds::Instants) > 0 { Holds::Instants } else { most },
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
fn rivals<'a>(mut all: Vec<&'a Candidate<'a>>) -> Vec<&'a str> {
    let rank = |one: &Candidate<'_>| {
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
fn calendar<'a>(all: &[Candidate<'a>], from: usize) -> Vec<&'a str> {
    let mut found = Vec::new();
    for names in &CALENDAR[from..] {
        let Some(part) = all.iter().find(|one| one.is_called(names) && !found.contains(&one.name)) else { break };
        found.push(part.name);
    }
    found
}

/// As `input.time` would say it. The columns that are `taken` have other roles.
pub fn choose(header: &Header, rows: &RecordBatch, taken: &[String]) -> (String, Option<Doubt>) {
    let columns =
        rows.schema_ref().fields().iter().zip(rows.columns()).filter(|(field, _)| !taken.contains(field.name()));
    let all = Vec::from_iter(
        columns.filter_map(|(field, column)| Candidate::new(field.name(), column, header.decimal_comma(field.name()))),
    );
    let of = |kind: Holds| Vec::from_iter(all.iter().filter(|one| one.holds == kind));
    let [instants, dates, clocks] = [Holds::Instants, Holds::Dates, Holds::TimesOfDay].map(|kind| rivals(of(kind)));
    let is_counting = |one: &&Candidate<'_>| {
        one.is_called(&USUAL[..5].join(" "))
            || one.is_called("date")
            || one.moves_one_way() && (one.is_called(&USUAL.join(" ")) || speaks_of_time(&words(one.name)))
    };
    let counts = rivals(of(Holds::Numbers).into_iter().filter(is_counting).collect());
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
    let is_within_day = |one: &Candidate<'_>| {
        of(Holds::Dates).iter().any(|date| date.varies)
            && one.numbers.iter().all(|&number| number <= 240_000.0)
            && !one.numbers.is_sorted()
    };
    let with_day = |date: &[&str]| [date, &of_day].concat().join(",");
    let compact = all.iter().find(|one| one.is_called("date") && !clocks.is_empty()).map(|one| one.name);
    let (time, others) = match (own, &instants[..], dates.first().copied().or(compact)) {
        (Some(own), _, Some(date)) if own.holds == Holds::Numbers && is_within_day(own) => {
            (format!("{date},{}", own.name), vec![date, own.name])
        }
        (Some(own), ..) if [Holds::Instants, Holds::Numbers].contains(&own.holds) => (own.name.to_owned(), Vec::new()),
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
    let question = format!(
        "{}: the time may be in {}. Name its column with --time, or several with commas between.",
        header.name,
        listed(&others)
    );
    let doubt = (others.len() > 1).then(|| Doubt::new(format!("input.time={time}"), question));
    (time, doubt)
}
