//! One sensor's episodes, thinned to what a chart has room for.

use super::fleet::{Band, EpisodeEstimate};

#[derive(Clone, Copy)]
pub struct HistoryPoint {
    pub estimate: EpisodeEstimate,
    pub forecast: Band,
}

#[derive(Clone)]
pub struct SensorHistory {
    pub points: Vec<HistoryPoint>,
    /// Each point stands for so many episodes.
    pub stride: u32,
    episodes: u32,
    seen: u32,
}

impl SensorHistory {
    pub fn new(episodes: u32, most_points: usize) -> Self {
        Self { points: Vec::new(), stride: episodes.div_ceil(most_points as u32).max(1), episodes, seen: 0 }
    }

    /// Of each stride the largest bias is kept, so that no excursion is lost; and so is the last episode.
    pub fn add(&mut self, point: HistoryPoint) {
        let begins = self.seen.is_multiple_of(self.stride) || self.seen + 1 == self.episodes;
        match self.points.last_mut().filter(|_| !begins) {
            Some(kept) if kept.estimate.bias[0].abs() > point.estimate.bias[0].abs() => {}
            Some(kept) => *kept = point,
            None => self.points.push(point),
        }
        self.seen += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use undrift_core::calibration::Verdict;

    #[test]
    fn thinning_keeps_each_excursion_and_the_last_episode() {
        let biases = [0.0, -3.0, 1.0, 0.5, 0.0, 0.2, 2.0, 0.1, 0.0];
        let mut history = SensorHistory::new(9, 3);
        for (at, bias) in biases.into_iter().enumerate() {
            let estimate =
                EpisodeEstimate { at: at as f64, bias: [bias; 3], gain: [1.0; 3], verdict: Verdict::Drifted };
            history.add(HistoryPoint { estimate, forecast: [0.0; 3] });
        }
        assert_eq!(Vec::from_iter(history.points.iter().map(|point| point.estimate.at)), [1.0, 3.0, 6.0, 8.0]);
    }
}
