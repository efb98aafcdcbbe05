//! The settings that bear on fitting.

use undrift_core::device::settings::SettingsByChannel;
use undrift_core::observation::network::settings::BeliefSettings;
use undrift_core::tuning::TuningOverrides;

pub struct FitSettings<'a> {
    pub channels: &'a SettingsByChannel,
    pub belief: &'a BeliefSettings,
    pub tuning: &'a TuningOverrides,
    /// All channels have one gain.
    pub shares_gain: bool,
    /// Segments with a suspected sensor fault are not left out.
    pub keep_all: bool,
}
