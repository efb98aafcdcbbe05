//! The test for a changed process. It looks only at statistics that no gain or offset can move,
//! since drift could explain any other.

use serde::{Deserialize, Serialize};

use super::summary::SummaryStats;
use crate::numeric::Moments;

/// An input within this many standard deviations is familiar even if the reference never went so far.
const NEAR: f64 = 2.5;
/// A noisy channel is quiet again within this many standard deviations.
const QUIET: f64 = 1.5;
/// No statistic is taken to be steadier than this.
const LEAST_SPREAD: f64 = 0.05;
/// Keeps the logarithm of a still input's roughness finite, in sigmas.
const STILL: f64 = 0.01;
/// No one statistic adds more than this to the mean squared distance.
const MOST_OF_ONE: f64 = 25.0;
/// Nor does one of a channel add more than this to the extrapolation.
const MOST_OF_A_CHANNEL: f64 = 5.0;
/// The process has changed beyond this multiple of the reference's largest mean squared distance.
const MARGIN: f64 = 2.0;
/// It has also changed beyond this extrapolation, which is one input about seven standard deviations out.
const FARTHEST_EXTRAPOLATION: f64 = 50.0;

#[derive(Clone, Serialize, Deserialize)]
pub struct Novelty {
    /// The columns looked at: channels, then inputs.
    channels: Vec<usize>,
    inputs: Vec<usize>,
    usual: Vec<ReferenceStats>,
    /// The largest mean squared distance in the reference.
    farthest: f64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct ReferenceStats {
    centre: f64,
    spread: f64,
    /// The largest squared distance in the reference.
    farthest: f64,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct NoveltyScore {
    /// The mean squared distance, as a share of the limit: above one, the process has changed.
    pub overall: f64,
    /// The squared distance beyond anything in the reference.
    pub extrapolation: f64,
}

impl Novelty {
    /// One test for each stage's segments. All share the limit, which the stages set together.
    pub fn fit_all<'a>(
        stages: impl Iterator<Item = Vec<&'a [SummaryStats]>>,
        channels: &[usize],
        inputs: &[usize],
    ) -> Vec<Self> {
        let mut tests: Vec<Self> = stages.map(|segments| Self::fit(&segments, channels, inputs)).collect();
        let farthest = tests.iter().map(|test| test.farthest).fold(0.0, f64::max);
        tests.iter_mut().for_each(|test| test.farthest = farthest);
        tests
    }

    fn fit(segments: &[&[SummaryStats]], channels: &[usize], inputs: &[usize]) -> Self {
        let mut novelty =
            Self { channels: channels.to_vec(), inputs: inputs.to_vec(), usual: Vec::new(), farthest: 0.0 };
        let table: Vec<Vec<f64>> = segments.iter().map(|summaries| novelty.invariants(summaries).collect()).collect();
        for index in 0..2 * channels.len() + 3 * inputs.len() {
            let moments: Moments = table.iter().map(|row| row[index]).collect();
            let (centre, spread) = (moments.mean, moments.std_dev() + LEAST_SPREAD);
            let distances = table.iter().map(|row| ((row[index] - centre) / spread).powi(2));
            let spread = if moments.count < 2.0 { f64::MAX } else { spread };
            novelty.usual.push(ReferenceStats { centre, spread, farthest: distances.fold(NEAR * NEAR, f64::max) });
        }
        novelty.farthest = segments.iter().map(|summaries| novelty.distances(summaries).0).fold(0.0, f64::max);
        novelty
    }

    /// Each channel's range and spread in steps, then each input's level, roughness and spread. NaN where missing.
    fn invariants<'a>(&'a self, summaries: &'a [SummaryStats]) -> impl Iterator<Item = f64> + 'a {
        let rough = |summary: &SummaryStats| if summary.present { summary.rough.unwrap_or(f64::NAN) } else { f64::NAN };
        let reach = self.channels.iter().flat_map(move |&column| {
            let summary = &summaries[column];
            let step = rough(&summaries[column]);
            [summary.marks[3] - summary.marks[2], summary.spread]
                .map(|size| if step == 0.0 { 0.0 } else { (1.0 + size / step).ln() })
        });
        reach.chain(self.inputs.iter().flat_map(move |&column| {
            let summary = &summaries[column];
            let known = |value: f64| if summary.present { value } else { f64::NAN };
            [known(summary.level), (rough(summary) + STILL).ln(), known((summary.spread + STILL).ln())]
        }))
    }

    /// The mean squared z-score, and the sum of the squared z-scores' excess over the reference's largest.
    fn distances(&self, summaries: &[SummaryStats]) -> (f64, f64) {
        let (mut total, mut beyond) = (0.0, 0.0);
        for (index, (value, usual)) in self.invariants(summaries).zip(&self.usual).enumerate() {
            let distance = if value.is_nan() { 1.0 } else { ((value - usual.centre) / usual.spread).powi(2) };
            total += distance.min(MOST_OF_ONE);
            // One sensor that turns noisy or quiet is not a changed process.
            let most = if index < 2 * self.channels.len() { MOST_OF_A_CHANNEL } else { f64::MAX };
            beyond += (distance - usual.farthest).clamp(0.0, most);
        }
        (total / self.usual.len().max(1) as f64, beyond)
    }

    /// A gain scales a channel's steps and its spread alike, and noise does not. `noisy` counts the updates since their
    /// ratio left the reference's range, until it is clearly back inside.
    pub fn mark_noisy(&self, summaries: &[SummaryStats], noisy: &mut [u32]) {
        let squared_score = |(value, usual): (f64, &ReferenceStats)| ((value - usual.centre) / usual.spread).powi(2);
        let distances: Vec<f64> = self.invariants(summaries).zip(&self.usual).map(squared_score).collect();
        for (place, &column) in self.channels.iter().enumerate() {
            let limit = |index: usize| if noisy[column] > 0 { QUIET * QUIET } else { self.usual[index].farthest };
            let parted = [2 * place, 2 * place + 1].into_iter().any(|index| distances[index] > limit(index));
            noisy[column] = if parted { noisy[column].saturating_add(1) } else { 0 };
        }
    }

    pub fn judge(&self, summaries: &[SummaryStats]) -> NoveltyScore {
        let (distance, extrapolation) = self.distances(summaries);
        let overall = (distance / (MARGIN * self.farthest + 1.0)).max(extrapolation / FARTHEST_EXTRAPOLATION);
        NoveltyScore { overall, extrapolation }
    }
}
