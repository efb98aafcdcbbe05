//! Outside facts about a sensor.

use serde::{Deserialize, Serialize};

/// What is known about one device's sensor from outside its logs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Anchor {
    /// A later anchor of the device with the same id replaces this one.
    pub(crate) id: Option<String>,
    /// `None` means every channel.
    pub(crate) channel: Option<String>,
    /// When the fact held, on the rows' clock.
    pub(crate) seconds: f64,
    pub(crate) fact: Fact,
    /// One standard deviation, in the channel's units.
    pub(crate) uncertainty: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fact {
    /// The true value.
    Reading(f64),
    /// In `observed = gain × true + offset`.
    Measured {
        gain: f64,
        offset: f64,
    },
    Calibrated,
    Replaced,
    NotDrift,
    Withdrawn,
}

impl Anchor {
    /// The place of its channel among `channels`, unless it is about all; or why it cannot be used.
    pub(crate) fn check(&self, channels: &[String]) -> Result<Option<usize>, String> {
        let is_positive = |value: f64| value > 0.0 && value.is_finite();
        let flaw = match self.fact {
            Fact::Withdrawn if self.id.is_none() => "`withdrawn` needs the `id` of the anchor to forget",
            Fact::Withdrawn => return Ok(None),
            _ if !self.seconds.is_finite() => "the time is not finite",
            _ if self.uncertainty.is_some_and(|size| size != 0.0 && !is_positive(size)) => {
                "`uncertainty` must be zero or more"
            }
            Fact::Reading(_) if self.channel.is_none() && channels.len() > 1 => "a `reading` needs a `channel`",
            Fact::Reading(reference) if !reference.is_finite() => "a `reading` needs a finite `reference`",
            Fact::Measured { gain, offset } if !is_positive(gain) || !offset.is_finite() => {
                "`measured` needs a `gain` above zero and a finite `offset`"
            }
            _ => {
                let place = |name: &String| {
                    let unknown = || crate::text::unknown_name("channel", name, channels);
                    channels.iter().position(|channel| channel == name).ok_or_else(unknown)
                };
                return self.channel.as_ref().map(place).transpose();
            }
        };
        Err(flaw.to_owned())
    }
}
