//! A fleet whose sensors follow a known vector autoregression, and how well a run forecasts it.

use nalgebra::{DMatrix, DVector};

use super::{CHANNELS, Folder, Log, ROWS, normal, rms, seeded};

/// How a common factor moves each channel's bias.
const LOADINGS: [f64; 4] = [0.3, -0.3, 0.25, 0.3];
/// Each channel's reference mean, near enough.
const MEANS: [f64; 4] = [50.0, 10.0, -20.0, 0.0];

pub struct Wandering {
    pub healthy: Log,
    pub observed: Log,
    pub episodes: usize,
    /// By device and episode: each channel's gain and offset.
    calibrations: Vec<[(f64, f64); 4]>,
}

/// One episode's conformal set.
pub struct Set {
    pub episode: usize,
    pub holds_truth: bool,
    /// The share of the channels whose interval holds the true bias.
    pub intervals_hold: f64,
    pub size: f64,
    pub log_likelihood: f64,
}

impl Wandering {
    /// `scale` multiplies the steps of an episode.
    pub fn new(devices: usize, episodes: usize, seed: u64, scale: impl Fn(usize) -> f64) -> Self {
        let (healthy, mut random, mut calibrations) =
            (Log::healthy(devices, episodes, seed), seeded(seed + 1), Vec::new());
        for _ in 0..devices {
            let (mut bias, mut log_gain) = ([0.0; 4], [0.0; 4]);
            for step in 0..episodes + 30 {
                let (size, common, last) = (scale(step.saturating_sub(30)), normal(&mut random), bias);
                for channel in 0..4 {
                    let step = LOADINGS[channel] * common + 0.1 * normal(&mut random);
                    bias[channel] = 0.75 * last[channel] + 0.2 * last[(channel + 1) % 4] + size * step;
                    log_gain[channel] = 0.9 * log_gain[channel] + size * 0.03 * normal(&mut random);
                }
                let of = |channel: usize| {
                    (log_gain[channel].exp(), bias[channel] - log_gain[channel].exp_m1() * MEANS[channel])
                };
                calibrations.extend((step >= 30).then(|| std::array::from_fn(of)));
            }
        }
        let drifted = |log: Log, (channel, name): (usize, &&str)| {
            log.edited(name, 0..healthy.len(), |row, value| {
                let (gain, offset): (f64, f64) = (&calibrations[row / ROWS] as &[_; 4])[channel];
                gain * value + offset
            })
        };
        let observed = CHANNELS.iter().enumerate().fold(healthy.clone(), drifted);
        Self { healthy, observed, episodes, calibrations }
    }

    /// Reveals each episode's calibration at its last row.
    pub fn anchors(&self) -> String {
        let line = |(at, channel): (usize, usize)| {
            let (row, (gain, offset)) = ((at + 1) * ROWS - 1, self.calibrations[at][channel]);
            format!(
                "{},{},{},measured,{gain},{offset},0.002\n",
                self.healthy.devices[row],
                CHANNELS[channel],
                self.healthy.time(row)
            )
        };
        let lines = (0..self.calibrations.len()).flat_map(|at| (0..4).map(move |channel| (at, channel))).map(line);
        "device,channel,time,kind,gain,offset,uncertainty\n".to_owned() + &lines.collect::<String>()
    }

    /// Each episode's true biases and then log gains, at the model's own means.
    fn truths(&self) -> Vec<DVector<f64>> {
        let reference = Log::reference();
        let means = CHANNELS.map(|name| reference.column(name).iter().sum::<f64>() / reference.len() as f64);
        let of = |all: &[(f64, f64); 4]| {
            DVector::from_fn(8, |k, _| if k < 4 { (all[k].0 - 1.0) * means[k] + all[k].1 } else { all[k - 4].0.ln() })
        };
        self.calibrations.iter().map(of).collect()
    }

    /// Runs, and holds the truth against each bounded set.
    pub fn sets(&self, folder: &Folder, flags: &str) -> Vec<Set> {
        folder.write("anchors.csv", self.anchors());
        folder.run(&self.observed, &format!("--set output.covariance=true {flags}"));
        let (table, ends) = (
            folder.table("episodes"),
            CHANNELS.map(|name| ["conformal_lo", "conformal_hi"].map(|end| folder.posteriors(name).floats(end))),
        );
        let (means, covariances, radii) =
            (table.lists("forecast_mean"), table.lists("forecast_covariance"), table.floats("conformal_radius"));
        let set = |(at, truth): (usize, &DVector<f64>)| {
            let (distance, log_volume) = distance(
                &(truth - DVector::from_vec(means[at].clone())),
                &DMatrix::from_vec(8, 8, covariances[at].clone()),
            );
            radii[at].is_finite().then(|| Set {
                episode: at % self.episodes,
                holds_truth: distance <= radii[at],
                intervals_hold: (0..4).filter(|&k| (ends[k][0][at]..=ends[k][1][at]).contains(&truth[k])).count()
                    as f64
                    / 4.0,
                size: radii[at] * (log_volume / 8.0).exp(),
                log_likelihood: -0.5 * distance * distance - log_volume - 4.0 * std::f64::consts::TAU.ln(),
            })
        };
        self.truths().iter().enumerate().filter_map(set).collect()
    }

    /// The size of the ellipsoid that holds 90% of all the truths, which needs no forecast.
    pub fn size_without_forecast(&self) -> f64 {
        let truths = self.truths();
        let covariance =
            truths.iter().map(|truth| truth * truth.transpose()).sum::<DMatrix<f64>>() / truths.len() as f64;
        let mut distances: Vec<f64> = truths.iter().map(|truth| distance(truth, &covariance).0).collect();
        distances.sort_by(f64::total_cmp);
        distances[distances.len() * 9 / 10] * (distance(&truths[0], &covariance).1 / 8.0).exp()
    }

    /// Of the last run, over each episode's first ten rows.
    pub fn early_error(&self, folder: &Folder) -> f64 {
        let early =
            |values: &[f64]| values.chunks(ROWS).flat_map(|episode| episode[..10].to_vec()).collect::<Vec<f64>>();
        let table = folder.table("corrected");
        rms(
            &CHANNELS.map(|name| early(&table.floats(name))).concat(),
            &CHANNELS.map(|name| early(self.healthy.column(name))).concat(),
        )
    }
}

/// Mahalanobis's, and half the log determinant.
fn distance(apart: &DVector<f64>, covariance: &DMatrix<f64>) -> (f64, f64) {
    let root = covariance.clone().cholesky().unwrap();
    (apart.dot(&root.solve(apart)).sqrt(), 0.5 * root.ln_determinant())
}

pub fn mean<'a>(sets: impl IntoIterator<Item = &'a Set>, of: impl Fn(&Set) -> f64) -> f64 {
    let values: Vec<f64> = sets.into_iter().map(of).collect();
    values.iter().sum::<f64>() / values.len() as f64
}

pub fn coverage<'a>(sets: impl IntoIterator<Item = &'a Set>) -> f64 {
    mean(sets, |set| f64::from(set.holds_truth))
}
