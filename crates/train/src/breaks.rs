//! Measures how far healthy channels move across breaks, and how far apart episodes are.

use std::collections::BTreeMap;

use crate::replay::ReferenceEpisode;
use undrift_core::numeric::quantile;
use undrift_core::observation::breaks::{BreakKind, Breaks, SETTLING_ROWS, StepDistribution, step};
use undrift_core::observation::norms::ColumnNorms;

/// The fewest steps that a distribution is fitted to, and the most that are used.
const FEWEST_STEPS: usize = 30;
const MOST_STEPS: usize = 20_000;
/// The 95% quantile of the absolute value of a Student-t with three degrees of freedom.
const T_QUANTILE: f64 = 3.18;
/// The least scale, in sigmas. A quantised channel's steps are mostly zero.
const FINEST: f64 = 0.01;

/// For each kind of break, fits a Student-t to each channel's steps: `scale = 95% quantile of |step| / T_QUANTILE`.
pub fn measure(episodes: &[ReferenceEpisode<'_>], norms: &ColumnNorms, channels: usize) -> Breaks {
    let width = norms.mean.len();
    // `after` begins with the first row after the break.
    let sizes = |before: &[f64], after: &[f64]| -> Vec<f64> {
        let of = |channel: usize| step(before[channel], after[channel], after[(SETTLING_ROWS - 1) * width + channel]);
        (0..channels).map(|channel| of(channel).abs() / norms.sigma[channel]).collect()
    };
    let mut steps: BTreeMap<BreakKind, Vec<Vec<f64>>> = BTreeMap::new();
    for pair in episodes.windows(2).filter(|pair| pair[1].follows && pair[1].seconds.len() >= SETTLING_ROWS) {
        let last = pair[0].seconds.len() - 1;
        let kind = BreakKind::new(true, (pair[1].seconds[0] - pair[0].seconds[last]) / norms.pace.typical);
        steps.entry(kind).or_default().push(sizes(&pair[0].values[last * width..], pair[1].values));
    }
    // A gap could fall anywhere in an episode, so any two rows that far apart are a sample of its step.
    let stride = episodes.iter().map(|episode| episode.seconds.len()).sum::<usize>().div_ceil(MOST_STEPS).max(1);
    for (episode, length) in episodes.iter().flat_map(|episode| (1..=4).map(move |length| (episode, length))) {
        let lag = 4usize.pow(length.into());
        let found = (lag..episode.seconds.len().saturating_sub(SETTLING_ROWS - 1)).step_by(stride);
        let found = found.map(|at| sizes(&episode.values[(at - lag) * width..], &episode.values[at * width..]));
        steps.entry(BreakKind { between_episodes: false, length }).or_default().extend(found);
    }
    let distributions = |steps: &[Vec<f64>]| {
        let distribution = |channel: usize| {
            let mut sizes: Vec<f64> = steps.iter().map(|step| step[channel]).filter(|size| size.is_finite()).collect();
            let usual = if sizes.len() < FEWEST_STEPS { None } else { quantile(&mut sizes, 0.95) }.unwrap_or(1e6);
            let largest = sizes.iter().copied().fold(usual, f64::max);
            StepDistribution { scale: (usual / T_QUANTILE).max(FINEST), largest }
        };
        (0..channels).map(distribution).collect()
    };
    steps.retain(|_, steps| steps.len() >= FEWEST_STEPS);
    steps.iter().map(|(kind, steps)| (*kind, distributions(steps))).collect()
}

/// The median time between the starts of consecutive episodes; or their duration, if time restarts in each.
pub fn spacing(episodes: &[ReferenceEpisode<'_>]) -> f64 {
    let apart = |at: usize| {
        let seconds = episodes[at].seconds;
        let next = episodes.get(at + 1).filter(|next| next.follows);
        next.map_or(0.0, |next| next.seconds[0] - seconds[0]).max(seconds[seconds.len() - 1] - seconds[0])
    };
    quantile(&mut (0..episodes.len()).map(apart).collect::<Vec<_>>(), 0.5).filter(|&usual| usual > 0.0).unwrap_or(1.0)
}
