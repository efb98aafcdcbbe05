//! The compiled constants that give a model's arrays their meaning. A model records them, so that a
//! build with other values refuses it, where it would otherwise apply its weights to other features.

use std::collections::BTreeMap;

use crate::forecast::{conformal, sufficient_stats, transitions};
use crate::observation::features::{
    FEATURES, LAST_HINT, LAST_LEVEL, LEVEL, LOG_ROUGH, LOG_SPREAD, MARKS, MEMORIES, MEMORY_RATES, TREND, USUAL_HINT,
    USUAL_LEVEL, USUAL_ROUGH,
};
use crate::observation::network::window;
use crate::observation::{coupling, jumps};

pub type FeatureConstants = BTreeMap<String, Vec<f64>>;

pub fn compiled() -> FeatureConstants {
    let whole = |numbers: &[usize]| numbers.iter().map(|&number| number as f64).collect();
    let all = [
        ("views", whole(&[LEVEL, LOG_ROUGH, LOG_SPREAD, MARKS, TREND, FEATURES])),
        ("memories", whole(&[LAST_LEVEL, USUAL_LEVEL, USUAL_ROUGH, LAST_HINT, USUAL_HINT, MEMORIES])),
        ("memory_rates", MEMORY_RATES.to_vec()),
        ("jump_block", whole(&[jumps::BLOCK])),
        ("coupling_rows", whole(&[coupling::ROWS])),
        ("network_window", vec![window::MOST_REPEATS, window::WIDEST, window::HUBER, window::KNOTS as f64]),
        ("transition_rates", whole(&[transitions::RATES])),
        ("score_bins", vec![conformal::BIN, conformal::SMALLEST_SCORE, sufficient_stats::BINS_PER_SUM.into()]),
    ];
    all.into_iter().map(|(name, values)| (name.to_owned(), values)).collect()
}

/// Describes the first constant in which a model differs from this build. One that either lacks is ignored.
pub fn mismatch(stored: &FeatureConstants) -> Option<String> {
    compiled().iter().find_map(|(name, here)| {
        let there = stored.get(name).filter(|there| *there != here)?;
        Some(format!("`{name}` is {there:?} in it and {here:?} here"))
    })
}
