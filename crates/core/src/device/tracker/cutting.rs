//! Finds the steps that end a segment: between blocks of rows, or across a break.

use super::Tracker;
use crate::device::estimator::{Estimator, FilterOp};
use crate::device::setup::Setup;
use crate::device::steps;
use crate::observation::SegmentStart;
use crate::observation::breaks::{BreakStep, SETTLING_ROWS};
use crate::observation::jumps::{DELAY, Jump, block_rows};

impl Tracker {
    /// Whether this round may have another jump.
    #[inline(always)]
    pub(super) fn may_jump(&self, setup: &Setup) -> bool {
        self.jumps < setup.tuning().most_jumps as u32
    }

    /// Gives the filter the steps across a break once they have settled. Returns whether the posterior was refreshed.
    pub(super) fn finish_crossing(&mut self, setup: &Setup, row: &[f64]) -> bool {
        let now = self.journaled.now;
        let Some(crossing) = &mut self.crossing else { return false };
        let Some(mut steps) = crossing.take(setup.observation(), row, now.row) else { return false };
        if let Some(recorder) = &mut self.journaled.recorder {
            recorder.cross(&steps, crossing.row, now.time.age);
        }
        steps.retain(|(channel, _)| !crossing.settled.contains(channel));
        let is_hole = !crossing.kind.between_episodes;
        self.crossing = None;
        let jumped = is_hole && self.may_jump(setup) && self.cut_at_jump(setup, &steps);
        let anchored = |estimator: &Estimator| -> Vec<_> {
            let filters =
                setup.places.iter().flatten().map(|&(group, place)| estimator.filters[group].anchor_filter(place));
            filters.map(|filter| filter.map(|filter| filter.drift())).collect()
        };
        let before = anchored(&self.journaled.estimator);
        self.journaled.apply(setup, FilterOp::Cross(steps));
        let moved = jumped || anchored(&self.journaled.estimator) != before;
        if moved {
            self.reconsider(setup);
        }
        moved
    }

    /// Begins a new segment if a channel jumped across a hole in the rows, and returns whether one did.
    fn cut_at_jump(&mut self, setup: &Setup, steps: &[(usize, BreakStep)]) -> bool {
        let jump = |&(channel, step): &(usize, BreakStep)| {
            let (group, place) = setup.places[channel]?;
            let size = step.size / self.screen.gain[channel];
            Some((group, Jump { channel: place, size, error: step.distribution.scale }))
        };
        let all = Vec::from_iter(steps.iter().filter(|(_, step)| step.is_jump()).filter_map(jump));
        let Some(&(group, _)) = all.first() else { return false };
        let jumps = all.into_iter().filter(|(other, _)| *other == group).map(|(_, jump)| jump).collect();
        self.cut(setup, SETTLING_ROWS, FilterOp::Jump { group, jumps });
        true
    }

    /// Ends the segment at a step that was `spoiled` rows ago at most.
    fn cut(&mut self, setup: &Setup, spoiled: usize, jump: FilterOp) {
        self.close(setup, spoiled as f64);
        self.journaled.apply(setup, jump);
        self.open(setup, SegmentStart::Window);
        self.restart_blocks(setup.observation());
        self.jumps += 1;
    }

    /// Tests the `finished` sizes of block that the last row completed. Returns whether a jump ended the segment.
    #[inline(always)]
    pub(super) fn watch_for_jumps(&mut self, setup: &Setup, finished: usize) -> bool {
        let observation = setup.observation();
        for size in 0..finished {
            let spoiled = DELAY * block_rows(size);
            // In closed loop, the levels also step when the correction does. A sensor's step makes the dynamics fail.
            if self.in_loop(setup).is_none_or(|state| state.steps_held <= spoiled)
                && !steps::is_calm(&self.blocks, observation, size, &self.screen)
                && let Some((group, jumps)) = steps::find(&self.blocks, observation, size, &self.screen, &self.noisy)
            {
                self.cut(setup, spoiled, FilterOp::Jump { group, jumps });
                return true;
            }
        }
        false
    }
}
