//! What is applied to one channel, given the drift that may be undone and the user's bounds.

use serde::{Deserialize, Serialize};

use super::settings::Policy;
use crate::calibration::Drift;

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

/// What to apply and why. It is a tuple because hindsight's plan stores it as a list.
pub type Decision = (Applied, Reason);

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

    /// The corrected value of a reading, both in sigmas.
    pub fn to(self, scaled: f64) -> f64 {
        scaled + self.shift + self.stretch * scaled
    }

    /// The most that it moves a reading within `range` sigmas of the mean.
    fn largest(self, range: f64) -> f64 {
        self.shift.abs() + self.stretch.abs() * range
    }

    /// Moves toward undoing `drift`. The bounds hold within `reach` sigmas of the mean, and limit the gain first.
    pub fn next(self, drift: Drift, policy: &Policy, reach: f64, occasion: Reason) -> Decision {
        let wanted = if policy.corrects && drift != Drift::NONE { Self::undoing(drift) } else { Self::default() };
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
