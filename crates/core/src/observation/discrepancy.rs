//! Model error that lasts for many episodes: wear, season, a unit's own normal. More episodes do
//! not average it away, so it bounds how small a drift can ever be told from the process.

use serde::{Deserialize, Serialize};

use crate::calibration::Drift;
use crate::numeric::Matrix;

/// The standard errors by which a drift must stand out where errors do not persist.
pub const LEAST_BAR: f64 = 2.5;

#[derive(Clone, Serialize, Deserialize)]
pub struct Discrepancy {
    /// The precision of the error, expressed as a drift: each channel's bias, then each one's log gain.
    pub precision: Matrix,
    /// The smallest drift that each channel shows in one episode, as a standard error.
    pub one_episode: Vec<Drift>,
    /// The variance of this error in each channel's drift when all channels are off.
    pub together: Vec<Drift>,
    /// How many standard errors a drift must measure before it is as likely real as not.
    pub bar: f64,
}

impl Discrepancy {
    /// The standard error of one channel's drift while the others are healthy.
    pub fn error(&self, channel: usize) -> Drift {
        let of = |index: usize| self.precision[(index, index)].max(1e-12).sqrt().recip();
        Drift { bias: of(channel), log_gain: of(self.precision.nrows() / 2 + channel) }
    }

    /// The share of this error's variance that a hypothesis's variance does not already include. Where errors do not
    /// persist, the discrepancy is only their remainder in an average, which the hypothesis includes.
    pub fn uncounted(&self) -> f64 {
        ((self.bar / LEAST_BAR).powi(2) - 1.0).min(1.0)
    }

    /// The smallest bias, and the smallest gain error, that is reliably found within a few episodes.
    pub fn detectable(&self, channel: usize) -> Drift {
        let error = self.error(channel);
        let one = self.one_episode[channel];
        // It must clear the bar with room for its own error, and show within single episodes.
        let least = |discrepancy: f64, one: f64| ((self.bar + 2.0) * discrepancy).max(2.0 * one);
        Drift { bias: least(error.bias, one.bias), log_gain: least(error.log_gain, one.log_gain) }
    }

    /// The squared distance of a drift of some channels, in standard errors.
    pub fn distance(&self, drifts: &[(usize, Drift)]) -> f64 {
        let half = self.precision.nrows() / 2;
        let parts = || drifts.iter().flat_map(|&(j, drift)| [(j, drift.bias), (half + j, drift.log_gain)]);
        parts().map(|(a, left)| left * parts().map(|(b, right)| self.precision[(b, a)] * right).sum::<f64>()).sum()
    }
}
