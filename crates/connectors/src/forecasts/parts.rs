//! Reads a row of forecasts as a Gaussian over biases, in sigmas, and log gains; and combines such parts into one.

use crate::records::Record;
use undrift_core::forecast::supplied::SuppliedForecast;
use undrift_core::numeric::{Matrix, Vector};
use undrift_core::text::unknown_name;
use undrift_formats::table::rejects::{Parsed, rejection, rejection_of};

/// A correlation may be off by this much, since covariances are often printed to few digits.
const ROUNDING: f64 = 1e-4;
/// The limit on a mean or a standard deviation, in sigmas or in log gain. It keeps their squares far from overflow.
const LARGEST: f64 = 1e6;
/// In sigmas. The variance of n samples' biases gains PRIOR_STD_DEV² / n, since a few samples may agree by chance.
const PRIOR_STD_DEV: f64 = 0.1;

/// A sample's covariance is zero, and so is the variance of a log gain for which the row gives none.
pub fn read(record: Record<'_>, names: &[String], sigmas: &[f64]) -> Parsed<SuppliedForecast> {
    let channels = channels(record, names)?;
    let count = channels.len();
    let each = |column: &str| match finite(record, column)? {
        Some(values) if values.len() != count => {
            Err(rejection(format!("`{column}` has {} values for {count} channels", values.len())))
        }
        values => Ok(values),
    };
    let both = |bias: Vec<f64>, log_gain: Option<Vec<f64>>| {
        Vector::from_vec([bias, log_gain.unwrap_or_else(|| vec![0.0; count])].concat())
    };
    let mean = both(each("bias")?.ok_or_else(|| rejection("the bias is missing"))?, each("log_gain")?);
    let covariance = match (record.value("sample"), finite(record, "covariance")?, each("bias_sd")?) {
        (Some(_), None, None) => Matrix::zeros(2 * count, 2 * count),
        (None, Some(entries), None) => covariance(&entries, count)?,
        (None, None, Some(std_devs)) => match both(std_devs, each("log_gain_sd")?) {
            std_devs if std_devs.min() < 0.0 => return Err(rejection("a standard deviation is negative")),
            std_devs => Matrix::from_diagonal(&std_devs.map(|std_dev| std_dev * std_dev)),
        },
        _ => return Err(rejection("a row needs exactly one of `covariance`, `bias_sd` and `sample`")),
    };
    let unit = |at: usize| channels.get(at).map_or(1.0, |&channel| sigmas[channel]);
    let mean = mean.map_with_location(|at, _, value| value / unit(at));
    let covariance = covariance.map_with_location(|row, column, value| value / (unit(row) * unit(column)));
    if mean.amax() > LARGEST || covariance.diagonal().amax() > LARGEST * LARGEST {
        return Err(rejection("a mean or a spread is beyond a million sigmas"));
    }
    Ok(SuppliedForecast { channels, mean, covariance })
}

fn channels(record: Record<'_>, known: &[String]) -> Parsed<Vec<usize>> {
    let one = record.text("channel").map(|name| vec![name.to_owned()]);
    let Some(names) = one.or_else(|| record.names("channels")) else { return Ok((0..known.len()).collect()) };
    let mut places = Vec::new();
    for name in &names {
        let place = known.iter().position(|channel| channel == name);
        let place = place.ok_or_else(|| rejection(unknown_name("channel", name, known)))?;
        if places.contains(&place) {
            return Err(rejection_of("a channel is listed twice", name));
        }
        places.push(place);
    }
    Ok(places)
}

fn finite(record: Record<'_>, column: &str) -> Parsed<Option<Vec<f64>>> {
    match record.numbers(column)? {
        Some(values) if !values.iter().all(|value| value.is_finite()) => {
            Err(rejection(format!("`{column}` is not finite")))
        }
        values => Ok(values.filter(|values| !values.is_empty())),
    }
}

/// Checks symmetry and positive semidefiniteness on the correlations, so that the channels' units do not matter.
fn covariance(entries: &[f64], channels: usize) -> Parsed<Matrix> {
    let size = [2 * channels, channels].into_iter().find(|size| size * size == entries.len()).ok_or_else(|| {
        let found = entries.len();
        let biases = channels * channels;
        rejection(format!("`covariance` has {found} values, and needs {biases}, or {} with log gains", 4 * biases))
    })?;
    let given = Matrix::from_row_slice(size, size, entries);
    let indefinite = || rejection("`covariance` is not positive semidefinite");
    let std_devs = given.diagonal().map(f64::sqrt);
    let scales = &std_devs * std_devs.transpose();
    let correlations = given.zip_map(&scales, |value, scale| if value == 0.0 { 0.0 } else { value / scale });
    if !correlations.iter().chain(&std_devs).all(|value| value.is_finite()) {
        return Err(indefinite());
    }
    if (&correlations - correlations.transpose()).amax() > ROUNDING {
        return Err(rejection("`covariance` is not symmetric"));
    }
    let mut correlations = 0.5 * (&correlations + correlations.transpose());
    let shortfall =
        if correlations.amax() > 1.0 + ROUNDING { 1.0 } else { -correlations.symmetric_eigenvalues().min() };
    if shortfall > ROUNDING * size as f64 {
        return Err(indefinite());
    }
    correlations += Matrix::identity(size, size) * shortfall.max(0.0);
    Ok(correlations.component_mul(&scales).resize(2 * channels, 2 * channels, 0.0))
}

/// Joins independent parts about different channels into one Gaussian, with the channels in the model's order.
pub fn join(parts: &[SuppliedForecast]) -> SuppliedForecast {
    let mut channels: Vec<usize> = parts.iter().flat_map(|part| part.channels.clone()).collect();
    channels.sort_unstable();
    let count = channels.len();
    let mut mean = Vector::zeros(2 * count);
    let mut covariance = Matrix::zeros(2 * count, 2 * count);
    for part in parts {
        let biases = part.channels.iter().map(|channel| channels.partition_point(|other| other < channel));
        let places: Vec<usize> = biases.clone().chain(biases.map(|place| count + place)).collect();
        for (row, &to_row) in places.iter().enumerate() {
            mean[to_row] = part.mean[row];
            for (column, &to_column) in places.iter().enumerate() {
                covariance[(to_row, to_column)] = part.covariance[(row, column)];
            }
        }
    }
    SuppliedForecast { channels, mean, covariance }
}

/// The predictive Gaussian of a further sample, widened to allow for the small number of samples.
pub fn summarise(samples: &[SuppliedForecast]) -> Parsed<SuppliedForecast> {
    let [first, _, ..] = samples else { return Err(rejection("one sample shows no spread; give at least two")) };
    if samples.iter().any(|sample| sample.channels != first.channels) {
        return Err(rejection("the samples of this device and episode are not all about the same channels"));
    }
    let draws = Matrix::from_columns(&samples.iter().map(|sample| sample.mean.clone()).collect::<Vec<_>>());
    let count = samples.len() as f64;
    let mean = draws.column_mean();
    let centred = draws.map_with_location(|row, _, value| value - mean[row]);
    // (n + 1) / (n − 1) allows for the error of the mean and of the spread.
    let scatter = &centred * centred.transpose() * ((count + 1.0) / (count - 1.0).powi(2));
    // Covariances shrink by n / (n + dimensions). With few samples, some directions would otherwise have no variance.
    let varying = scatter.diagonal().iter().filter(|&&variance| variance > 0.0).count() as f64;
    let covariance = scatter.map_with_location(|row, column, value| match row == column {
        true if row < first.channels.len() => value + PRIOR_STD_DEV * PRIOR_STD_DEV / count,
        true => value,
        false => value * count / (count + varying),
    });
    Ok(SuppliedForecast { channels: first.channels.clone(), mean, covariance })
}
