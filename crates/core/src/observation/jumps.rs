//! Notices a jump in mid-episode, by comparing the means of nearby blocks of rows. What the other
//! columns did at the same time is allowed for, so a change of load is no jump.

use serde::{Deserialize, Serialize};
use smallvec::smallvec;

use super::norms::ByColumn;
use super::screen::Screen;
use crate::numeric::Matrix;
use crate::numeric::kernels::{add_terms, columns_of, dot, dots};
use crate::numeric::lanes::{self, by_lanes};

/// Rows in the smallest block, and blocks of one size in a block of the next.
pub const BLOCK: usize = 4;
/// A jump is found at most this many blocks after it happened.
pub const DELAY: usize = 5;
/// The other columns did not move if their mean squared score is below this.
const ORDINARY_REST: f64 = 4.0;
/// Nor did they if they moved by no more than this share of the channel's own squared score.
const DWARFED: f64 = 0.1;
/// Channels whose squared scores are this close cannot be told apart.
const TIED: f64 = 25.0;
/// A smaller step, in sigmas, is left to the ordinary evidence.
pub const SMALLEST_JUMP: f64 = 0.5;

/// The test for one block size and one group.
#[derive(Clone, Serialize, Deserialize)]
pub struct JumpTest {
    /// The precision of the healthy changes between blocks, over the group's columns.
    pub precision: Matrix,
    /// For each channel, the largest healthy score, with a margin.
    pub limits: Vec<f64>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Jump {
    /// The channel's place in its group.
    pub channel: usize,
    /// In sigmas, with its standard error.
    pub size: f64,
    pub error: f64,
    /// It is [sharp](super::sharp), so the process hardly made it.
    pub is_sharp: bool,
}

impl JumpTest {
    /// Each channel's change that the other columns do not explain, in standard errors.
    #[inline(always)]
    pub fn scores(&self, change: impl Iterator<Item = f64> + Clone) -> ByColumn {
        let mut scores = self.pulls(change);
        scores.iter_mut().enumerate().for_each(|(j, score)| *score /= self.precision[(j, j)].sqrt());
        scores
    }

    /// Whether every score is within its limit; a NaN is not. It runs every few rows, so it avoids square roots.
    #[inline(always)]
    pub fn is_calm(&self, change: impl Iterator<Item = f64> + Clone) -> bool {
        let diagonal = self.precision.as_slice().iter().step_by(self.precision.nrows() + 1);
        let is_within = |((pull, limit), own): ((&f64, &f64), &f64)| pull * pull <= limit * limit * own;
        self.pulls(change).iter().zip(&self.limits).zip(diagonal).all(is_within)
    }

    #[inline(always)]
    fn pulls(&self, change: impl Iterator<Item = f64> + Clone) -> ByColumn {
        let mut pulls: ByColumn = smallvec![0.0; self.limits.len()];
        add_terms(&mut pulls, change.zip(columns_of(self.precision.as_slice(), self.precision.nrows())));
        pulls
    }

    /// The channels whose jump alone would explain the change; several, if it cannot tell which.
    /// Columns that move together are more likely the process. Those in `ignored` are no evidence.
    pub fn explain(&self, change: &[f64], ignored: &[usize]) -> Vec<Jump> {
        let mut precision = self.precision.clone();
        for &j in ignored {
            let column = precision.column(j).into_owned();
            precision.ger(-1.0 / column[j], &column, &column, 1.0);
        }
        let pull = dots(&precision, change);
        let whole = dot(&pull, change);
        let squared_score = |j: usize| pull[j] * pull[j] / precision[(j, j)];
        let channels = || (0..self.limits.len()).filter(|j| !ignored.contains(j));
        let best = channels().map(squared_score).fold(0.0, f64::max);
        let jump = |channel: usize| {
            let squared = squared_score(channel);
            let information = precision[(channel, channel)];
            let alone = whole - squared < ORDINARY_REST * change.len() as f64 + DWARFED * squared;
            let jump =
                Jump { channel, size: pull[channel] / information, error: information.sqrt().recip(), is_sharp: false };
            let clear = squared > self.limits[channel].powi(2) && jump.size.abs() > SMALLEST_JUMP;
            (alone && clear && squared > best - TIED).then_some(jump)
        };
        channels().filter_map(jump).collect()
    }
}

/// The means of the last blocks of each size. A stale column's mean is NaN.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct BlockMeans {
    sizes: Vec<BlockSize>,
}

#[derive(Clone, Serialize, Deserialize)]
struct BlockSize {
    sum: Box<[f64]>,
    filled: usize,
    /// Block after block, the newest first.
    means: Box<[f32]>,
    finished: usize,
}

impl BlockMeans {
    pub fn new(columns: usize, sizes: usize) -> Self {
        let sum = vec![0.0; columns].into();
        let means = vec![0.0; DELAY * columns].into();
        Self { sizes: vec![BlockSize { sum, filled: 0, means, finished: 0 }; sizes] }
    }

    /// Returns how many sizes, from the smallest up, finished a block with this row.
    #[inline(always)]
    pub fn add(&mut self, screen: &Screen) -> usize {
        if !screen.settled
            && let Some(smallest) = self.sizes.first_mut()
        {
            for (sum, _) in smallest.sum.iter_mut().zip(&screen.stale).filter(|(_, stale)| **stale > 0.0) {
                *sum = f64::NAN;
            }
        }
        self.add_good(&screen.value)
    }

    /// The same for a row of which no value is stale.
    #[inline(always)]
    pub fn add_good(&mut self, values: &[f64]) -> usize {
        let Some(smallest) = self.sizes.first_mut() else { return 0 };
        smallest.add(values);
        let mut finished = 0;
        while let Some((size, larger)) =
            self.sizes[finished..].split_first_mut().filter(|(size, _)| size.filled == BLOCK)
        {
            if let Some(next) = larger.first_mut() {
                next.add(&size.sum);
            }
            size.finish();
            finished += 1;
        }
        finished
    }

    /// The change across two blocks, `back` blocks ago, divided by the gain. A jump shows in full twice in a row,
    /// wherever in a block it fell; a transient shows once.
    #[inline(always)]
    pub fn change(&self, size: usize, back: usize, gain: &[f64]) -> Option<ByColumn> {
        let BlockSize { sum, means, .. } = self.sizes.get(size).filter(|size| size.finished >= DELAY)?;
        let block = |back: usize| &means[back * sum.len()..][..sum.len()];
        let (now, before) = (block(back), block(back + DELAY - 2));
        let mut change = ByColumn::from_slice(gain);
        for ((gain, &now), &before) in change.iter_mut().zip(now).zip(before) {
            *gain = (f64::from(now) - f64::from(before)) / *gain;
        }
        Some(change)
    }
}

impl BlockSize {
    #[inline(always)]
    fn add(&mut self, part: &[f64]) {
        let sum = &mut self.sum[..part.len()];
        by_lanes!(part.len(), |at, WIDTH| {
            let part = lanes::load::<WIDTH>(part, at);
            lanes::change::<WIDTH>(sum, at, |j, sum| sum + part[j] / BLOCK as f64)
        });
        self.filled += 1;
    }

    #[inline(always)]
    fn finish(&mut self) {
        let columns = self.sum.len();
        self.means.copy_within(..(DELAY - 1) * columns, columns);
        self.means.iter_mut().zip(&mut self.sum).for_each(|(mean, sum)| *mean = std::mem::take(sum) as f32);
        (self.filled, self.finished) = (0, self.finished + 1);
    }
}

/// The rows in a block of the `size`th size, counted from zero.
pub fn block_rows(size: usize) -> usize {
    BLOCK.pow(size as u32 + 1)
}

/// The smaller size of two consecutive scores, or zero if their signs differ.
pub fn held(now: f64, before: f64) -> f64 {
    if now * before > 0.0 { now.abs().min(before.abs()) } else { 0.0 }
}
