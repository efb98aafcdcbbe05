//! Finds the steps that end a segment: between blocks of rows, across a break, or sharply from one row to the next.

use super::Tracker;
use crate::device::estimator::{Estimator, FilterOp};
use crate::device::setup::Setup;
use crate::device::steps;
use crate::observation::SegmentStart;
use crate::observation::breaks::{BreakStep, SETTLING_ROWS};
use crate::observation::jumps::{DELAY, Jump, block_rows};
use crate::observation::sharp::SharpStep;

impl Tracker {
    /// Whether this round may have another jump.
    #[inline(always)]
    pub(super) fn may_jump(&self, setup: &Setup) -> bool {
        self.jumps < setup.tuning().most_jumps as u32
    }

    /// Gives the filter the sharp steps and those across a break, once they have settled. Returns whether the
    /// posterior was refreshed.
    #[inline(always)]
    pub(super) fn follow_steps(&mut self, setup: &Setup, row: &[f64]) -> bool {
        let observation = setup.observation();
        let now = self.journaled.now;
        let mut sharp = None;
        if let Some(watch) = &mut self.sharp_steps {
            sharp = watch.add(&observation.norms, &observation.sharp_limits, now.seconds, row);
            // A stuck reading steps when it comes free.
            if !self.screen.settled {
                (0..observation.channels)
                    .filter(|&channel| self.screen.stale[channel] > 0.0)
                    .for_each(|channel| watch.ignore(channel));
            }
        }
        let crossed = self.crossing.as_mut().and_then(|crossing| crossing.take(observation, row, now.row));
        (sharp.is_some() || crossed.is_some()) && self.take_steps(setup, crossed, sharp)
    }

    fn take_steps(
        &mut self,
        setup: &Setup,
        crossed: Option<Vec<(usize, BreakStep)>>,
        sharp: Option<SharpStep>,
    ) -> bool {
        let now = self.journaled.now;
        let crossing = self.crossing.take_if(|_| crossed.is_some());
        let mut steps = crossed.unwrap_or_default();
        if let Some(SharpStep { channel, step, .. }) = sharp {
            steps.retain(|(other, _)| *other != channel);
            steps.push((channel, step));
        }
        steps.retain(|&(channel, _)| !setup.is_controlled(channel));
        if let Some(recorder) = &mut self.journaled.recorder {
            let row =
                crossing.as_ref().map_or((now.row + 1).saturating_sub(SETTLING_ROWS as u64), |crossing| crossing.row);
            recorder.cross(&steps, row, now.time.age);
        }
        if let Some(crossing) = &crossing {
            steps.retain(|(channel, _)| !crossing.settled.contains(channel));
        }
        let began = sharp.map(|sharp| sharp.seconds).or(crossing.as_ref().map(|crossing| crossing.seconds));
        for (channel, _) in steps.iter().filter(|(_, step)| step.is_jump()) {
            self.jumped_at.change(*channel, |time| *time = began);
        }
        // The episode's own prediction allows for an ordinary jump between episodes.
        let cuts = sharp.is_some() || crossing.is_some_and(|crossing| !crossing.kind.between_episodes);
        let jumped = cuts && self.may_jump(setup) && self.cut_at_jump(setup, &steps);
        let anchored = |estimator: &Estimator| {
            let of =
                |&(group, place): &(usize, usize)| estimator.filters[group].anchor_prior_of(place, now.time.age)?.mean;
            Vec::from_iter(setup.places.iter().flatten().map(of))
        };
        let before = anchored(&self.journaled.estimator);
        self.journaled.apply(setup, FilterOp::Cross(steps));
        let moved = jumped || anchored(&self.journaled.estimator) != before;
        if moved {
            self.reconsider(setup);
        }
        moved
    }

    /// Begins a new segment if a channel jumped, and returns whether one did.
    fn cut_at_jump(&mut self, setup: &Setup, steps: &[(usize, BreakStep)]) -> bool {
        let jump = |&(channel, step): &(usize, BreakStep)| {
            let (group, place) = setup.places[channel]?;
            let size = step.size / self.screen.gain[channel];
            Some((group, Jump { channel: place, size, error: step.distribution.scale, is_sharp: step.is_sharp }))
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
                // A jump shows in full for the second time about two and a half blocks after it happened.
                let ago = 0.5 * spoiled as f64 * observation.norms.pace.typical;
                for jump in &jumps {
                    let channel = observation.groups[group].columns[jump.channel];
                    self.jumped_at.change(channel, |time| *time = Some(self.journaled.now.seconds - ago));
                }
                self.cut(setup, spoiled, FilterOp::Jump { group, jumps });
                return true;
            }
        }
        false
    }
}
