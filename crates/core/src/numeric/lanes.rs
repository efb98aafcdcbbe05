//! Works on a row's columns four at a time.
//!
//! Rows are too short for the compiler's own vector loops, whose checks then cost more than the work. Arrays
//! of a fixed size need none. Each column's arithmetic is the same in any width, and so are the results.

/// Evaluates `$step` for each run of `$width` columns from `$at` on: four at a time, and the last ones singly.
macro_rules! by_lanes {
    ($count:expr, |$at:ident, $width:ident| $step:expr) => {{
        for $at in (0..$count / 4).map(|four| 4 * four) {
            const $width: usize = 4;
            $step;
        }
        for $at in $count / 4 * 4..$count {
            const $width: usize = 1;
            $step;
        }
    }};
}
pub(crate) use by_lanes;

#[inline(always)]
pub fn load<const WIDTH: usize>(values: &[f64], at: usize) -> [f64; WIDTH] {
    let mut lanes = [0.0; WIDTH];
    lanes.copy_from_slice(&values[at..at + WIDTH]);
    lanes
}

#[inline(always)]
pub fn store<const WIDTH: usize>(values: &mut [f64], at: usize, lanes: [f64; WIDTH]) {
    values[at..at + WIDTH].copy_from_slice(&lanes);
}

/// Replaces each value by `new(lane, old)`, and returns them.
#[inline(always)]
pub fn change<const WIDTH: usize>(values: &mut [f64], at: usize, new: impl Fn(usize, f64) -> f64) -> [f64; WIDTH] {
    let mut lanes = load::<WIDTH>(values, at);
    for (lane, value) in lanes.iter_mut().enumerate() {
        *value = new(lane, *value);
    }
    store(values, at, lanes);
    lanes
}
