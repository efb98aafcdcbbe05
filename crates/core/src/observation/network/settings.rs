//! The settings of networks. They are all for `train`, and the model stores them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::window::{Centre, Encoding};
use super::{Method, NetworkKind};

/// For `train`: whether the plant's dynamics or a neural network are added to the observation model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BeliefSettings {
    /// How drift is inferred.
    pub method: Method,
    /// The kinds of network to try, of which validation takes the best; by default, the mixture.
    pub networks: Vec<NetworkKind>,
    /// How many steps back a network sees.
    pub window: usize,
    /// Divide the steps that a network sees by their mean size, so that no gain changes them; false leaves them raw.
    pub invariant: bool,
    /// For the method `aforl`: how the logarithms of a window's steps are centred.
    pub centre: Centre,
    /// The most training steps, of 256 windows each.
    pub steps: usize,
    /// The initial learning rate.
    pub learning_rate: f64,
    /// The seed of the network's random initial weights and of its training.
    pub seed: u64,
}

impl Default for BeliefSettings {
    fn default() -> Self {
        Self {
            method: Method::Auto,
            networks: Vec::new(),
            window: 21,
            invariant: true,
            centre: Centre::Huber,
            steps: 8000,
            learning_rate: 0.004,
            seed: 0,
        }
    }
}

impl BeliefSettings {
    pub fn kinds(&self) -> &[NetworkKind] {
        if self.networks.is_empty() { &[NetworkKind::Mixture] } else { &self.networks }
    }

    pub fn encoding(&self) -> Encoding {
        match self.method {
            Method::Aforl => Encoding::Logarithms(self.centre),
            _ if self.invariant => Encoding::Scaled,
            _ => Encoding::Raw,
        }
    }

    /// For each rule: whether it holds, the setting's key, and what the setting must be.
    pub fn rules(&self) -> [(bool, &'static str, &'static str); 5] {
        let fits_aforl = self.method != Method::Aforl || self.kinds() == [NetworkKind::Mixture];
        let fits_linear = !matches!(self.method, Method::Linear | Method::Dynamics) || self.networks.is_empty();
        [
            ((3..=256).contains(&self.window), "belief.window", "from 3 to 256"),
            ((100..=1_000_000).contains(&self.steps), "belief.steps", "from 100 to 1000000"),
            (self.learning_rate > 0.0, "belief.learning_rate", "above zero"),
            (
                fits_aforl,
                "belief.networks",
                "the mixture alone with the method aforl, which draws its candidates from one",
            ),
            (fits_linear, "belief.networks", "empty with the methods linear and dynamics, which have no network"),
        ]
    }
}
