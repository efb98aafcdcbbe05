//! What `train` tells the user.

use std::path::Path;

use serde::Serialize;

use super::sample::Sample;
use crate::calibration::Drift;
use crate::io::rejects::Tally;
use crate::model::{Card, Caveat, Model};

#[derive(Serialize)]
pub struct TrainReport {
    pub model: String,
    pub hash: String,
    pub rows: u64,
    pub rows_rejected: u64,
    /// The commonest reasons for rejection.
    pub rejections: Vec<String>,
    pub devices: usize,
    /// The rows and episodes in the sample that was learned from.
    pub rows_sampled: usize,
    pub episodes_sampled: usize,
    /// Where episodes end, if the reference has no episode column.
    pub gap: Option<f64>,
    pub max_rows: Option<u64>,
    pub channels: Vec<ChannelReport>,
}

#[derive(Serialize)]
pub struct ChannelReport {
    pub name: String,
    pub mean: f64,
    pub sigma: f64,
    /// In the channel's units, while the other channels are healthy.
    pub detectable_bias: Option<f64>,
    /// As a share: 0.05 is a gain of 1.05.
    pub detectable_gain: Option<f64>,
    /// What the mode `auto` comes to: `correct` or `monitor`.
    pub mode: &'static str,
    /// The error put on healthy held-out values, in sigmas.
    pub validation_harm: Option<f64>,
    /// Why it cannot be vouched for, or is only monitored.
    pub caveat: Option<String>,
}

impl TrainReport {
    pub(super) fn new(model: &Model, path: &Path, sample: &Sample, episodes: usize, tally: &Tally) -> Self {
        let mut detectable: Vec<Option<Drift>> = vec![None; model.channels().len()];
        for group in &model.belief().groups {
            group
                .channels()
                .iter()
                .enumerate()
                .for_each(|(place, &channel)| detectable[channel] = Some(group.lasting.detectable(place)));
        }
        let channel = |(index, card): (usize, &Card)| {
            let moments = sample.moments[index];
            ChannelReport {
                name: model.channels()[index].clone(),
                mean: moments.mean,
                sigma: moments.deviation(),
                detectable_bias: detectable[index].map(|drift| drift.bias * moments.deviation()),
                // No sensor is worth a gain error that must be over tenfold to show.
                detectable_gain: detectable[index]
                    .map(|drift| drift.log_gain.exp_m1())
                    .filter(|&gain| !card.offset_only && gain < 10.0),
                mode: if card.corrects { "correct" } else { "monitor" },
                validation_harm: card.harm,
                caveat: caveat(card),
            }
        };
        let cuts = model.roles().episode.is_none().then(|| model.cuts());
        Self {
            model: path.display().to_string(),
            hash: model.hash().to_owned(),
            rows: sample.rows,
            rows_rejected: tally.rejected,
            rejections: tally.explanation(),
            devices: sample.devices(),
            rows_sampled: sample.kept_rows(),
            episodes_sampled: episodes,
            gap: cuts.map(|cuts| cuts.gap),
            max_rows: cuts.map(|cuts| cuts.max_rows),
            channels: model.cards().iter().enumerate().map(channel).collect(),
        }
    }
}

fn caveat(card: &Card) -> Option<String> {
    Some(match &card.caveat {
        Some(Caveat::Constant) => "constant in the reference, so it is passed through".to_owned(),
        Some(Caveat::CopyOf(original)) => format!("a copy of {original}, so it is passed through"),
        Some(Caveat::TooLittleData) => {
            "too little data, so it is passed through; train on more healthy episodes".to_owned()
        }
        Some(Caveat::Unrelated) => {
            "related to nothing, so only its own usual level is evidence, and a real change of level looks like drift"
                .to_owned()
        }
        None if !card.corrects => "correcting it did harm on held-out healthy logs, so it is only monitored".to_owned(),
        None => return None,
    })
}
