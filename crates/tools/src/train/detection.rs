//! Spots the columns and the values that are not measurements as the others are.

use serde::Serialize;

use super::off::{self, RestingColumn};
use undrift_core::model::roles::Roles;
use undrift_core::model::sentinels::{is_nines, looks_marked};
use undrift_core::numeric::quantile;
use undrift_core::text::short;
use undrift_formats::settings::input::InputSettings;
use undrift_formats::text_values::words;
use undrift_train::replay::ReferenceEpisode;

/// With fewer distinct values, a column is a code, whose gaps say nothing.
const FEWEST_LEVELS: usize = 5;
const MOST_SENTINELS: usize = 4;
/// Garbage begins at this multiple of the median size, and some of it lies as many times further out.
const GARBAGE_FACTOR: f64 = 1e6;
const FEWEST_RISES: usize = 20;
/// A counter rises so many times for each reset, and so many for each other fall.
const RISES_PER_RESET: usize = 5;
const RISES_PER_FALL: usize = 200;
/// An angle that fills less of its turn may be some other quantity, whatever its name, and it does not wrap.
const FILLED_TURN: f64 = 0.9;
const ID_WORDS: &str = "id serial sn index idx record seq sequence";
const ANGLE_WORDS: &str = "dir wdir direction heading angle yaw azimuth bearing course phase";

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    Sentinel,
    Empty,
    Counter,
    Id,
    Angle,
    Off,
}

#[derive(Clone, Serialize)]
pub struct Finding {
    pub column: String,
    pub kind: FindingKind,
    pub why: String,
    /// As `--set` takes it.
    pub setting: String,
    /// Whether `train` treats the column so without the setting.
    pub applied: bool,
    #[serde(skip)]
    pub sentinels: Vec<f64>,
    /// The bound beyond which its values are garbage: the lower if it is negative, and else the upper.
    #[serde(skip)]
    pub bound: Option<f64>,
    /// An angle's full turn.
    #[serde(skip)]
    pub turn: Option<f64>,
    /// The columns that show the machine to be off, each with the value that it is then below.
    #[serde(skip)]
    pub off_signs: Vec<(String, f64)>,
}

impl Finding {
    fn new(column: &str, kind: FindingKind, why: String, setting: &str) -> Self {
        Self {
            column: column.to_owned(),
            kind,
            why,
            setting: format!("input.columns.{column}.{setting}"),
            applied: true,
            sentinels: Vec::new(),
            bound: None,
            turn: None,
            off_signs: Vec::new(),
        }
    }
}

impl FindingKind {
    pub fn name(self) -> &'static str {
        ["sentinel", "empty", "counter", "id", "angle", "off"][self as usize]
    }

    pub fn is_no_channel(self) -> bool {
        matches!(self, Self::Empty | Self::Counter | Self::Id)
    }
}

/// Takes them out of the `sorted` values. An action may well sit far from its other values.
fn sentinels(sorted: &mut Vec<f64>, is_action: bool) -> Vec<f64> {
    let mut found = Vec::new();
    while let Some(mark) =
        sorted.first().into_iter().chain(sorted.last()).copied().find(|&end| is_sentinel(end, sorted, is_action))
    {
        sorted.retain(|&value| value != mark);
        found.push(mark);
        if found.len() == MOST_SENTINELS {
            break;
        }
    }
    found
}

/// The size from which values are garbage, as a misread register gives, if they are of too many kinds to be sentinels.
fn garbage_bound(sorted: &[f64]) -> Option<f64> {
    let mut sizes = Vec::from_iter(sorted.iter().map(|value| value.abs()).filter(|&size| size > 0.0 && size < 1e30));
    let usual = quantile(&mut sizes, 0.5)?.max(1e3);
    let bound = 10f64.powi((GARBAGE_FACTOR * usual).log10().ceil().min(30.0) as i32);
    let beyond = Vec::from_iter(sorted.iter().copied().filter(|value| value.abs() > bound));
    let is_wild = beyond.iter().any(|value| value.abs() > GARBAGE_FACTOR * bound);
    (is_wild && beyond.chunk_by(f64::eq).count() > MOST_SENTINELS).then_some(bound)
}

fn is_sentinel(end: f64, sorted: &[f64], is_action: bool) -> bool {
    let count = sorted.partition_point(|&value| value <= end) - sorted.partition_point(|&value| value < end);
    let rest = if sorted[0] == end { &sorted[count..] } else { &sorted[..sorted.len() - count] };
    let (Some(&low), Some(&high)) = (rest.first(), rest.last()) else { return is_nines(end) && !is_action };
    let (gap, levels) = ((end - low).abs().min((end - high).abs()), rest.chunk_by(f64::eq).count());
    let spread = |share: usize| rest[rest.len() - 1 - rest.len() / share] - rest[rest.len() / share];
    if levels < FEWEST_LEVELS {
        return is_nines(end) && gap > 10.0 * (high - low) && !is_action;
    }
    // A value just beyond the others is their tail, however round it is.
    let is_apart = gap >= 0.5 * spread(4) && gap > 5.0 * spread(50) / levels as f64;
    let is_small = end == -1.0 && (low < 0.0 || count < 3);
    // One between zero and the others is rather the level of a machine at rest.
    let is_far = (end < 0.0 || end > high.max(0.0)) && count >= 3 && spread(100) > 0.0 && gap >= 10.0 * spread(100);
    is_apart && (looks_marked(end) && !is_small || is_far && !is_action)
}

pub fn has_word(name: &str, known: &str) -> bool {
    words(name).iter().any(|word| known.split(' ').any(|known| known == word))
}

/// The full turn, if the values fill one and jump from its end to its start, or the name says so.
fn turn(name: &str, sorted: &[f64], steps: &[[f64; 2]]) -> Option<f64> {
    let (low, high) = (*sorted.first()?, *sorted.last()?);
    [std::f64::consts::TAU, 360.0].into_iter().find(|&turn| {
        let longer = |share: f64| steps.iter().filter(|[from, to]| (to - from).abs() > share * turn).count();
        let fits = low >= 0.0 && high <= 1.001 * turn || low >= -0.501 * turn && high <= 0.501 * turn;
        let wraps = longer(0.9) >= 2 && 2 * longer(0.9) > longer(0.3) && high - low > 0.97 * turn;
        fits && (wraps || has_word(name, ANGLE_WORDS) && high - low > 0.6 * turn)
    })
}

/// Whether it all but never falls, except to start again from about its least value.
fn counts_up(least: f64, steps: &[[f64; 2]]) -> bool {
    let rises = steps.iter().filter(|[from, to]| to > from).count();
    let falls = steps.iter().filter(|[from, to]| to < from);
    let resets = falls.clone().filter(|[from, to]| to - least <= 0.25 * (from - least)).count();
    rises >= FEWEST_RISES && RISES_PER_RESET * resets <= rises && RISES_PER_FALL * (falls.count() - resets) <= rises
}

/// The share of the rows in which it rests at zero, and a value between that and its others.
fn rest(sorted: &[f64], steps: &[[f64; 2]]) -> Option<(f64, f64)> {
    let running = &sorted[sorted.partition_point(|&value| value <= 0.0)..];
    let (share, starts) = (
        1.0 - running.len() as f64 / sorted.len() as f64,
        steps.iter().filter(|[from, to]| *from == 0.0 && *to > 0.0).count(),
    );
    let is_restful = sorted.first() == Some(&0.0)
        && (0.05..0.9).contains(&share)
        && 20 * starts.max(1) <= sorted.len() - running.len();
    (is_restful && running.chunk_by(f64::eq).count() >= FEWEST_RISES)
        .then(|| (share, 0.5 * running[running.len() / 100]))
}

/// What the settings already say of a column is not found again.
pub fn spot(episodes: &[ReferenceEpisode<'_>], roles: &Roles, settings: &InputSettings) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut resting = Vec::new();
    let mut ignored = Vec::new();
    for (column, name) in roles.values().enumerate().filter(|(_, name)| !roles.peer_columns().contains(name)) {
        let own = settings.columns.get(name).cloned().unwrap_or_default();
        let finding = |kind: FindingKind, why: String, setting: String| Finding::new(name, kind, why, &setting);
        let of = |episode: &ReferenceEpisode<'_>| {
            Vec::from_iter(episode.rows().map(|row| row[column]).filter(|value| value.is_finite()))
        };
        let runs = Vec::from_iter(episodes.iter().map(of));
        let mut sorted = runs.concat();
        sorted.sort_unstable_by(f64::total_cmp);
        let (count, is_action) = (sorted.len(), roles.actions.contains(name));
        let bound = garbage_bound(&sorted).unwrap_or(f64::INFINITY);
        for (key, side, end) in [("min", "below", -bound), ("max", "above", bound)] {
            let beyond = sorted.iter().filter(|&&value| value / end > 1.0).count();
            if beyond > 0 {
                let why = format!("its {beyond} values {side} {end:e} seem to be garbage");
                findings.push(Finding {
                    bound: Some(end),
                    ..finding(FindingKind::Sentinel, why, format!("{key}={end:e}"))
                });
            }
        }
        sorted.retain(|value| value.abs() <= bound);
        let ordinary = sorted.len();
        let marks = sentinels(&mut sorted, is_action);
        if !marks.is_empty() {
            let spelled = |marks: &[f64]| {
                Vec::from_iter(
                    marks.iter().map(|&mark| if mark.abs() < 1e15 { mark.to_string() } else { format!("{mark:e}") }),
                )
                .join(", ")
            };
            let why = format!(
                "{} seems to mean \"no value\", in {}% of its values",
                spelled(&marks),
                short(100.0 * (ordinary - sorted.len()) as f64 / count as f64)
            );
            let setting = format!("missing=[{}]", spelled(&[&own.missing[..], &marks].concat()));
            findings.push(Finding { sentinels: marks.clone(), ..finding(FindingKind::Sentinel, why, setting) });
        }
        let steps = runs.iter().flat_map(|run| run.array_windows::<2>().copied());
        let steps =
            Vec::from_iter(steps.filter(|step| !step.iter().any(|value| marks.contains(value) || value.abs() > bound)));
        let no_channel = match () {
            () if !roles.channels.contains(name) || own.angle.is_some_and(|turn| turn > 0.0) => None,
            () if sorted.is_empty() => {
                Some((FindingKind::Empty, if count == 0 { "it has no values" } else { "it has no other values" }))
            }
            () if counts_up(sorted[0], &steps) && turn(name, &sorted, &steps).is_none() => {
                Some((FindingKind::Counter, "it only counts up, or starts again"))
            }
            () if has_word(name, ID_WORDS) && sorted.iter().all(|value| value.fract() == 0.0) => {
                Some((FindingKind::Id, "it looks like an id"))
            }
            () => None,
        };
        if let Some((kind, why)) = no_channel {
            findings.push(finding(kind, why.to_owned(), "ignore=true".to_owned()));
            ignored.push(column);
        } else if let Some(turn) = turn(name, &sorted, &steps).filter(|_| own.angle.is_none()) {
            let applied = sorted[sorted.len() - 1] - sorted[0] > FILLED_TURN * turn;
            let why = if applied { "it looks like an angle" } else { "it may be an angle, though it never goes round" };
            findings.push(Finding {
                applied,
                turn: Some(turn),
                ..finding(FindingKind::Angle, why.to_owned(), format!("angle={turn}"))
            });
        } else if let Some((share, below)) = rest(&sorted, &steps) {
            resting.push(RestingColumn { column, share, below });
        }
    }
    if !settings.columns.values().any(|own| own.tells_off()) {
        resting.sort_by(|a, b| a.share.total_cmp(&b.share));
        findings.extend(off_finding(&resting, &off::signs(&resting, episodes, roles, &ignored), roles));
    }
    findings
}

/// Without `signs`, it suggests the column that rests least, which would leave out least.
fn off_finding(resting: &[RestingColumn], signs: &[RestingColumn], roles: &Roles) -> Option<Finding> {
    let name = |resting: &RestingColumn| roles.values().nth(resting.column).cloned().unwrap_or_default();
    let first = signs.first().or(resting.first())?;
    let applied = !signs.is_empty();
    let why = format!(
        "it rests at zero in {:.0}% of the rows, in which {}",
        100.0 * first.share,
        if applied { "the machine is off" } else { "other channels go on, though the machine may be off" }
    );
    let finding = Finding::new(&name(first), FindingKind::Off, why, &format!("off_below={}", short(first.below)));
    Some(Finding { applied, off_signs: signs.iter().map(|sign| (name(sign), sign.below)).collect(), ..finding })
}
