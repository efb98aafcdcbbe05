//! What `evaluate` tells the user.

use serde::Serialize;

use super::events::{EVENTS, ProcessEvent};
use super::logs::Logs;
use super::scores::{TrialMetrics, TrialTotals};
use undrift_core::model::Model;
use undrift_core::numeric::Moments;
use undrift_core::text::listed;
use undrift_train::families::{FAMILIES, Family};

/// On logs without drift, a channel is unsafe beyond this harm, which is a fifth of the default
/// tolerance, or beyond this share of episodes in alarm.
const MOST_HARM: f64 = 0.1;
const MOST_FALSE_ALARMS: f64 = 0.05;
/// The shares of the error, on average over the families, that count as most and as some.
const MOST_REMOVED: f64 = 0.5;
const SOME_REMOVED: f64 = 0.2;
/// Alarms alone are of use if they catch this share of the incidents.
const MOSTLY_CAUGHT: f64 = 0.5;
/// With fewer episodes, one unusual episode moves the metrics by several percent.
const FEW_EPISODES: usize = 30;

#[derive(Serialize)]
pub struct Evaluation {
    pub model: String,
    pub seed: u64,
    pub rows: u64,
    pub devices: usize,
    /// The sample that drift was added to, and how many copies of it were made.
    pub rows_used: usize,
    pub devices_used: usize,
    pub episodes_used: usize,
    pub copies: usize,
    /// The coverage that the intervals claim.
    pub interval: f64,
    /// Over all channels.
    pub families: Vec<FamilyReport>,
    pub events: Vec<EventReport>,
    pub channels: Vec<ChannelEvaluation>,
    pub warnings: Vec<String>,
    pub verdict: String,
}

#[derive(Serialize)]
pub struct FamilyReport {
    pub family: Family,
    #[serde(flatten)]
    pub metrics: TrialMetrics,
}

#[derive(Serialize)]
pub struct ChannelEvaluation {
    pub name: String,
    pub outcome: Outcome,
    pub families: Vec<FamilyReport>,
    pub events: Vec<EventReport>,
}

/// Every sensor is right throughout. The fields are as in [`TrialMetrics`].
#[derive(Serialize)]
pub struct EventReport {
    pub event: ProcessEvent,
    pub harm: Option<f64>,
    pub false_alarms: Option<f64>,
}

fn is_unsafe(harm: Option<f64>, false_alarms: Option<f64>) -> bool {
    harm > Some(MOST_HARM) || false_alarms > Some(MOST_FALSE_ALARMS)
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Works,
    Helps,
    AlarmsOnly,
    Misses,
    Unsafe,
    Absent,
}

const OUTCOMES: [(Outcome, &str); 6] = [
    (Outcome::Works, "Most of the drift is removed from"),
    (Outcome::Helps, "Some of the drift is removed from"),
    (Outcome::AlarmsOnly, "Drift raises alarms, but is hardly corrected, in"),
    (Outcome::Misses, "Most drift goes unnoticed in"),
    (
        Outcome::Unsafe,
        "Either these logs are not healthy, or the reference is too unlike them: with no drift added, values are changed or raise alarms in",
    ),
    (Outcome::Absent, "The logs have no values of"),
];

/// `families` begins with the one that has no drift.
fn outcome(families: &[FamilyReport]) -> Outcome {
    let mean = |of: fn(&TrialMetrics) -> Option<f64>| {
        families.iter().filter_map(|each| of(&each.metrics)).collect::<Moments>().mean
    };
    let healthy = &families[0].metrics;
    let removed = mean(|metrics| metrics.error_removed);
    match healthy.harm {
        None => Outcome::Absent,
        _ if is_unsafe(healthy.harm, healthy.false_alarms) => Outcome::Unsafe,
        _ if removed >= MOST_REMOVED => Outcome::Works,
        _ if removed >= SOME_REMOVED => Outcome::Helps,
        _ if mean(|metrics| metrics.caught) >= MOSTLY_CAUGHT => Outcome::AlarmsOnly,
        _ => Outcome::Misses,
    }
}

fn verdict(channels: &[ChannelEvaluation]) -> String {
    let with = |outcome: Outcome| {
        channels.iter().filter(|channel| channel.outcome == outcome).map(|channel| &channel.name).collect::<Vec<_>>()
    };
    let useful = [Outcome::Works, Outcome::Helps, Outcome::AlarmsOnly].map(|outcome| with(outcome).len());
    let answer = match useful {
        [0, 0, 0] => "undrift does not work on these logs with this model.",
        _ if !with(Outcome::Unsafe).is_empty() => "undrift is not yet safe on these logs.",
        [works, ..] if works == channels.len() => "undrift works on these logs, and leaves healthy values alone.",
        _ => "undrift works in part on these logs, and leaves healthy values alone.",
    };
    let details = OUTCOMES.iter().filter(|(outcome, _)| !with(*outcome).is_empty());
    let text = details
        .fold(answer.to_owned(), |text, (outcome, words)| format!("{text} {words} {}.", listed(&with(*outcome))));
    let is_mistaken = |event: &ProcessEvent| {
        let of_channels = channels.iter().flat_map(|channel| &channel.events);
        of_channels.filter(|each| each.event == *event).any(|each| is_unsafe(each.harm, each.false_alarms))
    };
    let mistaken: Vec<&str> = EVENTS.into_iter().filter(is_mistaken).map(Into::into).collect();
    if mistaken.is_empty() {
        return text;
    }
    format!("{text} But these events, in which every sensor is right, are taken for drift: {}.", listed(&mistaken))
}

fn warnings(model: &Model, logs: &Logs) -> Vec<String> {
    let declared = model.channels().iter().zip(model.cards()).filter(|(_, card)| card.regulated);
    let regulated: Vec<&String> = declared.map(|(name, _)| name).collect();
    let (which, remedy) = match regulated.as_slice() {
        [] => ("a regulated channel".to_owned(), "Declare any such channel to `train` with --regulated."),
        names => (format!("the regulated {}", listed(names)), "Expect less there than these figures show."),
    };
    let mut warnings = vec![format!(
        "Drift added to a log understates the difficulty for {which}: a real controller would hold the drifted reading at its set point. {remedy}"
    )];
    if model.roles().peers().is_some() {
        warnings.push(
            "Each device was compared with its peers' healthy values. Drift that most of a site shares is harder."
                .to_owned(),
        );
    }
    if logs.episodes() < FEW_EPISODES {
        warnings.push(format!("With fewer than {FEW_EPISODES} episodes, the figures are rough. Add logs if you can."));
    }
    warnings
}

impl Evaluation {
    /// `totals` are by family, then by channel; and `event_totals` by event.
    pub(super) fn new(
        model: &Model,
        logs: &Logs,
        totals: &[Vec<TrialTotals>],
        event_totals: &[Vec<TrialTotals>],
        interval: f64,
        seed: u64,
    ) -> Self {
        let episode_rows = logs.kept_rows() as f64 / logs.episodes() as f64;
        let by_family = |channels: std::ops::Range<usize>| {
            let report = |(family, totals): (Family, &Vec<TrialTotals>)| FamilyReport {
                family,
                metrics: TrialTotals::pooled(&totals[channels.clone()]).metrics(episode_rows),
            };
            Vec::from_iter(FAMILIES.into_iter().zip(totals).map(report))
        };
        let by_event = |channels: std::ops::Range<usize>| {
            let report = |(event, totals): (ProcessEvent, &Vec<TrialTotals>)| {
                let TrialMetrics { harm, false_alarms, .. } =
                    TrialTotals::pooled(&totals[channels.clone()]).metrics(episode_rows);
                EventReport { event, harm, false_alarms }
            };
            EVENTS.into_iter().zip(event_totals).map(report).collect::<Vec<_>>()
        };
        let channel = |(place, name): (usize, &String)| {
            let families = by_family(place..place + 1);
            let events = by_event(place..place + 1);
            ChannelEvaluation { name: name.clone(), outcome: outcome(&families), families, events }
        };
        let channels: Vec<ChannelEvaluation> = model.channels().iter().enumerate().map(channel).collect();
        Self {
            model: model.hash().to_owned(),
            seed,
            rows: logs.rows,
            devices: logs.device_count,
            rows_used: logs.kept_rows(),
            devices_used: logs.devices.len(),
            episodes_used: logs.episodes(),
            copies: logs.copies(),
            interval,
            families: by_family(0..channels.len()),
            events: by_event(0..channels.len()),
            warnings: warnings(model, logs),
            verdict: verdict(&channels),
            channels,
        }
    }
}
