//! Dates and times of day, in the ways that people and their programs write them.

use chrono::NaiveDate;

use crate::settings::input::DateOrder;

pub const SECOND: i64 = 1_000_000_000;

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
const IDLE_WORDS: &str = "t at de of st nd rd th uhr 年 月 日 mon monday tue tues tuesday wed wednesday thu thur thurs \
    thursday fri friday sat saturday sun sunday mo di mi do fr sa so";
/// In hours. Those that name several zones, such as CST and IST, are left out.
const ZONES: [(&str, i64); 16] = [
    ("z", 0),
    ("utc", 0),
    ("gmt", 0),
    ("wet", 0),
    ("west", 1),
    ("cet", 1),
    ("cest", 2),
    ("eet", 2),
    ("eest", 3),
    ("jst", 9),
    ("edt", -4),
    ("est", -5),
    ("mdt", -6),
    ("mst", -7),
    ("pdt", -7),
    ("pst", -8),
];

/// A time as far as its spelling tells.
#[derive(Clone, Default, PartialEq)]
pub struct ParsedTime {
    /// The date's numbers, each with its count of digits.
    numbers: Vec<(u32, usize)>,
    named_month: Option<u32>,
    /// What stands between the date's first two numbers.
    pub mark: Option<char>,
    /// In nanoseconds since midnight, and east of UTC.
    pub clock: Option<i64>,
    pub offset: Option<i64>,
}

struct Cursor<'a>(&'a str);

impl<'a> Cursor<'a> {
    fn take(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        let taken;
        (taken, self.0) = self.0.split_at(self.0.find(|mark| !wanted(mark)).unwrap_or(self.0.len()));
        taken
    }

    fn digits(&mut self) -> &'a str {
        self.take(|mark| mark.is_ascii_digit())
    }

    /// The digits after one of these marks.
    fn after(&mut self, marks: &[char]) -> Option<&'a str> {
        self.0 = self.0.strip_prefix(marks).filter(|rest| rest.starts_with(|mark: char| mark.is_ascii_digit()))?;
        Some(self.digits())
    }

    fn clock(&mut self, hours: &str) -> Option<i64> {
        let (minutes, seconds) = (self.after(&[':'])?, self.after(&[':']));
        // Some loggers put a third colon before the milliseconds.
        let fraction =
            seconds.and_then(|_| self.after(&['.', ',']).or_else(|| self.after(&[':']).filter(|ms| ms.len() == 3)));
        ticks([hours, minutes, seconds.unwrap_or("0")], fraction.unwrap_or("0"))
    }

    fn offset(&mut self) -> Option<i64> {
        let sign = if self.0.starts_with('-') { -1 } else { 1 };
        let digits = self.after(&['+', '-'])?;
        let (hours, minutes) =
            if digits.len() == 4 { digits.split_at(2) } else { (digits, self.after(&[':']).unwrap_or("0")) };
        ticks([hours, minutes, "0"], "0").filter(|size| *size <= 14 * 3600 * SECOND).map(|size| sign * size)
    }
}

/// Digits after the decimal mark, in billionths.
pub fn billionths(digits: &str) -> i64 {
    digits.bytes().chain([b'0'; 9]).take(9).fold(0, |sum, digit| 10 * sum + i64::from(digit - b'0'))
}

fn ticks(parts: [&str; 3], fraction: &str) -> Option<i64> {
    let [hours, minutes, seconds] = parts.map(|part| part.parse::<u16>().ok().map(i64::from));
    let (minutes, seconds) = (minutes.filter(|&minutes| minutes < 60)?, seconds.filter(|&seconds| seconds <= 60)?);
    Some(((hours? * 60 + minutes) * 60 + seconds) * SECOND + billionths(fraction))
}

impl ParsedTime {
    pub fn read(text: &str) -> Option<Self> {
        let (mut written, mut rest) = (Self::default(), Cursor(Some(text).filter(|text| text.len() <= 64)?));
        while let Some(next) = rest.0.chars().next() {
            // As in `Mar 28 15:41:15 GMT+01:00 2019`, the year may follow the offset.
            let before = &text[..text.len() - rest.0.len()];
            let is_apart = [" ", "GMT", "UTC"].iter().any(|end| before.ends_with(end)) && written.named_month.is_some();
            let may_be_offset =
                written.clock.is_some() && (written.numbers.is_empty() || written.has_date() || is_apart);
            if next.is_ascii_digit() {
                written.take_number(&mut rest)?;
            } else if next.is_alphabetic() {
                let word = rest.take(char::is_alphabetic).to_lowercase();
                let is_dotted = ["a", "p"].contains(&word.as_str()) && rest.0.to_lowercase().starts_with(".m");
                rest.0 = rest.0.get(if is_dotted { 2 } else { 0 }..)?;
                written.take_word(&word)?;
            } else if "+-".contains(next)
                && may_be_offset
                && written.offset.unwrap_or(0) == 0
                && !rest.0.starts_with("- ")
            {
                written.offset = Some(rest.offset()?);
            } else if next.is_whitespace() || "-/.,_".contains(next) {
                written.mark = written.mark.or((written.numbers.len() == 1).then_some(next));
                rest.0 = &rest.0[next.len_utf8()..];
            } else {
                return None;
            }
        }
        let is_clock_alone = written.numbers.is_empty() && written.named_month.is_none() && written.clock.is_some();
        (is_clock_alone || written.has_date() && written.clock.unwrap_or(0) <= 86_400 * SECOND).then_some(written)
    }

    fn take_number(&mut self, rest: &mut Cursor<'_>) -> Option<()> {
        let digits = rest.digits();
        match digits.len() {
            _ if rest.0.starts_with(':') && self.clock.is_none() && (digits.len() <= 2 || self.numbers.is_empty()) => {
                self.clock = Some(rest.clock(digits)?);
            }
            8 if self.numbers.is_empty() && !rest.0.is_empty() => {
                self.numbers = [0..4, 4..6, 6..8].map(|at| (digits[at.clone()].parse().unwrap_or(0), at.len())).into();
            }
            6 if self.has_date() && self.clock.is_none() => {
                let fraction = rest.after(&['.', ',']).unwrap_or("0");
                self.clock = Some(ticks([&digits[..2], &digits[2..4], &digits[4..]], fraction)?);
            }
            // As in `2026-03-01 08.30.00` and `2026-03-01_08-30-00`.
            1 | 2 if self.has_date() && self.clock.is_none() => {
                let parts = [digits, rest.after(&['.', '-'])?, rest.after(&['.', '-']).unwrap_or("0")];
                self.clock = Some(ticks(parts, rest.after(&['.', ',']).unwrap_or("0"))?);
            }
            1 | 2 | 4 if !self.has_date() => {
                self.numbers.push((digits.parse().ok()?, digits.len()));
                // Web servers put a colon between the year and the hour.
                rest.0 = rest.0.strip_prefix(':').filter(|_| self.has_date()).unwrap_or(rest.0);
            }
            _ => return None,
        }
        Some(())
    }

    fn take_word(&mut self, word: &str) -> Option<()> {
        const HALF_DAY: i64 = 12 * 3600 * SECOND;
        let is_month = |starts: &&str| word.len() <= 10 && starts.split(' ').any(|start| word.starts_with(start));
        if ["am", "pm", "a", "p"].contains(&word) {
            let clock = self.clock.filter(|&clock| clock < HALF_DAY + 3600 * SECOND)?;
            self.clock = Some(clock % HALF_DAY + if word.starts_with('p') { HALF_DAY } else { 0 });
        } else if let Some((_, hours)) = ZONES.iter().find(|(name, _)| *name == word && self.clock.is_some()) {
            self.offset = self.offset.or(Some(hours * 3600 * SECOND));
        } else if !IDLE_WORDS.split(' ').any(|idle| idle == word) {
            self.named_month =
                Some(MONTHS.iter().position(is_month).filter(|_| self.named_month.is_none())? as u32 + 1);
        }
        Some(())
    }

    pub fn has_date(&self) -> bool {
        self.numbers.len() + usize::from(self.named_month.is_some()) == 3
    }

    /// Whether its day cannot be taken for its month.
    pub fn is_plain(&self) -> bool {
        !self.has_date() || self.named_month.is_some() || self.numbers[0].1 == 4
    }

    /// Whether day and month are the same number, as on the first of January.
    pub fn is_same_either_way(&self) -> bool {
        matches!(self.numbers[..], [first, second, (_, 4)] if first.0 == second.0)
    }

    pub fn has_whole_year(&self) -> bool {
        self.numbers.iter().any(|(_, digits)| *digits == 4)
    }

    /// In nanoseconds since 1970, as the clock on the wall shows it.
    pub fn wall(&self, order: DateOrder) -> Option<i64> {
        let is_year_first = self.numbers.first()?.1 == 4 || order == DateOrder::YearFirst && !self.has_whole_year();
        let (year, month, day) = match (&self.numbers[..], self.named_month) {
            (&[year, day], Some(month)) if is_year_first => (year, month, day),
            (&[day, year], Some(month)) => (year, month, day),
            (&[year, month, day], None) if is_year_first => (year, month.0, day),
            (&[day, month, year], None) if order == DateOrder::DayFirst => (year, month.0, day),
            (&[month, day, year], None) if order == DateOrder::MonthFirst => (year, month.0, day),
            _ => return None,
        };
        let year = match year {
            (year, 4) => year,
            (year @ ..70, 2) => 2000 + year,
            (year, 2) => 1900 + year,
            _ => return None,
        };
        let midnight = NaiveDate::from_ymd_opt(year as i32, month, day.0)?.and_hms_opt(0, 0, 0)?;
        midnight.and_utc().timestamp_nanos_opt()?.checked_add(self.clock.unwrap_or(0))
    }

    /// Without an order, only a spelling that leaves no doubt is read: nobody puts the month first between points.
    pub fn instant(&self, order: Option<DateOrder>) -> Option<i64> {
        let order =
            order
                .or((self.is_plain() || self.is_same_either_way() || self.mark == Some('.'))
                    .then_some(DateOrder::DayFirst))?;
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
    let is_listed = ZONES.iter().any(|(name, hours)| *hours != 0 && name.to_uppercase() == word);
    is_listed || ["CST", "CDT", "IST", "BST", "MEZ", "MESZ", "AEST", "AEDT"].contains(&word)
}

/// `18.05.30` or `18-05-30,5` as a time of day with colons. By itself it could also be a date.
pub fn dotted_clock(text: &str) -> Option<String> {
    let clock = text.replacen(['.', '-'], ":", 2);
    let has_seconds = clock.matches(':').count() == 2 && !text.contains(':');
    let written = ParsedTime::read(&clock).filter(|written| !written.has_date())?;
    (has_seconds && written.clock? <= 86_400 * SECOND).then_some(clock)
}

/// Whether the text is a date or a time of day in any order.
pub fn is_moment(text: &str) -> bool {
    let is_real =
        |written: ParsedTime| !written.has_date() || DateOrder::ALL.iter().any(|&order| written.wall(order).is_some());
    ParsedTime::read(text).is_some_and(is_real)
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
            assert_eq!(ParsedTime::read(text).and_then(|written| written.instant(None)), expected, "{text}");
        }
        let slashed = ParsedTime::read("3/28/19 2:41:15 PM").unwrap();
        let orders = [None, Some(DateOrder::DayFirst), Some(DateOrder::MonthFirst)];
        assert_eq!(orders.map(|order| slashed.instant(order)), [None, None, expected]);
        assert_eq!(ParsedTime::read("12:00:01,5 AM").unwrap().clock, Some(3 * SECOND / 2));
        for text in ["1.5", "1.2.3", "2019-03-28 14:41 CST", "2019-03-28 25:00", "13:00 PM", "pump 1/2/2019", "12:61"] {
            assert!(!is_moment(text), "{text}");
        }
    }
}
