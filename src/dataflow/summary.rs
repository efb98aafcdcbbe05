//! What a run tells the user at its end.

use serde::{Deserialize, Serialize};

use crate::calibration::{Posterior, Verdict};
use crate::device::{AlarmKind, Device, Setup};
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
    /// The share of the verdicts that were `unknown`.
    pub unknown_share: f64,
    /// The share of the rows that did not follow the last at the reference's pace.
    pub off_pace_share: f64,
    /// The commonest reasons for rejection.
    pub rejections: Vec<String>,
    /// The alarms that are still open, the most urgent first.
    pub attention: Vec<Attention>,
    pub model: String,
    /// The folder already held these results.
    pub up_to_date: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Attention {
    pub device: String,
    pub channel: Option<String>,
    pub kind: String,
    /// For drift, in the channel's units.
    pub bias: Option<f64>,
    pub tolerance: Option<f64>,
    /// Whether the channel was being corrected at the end.
    pub corrected: bool,
}

/// One worker's part of the summary.
#[derive(Clone, Default)]
pub struct Findings {
    pub rows: u64,
    pub changed: u64,
    pub skipped: u64,
    devices: u64,
    episodes: u64,
    raised: u64,
    off_pace: u64,
    verdicts: u64,
    unknown: u64,
    attention: Vec<Attention>,
}

impl Findings {
    pub fn add_records(&mut self, episodes: &[EpisodeRecord], alarms: &[AlarmRecord]) {
        let posteriors = || episodes.iter().flat_map(|episode| &episode.report.posteriors);
        self.episodes += episodes.len() as u64;
        self.off_pace += episodes.iter().map(|episode| episode.report.off_pace).sum::<u64>();
        self.verdicts += posteriors().count() as u64;
        self.unknown += posteriors().filter(|posterior| posterior.verdict == Verdict::Unknown).count() as u64;
        self.raised += alarms.iter().filter(|record| record.alarm.raised).count() as u64;
    }

    /// `posteriors` are those of the device's last episode.
    pub fn add_device(&mut self, name: &str, device: &Device, posteriors: &[Posterior], setup: &Setup) {
        self.devices += 1;
        for (kind, column) in device.open_alarms() {
            let drifted = column.filter(|_| kind == AlarmKind::Drift);
            self.attention.push(Attention {
                device: name.to_owned(),
                channel: column.map(|column| setup.model.name(column).to_owned()),
                kind: kind.name().to_owned(),
                bias: drifted.map(|channel| posteriors[channel].bias.mean),
                tolerance: drifted.map(|channel| setup.tolerance(channel)),
                corrected: device.corrections().iter().any(|(channel, _)| Some(*channel) == column),
            });
        }
    }
}

impl RunSummary {
    pub(super) fn new(findings: &[Findings], tally: &Tally, model: &str) -> Self {
        let total = |of: fn(&Findings) -> u64| findings.iter().map(of).sum::<u64>();
        let mut attention: Vec<Attention> = findings.iter().flat_map(|part| part.attention.clone()).collect();
        let urgency = |item: &Attention| {
            item.bias.zip(item.tolerance).map_or(f64::MAX, |(bias, tolerance)| bias.abs() / tolerance)
        };
        attention.sort_by(|a, b| {
            urgency(b).total_cmp(&urgency(a)).then_with(|| (&a.device, &a.channel).cmp(&(&b.device, &b.channel)))
        });
        Self {
            rows_in: tally.accepted + tally.rejected,
            rows_out: total(|part| part.rows),
            rows_rejected: tally.rejected,
            rows_skipped: total(|part| part.skipped),
            rows_changed: total(|part| part.changed),
            rows_unselected: tally.unselected,
            non_finite_values: tally.non_finite,
            devices: total(|part| part.devices),
            episodes: total(|part| part.episodes),
            alarms_raised: total(|part| part.raised),
            unknown_share: total(|part| part.unknown) as f64 / total(|part| part.verdicts).max(1) as f64,
            off_pace_share: total(|part| part.off_pace) as f64 / total(|part| part.rows).max(1) as f64,
            rejections: tally.explanation(),
            attention,
            model: model.to_owned(),
            up_to_date: false,
        }
    }
}
