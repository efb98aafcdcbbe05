//! The update against closed forms and brute force, and the filter on data drawn from its model.

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use rand_distr::{ChiSquared, StandardNormal};

use super::filter::{Boundary, Filter};
use super::forecasting::EpisodePrior;
use super::gaussian::Gaussian;
use super::hypothesis::{BIAS, Hypothesis, LOG_GAIN, entry};
use super::marginal::{Marginal, MarginalComponent};
use super::measurement::Measurement;
use super::segment::{ReadoutTime, SegmentInput};
use super::solve::{Jacobian, solve};
use super::update::{Candidates, Update};
use crate::calibration::{Drift, FRESH_SIZE};
use crate::forecast::prior::GroupPrior;
use crate::forecast::settings::FleetSettings;
use crate::forecast::transitions::TransitionStats;
use crate::numeric::kernels::Whitener;
use crate::numeric::{Matrix, Vector};
use crate::observation::discrepancy::Discrepancy;
use crate::observation::features::{FeatureLayout, LEVEL, LOG_ROUGH};
use crate::observation::norms::ColumnNorms;
use crate::observation::residual::ResidualModel;
use crate::observation::summary::SummaryStats;
use crate::observation::{Group, Stage};

fn normal(random: &mut ChaCha8Rng) -> f64 {
    random.sample(StandardNormal)
}

fn random_matrix(rows: usize, columns: usize, random: &mut ChaCha8Rng) -> Matrix {
    Matrix::from_fn(rows, columns, |_, _| normal(random))
}

fn residual_model(weights: Matrix, centres: Matrix, degrees_of_freedom: f64) -> ResidualModel {
    let log_mode_shares = vec![-(centres.ncols() as f64).ln(); centres.ncols()];
    ResidualModel {
        weights,
        centres,
        log_mode_shares,
        half_log_det: 0.0,
        degrees_of_freedom,
        prior_weight: 1.0,
        remembers: false,
        began_late: false,
    }
}

#[test]
fn with_gaussian_noise_the_solution_is_the_textbook_one() {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    // Few unknowns take the reduced path, and many the direct one. One mode is a Kalman update.
    for (rows, unknowns, modes) in [(8, 2, 1), (8, 3, 3), (4, 9, 1), (6, 6, 4), (32, 40, 2)] {
        let root = random_matrix(unknowns + 1, unknowns + 1, &mut random);
        let prior = &root * root.transpose() / unknowns as f64;
        let jacobian =
            Jacobian { columns: random_matrix(rows, unknowns, &mut random), places: (1..=unknowns).collect() };
        let model = residual_model(Matrix::zeros(0, 0), 0.4 * random_matrix(rows, modes, &mut random), 1e9);
        let residual = Vector::from_fn(rows, |_, _| normal(&mut random));
        let solved = solve(&model, residual.as_slice(), &jacobian, &prior, 1.0);

        let whole_jacobian = jacobian.columns.clone().insert_column(0, 0.0);
        let spread = &whole_jacobian * &prior * whole_jacobian.transpose() + Matrix::identity(rows, rows);
        let precision = spread.clone().try_inverse().unwrap();
        let gain = &prior * whole_jacobian.transpose() * &precision;
        let errors: Vec<Vector> = model.centres.column_iter().map(|centre| &residual - centre).collect();
        let densities: Vec<f64> =
            errors.iter().map(|error| (-0.5 * error.dot(&(&precision * error))).exp() / modes as f64).collect();
        let total: f64 = densities.iter().sum();
        let mean: Vector =
            errors.iter().zip(&densities).map(|(error, density)| -&gain * error * (density / total)).sum();
        let apart = errors.iter().map(|error| -&gain * error - &mean);
        let between: Matrix =
            apart.zip(&densities).map(|(apart, density)| &apart * apart.transpose() * (density / total)).sum();
        let expected = &prior - &gain * &whole_jacobian * &prior + between;

        let mut covariance = prior.clone();
        solved.add_covariance_change(1.0, &mut covariance);
        assert!((solved.log_evidence - (total.ln() - 0.5 * spread.determinant().ln())).abs() < 1e-4);
        assert!((&solved.mean - mean).amax() < 1e-6);
        assert!((covariance - &expected).amax() < 1e-3);
        assert!((prior[(1, 1)] + solved.variance_change(1) - expected[(1, 1)]).abs() < 1e-3);
    }
}

#[test]
fn an_outlier_has_the_student_t_density() {
    let freedom = 4.0;
    let residual = [3.0, -5.0, 2.0, 0.5];
    let none = Jacobian { columns: Matrix::zeros(4, 0), places: Vec::new() };
    let model = residual_model(Matrix::zeros(0, 0), Matrix::zeros(4, 1), freedom);
    let solved = solve(&model, &residual, &none, &Matrix::zeros(0, 0), 1.0);
    // Γ(4) / Γ(2) / (ν/2)² × (1 + χ²/ν)^−4; the Gaussian's 2π is left out everywhere.
    let expected = (6.0f64 / 4.0 * (1.0 + 38.25 / freedom).powi(-4)).ln();
    assert!((solved.log_evidence - expected).abs() < 1e-9);
}

/// A machine whose channels' true levels and log roughness are jointly Student-t.
struct World {
    group: Group,
    norms: ColumnNorms,
    root: Matrix,
    freedom: f64,
}

impl World {
    fn new(channels: usize, freedom: f64) -> Self {
        let layout = FeatureLayout { channels, columns: channels };
        let within = |a: usize, b: usize| if a == b { 1.0 } else { 0.7 * f64::from(a / channels == b / channels) };
        let scatter =
            Matrix::from_fn(2 * channels, 2 * channels, |a, b| within(a, b) * if a < channels { 0.09 } else { 0.01 });
        let whitener = Whitener::new(scatter.clone());
        let target = |row: usize| layout.feature(row % channels, if row < channels { LEVEL } else { LOG_ROUGH });
        let weights = &whitener.inverse_root
            * Matrix::from_fn(2 * channels, layout.size(), |row, feature| f64::from(feature == target(row)));
        let model = residual_model(weights, Matrix::zeros(2 * channels, 1), freedom);
        let relations = vec![ResidualModel { half_log_det: whitener.half_log_det, ..model }];
        let tiny = vec![Drift { bias: 1e-3, log_gain: 1e-3 }; channels];
        let none = Vector::zeros(layout.size());
        let stage = Stage { share: 1.0, models: relations, usual: none.clone(), spread: none, transient: tiny.clone() };
        let discrepancy = Discrepancy {
            precision: 1e8 * Matrix::identity(2 * channels, 2 * channels),
            one_episode: tiny,
            bar: 2.5,
            together: vec![Drift::NONE; channels],
        };
        let hint = Matrix::zeros(channels, layout.features());
        let group = Group {
            columns: (0..channels).collect(),
            layout,
            free_gain: vec![true; channels],
            shares_gain: false,
            nonlinear: None,
            dynamics: None,
            tuning: Default::default(),
            hint,
            openings: vec![stage],
            windows: Vec::new(),
            discrepancy,
            unpadded: 1.0,
            jumps: Vec::new(),
        };
        let norms = ColumnNorms {
            rough_floor: vec![1e-12; channels],
            spread_floor: vec![1.0; channels],
            ..ColumnNorms::default()
        };
        Self { group, norms, root: scatter.cholesky().unwrap().unpack(), freedom }
    }

    fn observe(&self, drifts: &[Drift], random: &mut ChaCha8Rng) -> Vec<SummaryStats> {
        let scale = (self.freedom / random.sample(ChiSquared::new(self.freedom).unwrap())).sqrt();
        let truth = &self.root * Vector::from_fn(2 * drifts.len(), |_, _| scale * normal(random));
        let summary = |(channel, drift): (usize, &Drift)| SummaryStats {
            present: true,
            level: drift.log_gain.exp() * truth[channel] + drift.bias,
            rough: Some((truth[drifts.len() + channel] + drift.log_gain).exp()),
            ..SummaryStats::default()
        };
        drifts.iter().enumerate().map(summary).collect()
    }
}

#[test]
fn the_posterior_of_a_bias_and_a_gain_matches_a_grid() {
    let world = World::new(3, 1e6);
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let size = Drift { bias: 1.5, log_gain: 0.3 };
    for truth in [Drift::NONE, Drift { bias: 1.2, log_gain: 0.4 }, Drift { bias: -3.0, log_gain: -0.7 }] {
        let summaries = world.observe(&[Drift::NONE, truth, Drift::NONE], &mut random);
        let mut hypothesis = Hypothesis::healthy(3);
        hypothesis.add_process_noise(&world.group, 1, BIAS, size);
        let seen = Measurement::new(&world.group, &world.group.openings[0], &world.norms, &summaries, &[0.0; 3]);
        let update = Update::new(&hypothesis.state, &seen, &Candidates::All, &world.group.tuning);

        // prior × density of the true summary × the Jacobian, with no linearising.
        let precision = (&world.root * world.root.transpose()).try_inverse().unwrap();
        let step = 0.01;
        let mut sums = [0.0; 5];
        for (bias, log_gain) in
            (-500..500).flat_map(|a| (-150..150).map(move |b| (step * f64::from(a), step * f64::from(b))))
        {
            let mut summary =
                Vector::from_fn(
                    6,
                    |k, _| if k < 3 { summaries[k].level } else { summaries[k - 3].rough.unwrap().ln() },
                );
            (summary[1], summary[4]) = ((summary[1] - bias) * (-log_gain).exp(), summary[4] - log_gain);
            let energy =
                summary.dot(&(&precision * &summary)) + (bias / size.bias).powi(2) + (log_gain / size.log_gain).powi(2);
            let mass =
                (-0.5 * energy - log_gain).exp() * step * step / (std::f64::consts::TAU * size.bias * size.log_gain);
            sums.iter_mut()
                .zip([1.0, bias, bias * bias, log_gain, log_gain * log_gain])
                .for_each(|(sum, value)| *sum += mass * value);
        }
        assert!((update.log_evidence - (sums[0] / world.root.determinant()).ln()).abs() < 0.15, "{truth:?}");
        for (slot, at) in [(BIAS, 1), (LOG_GAIN, 3)] {
            let mean = sums[at] / sums[0];
            let std_dev = (sums[at + 1] / sums[0] - mean * mean).sqrt();
            assert!((update.mean[entry(1, slot)] - mean).abs() < 0.2 * std_dev, "{truth:?}");
            let found = update.variance(&hypothesis.state, entry(1, slot)).sqrt();
            assert!((found / std_dev - 1.0).abs() < 0.2, "{truth:?}");
        }
    }
}

#[test]
fn intervals_are_calibrated_on_data_drawn_from_the_model() {
    let world = World::new(4, 14.0);
    let mut random = ChaCha8Rng::seed_from_u64(2);
    let prior = GroupPrior::new(TransitionStats::none(4), Default::default(), 4);
    let settings = FleetSettings::default();
    let mut held = [[0.0; 2]; 2];
    let mut trials = 0.0;
    for _ in 0..60 {
        let mut filter = Filter::new(4, false);
        for episode in 0..25 {
            let mut draw = || Drift {
                bias: FRESH_SIZE.bias * normal(&mut random),
                log_gain: FRESH_SIZE.log_gain * normal(&mut random),
            };
            let drifts = [draw(), draw(), draw(), draw()];
            let summaries = world.observe(&drifts, &mut random);
            filter.take_stats();
            let episode_prior = EpisodePrior { prior: &prior, settings: &settings, gap: 1.0, supplied: None };
            filter.predict(&world.group, Boundary::Episode(episode_prior));
            let stage = &world.group.openings[0];
            let norms = &world.norms;
            let segment = SegmentInput {
                stage,
                norms,
                summaries: &summaries,
                network: None,
                dynamics: None,
                time: ReadoutTime::default(),
            };
            let marginals = filter.update(&world.group, &segment, true).marginals;
            // The filter needs the first episodes to learn that this device's sensors change every time.
            if episode < 5 {
                continue;
            }
            let picks: [fn(Drift) -> f64; 2] = [|drift| drift.bias, |drift| drift.log_gain];
            for (marginal, drift) in marginals.iter().zip(drifts) {
                trials += 1.0;
                for (held, level) in held.iter_mut().zip([0.5, 0.9]) {
                    for (held, pick) in held.iter_mut().zip(picks) {
                        let interval = marginal.interval(level, pick);
                        *held += f64::from((interval.low..=interval.high).contains(&pick(drift)));
                    }
                }
            }
        }
    }
    for (held, level) in held.into_iter().zip([0.5, 0.9]) {
        let coverage = held.map(|count| count / trials);
        assert!(coverage.iter().all(|share| (share - level).abs() < 0.04), "{level}: {coverage:?}");
    }
}

#[test]
fn a_mixture_has_the_interval_and_the_moments_of_its_samples() {
    let mut random = ChaCha8Rng::seed_from_u64(3);
    let drift = |bias: f64| Drift { bias, log_gain: 0.0 };
    let slope = Default::default();
    let component = |weight, mean, std_dev| MarginalComponent { weight, significance: 1.0, mean, std_dev, slope };
    let parts = vec![component(0.5, drift(2.0), drift(0.3)), component(0.2, drift(-1.0), drift(1.0))];
    let marginal = Marginal { parts, unseen: drift(0.05), ..Marginal::ignorant() };
    let draw = |_| match random.random_range(0..10) {
        0..5 => 2.0 + 0.3 * normal(&mut random),
        5..7 => -1.0 + normal(&mut random),
        _ => 0.05 * normal(&mut random),
    };
    let mut samples: Vec<f64> = (0..200_000).map(draw).collect();
    samples.sort_by(f64::total_cmp);
    let interval = marginal.interval(0.9, |drift| drift.bias);
    let samples = Vector::from_vec(samples);
    assert!((interval.low - samples[10_000]).abs() < 0.03 && (interval.high - samples[190_000]).abs() < 0.01);
    assert!((interval.mean - samples.mean()).abs() < 0.01);
    assert!((marginal.std_dev().bias - samples.variance().sqrt()).abs() < 0.01);
    let beyond = samples.iter().filter(|value| value.abs() > 0.5).count() as f64 / 2e5;
    assert!((marginal.beyond(&Default::default(), 0.5) - beyond).abs() < 0.005);
}

#[test]
fn mixing_entries_is_the_linear_map_that_it_stands_for() {
    let mut random = ChaCha8Rng::seed_from_u64(4);
    let root = random_matrix(3, 3, &mut random);
    let mut state = Gaussian { mean: vec![0.0; 6], free: vec![1, 2, 5], covariance: &root * root.transpose() };
    state.augment([3]);
    let before = state.covariance.clone();
    state.mix_covariance(2, 0.5, &[(5, -2.0), (1, 0.25), (0, 9.0)]);
    let mut map = Matrix::identity(4, 4);
    map.row_mut(1).copy_from_slice(&[0.25, 0.5, 0.0, -2.0]);
    assert!((state.covariance - &map * before * map.transpose()).amax() < 1e-12);
}
