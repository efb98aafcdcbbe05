//! Feeds the open segment's rows to the likelihood of the plant's dynamics, where the model has one.

use serde::{Deserialize, Serialize};

use crate::calibration::Drift;
use crate::device::applied::Applied;
use crate::device::setup::Setup;
use crate::estimate::drift_likelihood::DriftLikelihood;
use crate::estimate::dynamics::DynamicsLikelihood;
use crate::estimate::dynamics::fit::StepFit;
use crate::estimate::dynamics::search::{OffsetSearch, SearchContext};
use crate::estimate::filter::Filter;
use crate::estimate::marginal::Marginal;
use crate::observation::Group;
use crate::observation::dynamics::Dynamics;
use crate::observation::dynamics::region::Stay;
use crate::observation::norms::ByColumn;
use crate::observation::screen::{Screen, WILDEST};

/// The share by which one new place moves the share of those in which the dynamics fail.
const FAILURE_RATE: f64 = 0.04;
/// After this many steps, it is known whether the other channels have drifted, so the particles are drawn again.
const TELLING_STEPS: f64 = 6.0;

/// The model and the filter, as they stand at one row.
#[derive(Clone, Copy)]
pub struct DynamicsContext<'a> {
    pub setup: &'a Setup,
    pub group: &'a Group,
    pub dynamics: &'a Dynamics,
    pub filter: &'a Filter,
    /// By the model's channels.
    pub marginals: &'a [Option<Marginal>],
    pub screen: &'a Screen,
}

impl DynamicsContext<'_> {
    fn expected(&self, place: usize) -> Drift {
        self.marginals[self.group.columns[place]].as_ref().map_or(Drift::NONE, Marginal::mean)
    }

    /// Whether the user vouches that the blind channels' departures are drift.
    fn presumes(&self) -> bool {
        self.dynamics.blind().iter().all(|&place| self.setup.policies[self.group.columns[place]].presumes)
    }

    fn search<T>(&self, work: impl FnOnce(&SearchContext<'_>) -> T) -> Option<T> {
        let region = self.dynamics.region.as_ref()?;
        Some(work(&SearchContext {
            region,
            tuning: self.setup.tuning(),
            is_closed_loop: self.setup.is_closed_loop,
            presumes: self.presumes(),
            gains: region.channels.iter().map(|&place| self.expected(place).log_gain.exp()).collect(),
        }))
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct DynamicsState {
    /// As of the last update; `None` if the dynamics give none.
    pub likelihood: Option<Box<DynamicsLikelihood>>,
    /// The next row is an episode's first.
    pub awaits_start: bool,
    /// Both the fit and the filter have found that an actuator has clearly changed.
    pub has_changed_actuators: bool,
    /// The number of rows since a step last failed or was missing.
    pub steps_held: usize,
    /// `None` between segments.
    fit: Option<StepFit>,
    search: OffsetSearch,
    /// The group's last row, in sigmas; empty unless it had all channels and is of this segment.
    last: Vec<f64>,
    stay: Stay,
    /// The moving share of new places in which the dynamics failed.
    failing: f64,
    /// The mean squared whitened error of the segment's steps, for each channel, and the same for the last segment.
    misfit: f64,
    last_misfit: f64,
    rows_since_update: usize,
    has_telling_steps: bool,
}

impl DynamicsState {
    pub fn new(setup: &Setup, seed: u64) -> Option<Box<Self>> {
        let search = OffsetSearch::new(seed ^ setup.particles.seed);
        setup.observation().dynamics().map(|_| Box::new(Self { search, ..Self::default() }))
    }

    /// Whether the dynamics fail in many places, or fit badly where they hold. Limits and drift do neither.
    pub fn is_changed(&self, setup: &Setup) -> bool {
        self.failing > setup.tuning().most_failing || self.misfit > setup.tuning().most_step_misfit
    }

    /// Whether it is known where the plant is along a blind channel: it has been blocked, or its path fits the region in
    /// one place, or it `was_located` and has not strayed since. A machine that had really gone elsewhere would hardly
    /// retrace the region's shape.
    pub fn has_located(&self, place: usize, was_located: bool) -> bool {
        let OffsetSearch { places, pinned, strays, .. } = &self.search;
        !strays && (was_located || places.has_contact() || pinned.contains(&place))
    }

    /// The biases of the blind channels that the policy is to be shown; empty in open loop.
    pub fn committed(&self) -> &[f64] {
        &self.search.committed
    }

    /// Takes the filter's probability that the actuators have changed.
    pub fn judge_actuators(&mut self, p_changed: f64) {
        let is_clear = self.fit.as_ref().is_some_and(StepFit::suggests_changed_actuator);
        self.has_changed_actuators = p_changed > 0.5 && (is_clear || self.has_changed_actuators);
    }

    pub fn forget_prior(&mut self) {
        self.search.forget_prior();
    }

    pub fn finish(&mut self, context: DynamicsContext<'_>) {
        context.search(|context| self.search.finish(context));
        self.search.committed.clear();
        self.last.clear();
        self.awaits_start = false;
        self.has_telling_steps = false;
        (self.fit, self.likelihood, self.last_misfit) = (None, None, self.misfit);
    }

    /// Takes a row that `is_regular` if it follows the last at the reference's pace, and that was shown with `applied`.
    /// Returns whether an update is due.
    pub fn push(&mut self, context: DynamicsContext<'_>, row: &[f64], is_regular: bool, applied: &[Applied]) -> bool {
        let DynamicsContext { setup, group, dynamics, screen, .. } = context;
        let is_changed = self.is_changed(setup);
        let begins_episode = std::mem::take(&mut self.awaits_start);
        let norms = &setup.observation().norms;
        let scaled = |&column: &usize| (row[column] - norms.mean[column]) / norms.sigma[column];
        let row: ByColumn = group.columns.iter().map(scaled).collect();
        let is_usable = |values: &[f64]| values.iter().all(|value| value.abs() < WILDEST);
        let channels = &row[..dynamics.channels()];
        // A collision looks like a spike in a speed, but never in a position.
        let is_kept = |&place: &usize| screen.value[group.columns[place]] == screen.reading[group.columns[place]];
        let is_whole = is_usable(channels) && dynamics.blind().iter().all(is_kept);
        let actions = dynamics.actuators.iter().map(|actuator| actuator.place);
        let step = (is_regular && !self.last.is_empty())
            .then(|| dynamics.timing.step(&self.last, &row, channels.len(), actions))
            .filter(|step| dynamics.steps.axes.iter().all(|axis| is_usable(&[step[axis.column]])));
        row[..if is_whole { row.len() } else { 0 }].clone_into(&mut self.last);
        let fit = self.fit.get_or_insert_with(|| {
            let expected = Vec::from_iter((0..channels.len()).map(|place| context.expected(place)));
            let marginals = dynamics.blind().iter().flat_map(|&place| &context.marginals[group.columns[place]]);
            self.search.p_drift = marginals.map(Marginal::p_drift).fold(0.0, f64::max);
            StepFit::new(dynamics, &expected, &group.free_gain, self.has_changed_actuators)
        });
        let steps_held = std::mem::take(&mut self.steps_held);
        if !is_whole {
            return false;
        }

        let position: ByColumn = dynamics.blind().iter().map(|&place| channels[place]).collect();
        let is_new =
            self.stay.moves(if position.is_empty() { channels } else { &position }, setup.tuning().place_length);
        let mut blocked = None;
        if let Some(step) = step {
            let holds = fit.take(dynamics, &step, is_new);
            self.steps_held = if holds { steps_held + 1 } else { 0 };
            if is_new {
                self.failing += FAILURE_RATE * (f64::from(!holds) - self.failing);
            }
            if !holds && !is_changed {
                blocked = fit.plant(dynamics).blocked_direction(&step);
            }
        }
        self.rows_since_update += 1;
        let mut is_due = setup.is_closed_loop && self.rows_since_update as f64 >= setup.tuning().update_rows
            || is_changed != self.is_changed(setup);
        let Some(region) = &dynamics.region else { return is_due };

        let search = &mut self.search;
        if begins_episode {
            search.places.start = Some(position.to_vec());
            search.forget_prior();
        }
        search.places.visit(region, &position);
        let is_contact = blocked.is_some_and(|direction| search.places.contact(region, &position, direction));
        // A policy that is held up needs a new estimate at once.
        if setup.is_closed_loop && !is_changed {
            let shown = |&place: &usize| applied[group.columns[place]].to(channels[place]);
            let shown = ByColumn::from_iter(region.channels.iter().map(shown));
            is_due |= is_contact | search.watch_stay(region, &position, &shown, context.presumes());
        }
        is_due
    }

    /// Renews the likelihood.
    pub fn update(&mut self, context: DynamicsContext<'_>) {
        let DynamicsContext { setup, group, dynamics, filter, .. } = context;
        self.rows_since_update = 0;
        self.likelihood = None;
        let Some(fit) = &mut self.fit else { return };
        let equations = fit.equations(dynamics);
        let channels = dynamics.channels() as f64;
        self.misfit = equations.mean_square(dynamics.usual_misfit.max(self.last_misfit * channels)) / channels;
        // In open loop, the summary statistics serve where the dynamics have nothing to say.
        if self.is_changed(setup) || equations.steps == 0.0 && !setup.is_closed_loop {
            self.search.committed.clear();
            return;
        }
        let least = setup.tuning().actuator_change.clamp(1e-12, 0.5);
        let p_changed = filter.changed_actuators.clamp(least, 1.0 - least);
        let Some(steps) = dynamics.step_likelihood(&equations, p_changed) else { return };
        if equations.steps >= TELLING_STEPS && !std::mem::replace(&mut self.has_telling_steps, true) {
            self.search.forget_prior();
        }
        let prior = || filter.offset_prior(group, &steps);
        let places = context.search(|context| self.search.conclude(dynamics.channels(), context, prior));
        let places = places.and_then(|model| DriftLikelihood::new(vec![model], false));
        let mut hidden = vec![0.0; dynamics.channels()];
        if let Some(region) = &dynamics.region {
            region
                .channels
                .iter()
                .zip(self.search.hidden(region))
                .for_each(|(&place, variance)| hidden[place] = variance);
        }
        let (has_steps, has_setbacks) = (equations.steps > 0.0, !self.search.places.impasses.is_empty());
        self.likelihood = Some(Box::new(DynamicsLikelihood { steps, places, has_steps, has_setbacks, hidden }));
    }
}
