//! The periods after each calibration in which a sensor is taken to be healthy (`--healthy-for`).

use std::collections::HashMap;

use rustc_hash::FxHashMap;

use undrift_connectors::anchors;
use undrift_connectors::anchors::record::AnchorRecord;
use undrift_core::calibration::anchor::AnchorValue;
use undrift_core::error::{Error, Result};
use undrift_core::text::listed;
use undrift_engine::pipeline::Pipeline;
use undrift_formats::context::IoContext;
use undrift_formats::table::columns::Columns;
use undrift_formats::table::rejects::RowCounts;

pub struct CalibratedPeriods {
    /// By device and channel, the times at which the sensor was known to be right, in order.
    times: FxHashMap<String, Vec<Vec<f64>>>,
    length: f64,
    anchors: usize,
    pub rejected: u64,
}

/// The anchors that no later row has replaced or withdrawn.
fn standing(records: &[AnchorRecord]) -> impl Iterator<Item = &AnchorRecord> {
    let key = |place: usize| Some((&records[place].device, records[place].anchor.id.as_ref()?));
    let last: HashMap<_, usize> = (0..records.len()).filter_map(|place| Some((key(place)?, place))).collect();
    let stands = move |&place: &usize| key(place).is_none_or(|key| last[&key] == place);
    (0..records.len()).filter(stands).map(|place| &records[place])
}

impl CalibratedPeriods {
    /// `None` unless `train.healthy_for` is set.
    pub fn read(pipeline: &Pipeline, columns: &Columns, io: &IoContext) -> Result<Option<Self>> {
        let Some(span) = &pipeline.train.healthy_for else { return Ok(None) };
        let paths = &pipeline.anchors.paths;
        let roles = &columns.roles;
        if paths.is_empty() {
            return Err(Error::usage(
                "--healthy-for counts from each calibration, and none are named. Give --anchors FILE, or set `anchors.paths`.",
            ));
        }
        let length = columns.clock.length(span, "--healthy-for")?;
        let table = anchors::read(paths, &roles.channels, &columns.clock, roles.device.is_some(), io)?;
        let mut counts = RowCounts::default();
        table.rejects.iter().for_each(|(file, rejects)| counts.count(file, rejects));
        counts.explanation().iter().for_each(|reason| io.progress.note(&format!("Anchors rejected: {reason}")));
        let mut this = Self { times: FxHashMap::default(), length, anchors: 0, rejected: counts.rejected };
        let shows_healthy = |record: &&AnchorRecord| {
            matches!(record.anchor.fact, AnchorValue::Calibrated | AnchorValue::Replaced | AnchorValue::NotDrift)
        };
        for AnchorRecord { device, anchor, .. } in standing(&table.records).filter(shows_healthy) {
            let times = this.times.entry(device.clone()).or_insert_with(|| vec![Vec::new(); roles.channels.len()]);
            for (times, name) in times.iter_mut().zip(&roles.channels) {
                times.extend(anchor.channel.as_ref().is_none_or(|channel| channel == name).then_some(anchor.seconds));
            }
            this.anchors += 1;
        }
        if this.anchors == 0 {
            return Err(Error::failure(format!(
                "{} has no `calibrated`, `replaced` or `not_drift` anchor that stands, so no time is known to be healthy. Add some, or train without --healthy-for.",
                listed(paths)
            )));
        }
        this.times.values_mut().flatten().for_each(|times| times.sort_by(f64::total_cmp));
        let never = |(channel, _): &(usize, &String)| this.times.values().all(|times| times[*channel].is_empty());
        let unvouched: Vec<&String> = roles.channels.iter().enumerate().filter(never).map(|(_, name)| name).collect();
        if !unvouched.is_empty() {
            io.progress.note(&format!(
                "No anchor vouches for {}, so nothing is learned of them. Add anchors, or declare them --trusted.",
                listed(&unvouched)
            ));
        }
        Ok(Some(this))
    }

    /// Sets a row's channels to NaN where they are outside a healthy period, and returns whether any is inside one.
    pub fn blank_others(&self, device: &str, seconds: f64, row: &mut [f64]) -> bool {
        let mut any = false;
        for (times, value) in self.times.get(device).into_iter().flatten().zip(row) {
            match times[..times.partition_point(|&time| time <= seconds)].last() {
                Some(last) if seconds < last + self.length => any = true,
                _ => *value = f64::NAN,
            }
        }
        any
    }

    pub fn baseline(&self) -> String {
        format!("Results are relative to the sensors as they were after their calibrations ({} in all).", self.anchors)
    }
}
