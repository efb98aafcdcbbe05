//! Running sums over a segment, and the statistics that are read from them.

use serde::{Deserialize, Serialize};

use super::norms::{Norms, Tick};
use super::screen::{HOLD_ROWS, Screen};
use crate::numeric::add_scaled;

/// How many past rows the dynamics may look at.
pub const LAGS: usize = 3;
/// A column that was stale for a larger share of the segment is absent from it.
const MOST_STALE: f64 = 0.2;
/// Roughness needs at least this share of the steps that the reference would have had.
const LEAST_STEPS: f64 = 0.2;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Summary {
    /// The segment's length so far, in typical rows.
    pub length: f64,
    rows: usize,
    /// Columns that have had no value yet.
    awaited: Vec<usize>,
    first: Vec<f64>,
    sum: Vec<f64>,
    squares: Vec<f64>,
    travel: Vec<f64>,
    steps: Vec<f64>,
    stale: Vec<f64>,
    guessed: Vec<f64>,
    low: Vec<f64>,
    high: Vec<f64>,
    /// The last rows' values; row `n` is at `n % LAGS`.
    recent: [Vec<f64>; LAGS],
}

/// One column over a segment, in sigmas.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Shape {
    pub present: bool,
    pub level: f64,
    /// The mean size of a step, unless too few steps could be measured.
    pub rough: Option<f64>,
    /// The standard errors that missed rows add to the level and to the log of the roughness.
    pub blur: [f64; 2],
    /// The standard deviation.
    pub spread: f64,
    /// The first, last, lowest and highest value, less the level.
    pub marks: [f64; 4],
    /// The mean step, as of this row and of the rows before it.
    pub trend: [f64; LAGS],
}

impl Summary {
    pub fn restart(&mut self, columns: usize) {
        let sums =
            [&mut self.sum, &mut self.squares, &mut self.travel, &mut self.steps, &mut self.stale, &mut self.guessed];
        let marks = [&mut self.first, &mut self.low, &mut self.high];
        for values in sums.into_iter().chain(marks).chain(&mut self.recent) {
            values.clear();
            values.resize(columns, 0.0);
        }
        self.awaited.clear();
        self.awaited.extend(0..columns);
        (self.length, self.rows) = (0.0, 0);
    }

    #[inline(always)]
    pub fn add(&mut self, norms: &Norms, screen: &Screen, tick: Tick) {
        if !screen.settled {
            self.awaited.extend(
                (0..screen.alone.len())
                    .filter(|&j| screen.alone[j] && self.rows > 0 && screen.value[j] != self.first[j]),
            );
        }
        if !self.awaited.is_empty() {
            self.welcome(screen, &norms.step);
        }
        let count = screen.value.len();
        let (weight, follows) = if self.rows == 0 { (1.0, 0.0) } else { (tick.weight, 1.0) };
        let (value, stepped) = (&screen.value[..count], &screen.stepped[..count]);
        let before = &self.recent[self.rows % LAGS][..count];
        let (sum, squares) = (&mut self.sum[..count], &mut self.squares[..count]);
        for j in 0..count {
            sum[j] += weight * value[j];
            squares[j] += weight * value[j] * value[j];
        }
        let (travel, steps) = (&mut self.travel[..count], &mut self.steps[..count]);
        for j in 0..count {
            travel[j] += stepped[j] * (value[j] - before[j]).abs();
            steps[j] += stepped[j] * follows;
        }
        let (low, high) = (&mut self.low[..count], &mut self.high[..count]);
        for j in 0..count {
            low[j] = if value[j] < low[j] { value[j] } else { low[j] };
            high[j] = if value[j] > high[j] { value[j] } else { high[j] };
        }
        if !screen.settled {
            add_scaled(&mut self.stale, weight, &screen.stale);
            add_scaled(&mut self.guessed, follows, &screen.guessed);
        }
        self.rows += 1;
        self.length += weight;
        self.recent[self.rows % LAGS].copy_from_slice(value);
    }

    /// A column's first value also stands for the rows before it.
    fn welcome(&mut self, screen: &Screen, step: &[f64]) {
        self.awaited.retain(|&j| {
            let value = screen.value[j];
            (self.first[j], self.low[j], self.high[j]) = (value, value, value);
            (self.sum[j], self.squares[j]) = (value * self.length, value * value * self.length);
            self.recent.iter_mut().for_each(|row| row[j] = value);
            let awaited = screen.stale[j] > 0.0;
            if !awaited && self.length <= HOLD_ROWS {
                // The first value stands for the rows before it, which it may be far from.
                (self.stale[j], self.guessed[j]) = (0.0, (self.length * step[j]).powi(2) * self.length);
            }
            awaited
        });
    }

    pub fn shapes(&self, norms: &Norms) -> Vec<Shape> {
        (0..self.sum.len()).map(|j| self.shape(j, norms.usual_gap[j])).collect()
    }

    fn shape(&self, j: usize, usual_gap: f64) -> Shape {
        let level = self.sum[j] / self.length;
        let back = |lag: usize| self.recent[(self.rows + LAGS - lag) % LAGS][j];
        let expected_steps = ((self.length - 1.0) / (1.0 + usual_gap)).floor();
        let moved = self.high[j] > self.low[j];
        Shape {
            present: self.stale[j] <= MOST_STALE * self.length + usual_gap && !self.awaited.contains(&j),
            level,
            rough: (self.steps[j] >= LEAST_STEPS * expected_steps).then(|| self.travel[j] / self.steps[j].max(1.0)),
            blur: [
                self.guessed[j].sqrt() / self.length,
                (1.0 / self.steps[j].max(1.0) - 1.0 / expected_steps.max(1.0)).max(0.0).sqrt(),
            ],
            spread: if moved { (self.squares[j] / self.length - level * level).max(0.0).sqrt() } else { 0.0 },
            marks: [self.first[j], back(0), self.low[j], self.high[j]].map(|value| value - level),
            trend: std::array::from_fn(|lag| (back(lag) - self.first[j]) / self.length),
        }
    }
}
