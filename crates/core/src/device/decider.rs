//! Makes the [decision](crate::decision) for one device, and remembers it.

use serde::{Deserialize, Serialize};

use super::confirmation::{ChannelStatus, Confirmation};
use super::setup::Setup;
use super::tracker::Tracker;
use crate::calibration::Drift;
use crate::decision::Cause;
use crate::decision::moving::MovingStats;
use crate::decision::recurrence::{Recurrence, is_most};
use crate::decision::risk::{ChannelEstimate, GroupEvidence};
use crate::decision::sequential::{ChannelReview, DecisionState, Risks};
use crate::forecast::sufficient_stats::SufficientStats;
use crate::model::warm_start::DeviceSummary;
use crate::packed::PerChannel;

/// A round's trial of recurrence is made after this share of an episode, when the estimate has settled.
const TRIAL_SHARE: f64 = 0.25;
/// A changed machine is as it was once the evidence has fallen to this share of what showed the change.
const CHANGE_ENDS: f64 = 0.5;

#[derive(Clone, Default, Serialize, Deserialize)]
struct ChannelDecision {
    record: DecisionState,
    /// The device's age when the departure began.
    since: f64,
    /// The bias that was last undone in the moving statistics.
    undone: f64,
    /// The round whose forecast is an earlier run's estimate, and so no outside fact.
    resumed_in: Option<u64>,
    can_be_undone: bool,
    /// The device's age when it last showed a departure that belongs to a known change of the machine.
    with_machine: Option<f64>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Decider {
    pub moving: MovingStats,
    channels: Vec<ChannelDecision>,
    confirmations: PerChannel<Option<Box<Confirmation>>>,
    pub recurrence: Recurrence,
    /// For each group, the moving mean of the scatter of its rows.
    scatters: Vec<f64>,
    /// The share of its recent rows that sensors did not explain. A machine that has changed tends to stay so.
    pub doubt: f64,
    /// All sensors are known to drift.
    pub presumes: bool,
    /// While the machine is changed: the columns that moved, the furthest first.
    pub moved: Option<Vec<usize>>,
}

impl Decider {
    pub fn new(setup: &Setup) -> Self {
        let usual = Vec::from_iter(setup.model.baseline().columns.iter().map(|column| column.usual));
        Self {
            moving: MovingStats::new(&usual),
            channels: vec![ChannelDecision::default(); setup.policies.len()],
            scatters: vec![0.0; setup.observation().groups.len()],
            ..Self::default()
        }
    }

    /// Goes on from an earlier run, whose estimates are the forecast for this `round`.
    pub fn resume(&mut self, setup: &Setup, summary: &DeviceSummary, round: u64) {
        self.doubt = summary.doubt;
        self.recurrence.evidence = summary.recurrence;
        for own in summary.channels.iter().filter(|own| !own.vouched) {
            if let Some((drift, _)) = own.drift {
                self.channels[own.channel].record = DecisionState::resumed(drift, setup.tuning());
                self.channels[own.channel].resumed_in = Some(round);
            }
        }
    }

    pub fn cause(&self, channel: usize) -> Cause {
        self.channels[channel].record.cause
    }

    /// What may be applied to the channel.
    pub fn drift(&self, channel: usize) -> Drift {
        let own = &self.channels[channel];
        if own.can_be_undone { own.record.drift } else { Drift::NONE }
    }

    /// Whether any departure is being held back, and may be either.
    pub fn has_suspects(&self) -> bool {
        self.channels.iter().any(|own| own.record.cause.is_suspect())
    }

    pub fn holds_off(&self, setup: &Setup, channel: usize) -> bool {
        let record = &self.channels[channel].record;
        record.cause.holds_off(record.drift, setup.policies[channel].tolerance)
    }

    /// Whether the sensor has been held to be off for long enough to send someone to it.
    pub fn is_sure(&self, setup: &Setup, channel: usize) -> bool {
        let record = &self.channels[channel].record;
        self.holds_off(setup, channel) && (record.cause != Cause::Sensor || record.is_sure(setup.tuning()))
    }

    /// The drift that anchors or a supplied forecast show.
    pub fn anchored(&self, tracker: &Tracker, channel: usize) -> Option<Drift> {
        if self.is_resumed(tracker, channel) { None } else { tracker.marginals[channel].as_ref()?.anchored }
    }

    fn is_resumed(&self, tracker: &Tracker, channel: usize) -> bool {
        self.channels[channel].resumed_in == Some(tracker.journaled.estimator.round)
    }

    /// Someone says that the departure which was under way at this age is the sensor's.
    pub fn confirm(&mut self, channel: usize, id: Option<String>, age: f64) {
        self.confirmations.change(channel, |own| *own = Some(Box::new(Confirmation::new(id, age))));
    }

    /// An anchor has said what the channel's calibration is.
    pub fn settle(&mut self, channel: usize) {
        self.confirmations.change(channel, |own| *own = None);
        self.channels[channel].resumed_in = None;
    }

    /// Someone has found the readings of a departing channel true, so the machine has changed. The other
    /// departures that are held back, or that began with it, are then no easier to put down to their sensors.
    pub fn deny(&mut self, setup: &Setup, channel: usize, age: f64) {
        if self.cause(channel) == Cause::None {
            return;
        }
        let since = self.channels[channel].since;
        for own in self.channels.iter_mut().filter(|own| own.record.cause != Cause::None) {
            if !own.record.cause.is_sensor() || (own.since - since).abs() < setup.tuning().same_onset {
                own.with_machine = Some(age);
                own.record.forfeit();
            }
        }
    }

    /// Forgets the confirmations with this id, and what rested on them.
    pub fn withdraw(&mut self, id: &str) {
        for (channel, own) in self.channels.iter_mut().enumerate() {
            let has_id = |confirmation: &mut Box<Confirmation>| confirmation.id.as_deref() == Some(id);
            if self.confirmations.change(channel, |slot| slot.take_if(has_id)).is_some() {
                own.record = DecisionState::default();
            }
        }
    }

    /// What the filter says of a channel, and whether that has been confirmed.
    fn claim(&mut self, setup: &Setup, tracker: &Tracker, channel: usize, normal: Drift) -> (ChannelEstimate, bool) {
        let Some(marginal) = &tracker.marginals[channel] else { return (ChannelEstimate::default(), false) };
        let policy = &setup.policies[channel];
        let age = tracker.journaled.now.moment.age;
        let anchored = self.anchored(tracker, channel);
        let is_supplied = tracker.is_supplied(setup, channel) && !self.is_resumed(tracker, channel);
        let is_presumed = self.presumes || policy.presumes || is_supplied || tracker.mix(channel).is_some();
        let own = &mut self.channels[channel];
        let goes_on = own.record.cause != Cause::None || own.record.drift != Drift::NONE;
        let estimate = marginal.worth_undoing(setup.tuning(), policy.tolerance, goes_on, is_presumed);
        own.can_be_undone = marginal.can_be_undone(setup.tuning());
        if !goes_on {
            own.since = age;
        }
        let sight = ChannelStatus { age, estimate, since: own.since, is_machine_changed: self.moved.is_some() };
        let mut confirmed = None;
        if self.confirmations.get(channel).is_some() {
            self.confirmations.change(channel, |slot| {
                confirmed = slot.as_mut().and_then(|confirmation| confirmation.follow(&sight));
                slot.take_if(|confirmation| confirmation.has_lapsed(age));
            });
        }
        let supported = estimate.supported_by(confirmed.or(anchored), policy.tolerance);
        // A gain that an anchor has settled needs no room for the filter's limits.
        own.can_be_undone |= supported != Drift::NONE && supported.log_gain > setup.tuning().weakest_gain.ln();
        own.with_machine = own
            .with_machine
            .filter(|&seen| age < seen + 1.0)
            .map(|seen| if estimate == supported { seen } else { age });
        let claim = ChannelEstimate {
            estimate,
            supported,
            departure: estimate.beyond(supported),
            normal,
            since: own.since,
            is_established: own.record.cause == Cause::Sensor
                || own.record.drift != Drift::NONE && supported == Drift::NONE,
            is_presumed,
            is_unbounded: policy.presumes,
        };
        (claim, confirmed.is_some())
    }

    /// Folds the open block with the claims undone, and returns its length in typical rows.
    fn fold(&mut self, setup: &Setup, claims: &[ChannelEstimate]) -> f64 {
        let baseline = setup.model.baseline();
        let undone = |column: usize| claims.get(column).map_or(Drift::NONE, ChannelEstimate::apparent);
        let rows = self.moving.fold(baseline.scales, undone);
        let earlier = 1.0 - baseline.scales.rate(rows);
        for (group, healthy) in setup.observation().groups.iter().zip(&baseline.groups) {
            let change = |channel: usize| earlier * (undone(channel).bias - self.channels[channel].undone);
            healthy.backdate(group, &mut self.moving.level, change);
        }
        self.channels.iter_mut().enumerate().for_each(|(channel, own)| own.undone = undone(channel).bias);
        rows
    }

    /// Weighs the filter's latest estimates against the rows so far. Returns whether any conclusion changed.
    pub fn review(&mut self, setup: &Setup, tracker: &mut Tracker) -> bool {
        let tuning = setup.tuning();
        let count = self.channels.len();
        let anchored = (0..count).filter(|&channel| self.anchored(tracker, channel).is_some()).count();
        let fleet = tracker.journaled.prior.as_ref().unwrap_or(&setup.prior).trials;
        self.presumes = self.recurrence.is_shown(fleet, tuning) || is_most(anchored, count);
        let normals = tracker.normals(setup).into_iter().enumerate();
        let (claims, confirmed): (Vec<ChannelEstimate>, Vec<bool>) =
            normals.map(|(channel, normal)| self.claim(setup, tracker, channel, normal)).unzip();
        let rows = self.fold(setup, &claims);
        let whole = setup.observation().whole_episode();

        let baseline = setup.model.baseline();
        let groups = &setup.observation().groups;
        let evidence = Vec::from_iter(groups.iter().zip(&baseline.groups).map(|(group, healthy)| {
            let claims = group.channels().iter().map(|&channel| claims[channel]).collect();
            GroupEvidence::new(group, baseline, healthy, &self.moving, &tracker.screen, claims)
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
            if rows > 0.0 {
                *scatter += baseline.scales.rate(rows) * (evidence.scatter() - *scatter);
            }
            unexplained += f64::from(evidence.is_scattered(*scatter));
            let departs = group.channels().iter().any(|&channel| claims[channel].departs());
            let risks = (departs && !is_changed).then(|| (evidence.risks(*scatter), evidence.risks_if_presumed()));
            for (place, &channel) in group.channels().iter().enumerate() {
                let own = &mut self.channels[channel];
                let case = ChannelReview {
                    claim: claims[channel],
                    risks: risks.as_ref().map(|(alone, presumed)| Risks {
                        alone: if own.with_machine.is_some() { f64::INFINITY } else { alone[place] },
                        presumed: presumed[place],
                    }),
                    prior_odds,
                    tolerance: setup.policies[channel].tolerance,
                    is_confirmed: confirmed[channel],
                    can_be_undone: own.can_be_undone,
                    is_absent: tracker.screen.stale[channel] > 0.0,
                };
                unexplained += case.unexplained(tuning);
                is_news |= own.record.update(&case, rows / whole, tuning);
                if let Some(recorder) = &mut tracker.journaled.recorder {
                    let cause =
                        if is_changed && !own.record.cause.is_sensor() { Cause::Machine } else { own.record.cause };
                    recorder.decide(channel, tracker.journaled.now.row, cause);
                }
            }
        }
        self.doubt += (rows / whole / tuning.doubt_episodes).min(1.0) * (unexplained.min(1.0) - self.doubt);

        let round = tracker.journaled.estimator.round;
        if self.recurrence.is_due(round) && tracker.rows_in_round() >= TRIAL_SHARE * whole {
            let estimated = groups.iter().flat_map(|group| group.channels());
            let biases = estimated.map(|&channel| claims[channel].estimate.bias).collect();
            let is_sound = !is_changed && evidence.iter().all(GroupEvidence::is_sound);
            if let Some(trial) = self.recurrence.try_round(round, biases, is_sound, tuning)
                && setup.teaches
            {
                tracker.journaled.lessons.push(SufficientStats::of_trial(round, trial));
            }
        }
        is_news
    }
}

fn moved(evidence: &[GroupEvidence<'_>]) -> Vec<usize> {
    let mut moved = Vec::from_iter(evidence.iter().flat_map(GroupEvidence::moved));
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
