//! Exponential moving means of each column's level and texture, over about half an episode.
//!
//! Rows are summed into a block, and the block is folded into the means when it is full or when the
//! estimate changes. The estimate is undone as it is folded, so the means are of corrected rows.

use serde::{Deserialize, Serialize};

use crate::calibration::Drift;
use crate::observation::norms::{ColumnNorms, RowWeight};
use crate::observation::screen::Screen;

/// The time scales of the means, in rows.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TimeScales {
    pub span: f64,
    pub block: u32,
    /// A column's swing is the sum of its steps over about this many rows.
    pub lag: f64,
}

impl TimeScales {
    pub fn new(episode_rows: f64) -> Self {
        let span = (episode_rows / 2.0).max(16.0);
        Self { span, block: (span / 4.0).min(64.0) as u32, lag: (episode_rows / 8.0).clamp(3.0, 8.0) }
    }

    /// The weight of this many rows in a moving mean: `1 − exp(−rows / span)`.
    pub fn rate(self, rows: f64) -> f64 {
        -(-rows / self.span).exp_m1()
    }
}

/// Means over one column's steps from row to row, in sigmas.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepStats {
    /// The size of a step as it was read, and with the estimated gain undone.
    pub step: f64,
    pub true_step: f64,
    /// The size of the change from one step to the next.
    pub bend: f64,
    pub swing: f64,
    /// The shares of rows that repeat a value which was reached from below, and from above.
    pub flat_high: f64,
    pub flat_low: f64,
}

pub const TEXTURES: usize = 5;

/// Keeps the logarithms of a still column finite, in sigmas.
const STILL: f64 = 1e-4;

impl StepStats {
    pub fn zip(self, other: Self, join: impl Fn(f64, f64) -> f64) -> Self {
        Self {
            step: join(self.step, other.step),
            true_step: join(self.true_step, other.true_step),
            bend: join(self.bend, other.bend),
            swing: join(self.swing, other.swing),
            flat_high: join(self.flat_high, other.flat_high),
            flat_low: join(self.flat_low, other.flat_low),
        }
    }

    /// A twentieth of the `usual` motion is mixed in, so that the ratios of a resting column are not noise.
    fn steadied(self, usual: Self) -> Self {
        self.zip(usual, |own, usual| 0.95 * own + 0.05 * usual)
    }

    /// The textures: statistics that a corrected drift leaves unchanged. The arcsine stabilises a share's variance.
    pub fn textures(self, usual: Self) -> [f64; TEXTURES] {
        let own = self.steadied(usual);
        let in_steps = |size: f64| ((size + STILL) / (own.step + STILL)).ln();
        let share = |share: f64| share.clamp(0.0, 1.0).sqrt().asin();
        let roughness = (own.true_step + STILL).ln();
        [roughness, in_steps(own.bend), in_steps(own.swing), share(own.flat_high), share(own.flat_low)]
    }

    /// The logarithm of the swing over the usual one. A log gain adds to it, as a bias adds to the level.
    pub fn activity(self, usual: Self) -> f64 {
        ((self.steadied(usual).swing + STILL) / (usual.swing + STILL)).ln()
    }
}

/// One column's sums over the open block, and what the next row's terms need.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct OpenBlock {
    value: f64,
    step: f64,
    swing: f64,
    levels: f64,
    level_sum: f64,
    steps: f64,
    sums: StepStats,
}

impl OpenBlock {
    #[inline(always)]
    fn add_level(&mut self, value: f64, weight: f64) {
        self.levels += weight;
        self.level_sum += weight * value;
    }

    #[inline(always)]
    fn add_step(&mut self, value: f64, kept: f64) {
        let step = value - self.value;
        let flat = f64::from(step == 0.0);
        let high = f64::from(self.swing > 0.0);
        self.swing = kept * self.swing + step;
        self.steps += 1.0;
        self.sums.step += step.abs();
        self.sums.bend += (step - self.step).abs();
        self.sums.swing += self.swing.abs();
        self.sums.flat_high += flat * high;
        self.sums.flat_low += flat * (1.0 - high);
        self.step = step;
    }
}

/// Each list has an entry for each of the model's columns.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct MovingStats {
    pub level: Vec<f64>,
    pub motion: Vec<StepStats>,
    open: Vec<OpenBlock>,
    /// In typical rows.
    rows: f64,
}

impl MovingStats {
    /// The means start as the reference's.
    pub fn new(usual: &[StepStats]) -> Self {
        let open = vec![OpenBlock::default(); usual.len()];
        Self { level: vec![0.0; usual.len()], motion: usual.to_vec(), open, rows: 0.0 }
    }

    /// How many more rows fill the block.
    #[inline(always)]
    pub fn room(&self, scales: TimeScales) -> usize {
        (f64::from(scales.block) - self.rows).ceil() as usize
    }

    /// Adds the screen's current row.
    #[inline(always)]
    pub fn add(&mut self, scales: TimeScales, norms: &ColumnNorms, screen: &Screen, row_weight: RowWeight) {
        if screen.settled {
            return self.add_good(scales, &screen.value);
        }
        for (column, open) in self.open.iter_mut().enumerate() {
            let value = screen.value[column];
            if screen.stale[column] == 0.0 {
                open.add_level(value, row_weight.weight);
            }
            // The filter takes no evidence from a flat stretch, but here that is the texture itself.
            if screen.stepped[column] > 0.0 || row_weight.regular && screen.flat[column] > norms.flat_limit[column] {
                open.add_step(value, 1.0 - scales.lag.recip());
            }
            open.value = value;
        }
        self.rows += row_weight.weight;
    }

    /// Adds consecutive rows in which every value is good.
    #[inline(always)]
    pub fn add_good(&mut self, scales: TimeScales, rows: &[f64]) {
        let kept = 1.0 - scales.lag.recip();
        for row in rows.chunks_exact(self.open.len()) {
            for (open, &value) in self.open.iter_mut().zip(row) {
                open.add_level(value, 1.0);
                open.add_step(value, kept);
                open.value = value;
            }
            self.rows += 1.0;
        }
    }

    /// Ends the block, and returns its length in typical rows. `drift` gives what is undone of a column.
    pub fn fold(&mut self, scales: TimeScales, drift: impl Fn(usize) -> Drift) -> f64 {
        let rows = std::mem::take(&mut self.rows);
        let whole = scales.rate(rows);
        let rate = |count: f64| if count == rows { whole } else { scales.rate(count) };
        for (column, open) in self.open.iter_mut().enumerate() {
            let drift = drift(column);
            let gain = if drift.log_gain == 0.0 { 1.0 } else { drift.log_gain.exp() };
            if open.levels > 0.0 {
                let level = (open.level_sum / open.levels - drift.bias) / gain;
                self.level[column] += rate(open.levels) * (level - self.level[column]);
            }
            if open.steps > 0.0 {
                let sums = StepStats { true_step: open.sums.step / gain, ..open.sums };
                let rate = rate(open.steps);
                self.motion[column] =
                    self.motion[column].zip(sums, |mean, sum| mean + rate * (sum / open.steps - mean));
            }
            *open = OpenBlock { value: open.value, step: open.step, swing: open.swing, ..OpenBlock::default() };
        }
        rows
    }
}
