//! The methods that are compared, and the models that they need of one plant.

use std::ops::RangeInclusive;

use rand::RngExt;
use rayon::prelude::*;

use super::baselines::{ClosestMatch, DriftSource, Dynamics, DynamicsRegression, Fixed};
use super::drifts::Forecast;
use super::papers::{Aforl, BayesForl, Options};
use super::recurrent::{Recurrent, Trained};
use super::rollout::{REFERENCE_NOISE, StateEstimator, drive};
use crate::simulate::loops::Plant;
use crate::train::fit_settings;
use undrift_core::device::Device;
use undrift_core::device::settings::CorrectionMode;
use undrift_core::device::setup::Setup;
use undrift_core::error::{Error, Result};
use undrift_core::forecast::conformal::MvNormal;
use undrift_core::forecast::supplied::SuppliedForecast;
use undrift_core::model::roles::Roles;
use undrift_core::numeric::{Vector, seeded};
use undrift_core::observation::network::settings::BeliefSettings;
use undrift_core::observation::network::{CalibratedNetwork, Method};
use undrift_core::observation::norms::ColumnNorms;
use undrift_engine::pipeline::Pipeline;
use undrift_train::fit::in_memory;

const REFERENCE_DEVICES: u64 = 8;
const REFERENCE_EPISODES: u64 = 30;
/// A step of the recurrent network costs about this many of the others'.
const RECURRENT_COST: usize = 8;

/// How a model is trained.
#[derive(Clone, Copy, PartialEq)]
pub enum Training {
    Default,
    Linear,
    BayesForl,
    Aforl,
    Window(usize),
    RawFeatures,
}

impl Training {
    fn settings(self, usual: &BeliefSettings) -> BeliefSettings {
        let with = |method: Method| BeliefSettings { method, networks: Vec::new(), ..usual.clone() };
        match self {
            Self::Default => with(Method::Auto),
            Self::Linear => with(Method::Linear),
            Self::BayesForl => with(Method::BayesForl),
            Self::Aforl => with(Method::Aforl),
            Self::Window(window) => BeliefSettings { window, ..with(Method::BayesForl) },
            Self::RawFeatures => BeliefSettings { invariant: false, ..with(Method::BayesForl) },
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Contender {
    Fixed(DriftSource),
    ClosestMatch,
    Regression,
    Recurrent,
    BayesForl(Training, Options),
    Aforl,
    /// undrift itself, and whether it is given the scenario's prior. Without that, no drift is ever revealed to it.
    Undrift(Training, bool),
}

impl Contender {
    pub fn training(self) -> Training {
        match self {
            Self::Fixed(_) | Self::Regression | Self::Recurrent => Training::Linear,
            Self::ClosestMatch => Training::BayesForl,
            Self::Aforl => Training::Aforl,
            Self::BayesForl(training, _) | Self::Undrift(training, _) => training,
        }
    }
}

pub struct TrainedMethods {
    setups: Vec<(Training, Setup)>,
    dynamics: Dynamics,
    recurrent: Trained,
}

impl TrainedMethods {
    /// Trains on healthy logs of the same controller, with more exploration noise in some episodes than in others.
    pub fn new<P: Plant>(trainings: &[Training], pipeline: &Pipeline, seed: u64) -> Result<Self> {
        let log = |number: u64| {
            let mut random = seeded(seed ^ number << 32, 5);
            let mut values = Vec::new();
            let noise = REFERENCE_NOISE * random.random::<f64>();
            drive(P::new(&mut random), noise, &mut random, |plant, action| {
                values.extend(plant.state().iter().chain(action));
                plant.state()
            });
            ((number / REFERENCE_EPISODES) as usize, values)
        };
        let logs: Vec<(usize, Vec<f64>)> = (0..REFERENCE_DEVICES * REFERENCE_EPISODES).map(log).collect();
        let [channels, actions] =
            [P::CHANNELS, P::ACTIONS].map(|names| names.iter().map(|&name| name.to_owned()).collect());
        let roles = Roles { episode: Some("episode".to_owned()), channels, actions, ..Roles::default() };
        let train = |&training: &Training| {
            let asked = Pipeline { belief: training.settings(&pipeline.belief), ..Pipeline::default() };
            let model = in_memory(&logs, &roles, &fit_settings(&asked));
            // The papers assume that the process does not change.
            let mut settings = pipeline.device_settings();
            settings.correction.mode = CorrectionMode::Correct;
            settings.correction.closed_loop = Some(true);
            (training, Setup::resolve(&model, &settings))
        };
        let setups: Vec<(Training, Setup)> = trainings.par_iter().with_max_len(1).map(train).collect();
        let norms = &setups[0].1.observation().norms;
        let scaled = |row: &[f64]| {
            row.iter().zip(&norms.mean).zip(&norms.sigma).map(|((value, mean), sigma)| (value - mean) / sigma).collect()
        };
        let episodes: Vec<Vec<Vec<f64>>> =
            logs.iter().map(|(_, values)| values.chunks_exact(norms.mean.len()).map(scaled).collect()).collect();
        let recurrent = Trained::new(&episodes, P::CHANNELS.len(), pipeline.belief.steps / RECURRENT_COST)
            .map_err(|cause| Error::failure(format!("the recurrent network could not be trained: {cause}")))?;
        Ok(Self { dynamics: Dynamics::fit(&episodes, P::CHANNELS.len()), recurrent, setups })
    }

    pub fn norms(&self) -> &ColumnNorms {
        &self.setups[0].1.observation().norms
    }

    pub fn setup(&self, training: Training) -> &Setup {
        &self.setups.iter().find(|(other, _)| *other == training).unwrap_or(&self.setups[0]).1
    }

    pub fn estimator(&self, contender: Contender, seed: u64) -> Result<Box<dyn StateEstimator + '_>> {
        let setup = self.setup(contender.training());
        let random = seeded(seed, 6);
        let nonlinear = || -> Result<&CalibratedNetwork> {
            let found = setup.observation().groups.first().and_then(|group| group.nonlinear.as_ref());
            found.ok_or_else(|| {
                Error::failure("a network could not be trained with these settings. Leave out those under `belief`.")
            })
        };
        Ok(match contender {
            Contender::Fixed(source) => Box::new(Fixed { source, drift: None }),
            Contender::ClosestMatch => {
                Box::new(ClosestMatch { network: &nonlinear()?.network, random, state: Default::default() })
            }
            Contender::Regression => {
                Box::new(DynamicsRegression { dynamics: &self.dynamics, lines: Vec::new(), last: Vec::new() })
            }
            Contender::Recurrent => Box::new(Recurrent { trained: &self.recurrent, state: Default::default() }),
            Contender::BayesForl(_, options) => {
                Box::new(BayesForl { nonlinear: nonlinear()?, options, random, state: None })
            }
            Contender::Aforl => Box::new(Aforl { nonlinear: nonlinear()?, random, state: None }),
            Contender::Undrift(_, is_given_prior) => {
                Box::new(Undrift { setup, device: Device::new(setup, &seed.to_string()), is_given_prior, rows: 0.0 })
            }
        })
    }
}

struct Undrift<'a> {
    setup: &'a Setup,
    device: Device,
    is_given_prior: bool,
    rows: f64,
}

impl StateEstimator for Undrift<'_> {
    fn begin(&mut self, Forecast { gaussian, .. }: &Forecast, _: &Vector) {
        if self.is_given_prior {
            let channels = (0..gaussian.mean.len() / 2).collect();
            let MvNormal { mean, covariance } = gaussian.clone();
            self.device.supply(SuppliedForecast { channels, mean, covariance });
        }
    }

    fn step(&mut self, row: &[f64]) -> Vec<f64> {
        let ColumnNorms { mean, sigma, .. } = &self.setup.observation().norms;
        let mut channels = row[..self.setup.policies.len()].to_vec();
        let row = Vec::from_iter(row.iter().enumerate().map(|(column, value)| value * sigma[column] + mean[column]));
        self.rows += 1.0;
        self.device.push(self.setup, self.rows, &row, true, &mut Vec::new());
        for (channel, value) in self.device.applier().corrected(&row) {
            channels[channel] = (value - mean[channel]) / sigma[channel];
        }
        channels
    }

    fn end(&mut self) -> Vec<RangeInclusive<f64>> {
        let posteriors = self.device.posteriors(self.setup);
        self.device.end_episode(self.setup, &mut Vec::new());
        let sigmas = &self.setup.observation().norms.sigma;
        posteriors.iter().zip(sigmas).map(|(one, sigma)| one.bias.low / sigma..=one.bias.high / sigma).collect()
    }
}
