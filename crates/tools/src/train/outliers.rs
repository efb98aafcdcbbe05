//! Takes impossible values, such as a logger's −9999, out of the reference. One of them would
//! inflate its channel's sigma, and with it the tolerance, until no drift counted.

use undrift_core::numeric::{Moments, quantile};

/// A value is impossible if it lies this many times the width of the middle 98% beyond that range.
const FENCE: f64 = 20.0;

/// The range of believable values, if the column varies enough to tell.
pub fn fence(mut values: Vec<f64>) -> Option<std::ops::RangeInclusive<f64>> {
    values.retain(|value| value.is_finite());
    let (low, high) = (quantile(&mut values, 0.01)?, quantile(&mut values, 0.99)?);
    (high > low).then_some(low - FENCE * (high - low)..=high + FENCE * (high - low))
}

/// The whole reference's moments, unless impossible values have spoiled them; then the sample's.
pub fn sound_moments(whole: Moments, sample: Moments, removed: usize) -> Moments {
    let agree = whole.std_dev() <= 2.0 * sample.std_dev() || sample.std_dev() == 0.0;
    if removed == 0 && agree { whole } else { sample }
}
