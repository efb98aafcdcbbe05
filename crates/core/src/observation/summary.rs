//! Running sums over a segment, and the statistics that are read from them.

use serde::{Deserialize, Serialize};

use super::norms::{ColumnNorms, RowWeight};
use super::screen::{HOLD_ROWS, Screen};
use crate::numeric::kernels::add_scaled;
use crate::numeric::lanes::{by_lanes, change, load, store};
use crate::packed::PackedFloats;

/// How many past rows the dynamics may look at.
pub const LAGS: usize = 3;
/// A column that was stale for a larger share of the segment is absent from it.
const MOST_STALE: f64 = 0.2;
/// Roughness needs at least this share of the steps that the reference would have had.
const LEAST_STEPS: f64 = 0.2;
/// How many numbers are kept for each column.
const SUMS: usize = 9 + LAGS;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Summary {
    /// The segment's length so far, in typical rows.
    pub length: f64,
    rows: usize,
    /// Columns that have had no value yet.
    awaited: Vec<usize>,
    /// Every column's first value; then the sums of its values, their squares, its travel, its steps,
    /// its stale rows and what was guessed; its lowest and highest value; and its last rows' values,
    /// with row `n` at `n % LAGS`.
    sums: Box<[f64]>,
}

/// One column over a segment, in sigmas.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct SummaryStats {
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

/// Each column's summary statistics, packed until the segment ends.
#[derive(Clone, Serialize, Deserialize)]
pub struct PackedStats {
    columns: usize,
    numbers: PackedFloats,
}

impl PackedStats {
    const NUMBERS: usize = 10 + LAGS;

    pub fn new(summaries: &[SummaryStats]) -> Self {
        let mut numbers = Vec::with_capacity(Self::NUMBERS * summaries.len());
        for &SummaryStats { present, level, rough, blur, spread, marks, trend } in summaries {
            numbers.extend([f64::from(!present), level, rough.unwrap_or(f64::NAN), spread]);
            numbers.extend(blur.into_iter().chain(marks).chain(trend));
        }
        Self { columns: summaries.len(), numbers: PackedFloats::new(&numbers) }
    }

    pub fn unpack(&self) -> Vec<SummaryStats> {
        let summary = |&numbers: &[f64; Self::NUMBERS]| {
            let [absent, level, rough, spread, level_blur, rough_blur, first, last, low, high, trend @ ..] = numbers;
            let (rough, blur) = ((!rough.is_nan()).then_some(rough), [level_blur, rough_blur]);
            SummaryStats { present: absent == 0.0, level, rough, blur, spread, marks: [first, last, low, high], trend }
        };
        self.numbers.unpack(Self::NUMBERS * self.columns).as_chunks().0.iter().map(summary).collect()
    }
}

/// The sums of each kind, and the last rows.
#[inline(always)]
fn split(mut rest: &mut [f64], columns: usize) -> ([&mut [f64]; SUMS - LAGS], &mut [f64]) {
    let mut parts: [&mut [f64]; SUMS - LAGS] = Default::default();
    for part in &mut parts {
        (*part, rest) = rest.split_at_mut(columns);
    }
    (parts, rest)
}

impl Summary {
    pub fn new(columns: usize) -> Self {
        Self { length: 0.0, rows: 0, awaited: (0..columns).collect(), sums: vec![0.0; SUMS * columns].into() }
    }

    #[inline(always)]
    pub fn add(&mut self, norms: &ColumnNorms, screen: &Screen, row_weight: RowWeight) {
        let count = screen.value.len();
        if !screen.settled {
            let first = &self.sums[..count];
            self.awaited
                .extend((0..count).filter(|&j| screen.alone[j] && self.rows > 0 && screen.value[j] != first[j]));
        }
        if !self.awaited.is_empty() {
            self.initialise_columns(screen, &norms.step);
        }
        let (weight, follows) = if self.rows == 0 { (1.0, 0.0) } else { (row_weight.weight, 1.0) };
        self.add_rows(&screen.value, &screen.stepped, weight);
        if !screen.settled {
            let ([.., stale, guessed, _, _], _) = split(&mut self.sums, count);
            add_scaled(stale, weight, &screen.stale);
            add_scaled(guessed, follows, &screen.guessed);
        }
    }

    pub fn has_every_column(&self) -> bool {
        self.awaited.is_empty()
    }

    /// Adds screened rows, one after another, which all have these steps and this weight.
    #[inline(always)]
    pub fn add_rows(&mut self, values: &[f64], stepped: &[f64], weight: f64) {
        let count = stepped.len();
        let earlier = self.rows;
        let rows = values.len() / count;
        let ([_, sum, squares, travel, steps, _, _, low, high], recent) = split(&mut self.sums, count);
        let mut sums = [sum, squares, travel, steps, low, high];
        by_lanes!(count, |at, WIDTH| {
            let (stepped, mut before) =
                (load::<WIDTH>(stepped, at), load::<WIDTH>(recent, earlier % LAGS * count + at));
            let mut held = [[0.0; WIDTH]; 6];
            held.iter_mut().zip(&sums).for_each(|(held, sums)| *held = load(sums, at));
            let [sum, squares, travel, steps, low, high] = &mut held;
            for row in 0..rows {
                let (value, follows) = (load::<WIDTH>(values, row * count + at), f64::from(earlier + row > 0));
                change::<WIDTH>(sum, 0, |j, sum| sum + weight * value[j]);
                change::<WIDTH>(squares, 0, |j, squares| squares + weight * value[j] * value[j]);
                change::<WIDTH>(travel, 0, |j, travel| travel + stepped[j] * (value[j] - before[j]).abs());
                change::<WIDTH>(steps, 0, |j, steps| steps + stepped[j] * follows);
                change::<WIDTH>(low, 0, |j, low| if value[j] < low { value[j] } else { low });
                change::<WIDTH>(high, 0, |j, high| if value[j] > high { value[j] } else { high });
                before = value;
            }
            sums.iter_mut().zip(held).for_each(|(sums, held)| store(sums, at, held))
        });
        for row in rows.saturating_sub(LAGS)..rows {
            recent[(earlier + row + 1) % LAGS * count..][..count].copy_from_slice(&values[row * count..][..count]);
        }
        self.rows += rows;
        (0..rows).for_each(|_| self.length += weight);
    }

    /// A column's first value also stands for the rows before it.
    fn initialise_columns(&mut self, screen: &Screen, step: &[f64]) {
        let ([first, sum, squares, _, _, stale, guessed, low, high], recent) =
            split(&mut self.sums, screen.value.len());
        self.awaited.retain(|&j| {
            let value = screen.value[j];
            (first[j], low[j], high[j]) = (value, value, value);
            (sum[j], squares[j]) = (value * self.length, value * value * self.length);
            recent.chunks_exact_mut(screen.value.len()).for_each(|row| row[j] = value);
            let awaited = screen.stale[j] > 0.0;
            if !awaited && self.length <= HOLD_ROWS {
                // The first value stands for the rows before it, which it may be far from.
                (stale[j], guessed[j]) = (0.0, (self.length * step[j]).powi(2) * self.length);
            }
            awaited
        });
        self.awaited.shrink_to_fit();
    }

    pub fn stats(&self, norms: &ColumnNorms) -> Vec<SummaryStats> {
        (0..self.sums.len() / SUMS).map(|j| self.column_stats(j, norms.usual_gap[j])).collect()
    }

    fn column_stats(&self, j: usize, usual_gap: f64) -> SummaryStats {
        let [first, sum, squares, travel, steps, stale, guessed, low, high, recent @ ..]: [f64; SUMS] =
            std::array::from_fn(|part| self.sums[part * (self.sums.len() / SUMS) + j]);
        let level = sum / self.length;
        let back = |lag: usize| recent[(self.rows + LAGS - lag) % LAGS];
        let expected_steps = ((self.length - 1.0) / (1.0 + usual_gap)).floor();
        let rough_variance = 1.0 / steps.max(1.0) - 1.0 / expected_steps.max(1.0);
        SummaryStats {
            present: stale <= MOST_STALE * self.length + usual_gap && !self.awaited.contains(&j),
            level,
            rough: (steps >= LEAST_STEPS * expected_steps).then(|| travel / steps.max(1.0)),
            blur: [guessed.sqrt() / self.length, rough_variance.max(0.0).sqrt()],
            spread: if high > low { (squares / self.length - level * level).max(0.0).sqrt() } else { 0.0 },
            marks: [first, back(0), low, high].map(|value| value - level),
            trend: std::array::from_fn(|lag| (back(lag) - first) / self.length),
        }
    }
}
