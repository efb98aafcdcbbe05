//! Tabulates where the blind channels have been and where episodes began, and measures how the plant meets its limits.

use std::collections::BTreeSet;

use undrift_core::numeric::{Moments, quantile};
use undrift_core::observation::dynamics::region::{GridAxis, LOG_DENSITY_STEP, Region, RegionGrid, Stay};

const MOST_AXES: usize = 3;
const MOST_CELLS: f64 = 4e5;
const CELLS_PER_LENGTH: f64 = 6.0;
/// A grid reaches this many lengths beyond the reference.
const MARGIN: f64 = 3.0;
/// The share of the later positions that lie in gaps which are filled.
const GAPS: f64 = 0.99;
/// The share of the episodes that are expected to begin anywhere, as when logging starts late.
const STRAY_STARTS: f64 = 0.05;
/// The patience is this quantile of the episodes' longest stays.
const PATIENT: f64 = 0.9;
/// A contact is at an edge if the reach falls by this much ahead of it.
const AT_EDGE: f64 = 0.05;
/// With this many contacts at its edges, a region is taken to have walls.
const FEWEST_CONTACTS: usize = 5;
/// With contacts in this share of its places, all of a region's edges count as met.
const ALL_TOUCHED: f64 = 0.5;

/// One episode's positions.
pub type Path = Vec<Vec<f64>>;

pub struct Contact {
    pub position: Vec<f64>,
    pub direction: Vec<f64>,
}

/// `starts` is empty if the paths do not begin with their episodes.
pub fn fit(channels: Vec<usize>, paths: &[Path], starts: &[&[f64]], length: f64) -> Region {
    let positions = Vec::from_iter(paths.iter().flatten().map(Vec::as_slice));
    let grids = blocks(&positions, length).iter().map(|block| grid(block, &positions, starts, length)).collect();
    let longest_stay = |path: &Path| {
        let mut stay = Stay::default();
        path.iter().map(|position| if stay.moves(position, length) { 0 } else { stay.rows }).max().unwrap_or(0).into()
    };
    let patience = quantile(&mut Vec::from_iter(paths.iter().map(longest_stay)), PATIENT).unwrap_or(0.0) as u32;
    let variance = |at: usize| Moments::from_iter(starts.iter().map(|start| start[at])).std_dev().powi(2);
    let start_variances = (0..channels.len()).map(|at| if starts.len() > 1 { variance(at) } else { 1.0 }).collect();
    Region { channels, grids, start_variances, length, firmness: 0.0, patience, is_walled: false, stray_contacts: 0.0 }
}

/// Judges the reference's contacts, of which each is at a new place.
pub fn judge_contacts(region: &mut Region, contacts: &[Contact], paths: &[Path]) {
    let at_edges = contacts.iter().filter(|one| region.edge(&one.position, &one.direction) > AT_EDGE).count();
    region.stray_contacts = (contacts.len() - at_edges) as f64 / (contacts.len() + FEWEST_CONTACTS) as f64;
    region.is_walled = at_edges >= FEWEST_CONTACTS && 2 * at_edges >= contacts.len();
    if region.is_walled {
        let cell = |position: &Vec<f64>| Vec::from_iter(position.iter().map(|at| (at / region.length).floor() as i64));
        let touched = BTreeSet::from_iter(contacts.iter().map(|one| cell(&one.position))).len();
        let visited = BTreeSet::from_iter(paths.iter().flatten().map(cell)).len();
        region.firmness = (touched as f64 / visited as f64 / ALL_TOUCHED).min(1.0);
    }
}

/// Groups the coordinates, joining first the pairs that fill least of their rectangle.
fn blocks(positions: &[&[f64]], length: f64) -> Vec<Vec<usize>> {
    let cells = |first: usize, second: usize| {
        let cell = |position: &&[f64]| [first, second].map(|at| (position[at] / length).floor() as i64);
        BTreeSet::from_iter(positions.iter().map(cell)).len() as f64
    };
    let size = positions[0].len();
    let pairs = (0..size).flat_map(|first| (0..first).map(move |second| [first, second]));
    let mut pairs = Vec::from_iter(pairs.map(|[a, b]| (cells(a, b) / (cells(a, a) * cells(b, b)), [a, b])));
    pairs.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut blocks = Vec::from_iter((0..size).map(|coordinate| vec![coordinate]));
    for (_, pair) in pairs {
        let (mut joined, others): (Vec<_>, Vec<_>) =
            blocks.iter().cloned().partition(|block| pair.iter().any(|one| block.contains(one)));
        if joined.concat().len() <= MOST_AXES {
            joined = vec![joined.concat()];
        }
        blocks = [joined, others].concat();
    }
    blocks
}

fn grid(coordinates: &[usize], positions: &[&[f64]], starts: &[&[f64]], length: f64) -> RegionGrid {
    let ranges = Vec::from_iter(coordinates.iter().map(|&at| {
        let values = || positions.iter().map(|position| position[at]);
        values().fold(f64::MAX, f64::min) - MARGIN * length..values().fold(f64::MIN, f64::max) + MARGIN * length
    }));
    let volume: f64 = ranges.iter().map(|range| range.end - range.start).product();
    let cell = (volume / MOST_CELLS).powf(1.0 / coordinates.len() as f64).max(length / CELLS_PER_LENGTH).max(1e-3);
    let axes = coordinates.iter().zip(&ranges).map(|(&coordinate, range)| GridAxis {
        coordinate,
        low: range.start,
        cells: ((range.end - range.start) / cell).ceil() as usize,
    });
    let mut grid =
        RegionGrid { axes: axes.collect(), cell, distances: Vec::new(), starts: Vec::new(), rarest_start: 0 };
    let cells: usize = grid.axes.iter().map(|axis| axis.cells).product();

    let from_visits = |positions: &[&[f64]]| {
        let mut is_visited = vec![false; cells];
        positions.iter().for_each(|position| is_visited[grid.locate(position).0] = true);
        distances(&grid, is_visited.into_iter())
    };
    // Paths leave gaps between them, more so in more dimensions. A morphological closing fills those that are no wider
    // than the later paths stray from the earlier ones.
    let (earlier, later) = positions.split_at(positions.len() / 2);
    let from_earlier = from_visits(earlier);
    let mut strayed = Vec::from_iter(later.iter().map(|position| from_earlier[grid.locate(position).0]));
    let gap = quantile(&mut strayed, GAPS).unwrap_or(0.0).min((MARGIN * length / cell - 1.0).max(0.0));
    let from_outside = distances(&grid, from_visits(positions).iter().map(|&distance| distance > gap));
    let closed = distances(&grid, from_outside.iter().map(|&distance| distance > gap));
    grid.distances = closed.iter().map(|distance| (2.0 * distance).round() as u8).collect();

    let mut density = vec![0.0; cells];
    starts.iter().for_each(|start| density[grid.locate(start).0] += 1.0);
    let width = bandwidth(coordinates, starts, cell, volume) / cell;
    let kernel = Vec::from_iter((0..cells.min(1 << 16)).map(|apart| (-0.5 * (apart as f64 / width).powi(2)).exp()));
    let blurred = |apart: f64, value: f64| value * kernel.get(apart.abs() as usize).unwrap_or(&0.0);
    along_each_axis(&grid, &mut density, blurred, |a, b| a + b);
    let floor = (STRAY_STARTS * density.iter().sum::<f64>() / cells as f64).max(f64::MIN_POSITIVE);
    let top = density.iter().copied().fold(0.0, f64::max) + floor;
    let rarity = |density: f64| ((top / (density + floor)).ln() / LOG_DENSITY_STEP).round() as u8;
    grid.starts = density.into_iter().map(rarity).collect();
    grid.rarest_start = rarity(0.0);
    grid
}

/// The distance in cells from each cell to the nearest one that is marked. Its square is separable by axis.
fn distances(grid: &RegionGrid, is_marked: impl Iterator<Item = bool>) -> Vec<f64> {
    let mut squares = Vec::from_iter(is_marked.map(|is_marked| if is_marked { 0.0 } else { f64::INFINITY }));
    along_each_axis(grid, &mut squares, |apart, value| value + apart * apart, f64::min);
    squares.into_iter().map(f64::sqrt).collect()
}

/// Along each axis in turn, replaces each entry by the `join` of the terms of all entries in its line. A term depends
/// on how many cells apart the two are.
fn along_each_axis(
    grid: &RegionGrid,
    table: &mut [f64],
    term: impl Fn(f64, f64) -> f64,
    join: impl Fn(f64, f64) -> f64,
) {
    let mut stride = 1;
    for cells in grid.axes.iter().map(|axis| axis.cells) {
        for first in (0..table.len()).filter(|index| index / stride % cells == 0) {
            let line = Vec::from_iter((0..cells).map(|at| table[first + at * stride]));
            for at in 0..cells {
                let terms = line.iter().enumerate().map(|(other, &value)| term(other as f64 - at as f64, value));
                table[first + at * stride] = terms.reduce(&join).unwrap_or(0.0);
            }
        }
        stride *= cells;
    }
}

/// The kernel's width under which the first positions are likeliest, with each left out in turn. It is at least a cell.
fn bandwidth(coordinates: &[usize], starts: &[&[f64]], cell: f64, volume: f64) -> f64 {
    let log_likelihood = |width: f64| {
        let height = (width * std::f64::consts::TAU.sqrt()).powi(-(coordinates.len() as i32));
        let density = |at: usize| {
            let squared = |other: &[f64]| coordinates.iter().map(|&k| (other[k] - starts[at][k]).powi(2)).sum::<f64>();
            let others = starts[..at].iter().chain(&starts[at + 1..]);
            let kernels: f64 = others.map(|other| (-0.5 * squared(other) / (width * width)).exp()).sum();
            height * kernels / starts.len() as f64 + STRAY_STARTS / volume
        };
        (0..starts.len()).map(|at| density(at).ln()).sum::<f64>()
    };
    let widths = (0..12).map(|step| cell * 1.5f64.powi(step)).map(|width| (log_likelihood(width), width));
    widths.max_by(|a, b| a.0.total_cmp(&b.0)).map_or(cell, |(_, width)| width)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reach_of_a_ring_follows_the_distance_to_it_and_starts_are_likeliest_where_they_were() {
        let on_ring = |at: i32| vec![(0.01 * f64::from(at)).cos(), (0.01 * f64::from(at)).sin()];
        let ring = Vec::from_iter((0..1400).map(on_ring));
        let starts = Vec::from_iter(ring[..20].iter().map(Vec::as_slice));
        let region = fit(vec![0, 1], std::slice::from_ref(&ring), &starts, 0.15);
        for [x, y] in [[0.0, 0.0], [0.6, 0.8], [0.5, -0.6], [-1.3, 0.2], [0.0, 4.0]] {
            let distance = 0.15 * (region.reach(&[x, y]).recip() - 1.0).sqrt();
            assert!((distance - (f64::hypot(x, y) - 1.0).abs()).abs() < 0.04, "{distance} at {x}, {y}");
        }
        assert!(region.log_start(&ring[10]) > region.log_start(&ring[300]) + 5.0);
    }
}
