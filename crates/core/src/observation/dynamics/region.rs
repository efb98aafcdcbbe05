//! Where the blind channels have been in the reference, and where its episodes began.
//!
//! Both are tabulated on grids of at most three channels, so that the cost grows linearly with more of them.

use serde::{Deserialize, Serialize};

/// A value for each blind channel, in sigmas.
pub type Position = smallvec::SmallVec<[f64; 4]>;

/// A table's entry for a log density counts in steps of this size.
pub const LOG_DENSITY_STEP: f64 = 1.0 / 16.0;

#[derive(Clone, Serialize, Deserialize)]
pub struct Region {
    /// The blind channels' places in the group.
    pub channels: Vec<usize>,
    pub grids: Vec<RegionGrid>,
    /// The variance of each coordinate of an episode's first position.
    pub start_variances: Vec<f64>,
    /// The scale `ℓ` of a place, in sigmas.
    pub length: f64,
    /// How surely the region's edges are the plant's limits, from zero to one. It follows the share of its places in
    /// which the reference was blocked.
    pub firmness: f64,
    /// Healthy episodes seldom stayed in one place for more rows than this.
    pub patience: u32,
    /// Whether the reference met limits at the region's edge. If not, the edge shows only the policy's habits.
    pub is_walled: bool,
    /// The share of the reference's contacts that were not at an edge.
    pub stray_contacts: f64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct RegionGrid {
    /// The first axis varies fastest in the tables.
    pub axes: Vec<GridAxis>,
    /// The side of a cell, in sigmas.
    pub cell: f64,
    /// The distance from each cell to the nearest one that was visited, in half cells.
    #[serde(with = "serde_bytes")]
    pub distances: Vec<u8>,
    /// How far the log density of an episode's first position is below its highest, in each cell.
    #[serde(with = "serde_bytes")]
    pub starts: Vec<u8>,
    /// The same for a position off the grid.
    pub rarest_start: u8,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct GridAxis {
    /// The index in a position.
    pub coordinate: usize,
    pub low: f64,
    pub cells: usize,
}

impl RegionGrid {
    /// The nearest cell, and how many cells the position is outside the grid.
    #[inline(always)]
    pub fn locate(&self, position: &[f64]) -> (usize, f64) {
        let (mut index, mut outside) = (0, 0.0);
        for axis in self.axes.iter().rev() {
            let along = (position[axis.coordinate] - axis.low) / self.cell;
            let within = along.clamp(0.0, axis.cells as f64 - 0.5);
            index = index * axis.cells + within as usize;
            outside = f64::max(outside, (along - within).abs());
        }
        (index, outside)
    }
}

impl Region {
    /// How far beyond the reference a limit may lie, `λ`.
    #[inline(always)]
    pub fn leeway(&self) -> f64 {
        self.length * (1.0 - 0.75 * self.firmness)
    }

    /// The probability that the plant can be at a position: `1 / (1 + (d / λ)²)`, where `d` is its distance from the
    /// reference. It is one wherever the reference has been, however seldom, so it does not favour the policy's habits.
    #[inline(always)]
    pub fn reach(&self, position: &[f64]) -> f64 {
        let squared = |grid: &RegionGrid| {
            let (index, outside) = grid.locate(position);
            ((0.5 * f64::from(grid.distances[index]) + outside) * grid.cell).powi(2)
        };
        let scale = self.leeway().powi(2);
        scale / (scale + self.grids.iter().map(squared).sum::<f64>())
    }

    /// The probability that the reachable set ends between a position and `λ` further along a unit vector.
    #[inline(always)]
    pub fn edge(&self, position: &[f64], direction: &[f64]) -> f64 {
        let mut ahead = Position::from_slice(position);
        ahead.iter_mut().zip(direction).for_each(|(at, along)| *at += self.leeway() * along);
        (self.reach(position) - self.reach(&ahead)).max(0.0)
    }

    /// The log density of an episode's first position, up to a constant.
    pub fn log_start(&self, position: &[f64]) -> f64 {
        let rarity = |grid: &RegionGrid| match grid.locate(position) {
            (index, 0.0) => f64::from(grid.starts[index]),
            _ => f64::from(grid.rarest_start),
        };
        -LOG_DENSITY_STEP * self.grids.iter().map(rarity).sum::<f64>()
    }
}

pub fn squared_distance(from: &[f64], to: &[f64]) -> f64 {
    from.iter().zip(to).map(|(from, to)| (from - to) * (from - to)).sum()
}

/// Counts the rows for which a plant stays within a length of where it arrived.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Stay {
    arrival: Vec<f64>,
    pub rows: u32,
}

impl Stay {
    /// Takes the next position, and returns whether it begins a new stay.
    pub fn moves(&mut self, position: &[f64], length: f64) -> bool {
        let has_left = self.arrival.is_empty() || squared_distance(&self.arrival, position) > length * length;
        if has_left {
            position.clone_into(&mut self.arrival);
        }
        self.rows = if has_left { 0 } else { self.rows + 1 };
        has_left
    }
}
