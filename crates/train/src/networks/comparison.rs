//! Tries the whole estimator on held-out episodes, with and without a network.

use std::sync::OnceLock;

use rayon::prelude::*;
use serde::Serialize;

use super::calibration::{NetworkCalibration, adopt};
use crate::baseline;
use crate::dynamics::{self, CalibratedDynamics};
use crate::families::Family;
use crate::training_set::TrainingSet;
use crate::validate::{self, ChannelErrors};
use undrift_core::decision::baseline::Baseline;
use undrift_core::model::Model;
use undrift_core::model::contents::ChannelCard;
use undrift_core::observation::ObservationModel;
use undrift_core::observation::dynamics::ActionTiming;
use undrift_core::observation::network::{Method, NetworkKind};
use undrift_core::text::short;

/// A network is kept if it leaves at most this share of the error without it. The same rule decides on particles.
const EARNED: f64 = 0.9;
/// Dynamics take a network's place, so they must leave at most this share. But those that explain all but `NEARLY_EXACT`
/// of a step are kept whatever their score, since the linear model owes its own to habits that a closed loop changes.
const EARNED_BY_DYNAMICS: f64 = 0.7;
const NEARLY_EXACT: f64 = 0.1;
/// A network may move healthy values this much more than the linear model does, in sigmas.
const MORE_HARM: f64 = 0.02;
const DRIFTS: [Family; 3] = [Family::Step, Family::Wander, Family::Fresh];

/// What `train` chose for one group of channels.
#[derive(Clone, Default, Serialize)]
pub struct MethodChoice {
    pub channels: Vec<String>,
    /// `linear`, `dynamics`, `bayes_forl` or `aforl`.
    pub method: &'static str,
    pub network: Option<NetworkKind>,
    /// The channels that the dynamics ignore, whose offsets show only at the plant's limits.
    pub blind: Vec<String>,
    /// With dynamics, whether a row's actions cause the `next` step or caused the `previous` one.
    pub action_timing: Option<&'static str>,
    /// The share of a typical step that a pilot of the dynamics did not predict.
    pub unexplained_step: Option<f64>,
    pub why: String,
    /// The error that is left of drift put on held-out episodes, in sigmas, by each method that was tried.
    pub linear_error: Option<f64>,
    pub dynamics_error: Option<f64>,
    pub network_error: Option<f64>,
}

pub struct Comparison<'a> {
    set: &'a TrainingSet<'a>,
    cards: Vec<ChannelCard>,
    kept: &'a [usize],
    held_out: &'a [usize],
    baseline: OnceLock<Baseline>,
    /// The linear model and its scores, fitted to the kept episodes when first needed.
    linear: OnceLock<(ObservationModel, ComparisonScores)>,
}

struct ComparisonScores {
    healthy: ChannelErrors,
    /// For each of `DRIFTS`.
    errors: Vec<ChannelErrors>,
}

fn root_mean_square(errors: &[f64], channels: &[usize]) -> f64 {
    (channels.iter().map(|&channel| errors[channel].powi(2)).sum::<f64>() / channels.len() as f64).sqrt()
}

impl ComparisonScores {
    /// The geometric mean over the families.
    fn error(&self, channels: &[usize]) -> f64 {
        let logs = self.errors.iter().map(|errors| root_mean_square(errors, channels).max(1e-3).ln());
        (logs.sum::<f64>() / self.errors.len() as f64).exp()
    }
}

impl<'a> Comparison<'a> {
    pub fn new(set: &'a TrainingSet<'a>, cards: Vec<ChannelCard>, kept: &'a [usize], held_out: &'a [usize]) -> Self {
        Self { set, cards, kept, held_out, baseline: OnceLock::new(), linear: OnceLock::new() }
    }

    fn model(&self, observation: ObservationModel) -> Model {
        let baseline = self.baseline.get_or_init(|| baseline::fit(self.set, self.kept));
        Model::unsaved(self.set.contents(self.cards.clone(), observation, baseline.clone()))
    }

    fn score(&self, observation: &ObservationModel) -> ComparisonScores {
        let Self { set, held_out, .. } = *self;
        let model = self.model(observation.clone());
        let setup = validate::unguarded(&model);
        let (healthy, errors) = rayon::join(
            || validate::healthy(set, &model, held_out),
            || DRIFTS.par_iter().map(|&family| validate::run(set, &setup, held_out, family)).collect(),
        );
        ComparisonScores { healthy, errors }
    }

    /// Particles are tried on drift that is redrawn in each episode, where no history says which mode is right.
    fn needs_particles(&self, observation: &ObservationModel, group: usize) -> bool {
        let error = |has_several_modes: bool| {
            let mut observation = observation.clone();
            if let Some(nonlinear) = &mut observation.groups[group].nonlinear {
                nonlinear.has_several_modes = has_several_modes;
            }
            let setup = validate::unguarded(&self.model(observation));
            let errors = validate::run(self.set, &setup, self.held_out, Family::Fresh);
            root_mean_square(&errors, setup.observation().groups[group].channels())
        };
        let (with, without) = rayon::join(|| error(true), || error(false));
        with < EARNED * without
    }

    /// The linear model of the kept episodes, and its scores.
    fn linear(&self) -> &(ObservationModel, ComparisonScores) {
        self.linear.get_or_init(|| {
            let observation = self.set.observation(self.kept);
            let scores = self.score(&observation);
            (observation, scores)
        })
    }

    /// Tries the dynamics of the model's sole group. Returns their errors on healthy rows, or why they are not kept.
    pub fn try_dynamics(
        &self,
        measured: &CalibratedDynamics,
        method: Method,
        choice: &mut MethodChoice,
    ) -> Result<ChannelErrors, String> {
        let (linear, before) = self.linear();
        let mut observation = linear.clone();
        dynamics::adopt(&mut observation, &measured.for_validation());
        let after = self.score(&observation);
        let channels = linear.groups[0].channels();
        let [without, with] = [before, &after].map(|scores| scores.error(channels));
        let [harm_before, harm] = [before, &after].map(|scores| root_mean_square(&scores.healthy, channels));
        (choice.linear_error, choice.dynamics_error) = (Some(without), Some(with));
        let compared = format!(
            "of drift put on held-out episodes, it leaves {} sigma with the dynamics, and {} without",
            short(with),
            short(without)
        );
        choice.unexplained_step = Some(measured.unexplained);
        let is_exact = measured.unexplained < NEARLY_EXACT;
        if method == Method::Auto
            && (!is_exact && with > EARNED_BY_DYNAMICS * without || harm > harm_before + MORE_HARM)
        {
            return Err(format!("the dynamics do not earn their cost: {compared}"));
        }
        choice.why = match method {
            Method::Auto if is_exact => format!("they predict each step almost exactly; {compared}"),
            Method::Auto => compared,
            _ => format!("it was asked for; {compared}"),
        };
        choice.method = "dynamics";
        choice.action_timing = Some(if measured.dynamics.timing == ActionTiming::Next { "next" } else { "previous" });
        choice.blind = measured.dynamics.blind().iter().map(|&place| choice.channels[place].clone()).collect();
        Ok(after.healthy)
    }

    /// The best candidate and its errors on healthy rows, or why none is kept. Records the comparison in `choice`.
    pub fn select(
        &self,
        group: usize,
        candidates: Vec<NetworkCalibration>,
        method: Method,
        choice: &mut MethodChoice,
    ) -> Result<(NetworkCalibration, ChannelErrors), String> {
        let (linear, before) = self.linear();
        let channels = linear.groups[group].channels();
        let with = |measured: &NetworkCalibration| {
            let mut observation = linear.clone();
            adopt(&mut observation, group, measured);
            observation
        };
        let scored = |mut measured: NetworkCalibration| {
            if method == Method::Auto {
                measured.nonlinear.has_several_modes = self.needs_particles(&with(&measured), group);
            }
            (self.score(&with(&measured)), measured)
        };
        let best =
            candidates.into_iter().map(scored).min_by(|a, b| a.0.error(channels).total_cmp(&b.0.error(channels)));
        let (after, measured) = best.ok_or("no network was trained")?;
        let [without, with] = [before, &after].map(|scores| scores.error(channels));
        let [harm_before, harm] = [before, &after].map(|scores| root_mean_square(&scores.healthy, channels));
        (choice.linear_error, choice.network_error) = (Some(without), Some(with));
        let kind = measured.nonlinear.network.density.kind();
        let compared = format!(
            "of drift put on held-out episodes, it leaves {} sigma with the {}, and {} without",
            short(with),
            kind.name(),
            short(without)
        );
        if method == Method::Auto && with > EARNED * without {
            return Err(format!("a network does not earn its cost: {compared}"));
        }
        if method == Method::Auto && harm > harm_before + MORE_HARM {
            return Err(format!("the {} moved healthy held-out values by {} sigma", kind.name(), short(harm)));
        }
        (choice.method, choice.network) = (measured.nonlinear.name(), Some(kind));
        let search = if measured.nonlinear.has_several_modes {
            "particles run while there is doubt"
        } else {
            "it needs no particles"
        };
        choice.why = if method == Method::Auto {
            format!("{compared}; {search}")
        } else {
            format!("it was asked for; {compared}")
        };
        Ok((measured, after.healthy))
    }
}
