//! Looks for a step in one device's latest blocks of rows.

use crate::observation::jumps::{BlockMeans, Jump, block_rows, held};
use crate::observation::screen::Screen;
use crate::observation::{Group, ObservationModel};

/// Whether the latest change between blocks of this size is ordinary. A stale column's change is not.
#[inline(always)]
pub fn is_calm(blocks: &BlockMeans, observation: &ObservationModel, size: usize, screen: &Screen) -> bool {
    let Some(change) = blocks.change(size, 0, &screen.gain) else { return true };
    for group in &observation.groups {
        if let Some(test) = group.jumps.get(size)
            && !test.is_calm(group.pick(&change))
        {
            return false;
        }
    }
    true
}

/// The first group in which channels may have jumped, if the last two changes between blocks of this size agree.
/// Columns with a count in `noisy` are no evidence.
pub fn find(
    blocks: &BlockMeans,
    observation: &ObservationModel,
    size: usize,
    screen: &Screen,
    noisy: &[u32],
) -> Option<(usize, Vec<Jump>)> {
    let (now, before) = blocks.change(size, 0, &screen.gain).zip(blocks.change(size, 1, &screen.gain))?;
    let of = |(index, group): (usize, &Group)| Some((index, agreed(group, size, [&now, &before], screen, noisy)?));
    observation.groups.iter().enumerate().find_map(of)
}

fn agreed(group: &Group, size: usize, changes: [&[f64]; 2], screen: &Screen, noisy: &[u32]) -> Option<Vec<Jump>> {
    let test = group.jumps.get(size).filter(|test| !test.is_calm(group.pick(changes[0])))?;
    let columns = &group.columns;
    let [mut change, mut before] = changes.map(|all| Vec::from_iter(group.pick(all)));
    let ignored: Vec<usize> =
        (0..columns.len()).filter(|&j| change[j].is_nan() || before[j].is_nan() || noisy[columns[j]] > 0).collect();
    ignored.iter().for_each(|&j| (change[j], before[j]) = (0.0, 0.0));
    let earlier = test.explain(&before, &ignored);
    let confirm = |second: Jump| {
        let first =
            earlier.iter().find(|first| first.channel == second.channel && held(first.size, second.size) > 0.0)?;
        // A step to a value that then stays put is more likely a sensor getting stuck.
        let moves = screen.flat[columns[first.channel]] < block_rows(size) as f64;
        moves.then_some(if first.size.abs() > second.size.abs() { *first } else { second })
    };
    let jumps = Vec::from_iter(test.explain(&change, &ignored).into_iter().filter_map(confirm));
    (!jumps.is_empty()).then_some(jumps)
}
