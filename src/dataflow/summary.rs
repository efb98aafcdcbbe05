//! What a run tells the user at its end.

use serde::{Deserialize, Serialize};

use super::keyed::Keyed;
use crate::calibration::Verdict;
use crate::device::{AlarmKind, Setup};
use crate::io::rejects::Tally;
use crate::io::write::tables::{AlarmRecord, EpisodeRecord};

#[derive(Serialize, Deserialize)]
pub struct RunSummary {
    /// Always `rows_out + rows_rejected + rows_skipped`.
    pub rows_in: u64,
    pub rows_out: u64,
    pub rows_rejected: u64,
    pub rows_skipped: u64,
    /// Of `rows_out`, those in which a value was changed.
    pub rows_changed: u64,
    /// Left out by `from`, `until` or `devices`, and not among `rows_in`.
    pub rows_unselected: u64,
    pub non_finite_values: u64,
    pub devices: u64,
    pub episodes: u64,
    pub alarms_raised: u64,
    pub alarms_cleared: u64,
    /// The episodes whose conformal set was bounded, and the share of those whose estimate fell in it.
    pub conformal_episodes: u64,
    pub conformal_coverage: Option<f64>,
    pub facts: FactCounts,
    /// The share of the verdicts that were `unknown`.
    pub unknown_share: f64,
    /// The share of the rows that did not follow the last at the reference's pace.
    pub off_pace_share: f64,
    /// The commonest reasons for rejection.
    pub rejections: Vec<String>,
    /// The alarms that are still open, the most urgent first.
    pub attention: Vec<Attention>,
    pub model: String,
    /// The file in which what was learned is saved.
    pub saved_model: Option<String>,
    /// The folder already held these results.
    pub up_to_date: bool,
}

/// What became of the anchors and the supplied forecasts. They are not among `rows_in`.
#[derive(Serialize, Deserialize)]
pub struct FactCounts {
    pub anchors_used: u64,
    /// Their device's rows never reached their time.
    pub anchors_waiting: u64,
    pub anchors_rejected: u64,
    pub forecasts_used: u64,
    /// The logs have no such device and episode.
    pub forecasts_unmatched: u64,
    pub forecasts_rejected: u64,
    /// The commonest reasons for rejection.
    pub rejections: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Attention {
    /// `None` for a shift of the fleet.
    pub device: Option<String>,
    pub channel: Option<String>,
    pub kind: String,
    /// For drift, in the channel's units.
    pub bias: Option<f64>,
    pub tolerance: Option<f64>,
    /// Whether the channel was being corrected at the end.
    pub corrected: bool,
    /// As the alarm was worded when it was raised.
    pub message: String,
}

/// One worker's part of the summary.
#[derive(Clone, Default)]
pub struct Findings {
    pub rows: u64,
    pub changed: u64,
    pub skipped: u64,
    pub unselected: u64,
    /// The number of each anchor that could not be used, and why.
    pub refused: Vec<(usize, String)>,
    /// The devices that have anchors, and how many of those their rows did not reach.
    pub anchored: Vec<String>,
    pub anchors_waiting: usize,
    pub forecasts_used: u64,
    devices: u64,
    episodes: u64,
    bounded: u64,
    covered: u64,
    raised: u64,
    cleared: u64,
    off_pace: u64,
    verdicts: u64,
    unknown: u64,
    attention: Vec<Attention>,
}

impl Findings {
    pub fn add_episodes(&mut self, episodes: &[EpisodeRecord]) {
        let posteriors = || episodes.iter().flat_map(|episode| &episode.report.posteriors);
        self.episodes += episodes.len() as u64;
        self.off_pace += episodes.iter().map(|episode| episode.report.off_pace).sum::<u64>();
        self.verdicts += posteriors().count() as u64;
        self.unknown += posteriors().filter(|posterior| posterior.verdict == Verdict::Unknown).count() as u64;
        for inside in episodes.iter().filter_map(|episode| episode.report.in_conformal_set()) {
            (self.bounded, self.covered) = (self.bounded + 1, self.covered + u64::from(inside));
        }
    }

    pub fn add_alarms(&mut self, alarms: &[AlarmRecord]) {
        let raised = alarms.iter().filter(|record| record.alarm.raised).count() as u64;
        (self.raised, self.cleared) = (self.raised + raised, self.cleared + alarms.len() as u64 - raised);
    }

    pub fn add_shift(&mut self, record: &AlarmRecord) {
        self.attention.push(Attention::of(record));
    }

    /// For a device whose last episode has ended.
    pub fn add_device(&mut self, state: &Keyed, setup: &Setup) {
        if state.biases.is_empty() {
            return;
        }
        self.devices += 1;
        for record in &state.open_alarms {
            let channel = setup.model.channels().iter().position(|name| Some(name) == record.alarm.channel.as_ref());
            let drifted = channel.filter(|_| matches!(record.alarm.kind, AlarmKind::Drift | AlarmKind::Due));
            self.attention.push(Attention {
                bias: drifted.map(|channel| state.biases[channel]),
                tolerance: drifted.map(|channel| setup.tolerance(channel)),
                corrected: state.machine.corrections().iter().any(|(other, _)| Some(*other) == channel),
                ..Attention::of(record)
            });
        }
    }
}

impl Attention {
    fn of(AlarmRecord { device, alarm, .. }: &AlarmRecord) -> Self {
        let (channel, kind, message) = (alarm.channel.clone(), alarm.kind.name().to_owned(), alarm.message.clone());
        Self { device: device.clone(), channel, kind, bias: None, tolerance: None, corrected: false, message }
    }
}

impl RunSummary {
    pub(super) fn new(findings: &[Findings], tally: &Tally, facts: FactCounts, model: &str) -> Self {
        let total = |of: fn(&Findings) -> u64| findings.iter().map(of).sum::<u64>();
        let mut attention: Vec<Attention> = findings.iter().flat_map(|part| part.attention.clone()).collect();
        let urgency = |item: &Attention| {
            let other = if item.kind == AlarmKind::ForecastMiss.name() { 0.0 } else { f64::MAX };
            item.bias.zip(item.tolerance).map_or(other, |(bias, tolerance)| bias.abs() / tolerance)
        };
        attention.sort_by(|a, b| {
            urgency(b)
                .total_cmp(&urgency(a))
                .then_with(|| (&a.device, &a.channel, &a.kind).cmp(&(&b.device, &b.channel, &b.kind)))
        });
        let bounded = total(|part| part.bounded);
        Self {
            rows_in: tally.accepted + tally.rejected - total(|part| part.unselected),
            rows_out: total(|part| part.rows),
            rows_rejected: tally.rejected,
            rows_skipped: total(|part| part.skipped),
            rows_changed: total(|part| part.changed),
            rows_unselected: tally.unselected + total(|part| part.unselected),
            non_finite_values: tally.non_finite,
            devices: total(|part| part.devices),
            episodes: total(|part| part.episodes),
            alarms_raised: total(|part| part.raised),
            alarms_cleared: total(|part| part.cleared),
            conformal_episodes: bounded,
            conformal_coverage: (bounded > 0).then(|| total(|part| part.covered) as f64 / bounded as f64),
            facts,
            saved_model: None,
            unknown_share: total(|part| part.unknown) as f64 / total(|part| part.verdicts).max(1) as f64,
            off_pace_share: total(|part| part.off_pace) as f64 / total(|part| part.rows).max(1) as f64,
            rejections: tally.explanation(),
            attention,
            model: model.to_owned(),
            up_to_date: false,
        }
    }
}
