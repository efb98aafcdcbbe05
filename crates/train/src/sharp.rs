//! Finds the channels whose [sharp steps](undrift_core::observation::sharp) are a sign of their sensors.

use crate::replay::ReferenceEpisode;
use undrift_core::observation::breaks::MARGIN;
use undrift_core::observation::norms::ColumnNorms;
use undrift_core::observation::sharp::{LEAST_SCORE, SharpStepWatch};

/// Fewer rows cannot show that a channel does not step.
const FEWEST_ROWS: usize = 2000;
/// A channel with more sharp steps than this makes them in good health.
const MOST_STEPS: usize = 2;

/// For each channel, a margin above its highest score in the reference; or no limit, if it steps often.
pub fn limits(episodes: &[ReferenceEpisode<'_>], norms: &ColumnNorms, channels: usize) -> Vec<f64> {
    let least = vec![LEAST_SCORE; channels];
    let mut scores = vec![Vec::new(); channels];
    let mut watch = SharpStepWatch::new(norms);
    for episode in episodes {
        if !episode.follows {
            watch = SharpStepWatch::new(norms);
        }
        for (row, &seconds) in episode.rows().zip(episode.seconds) {
            if let Some(found) = watch.add(norms, &least, seconds, row) {
                scores[found.channel].push(found.score);
            }
        }
    }
    let limit = |(channel, scores): (usize, &Vec<f64>)| {
        let rows: usize = episodes.iter().map(|episode| episode.present(channel).count()).sum();
        let is_safe = rows >= FEWEST_ROWS && scores.len() <= MOST_STEPS;
        if is_safe { scores.iter().fold(LEAST_SCORE, |limit, score| limit.max(MARGIN * score)) } else { f64::MAX }
    };
    let limits = Vec::from_iter(scores.iter().enumerate().map(limit));
    if limits.iter().all(|&limit| limit == f64::MAX) { Vec::new() } else { limits }
}
