//! Which qualities are good. How often a code occurs says nothing: a sensor may be dead for most of a log.

use std::collections::BTreeSet;

use crate::io::header::Doubt;
use crate::io::long::names::is_among;
use crate::io::settings::{InputSettings, Marker};
use crate::io::text_values::{is_error_text, words};
use crate::text::listed;

const GOOD_WORDS: [&str; 6] = ["ok", "okay", "valid", "validated", "true", "gut"];
/// An alarm or an override is none of these: the value is then still the sensor's.
const BAD_WORDS: &str = "not fault failed failure error invalid down stale disabled null offline schlecht";
/// OPC DA's good qualities.
const GOOD_CODES: std::ops::Range<f64> = 192.0..220.0;

#[derive(Clone)]
pub struct Qualities {
    pub column: String,
    /// The user's.
    good: Vec<Marker>,
    /// The code that the column's name makes good: an OPC UA status code of 0, or a validity flag of 1.
    by_name: Option<f64>,
}

fn begins(quality: &str, word: &str) -> bool {
    quality.get(..word.len()).is_some_and(|start| start.eq_ignore_ascii_case(word))
}

/// One of OPC's three words, alone or with a reason as in `Bad_NoCommunication`.
pub fn is_opc_word(quality: &str) -> bool {
    let is_reason = |rest: &str| rest.is_empty() || rest.starts_with(['_', ',', ':']);
    ["good", "bad", "uncertain"].into_iter().any(|word| begins(quality, word) && is_reason(&quality[word.len()..]))
}

fn is_plainly_bad(quality: &str) -> bool {
    ["bad", "uncertain", "false"].iter().any(|word| begins(quality, word))
        || is_error_text(quality)
        || words(quality).iter().any(|word| BAD_WORDS.split(' ').any(|bad| bad == word))
}

impl Qualities {
    pub fn new(column: String, settings: &InputSettings) -> Self {
        let conventions = [("statuscode", 0.0), ("validity valid", 1.0)];
        let by_name = conventions.into_iter().find(|(names, _)| is_among(&column, names)).map(|(_, code)| code);
        Self { column, good: settings.good.clone(), by_name }
    }

    fn is_usually_good(&self, quality: &str) -> bool {
        let word = quality.trim_start_matches('{').split(|mark: char| !mark.is_alphabetic()).next().unwrap_or("");
        begins(quality, "good")
            || GOOD_WORDS.iter().any(|good| good.eq_ignore_ascii_case(word))
            || quality.parse().is_ok_and(|code| GOOD_CODES.contains(&code) || self.by_name == Some(code))
    }

    pub fn is_good(&self, quality: &str) -> bool {
        if self.good.is_empty() { self.is_usually_good(quality) } else { self.good.iter().any(|good| good.is(quality)) }
    }

    /// Unless the user has listed the good ones, a word that is not known to be good need not be bad.
    pub fn is_bad(&self, quality: &str) -> bool {
        !self.is_good(quality) && (!self.good.is_empty() || quality.parse::<f64>().is_ok() || is_plainly_bad(quality))
    }

    /// Asks where none of the qualities that were `seen` counts as good, though one may be. Afterwards that one
    /// does, so that `check` can go on.
    pub fn settle(&mut self, seen: &BTreeSet<String>) -> Option<Doubt> {
        if seen.iter().any(|quality| self.is_good(quality)) {
            return None;
        }
        let may_be_good = |quality: &&String| {
            if self.good.is_empty() { !is_plainly_bad(quality) } else { self.is_usually_good(quality) }
        };
        let answer = seen.iter().find(may_be_good)?;
        let known = if self.good.is_empty() { "known to be good" } else { "good by the settings or the model" };
        let question = format!(
            "column `{}` holds {}, and none of these is {known}. Say which are with input.good, or set input.quality to ''.",
            self.column,
            listed(&Vec::from_iter(seen))
        );
        self.good = vec![Marker::Word(answer.clone())];
        Some(Doubt::new(format!("input.good={answer}"), question))
    }
}
