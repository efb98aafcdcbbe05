//! The sample of a segment's windows that the potential averages over.

use serde::{Deserialize, Serialize};

use crate::observation::network::Network;
use crate::observation::network::window::{RowWindow, SplitWindow};

/// One window, embedded.
#[derive(Clone, Serialize, Deserialize)]
pub struct EmbeddedWindow {
    pub row: u64,
    /// No hole or start cuts the window short.
    pub is_full: bool,
    pub embedding: Vec<f32>,
    pub target: Vec<f32>,
    pub scaled: Vec<bool>,
}

/// Keeps every row's window at first. When there are too many, every other one is dropped.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct WindowSample {
    pub window: RowWindow,
    pub windows: Vec<EmbeddedWindow>,
    /// The rows without a hole.
    pub rows: u64,
    halvings: u32,
}

impl WindowSample {
    /// `row` is the group's columns in sigmas, after `age` rows of the episode.
    pub fn push(&mut self, network: &Network, row: impl Iterator<Item = f64>, age: f64, most: usize) {
        if !self.window.push(&network.windowing, row) {
            return;
        }
        let row = self.rows;
        self.rows += 1;
        if self.windows.len() >= most && row.is_multiple_of(1 << self.halvings) {
            self.halvings += 1;
            self.windows.retain(|window| window.row.is_multiple_of(1 << self.halvings));
        }
        if row.is_multiple_of(1 << self.halvings) {
            let SplitWindow { features, target, scaled } = network.windowing.split(&self.window, age);
            let is_full = self.window.is_full(&network.windowing);
            self.windows.push(EmbeddedWindow { row, is_full, embedding: network.embed(&features), target, scaled });
        }
    }
}
