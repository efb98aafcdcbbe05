//! Decides which qualities are good. A code's frequency is not used, since a sensor may be dead for most of a log.

use std::collections::BTreeSet;

use super::text::{is_among, is_error_text, truth, words};
use crate::settings::input::{InputSettings, Marker};
use crate::table::header::Ambiguity;
use undrift_core::text::listed;

const GOOD_WORDS: [&str; 6] = ["ok", "okay", "valid", "validated", "true", "gut"];
/// Alarms and overrides are not listed, since the value is then still the sensor's.
const BAD_WORDS: &str = "not fault failed failure error invalid down stale disabled null offline schlecht";
/// OPC DA's good qualities.
const GOOD_CODES: std::ops::Range<f64> = 192.0..220.0;

#[derive(Clone)]
pub struct Qualities {
    pub column: String,
    /// The qualities that `input.good` lists.
    good: Vec<Marker>,
    /// The code that the column's name makes good: an OPC UA status code of 0, a validity flag of 1, and the like.
    by_name: Option<f64>,
}

/// In decimal, or in hexadecimal as OPC UA writes it.
fn code(quality: &str) -> Option<f64> {
    let hexadecimal = || u32::from_str_radix(quality.strip_prefix("0x")?, 16).ok().map(f64::from);
    quality.parse().ok().or_else(hexadecimal)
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
    // In a JSON object, the word may follow a key.
    let searched = if quality.starts_with('{') { usize::MAX } else { 1 };
    ["bad", "uncertain", "false"].iter().any(|word| begins(quality, word))
        || is_error_text(quality)
        || words(quality).iter().take(searched).any(|word| is_among(word, BAD_WORDS))
}

impl Qualities {
    pub fn new(column: String, settings: &InputSettings) -> Self {
        let conventions =
            [("statuscode", 0.0), ("questionable", 0.0), ("validity", 1.0), ("valid", 1.0), ("isgood", 1.0)];
        let name = words(&column);
        let ends_in = |ending: &str| (0..name.len()).any(|from| name[from..].concat() == ending);
        let by_name = conventions.into_iter().find(|(ending, _)| ends_in(ending)).map(|(_, code)| code);
        Self { column, good: settings.good.clone(), by_name }
    }

    fn is_usually_good(&self, quality: &str) -> bool {
        if let Some((code, good)) = code(quality).or(truth(quality).map(f64::from)).zip(self.by_name) {
            return code == good || GOOD_CODES.contains(&code);
        }
        match &words(quality)[..] {
            _ if begins(quality, "good") => true,
            [no, word] if no == "no" => is_among(word, BAD_WORDS),
            [first, ..] if GOOD_WORDS.contains(&first.as_str()) => true,
            _ => code(quality).is_some_and(|code| GOOD_CODES.contains(&code)),
        }
    }

    /// Whether the column's name says which code is good.
    pub fn has_convention(&self) -> bool {
        self.by_name.is_some()
    }

    pub fn is_good(&self, quality: &str) -> bool {
        if self.good.is_empty() { self.is_usually_good(quality) } else { self.good.iter().any(|good| good.is(quality)) }
    }

    /// Unless the user has listed the good ones, a word that is not known to be good need not be bad.
    pub fn is_bad(&self, quality: &str) -> bool {
        !self.is_good(quality)
            && (!self.good.is_empty() || code(quality).is_some() || truth(quality).is_some() || is_plainly_bad(quality))
    }

    /// Asks if no quality that was `seen` counts as good, though one may be. That one then does, so `check` can go on.
    pub fn settle(&mut self, seen: &BTreeSet<String>) -> Option<Ambiguity> {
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
        // Any example would be a guess, and a wrong one loses all the good values.
        Some(Ambiguity::new("", question))
    }
}
