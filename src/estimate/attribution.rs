//! Sensor or process? The filter adds up episodes, so a process that moves slowly can convince it
//! of any drift. Here all episodes count as one: a drift is blamed on the sensors only as far as
//! it stands out from the model error that lasted through whole spells of the reference.

use crate::calibration::Drift;
use crate::observation::Group;

/// Chance alone adds about one to the squared distance for each further channel, so the bar's
/// square rises by this share of itself.
const FOR_EACH_MORE: f64 = 0.2;
/// The odds grow as this power of the squared distance, as between two heavy-tailed laws.
const STEEPNESS: i32 = 3;

/// The chance that `drifts` are the sensors' doing, judged together. `doubt` is extra variance of
/// each one's model error, as when the machine runs beyond what the reference saw. `prior_odds` raises
/// the odds, but not against a false drift that validation has met.
pub fn blame(
    group: &Group,
    drifts: &[(usize, Drift)],
    sudden: bool,
    extra_variance: impl Fn(usize) -> f64,
    prior_odds: f64,
) -> f64 {
    let Group { discrepancy, tuning, .. } = group;
    let distance = discrepancy.distance(drifts);
    let size: f64 = drifts.iter().map(|(_, drift)| drift.bias.powi(2) + drift.log_gain.powi(2)).sum();
    if size == 0.0 || distance <= 0.0 {
        return 0.0;
    }
    let count = drifts.len() as f64;
    let extra_variance = drifts.iter().map(|&(channel, _)| extra_variance(channel)).fold(f64::MAX, f64::min);
    let counted = if sudden { 1.0 } else { (count * tuning.largest_slow.powi(2) / size).min(1.0) };
    let distance = counted / (1.0 / distance + extra_variance / size);
    let needed = (tuning.discrepancy_bar * discrepancy.bar).powi(2) * (1.0 + FOR_EACH_MORE * (count - 1.0));
    let phantom = if let [(channel, _)] = drifts {
        (tuning.phantom_margin * discrepancy.phantom[*channel]).powi(2) / size
    } else {
        0.0
    };
    1.0 / (1.0 + ((needed / distance).powi(STEEPNESS) / prior_odds).max(phantom.powi(STEEPNESS)))
}
