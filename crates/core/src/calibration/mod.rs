//! The types that every part shares: a sensor's calibration, and what is concluded about it.

pub mod anchor;

use serde::{Deserialize, Serialize};

/// How a sensor errs, in its own units: `observed = gain × true + offset`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Calibration {
    /// One for a healthy sensor.
    pub gain: f64,
    /// Zero for a healthy sensor.
    pub offset: f64,
}

impl Calibration {
    /// The calibration of a healthy sensor.
    pub const EXACT: Self = Self { gain: 1.0, offset: 0.0 };

    /// The true value behind `observed`. [`Calibration::EXACT`] returns it bit for bit.
    pub fn correct(self, observed: f64) -> f64 {
        if self == Self::EXACT { observed } else { (observed - self.offset) / self.gain }
    }
}

/// A calibration free of units: `observed = exp(log_gain) × true + bias`, where both values are
/// in sigmas from the reference mean.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Drift {
    pub bias: f64,
    pub log_gain: f64,
}

/// The prior standard deviation of a redraw, in which every channel takes a new calibration.
pub const FRESH_SIZE: Drift = Drift { bias: 1.1, log_gain: 0.15 };
/// The prior standard deviation of one channel's jump.
pub const JUMP_SIZE: Drift = Drift { bias: 1.5, log_gain: 0.15 };

impl Drift {
    pub const NONE: Self = Self { bias: 0.0, log_gain: 0.0 };

    pub fn map(self, change: impl Fn(f64) -> f64) -> Self {
        Self { bias: change(self.bias), log_gain: change(self.log_gain) }
    }

    pub fn zip(self, other: Self, join: impl Fn(f64, f64) -> f64) -> Self {
        Self { bias: join(self.bias, other.bias), log_gain: join(self.log_gain, other.log_gain) }
    }

    pub fn size(self) -> f64 {
        self.bias.hypot(self.log_gain)
    }

    /// The root mean square error of readings that are spread as the reference's were.
    pub fn error(self) -> f64 {
        self.bias.hypot(self.log_gain.exp_m1())
    }

    /// What a sensor with this drift reads when the true value is `truth`.
    pub fn observed(self, truth: f64) -> f64 {
        self.log_gain.exp() * truth + self.bias
    }

    /// The true value behind a reading.
    pub fn undone(self, reading: f64) -> f64 {
        (reading - self.bias) * (-self.log_gain).exp()
    }

    /// The drift that is left once `part` has been undone.
    pub fn beyond(self, part: Self) -> Self {
        Self { bias: part.undone(self.bias), log_gain: self.log_gain - part.log_gain }
    }

    /// The nearest drift that lies between `known` and none.
    pub fn within(self, known: Self) -> Self {
        self.zip(known, |own, known| own.clamp(known.min(0.0), known.max(0.0)))
    }

    /// How much of this estimate a `known` drift supports. It supports all of one that is within `tolerance`
    /// of it, or that lies between it and no correction.
    pub fn supported_by(self, known: Option<Self>, tolerance: f64) -> Self {
        let Some(known) = known else { return Self::NONE };
        if (self - self.within(known)).size() <= tolerance { self } else { known }
    }

    pub fn in_units(self, mean: f64, sigma: f64) -> Calibration {
        if self == Self::NONE {
            return Calibration::EXACT;
        }
        let gain = self.log_gain.exp();
        Calibration { gain, offset: self.bias * sigma - (gain - 1.0) * mean }
    }
}

impl std::ops::Add for Drift {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, |a, b| a + b)
    }
}

impl std::ops::Sub for Drift {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip(other, |a, b| a - b)
    }
}

impl std::ops::Mul<f64> for Drift {
    type Output = Self;

    fn mul(self, by: f64) -> Self {
        self.map(|part| part * by)
    }
}

/// What the evidence says about one channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Verdict {
    /// On its calibration, and a bias that matters would have shown.
    Healthy,
    /// Off its calibration.
    Drifted,
    /// The data cannot tell.
    Unknown,
    /// The machine does something that the reference never did, so nothing is concluded.
    ProcessChange,
    /// It departs from the other channels, and it may be the sensor or the machine. Its values pass through.
    Suspect,
}

impl Verdict {
    /// The word used in the `posteriors` table.
    pub fn name(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::Drifted => "drifted",
            Self::Unknown => "unknown",
            Self::ProcessChange => "process_change",
            Self::Suspect => "suspect",
        }
    }
}

/// What was done to a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// Every value is as it came, bit for bit.
    Unchanged,
    /// At least one channel was corrected.
    Corrected,
    /// It came after a later row. It got the correction in force, and was no evidence.
    Late,
}

impl Status {
    /// The word used in the `corrected` table.
    pub fn name(self) -> &'static str {
        match self {
            Self::Unchanged => "unchanged",
            Self::Corrected => "corrected",
            Self::Late => "late",
        }
    }
}

/// An estimate with its central interval.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Interval {
    /// The posterior mean.
    pub mean: f64,
    /// The lower end.
    pub low: f64,
    /// The upper end.
    pub high: f64,
}

impl Interval {
    #[doc(hidden)]
    pub fn map(self, convert: impl Fn(f64) -> f64) -> Self {
        Self { mean: convert(self.mean), low: convert(self.low), high: convert(self.high) }
    }
}

/// The estimate for one channel of one device, in the channel's own units.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Posterior {
    /// The gain in `observed = gain × true + offset`.
    pub gain: Interval,
    /// The offset that goes with the mean gain and the mean bias.
    pub offset: f64,
    /// The error at the channel's reference mean.
    pub bias: Interval,
    /// The probability that the channel is off its calibration.
    pub p_drift: f64,
    /// The conclusion.
    pub verdict: Verdict,
    /// Whether a drift alarm on this channel is open.
    pub alarm: bool,
    /// The bias that was predicted before the episode began.
    pub forecast: Interval,
    /// The conformal interval around that prediction; `None` while there are too few scores to bound it.
    pub conformal: Option<Interval>,
}
