//! Which of a column's readings are measurements, and which values a correction may give.

use serde::Serialize;

use super::Model;
use super::sentinels::is_sentinel_like;
use super::special_values::SpecialValues;

/// A corrected value is impossible beyond this many half-widths of the plausible range from the mean.
const ABSURD: f64 = 25.0;

/// `train --json` lists these, so that the `corrected` table can be reproduced.
#[derive(Clone, Serialize)]
pub struct Domain {
    pub column: String,
    /// Outside this range, zero and the loggers' sentinels stand for "no value".
    pub plausible_min: f64,
    pub plausible_max: f64,
    /// A reading passes through if its correction would lie outside this range.
    pub possible_min: f64,
    pub possible_max: f64,
    /// These readings pass through.
    pub kept: Vec<f64>,
    /// No correction takes a reading below zero, nor a negative one lower.
    pub never_negative: bool,
}

/// The domains of a row's values.
#[derive(Clone)]
pub struct Domains {
    pub columns: Vec<Domain>,
    /// The plausible ranges again, laid out for vector instructions.
    lows: Vec<f64>,
    highs: Vec<f64>,
    special_values: SpecialValues,
}

impl Domain {
    fn new(model: &Model, column: usize) -> Self {
        let norms = &model.observation().norms;
        let reporting = model.reporting().column(column);
        let mean = norms.mean[column];
        let is_angle = model.special_values().angle(column).is_some();
        let mut domain = Self {
            column: model.name(column).to_owned(),
            plausible_min: f64::MIN,
            plausible_max: f64::MAX,
            possible_min: f64::MIN,
            possible_max: f64::MAX,
            kept: Vec::new(),
            never_negative: false,
        };
        // Any value is somewhere on an angle's circle, and an action is what was commanded.
        if is_angle || model.roles().sensors().all(|sensor| sensor != column) {
            return domain;
        }
        let reach = norms.reach[column] * norms.sigma[column];
        (domain.plausible_min, domain.plausible_max) = (mean - reach, mean + reach);
        (domain.possible_min, domain.possible_max) = (mean - ABSURD * reach, mean + ABSURD * reach);
        domain.kept.extend(reporting.resting);
        if !reporting.crosses_zero && reporting.resting != Some(0.0) {
            domain.kept.push(0.0);
        }
        domain.never_negative = reporting.never_negative;
        domain
    }
}

impl Domains {
    pub fn new(model: &Model) -> Self {
        let columns = Vec::from_iter((0..model.roles().values().count()).map(|column| Domain::new(model, column)));
        Self {
            lows: columns.iter().map(|domain| domain.plausible_min).collect(),
            highs: columns.iter().map(|domain| domain.plausible_max).collect(),
            special_values: model.special_values().clone(),
            columns,
        }
    }

    /// Puts NaN in place of readings that are no measurement. The row has been through [`SpecialValues::prepare`].
    #[inline(always)]
    pub fn screen(&self, row: &mut [f64]) {
        let ranges = self.lows.iter().zip(&self.highs);
        if row.iter().zip(ranges).fold(false, |any, (value, (low, high))| any | (value < low) | (value > high)) {
            self.screen_with_care(row);
        }
    }

    #[cold]
    fn screen_with_care(&self, row: &mut [f64]) {
        // A machine that is off does read zero.
        let is_off = self.special_values.is_off(row);
        for (value, domain) in row.iter_mut().zip(&self.columns) {
            let is_implausible = *value < domain.plausible_min || *value > domain.plausible_max;
            if is_implausible && (*value == 0.0 && !is_off || is_sentinel_like(*value)) {
                *value = f64::NAN;
            }
        }
    }

    /// What is written for a reading whose calibration gives `corrected`; `None` if it passes through.
    #[inline(always)]
    pub fn written(&self, channel: usize, reading: f64, corrected: f64) -> Option<f64> {
        let domain = &self.columns[channel];
        if domain.kept.contains(&reading) || !(domain.possible_min..=domain.possible_max).contains(&corrected) {
            return None;
        }
        if domain.never_negative && corrected < 0.0 {
            let floored = corrected.max(reading.min(0.0));
            return (floored != reading).then_some(floored);
        }
        Some(self.special_values.written(channel, corrected))
    }
}
