//! Reads the `posteriors` table: each sensor's latest state and history, and how often the intervals held.

use serde::Serialize;

use super::events::MeasuredBias;
use super::fleet::{FleetStatus, SensorStatus};
use super::history::{Axis, Band, EpisodeEstimate, HistoryPoint};
use super::tables::{ESTIMATE, scan};
use undrift_core::calibration::Verdict;
use undrift_core::error::Result;
use undrift_engine::checkpoint::snapshot::Snapshot;
use undrift_formats::write::tables::OutputTable;

const OTHERS: [&str; 6] = ["forecast_bias", "forecast_lo", "forecast_hi", "conformal_lo", "conformal_hi", "alarm"];
const VERDICTS: [Verdict; 4] = [Verdict::Healthy, Verdict::Drifted, Verdict::Suspect, Verdict::ProcessChange];

/// The number of intervals, and how many of them held the value. The page takes it as a list.
#[derive(Clone, Copy, Default, Serialize)]
pub struct CoverageCount(u64, u64);

#[derive(Clone, Default, Serialize)]
pub struct Coverage {
    /// How often the forecast's interval and the conformal one held the estimate.
    forecast: CoverageCount,
    conformal: CoverageCount,
    /// How often the last interval before a measurement held the measured bias.
    checks: CoverageCount,
}

impl CoverageCount {
    fn add(&mut self, value: f32, Band { low, high, .. }: Band) {
        *self = Self(self.0 + 1, self.1 + u64::from((low..=high).contains(&value)));
    }
}

struct PosteriorRow {
    device: usize,
    channel: usize,
    start: f64,
    point: HistoryPoint,
    conformal: Band,
    alarm: bool,
}

fn each(
    snapshot: &Snapshot,
    fleet: &mut FleetStatus,
    mut take: impl FnMut(&mut FleetStatus, PosteriorRow),
) -> Result<()> {
    let texts = ["device", "channel", "start", "end", "verdict"];
    let numbers = [ESTIMATE, OTHERS].concat();
    fleet.devices.iter_mut().flat_map(|device| &mut device.sensors).for_each(|sensor| sensor.episodes = 0);
    scan(snapshot.files(OutputTable::Posteriors), &texts, &numbers, |rows| {
        let (names, channels, verdicts) = (rows.texts("device")?, rows.texts("channel")?, rows.texts("verdict")?);
        let starts = rows.times("start")?;
        let ends = rows.times("end")?;
        let estimates = rows.numbers(ESTIMATE)?;
        let others = rows.numbers(OTHERS)?;
        for row in 0..rows.count() {
            let Some((device, channel)) = fleet.place(names.value(row)).zip(fleet.channel(channels.value(row))) else {
                continue;
            };
            let episodes = &mut fleet.devices[device].sensors[channel].episodes;
            *episodes += 1;
            let [start, at] =
                if fleet.axis == Axis::Episode { [f64::from(*episodes); 2] } else { [starts[row], ends[row]] };
            let [bias, gain] = [0, 3].map(|first| Band::read(&estimates[first..], row));
            let forecast = Band::read(&others, row);
            let [.., low, high, alarm] = others.each_ref().map(|column| column[row] as f32);
            let verdict = VERDICTS.into_iter().find(|known| known.name() == verdicts.value(row));
            let estimate = EpisodeEstimate { at, bias, gain, verdict: verdict.unwrap_or(Verdict::Unknown) };
            let point = HistoryPoint { estimate, forecast };
            let conformal = Band { low, high, ..forecast };
            take(fleet, PosteriorRow { device, channel, start, point, conformal, alarm: alarm == 1.0 });
        }
        Ok(())
    })
}

fn follow(sensor: &mut SensorStatus, row: &PosteriorRow) {
    let PosteriorRow { start, point: HistoryPoint { estimate, .. }, alarm, .. } = *row;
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
    let mut coverages = vec![Coverage::default(); fleet.metadata.channels.len()];
    let mut before = vec![None; checks.len()];
    each(snapshot, fleet, |fleet, posterior| {
        let PosteriorRow { device, channel, point: HistoryPoint { estimate, forecast }, conformal, .. } = posterior;
        follow(&mut fleet.devices[device].sensors[channel], &posterior);
        if matches!(estimate.verdict, Verdict::Healthy | Verdict::Drifted) {
            let coverage = &mut coverages[channel];
            coverage.forecast.add(estimate.bias.mean, forecast);
            if conformal.low.is_finite() {
                coverage.conformal.add(estimate.bias.mean, conformal);
            }
        }
        // The first measurement after this episode tests its interval, unless a later episode comes before that.
        let next = checks.partition_point(|check| (check.sensor, check.at) <= ((device, channel), estimate.at));
        if checks.get(next).is_some_and(|check| check.sensor == (device, channel)) {
            before[next] = Some(estimate.bias);
        }
    })?;
    for (check, band) in checks.iter().zip(before).filter_map(|(check, band)| Some((check, band?))) {
        coverages[check.sensor.1].checks.add(check.bias as f32, band);
    }
    Ok(coverages)
}

pub fn read_histories(snapshot: &Snapshot, fleet: &mut FleetStatus) -> Result<()> {
    each(snapshot, fleet, |fleet, PosteriorRow { device, channel, point, .. }| {
        if let Some(detail) = &mut fleet.devices[device].detail {
            detail.histories[channel].add(point);
        }
    })
}
