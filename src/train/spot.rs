//! Spots the columns and the values that are not measurements as the others are.

use serde::Serialize;

use super::replay::Episode;
use crate::io::settings::InputSettings;
use crate::io::text_values::words;
use crate::model::Roles;
use crate::text::short;

/// What loggers write for "no value", beside runs of nines: round numbers, and the ends of integer types.
const MARKS: [f64; 17] = [
    -1.0,
    -100.0,
    -127.0,
    -200.0,
    -999.25,
    -1000.0,
    -6999.0,
    6999.0,
    7999.0,
    8888.0,
    3276.7,
    -3276.8,
    32_767.0,
    -32_767.0,
    -32_768.0,
    65_535.0,
    4_294_967_295.0,
];
/// With fewer distinct values, a column is a code, whose gaps say nothing.
const FEWEST_LEVELS: usize = 5;
const FEWEST_RISES: usize = 20;
const ID_WORDS: &str = "id serial sn index idx record seq sequence";
const ANGLE_WORDS: &str = "dir wdir direction heading angle yaw azimuth bearing course phase";

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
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
    pub kind: Kind,
    pub why: String,
    /// As `--set` takes it.
    pub setting: String,
    #[serde(skip)]
    pub sentinels: Vec<f64>,
}

impl Kind {
    pub fn name(self) -> &'static str {
        ["sentinel", "empty", "counter", "id", "angle", "off"][self as usize]
    }

    pub fn is_no_channel(self) -> bool {
        matches!(self, Self::Empty | Self::Counter | Self::Id)
    }
}

fn is_nines(value: f64) -> bool {
    let text = (value as f32).abs().to_string();
    value.abs() >= 99.0 && text.bytes().all(|byte| b"9.".contains(&byte))
}

fn looks_marked(value: f64) -> bool {
    is_nines(value)
        || value.abs() >= 2e9 && value.abs().log2().fract() < 1e-6
        || value.abs() >= 1e30
        || MARKS.iter().any(|&mark| mark as f32 == value as f32)
}

/// Takes them out of the `sorted` values. An action may well sit far from its other values.
fn sentinels(sorted: &mut Vec<f64>, is_action: bool) -> Vec<f64> {
    let mut found = Vec::new();
    while let Some(mark) =
        sorted.first().into_iter().chain(sorted.last()).copied().find(|&end| is_sentinel(end, sorted, is_action))
    {
        sorted.retain(|&value| value != mark);
        found.push(mark);
        if found.len() == 4 {
            break;
        }
    }
    found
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

fn has_word(name: &str, known: &str) -> bool {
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
pub fn spot(episodes: &[Episode<'_>], roles: &Roles, settings: &InputSettings) -> Vec<Finding> {
    let (mut findings, mut resting) = (Vec::new(), Vec::new());
    for (column, name) in roles.values().enumerate().filter(|(_, name)| !roles.peer_columns().contains(name)) {
        let own = settings.columns.get(name).cloned().unwrap_or_default();
        let finding = |kind: Kind, why: String, setting: String| Finding {
            column: name.clone(),
            kind,
            why,
            setting: format!("input.columns.{name}.{setting}"),
            sentinels: Vec::new(),
        };
        let of = |episode: &Episode<'_>| {
            Vec::from_iter(episode.rows().map(|row| row[column]).filter(|value| value.is_finite()))
        };
        let runs = Vec::from_iter(episodes.iter().map(of));
        let mut sorted = runs.concat();
        sorted.sort_unstable_by(f64::total_cmp);
        let (count, is_action) = (sorted.len(), roles.actions.contains(name));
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
                short(100.0 - 100.0 * sorted.len() as f64 / count as f64)
            );
            let setting = format!("missing=[{}]", spelled(&[&own.missing[..], &marks].concat()));
            findings.push(Finding { sentinels: marks.clone(), ..finding(Kind::Sentinel, why, setting) });
        }
        let steps = runs.iter().flat_map(|run| run.array_windows::<2>().copied());
        let steps = Vec::from_iter(steps.filter(|step| !step.iter().any(|value| marks.contains(value))));
        let [rises, falls] = [1.0, -1.0].map(|sign| steps.iter().filter(|[from, to]| sign * (to - from) > 0.0).count());
        let no_channel = match () {
            () if !roles.channels.contains(name) || own.angle.is_some() => None,
            () if sorted.is_empty() => {
                Some((Kind::Empty, if count == 0 { "it has no values" } else { "it has no other values" }))
            }
            () if rises >= FEWEST_RISES && 200 * falls <= rises && turn(name, &sorted, &steps).is_none() => {
                Some((Kind::Counter, "it only counts up"))
            }
            () if has_word(name, ID_WORDS) && sorted.iter().all(|value| value.fract() == 0.0) => {
                Some((Kind::Id, "it looks like an id"))
            }
            () => None,
        };
        if let Some((kind, why)) = no_channel {
            findings.push(finding(kind, why.to_owned(), "ignore=true".to_owned()));
        } else if let Some(turn) = turn(name, &sorted, &steps).filter(|_| own.angle.is_none()) {
            findings.push(finding(Kind::Angle, "it looks like an angle".to_owned(), format!("angle={turn}")));
        } else if let Some((share, below)) = rest(&sorted, &steps) {
            let why = format!("it rests at zero in {:.0}% of the rows, in which the machine may be off", 100.0 * share);
            resting.push((share, finding(Kind::Off, why, format!("off_below={}", short(below)))));
        }
    }
    // One column is enough to tell, and the one that rests least leaves out least.
    let off = resting
        .into_iter()
        .min_by(|a, b| a.0.total_cmp(&b.0))
        .filter(|_| !settings.columns.values().any(|own| own.tells_off()));
    findings.extend(off.map(|(_, finding)| finding));
    findings
}
