//! Numbers and booleans that arrive as text.

use std::borrow::Cow;

const MISSING: [&str; 8] = ["", "na", "n/a", "#n/a", "nan", "null", "none", "-"];

pub fn is_missing(text: &str) -> bool {
    text.len() <= 4 && MISSING.iter().any(|word| text.eq_ignore_ascii_case(word))
}

pub fn boolean(text: &str) -> Option<bool> {
    [("true", true), ("false", false)]
        .into_iter()
        .find(|(word, _)| text.eq_ignore_ascii_case(word))
        .map(|(_, value)| value)
}

/// Where the decimal mark is a comma, a point may group thousands, so it is no number.
pub fn number(text: &str, decimal_comma: bool) -> Option<f64> {
    let text = match decimal_comma {
        true if text.contains('.') => return None,
        true => Cow::Owned(text.replace(',', ".")),
        false => Cow::Borrowed(text),
    };
    text.parse().ok()
}

/// Only a whole number that prints back the same, so that `007` stays text.
pub fn plain_integer(text: &str) -> Option<i64> {
    let digits = text.strip_prefix('-').unwrap_or(text);
    text.parse().ok().filter(|_| text == "0" || !digits.starts_with(['0', '+']))
}
