//! The devices of a run, and where each of their sensors stands at its end.

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::history::{Axis, EpisodeEstimate, SensorHistory};
use super::trace::Trace;
use undrift_core::calibration::Verdict;
use undrift_engine::metadata::{ChannelMetadata, RunMetadata};

/// In rising order of urgency. The page's scripts have the same list.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum SensorState {
    Healthy,
    Unjudged,
    Off,
    Due,
    Suspect,
    Drift,
    Stuck,
}

/// Why a sensor has no verdict. The page has the same list.
#[derive(Clone, Copy)]
pub enum NoVerdictReason {
    Unclear,
    NoEpisode,
    NotEstimated,
    ProcessChange,
    Absent,
}

#[derive(Clone, Default, Serialize)]
pub struct TimelineEvent {
    pub at: f64,
    /// `None` if it concerns all channels.
    #[serde(skip)]
    pub channel: Option<usize>,
    /// `raised`, `cleared` or `anchor`.
    pub what: &'static str,
    pub kind: String,
    pub text: String,
    /// What an anchor found.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bias: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reference: Option<f64>,
}

#[derive(Clone, Default)]
pub struct SensorStatus {
    pub latest: Option<EpisodeEstimate>,
    /// Since when it has been found drifted without a break, and since when each kind of alarm is open.
    pub off_since: Option<f64>,
    pub drift_since: Option<f64>,
    pub stuck_since: Option<f64>,
    pub due_since: Option<f64>,
    pub due: Option<f64>,
    pub healthy_at: Option<f64>,
    /// The end of the last episode that left no drift alarm open.
    pub calm_at: Option<f64>,
    pub is_corrected: bool,
    pub episodes: u32,
    pub unjudged: u32,
    pub missing: u64,
    /// The device's rows up to its last value.
    pub last_value_row: u64,
}

#[derive(Default)]
pub struct DeviceStatus {
    pub name: String,
    pub episodes: u32,
    pub last_episode_rows: u64,
    pub last_end: Option<f64>,
    pub rows: u64,
    pub late: u64,
    pub changed_since: Option<f64>,
    pub sensors: Vec<SensorStatus>,
    pub events: Vec<TimelineEvent>,
    /// Only for the devices whose charts may fit in the page.
    pub detail: Option<Box<Detail>>,
}

pub struct Detail {
    pub histories: Vec<SensorHistory>,
    pub trace: Trace,
}

#[derive(Default)]
pub struct FleetStatus {
    pub metadata: RunMetadata,
    pub axis: Axis,
    pub devices: Vec<DeviceStatus>,
    /// Alarms about many devices at once.
    pub events: Vec<TimelineEvent>,
    /// Where the axis is [`Axis::Episode`], each named episode's place on it.
    pub episode_places: FxHashMap<(usize, String), u32>,
    /// If any devices are named here, the others are skipped.
    only: Vec<String>,
    device_places: FxHashMap<String, usize>,
    channel_places: FxHashMap<String, usize>,
}

impl SensorStatus {
    pub fn state(&self) -> SensorState {
        match self.latest.map(|latest| latest.verdict) {
            _ if self.stuck_since.is_some() => SensorState::Stuck,
            _ if self.drift_since.is_some() => SensorState::Drift,
            Some(Verdict::Suspect) => SensorState::Suspect,
            _ if self.due_since.is_some() => SensorState::Due,
            Some(Verdict::Drifted) => SensorState::Off,
            Some(Verdict::Healthy) => SensorState::Healthy,
            _ => SensorState::Unjudged,
        }
    }

    /// Since when it has been in its state; or, if it has no verdict, when it was last found healthy.
    pub fn since(&self) -> Option<f64> {
        match self.state() {
            SensorState::Healthy => None,
            SensorState::Unjudged if self.off_since.is_some() => None,
            SensorState::Unjudged => self.healthy_at,
            SensorState::Off | SensorState::Suspect => self.off_since,
            SensorState::Due => self.due_since,
            SensorState::Drift => self.drift_since,
            SensorState::Stuck => self.stuck_since,
        }
    }

    fn urgency(&self, channel: &ChannelMetadata) -> (u8, u32) {
        let error =
            |one: EpisodeEstimate| one.bias.mean.abs() + 2.0 * channel.sigma as f32 * (one.gain.mean - 1.0).abs();
        let size = self.latest.map_or(0.0, error) / channel.tolerance as f32;
        // The bits of non-negative floats sort as the floats do.
        (self.state() as u8, size.to_bits())
    }
}

impl DeviceStatus {
    pub fn why_unjudged(&self, place: usize, channel: &ChannelMetadata) -> NoVerdictReason {
        let sensor = &self.sensors[place];
        match sensor.latest {
            _ if !channel.estimated => NoVerdictReason::NotEstimated,
            None => NoVerdictReason::NoEpisode,
            Some(latest) if latest.verdict == Verdict::ProcessChange => NoVerdictReason::ProcessChange,
            _ if 2 * (self.rows - sensor.last_value_row) > self.last_episode_rows => NoVerdictReason::Absent,
            _ => NoVerdictReason::Unclear,
        }
    }
}

impl FleetStatus {
    pub fn new(metadata: &RunMetadata, only: &[String]) -> Self {
        let channel_places = metadata.channels.iter().map(|channel| channel.name.clone()).zip(0..).collect();
        Self { metadata: metadata.clone(), only: only.to_vec(), channel_places, ..Self::default() }
    }

    pub fn most_devices(&self) -> Option<usize> {
        (!self.only.is_empty()).then_some(self.only.len())
    }

    pub fn knows(&self, device: &str) -> bool {
        self.device_places.contains_key(device)
    }

    /// The device's index, after adding the device if it is new. `None` if it is not selected.
    pub fn place(&mut self, name: &str) -> Option<usize> {
        if let Some(&place) = self.device_places.get(name) {
            return Some(place);
        }
        if !self.only.is_empty() && !self.only.iter().any(|wanted| wanted == name) {
            return None;
        }
        let sensors = vec![SensorStatus::default(); self.metadata.channels.len()];
        self.device_places.insert(name.to_owned(), self.devices.len());
        self.devices.push(DeviceStatus { name: name.to_owned(), sensors, ..DeviceStatus::default() });
        Some(self.devices.len() - 1)
    }

    pub fn channel(&self, name: &str) -> Option<usize> {
        self.channel_places.get(name).copied()
    }

    /// The devices' places, the most urgent first.
    pub fn by_urgency(&self) -> Vec<usize> {
        let mut places = Vec::from_iter(0..self.devices.len());
        places.sort_by_cached_key(|&place| {
            let DeviceStatus { sensors, name, .. } = &self.devices[place];
            let worst =
                sensors.iter().zip(&self.metadata.channels).map(|(sensor, channel)| sensor.urgency(channel)).max();
            (std::cmp::Reverse(worst), name)
        });
        places
    }
}
