//! Updates a hypothesis's memories, its moving averages of past segments: `memory ← memory + rate × (value − memory)`.

use super::hypothesis::{BIAS, Hypothesis, LOG_GAIN, MEMORY, NORMAL_BIAS, NORMAL_GAIN, apparent_in, entry};
use super::measurement::Measurement;
use crate::numeric::kernels::add_columns;
use crate::observation::features::{
    ColumnFeatures, FEATURES, LAST_LEVEL, LEVEL, LOG_ROUGH, MEMORIES, ObservedStats, USUAL_LEVEL, USUAL_ROUGH,
    memory_rates, memory_targets,
};

/// The memories whose uncertainty is tracked, and the feature that each follows.
const UNCERTAIN: [(usize, usize); 3] = [(LAST_LEVEL, LEVEL), (USUAL_LEVEL, LEVEL), (USUAL_ROUGH, LOG_ROUGH)];

pub struct MemoryUpdate<'a> {
    measurement: &'a Measurement<'a>,
    /// By channel; zero for what is missing.
    rates: Vec<[f64; MEMORIES]>,
    /// Each channel's level as predicted from steps and inputs, with no drift corrected.
    hints: Vec<f64>,
}

impl<'a> MemoryUpdate<'a> {
    /// `episodes` is how many episodes' worth of rows each channel's memories rest on.
    pub fn new(measurement: &'a Measurement<'a>, episodes: &[f64]) -> Self {
        let rates = |(episodes, observed): (&f64, &ObservedStats)| {
            let counts = observed.stats.present && !measurement.stage.is_window();
            let mut rates = if counts { memory_rates(*episodes, measurement.stage.share) } else { [0.0; MEMORIES] };
            rates[USUAL_ROUGH] *= f64::from(observed.has(LOG_ROUGH));
            rates
        };
        let mut hints = vec![0.0; episodes.len()];
        add_columns(&mut hints, measurement.group.hint.as_slice(), &measurement.features);
        Self { measurement, rates: episodes.iter().zip(&measurement.observed).map(rates).collect(), hints }
    }

    /// The values are corrected by the hypothesis's own drift, so the memories become correlated with that drift.
    pub fn update(&self, hypothesis: &mut Hypothesis) {
        let channels = hypothesis.channels();
        let mut drifted: Vec<usize> = hypothesis.drifted().collect();
        drifted.extend((0..channels).filter(|&channel| hypothesis.state.place(entry(channel, NORMAL_BIAS)).is_some()));
        drifted.sort_unstable();
        drifted.dedup();
        let mut features: Vec<ColumnFeatures> =
            self.measurement.raw[..channels].iter().map(|raw| raw.features).collect();
        let mut hints = self.hints.clone();
        let memories = |&channel: &usize| UNCERTAIN.map(|(memory, _)| entry(channel, MEMORY + memory));
        hypothesis.state.augment(drifted.iter().flat_map(memories));
        for channel in drifted {
            let undone = self.measurement.observed[channel].undo(apparent_in(&hypothesis.state.mean, channel));
            let moved: ColumnFeatures =
                std::array::from_fn(|feature| undone.features[feature] - features[channel][feature]);
            add_columns(&mut hints, &self.measurement.group.hint.as_slice()[channel * FEATURES * channels..], &moved);
            features[channel] = undone.features;
            for (memory, feature) in UNCERTAIN {
                let rate = self.rates[channel][memory];
                let by_bias = if feature == LEVEL { undone.level_by_bias } else { 0.0 };
                let sources = [
                    (entry(channel, BIAS), rate * by_bias),
                    (entry(channel, LOG_GAIN), rate * undone.by_log_gain[feature]),
                    (entry(channel, NORMAL_BIAS), rate * by_bias),
                    (entry(channel, NORMAL_GAIN), rate * undone.by_log_gain[feature]),
                ];
                hypothesis.state.mix_covariance(entry(channel, MEMORY + memory), 1.0 - rate, &sources);
            }
        }
        for (channel, rates) in self.rates.iter().enumerate() {
            let held = &mut hypothesis.state.mean[entry(channel, MEMORY)..][..MEMORIES];
            for ((held, rate), target) in
                held.iter_mut().zip(rates).zip(memory_targets(&features[channel], hints[channel]))
            {
                *held += rate * (target - *held);
            }
        }
    }
}
