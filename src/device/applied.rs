//! The decision of what to apply to one channel, given its posterior and the user's bounds.

use serde::{Deserialize, Serialize};

use super::settings::Policy;
use crate::calibration::Drift;
use crate::estimate::Marginal;

/// A channel is called drifted above this chance.
pub const LIKELY: f64 = 0.5;
/// Healthy data comes first, so a correction only begins above this chance. It lasts while the
/// drift is likely. Where sensors often fail, less will do, and the correction is scaled down to match.
const CONVINCING: f64 = 0.8;
/// Nor does it begin for a drift below this many sigmas, or a fifth of the tolerance if less.
const WORTHWHILE: f64 = 0.1;

/// A sensor with less gain than this is dead, and correcting it would pass off its noise as data.
const WEAKEST_GAIN: f64 = 0.2;

/// Why what is applied changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reason {
    Drift,
    Forecast,
    Bounded,
    Cleared,
    Anchor,
    Hindsight,
}

impl Reason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Drift => "drift",
            Self::Forecast => "forecast",
            Self::Bounded => "bounded",
            Self::Cleared => "cleared",
            Self::Anchor => "anchor",
            Self::Hindsight => "hindsight",
        }
    }
}

/// `true = observed + shift + stretch × observed`, in sigmas. Bounds are linear in this form.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Applied {
    shift: f64,
    stretch: f64,
}

impl Applied {
    pub fn undoing(drift: Drift) -> Self {
        let shrink = (-drift.log_gain).exp();
        Self { shift: -drift.bias * shrink, stretch: shrink - 1.0 }
    }

    pub fn drift(self) -> Drift {
        Drift { bias: -self.shift / (1.0 + self.stretch), log_gain: -self.stretch.ln_1p() }
    }

    /// The most that it moves a reading within `range` sigmas of the mean.
    fn largest(self, range: f64) -> f64 {
        self.shift.abs() + self.stretch.abs() * range
    }

    /// What to apply next, and why. The bounds hold for every reading
    /// within `reach` of the mean; the bias has the first claim on them.
    pub fn next(self, marginal: &Marginal, policy: &Policy, reach: f64, occasion: Reason) -> (Self, Reason) {
        let (chance, mean) = (marginal.p_drift(), marginal.mean());
        let convincing = CONVINCING / (CONVINCING + (1.0 - CONVINCING) * marginal.suspicion.sqrt());
        let least = if marginal.vouched { 0.0 } else { WORTHWHILE.min(0.2 * policy.tolerance) };
        let begins = chance > convincing && mean.size() > least;
        let applies = policy.corrects
            && mean.log_gain > chance * WEAKEST_GAIN.ln()
            && if self == Self::default() { begins } else { chance > LIKELY.min(convincing) };
        // Once a drift is as good as certain, the small chance of a repair no longer shrinks it.
        let whole = 1.0 / chance.max(CONVINCING);
        let drift = Drift { bias: whole * mean.bias, log_gain: whole * mean.log_gain };
        let wanted = if applies { Self::undoing(drift) } else { Self::default() };
        let shift = wanted.shift.clamp(-policy.max_correction, policy.max_correction);
        let range = reach + if policy.max_correction.is_finite() { policy.max_correction } else { shift.abs() };
        let spare = (policy.max_correction - shift.abs()) / range;
        let mut next = Self { shift, stretch: wanted.stretch.clamp(-spare, spare) };
        let step = Self { shift: next.shift - self.shift, stretch: next.stretch - self.stretch };
        let share = policy.max_step / step.largest(range);
        if share < 1.0 {
            next = Self { shift: self.shift + share * step.shift, stretch: self.stretch + share * step.stretch };
        }
        let reason = match next {
            _ if next != wanted => Reason::Bounded,
            _ if next == Self::default() => Reason::Cleared,
            _ => occasion,
        };
        (next, reason)
    }

    /// What to apply to one reading: without its gain, if that would take it past the bound.
    pub fn for_reading(self, scaled: f64, policy: &Policy) -> Self {
        if (self.shift + self.stretch * scaled).abs() > policy.max_correction {
            Self { stretch: 0.0, ..self }
        } else {
            self
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::settings::{ChannelSettings, CorrectionSettings};

    #[test]
    fn a_sensor_that_may_be_dead_is_not_corrected_in_part() {
        let policy = Policy::new(&CorrectionSettings::default(), &ChannelSettings::default(), 1.0, true);
        let is_corrected = |gain: f64| {
            let mut marginal = Marginal { suspicion: 150.0, ..Marginal::ignorant() };
            marginal.add(0.45, 1.0, Some((Drift { bias: 0.0, log_gain: gain.ln() }, Drift::NONE)), [0.0; 2], None);
            Applied::default().next(&marginal, &policy, 4.0, Reason::Drift).0 != Applied::default()
        };
        assert_eq!([0.05, 0.5].map(is_corrected), [false, true]);
    }
}
