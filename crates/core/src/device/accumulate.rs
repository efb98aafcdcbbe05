//! The inner step of [`push_batch`](super::ingest::push_batch) for rows that only add to running sums. A run of
//! them is added at once, with the sums in registers. It stops before any row on which a rule could act.

use super::Device;
use super::setup::Setup;

impl Device {
    /// Whether nothing is under way that must examine every row.
    #[inline(always)]
    pub fn may_accumulate(&self, setup: &Setup) -> bool {
        self.tracker.may_accumulate()
            && self.learning
            && self.anchors.is_idle()
            && setup.bounded.is_empty()
            && !self.liveness.is_alert
    }

    /// Takes the leading rows that are on pace, have good values and no step, and complete no stage or block.
    /// Returns how many. Requires [`Device::may_accumulate`], and rows that are to be learned from.
    #[inline(always)]
    pub fn accumulate(&mut self, setup: &Setup, seconds: &[f64], rows: &[f64], scratch: &mut Vec<f64>) -> usize {
        let (Some(episode), Some(mut last)) = (&mut self.episode, self.last_seconds) else { return 0 };
        let norms = &setup.observation().norms;
        let is_on_pace = |&(&seconds, rows): &(&f64, u64)| {
            let elapsed = seconds - std::mem::replace(&mut last, seconds);
            episode.sampling_clock.is_on_pace(norms.pace, elapsed) && !setup.ends_episode(elapsed, rows)
        };
        // The row that fills a block is due for a review.
        let scales = setup.model.baseline().scales;
        let unreviewed = self.decider.moving.room(scales).saturating_sub(1);
        let on_pace = seconds.iter().zip(episode.rows..).take(unreviewed).take_while(is_on_pace).count();
        let taken = self.tracker.accumulate(setup, &rows[..on_pace * norms.mean.len()], scratch);
        self.decider.moving.add_good(scales, &scratch[..taken * norms.mean.len()]);
        for &seconds in &seconds[..taken] {
            self.move_to(setup, seconds);
            self.count_row(seconds, true);
        }
        if let Some((watch, &last)) = self.tracker.sharp_steps.as_mut().zip(seconds[..taken].last()) {
            watch.seconds = last;
        }
        taken
    }
}
