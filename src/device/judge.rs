//! Makes the [decision](crate::decision) for one device, and remembers it.

use serde::{Deserialize, Serialize};

use super::Setup;
use super::tracker::Tracker;
use crate::calibration::Drift;
use crate::compact::ByChannel;
use crate::decision::Cause;
use crate::decision::moving::MovingStats;
use crate::decision::recurrence::{Recurrence, is_most};
use crate::decision::risk::{Claim, Evidence};
use crate::estimate::{Marginal, STALE_EPISODES};
use crate::forecast::lesson::SufficientStats;

/// A round's trial of recurrence is made after this share of an episode, when the estimate has settled.
const TRIAL_SHARE: f64 = 0.25;
/// A changed machine is as it was once the evidence has fallen to this share of what showed the change.
const CHANGE_ENDS: f64 = 0.5;

/// A `confirmed` anchor that is in force, or that waits for its departure to show.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Confirmation {
    id: Option<String>,
    /// The device's age at the anchor's time, in usual episodes.
    age: f64,
    /// The drift that it stands for, once there is one.
    drift: Option<Drift>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Channel {
    cause: Cause,
    /// The device's age when the departure began.
    since: f64,
    /// The bias that was last undone in the moving statistics.
    undone: f64,
    /// The root of the odds that it is the sensor, summed over the episodes for which it has been corrected.
    evidence: f64,

    /// What is to be applied.
    drift: Drift,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Judge {
    pub moving: MovingStats,
    channels: Vec<Channel>,
    confirmations: ByChannel<Option<Box<Confirmation>>>,
    recurrence: Recurrence,
    /// For each group, the moving mean of the scatter of its rows.
    scatters: Vec<f64>,
    /// The share of its recent rows that sensors did not explain. A machine that has changed tends to stay so.
    doubt: f64,
    /// All sensors are known to drift.
    pub presumes: bool,
    /// While the machine is changed: the columns that moved, the furthest first.
    pub moved: Option<Vec<usize>>,
}

impl Judge {
    pub fn new(setup: &Setup) -> Self {
        let usual = Vec::from_iter(setup.model.baseline().columns.iter().map(|column| column.usual));
        let channels = vec![Channel::default(); setup.policies.len()];
        Self {
            moving: MovingStats::new(&usual),
            channels,
            scatters: vec![0.0; setup.observation().groups.len()],
            ..Self::default()
        }
    }

    pub fn cause(&self, channel: usize) -> Cause {
        self.channels[channel].cause
    }

    /// What may be applied to the channel.
    pub fn drift(&self, channel: usize) -> Drift {
        self.channels[channel].drift
    }

    /// Someone says that the departure which was under way at this age is the sensor's.
    pub fn confirm(&mut self, channel: usize, id: Option<String>, age: f64) {
        self.confirmations.change(channel, |own| *own = Some(Box::new(Confirmation { id, age, drift: None })));
    }

    /// Forgets the confirmations for which `is_void` holds, given the channel and the anchor's id.
    pub fn unconfirm(&mut self, is_void: impl Fn(usize, Option<&str>) -> bool) {
        let voids = |(channel, own): &(usize, &Option<Box<Confirmation>>)| {
            own.as_ref().is_some_and(|own| is_void(*channel, own.id.as_deref()))
        };
        let void = Vec::from_iter(self.confirmations.iter().filter(voids).map(|(channel, _)| channel));
        void.iter().for_each(|&channel| self.confirmations.change(channel, |own| *own = None));
    }

    /// Follows a confirmed drift as long as its estimate moves by small steps, and returns it.
    fn confirmed(&mut self, setup: &Setup, channel: usize, estimate: Drift, age: f64) -> Option<Drift> {
        let since = self.channels[channel].since;
        let is_changed = self.moved.is_some();
        self.confirmations.get(channel)?;
        self.confirmations.change(channel, |slot| {
            let own = slot.as_mut()?;
            let lapses = own.age + STALE_EPISODES;
            if estimate == Drift::NONE || own.drift.is_none() && since > lapses {
                slot.take_if(|own| own.drift.is_some() || age > lapses);
                return None;
            }
            // The estimate of a new departure is still settling, so it is followed freely for an episode.
            let follows = |known: Drift| {
                !is_changed && (age < since + 1.0 || (estimate - known).size() <= setup.policies[channel].tolerance)
            };
            if own.drift.is_none_or(follows) {
                own.drift = Some(estimate);
            }
            own.drift
        })
    }

    /// Weighs the filter's latest estimates against the rows so far. Returns whether any conclusion changed.
    pub fn review(&mut self, setup: &Setup, tracker: &mut Tracker) -> bool {
        let tuning = setup.tuning();
        let age = tracker.journaled.now.moment.age;
        let is_anchored_off = |marginal: &&Marginal| marginal.anchored.is_some();
        let anchored = tracker.marginals.iter().flatten().filter(is_anchored_off).count();
        let fleet = tracker.journaled.prior.as_ref().unwrap_or(&setup.prior).trials;
        self.presumes = self.recurrence.is_shown(fleet, tuning) || is_most(anchored, self.channels.len());

        let mut claims = vec![Claim::default(); self.channels.len()];
        let mut supported = vec![Drift::NONE; claims.len()];
        let mut is_confirmed = vec![false; claims.len()];
        for (channel, marginal) in tracker.marginals.iter().enumerate() {
            let Some(marginal) = marginal else { continue };
            let policy = &setup.policies[channel];
            let is_presumed = self.presumes
                || policy.presumes
                || tracker.is_supplied(setup, channel)
                || tracker.mix(channel).is_some();
            let Channel { cause, drift, .. } = self.channels[channel];
            let goes_on = cause != Cause::None || drift != Drift::NONE;
            let estimate = marginal.worth_undoing(tuning, policy.tolerance, goes_on, is_presumed);
            if !goes_on {
                self.channels[channel].since = age;
            }
            let confirmed = self.confirmed(setup, channel, estimate, age);
            is_confirmed[channel] = confirmed.is_some();
            supported[channel] = estimate.supported_by(confirmed.or(marginal.anchored), policy.tolerance);
            claims[channel] = Claim {
                estimate,
                departure: estimate.beyond(supported[channel]),
                is_established: cause == Cause::Sensor || drift != Drift::NONE && supported[channel] == Drift::NONE,
                is_presumed,
                is_unbounded: policy.presumes,
            };
        }

        let baseline = setup.model.baseline();
        let normals = tracker.normals(setup);
        let undone = |column: usize| claims.get(column).map_or(Drift::NONE, |claim| claim.estimate + normals[column]);
        let rows = self.moving.fold(baseline.scales, undone);
        let rate = baseline.scales.rate(rows);
        let episodes = rows / setup.observation().whole_episode();
        let groups = &setup.observation().groups;
        for (group, healthy) in groups.iter().zip(&baseline.groups) {
            let change = |channel: usize| (1.0 - rate) * (undone(channel).bias - self.channels[channel].undone);
            healthy.backdate(group, &mut self.moving.level, change);
        }
        self.channels.iter_mut().enumerate().for_each(|(channel, own)| own.undone = undone(channel).bias);
        let evidence = Vec::from_iter(groups.iter().zip(&baseline.groups).map(|(group, healthy)| {
            let claims = group.channels().iter().map(|&channel| claims[channel]).collect();
            Evidence::new(group, baseline, healthy, &self.moving, &tracker.screen, claims)
        }));

        let bar = if self.moved.is_some() { CHANGE_ENDS } else { 1.0 };
        let is_changed = tracker.process_changed || evidence.iter().any(|group| group.change() > bar);
        let mut is_news = is_changed != self.moved.is_some();
        if is_news {
            self.moved = is_changed.then(|| moved(&evidence));
        }
        let prior_odds = (tuning.doubt_weight * self.doubt).exp();
        let mut unexplained = f64::from(is_changed);
        for ((group, evidence), scatter) in groups.iter().zip(&evidence).zip(&mut self.scatters) {
            if rate > 0.0 {
                *scatter += rate * (evidence.scatter() - *scatter);
            }
            unexplained += f64::from(evidence.is_scattered(*scatter));
            let departs = group.channels().iter().any(|&channel| claims[channel].departs());
            let risks = (departs && !is_changed).then(|| (evidence.risks(*scatter), evidence.risks_if_presumed()));
            for (place, &channel) in group.channels().iter().enumerate() {
                let claim = claims[channel];
                let bar = if claim.is_established { tuning.hysteresis } else { 1.0 };
                let own = &mut self.channels[channel];
                let can_be_undone =
                    tracker.marginals[channel].as_ref().is_some_and(|marginal| marginal.can_be_undone(tuning));
                let (alone, presumed) = risks
                    .as_ref()
                    .map_or((f64::INFINITY, f64::INFINITY), |(alone, presumed)| (alone[place], presumed[place]));
                let risk = if claim.is_presumed { alone.min(presumed) } else { alone };
                if claim.departs() && risk > bar {
                    unexplained += if presumed < 1.0 { tuning.uncorroborated_doubt } else { 1.0 };
                }
                let risk = if claim.is_unbounded { risk } else { risk * prior_odds };
                let cause = match () {
                    () if !claim.departs() && is_confirmed[channel] => Cause::Confirmed,
                    () if !claim.departs() => Cause::None,
                    () if is_changed => Cause::Machine,
                    () if !can_be_undone => Cause::Unexplained,
                    // A channel without values gives no reason to think otherwise than before.
                    () if risk < bar || claim.is_established && tracker.screen.stale[channel] > 0.0 => Cause::Sensor,
                    () if presumed < 1.0 => Cause::Uncorroborated,
                    () => Cause::Unexplained,
                };
                let was_sure = own.evidence >= tuning.alarm_evidence;
                own.evidence = match cause {
                    Cause::Sensor => {
                        own.evidence
                            + episodes * (claim.estimate.error() / setup.policies[channel].tolerance).powi(2)
                                / risk.clamp(1e-12, 1.0).sqrt()
                    }
                    _ => 0.0,
                };
                is_news |= was_sure != (own.evidence >= tuning.alarm_evidence);
                if std::mem::replace(&mut own.cause, cause) != cause {
                    is_news = true;
                    if let Some(recorder) = &mut tracker.journaled.recorder {
                        recorder.causes[channel].push((tracker.journaled.now.row, cause));
                    }
                }
                own.drift = match cause {
                    _ if !can_be_undone => Drift::NONE,
                    Cause::Sensor => claim.estimate,
                    _ => supported[channel],
                };
            }
        }

        self.doubt += (episodes / tuning.doubt_episodes).min(1.0) * (unexplained.min(1.0) - self.doubt);

        let round = tracker.journaled.estimator.round;
        if self.recurrence.is_due(round) && tracker.rows_in_round() >= TRIAL_SHARE * setup.observation().whole_episode()
        {
            let biases = setup.places.iter().zip(&claims).filter(|(place, _)| place.is_some());
            let biases = biases.map(|(_, claim)| claim.estimate.bias).collect();
            let is_sound = !is_changed && evidence.iter().all(Evidence::is_sound);
            if let Some(trial) = self.recurrence.try_round(round, biases, is_sound, tuning)
                && setup.teaches
            {
                tracker.journaled.lessons.push(SufficientStats::of_trial(round, trial));
            }
        }
        is_news
    }

    /// Whether any departure is being held back, and may be either.
    pub fn has_suspects(&self) -> bool {
        self.channels.iter().any(|own| own.cause.is_suspect())
    }

    /// Whether that has stood for long enough to send someone to the sensor.
    pub fn is_sure(&self, setup: &Setup, channel: usize) -> bool {
        let own = &self.channels[channel];
        self.holds_off(setup, channel) && (own.cause != Cause::Sensor || own.evidence >= setup.tuning().alarm_evidence)
    }

    /// Whether the sensor is held to be off: all of its estimate may be applied, or more than its tolerance.
    pub fn holds_off(&self, setup: &Setup, channel: usize) -> bool {
        let Channel { cause, drift, .. } = self.channels[channel];
        cause.holds_off(drift, setup.policies[channel].tolerance)
    }
}

fn moved(evidence: &[Evidence<'_>]) -> Vec<usize> {
    let mut moved = Vec::from_iter(evidence.iter().flat_map(Evidence::moved));
    moved.sort_by(|a, b| b.1.total_cmp(&a.1));
    let mut columns = Vec::new();
    for (column, _) in moved {
        // Every group holds the inputs.
        if !columns.contains(&column) {
            columns.push(column);
        }
    }
    columns
}
