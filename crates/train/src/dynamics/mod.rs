//! Fits the plant's dynamics to the reference, where actions drive the channels.
//!
//! 1. `steps` fits each channel's next step with `splines`, and finds the blind channels.
//! 2. `region` tabulates where those have been.
//! 3. The drift is estimated on the healthy segments, for its `calibration` and to find the plant's contacts.

mod calibration;
mod region;
mod splines;
mod steps;

use rand::RngExt;
use rand_distr::StandardNormal;
use rayon::prelude::*;

use crate::group;
use crate::training_set::TrainingSet;
use crate::validate::Fold;
use calibration::STAGES;
use region::{Contact, Path};
use undrift_core::calibration::Drift;
use undrift_core::estimate::dynamics::fit::StepFit;
use undrift_core::estimate::dynamics::plant::NormalEquations;
use undrift_core::model::special_values::nearest_turn;
use undrift_core::numeric::{Matrix, Vector, seeded, stable_hash};
use undrift_core::observation::discrepancy::LEAST_BAR;
use undrift_core::observation::dynamics::region::{Region, Stay};
use undrift_core::observation::dynamics::{ActionTiming, Actuator, Circle, Dynamics};
use undrift_core::observation::norms::SamplingClock;
use undrift_core::observation::{Group, ObservationModel};

const FEWEST_STEPS: usize = 1000;
/// A pilot on this many steps finds which step a row's actions cause. The actions in a log depend on their own row, so
/// they say something about the step into it too. That timing must therefore lower the product of the errors by a factor.
const PILOT_STEPS: usize = 1500;
const CLEARLY_BETTER: f64 = 0.7;
/// The splines are fitted to this many steps over the number of channels, within these limits.
const STEPS_FOR_ALL: usize = 64_000;
const SAMPLED: [usize; 2] = [4000, 16_000];
/// A run's fit starts from a forecast that misses by about this much. Without noise, that causes most of its error.
const MISS: Drift = Drift { bias: 0.15, log_gain: 0.04 };
/// A transient of the process is this many of one episode's standard errors.
const TRANSIENT_ERRORS: f64 = 3.0;

/// The dynamics, and the standard error of each channel's drift after one episode.
#[derive(Clone)]
pub struct CalibratedDynamics {
    pub dynamics: Dynamics,
    errors: Vec<Drift>,
    /// The region of the kept segments alone.
    kept_region: Option<Region>,
    /// The error of a pilot's predicted steps, as a share of the steps.
    pub unexplained: f64,
}

impl CalibratedDynamics {
    /// The same, with a region that the held-out segments have not shaped.
    pub fn for_validation(&self) -> Self {
        let dynamics = Dynamics { region: self.kept_region.clone(), ..self.dynamics.clone() };
        Self { dynamics, ..self.clone() }
    }
}

/// One segment of the group's columns, in sigmas.
struct SegmentSteps {
    /// For each step between whole rows at the usual pace, the row before it and the channels after it.
    steps: Vec<Vec<f64>>,
    first: Vec<f64>,
}

/// The places of the actions among the group's columns.
fn actions(set: &TrainingSet<'_>, group: &Group) -> impl Iterator<Item = usize> {
    let actions = set.roles.channels.len()..set.roles.channels.len() + set.roles.actions.len();
    (0..group.columns.len()).filter(move |&place| actions.contains(&group.columns[place]))
}

fn circles(set: &TrainingSet<'_>, group: &Group) -> Vec<Circle> {
    let circle = |(place, &column): (usize, &usize)| {
        let angle = set.angles.iter().find(|angle| angle.column == column)?;
        let (mean, sigma) = (set.norms.mean[column], set.norms.sigma[column]);
        Some(Circle { place, low: (angle.low - mean) / sigma, turn: angle.turn / sigma })
    };
    group.channels().iter().enumerate().filter_map(circle).collect()
}

/// At most this many of the kept segments' steps, chosen at random.
fn sample<'a>(segments: &'a [SegmentSteps], fold: &Fold, most: usize) -> Result<Vec<&'a [f64]>, String> {
    let mut steps = Vec::from_iter(fold.kept.iter().flat_map(|&at| &segments[at].steps).enumerate());
    if steps.len() < FEWEST_STEPS {
        let count = steps.len();
        return Err(format!(
            "dynamics need {FEWEST_STEPS} whole rows at a steady pace to learn from, and there are {count}"
        ));
    }
    steps.sort_by_cached_key(|(number, _)| stable_hash(&(*number as u64).to_le_bytes(), 0));
    Ok(steps.into_iter().take(most).map(|(_, step)| step.as_slice()).collect())
}

fn segment_steps(set: &TrainingSet<'_>, group: &Group, index: usize, timing: ActionTiming) -> SegmentSteps {
    let (segment, norms) = (set.plan.segments[index], &set.norms);
    let scaled = |row: &[f64]| group.columns.iter().map(|&at| (row[at] - norms.mean[at]) / norms.sigma[at]).collect();
    let rows: Vec<Vec<f64>> = segment.rows().map(scaled).collect();
    let mut clock = SamplingClock::default();
    let circles = circles(set, group);
    let mut steps = Vec::new();
    for (pair, seconds) in rows.windows(2).zip(segment.seconds.windows(2)) {
        let mut step = timing.step(&pair[0], &pair[1], group.layout.channels, actions(set, group));
        for circle in &circles {
            let after = group.columns.len() + circle.place;
            step[circle.place] = circle.wrap(step[circle.place]);
            step[after] = nearest_turn(step[after], step[circle.place], circle.turn);
        }
        let is_regular = clock.advance(norms.pace, seconds[1] - seconds[0]).is_some_and(|weight| weight.regular);
        if is_regular && step.iter().all(|value| value.is_finite()) {
            steps.push(step);
        }
    }
    SegmentSteps { steps, first: rows[0].clone() }
}

/// Fits the dynamics of the model's sole group to the kept segments, or says why there are none. There are none if a pilot
/// leaves more than the share `most_unexplained` of a typical step.
pub fn fit(
    set: &TrainingSet<'_>,
    group: &Group,
    fold: &Fold,
    most_unexplained: f64,
) -> Result<CalibratedDynamics, String> {
    let channels = group.layout.channels;
    let actions = actions(set, group);
    let all = |timing| Vec::from_iter((0..set.summaries.len()).map(|index| segment_steps(set, group, index, timing)));
    let (as_logged, as_streamed) = (all(ActionTiming::Next), all(ActionTiming::Previous));
    let pilot = |segments| sample(segments, fold, PILOT_STEPS).map(|steps| steps::unexplained(&steps, channels));
    let (if_logged, if_streamed) = (pilot(&as_logged)?, pilot(&as_streamed)?);
    let (timing, segments, unexplained) = match (if_streamed / if_logged).powi(channels as i32) < CLEARLY_BETTER {
        true => (ActionTiming::Previous, as_streamed, if_streamed),
        false => (ActionTiming::Next, as_logged, if_logged),
    };
    if unexplained > most_unexplained {
        return Err("a row and its actions say little about the next step".to_owned());
    }
    let fitted =
        steps::fit(&sample(&segments, fold, (STEPS_FOR_ALL / channels).clamp(SAMPLED[0], SAMPLED[1]))?, channels);

    let drives = |&place: &usize| fitted.is_felt[place];
    let zero = |column: usize| -set.norms.mean[column] / set.norms.sigma[column];
    let actuators =
        Vec::from_iter(actions.filter(drives).map(|place| Actuator { place, zero: zero(group.columns[place]) }));
    if actuators.is_empty() {
        return Err("no action moves the channels' next step".to_owned());
    }
    let blind = Vec::from_iter((0..channels).filter(|&place| !fitted.is_felt[place]));
    let mut dynamics = Dynamics {
        steps: fitted.steps,
        whitener: fitted.whitener,
        usual_misfit: fitted.usual_misfit,
        actuators,
        timing,
        region: None,
        circles: circles(set, group),
        fit_errors: Vec::new(),
        unaided: Vec::new(),
    };
    let position = |row: &Vec<f64>| Vec::from_iter(blind.iter().map(|&place| row[place]));
    let paths: Vec<Path> = segments.iter().map(|one| one.steps.iter().map(position).collect()).collect();
    let region_of = |chosen: &[usize]| {
        let starts = chosen.iter().map(|&at| position(&segments[at].first));
        let starts = Vec::from_iter(starts.filter(|start| !set.plan.seamless && start.iter().all(|at| at.is_finite())));
        let starts = Vec::from_iter(starts.iter().map(Vec::as_slice));
        let paths = Vec::from_iter(chosen.iter().map(|&at| paths[at].clone()));
        (!blind.is_empty()).then(|| region::fit(blind.clone(), &paths, &starts, set.tuning.place_length))
    };
    let mut kept_region;
    (dynamics.region, kept_region) =
        rayon::join(|| region_of(&Vec::from_iter(0..segments.len())), || region_of(&fold.kept));

    // The splines have too few values to overfit, and contacts are rare, so the kept segments count too.
    let follow = |segment| follow(&dynamics, group, segment, set.tuning.place_length);
    let (equations, contacts): (Vec<_>, Vec<_>) = segments.par_iter().map(follow).unzip();
    let contacts = Vec::from_iter(contacts.into_iter().flatten());
    for region in dynamics.region.iter_mut().chain(&mut kept_region) {
        region::judge_contacts(region, &contacts, &paths);
    }
    let errors =
        calibration::calibrate(&mut dynamics, &equations).ok_or("the dynamics failed on the reference's episodes")?;
    Ok(CalibratedDynamics { dynamics, errors, kept_region, unexplained })
}

/// Fits the drift to a healthy segment as a run would. Returns the equations at each stage that it reaches and at its end,
/// and a contact for each stay in which it was blocked.
fn follow(
    dynamics: &Dynamics,
    group: &Group,
    segment: &SegmentSteps,
    length: f64,
) -> (Vec<NormalEquations>, Vec<Contact>) {
    undrift_runtime::interrupt::check();
    let mut random = seeded(segment.steps.len() as u64, segment.first[0].to_bits());
    let mut normal = || random.sample::<f64, _>(StandardNormal);
    let miss =
        |&is_free: &bool| Drift { bias: MISS.bias * normal(), log_gain: MISS.log_gain * normal() * f64::from(is_free) };
    let mut fit = StepFit::new(dynamics, &Vec::from_iter(group.free_gain.iter().map(miss)), &group.free_gain, false);
    let mut stay = Stay::default();
    let mut contacts = Vec::new();
    let mut was_blocked = false;
    let mut equations = Vec::new();
    for (taken, step) in segment.steps.iter().enumerate() {
        if STAGES[..STAGES.len() - 1].contains(&taken) {
            equations.push(fit.equations(dynamics));
        }
        let channels = &step[group.columns.len()..];
        let position = Vec::from_iter(dynamics.blind().iter().map(|&place| channels[place]));
        let is_new = stay.moves(if position.is_empty() { channels } else { &position }, length);
        was_blocked &= !is_new;
        if !fit.take(dynamics, step, is_new)
            && !was_blocked
            && let Some(direction) = fit.plant(dynamics).blocked_direction(step)
        {
            contacts.push(Contact { position, direction });
            was_blocked = true;
        }
    }
    equations.push(fit.equations(dynamics));
    (equations, contacts)
}

/// Puts the dynamics in the model's sole group, and narrows that group's errors to theirs.
pub fn adopt(observation: &mut ObservationModel, CalibratedDynamics { dynamics, errors, .. }: &CalibratedDynamics) {
    let group = &mut observation.groups[0];
    let discrepancy = &mut group.discrepancy;
    // The dynamics' errors are those of single episodes, which leaves no persistent part to allow for.
    let persistence = std::mem::replace(&mut discrepancy.bar, LEAST_BAR) / LEAST_BAR;
    let unaided = (0..errors.len()).map(|place| (persistence * discrepancy.error(place).bias).powi(2)).collect();
    let sizes = errors.iter().map(|error| error.bias).chain(errors.iter().map(|error| error.log_gain));
    discrepancy.precision += Matrix::from_diagonal(&Vector::from_vec(sizes.map(|size| size.powi(-2)).collect()));
    discrepancy.together = group::together(&discrepancy.precision);
    discrepancy.one_episode.iter_mut().zip(errors).for_each(|(one, error)| *one = one.zip(*error, f64::min));
    for stage in group.openings.iter_mut().chain(&mut group.windows) {
        for (transient, error) in stage.transient.iter_mut().zip(errors) {
            *transient = transient.zip(*error * TRANSIENT_ERRORS, f64::min);
        }
    }
    group.dynamics = Some(Dynamics { unaided, ..dynamics.clone() });
}
