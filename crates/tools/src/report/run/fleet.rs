//! The devices of a run, and where each of their sensors stands at its end.

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::events::TimelineEvent;
use super::history::SensorHistory;
use super::trace::Trace;
use undrift_core::calibration::Verdict;
use undrift_engine::metadata::{ChannelMetadata, RunMetadata};

/// What the charts run along.
#[derive(Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Axis {
    #[default]
    Date,
    Number,
    /// Each device's episodes, counted from one, since the time starts again in each.
    Episode,
}

/// The page has the same list. The most urgent is last.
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

/// A mean, and the ends of its interval.
pub type Band = [f32; 3];

#[derive(Clone, Copy)]
pub struct EpisodeEstimate {
    pub at: f64,
    pub bias: Band,
    pub gain: Band,
    pub verdict: Verdict,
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
    pub heard_until: u64,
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
    /// Only for those whose charts may find room in the page.
    pub detail: Option<Box<Detail>>,
}

pub struct Detail {
    pub histories: Vec<SensorHistory>,
    pub trace: Trace,
}

#[derive(Default)]
pub struct FleetStatus {
    pub basis: RunMetadata,
    pub axis: Axis,
    pub devices: Vec<DeviceStatus>,
    /// Alarms about many devices at once.
    pub events: Vec<TimelineEvent>,
    /// Where the axis is [`Axis::Episode`], each named episode's place on it.
    pub episode_places: FxHashMap<(usize, String), u32>,
    /// If any are named, the others are passed over.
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

    /// Since when it has been in its state; or without a verdict, when it was last found healthy.
    pub fn since(&self) -> Option<f64> {
        match self.state() {
            SensorState::Healthy => None,
            SensorState::Unjudged => self.healthy_at.filter(|_| self.off_since.is_none()),
            SensorState::Off | SensorState::Suspect => self.off_since,
            SensorState::Due => self.due_since,
            SensorState::Drift => self.drift_since,
            SensorState::Stuck => self.stuck_since,
        }
    }

    fn urgency(&self, channel: &ChannelMetadata) -> (u8, u32) {
        let error =
            |latest: EpisodeEstimate| latest.bias[0].abs() + 2.0 * channel.sigma as f32 * (latest.gain[0] - 1.0).abs();
        let size = self.latest.map_or(0.0, error) / channel.tolerance as f32;
        // The bits of floats that are not negative are in the floats' order.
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
            _ if 2 * (self.rows - sensor.heard_until) > self.last_episode_rows => NoVerdictReason::Absent,
            _ => NoVerdictReason::Unclear,
        }
    }
}

impl FleetStatus {
    pub fn new(basis: &RunMetadata, only: &[String]) -> Self {
        let channel_places = basis.channels.iter().map(|channel| channel.name.clone()).zip(0..).collect();
        Self { basis: basis.clone(), only: only.to_vec(), channel_places, ..Self::default() }
    }

    pub fn most_devices(&self) -> Option<usize> {
        (!self.only.is_empty()).then_some(self.only.len())
    }

    pub fn knows(&self, device: &str) -> bool {
        self.device_places.contains_key(device)
    }

    /// Enters a device that is new.
    pub fn place(&mut self, name: &str) -> Option<usize> {
        if let Some(&place) = self.device_places.get(name) {
            return Some(place);
        }
        if !self.only.is_empty() && !self.only.iter().any(|wanted| wanted == name) {
            return None;
        }
        let sensors = vec![SensorStatus::default(); self.basis.channels.len()];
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
            let worst = sensors.iter().zip(&self.basis.channels).map(|(sensor, channel)| sensor.urgency(channel)).max();
            (std::cmp::Reverse(worst), name)
        });
        places
    }
}
