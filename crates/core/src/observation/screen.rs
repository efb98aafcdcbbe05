//! Decides which values are evidence. Missing, spiked, dropped-out and flat ones are not, and the column's
//! last good value is held in their place.

use serde::{Deserialize, Serialize};

use super::norms::{ByColumn, ColumnNorms, NO_DROP_OUT, RowWeight};
use crate::numeric::lanes::{by_lanes, change, load, store};

/// A wild value that outlasts this many rows is a new level and no spike.
const SPIKE_ROWS: f64 = 2.0;
/// Rows that a value may be held, beyond three times the column's usual gap.
pub const HOLD_ROWS: f64 = 4.0;
/// Values further from the mean than this many sigmas are never evidence: squares must stay exact.
pub const WILDEST: f64 = 1e6;
/// The age of a column that has had no good value in this episode.
const NEVER: f64 = f64::MAX;

#[derive(Clone, Serialize, Deserialize)]
pub struct Screen {
    /// The last good value of each column, in sigmas from the reference mean.
    pub value: Vec<f64>,
    /// One where the step to `value` is a real one between two neighbouring rows, else zero.
    pub stepped: Vec<f64>,
    /// One where `value` is too old to be used, else zero.
    pub stale: Vec<f64>,
    /// What the rows that were missed up to this one add to the variance of a sum of the values.
    pub guessed: Vec<f64>,
    /// How many times in a row the reading has repeated. Rows faster than the reference's count as fractions.
    pub flat: Vec<f64>,
    /// Every column's value was good on the last row and the one before.
    pub settled: bool,
    /// The value is the first, and no second has confirmed it. If the next is far off, that one
    /// takes its place as the first.
    pub alone: Vec<bool>,
    /// The estimated gain, by which the limits on steps grow.
    pub gain: Vec<f64>,
    /// The last value of each column, good or not.
    pub reading: Vec<f64>,
    age: Vec<f64>,
    wild_rows: Vec<f64>,
}

/// The count of repeats after one more reading.
#[inline(always)]
fn repeats(so_far: f64, before: f64, now: f64) -> f64 {
    if now == before { so_far + 1.0 } else { 0.0 }
}

impl Screen {
    pub fn new(columns: usize) -> Self {
        Self {
            value: vec![0.0; columns],
            stepped: vec![0.0; columns],
            stale: vec![1.0; columns],
            guessed: vec![0.0; columns],
            flat: vec![0.0; columns],
            settled: false,
            alone: vec![false; columns],
            gain: vec![1.0; columns],
            reading: vec![f64::MAX; columns],
            age: vec![NEVER; columns],
            wild_rows: vec![0.0; columns],
        }
    }

    /// The next row does not follow on from the last.
    pub fn interrupt(&mut self) {
        self.age.fill(NEVER);
        self.wild_rows.fill(0.0);
        self.settled = false;
    }

    #[inline(always)]
    pub fn take(&mut self, norms: &ColumnNorms, row: &[f64], row_weight: RowWeight) {
        let mut scaled = ByColumn::from_slice(row);
        if self.settled && row_weight.regular && self.preview(norms, row, &mut scaled) == 1 {
            self.take_good(&scaled);
        } else {
            self.take_checked(norms, row, row_weight);
        }
    }

    /// How many of these rows, in order, would keep a settled screen settled. Their values go to `scaled`.
    #[inline(always)]
    pub fn preview(&self, norms: &ColumnNorms, rows: &[f64], scaled: &mut [f64]) -> usize {
        let count = self.value.len();
        let mut good = rows.len() / count;
        by_lanes!(count, |at, WIDTH| {
            let of = |values: &[f64]| load::<WIDTH>(values, at);
            let (mean, sigma, flat_limit, gain) =
                (of(&norms.mean), of(&norms.sigma), of(&norms.flat_limit), of(&self.gain));
            let limit = change::<WIDTH>(&mut of(&norms.step_limit), 0, |j, limit| limit * gain[j].max(1.0));
            let drop_out = if norms.drop_out.is_empty() { [NO_DROP_OUT; WIDTH] } else { of(&norms.drop_out) };
            let (mut before, mut flat) = (of(&self.value), of(&self.flat));
            // Lanes count their good rows without branching, or the compiler would not vectorise them.
            let (mut still_good, mut counts) = ([1.0; WIDTH], [0.0; WIDTH]);
            for row in 0..good {
                let raw = load::<WIDTH>(rows, row * count + at);
                let mut now = raw;
                change::<WIDTH>(&mut now, 0, |j, raw| (raw - mean[j]) / sigma[j]);
                change::<WIDTH>(&mut flat, 0, |j, flat| repeats(flat, before[j], now[j]));
                change::<WIDTH>(&mut still_good, 0, |j, so_far| {
                    let is_good =
                        ((now[j] - before[j]).abs() <= limit[j]) & (flat[j] <= flat_limit[j]) & (raw[j] != drop_out[j]);
                    if is_good { so_far } else { 0.0 }
                });
                change::<WIDTH>(&mut counts, 0, |j, count| count + still_good[j]);
                store(scaled, row * count + at, now);
                before = now;
            }
            good = counts.into_iter().fold(f64::MAX, f64::min) as usize
        });
        good
    }

    /// Takes rows that have passed the [preview](Screen::preview).
    #[inline(always)]
    pub fn take_good(&mut self, scaled: &[f64]) {
        let count = self.value.len();
        let rows = scaled.len() / count;
        by_lanes!(count, |at, WIDTH| {
            let (mut before, mut flat) = (load::<WIDTH>(&self.value, at), load::<WIDTH>(&self.flat, at));
            for row in 0..rows {
                let now = load::<WIDTH>(scaled, row * count + at);
                change::<WIDTH>(&mut flat, 0, |j, flat| repeats(flat, before[j], now[j]));
                before = now;
            }
            store(&mut self.value, at, before);
            store(&mut self.reading, at, before);
            store(&mut self.flat, at, flat)
        });
    }

    fn take_checked(&mut self, norms: &ColumnNorms, row: &[f64], row_weight: RowWeight) {
        self.settled = true;
        for (j, raw) in row.iter().enumerate() {
            let scaled = (raw - norms.mean[j]) / norms.sigma[j];
            if scaled.is_finite() {
                self.flat[j] = if scaled == self.reading[j] { self.flat[j] + row_weight.weight.min(1.0) } else { 0.0 };
                self.reading[j] = scaled;
            }
            let scaled = self.reading[j];
            let age = self.age[j];
            let drops_out = norms.drop_out.get(j) == Some(raw);
            let usable = raw.is_finite() && !drops_out && scaled.abs() < WILDEST && self.flat[j] <= norms.flat_limit[j];
            let skipped = (age - norms.usual_gap[j]).max(0.0) + row_weight.weight.max(1.0);
            let limit = (norms.step_limit[j] * skipped).min(norms.reach[j]) * self.gain[j].max(1.0);
            let calm = (scaled - self.value[j]).abs() <= limit;
            // With nothing to follow on from, any ordinary value will do, and two wild ones too.
            let starts = age == NEVER || self.alone[j] && !calm;
            let opens = starts && (scaled.abs() <= norms.reach[j] || self.wild_rows[j] > 0.0);
            let good = usable && (calm || opens || self.wild_rows[j] >= SPIKE_ROWS);
            let stepped = good && calm && row_weight.regular && age <= norms.usual_gap[j];
            if good {
                let confirmed = self.wild_rows[j] > 0.0 && scaled.abs() > norms.reach[j];
                (self.value[j], self.age[j], self.wild_rows[j]) = (scaled, 0.0, 0.0);
                // Two wild values in a row confirm one another.
                self.alone[j] = starts && !(age == NEVER && confirmed);
            } else {
                self.age[j] += 1.0;
                self.wild_rows[j] += f64::from(usable);
            }
            self.stepped[j] = f64::from(stepped);
            let too_flat = self.flat[j] > norms.flat_limit[j];
            self.stale[j] = f64::from(too_flat || self.age[j] > 3.0 * norms.usual_gap[j] + HOLD_ROWS);
            // A value held for n rows strays like a random walk, by at most a sigma.
            let strayed = |rows: f64| rows * rows * (rows * norms.step[j].powi(2)).min(1.0);
            let held = if self.age[j] == NEVER { 0.0 } else { self.age[j] - norms.usual_gap[j] };
            let in_hole = if held > 0.0 { strayed(held) - strayed(held - 1.0) } else { 0.0 };
            self.guessed[j] = in_hole + strayed((row_weight.weight - 1.0).max(0.0));
            self.settled &= stepped;
        }
    }
}
