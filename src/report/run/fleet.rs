//! The devices of a run, and where each of their sensors stands at its end.

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::events::Event;
use super::history::History;
use super::trace::Trace;
use crate::calibration::Verdict;
use crate::dataflow::{Basis, Channel};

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
pub enum State {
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
pub enum Why {
    Unclear,
    NoEpisode,
    NotEstimated,
    ProcessChange,
    Absent,
}

/// A mean, and the ends of its interval.
pub type Band = [f32; 3];

#[derive(Clone, Copy)]
pub struct Estimate {
    pub at: f64,
    pub bias: Band,
    pub gain: Band,
    pub verdict: Verdict,
}

#[derive(Clone, Default)]
pub struct Sensor {
    pub latest: Option<Estimate>,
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
pub struct Device {
    pub name: String,
    pub episodes: u32,
    pub last_episode_rows: u64,
    pub last_end: Option<f64>,
    pub rows: u64,
    pub late: u64,
    pub changed_since: Option<f64>,
    pub sensors: Vec<Sensor>,
    pub events: Vec<Event>,
    /// Only for those whose charts may find room in the page.
    pub detail: Option<Box<Detail>>,
}

pub struct Detail {
    pub histories: Vec<History>,
    pub trace: Trace,
}

#[derive(Default)]
pub struct Fleet {
    pub basis: Basis,
    pub axis: Axis,
    pub devices: Vec<Device>,
    /// Alarms about many devices at once.
    pub events: Vec<Event>,
    /// Where the axis is [`Axis::Episode`], each named episode's place on it.
    pub episode_places: FxHashMap<(usize, String), u32>,
    /// If any are named, the others are passed over.
    only: Vec<String>,
    device_places: FxHashMap<String, usize>,
    channel_places: FxHashMap<String, usize>,
}

impl Sensor {
    pub fn state(&self) -> State {
        match self.latest.map(|latest| latest.verdict) {
            _ if self.stuck_since.is_some() => State::Stuck,
            _ if self.drift_since.is_some() => State::Drift,
            Some(Verdict::Suspect) => State::Suspect,
            _ if self.due_since.is_some() => State::Due,
            Some(Verdict::Drifted) => State::Off,
            Some(Verdict::Healthy) => State::Healthy,
            _ => State::Unjudged,
        }
    }

    /// Since when it has been in its state; or without a verdict, when it was last found healthy.
    pub fn since(&self) -> Option<f64> {
        match self.state() {
            State::Healthy => None,
            State::Unjudged => self.healthy_at.filter(|_| self.off_since.is_none()),
            State::Off | State::Suspect => self.off_since,
            State::Due => self.due_since,
            State::Drift => self.drift_since,
            State::Stuck => self.stuck_since,
        }
    }

    fn urgency(&self, channel: &Channel) -> (u8, u32) {
        let error = |latest: Estimate| latest.bias[0].abs() + 2.0 * channel.sigma as f32 * (latest.gain[0] - 1.0).abs();
        let size = self.latest.map_or(0.0, error) / channel.tolerance as f32;
        // The bits of floats that are not negative are in the floats' order.
        (self.state() as u8, size.to_bits())
    }
}

impl Device {
    pub fn why_unjudged(&self, place: usize, channel: &Channel) -> Why {
        let sensor = &self.sensors[place];
        match sensor.latest {
            _ if !channel.estimated => Why::NotEstimated,
            None => Why::NoEpisode,
            Some(latest) if latest.verdict == Verdict::ProcessChange => Why::ProcessChange,
            _ if 2 * (self.rows - sensor.heard_until) > self.last_episode_rows => Why::Absent,
            _ => Why::Unclear,
        }
    }
}

impl Fleet {
    pub fn new(basis: &Basis, only: &[String]) -> Self {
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
        let sensors = vec![Sensor::default(); self.basis.channels.len()];
        self.device_places.insert(name.to_owned(), self.devices.len());
        self.devices.push(Device { name: name.to_owned(), sensors, ..Device::default() });
        Some(self.devices.len() - 1)
    }

    pub fn channel(&self, name: &str) -> Option<usize> {
        self.channel_places.get(name).copied()
    }

    /// The devices' places, the most urgent first.
    pub fn by_urgency(&self) -> Vec<usize> {
        let mut places = Vec::from_iter(0..self.devices.len());
        places.sort_by_cached_key(|&place| {
            let Device { sensors, name, .. } = &self.devices[place];
            let worst = sensors.iter().zip(&self.basis.channels).map(|(sensor, channel)| sensor.urgency(channel)).max();
            (std::cmp::Reverse(worst), name)
        });
        places
    }
}
