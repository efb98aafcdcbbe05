//! Imputes saturated readings, which say only that the value lay beyond a bound. Taken as the value, one would look
//! like a lost gain; left out, like a bias. So it is replaced by a draw from its truncated normal distribution, given
//! the earlier rows and the other channels.

use rand::RngExt;
use rand_distr::{Exp1, StandardNormal};

use crate::calibration::Drift;
use crate::numeric::{Random, Vector};
use crate::observation::coupling::{Coupling, RecentRows};

/// A standard normal draw that is at least `bound`.
pub fn beyond(bound: f64, random: &mut Random) -> f64 {
    // Robert's exponential proposal for the tail; each way accepts at least half of its draws.
    let rate = 0.5 * (bound + (bound * bound + 4.0).sqrt());
    let mut propose = || {
        if bound < 0.0 {
            return Some(random.sample::<f64, _>(StandardNormal)).filter(|&draw| draw >= bound);
        }
        let draw = bound + random.sample::<f64, _>(Exp1) / rate;
        (random.random::<f64>().ln() <= -0.5 * (draw - rate).powi(2)).then_some(draw)
    };
    (0..64).find_map(|_| propose()).unwrap_or(bound)
}

/// Replaces the saturated readings of `row`, by NaN if it has a hole. `drift` gives each channel's estimate.
pub fn fill(
    coupling: &Coupling,
    recent: &RecentRows,
    row: &mut [f64],
    drift: impl Fn(usize) -> Drift,
    random: &mut Random,
) {
    let width = coupling.columns.len();
    let undone = |(at, value): (usize, f64)| match at % width {
        place if place < coupling.channels => drift(place).undone(value),
        _ => value,
    };
    let rows = Vector::from_vec(recent.with(&coupling.scaled(row)).into_iter().enumerate().map(undone).collect());
    let mut residual = &coupling.weights * rows - &coupling.centre;
    for place in 0..coupling.channels {
        let Some(side) = coupling.saturation(place, row) else { continue };
        let slope = coupling.weights.column(place);
        let bound = side * slope.dot(&residual) / slope.norm();
        let further = if bound.is_finite() { side * (beyond(bound, random) - bound) / slope.norm() } else { f64::NAN };
        residual.axpy(further, &slope, 1.0);
        row[coupling.columns[place]] += further * drift(place).log_gain.exp() * coupling.sigma[place];
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numeric::{log_normal, normal_cdf, seeded};

    #[test]
    fn draws_have_the_mean_of_the_truncated_normal() {
        let mut random = seeded(0, 0);
        for bound in [-2.0, -0.3, 0.0, 1.0, 5.0] {
            let draws: Vec<f64> = (0..20_000).map(|_| beyond(bound, &mut random)).collect();
            let exact = log_normal(bound, 1.0).exp() / normal_cdf(-bound);
            assert!(draws.iter().all(|&draw| draw >= bound));
            assert!((draws.iter().sum::<f64>() / 20_000.0 - exact).abs() < 0.02, "{bound}");
        }
    }
}
