//! Measures how the reference's columns report: their gaps, their signs, and the values at which they rest.

use std::collections::BTreeMap;

use super::detection::has_word;
use super::sample::ReferenceSample;
use undrift_core::model::reporting::{ColumnReporting, ReportingStats};
use undrift_core::model::roles::Roles;
use undrift_core::numeric::quantile;
use undrift_formats::settings::input::InputSettings;
use undrift_train::replay::{ReferenceEpisode, values_of};

/// A pause is usual if this share of the devices kept within it. The others may have had an outage.
const USUAL_SHARE: f64 = 0.9;
/// A resting value fills at least this share of a column's rows.
const RESTING_SHARE: f64 = 0.02;
/// It is also this many times as common as the next value on either side, which rounding alone would not give.
const RESTING_EXCESS: usize = 5;
/// Quantities whose zero is a convention, so they may turn negative even if a summer's reference never does.
const SIGNED_WORDS: &str = "temp temperature celsius degc degf dew dewpoint ambient outdoor altitude elevation";

pub fn measure(sample: &ReferenceSample, roles: &Roles, settings: &InputSettings) -> ReportingStats {
    let episodes = sample.episodes(None);
    let of_column = |(column, name): (usize, &String)| {
        let mut sorted = Vec::from_iter(values_of(&episodes, column).filter(|value| value.is_finite()));
        sorted.sort_unstable_by(f64::total_cmp);
        let was_negative = sorted.first().is_some_and(|&least| least < 0.0);
        let may_be_negative = settings.validity(name).min.map_or(has_word(name, SIGNED_WORDS), |min| min < 0.0);
        let gaps = longest_gaps(&episodes, column);
        ColumnReporting {
            on_every_device: gaps.iter().all(Option::is_some),
            longest_gap: quantile(&mut Vec::from_iter(gaps.into_iter().flatten()), USUAL_SHARE),
            never_negative: !sorted.is_empty() && !was_negative && !may_be_negative,
            crosses_zero: was_negative && sorted.contains(&0.0) && atom(&sorted, 0.0).is_none(),
            resting: resting(&sorted),
        }
    };
    ReportingStats {
        columns: roles.values().enumerate().map(of_column).collect(),
        longest_pause: quantile(&mut sample.longest_pauses(), USUAL_SHARE),
    }
}

/// How often the value occurs, if it is an atom of the column's distribution.
fn atom(sorted: &[f64], value: f64) -> Option<usize> {
    let run =
        |value: f64| sorted.partition_point(|&other| other < value)..sorted.partition_point(|&other| other <= value);
    let own = run(value);
    let neighbours = [own.start.wrapping_sub(1), own.end].map(|at| sorted.get(at).map_or(1, |&other| run(other).len()));
    let stands_out = neighbours.iter().all(|&count| own.len() >= RESTING_EXCESS * count);
    (stands_out && own.len() as f64 >= RESTING_SHARE * sorted.len() as f64).then_some(own.len())
}

/// The commonest atom at zero or at an end of the range. One in between is more likely a set point.
fn resting(sorted: &[f64]) -> Option<f64> {
    let atoms = [*sorted.first()?, *sorted.last()?, 0.0].map(|value| Some((atom(sorted, value)?, value)));
    atoms.into_iter().flatten().max_by_key(|(count, _)| *count).map(|(_, value)| value)
}

/// For each device, the most rows between two values of the column; `None` if it had no value.
fn longest_gaps(episodes: &[ReferenceEpisode<'_>], column: usize) -> Vec<Option<f64>> {
    let mut by_device = BTreeMap::<usize, Option<f64>>::new();
    let mut gap: Option<f64> = None;
    for episode in episodes {
        let longest = by_device.entry(episode.device).or_default();
        if !episode.follows {
            gap = None;
        }
        for row in episode.rows() {
            if row[column].is_finite() {
                *longest = Some(longest.unwrap_or(0.0).max(gap.unwrap_or(0.0)));
                gap = Some(0.0);
            } else {
                gap = gap.map(|rows| rows + 1.0);
            }
        }
    }
    by_device.into_values().collect()
}
