//! What one episode teaches the fleet. Sums of floats depend on their order and do not retract
//! exactly, so lessons are in fixed point.

use serde::{Deserialize, Serialize};

use super::conformal::Scores;
use super::history::History;

/// The integer that stands for one.
pub const ONE: f64 = (1u64 << 24) as f64;
/// No value counts as larger, so that the sums of a billion lessons fit.
const LARGEST: f64 = 500.0;

/// Which of a cohort's sums something is added to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Slot {
    Episodes,
    /// By group of channels.
    Habits(u32),
    Moments(u32),
    /// Set 0 is the joint one, and the channels' follow.
    Scores {
        set: u32,
        bin: u16,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lesson {
    /// With the device, this names it. A later lesson of the same name replaces it.
    pub number: u64,
    /// It is the new version of one that was sent before.
    pub revised: bool,
    pub sums: Vec<(Slot, Vec<i64>)>,
}

fn fixed(value: f64) -> i64 {
    (value.clamp(-LARGEST, LARGEST) * ONE).round() as i64
}

impl Lesson {
    /// How the sensors moved in a device's `round`th episode, group by group.
    pub fn of_moves(round: u64, groups: &mut [History]) -> Self {
        let mut sums = vec![(Slot::Episodes, vec![fixed(1.0)])];
        for (group, history) in (0..).zip(groups) {
            sums.push((Slot::Habits(group), history.habits.sums().map(|sum| fixed(*sum)).collect()));
            // Clamping single entries would leave a matrix that is no covariance.
            let shrink = (LARGEST / history.moments.0.amax().max(1e-9)).min(1.0);
            let moments = history.moments.packed().map(|value| fixed(shrink * value));
            sums.extend((history.moments.steps() > 0.0).then(|| (Slot::Moments(group), moments.collect())));
        }
        Self { number: 2 * round, revised: false, sums }
    }

    /// How far the forecast of that episode was off; without scores, it teaches nothing.
    pub fn of_scores(round: u64, scores: Option<&Scores>) -> Self {
        let sum = |(set, bin): (u32, u16)| (Slot::Scores { set, bin }, vec![fixed(1.0)]);
        let sums = scores.into_iter().flat_map(Scores::bins).map(sum).collect();
        Self { number: 2 * round + 1, revised: false, sums }
    }

    pub fn scores(&self) -> impl Iterator<Item = (u32, u16)> + '_ {
        self.sums
            .iter()
            .filter_map(|(slot, _)| if let Slot::Scores { set, bin } = *slot { Some((set, bin)) } else { None })
    }
}
