//! Fits the dynamics' expected steps and their noise, and finds the blind channels and the actuators.

use rayon::prelude::*;

use super::splines::{ChannelFit, SplineBasis};
use undrift_core::numeric::kernels::{Whitener, add_outer};
use undrift_core::numeric::{Matrix, Moments, Vector, quantile};
use undrift_core::observation::dynamics::failure_bar;
use undrift_core::observation::dynamics::splines::StepModel;

/// A column is *felt* if, in a quarter of the rows, one sigma of it moves the steps by this share of their noise.
const FELT: f64 = 0.25;
/// False failures do the most harm, so the noise is widened until this share of the errors is within `WITHIN` of it.
const NEARLY_ALL: f64 = 0.995;
const WITHIN: f64 = 2.8;
/// In placing knots, a row that is fitted well counts for this share of one that is missed.
const USUAL_ATTENTION: f64 = 0.01;

pub struct FittedSteps {
    pub steps: StepModel,
    pub whitener: Matrix,
    pub usual_misfit: f64,
    /// For each column, whether the steps depend on it.
    pub is_felt: Vec<bool>,
}

/// Each of `steps` is a whole row, and then the next row's channels.
pub fn fit(steps: &[&[f64]], channels: usize) -> FittedSteps {
    let width = steps[0].len() - channels;
    let rows = Vec::from_iter(steps.iter().map(|step| &step[..width]));
    // A first fit shows which columns matter, and where the knots are too far apart.
    let basis = SplineBasis::new(&rows, &vec![1.0; rows.len()]);
    let fits = fit_channels(&basis, steps, channels, &Vec::from_iter(0..width));
    let is_felt = felt(&joined(&basis, &fits), &rows, &fits);
    let mut attention = vec![USUAL_ATTENTION; rows.len()];
    for fit in &fits {
        attention.iter_mut().zip(fit.weights(&fit.errors)).for_each(|(sum, weight)| *sum += (1.0 - weight).powi(2));
    }
    let basis = SplineBasis::new(&rows, &attention);
    let fits = fit_channels(&basis, steps, channels, &Vec::from_iter((0..width).filter(|&column| is_felt[column])));
    let (whitener, usual_misfit) = noise(&fits);
    FittedSteps { steps: joined(&basis, &fits), whitener, usual_misfit, is_felt }
}

/// The error that a first fit leaves, as a share of the steps' standard deviation: the geometric mean over the channels.
pub fn unexplained(steps: &[&[f64]], channels: usize) -> f64 {
    let width = steps[0].len() - channels;
    let basis = SplineBasis::new(&Vec::from_iter(steps.iter().map(|step| &step[..width])), &vec![1.0; steps.len()]);
    let log_share = |(channel, fit): (usize, &ChannelFit<'_>)| {
        let [changes, errors] = [
            Moments::from_iter(steps.iter().map(|step| step[width + channel] - step[channel])).std_dev(),
            // Not the median, which is zero for a reading that seldom changes.
            fit.errors.iter().map(|error| error.abs()).sum::<f64>() / (0.8 * steps.len() as f64),
        ];
        if errors < changes { (errors / changes).max(1e-3).ln() } else { 0.0 }
    };
    let fits = fit_channels(&basis, steps, channels, &Vec::from_iter(0..width));
    (fits.iter().enumerate().map(log_share).sum::<f64>() / channels as f64).exp()
}

fn fit_channels<'a>(
    basis: &'a SplineBasis,
    steps: &[&[f64]],
    channels: usize,
    columns: &[usize],
) -> Vec<ChannelFit<'a>> {
    let fit = |channel: usize| {
        let changes = steps.iter().map(|step| step[step.len() - channels + channel] - step[channel]).collect();
        ChannelFit::new(basis, channel, changes, columns)
    };
    (0..channels).into_par_iter().map(fit).collect()
}

/// All channels' terms, with only the axes that they use.
fn joined(basis: &SplineBasis, fits: &[ChannelFit<'_>]) -> StepModel {
    let mut terms = Vec::from_iter(fits.iter().flat_map(|fit| fit.terms.clone()));
    let mut used = Vec::from_iter(terms.iter().flat_map(|term| term.axes.clone()));
    used.sort_unstable();
    used.dedup();
    for axis in terms.iter_mut().flat_map(|term| &mut term.axes) {
        *axis = used.partition_point(|other| other < axis);
    }
    StepModel { axes: used.iter().map(|&axis| basis.axes[axis].clone()).collect(), terms }
}

fn felt(model: &StepModel, rows: &[&[f64]], fits: &[ChannelFit<'_>]) -> Vec<bool> {
    let channels = fits.len();
    let mut effects = vec![Vec::with_capacity(rows.len()); rows[0].len()];
    for row in rows {
        let mut slopes = vec![0.0; channels * row.len()];
        model.predict(row, &mut vec![0.0; channels], &mut slopes);
        for (effects, slopes) in effects.iter_mut().zip(slopes.chunks_exact(channels)) {
            effects.push(slopes.iter().zip(fits).map(|(slope, fit)| slope / fit.scale).fold(0.0, f64::hypot));
        }
    }
    effects.iter_mut().map(|effects| quantile(effects, 0.75) > Some(FELT)).collect()
}

/// The whitener of the errors of the steps that hold, and their mean squared whitened error.
fn noise(fits: &[ChannelFit<'_>]) -> (Matrix, f64) {
    let channels = fits.len();
    let scales = Vector::from_fn(channels, |at, _| fits[at].scale);
    let errors = (0..fits[0].errors.len()).map(|row| Vector::from_fn(channels, |at, _| fits[at].errors[row]));
    let holds = |error: &Vector| error.component_div(&scales).norm_squared() <= failure_bar(channels);
    let errors = Vec::from_iter(errors.filter(holds));
    let mut measured = Matrix::zeros(channels, channels);
    errors
        .iter()
        .for_each(|error| add_outer(&mut measured, 1.0 / errors.len() as f64, error.as_slice(), error.as_slice()));
    let mut covariance = measured.clone();
    for at in 0..channels {
        let mut sizes = Vec::from_iter(errors.iter().map(|error| error[at].abs()));
        let widest = scales[at].max(quantile(&mut sizes, NEARLY_ALL).unwrap_or(0.0) / WITHIN);
        // The margin keeps a combination of channels from counting as free of noise.
        covariance[(at, at)] = (1.05 * measured[(at, at)]).max(widest * widest);
    }
    let whitener = Whitener::new(covariance);
    let usual_misfit = whitener.precision().dot(&measured).max(0.01 * channels as f64);
    (whitener.inverse_root, usual_misfit)
}

#[cfg(test)]
mod tests {
    use rand::RngExt;

    use super::*;
    use undrift_core::numeric::seeded;

    #[test]
    fn a_product_and_a_kink_are_learned_through_outliers_and_a_position_is_blind() {
        // A cart's position, heading and speed, and its throttle. The speed is limited.
        let change = |row: &[f64]| [0.1 * row[2] * row[1].cos(), 0.1 * row[3], row[2].min(1.3) - row[2] + 0.1 * row[3]];
        let mut random = seeded(0, 0);
        let step = |number: usize| {
            let row = [(); 4].map(|()| random.random_range(-1.5..1.5));
            let knock = if number.is_multiple_of(25) { -0.4 } else { 0.0 };
            Vec::from_iter(row.into_iter().chain((0..3).map(|at| row[at] + change(&row)[at] + knock)))
        };
        let steps = Vec::from_iter((0..4000).map(step));
        let fitted = fit(&Vec::from_iter(steps.iter().map(Vec::as_slice)), 3);
        assert_eq!(fitted.is_felt, [false, true, true, true]);
        for row in [[0.0, 1.0, 1.45, -1.0], [9.0, -0.4, -1.0, 0.3], [1.0, 0.1, 1.2, 1.0]] {
            let mut predicted = [0.0; 3];
            fitted.steps.predict(&row, &mut predicted, &mut []);
            assert!(
                predicted.iter().zip(change(&row)).all(|(found, right)| (found - right).abs() < 0.004),
                "{predicted:?}"
            );
        }
    }
}
