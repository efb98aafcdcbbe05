//! The last rows, split into features that no gain or offset can move, and a target that they do.
//!
//! A window is cut into spans that lengthen into the past. The features are each channel's mean step
//! over each span, freed of its scale, and each input's mean there.

use std::collections::VecDeque;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::numeric::quantile;

/// Each span reaches about this much further back than the last.
const GROWTH: f64 = 1.6;
/// A channel that repeats in a larger share of its steps has too little signal to show a gain. The size
/// of its steps is then that of its last digit, which a real gain error leaves as it is.
pub const MOST_REPEATS: f64 = 0.25;
/// No feature goes beyond this, so that one odd row cannot take the network far from what it knows.
pub const WIDEST: f64 = 5.0;
/// Huber's bound on a log step's pull on the centre.
pub const HUBER: f64 = 1.0;
/// A generated window has this many rows, the latest among them.
pub const KNOTS: usize = 4;

/// How the logarithms of a window's steps are centred.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Centre {
    /// Centre them on their mean.
    Mean,
    /// Centre them on their median.
    Median,
    /// Centre them on their Huber mean, which limits the influence of outliers.
    #[default]
    Huber,
}

impl Centre {
    fn of(self, values: &[f64]) -> f64 {
        let mean_of =
            |of: &dyn Fn(f64) -> f64| values.iter().map(|&value| of(value)).sum::<f64>() / values.len() as f64;
        let median = quantile(&mut values.to_vec(), 0.5).unwrap_or(0.0);
        match self {
            Self::Mean => mean_of(&|value| value),
            Self::Median => median,
            Self::Huber => (0..5).fold(median, |at, _| at + mean_of(&|value| (value - at).clamp(-HUBER, HUBER))),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Encoding {
    /// Steps over their mean size. The target is each channel's level, then the logarithm of that size.
    Scaled,
    /// Steps as they come, which a gain does move; the target's sizes are then no evidence.
    Raw,
    /// AFORL's: the centred logarithms of the steps' sizes, their signs, and flags for low signal. The target
    /// is each channel's level, and then its earlier [knots](Windowing::knots) less that.
    Logarithms(Centre),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Windowing {
    pub encoding: Encoding,
    /// How many rows back each span reaches.
    pub lags: Vec<usize>,
    /// Each channel's usual step, and the step below which it has little signal.
    pub steps: Vec<f64>,
    pub floors: Vec<f64>,
    /// The rows of a usual episode.
    pub whole: f64,
}

/// The latest first, in sigmas: a group's channels, then the inputs.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RowWindow {
    rows: VecDeque<Vec<f64>>,
}

pub struct SplitWindow {
    pub features: Vec<f32>,
    pub target: Vec<f32>,
    /// For each channel, whether the target's size of steps moves with the gain.
    pub scaled: Vec<bool>,
}

impl RowWindow {
    /// A row with a hole empties the window. Returns whether there is one.
    pub fn push(&mut self, windowing: &Windowing, row: impl Iterator<Item = f64>) -> bool {
        let mut latest = if self.is_full(windowing) { self.rows.pop_back().unwrap_or_default() } else { Vec::new() };
        latest.clear();
        latest.extend(row);
        if latest.iter().any(|value| value.is_nan()) {
            self.clear();
            return false;
        }
        self.rows.push_front(latest);
        true
    }

    pub fn is_full(&self, windowing: &Windowing) -> bool {
        self.rows.len() > windowing.reach()
    }

    pub fn clear(&mut self) {
        self.rows.clear();
    }

    /// The oldest row stands for those before it.
    pub fn at(&self, back: usize, column: usize) -> f64 {
        self.rows[back.min(self.rows.len() - 1)][column]
    }
}

impl Windowing {
    /// The lags of a window of this many steps.
    pub fn geometric_lags(reach: usize) -> Vec<usize> {
        let next = |&lag: &usize| (lag < reach).then(|| ((lag as f64 * GROWTH).round() as usize).min(reach));
        std::iter::successors(Some(1), next).collect()
    }

    pub fn channels(&self) -> usize {
        self.steps.len()
    }

    pub fn reach(&self) -> usize {
        self.lags.last().copied().unwrap_or(0)
    }

    /// The lags of a generated window's rows before its latest, and what a change since each is measured in.
    pub fn knots(&self, channel: usize) -> impl Iterator<Item = (usize, f64)> {
        let lags = (1..KNOTS).map(|knot| (knot * self.reach()).div_ceil(KNOTS - 1));
        lags.map(move |lag| (lag, (self.steps[channel] * lag as f64).min(1.0)))
    }

    /// `age` is how many rows of the episode came before. The window is not empty.
    pub fn split(&self, window: &RowWindow, age: f64) -> SplitWindow {
        let channels = self.channels();
        let steps = window.rows.len() - 1;
        let spans = || {
            let bounds = [0].iter().chain(&self.lags).zip(&self.lags);
            bounds.map(move |(&near, &far)| (near.min(steps), far.min(steps)))
        };
        let mut features = vec![steps as f64 / self.reach() as f64, (age.ln_1p() / self.whole.ln_1p()).min(1.0)];
        let mut target: Vec<f64> = window.rows[0][..channels].to_vec();
        let mut scaled = vec![false; channels];
        for (channel, scaled) in scaled.iter_mut().enumerate() {
            let change = |near: usize, far: usize| window.at(near, channel) - window.at(far, channel);
            let means = spans().map(|(near, far)| change(near, far) / (far - near).max(1) as f64);
            let sizes = (0..steps).map(|back| change(back, back + 1).abs());
            let size = sizes.clone().sum::<f64>() / steps.max(1) as f64;
            let has_signal =
                size > 0.0 && sizes.filter(|&size| size == 0.0).count() as f64 <= MOST_REPEATS * steps as f64;
            match self.encoding {
                Encoding::Scaled | Encoding::Raw => {
                    let is_raw = self.encoding == Encoding::Raw;
                    let unit = if is_raw { self.steps[channel] } else { size.max(f64::MIN_POSITIVE) };
                    features.extend(means.map(|mean| mean / unit).chain([f64::from(!has_signal)]));
                    *scaled = has_signal && !is_raw;
                    target.push(if *scaled { (size / self.steps[channel]).ln() } else { 0.0 });
                }
                Encoding::Logarithms(centre) => {
                    let floor = self.floors[channel];
                    let logs: Vec<f64> = means.clone().map(|mean| (mean.abs() + floor).ln()).collect();
                    let centre = centre.of(&logs);
                    for (mean, log) in means.zip(logs) {
                        let is_low = mean.abs() <= floor;
                        features.extend([log - centre, if is_low { 0.0 } else { mean.signum() }, f64::from(is_low)]);
                    }
                    target.extend(self.knots(channel).map(|(lag, unit)| change(lag, 0) / unit));
                }
            }
        }
        for input in channels..window.rows[0].len() {
            // An action drives the step that follows its row.
            let mean = |(near, far): (usize, usize)| {
                (near + 1..=far).map(|back| window.at(back, input)).sum::<f64>() / (far - near).max(1) as f64
            };
            features.extend(spans().map(mean).chain([window.at(0, input)]));
        }
        SplitWindow {
            features: features.iter().map(|feature| feature.clamp(-WIDEST, WIDEST) as f32).collect(),
            target: target.iter().map(|&value| value as f32).collect(),
            scaled,
        }
    }
}
