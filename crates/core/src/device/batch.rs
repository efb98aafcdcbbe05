//! Most rows change nothing but running sums. A run of them is taken at once, with the sums held in registers,
//! and leaves the device as [`Device::push`] would have, bit for bit.

use super::Device;
use super::setup::Setup;

impl Device {
    /// Whether nothing is under way that needs a look at every row.
    #[inline(always)]
    pub fn may_batch(&self, setup: &Setup) -> bool {
        self.tracker.may_batch()
            && self.learning
            && self.anchors.is_idle()
            && setup.bounded.is_empty()
            && !self.liveness.is_alert()
    }

    /// Takes the leading rows that are ordinary: on pace, with good values and no step, and due for no look.
    /// Returns how many. The device [may batch](Device::may_batch), and the rows are to be learned from.
    #[inline(always)]
    pub fn push_batch(&mut self, setup: &Setup, seconds: &[f64], rows: &[f64], room: &mut Vec<f64>) -> usize {
        let (Some(episode), Some(mut last)) = (&mut self.episode, self.last_seconds) else { return 0 };
        let norms = &setup.observation().norms;
        let is_on_pace = |&(&seconds, rows): &(&f64, u64)| {
            let elapsed = seconds - std::mem::replace(&mut last, seconds);
            episode.metronome.is_on_pace(norms.pace, elapsed)
                && !setup.cuts.is_some_and(|cuts| cuts.ends_episode(elapsed, rows))
        };
        // The row that fills a block is due for a review.
        let scales = setup.model.baseline().scales;
        let unreviewed = self.judge.moving.room(scales).saturating_sub(1);
        let on_pace = seconds.iter().zip(episode.rows..).take(unreviewed).take_while(is_on_pace).count();
        let taken = self.tracker.push_batch(setup, &rows[..on_pace * norms.mean.len()], room);
        self.judge.moving.add_good(scales, &room[..taken * norms.mean.len()]);
        episode.rows += taken as u64;
        for &seconds in &seconds[..taken] {
            self.move_to(setup, seconds);
            (self.rows, self.last_seconds) = (self.rows + 1, Some(seconds));
        }
        taken
    }
}
