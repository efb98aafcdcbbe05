//! Tells a machine that is off from one in which a column merely rests at zero, as a car's speed does at traffic
//! lights. Only the first gives rows that should not be learned from.

use undrift_core::model::roles::Roles;
use undrift_core::numeric::quantile;
use undrift_train::replay::ReferenceEpisode;

/// A channel stands still if its interquartile range shrinks to this share.
const STILL: f64 = 0.1;
/// A channel has left its working range if its median moves by this many interquartile ranges.
const AWAY: f64 = 2.0;
/// One channel in this many may carry on unchanged, as the ambient temperature does.
const CHANNELS_FOR_AN_EXCEPTION: usize = 5;
/// Two columns rest together if both do in this share of the rows in which either does.
const TOGETHER: f64 = 0.8;

/// A column that stays at zero for long periods.
#[derive(Clone)]
pub struct RestingColumn {
    pub column: usize,
    /// The share of the rows in which it rests.
    pub share: f64,
    /// A value between zero and its others.
    pub below: f64,
}

impl RestingColumn {
    fn rests(&self, row: &[f64]) -> bool {
        row[self.column].abs() < self.below
    }
}

struct Quartiles {
    median: f64,
    interquartile: f64,
}

fn quartiles(values: impl Iterator<Item = f64>) -> Option<Quartiles> {
    let mut values = Vec::from_iter(values.filter(|value| value.is_finite()));
    let interquartile = quantile(&mut values, 0.75)? - quantile(&mut values, 0.25)?;
    Some(Quartiles { median: quantile(&mut values, 0.5)?, interquartile })
}

/// Whether the other channels stand still or leave their working range while this column rests.
fn stops_the_machine(resting: &RestingColumn, rows: &[&[f64]], channels: &[usize]) -> bool {
    let stops = |&channel: &usize| {
        let of = |rests: bool| quartiles(rows.iter().filter(|row| resting.rests(row) == rests).map(|row| row[channel]));
        let (off, running) = (of(true)?, of(false)?);
        let is_still = off.interquartile <= STILL * running.interquartile;
        let is_away = (off.median - running.median).abs() > AWAY * running.interquartile;
        // A channel that hardly ever moves is no evidence either way.
        (running.interquartile > 0.0 || is_away).then_some(is_still || is_away)
    };
    let votes = Vec::from_iter(channels.iter().filter(|&&channel| channel != resting.column).filter_map(stops));
    let exceptions = votes.iter().filter(|stops| !**stops).count();
    votes.len() >= 2 && exceptions <= votes.len() / CHANNELS_FOR_AN_EXCEPTION
}

/// The columns whose zeros show that the machine is off, if any. `candidates` are sorted by rising share, and `ignored`
/// are the columns that turned out not to be channels.
pub fn signs(
    candidates: &[RestingColumn],
    episodes: &[ReferenceEpisode<'_>],
    roles: &Roles,
    ignored: &[usize],
) -> Vec<RestingColumn> {
    if candidates.is_empty() {
        return Vec::new();
    }
    let rows = Vec::from_iter(episodes.iter().flat_map(|episode| episode.rows()));
    let channels = Vec::from_iter((0..roles.channels.len()).filter(|channel| !ignored.contains(channel)));
    let Some(first) = candidates.iter().find(|resting| stops_the_machine(resting, &rows, &channels)) else {
        return Vec::new();
    };
    let rests_with_it = |other: &&RestingColumn| {
        let both = rows.iter().filter(|row| first.rests(row) && other.rests(row)).count();
        let either = rows.iter().filter(|row| first.rests(row) || other.rests(row)).count();
        both as f64 >= TOGETHER * either as f64
    };
    candidates.iter().filter(rests_with_it).cloned().collect()
}
