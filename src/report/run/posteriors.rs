//! What the `posteriors` table tells: each sensor's latest state and its past, and whether the intervals held.

use serde::Serialize;

use super::events::Check;
use super::fleet::{Axis, Estimate, Fleet, Sensor};
use super::history::Point;
use super::tables::scan;
use crate::calibration::Verdict;
use crate::dataflow::Snapshot;
use crate::error::Result;
use crate::io::write::tables::Table;

pub const ESTIMATE: [&str; 6] = ["bias", "bias_lo", "bias_hi", "gain", "gain_lo", "gain_hi"];
const OTHERS: [&str; 6] = ["forecast_bias", "forecast_lo", "forecast_hi", "conformal_lo", "conformal_hi", "alarm"];

/// How many times something was tried, and how many of those it held.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Score(u64, u64);

#[derive(Clone, Default, Serialize)]
pub struct Coverage {
    /// Of the estimates, by the forecast's interval and by the conformal one.
    forecast: Score,
    conformal: Score,
    /// Of the biases that checks found, by the interval from before the check.
    checks: Score,
}

impl Score {
    fn add(&mut self, value: f32, [low, high]: [f32; 2]) {
        *self = Self(self.0 + 1, self.1 + u64::from((low..=high).contains(&value)));
    }
}

struct Posterior {
    device: usize,
    channel: usize,
    start: f64,
    point: Point,
    conformal: [f32; 2],
    alarm: bool,
}

fn each(snapshot: &Snapshot, fleet: &mut Fleet, mut take: impl FnMut(&mut Fleet, Posterior)) -> Result<()> {
    let (texts, numbers) = (["device", "channel", "start", "end", "verdict"], [ESTIMATE, OTHERS].concat());
    fleet.devices.iter_mut().flat_map(|device| &mut device.sensors).for_each(|sensor| sensor.episodes = 0);
    scan(snapshot.files(Table::Posteriors), &texts, &numbers, |rows| {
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
            let point = Point { estimate: Estimate { at, bias: [bias, low, high], gain, verdict }, forecast };
            take(
                fleet,
                Posterior { device, channel, start, point, conformal: [set_low, set_high], alarm: alarm == 1.0 },
            );
        }
        Ok(())
    })
}

fn follow(sensor: &mut Sensor, &Posterior { start, point: Point { estimate, .. }, alarm, .. }: &Posterior) {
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
pub fn read_states(snapshot: &Snapshot, fleet: &mut Fleet, checks: &[Check]) -> Result<Vec<Coverage>> {
    let (mut coverages, mut before) = (vec![Coverage::default(); fleet.basis.channels.len()], vec![None; checks.len()]);
    each(snapshot, fleet, |fleet, posterior| {
        let Posterior { device, channel, point: Point { estimate, forecast }, conformal, .. } = posterior;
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

pub fn read_histories(snapshot: &Snapshot, fleet: &mut Fleet) -> Result<()> {
    each(snapshot, fleet, |fleet, Posterior { device, channel, point, .. }| {
        fleet.devices[device].detail.iter_mut().for_each(|detail| detail.histories[channel].add(point));
    })
}
