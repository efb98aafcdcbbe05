//! Reads numbers, booleans, missing values and names from text.

use rustc_hash::FxHashMap;

const MISSING: [&str; 14] =
    ["", "na", "n/a", "#n/a", "nan", "-nan", "null", "none", "<na>", "\\n", "-", "–", "—", "--"];

/// What historians, loggers and spreadsheets write where they have no value, in [`loose`] spelling.
const ERRORS: &str = "bad badinput baddata badquality badvalue error err fault failed invalid missing nodata novalue \
    noresult nosample unknown undefined unavailable notavailable iotimeout timeout commfail commerror commfailure \
    notconnect notconnected disconnected offline shutdown intfshut scanoff outofserv outofservice ptcreated configure \
    calcfailed calcoff arcoffline overrange underrange overflow underflow overload burnout questionable nil nat nv";

/// What analysers write for a value below their limit of detection.
const BELOW_DETECTION: [&str; 7] = ["nd", "n.d.", "bdl", "<dl", "<lod", "<loq", "<mdl"];

pub fn is_missing(text: &str) -> bool {
    text.len() <= 4 && MISSING.iter().any(|word| text.eq_ignore_ascii_case(word))
}

/// Whether it is beyond the sensor's range, such as `<9.0` or `ND`. That is only a bound, so it is not learned from.
pub fn is_censored(text: &str) -> bool {
    let bound = text.strip_prefix(['<', '>', '≤', '≥']).map(|rest| rest.trim_start_matches(['=', ' ']));
    bound.is_some_and(|bound| bound.starts_with(|symbol: char| symbol.is_ascii_digit() || "-.".contains(symbol)))
        || BELOW_DETECTION.iter().any(|word| text.eq_ignore_ascii_case(word))
}

/// Whether it is an error message, such as `#DIV/0!`, `I/O Timeout`, `[-11059] No Good Data` or `???`.
pub fn is_error_text(text: &str) -> bool {
    let is_spreadsheets = text.starts_with('#') && text.ends_with(['!', '?']) || text.starts_with("Err:");
    let is_filler = text.bytes().all(|byte| b"#?*-.".contains(&byte));
    is_spreadsheets
        || is_filler
        || text.starts_with("[-") && text.contains("] ")
        || text.len() < 20 && {
            let word = loose(text);
            ERRORS.split(' ').any(|known| known == word) || word.contains("#qnan") || word.contains("#ind")
        }
}

/// Whether the text means "no value" in a column of numbers. `own` are the user's words for that.
pub fn stands_for_nothing(text: &str, own: &[String]) -> bool {
    is_missing(text)
        || own.iter().any(|word| word.eq_ignore_ascii_case(text))
        || is_error_text(text)
        || is_censored(text)
}

fn one_of(text: &str, pairs: &[[&str; 2]]) -> Option<bool> {
    pairs.iter().find_map(|pair| pair.iter().position(|word| text.eq_ignore_ascii_case(word))).map(|place| place == 1)
}

/// Reads only `true` and `false`, which a boolean column writes back unchanged.
pub fn truth(text: &str) -> Option<bool> {
    one_of(text, &[["false", "true"]])
}

pub fn boolean(text: &str) -> Option<bool> {
    let translated = [["falsch", "wahr"], ["faux", "vrai"], ["falso", "verdadero"], ["aus", "ein"]];
    one_of(text, &[["false", "true"], ["off", "on"], ["no", "yes"]]).or_else(|| one_of(text, &translated))
}

/// Reads a number. Thousands may be grouped by the other decimal mark, by spaces or by apostrophes.
#[inline]
pub fn number(text: &str, decimal_comma: bool) -> Option<f64> {
    let plain = if decimal_comma { None } else { fast_float2::parse(text).ok() };
    plain.or_else(|| grouped_number(text, decimal_comma))
}

fn grouped_number(text: &str, decimal_comma: bool) -> Option<f64> {
    let (decimal, other) = if decimal_comma { (',', '.') } else { ('.', ',') };
    let unsigned = text.strip_prefix(['-', '−', '+']).unwrap_or(text);
    let (whole, fraction) = unsigned.split_once(decimal).unwrap_or((unsigned, ""));
    let grouping = whole.chars().find(|&symbol| symbol == other || " '’\u{a0}\u{202f}".contains(symbol));
    let mut plain = String::from(if text.starts_with(['-', '−']) { "-" } else { "+" });
    for (place, group) in whole.split(grouping.unwrap_or(decimal)).enumerate() {
        let fits =
            if place == 0 { (1..=3).contains(&group.len()) && !group.starts_with('0') } else { group.len() == 3 };
        if grouping.is_some() && !(fits && is_digits(group)) {
            return None;
        }
        plain.push_str(group);
    }
    if whole.len() < unsigned.len() {
        plain.extend([".", fraction]);
    }
    fast_float2::parse(plain).ok()
}

pub fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Reads a whole number only if it prints back the same, so that `007` stays text.
pub fn plain_integer(text: &str) -> Option<i64> {
    let digits = text.strip_prefix('-').unwrap_or(text);
    if text == "0" || !digits.starts_with(['0', '+']) { text.parse().ok() } else { None }
}

/// A name without its case and its spacing.
pub fn loose(name: &str) -> String {
    name.chars()
        .filter(|&symbol| !symbol.is_whitespace() && !"_-/".contains(symbol))
        .flat_map(char::to_lowercase)
        .collect()
}

/// Whether the name, in [`loose`] spelling, is one of the `known` words, which are separated by spaces.
pub fn is_among(name: &str, known: &str) -> bool {
    let name = loose(name);
    known.split(' ').any(|known| known == name)
}

/// Numbers names in the order in which they first appear.
pub fn number_of(known: &mut FxHashMap<String, usize>, name: &str) -> usize {
    let next = known.len();
    known.get(name).copied().unwrap_or_else(|| *known.entry(name.to_owned()).or_insert(next))
}

/// The words of a name in lower case: `GPSTime (ms)` and `gps_time_ms` both end in `ms`.
pub fn words(name: &str) -> Vec<String> {
    let (mut spaced, mut last) = (String::new(), ' ');
    for symbol in name.chars() {
        if symbol.is_uppercase() && last.is_lowercase() {
            spaced.push(' ');
        }
        spaced.extend(symbol.to_lowercase());
        last = symbol;
    }
    spaced.split(|symbol: char| !symbol.is_alphabetic()).filter(|word| !word.is_empty()).map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thousands_are_read_only_in_groups_of_three() {
        let read = [("1,234.5", false), ("1.234,5", true), ("1 234,5", true), ("1'234.5", false), ("+1234,5", true)];
        read.iter().for_each(|&(text, comma)| assert_eq!(number(text, comma), Some(1234.5), "{text}"));
        assert_eq!([number("−1,5e2", true), number("1.234", true)], [Some(-150.0), Some(1234.0)]);
        for text in ["1,23", "12,34,567", "0,123", "1 2", ",123", "--1", "1,234,", "", "1,234 567"] {
            assert_eq!(number(text, false), None, "{text}");
        }
        assert_eq!([number("1.5", true), number("02.01.2025", true), number("1,2,3", true)], [None; 3]);
    }
}
