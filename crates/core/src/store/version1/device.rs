//! Picks a device's durable state out of version 1, which stored only the estimator's working state. The
//! conclusions are computed from that by the formulas of the release that wrote it. Fields keep their stored names.

use ciborium::{Value, cbor};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::store::DecodeError;

/// For each channel, its group and its place there, unless it is not estimated.
pub type ChannelPlaces = [Option<(usize, usize)>];

/// A hypothesis's state had so many entries for each channel, with the unit's normal bias and log gain at these.
const SLOTS: usize = 13;
const NORMAL_BIAS: usize = 2;
const NORMAL_GAIN: usize = 3;

#[derive(Deserialize)]
struct DeviceV1 {
    tracker: TrackerV1,
    watch: AlarmsV1,
    applier: Value,
    anchors: Value,
    anchor_is_news: bool,
    episode: Option<EpisodeV1>,
    standing: Option<Value>,
    rows: u64,
    last_seconds: Option<f64>,
    learning: bool,
}

#[derive(Serialize, Deserialize)]
struct EpisodeV1 {
    rows: u64,
    off_pace: u64,
    heard: Vec<bool>,
}

#[derive(Deserialize)]
struct TrackerV1 {
    marginals: Vec<Option<MarginalV1>>,
    journaled: JournaledV1,
    unmixer: Option<UnmixerV1>,
}

#[derive(Serialize, Deserialize)]
struct UnmixerV1 {
    current: Value,
    mixes: Value,
}

#[derive(Deserialize)]
struct JournaledV1 {
    estimator: EstimatorV1,
    now: ClockV1,
}

#[derive(Deserialize)]
struct ClockV1 {
    seconds: f64,
}

#[derive(Deserialize)]
struct EstimatorV1 {
    filters: Vec<FilterV1>,
}

#[derive(Deserialize)]
struct FilterV1 {
    beam: BeamV1,
}

#[derive(Deserialize)]
struct BeamV1 {
    hypotheses: Vec<HypothesisV1>,
    states: Vec<StateV1>,
    base: ByteBuf,
}

#[derive(Deserialize)]
struct HypothesisV1 {
    weight: f64,
    state: usize,
}

#[derive(Deserialize)]
struct StateV1 {
    mean: ByteBuf,
}

#[derive(Deserialize)]
struct MarginalV1 {
    parts: Vec<ComponentV1>,
    unseen: DriftV1,
    vouched: bool,
}

#[derive(Deserialize)]
struct ComponentV1 {
    weight: f64,
    blame: f64,
    mean: DriftV1,
    deviation: DriftV1,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct DriftV1 {
    bias: f64,
    log_gain: f64,
}

#[derive(Deserialize)]
struct AlarmsV1 {
    drift: Vec<(usize, IncidentV1)>,
    stuck: Vec<(usize, IncidentV1)>,
    due: Vec<(usize, IncidentV1)>,
    process: IncidentV1,
    missed: IncidentV1,
}

#[derive(Deserialize)]
struct IncidentV1 {
    since_row: Option<u64>,
}

#[derive(Serialize)]
struct OpenAlarmV1 {
    kind: &'static str,
    column: Option<usize>,
    since_row: u64,
}

pub fn durable(device: &Value, places: &ChannelPlaces) -> Result<Value, DecodeError> {
    let device: DeviceV1 = device.deserialized()?;
    let summary = match device.standing {
        None if device.rows > 0 => Some(device.tracker.summary(places)?),
        waiting => waiting,
    };
    Ok(cbor!({
        "rows" => device.rows,
        "last_seconds" => device.last_seconds,
        "learning" => device.learning,
        "episode" => device.episode,
        "summary" => summary,
        "applier" => device.applier,
        "mixing" => device.tracker.unmixer,
        "alarms" => device.watch.open(),
        "anchors" => device.anchors,
        "anchor_is_news" => device.anchor_is_news,
    })?)
}

impl TrackerV1 {
    /// Without the anchors' digests, which follow from the anchors.
    fn summary(&self, places: &ChannelPlaces) -> Result<Value, DecodeError> {
        let mut channels = Vec::new();
        for (channel, known) in places.iter().zip(&self.marginals).enumerate() {
            let (&Some((group, place)), Some(marginal)) = known else { continue };
            let beam = &self.journaled.estimator.filters.get(group).ok_or("a group has no filter")?.beam;
            let normal = DriftV1 {
                bias: beam.mean(SLOTS * place + NORMAL_BIAS),
                log_gain: beam.mean(SLOTS * place + NORMAL_GAIN),
            };
            let drift = marginal.drift();
            if drift.is_some() || normal != DriftV1::default() {
                let vouched = marginal.vouched;
                channels
                    .push(cbor!({"channel" => channel, "drift" => drift, "vouched" => vouched, "normal" => normal})?);
            }
        }
        Ok(cbor!({"seconds" => self.journaled.now.seconds, "anchors" => [], "channels" => channels})?)
    }
}

impl MarginalV1 {
    /// The mean and the standard deviation, if a drift is likelier than not.
    fn drift(&self) -> Option<(DriftV1, DriftV1)> {
        let (bias, bias_deviation) = self.moments(|drift| drift.bias);
        let (log_gain, gain_deviation) = self.moments(|drift| drift.log_gain);
        let p_drift: f64 = self.parts.iter().map(|part| part.weight * part.blame).sum();
        (p_drift > 0.5)
            .then_some((DriftV1 { bias, log_gain }, DriftV1 { bias: bias_deviation, log_gain: gain_deviation }))
    }

    /// The mean weights each component by `blame`, and the variance by at least a half. The remaining weight is healthy.
    fn moments(&self, pick: fn(DriftV1) -> f64) -> (f64, f64) {
        let mean: f64 = self.parts.iter().map(|part| part.weight * part.blame * pick(part.mean)).sum();
        let mut healthy: f64 = 1.0;
        let mut variance = 0.0;
        for part in &self.parts {
            let weight = part.weight * part.blame.max(0.5);
            variance += weight * ((pick(part.mean) - mean).powi(2) + pick(part.deviation).powi(2));
            healthy -= weight;
        }
        (mean, (variance + healthy.max(0.0) * (mean.powi(2) + pick(self.unseen).powi(2))).sqrt())
    }
}

impl BeamV1 {
    /// The mean of one entry of the state over all hypotheses, each of which stored only its differences from `base`.
    fn mean(&self, entry: usize) -> f64 {
        let share = |hypothesis: &HypothesisV1| {
            let own = self.states.get(hypothesis.state).and_then(|state| unpack(&state.mean, entry));
            Some(hypothesis.weight * own.or_else(|| unpack(&self.base, entry))?)
        };
        self.hypotheses.iter().filter_map(share).sum()
    }
}

/// Reads one entry, if present. Each run of 32 is a mask of the entries that are present, and then those as `f32`.
fn unpack(packed: &[u8], entry: usize) -> Option<f64> {
    let words = packed.as_chunks().0;
    let mask = |at: usize| words.get(at).copied().map(u32::from_le_bytes);
    let run = (0..entry / 32).try_fold(0, |at, _| Some(at + 1 + mask(at)?.count_ones() as usize))?;
    let bit = 1 << (entry % 32);
    let mask = mask(run).filter(|mask| mask & bit != 0)?;
    Some(f32::from_le_bytes(*words.get(run + 1 + (mask & (bit - 1)).count_ones() as usize)?).into())
}

impl AlarmsV1 {
    fn open(&self) -> Vec<OpenAlarmV1> {
        let mut all = vec![("ProcessChange", None, &self.process), ("ForecastMiss", None, &self.missed)];
        for (kind, incidents) in [("Drift", &self.drift), ("Stuck", &self.stuck), ("Due", &self.due)] {
            all.extend(incidents.iter().map(|(column, incident)| (kind, Some(*column), incident)));
        }
        all.into_iter()
            .filter_map(|(kind, column, incident)| Some(OpenAlarmV1 { kind, column, since_row: incident.since_row? }))
            .collect()
    }
}
