//! A trial's totals for one channel, and the metrics that follow from them.

use serde::Serialize;

use undrift_core::numeric::quantile;

/// Sums are in fixed point with this unit, so that they do not depend on the order of a table's rows.
const GRAIN: f64 = 1e-12;

#[derive(Clone, Copy, Default)]
pub struct Mean {
    grains: u128,
    count: u64,
}

impl Mean {
    pub fn add(&mut self, value: f64) {
        self.merge(Self { grains: (value / GRAIN).round() as u128, count: 1 });
    }

    fn merge(&mut self, other: Self) {
        (self.grains, self.count) = (self.grains.saturating_add(other.grains), self.count + other.count);
    }

    fn get(self) -> Option<f64> {
        (self.count > 0).then(|| self.grains as f64 / GRAIN.recip().round() / self.count as f64)
    }
}

#[derive(Clone, Default)]
pub struct TrialTotals {
    /// Squared errors of the drifted values, and of the healthy ones.
    before: Mean,
    after: Mean,
    harm: Mean,
    /// Over the drifted episodes.
    pub covered: Mean,
    /// Over the healthy episodes.
    pub false_alarms: Mean,
    caught: Mean,
    /// In rows.
    delays: Vec<f64>,
}

/// Each is `None` if there was nothing to measure it on. Errors are root mean squares, in sigmas.
#[derive(Serialize)]
pub struct TrialMetrics {
    /// Of the drifted values.
    pub error_before: Option<f64>,
    pub error_after: Option<f64>,
    /// `1 − after / before`.
    pub error_removed: Option<f64>,
    /// The error put on healthy values.
    pub harm: Option<f64>,
    /// The share of the drifted episodes whose interval held the true bias.
    pub coverage: Option<f64>,
    /// The share of the healthy episodes that ended with a drift alarm open.
    pub false_alarms: Option<f64>,
    /// The periods in which the bias was past tolerance, and the share of them that had an alarm.
    pub incidents: u64,
    pub caught: Option<f64>,
    /// The median over those that were caught.
    pub delay_rows: Option<f64>,
    pub delay_episodes: Option<f64>,
}

impl TrialTotals {
    /// A value's error without and with correction.
    pub fn add_value(&mut self, before: f64, after: f64) {
        match before {
            _ if !after.is_finite() => {}
            0.0 => self.harm.add(after * after),
            _ => {
                self.before.add(before * before);
                self.after.add(after * after);
            }
        }
    }

    /// The rows until its alarm, if it had one.
    pub fn add_incident(&mut self, delay: Option<usize>) {
        self.caught.add(f64::from(delay.is_some()));
        self.delays.extend(delay.map(|rows| rows as f64));
    }

    pub fn pooled<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut all = Self::default();
        for part in parts {
            all.before.merge(part.before);
            all.after.merge(part.after);
            all.harm.merge(part.harm);
            all.covered.merge(part.covered);
            all.false_alarms.merge(part.false_alarms);
            all.caught.merge(part.caught);
            all.delays.extend(&part.delays);
        }
        all
    }

    pub fn metrics(&self, episode_rows: f64) -> TrialMetrics {
        let [error_before, error_after, harm] =
            [self.before, self.after, self.harm].map(|mean| mean.get().map(f64::sqrt));
        let delay_rows = quantile(&mut self.delays.clone(), 0.5);
        let removed = |(before, after): (f64, f64)| (before > 0.0).then(|| 1.0 - after / before);
        TrialMetrics {
            error_before,
            error_after,
            error_removed: error_before.zip(error_after).and_then(removed),
            harm,
            coverage: self.covered.get(),
            false_alarms: self.false_alarms.get(),
            incidents: self.caught.count,
            caught: self.caught.get(),
            delay_rows,
            delay_episodes: delay_rows.map(|rows| rows / episode_rows),
        }
    }
}
