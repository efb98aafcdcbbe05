//! Finds the row of each channel's clearest step in a segment. Most steps are the process's own, so a step
//! matters only if the drift turns out to have changed by about as much.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::device::clock::DeviceClock;
use crate::numeric::kernels::column;
use crate::observation::Group;
use crate::observation::breaks::{BreakStep, StepDistribution};
use crate::observation::jumps::{BlockMeans, DELAY, block_rows, held};
use crate::observation::screen::{Screen, WILDEST};

/// A step is kept only if it exceeds this many standard errors, and this many sigmas.
const LEAST_SCORE: f64 = 3.0;
const LEAST_SIZE: f64 = 0.2;
/// The process seldom steps by this many standard errors.
const CLEAR_SCORE: f64 = 5.0;
/// A jump is placed at a single row if that row's step is at least this share of it.
const SHARP: f64 = 0.6;
/// Enough rows for the largest blocks.
const ROWS: usize = (DELAY + 1) * 64;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ChangePoint {
    /// The first row after the step.
    pub row: u64,
    pub age: f64,
    pub step: BreakStep,
    score: f64,
}

impl ChangePoint {
    /// Whether the step is larger than the process usually makes.
    pub fn is_clear(&self) -> bool {
        self.score > CLEAR_SCORE
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ChangePointSearch {
    /// The latest rows' numbers, and their values one row after another.
    rows: VecDeque<u64>,
    values: VecDeque<f64>,
    /// By channel: the clearest step up, and the clearest down.
    best: Vec<[Option<ChangePoint>; 2]>,
}

impl ChangePointSearch {
    pub fn new(channels: usize) -> Self {
        Self { best: vec![[None; 2]; channels], ..Self::default() }
    }

    /// Takes what was found since the last call.
    pub fn take(&mut self) -> Vec<(usize, ChangePoint)> {
        let found = self.best.iter_mut().enumerate();
        found
            .flat_map(|(channel, both)| std::mem::take(both).into_iter().flatten().map(move |step| (channel, step)))
            .collect()
    }

    /// `finished` is how many sizes of block this row has finished.
    pub fn see(&mut self, groups: &[Group], screen: &Screen, blocks: &BlockMeans, finished: usize, clock: DeviceClock) {
        if self.rows.len() == ROWS {
            self.rows.pop_front();
            self.values.drain(..screen.value.len());
        }
        self.rows.push_back(clock.row);
        // The screen holds a wild value back for a row or two, which would put its step late.
        self.values.extend(screen.reading.iter().map(|reading| reading.clamp(-WILDEST, WILDEST)));
        for size in 0..finished {
            let change = |back: usize| blocks.change(size, back, &screen.gain);
            let Some((now, before)) = change(0).zip(change(1)) else { continue };
            groups.iter().for_each(|group| self.test(group, size, [&now, &before], screen, clock.time.age));
        }
    }

    fn test(&mut self, group: &Group, size: usize, [now, before]: [&[f64]; 2], screen: &Screen, age: f64) {
        let Some(test) = group.jumps.get(size) else { return };
        let now = test.scores(group.pick(now));
        if now.iter().any(|score| score.abs() > LEAST_SCORE) {
            let before = test.scores(group.pick(before));
            for (place, &channel) in group.channels().iter().enumerate() {
                let (now, before) = (now[place], before[place]);
                let score = held(now, before);
                let error = test.precision[(place, place)].sqrt().recip();
                let side = usize::from(now < 0.0);
                if score > self.best[channel][side].map_or(LEAST_SCORE, |best| best.score) && score * error > LEAST_SIZE
                {
                    let step = BreakStep {
                        size: (score * error).copysign(now) * screen.gain[channel],
                        distribution: StepDistribution { scale: error, largest: 0.0 },
                        is_sharp: false,
                    };
                    let row = self.locate(group, size, place, screen, step.size / screen.gain[channel]);
                    self.best[channel][side] = Some(ChangePoint { row, age, step, score });
                }
            }
        }
    }

    /// The row at which the part of a channel that the other columns do not explain stepped by `by`.
    fn locate(&self, group: &Group, size: usize, place: usize, screen: &Screen, by: f64) -> u64 {
        let weights = column(&group.jumps[size].precision, place);
        let block = block_rows(size);
        let width = screen.value.len();
        let first = self.rows.len().saturating_sub(DELAY * block);
        let own = |row: usize| {
            let term = |(&j, weight): (&usize, &f64)| weight * self.values[row * width + j] / screen.gain[j];
            group.columns.iter().zip(weights).map(term).sum::<f64>() / weights[place] / by
        };
        let series: Vec<f64> = (first..self.rows.len()).map(own).collect();
        let steepest = |reach: usize| {
            let rise = |at: usize| {
                (series[at..at + reach].iter().sum::<f64>() - series[at - reach..at].iter().sum::<f64>()) / reach as f64
            };
            (reach..=series.len() - reach)
                .map(|at| (rise(at), at))
                .fold((f64::MIN, 0), |best, next| if next.0 > best.0 { next } else { best })
        };
        let (_, broad) = steepest(block);
        let (rise, sharp) = steepest(1);
        self.rows[first + if rise > SHARP && sharp.abs_diff(broad) < block { sharp } else { broad }]
    }
}
