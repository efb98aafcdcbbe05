//! Reads dates and times of day that are not in ISO 8601.
//!
//! A text is cut into its date, time of day and offset, which may come in any order. chrono reads the date, by one of
//! `DATE_FORMATS`. It cannot read the others, which may be `24:00`, `37:12:05`, `08:30:00,5` or `GMT+1`.

use chrono::NaiveDate;

use crate::settings::DateOrder::{self, DayFirst, MonthFirst, YearFirst};

pub const SECOND: i64 = 1_000_000_000;

/// The years 2000 to 2100, in seconds since 1970.
pub const EPOCHS: std::ops::Range<f64> = 946_684_800.0..4_102_444_800.0;

/// In seconds, if it is a count of seconds, milliseconds, microseconds or nanoseconds since 1970 within [`EPOCHS`].
pub fn epoch_seconds(count: f64) -> Option<f64> {
    [1.0, 1e3, 1e6, 1e9].into_iter().map(|ticks| count / ticks).find(|seconds| EPOCHS.contains(seconds))
}

/// By the order of the fields and the digits of the year. A month's name is moved to the front.
const DATE_FORMATS: [(DateOrder, usize, &[&str]); 6] = [
    (DayFirst, 4, &["%d/%m/%Y/", "%b/%d/%Y/"]),
    (DayFirst, 2, &["%d/%m/%y/", "%b/%d/%y/"]),
    (MonthFirst, 4, &["%m/%d/%Y/", "%b/%d/%Y/"]),
    (MonthFirst, 2, &["%m/%d/%y/", "%b/%d/%y/"]),
    (YearFirst, 4, &["%Y/%m/%d/", "%b/%Y/%d/"]),
    (YearFirst, 2, &["%y/%m/%d/", "%b/%y/%d/"]),
];
/// How each month begins in English, German, French, Spanish, Italian, Portuguese and Dutch.
const MONTHS: [&str; 12] = [
    "jan jän ene gen",
    "feb fév fev",
    "mar mär mrz maa mrt",
    "apr avr abr",
    "may mai mag mei",
    "jun juin giu",
    "jul juil lug",
    "aug aoû aou ago",
    "sep set",
    "oct okt ott out",
    "nov",
    "dec dez déc dic",
];
const IGNORED_WORDS: &str = "t at de of st nd rd th uhr 年 月 日 mon monday tue tues tuesday wed wednesday thu thur thurs \
    thursday fri friday sat saturday sun sunday mo di mi do fr sa so";
/// Abbreviations by their hours east of UTC. Those that name several zones, such as CST and IST, are left out.
const ZONES: [(i64, &str); 10] = [
    (0, "z utc gmt wet"),
    (1, "west cet"),
    (2, "cest eet"),
    (3, "eest"),
    (9, "jst"),
    (-4, "edt"),
    (-5, "est"),
    (-6, "mdt"),
    (-7, "mst pdt"),
    (-8, "pst"),
];

/// A date, a time of day or both, before the order of day and month is known.
#[derive(Default)]
pub struct ParsedTime {
    /// The date's fields as [`DATE_FORMATS`] have them, such as `28/03/19/` or `mar/28/2019/`.
    date: String,
    /// How many numbers the date has, and how many digits each was written with.
    numbers: usize,
    digits: [usize; 3],
    has_month_name: bool,
    /// The character between the date's first two numbers.
    pub separator: Option<char>,
    /// In nanoseconds since midnight.
    pub clock: Option<i64>,
    /// In nanoseconds east of UTC.
    pub offset: Option<i64>,
}

struct Cursor<'a>(&'a str);

impl<'a> Cursor<'a> {
    fn take(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        let taken;
        (taken, self.0) = self.0.split_at(self.0.find(|symbol| !wanted(symbol)).unwrap_or(self.0.len()));
        taken
    }

    fn digits(&mut self) -> &'a str {
        self.take(|symbol| symbol.is_ascii_digit())
    }

    /// Consumes one of these symbols and the digits that follow it, if both are there.
    fn after(&mut self, symbols: &[char]) -> Option<&'a str> {
        self.0 =
            self.0.strip_prefix(symbols).filter(|rest| rest.starts_with(|symbol: char| symbol.is_ascii_digit()))?;
        Some(self.digits())
    }

    fn clock(&mut self, hours: &str) -> Option<i64> {
        let (minutes, seconds) = (self.after(&[':'])?, self.after(&[':']));
        // Some loggers put a third colon before the milliseconds.
        let fraction =
            seconds.and_then(|_| self.after(&['.', ',']).or_else(|| self.after(&[':']).filter(|ms| ms.len() == 3)));
        nanoseconds([hours, minutes, seconds.unwrap_or("0")], fraction.unwrap_or("0"))
    }

    fn offset(&mut self) -> Option<i64> {
        let sign = if self.0.starts_with('-') { -1 } else { 1 };
        let digits = self.after(&['+', '-'])?;
        let (hours, minutes) =
            if digits.len() == 4 { digits.split_at(2) } else { (digits, self.after(&[':']).unwrap_or("0")) };
        nanoseconds([hours, minutes, "0"], "0").filter(|size| *size <= 14 * 3600 * SECOND).map(|size| sign * size)
    }
}

fn zone_hours(abbreviation: &str) -> Option<i64> {
    ZONES.iter().find(|(_, names)| names.split(' ').any(|name| name == abbreviation)).map(|(hours, _)| *hours)
}

/// Digits after the decimal mark, in billionths.
pub fn billionths(digits: &str) -> i64 {
    digits.bytes().chain([b'0'; 9]).take(9).fold(0, |sum, digit| 10 * sum + i64::from(digit - b'0'))
}

fn nanoseconds(parts: [&str; 3], fraction: &str) -> Option<i64> {
    let [hours, minutes, seconds] = parts.map(|part| part.parse::<u16>().ok().map(i64::from));
    let (minutes, seconds) = (minutes.filter(|&minutes| minutes < 60)?, seconds.filter(|&seconds| seconds <= 60)?);
    Some(((hours? * 60 + minutes) * 60 + seconds) * SECOND + billionths(fraction))
}

impl ParsedTime {
    pub fn read(text: &str) -> Option<Self> {
        if text.len() > 64 {
            return None;
        }
        let mut parsed = Self::default();
        let mut rest = Cursor(text);
        while let Some(next) = rest.0.chars().next() {
            // As in `Mar 28 15:41:15 GMT+01:00 2019`, the year may follow the offset.
            let before = &text[..text.len() - rest.0.len()];
            let is_apart = [" ", "GMT", "UTC"].iter().any(|end| before.ends_with(end)) && parsed.has_month_name;
            let may_be_offset = parsed.clock.is_some() && (parsed.numbers == 0 || parsed.has_date() || is_apart);
            if next.is_ascii_digit() {
                parsed.take_number(&mut rest)?;
            } else if next.is_alphabetic() {
                let word = rest.take(char::is_alphabetic).to_lowercase();
                let is_dotted = ["a", "p"].contains(&word.as_str()) && rest.0.to_lowercase().starts_with(".m");
                rest.0 = rest.0.get(if is_dotted { 2 } else { 0 }..)?;
                parsed.take_word(&word)?;
            } else if "+-".contains(next)
                && may_be_offset
                && parsed.offset.unwrap_or(0) == 0
                && !rest.0.starts_with("- ")
            {
                parsed.offset = Some(rest.offset()?);
            } else if next.is_whitespace() || "-/.,_".contains(next) {
                parsed.separator = parsed.separator.or((parsed.numbers == 1).then_some(next));
                rest.0 = &rest.0[next.len_utf8()..];
            } else {
                return None;
            }
        }
        let is_clock_alone = parsed.date.is_empty() && parsed.clock.is_some();
        (is_clock_alone || parsed.has_date() && parsed.clock.unwrap_or(0) <= 86_400 * SECOND).then_some(parsed)
    }

    fn take_number(&mut self, rest: &mut Cursor<'_>) -> Option<()> {
        let digits = rest.digits();
        match digits.len() {
            _ if rest.0.starts_with(':') && self.clock.is_none() && (digits.len() <= 2 || self.numbers == 0) => {
                self.clock = Some(rest.clock(digits)?);
            }
            8 if self.numbers == 0 && !rest.0.is_empty() => {
                [&digits[..4], &digits[4..6], &digits[6..]]
                    .into_iter()
                    .try_for_each(|field| self.add_to_date(field))?;
            }
            6 if self.has_date() && self.clock.is_none() => {
                let fraction = rest.after(&['.', ',']).unwrap_or("0");
                self.clock = Some(nanoseconds([&digits[..2], &digits[2..4], &digits[4..]], fraction)?);
            }
            // As in `2026-03-01 08.30.00` and `2026-03-01_08-30-00`.
            1 | 2 if self.has_date() && self.clock.is_none() => {
                let parts = [digits, rest.after(&['.', '-'])?, rest.after(&['.', '-']).unwrap_or("0")];
                self.clock = Some(nanoseconds(parts, rest.after(&['.', ',']).unwrap_or("0"))?);
            }
            1 | 2 | 4 if !self.has_date() => {
                self.add_to_date(digits)?;
                // Web servers put a colon between the year and the hour.
                if self.has_date() {
                    rest.0 = rest.0.strip_prefix(':').unwrap_or(rest.0);
                }
            }
            _ => return None,
        }
        Some(())
    }

    fn add_to_date(&mut self, digits: &str) -> Option<()> {
        if self.has_date() {
            return None;
        }
        self.digits[self.numbers] = digits.len();
        self.numbers += 1;
        // chrono takes no more than two digits for a day or a month.
        self.date.extend([digits.strip_prefix("00").filter(|rest| rest.len() == 2).unwrap_or(digits), "/"]);
        Some(())
    }

    fn take_word(&mut self, word: &str) -> Option<()> {
        const HALF_DAY: i64 = 12 * 3600 * SECOND;
        let is_month = |starts: &&str| word.len() <= 10 && starts.split(' ').any(|start| word.starts_with(start));
        if ["am", "pm", "a", "p"].contains(&word) {
            let clock = self.clock.filter(|&clock| clock < HALF_DAY + 3600 * SECOND)?;
            self.clock = Some(clock % HALF_DAY + if word.starts_with('p') { HALF_DAY } else { 0 });
        } else if let Some(hours) = zone_hours(word)
            && self.clock.is_some()
        {
            self.offset = self.offset.or(Some(hours * 3600 * SECOND));
        } else if !IGNORED_WORDS.split(' ').any(|ignored| ignored == word) {
            let month = MONTHS.into_iter().find(is_month)?;
            if self.has_month_name || self.has_date() {
                return None;
            }
            self.has_month_name = true;
            self.date.insert(0, '/');
            self.date.insert_str(0, &month[..3]);
        }
        Some(())
    }

    pub fn has_date(&self) -> bool {
        self.numbers + usize::from(self.has_month_name) == 3
    }

    /// In nanoseconds since midnight, if there is no date.
    pub fn time_of_day(&self) -> Option<i64> {
        if self.has_date() { None } else { self.clock }
    }

    /// Whether it is a time of day, or a date that exists in some order of its fields.
    pub fn is_valid(&self) -> bool {
        !self.has_date() || DateOrder::ALL.iter().any(|&order| self.wall(order).is_some())
    }

    /// Whether the day cannot be mistaken for the month: the month is named, or the year comes first.
    pub fn is_unambiguous(&self) -> bool {
        !self.has_date() || self.has_month_name || self.digits[0] == 4
    }

    /// Whether day and month are the same number, as on the first of January.
    pub fn is_same_either_way(&self) -> bool {
        let mut fields = self.date.split('/').map(|field| field.trim_start_matches('0'));
        self.digits[2] == 4 && fields.next() == fields.next()
    }

    /// The local time in nanoseconds since 1970, without the offset. A year below 70 is in the 2000s.
    pub fn wall(&self, order: DateOrder) -> Option<i64> {
        let has_whole_year = self.digits.contains(&4);
        let order = match order {
            _ if self.digits[0] == 4 => YearFirst,
            YearFirst if has_whole_year && self.has_month_name => DayFirst,
            YearFirst if has_whole_year => return None,
            order => order,
        };
        let year_digits = self.digits[if order == YearFirst { 0 } else { self.numbers.checked_sub(1)? }];
        let (.., formats) = DATE_FORMATS.iter().find(|row| (row.0, row.1) == (order, year_digits))?;
        let date = formats.iter().find_map(|format| NaiveDate::parse_from_str(&self.date, format).ok())?;
        let midnight = date.and_hms_opt(0, 0, 0)?;
        midnight.and_utc().timestamp_nanos_opt()?.checked_add(self.clock.unwrap_or(0))
    }

    /// In nanoseconds since 1970, in UTC. Without an order, only an unambiguous date is read; dots mean day first.
    pub fn instant(&self, order: Option<DateOrder>) -> Option<i64> {
        let is_clear = || self.is_unambiguous() || self.is_same_either_way() || self.separator == Some('.');
        let order = order.or_else(|| is_clear().then_some(DayFirst))?;
        self.wall(order)?.checked_sub(self.offset.unwrap_or(0))
    }
}

/// An offset that follows `GMT` or `UTC` in a header, as in `Date Time, GMT-05:00`.
pub struct StatedOffset<'a> {
    pub text: &'a str,
    pub seconds: i64,
}

pub fn stated_offset(header: &str) -> Option<StatedOffset<'_>> {
    let after = ["GMT", "UTC", "gmt", "utc"].iter().find_map(|word| header.split_once(word))?.1.trim_start();
    let mut rest = Cursor(after);
    let seconds = rest.offset()? / SECOND;
    // Hours with decimals, as in `UTC+5.5`, are no whole offset.
    rest.after(&['.', ',']).is_none().then(|| StatedOffset { text: &after[..after.len() - rest.0.len()], seconds })
}

/// Whether it is an abbreviation such as `CET`, for a zone other than UTC.
pub fn abbreviates_a_zone(word: &str) -> bool {
    let is_listed = word.bytes().all(|byte| byte.is_ascii_uppercase())
        && zone_hours(&word.to_lowercase()).is_some_and(|hours| hours != 0);
    is_listed || ["CST", "CDT", "IST", "BST", "MEZ", "MESZ", "AEST", "AEDT"].contains(&word)
}

/// `18.05.30` or `18-05-30,5` as a time of day with colons. By itself it could also be a date.
pub fn dotted_clock(text: &str) -> Option<String> {
    let clock = text.replacen(['.', '-'], ":", 2);
    let has_seconds = clock.matches(':').count() == 2 && !text.contains(':');
    (has_seconds && ParsedTime::read(&clock)?.time_of_day()? <= 86_400 * SECOND).then_some(clock)
}

/// Whether the text is a time of day, or a date that exists in some order of its fields.
pub fn is_date_or_time(text: &str) -> bool {
    ParsedTime::read(text).is_some_and(|parsed| parsed.is_valid())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_instant_in_many_spellings() {
        // 2019-03-28T14:41:15Z
        let expected = Some(1_553_784_075 * SECOND);
        let plain = "2019/03/28 14:41:15|28-mar-2019 14:41:15.000|Mar 28, 2019 2:41:15 PM|28.03.2019 15:41:15 +01:00|\
            Thu Mar 28 15:41:15 GMT+01:00 2019|Thu, 28 Mar 2019 10:41:15 EDT|20190328T144115Z|2019-03-28_14-41-15|\
            28. März 2019 14:41:15|14:41:15 28.03.19|2019年3月28日 14:41:15|28/Mar/2019:09:41:15 -0500|28-Mar-19 2:41:15 p.m.|\
            Thu Mar 28 09:41:15 -0500 2019|14:41:15 UTC 28-Mar-2019";
        for text in plain.split('|') {
            assert_eq!(ParsedTime::read(text).and_then(|parsed| parsed.instant(None)), expected, "{text}");
        }
        let slashed = ParsedTime::read("3/28/19 2:41:15 PM").unwrap();
        let orders = [None, Some(DateOrder::DayFirst), Some(DateOrder::MonthFirst)];
        assert_eq!(orders.map(|order| slashed.instant(order)), [None, None, expected]);
        assert_eq!(ParsedTime::read("12:00:01,5 AM").unwrap().clock, Some(3 * SECOND / 2));
        for text in ["1.5", "1.2.3", "2019-03-28 14:41 CST", "2019-03-28 25:00", "13:00 PM", "pump 1/2/2019", "12:61"] {
            assert!(!is_date_or_time(text), "{text}");
        }
    }
}
