//! Ends a segment where a channel stepped, between blocks of rows or across a break.

use super::Tracker;
use crate::device::estimator::{Estimator, FilterOp};
use crate::device::setup::Setup;
use crate::device::steps;
use crate::observation::SegmentStart;
use crate::observation::breaks::{BreakStep, SETTLING_ROWS};
use crate::observation::jumps::{DELAY, Jump, block_rows};

impl Tracker {
    /// Returns whether the posterior was refreshed.
    pub(super) fn finish_crossing(&mut self, setup: &Setup, row: &[f64]) -> bool {
        let now = self.journaled.now;
        let Some(mut steps) =
            self.crossing.as_mut().and_then(|crossing| crossing.take(setup.observation(), row, now.row))
        else {
            return false;
        };
        let Some(crossing) = self.crossing.take() else { return false };
        self.journaled.recorder.iter_mut().for_each(|recorder| recorder.cross(&steps, crossing.row, now.moment.age));
        steps.retain(|(channel, _)| !crossing.settled.contains(channel));
        let leapt = !crossing.kind.between_episodes
            && self.jumps < setup.tuning().most_jumps as u32
            && self.cut_at_leap(setup, &steps);
        let vouched = |estimator: &Estimator| -> Vec<_> {
            let of =
                |&(group, place): &(usize, usize)| estimator.filters[group].track(place).map(|track| track.drift());
            setup.places.iter().flatten().map(of).collect()
        };
        let before = vouched(&self.journaled.estimator);
        self.journaled.make(setup, FilterOp::Cross(steps));
        let moved = leapt || vouched(&self.journaled.estimator) != before;
        if moved {
            self.reconsider(setup);
        }
        moved
    }

    /// Begins a new segment if a channel leapt across a hole, and returns whether one did.
    fn cut_at_leap(&mut self, setup: &Setup, steps: &[(usize, BreakStep)]) -> bool {
        let jump = |&(channel, step): &(usize, BreakStep)| {
            let (group, place) = setup.places[channel].filter(|_| step.is_leap())?;
            Some((group, Jump { channel: place, size: step.size / self.screen.gain[channel], error: step.law.scale }))
        };
        let leaps: Vec<(usize, Jump)> = steps.iter().filter_map(jump).collect();
        let Some(&(group, _)) = leaps.first() else { return false };
        let jumps = leaps.into_iter().filter(|leap| leap.0 == group).map(|leap| leap.1).collect();
        self.cut(setup, SETTLING_ROWS, FilterOp::Jump { group, jumps });
        true
    }

    /// Ends the segment at a step that was `spoiled` rows ago at most.
    fn cut(&mut self, setup: &Setup, spoiled: usize, jump: FilterOp) {
        self.close(setup, spoiled as f64);
        self.journaled.make(setup, jump);
        self.open(setup, SegmentStart::Window);
        self.restart_blocks(setup.observation());
        self.jumps += 1;
    }

    #[inline(always)]
    pub(super) fn watch_for_jumps(&mut self, setup: &Setup, finished: usize) -> bool {
        for size in 0..finished {
            if !steps::is_calm(&self.blocks, setup.observation(), size, &self.screen)
                && let Some((group, jumps)) =
                    steps::find(&self.blocks, setup.observation(), size, &self.screen, &self.noisy)
            {
                self.cut(setup, DELAY * block_rows(size), FilterOp::Jump { group, jumps });
                return true;
            }
        }
        false
    }
}
