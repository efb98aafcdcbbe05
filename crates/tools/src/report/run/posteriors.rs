//! What the `posteriors` table tells: each sensor's latest state and its past, and whether the intervals held.

use serde::Serialize;

use super::events::MeasuredBias;
use super::fleet::{Axis, EpisodeEstimate, FleetStatus, SensorStatus};
use super::history::HistoryPoint;
use super::tables::scan;
use undrift_core::calibration::Verdict;
use undrift_core::error::Result;
use undrift_engine::checkpoint::snapshot::Snapshot;
use undrift_formats::write::tables::OutputTable;

pub const ESTIMATE: [&str; 6] = ["bias", "bias_lo", "bias_hi", "gain", "gain_lo", "gain_hi"];
const OTHERS: [&str; 6] = ["forecast_bias", "forecast_lo", "forecast_hi", "conformal_lo", "conformal_hi", "alarm"];

/// How many times something was tried, and how many of those it held.
#[derive(Clone, Copy, Default, Serialize)]
pub struct CoverageCount(u64, u64);

#[derive(Clone, Default, Serialize)]
pub struct Coverage {
    /// Of the estimates, by the forecast's interval and by the conformal one.
    forecast: CoverageCount,
    conformal: CoverageCount,
    /// Of the biases that checks found, by the interval from before the check.
    checks: CoverageCount,
}

impl CoverageCount {
    fn add(&mut self, value: f32, [low, high]: [f32; 2]) {
        *self = Self(self.0 + 1, self.1 + u64::from((low..=high).contains(&value)));
    }
}

struct PosteriorRow {
    device: usize,
    channel: usize,
    start: f64,
    point: HistoryPoint,
    conformal: [f32; 2],
    alarm: bool,
}

fn each(
    snapshot: &Snapshot,
    fleet: &mut FleetStatus,
    mut take: impl FnMut(&mut FleetStatus, PosteriorRow),
) -> Result<()> {
    let (texts, numbers) = (["device", "channel", "start", "end", "verdict"], [ESTIMATE, OTHERS].concat());
    fleet.devices.iter_mut().flat_map(|device| &mut device.sensors).for_each(|sensor| sensor.episodes = 0);
    scan(snapshot.files(OutputTable::Posteriors), &texts, &numbers, |rows| {
        let (names, channels, verdicts) = (rows.texts("device")?, rows.texts("channel")?, rows.texts("verdict")?);
        let (starts, ends, estimates, others) =
            (rows.times("start")?, rows.times("end")?, rows.numbers(ESTIMATE)?, rows.numbers(OTHERS)?);
        for row in 0..rows.count() {
            let Some((device, channel)) = fleet.place(names.value(row)).zip(fleet.channel(channels.value(row))) else {
                continue;
            };
            let episodes = &mut fleet.devices[device].sensors[channel].episodes;
            *episodes += 1;
            let [start, at] =
                if fleet.axis == Axis::Episode { [f64::from(*episodes); 2] } else { [starts[row], ends[row]] };
            let [bias, low, high, gain @ ..] = estimates.each_ref().map(|column| column[row] as f32);
            let [forecast @ .., set_low, set_high, alarm] = others.each_ref().map(|column| column[row] as f32);
            let verdicts_known = [Verdict::Healthy, Verdict::Drifted, Verdict::Suspect, Verdict::ProcessChange];
            let verdict = verdicts_known
                .into_iter()
                .find(|known| known.name() == verdicts.value(row))
                .unwrap_or(Verdict::Unknown);
            let point =
                HistoryPoint { estimate: EpisodeEstimate { at, bias: [bias, low, high], gain, verdict }, forecast };
            take(
                fleet,
                PosteriorRow { device, channel, start, point, conformal: [set_low, set_high], alarm: alarm == 1.0 },
            );
        }
        Ok(())
    })
}

fn follow(
    sensor: &mut SensorStatus,
    &PosteriorRow { start, point: HistoryPoint { estimate, .. }, alarm, .. }: &PosteriorRow,
) {
    sensor.latest = Some(estimate);
    sensor.drift_since = alarm.then(|| sensor.drift_since.unwrap_or(estimate.at));
    sensor.calm_at = if alarm { sensor.calm_at } else { Some(estimate.at) };
    match estimate.verdict {
        Verdict::Healthy => (sensor.off_since, sensor.healthy_at) = (None, Some(estimate.at)),
        Verdict::Drifted | Verdict::Suspect => _ = sensor.off_since.get_or_insert(start),
        _ => sensor.unjudged += 1,
    }
}

/// `checks` are in the order of their sensors. Returns each channel's coverage.
pub fn read_states(snapshot: &Snapshot, fleet: &mut FleetStatus, checks: &[MeasuredBias]) -> Result<Vec<Coverage>> {
    let (mut coverages, mut before) = (vec![Coverage::default(); fleet.basis.channels.len()], vec![None; checks.len()]);
    each(snapshot, fleet, |fleet, posterior| {
        let PosteriorRow { device, channel, point: HistoryPoint { estimate, forecast }, conformal, .. } = posterior;
        follow(&mut fleet.devices[device].sensors[channel], &posterior);
        if matches!(estimate.verdict, Verdict::Healthy | Verdict::Drifted) {
            let coverage = &mut coverages[channel];
            coverage.forecast.add(estimate.bias[0], [forecast[1], forecast[2]]);
            conformal[0].is_finite().then(|| coverage.conformal.add(estimate.bias[0], conformal));
        }
        // It stands for the first check after it; a later episode before that check takes its place.
        let next = checks.partition_point(|check| (check.sensor, check.at) <= ((device, channel), estimate.at));
        if checks.get(next).is_some_and(|check| check.sensor == (device, channel)) {
            before[next] = Some(estimate.bias);
        }
    })?;
    for (check, [_, low, high]) in checks.iter().zip(before).filter_map(|(check, band)| Some((check, band?))) {
        coverages[check.sensor.1].checks.add(check.bias as f32, [low, high]);
    }
    Ok(coverages)
}

pub fn read_histories(snapshot: &Snapshot, fleet: &mut FleetStatus) -> Result<()> {
    each(snapshot, fleet, |fleet, PosteriorRow { device, channel, point, .. }| {
        fleet.devices[device].detail.iter_mut().for_each(|detail| detail.histories[channel].add(point));
    })
}
