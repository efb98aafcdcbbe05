//! Rows that cannot be used, and why.

use std::collections::{BTreeMap, BTreeSet};

/// What is wrong with a row.
#[derive(Clone)]
pub struct Flaw {
    /// The same for all rows with this kind of flaw, so that they can be counted.
    pub kind: String,
    /// The offending value, if there is one.
    pub value: Option<String>,
}

impl Flaw {
    pub fn reason(&self) -> String {
        const SHOWN: usize = 60;
        self.value.as_ref().map_or_else(
            || self.kind.clone(),
            |value| format!("{}: {:?}", self.kind, value.chars().take(SHOWN).collect::<String>()),
        )
    }
}

#[derive(Clone)]
pub struct Reject {
    /// The line of a text file, or else the row; both count from one.
    pub position: u64,
    pub flaw: Flaw,
    pub original: Vec<u8>,
}

/// What became of the rows that were read.
#[derive(Clone, Default)]
pub struct Tally {
    pub accepted: u64,
    pub rejected: u64,
    /// Left out by `from`, `until` or `devices`.
    pub unselected: u64,
    /// The devices of `devices` that the input has.
    pub asked_for: BTreeSet<String>,
    /// Channel values that were NaN or infinite.
    pub non_finite: u64,
    /// For each kind of flaw: how many rows had it, and the first.
    pub flaws: BTreeMap<String, (u64, String)>,
}

impl Tally {
    pub fn count(&mut self, source: &str, rejects: &[Reject]) {
        self.rejected += rejects.len() as u64;
        for reject in rejects {
            let first = || (0, format!("{source}:{}: {}", reject.position, reject.flaw.reason()));
            self.flaws.entry(reject.flaw.kind.clone()).or_insert_with(first).0 += 1;
        }
    }

    /// Says which of the devices that the user asked for have no rows.
    pub fn absentees(&self, devices: &[String]) -> Option<String> {
        let absent: Vec<&String> = devices.iter().filter(|name| !self.asked_for.contains(*name)).collect();
        (!absent.is_empty())
            .then(|| format!("The input has no device named {}. Check --devices.", crate::text::listed(&absent)))
    }

    /// The commonest flaws, a line each.
    pub fn explanation(&self) -> Vec<String> {
        let mut flaws: Vec<&(u64, String)> = self.flaws.values().collect();
        flaws.sort_by_key(|(count, _)| std::cmp::Reverse(*count));
        flaws.iter().take(3).map(|(count, first)| format!("{count} like {first}")).collect()
    }

    /// Why the input as a whole is of no use, if most of it was rejected.
    pub fn failure(&self) -> Option<String> {
        (self.rejected > self.accepted + self.unselected).then(|| {
            let total = self.rejected + self.accepted + self.unselected;
            format!(
                "{} of {total} rows were rejected: {}. Mend the input, or say how it is written with the settings input.time_format (such as '%d.%m.%Y %H:%M:%S'), input.decimal or input.separator.",
                self.rejected,
                self.explanation().join("; ")
            )
        })
    }
}
