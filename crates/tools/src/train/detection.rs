//! Detects columns and values that are not ordinary measurements: sentinels, counters, ids, angles and rest at zero.

use serde::Serialize;

use super::off::{self, RestingColumn};
use undrift_core::model::roles::Roles;
use undrift_core::model::sentinels::{is_nines, is_sentinel_like};
use undrift_core::numeric::quantile;
use undrift_core::text::short;
use undrift_formats::settings::input::InputSettings;
use undrift_formats::values::text::words;
use undrift_train::replay::ReferenceEpisode;

/// A column with fewer distinct values is a code, and the gaps between its values mean nothing.
const FEWEST_LEVELS: usize = 5;
const MOST_SENTINELS: usize = 4;
/// Values are garbage from this multiple of the median size, provided that some are this many times larger again.
const GARBAGE_FACTOR: f64 = 1e6;
const FEWEST_RISES: usize = 20;
/// A counter rises at least this many times for each reset, and for each other fall.
const RISES_PER_RESET: usize = 5;
const RISES_PER_FALL: usize = 200;
/// An angle must fill this share of its turn. Otherwise it never wraps, and may be another quantity despite its name.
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
    /// Whether `train` applies it even without the setting.
    pub applied: bool,
    #[serde(skip)]
    pub sentinels: Vec<f64>,
    /// The bound beyond which values are garbage: a lower bound if it is negative, and otherwise an upper one.
    #[serde(skip)]
    pub bound: Option<f64>,
    /// An angle's full turn.
    #[serde(skip)]
    pub turn: Option<f64>,
    /// The columns that show that the machine is off, each with the value that it is then below.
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

/// Removes the sentinels from the `sorted` values, and returns them. An action may rightly sit far from its others.
fn sentinels(sorted: &mut Vec<f64>, is_action: bool) -> Vec<f64> {
    let mut found = Vec::new();
    while found.len() < MOST_SENTINELS {
        let mut ends = sorted.first().into_iter().chain(sorted.last()).copied();
        let Some(sentinel) = ends.find(|&end| is_sentinel(end, sorted, is_action)) else { break };
        sorted.retain(|&value| value != sentinel);
        found.push(sentinel);
    }
    found
}

/// The size from which values are garbage, as from a misread register, if they are too varied to be sentinels.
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
    let gap = (end - low).abs().min((end - high).abs());
    let levels = rest.chunk_by(f64::eq).count();
    let spread = |share: usize| rest[rest.len() - 1 - rest.len() / share] - rest[rest.len() / share];
    if levels < FEWEST_LEVELS {
        return is_nines(end) && gap > 10.0 * (high - low) && !is_action;
    }
    // A value just beyond the others is their tail, however round it is.
    let is_apart = gap >= 0.5 * spread(4) && gap > 5.0 * spread(50) / levels as f64;
    let is_small = end == -1.0 && (low < 0.0 || count < 3);
    // A value between zero and the others is more likely the level of a machine at rest.
    let is_far = (end < 0.0 || end > high.max(0.0)) && count >= 3 && spread(100) > 0.0 && gap >= 10.0 * spread(100);
    is_apart && (is_sentinel_like(end) && !is_small || is_far && !is_action)
}

pub fn has_word(name: &str, known: &str) -> bool {
    words(name).iter().any(|word| known.split(' ').any(|known| known == word))
}

/// An angle's full turn, if the values fit in one and either wrap round it or have an angle's name.
fn turn(name: &str, sorted: &[f64], steps: &[[f64; 2]]) -> Option<f64> {
    let (low, high) = (*sorted.first()?, *sorted.last()?);
    [std::f64::consts::TAU, 360.0].into_iter().find(|&turn| {
        let longer = |share: f64| steps.iter().filter(|[from, to]| (to - from).abs() > share * turn).count();
        let fits = low >= 0.0 && high <= 1.001 * turn || low >= -0.501 * turn && high <= 0.501 * turn;
        let wraps = longer(0.9) >= 2 && 2 * longer(0.9) > longer(0.3) && high - low > 0.97 * turn;
        fits && (wraps || has_word(name, ANGLE_WORDS) && high - low > 0.6 * turn)
    })
}

/// Whether the column almost never falls, except to restart from about its least value.
fn counts_up(least: f64, steps: &[[f64; 2]]) -> bool {
    let rises = steps.iter().filter(|[from, to]| to > from).count();
    let falls = steps.iter().filter(|[from, to]| to < from);
    let resets = falls.clone().filter(|[from, to]| to - least <= 0.25 * (from - least)).count();
    rises >= FEWEST_RISES && RISES_PER_RESET * resets <= rises && RISES_PER_FALL * (falls.count() - resets) <= rises
}

/// `None` unless the column rests at zero for long periods.
fn rest(column: usize, sorted: &[f64], steps: &[[f64; 2]]) -> Option<RestingColumn> {
    let running = &sorted[sorted.partition_point(|&value| value <= 0.0)..];
    let share = 1.0 - running.len() as f64 / sorted.len() as f64;
    let starts = steps.iter().filter(|[from, to]| *from == 0.0 && *to > 0.0).count();
    let is_restful = sorted.first() == Some(&0.0)
        && (0.05..0.9).contains(&share)
        && 20 * starts.max(1) <= sorted.len() - running.len();
    (is_restful && running.chunk_by(f64::eq).count() >= FEWEST_RISES).then(|| RestingColumn {
        column,
        share,
        below: 0.5 * running[running.len() / 100],
    })
}

/// What the settings already say of a column is not reported again.
pub fn detect(episodes: &[ReferenceEpisode<'_>], roles: &Roles, settings: &InputSettings) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut resting = Vec::new();
    let mut ignored = Vec::new();
    for (column, name) in roles.values().enumerate().filter(|(_, name)| !roles.peer_columns().contains(name)) {
        let own = settings.columns.get(name).cloned().unwrap_or_default();
        let finding = |kind: FindingKind, why: String, setting: String| Finding::new(name, kind, why, &setting);
        let runs = Vec::from_iter(episodes.iter().map(|episode| Vec::from_iter(episode.present(column))));
        let mut sorted = runs.concat();
        sorted.sort_unstable_by(f64::total_cmp);
        let count = sorted.len();
        let is_action = roles.actions.contains(name);
        let bound = garbage_bound(&sorted).unwrap_or(f64::INFINITY);
        for (key, side, end) in [("min", "below", -bound), ("max", "above", bound)] {
            let beyond = sorted.iter().filter(|&&value| value / end > 1.0).count();
            if beyond > 0 {
                let why = format!("its {beyond} values {side} {end:e} seem to be garbage");
                let garbage = finding(FindingKind::Sentinel, why, format!("{key}={end:e}"));
                findings.push(Finding { bound: Some(end), ..garbage });
            }
        }
        sorted.retain(|value| value.abs() <= bound);
        let ordinary = sorted.len();
        let found = sentinels(&mut sorted, is_action);
        if !found.is_empty() {
            let spell = |&value: &f64| if value.abs() < 1e15 { value.to_string() } else { format!("{value:e}") };
            let spelled = |values: &[f64]| Vec::from_iter(values.iter().map(spell)).join(", ");
            let share = short(100.0 * (ordinary - sorted.len()) as f64 / count as f64);
            let why = format!("{} seems to mean \"no value\", in {share}% of its values", spelled(&found));
            let setting = format!("missing=[{}]", spelled(&[&own.missing[..], &found].concat()));
            findings.push(Finding { sentinels: found.clone(), ..finding(FindingKind::Sentinel, why, setting) });
        }
        let steps = runs.iter().flat_map(|run| run.array_windows::<2>().copied());
        let steps =
            Vec::from_iter(steps.filter(|step| !step.iter().any(|value| found.contains(value) || value.abs() > bound)));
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
        } else if own.angle.is_none()
            && let Some(turn) = turn(name, &sorted, &steps)
        {
            let applied = sorted[sorted.len() - 1] - sorted[0] > FILLED_TURN * turn;
            let why = if applied { "it looks like an angle" } else { "it may be an angle, though it never goes round" };
            let angle = finding(FindingKind::Angle, why.to_owned(), format!("angle={turn}"));
            findings.push(Finding { applied, turn: Some(turn), ..angle });
        } else {
            resting.extend(rest(column, &sorted, &steps));
        }
    }
    if !settings.columns.values().any(|own| own.has_off_rule()) {
        resting.sort_by(|a, b| a.share.total_cmp(&b.share));
        findings.extend(off_finding(&resting, &off::signs(&resting, episodes, roles, &ignored), roles));
    }
    findings
}

/// Without `signs`, it suggests the column that rests least, since that would leave out the fewest rows.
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
