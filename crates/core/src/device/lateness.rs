//! Tells late rows from a clock that has been set back.

use serde::{Deserialize, Serialize};

/// After this many consecutive late rows, the clock is taken to have been set back.
const MOST_LATE_ROWS: usize = 20;
/// The same limit for rows whose times the device has already covered, since those are probably being sent again.
const MOST_REPEATED_ROWS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RowArrival {
    InOrder,
    Late,
    /// This row starts the clock again.
    ClockReset,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Lateness {
    /// Since the clock was last set back: the earliest time and the last.
    span: Option<[f64; 2]>,
    /// The widest gap between rows. A clock that has jumped ahead and comes back lands in it.
    gap: [f64; 2],
    #[serde(rename = "late_on_end")]
    consecutive_late: usize,
}

impl Lateness {
    /// `is_behind` says that the row should have come before the last one.
    #[inline(always)]
    pub fn admit(&mut self, seconds: f64, is_behind: bool) -> RowArrival {
        let [earliest, last] = self.span.unwrap_or([seconds; 2]);
        if !is_behind {
            self.gap = if seconds - last > self.gap[1] - self.gap[0] { [last, seconds] } else { self.gap };
            (self.span, self.consecutive_late) = (Some([earliest.min(seconds), seconds]), 0);
            return RowArrival::InOrder;
        }
        let is_covered = seconds >= earliest && !(self.gap[0] < seconds && seconds < self.gap[1]);
        if self.consecutive_late < if is_covered { MOST_REPEATED_ROWS } else { MOST_LATE_ROWS } {
            self.consecutive_late += 1;
            return RowArrival::Late;
        }
        *self = Self { span: Some([seconds; 2]), ..Self::default() };
        RowArrival::ClockReset
    }
}
