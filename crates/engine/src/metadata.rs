//! What a reader of the tables must know of the model and the settings. `run.json` records it.

use serde::{Deserialize, Serialize};

use crate::shared::Shared;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RunMetadata {
    /// The nominal probability of the credible intervals.
    pub interval: f64,
    /// The target coverage of the conformal sets.
    pub coverage: f64,
    pub hindsight: bool,
    pub channels: Vec<ChannelMetadata>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ChannelMetadata {
    pub name: String,
    /// Its name in `corrected`.
    pub column: String,
    /// Its mean and standard deviation in the healthy reference.
    pub mean: f64,
    pub sigma: f64,
    pub tolerance: f64,
    pub estimated: bool,
    /// Whether its mode allows corrections.
    pub corrects: bool,
    /// The warning that `train` gave about this channel, if any.
    pub caveat: Option<String>,
    /// The ends of its range, if it is an angle.
    pub angle: Option<[f64; 2]>,
}

impl RunMetadata {
    pub fn new(Shared { setup, schemas, .. }: &Shared) -> Self {
        let model = &setup.model;
        let norms = &setup.observation().norms;
        let channel = |(place, name): (usize, &String)| ChannelMetadata {
            name: name.clone(),
            column: schemas.columns.schema.field(schemas.columns.values[place]).name().clone(),
            mean: norms.mean[place],
            sigma: norms.sigma[place],
            tolerance: setup.tolerance(place),
            estimated: setup.places[place].is_some(),
            corrects: setup.policies[place].corrects && !setup.policies[place].needs_anchors,
            caveat: model.cards()[place].caveat_in_words(),
            angle: model.special_values().angle(place).map(|angle| [angle.low, angle.low + angle.turn]),
        };
        Self {
            interval: setup.level,
            coverage: setup.fleet.coverage,
            hindsight: setup.hindsight,
            channels: model.channels().iter().enumerate().map(channel).collect(),
        }
    }
}
