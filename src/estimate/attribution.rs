//! Sensor or process? The filter adds up episodes, so a process that moves slowly can convince it
//! of any drift. Here all episodes count as one: a drift is blamed on the sensors only as far as
//! it stands out from the model error that lasted through whole spells of the reference.

use crate::belief::lasting::Lasting;
use crate::calibration::Drift;
use crate::tune;

/// The chance that `drifts` are the sensors' doing, judged together. `doubt` is extra variance of
/// each one's model error, as when the machine runs beyond what the reference saw.
pub fn blame(lasting: &Lasting, drifts: &[(usize, Drift)], sudden: bool, doubt: impl Fn(usize) -> f64) -> f64 {
    let distance = lasting.distance(drifts);
    let size: f64 = drifts.iter().map(|(_, drift)| drift.bias.powi(2) + drift.log_gain.powi(2)).sum();
    if size == 0.0 || distance <= 0.0 {
        return 0.0;
    }
    let count = drifts.len() as f64;
    let doubt = drifts.iter().map(|&(channel, _)| doubt(channel)).fold(f64::MAX, f64::min);
    let distance = 1.0 / (1.0 / distance + doubt / size);
    // A process may trend without limit, so a slow drift gains nothing by being huge.
    let distance = if sudden { distance } else { distance * (count * tune("CAP", 1.5).powi(2) / size).min(1.0) };
    // Chance alone gives each further channel a distance of about one.
    let needed = (tune("BAR", 2.5) * lasting.bar).powi(2) * (1.0 + tune("EACH", 0.5) * (count - 1.0));
    let phantom = if let [(channel, _)] = drifts { (tune("PH", 1.3) * lasting.phantom[*channel]).powi(2) / size } else { 0.0 };
    1.0 / (1.0 + (needed / distance).max(phantom).powf(tune("SHARP", 3.0)))
}
