//! The fleet's data for the page, cut to a size that a browser opens quickly.
//!
//! The overview is plain JSON. The sensors' charts are in compressed blocks, which the page unpacks
//! when one of them is opened. Both are filled in order of urgency until their room is used.

use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::write::DeflateEncoder;
use serde_json::{Value, json};

use super::fleet::{Detail, DeviceStatus, FleetStatus, SensorState};
use super::history::{Axis, Band, HistoryPoint};
use super::trace::TraceSample;
use crate::report::page::embedded;
use undrift_engine::metadata::ChannelMetadata;

const MOST_OVERVIEW_BYTES: usize = 12_000_000;
const MOST_BYTES: usize = 18_000_000;
/// Before compression. Deflate looks back 32 kB, so larger blocks gain little.
const BLOCK_BYTES: usize = 1 << 18;
const MOST_EVENTS: usize = 60;
const GAIN_DECIMALS: i32 = 3;

pub struct PackedCharts {
    pub devices: Vec<Value>,
    /// Each with the numbers of its sensors, which count along the rows of `devices`.
    pub blocks: Vec<Value>,
    pub charted: usize,
}

/// A whole number is written without a point.
fn rounded(value: impl Into<f64>, decimals: i32) -> Value {
    let value = value.into();
    let scale = 10f64.powi(decimals.abs());
    let value = if decimals < 0 { (value / scale).round() * scale } else { (value * scale).round() / scale };
    if value.fract() == 0.0 && value.abs() < 1e15 { json!(value as i64) } else { json!(value) }
}

/// The decimals that give the tolerance three significant digits.
fn decimals(channel: &ChannelMetadata) -> i32 {
    (2.0 - channel.tolerance.min(channel.sigma).log10().floor()).clamp(-300.0, 300.0) as i32
}

fn moment(at: Option<f64>) -> Value {
    at.map_or(Value::Null, |at| rounded(at, 6))
}

/// In percent, and zero only for none.
fn share(part: u64, whole: u64) -> Value {
    rounded((100.0 * part as f64 / whole.max(1) as f64).max(0.1 * f64::from(part > 0)), 1)
}

/// A list of values without keys, to save room. The page's scripts name them by position.
fn overview(device: &DeviceStatus, channels: &[ChannelMetadata]) -> Value {
    let sensor = |(place, channel): (usize, &ChannelMetadata)| {
        let sensor = &device.sensors[place];
        let (bias, gain) = match sensor.latest {
            Some(latest) if channel.estimated => (latest.bias, latest.gain.mean),
            _ => (Band::at(f32::NAN), f32::NAN),
        };
        let state = sensor.state();
        let mut fields = vec![json!(state as u8)];
        fields.extend([bias.mean, bias.low, bias.high].map(|bias| rounded(bias, decimals(channel))));
        fields.extend([
            rounded(gain, GAIN_DECIMALS),
            share(sensor.missing, device.rows),
            share(sensor.unjudged.into(), sensor.episodes.into()),
            json!(u8::from(sensor.is_corrected)),
            json!(if state == SensorState::Unjudged { device.why_unjudged(place, channel) as u8 } else { 0 }),
            moment(sensor.since()),
            moment(if state == SensorState::Due { sensor.due } else { None }),
        ]);
        while fields.len() > 5 && fields.last().is_some_and(|field| field.is_null() || *field == 0) {
            fields.pop();
        }
        fields
    };
    let sensors = Vec::from_iter(channels.iter().enumerate().map(sensor));
    let DeviceStatus { name, episodes, rows, late, .. } = device;
    json!([name, episodes, rows, late, moment(device.last_end), moment(device.changed_since), sensors])
}

/// Delta encoding: the first value, and then the differences, which repeat and so compress well.
fn steps(values: impl Iterator<Item = f64>) -> Vec<Value> {
    let mut last = 0.0;
    values.map(|value| rounded(value - std::mem::replace(&mut last, value), 6)).collect()
}

fn charts(
    fleet: &FleetStatus,
    device: &DeviceStatus,
    detail: &Detail,
    rows: &[(&TraceSample, Vec<f64>)],
    place: usize,
) -> Value {
    let history = &detail.histories[place];
    let decimals = decimals(&fleet.metadata.channels[place]);
    let mut points = history.points.clone();
    points.sort_by(|a, b| a.estimate.at.total_cmp(&b.estimate.at));
    let band = |of: fn(&HistoryPoint) -> Band, decimals: i32| {
        let ends: [fn(Band) -> f32; 3] = [|band| band.mean, |band| band.low, |band| band.high];
        ends.map(|end| Vec::from_iter(points.iter().map(|point| rounded(end(of(point)), decimals))))
    };
    let mut events = Vec::from_iter(device.events.iter().filter(|event| event.channel.is_none_or(|own| own == place)));
    events.sort_by(|a, b| a.at.total_cmp(&b.at));
    let along =
        |(sample, _): &(&TraceSample, _)| if fleet.axis == Axis::Episode { sample.row as f64 } else { sample.time };
    json!({
        "episodes": steps(points.iter().map(|point| point.estimate.at)),
        "episodeStride": history.stride,
        "verdicts": Vec::from_iter(points.iter().map(|point| point.estimate.verdict.name())),
        "bias": band(|point| point.estimate.bias, decimals),
        "gain": band(|point| point.estimate.gain, GAIN_DECIMALS),
        "forecast": band(|point| point.forecast, decimals),
        "rows": steps(rows.iter().map(along)),
        "rowStride": detail.trace.stride,
        "corrected": Vec::from_iter(rows.iter().map(|(sample, _)| rounded(sample.corrected[place], decimals))),
        "errors": Vec::from_iter(rows.iter().map(|(sample, raw)| rounded(raw[place] - sample.corrected[place], decimals))),
        "earlierEvents": events.len().saturating_sub(MOST_EVENTS),
        "events": events[events.len().saturating_sub(MOST_EVENTS)..],
    })
}

fn block(sensors: &[(usize, String)]) -> Value {
    let text = format!("[{}]", Vec::from_iter(sensors.iter().map(|(_, charts)| charts.as_str())).join(","));
    let mut packer = DeflateEncoder::new(Vec::new(), Compression::default());
    let packed = packer.write_all(text.as_bytes()).and_then(|()| packer.finish()).unwrap_or_default();
    json!({"sensors": Vec::from_iter(sensors.iter().map(|(number, _)| number)), "packed": BASE64_STANDARD.encode(packed)})
}

/// `order` has the devices' places, the most urgent first.
pub fn pack(fleet: &FleetStatus, order: &[usize]) -> PackedCharts {
    let channels = &fleet.metadata.channels;
    let mut bytes = 0;
    let mut fits = |value: &Value, most: usize| {
        bytes += embedded(value).len() + 1;
        bytes <= most
    };
    let devices = order.iter().map(|&place| &fleet.devices[place]);
    let listed = Vec::from_iter(
        devices.clone().map(|device| overview(device, channels)).take_while(|row| fits(row, MOST_OVERVIEW_BYTES)),
    );
    let of_device = |is_urgent: bool, (row, device): (usize, &DeviceStatus)| {
        let is_wanted = |&place: &usize| (device.sensors[place].state() > SensorState::Unjudged) == is_urgent;
        let places = Vec::from_iter((0..channels.len()).filter(is_wanted));
        let detail = if places.is_empty() { None } else { device.detail.as_deref() }?;
        let rows = detail.trace.with_readings(channels);
        let sensor =
            |place: usize| (row * channels.len() + place, charts(fleet, device, detail, &rows, place).to_string());
        Some(Vec::from_iter(places.into_iter().map(sensor)))
    };
    let shown = || devices.clone().take(listed.len()).enumerate();
    let of_kind = |is_urgent| shown().filter_map(move |device| of_device(is_urgent, device));
    let mut sensors = [true, false].into_iter().flat_map(of_kind).flatten();
    let next_block = || {
        let mut taken = Vec::new();
        let mut size = 0;
        while let Some(sensor) = (size < BLOCK_BYTES).then(|| sensors.next()).flatten() {
            size += sensor.1.len();
            taken.push(sensor);
        }
        (!taken.is_empty()).then(|| (taken.len(), block(&taken)))
    };
    let (counts, blocks): (Vec<usize>, _) =
        std::iter::from_fn(next_block).take_while(|(_, block)| fits(block, MOST_BYTES)).unzip();
    PackedCharts { blocks, charted: counts.iter().sum(), devices: listed }
}
