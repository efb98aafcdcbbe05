//! Looks for a step in one device's latest blocks of rows.

use crate::belief::Group;
use crate::belief::jumps::{Blocks, Jump, block_rows, held};
use crate::belief::screen::Screen;

/// The channels that may have jumped, if the last two changes between blocks of this size agree.
/// Columns with a count in `noisy` are no evidence.
#[inline(always)]
pub fn find(blocks: &Blocks, group: &Group, size: usize, screen: &Screen, noisy: &[u32]) -> Option<Vec<Jump>> {
    let (columns, test) = (&group.columns, group.jumps.get(size)?);
    let change = blocks.change(size, 0, columns, &screen.gain)?;
    // A stale column's change is NaN, which goes on to the careful test.
    if test.is_calm(&change) {
        return None;
    }
    let [mut change, mut before] = [change, blocks.change(size, 1, columns, &screen.gain)?];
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
    Some(test.explain(&change, &ignored).into_iter().filter_map(confirm).collect::<Vec<_>>())
        .filter(|jumps| !jumps.is_empty())
}
