//! Measures each channel's step across a break in the rows.

use serde::{Deserialize, Serialize};

use crate::belief::Belief;
use crate::belief::breaks::{Kind, SETTLING_ROWS, Step};
use crate::belief::screen::Screen;

#[derive(Clone, Serialize, Deserialize)]
pub struct Crossing {
    kind: Kind,
    /// In sigmas; NaN where there was no value.
    before: Vec<f64>,
    /// The first row after the break, and its time.
    pub row: u64,
    pub seconds: f64,
    /// An anchor since the break has said more about these channels than their step can.
    pub settled: Vec<usize>,
}

fn values(screen: &Screen, channels: usize) -> impl Iterator<Item = f64> {
    (0..channels).map(|channel| if screen.stale[channel] > 0.0 { f64::NAN } else { screen.value[channel] })
}

impl Crossing {
    /// `None` if the reference had too few such breaks.
    pub fn new(belief: &Belief, kind: Kind, screen: &Screen, row: u64, seconds: f64) -> Option<Self> {
        let before = values(screen, belief.channels).collect();
        belief.breaks.contains_key(&kind).then_some(Self { kind, before, row, seconds, settled: Vec::new() })
    }

    pub fn is_over(&self, row: u64) -> bool {
        row + 1 >= self.row + SETTLING_ROWS as u64
    }

    pub fn steps(&self, belief: &Belief, screen: &Screen) -> Vec<(usize, Step)> {
        let sizes = values(screen, belief.channels).zip(&self.before).map(|(after, before)| after - before);
        let steps = sizes.zip(&belief.breaks[&self.kind]).map(|(size, &law)| Step { size, law });
        steps.enumerate().filter(|(_, step)| step.size.is_finite()).collect()
    }
}
