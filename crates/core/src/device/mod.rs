//! One device over time: its episodes, what is applied to its channels, and its alarms.
//!
//! A [`Device`] is a state machine that takes a row at a time. It knows nothing of Arrow or
//! timely, so a file, a stream and the library give the same values.

mod adoption;
mod alarm_monitor;
mod alarm_text;
pub mod alarms;
mod anchoring;
pub mod anchors;
pub mod applied;
pub mod applier;
mod batch;
mod confirmation;
mod crossing;
mod decider;
mod estimator;
pub mod hindsight;
mod journal;
mod journaled;
pub mod lateness;
mod liveness;
pub mod report;
pub mod settings;
pub mod setup;
pub mod silence;
mod steps;
pub mod stored;
mod tracker;
mod unmixer;
mod unmixing;
mod warm;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::calibration::{Calibration, Drift, Interval, Posterior};
use crate::estimate::marginal::Marginal;
use crate::forecast::prior::CohortPrior;
use crate::forecast::sufficient_stats::SufficientStats;
use crate::forecast::supplied::SuppliedForecast;
use crate::model::warm_start::DeviceSummary;
use crate::numeric::stable_hash;
use crate::observation::breaks::BreakKind;
use crate::observation::norms::{RowWeight, SamplingClock};
use alarm_monitor::AlarmMonitor;
use alarms::Alarm;
use anchors::AnchorQueue;
use applied::{Applied, Reason};
use applier::Applier;
use decider::Decider;
use liveness::Liveness;
use report::{EpisodeReport, PosteriorContext};
use settings::{Apply, Policy};
use setup::Setup;
use tracker::Tracker;

/// What a row or the end of an episode gave rise to.
#[derive(Clone)]
pub enum DeviceEvent {
    /// From the device's row `from_row` on, this is applied to the channel.
    Applied {
        channel: usize,
        from_row: u64,
        calibration: Calibration,
        /// It is applied to the sum of all channels with these weights, and not to the channel itself.
        weights: Option<Vec<f64>>,
        reason: Reason,
    },
    Alarm(Alarm),
    Episode(Box<EpisodeReport>),
    Lesson(SufficientStats),
    /// The [notice](ReceivedAnchor) of this number cannot be used.
    Refused {
        number: usize,
        why: String,
    },
}

impl DeviceEvent {
    /// Whether it changes what is applied to this channel from this row on.
    fn applies(&self, channel: usize, row: u64) -> bool {
        matches!(*self, Self::Applied { channel: other, from_row, .. } if (other, from_row) == (channel, row))
    }
}

/// Its serialised form is only the cache in a [`StoredDevice`].
#[derive(Clone, Serialize, Deserialize)]
pub struct Device {
    tracker: Tracker,
    judge: Decider,
    watch: AlarmMonitor,
    #[serde(skip)]
    applier: Applier,
    #[serde(skip)]
    anchors: AnchorQueue,
    /// An anchor has been used since the last decision on what to apply.
    anchor_is_news: bool,
    episode: Option<OpenEpisode>,
    /// How an earlier run left it, and a forecast from outside; each is for the next episode.
    standing: Option<DeviceSummary>,
    supplied: Option<SuppliedForecast>,
    rows: u64,
    last_seconds: Option<f64>,
    learning: bool,
    liveness: Liveness,
}

#[derive(Clone, Serialize, Deserialize)]
struct OpenEpisode {
    rows: u64,
    off_pace: u64,
    metronome: SamplingClock,
    /// The channels that were being corrected when it began, or that its forecast corrects.
    suspected: Vec<bool>,
    /// Of each channel's bias, with the conformal interval.
    forecasts: Vec<(Interval, Option<Interval>)>,
    /// The channels that have given evidence.
    heard: Vec<bool>,
}

impl Device {
    /// A device whose name the model knows starts as an earlier run left it.
    pub fn new(setup: &Setup, name: &str) -> Self {
        let observation = setup.observation();
        Self {
            tracker: Tracker::new(setup, stable_hash(name.as_bytes(), 0)),
            judge: Decider::new(setup),
            watch: AlarmMonitor::default(),
            applier: Applier::new(observation.channels),
            anchors: AnchorQueue::default(),
            anchor_is_news: false,
            episode: None,
            standing: setup.model.warm_start().devices.get(name).cloned(),
            supplied: None,
            rows: 0,
            last_seconds: None,
            learning: true,
            liveness: Liveness::default(),
        }
    }

    /// The episodes that begin from now on start from this.
    pub fn advise(&mut self, prior: Arc<CohortPrior>) {
        self.tracker.journaled.prior = Some(prior);
    }

    /// The next episode starts from this.
    pub fn supply(&mut self, forecast: SuppliedForecast) {
        self.supplied = Some(forecast);
    }

    pub fn standing(&self, setup: &Setup) -> DeviceSummary {
        // One that is still waiting for its episode is newer than all that the tracker knows.
        let mut summary =
            self.standing.clone().unwrap_or_else(|| warm::standing(setup, &self.tracker, &self.judge, &self.anchors));
        // A mixed channel's drift is of its unmixed values, and the next run must find the matrix anew.
        summary.channels.retain(|own| self.tracker.mix(own.channel).is_none());
        summary
    }

    pub fn applier(&self) -> &Applier {
        &self.applier
    }

    /// The mean and the standard deviation of a channel's drift.
    pub fn drift(&self, channel: usize) -> (Drift, Drift) {
        let marginal = self.marginal(channel);
        (marginal.mean(), marginal.deviation())
    }

    /// It rises whenever [`Device::drift`] may have changed.
    pub fn revision(&self) -> u64 {
        self.tracker.revision
    }

    pub fn is_in_episode(&self) -> bool {
        self.episode.is_some()
    }

    /// Whether a row at this time comes after a later one of its episode.
    pub fn is_late(&self, seconds: f64) -> bool {
        self.episode.is_some() && self.last_seconds.is_some_and(|last| seconds < last)
    }

    /// Whether the open episode must end before a row at this time, where no column marks them.
    #[inline(always)]
    pub fn is_cut(&self, setup: &Setup, seconds: f64) -> bool {
        let (Some(cuts), Some(episode), Some(last)) = (setup.cuts, &self.episode, self.last_seconds) else {
            return false;
        };
        cuts.ends_episode(seconds - last, episode.rows)
    }

    /// Takes the next row, which is not late. Afterwards [`Device::applier`] is for that row.
    ///
    /// Whatever this does for every row, [`Device::push_batch`] must do too, or [`Device::may_batch`] rule out.
    #[inline(always)]
    pub fn push(&mut self, setup: &Setup, seconds: f64, row: &[f64], learn: bool, events: &mut Vec<DeviceEvent>) {
        let (observation, elapsed, earlier) =
            (setup.observation(), self.last_seconds.map(|last| seconds - last), events.len());
        let mut is_passed_over = false;
        let tick = match (&mut self.episode, elapsed) {
            (Some(OpenEpisode { metronome, .. }), Some(elapsed)) if self.learning => {
                is_passed_over = learn && metronome.passes_over(observation.norms.pace, elapsed);
                if is_passed_over {
                    Some(RowWeight::PASSED_OVER)
                } else {
                    metronome.tick(observation.norms.pace, elapsed)
                }
            }
            _ => Some(RowWeight::REGULAR),
        };
        if self.episode.is_some() && (learn != self.learning || tick.is_none()) {
            self.tracker.pause(setup);
        }
        self.learning = learn;
        let (unmixed, is_remixed) = match self.tracker.unmixer {
            Some(_) => self.unmixed(setup, row, learn && tick.is_some_and(|tick| tick.regular), learn),
            None => (Vec::new(), false),
        };
        let (observed, row) = (row, if unmixed.is_empty() { row } else { &unmixed });
        self.move_to(setup, seconds);
        let after_break = |&elapsed: &f64| self.episode.is_none() || elapsed > observation.norms.pace.longest;
        if let Some(elapsed) = elapsed.filter(|_| learn).filter(after_break) {
            self.tracker
                .cross(observation, BreakKind::new(self.episode.is_none(), elapsed / observation.norms.pace.typical));
        }
        if self.rows == 0 {
            // Rows from before the earlier run's end must not start from their own future.
            self.standing.take_if(|standing| standing.seconds >= seconds);
            self.standing.iter_mut().for_each(|standing| self.anchors.pass_over(setup, standing));
        }
        let due = if self.anchors.is_idle() { Vec::new() } else { self.anchors_due(setup, seconds, Some(row), events) };
        if self.episode.is_none() {
            self.begin_episode(setup, due, events);
        } else if !due.is_empty() {
            self.use_anchors(setup, due, events);
        }
        if is_remixed {
            self.remix(setup, events);
        }
        if learn && !is_passed_over {
            let is_refreshed = self.tracker.observe(setup, row, tick.unwrap_or(RowWeight::REGULAR));
            let scales = setup.model.baseline().scales;
            self.judge.moving.add(scales, &observation.norms, &self.tracker.screen, tick.unwrap_or(RowWeight::REGULAR));
            if is_refreshed {
                self.refreshed(setup, events);
            } else if self.judge.moving.room(scales) == 0 {
                self.review_block(setup, events);
            }
            self.liveness.after_row(setup, &self.tracker.screen, observed, self.rows, events);
        }
        self.bound(setup, observed, events);
        if let Some(episode) = &mut self.episode {
            episode.rows += 1;
            episode.off_pace += u64::from(!tick.is_some_and(|tick| tick.regular));
        }
        if events.len() > earlier || !self.tracker.journaled.lessons.is_empty() {
            self.hand_on(events, earlier, self.rows);
        }
        (self.rows, self.last_seconds) = (self.rows + 1, Some(seconds));
    }

    /// Tells the tracker the next row's number and time.
    #[inline(always)]
    fn move_to(&mut self, setup: &Setup, seconds: f64) {
        let now = &mut self.tracker.journaled.now;
        (now.row, now.seconds) = (self.rows, seconds);
        now.moment.age += self.last_seconds.map_or(0.0, |last| (seconds - last).max(0.0) / setup.observation().spacing);
    }

    /// Adds the lessons to the events, and keeps those from `earlier` on for hindsight.
    fn hand_on(&mut self, events: &mut Vec<DeviceEvent>, earlier: usize, row: u64) {
        let journaled = &mut self.tracker.journaled;
        journaled.recorder.iter_mut().for_each(|recorder| recorder.keep(events.iter().skip(earlier), row));
        // A changed machine says nothing about how sensors drift, but a revision still holds, and so does a trial.
        let lessons = journaled
            .lessons
            .drain(..)
            .filter(|lesson| lesson.revised || lesson.is_trial() || self.judge.moved.is_none());
        events.extend(lessons.map(DeviceEvent::Lesson));
    }

    /// Keeps the corrections within their bounds for this row.
    #[inline(always)]
    pub fn bound(&mut self, setup: &Setup, row: &[f64], events: &mut Vec<DeviceEvent>) {
        self.applier.bound(setup, row, self.rows, events);
    }

    /// Takes the next row's time as it comes, since the clock has been set back.
    pub fn forget_clock(&mut self, setup: &Setup) {
        self.tracker.pause(setup);
        self.last_seconds = None;
    }

    /// While learning is stopped, nothing moves but by an anchor.
    fn begin_episode(&mut self, setup: &Setup, mut due: Vec<anchors::PlacedAnchor>, events: &mut Vec<DeviceEvent>) {
        let observation = setup.observation();
        let corrected_before = self.applier.decided.clone();
        let mut resumed = None;
        if let Some(standing) = self.standing.take() {
            // An answer that was given between two runs is about what the first of them left open.
            for placed in due.iter_mut().filter(|placed| placed.is_answer() && placed.seconds > standing.seconds) {
                placed.seconds = self.tracker.journaled.now.seconds;
            }
            due.sort_by_key(|placed| placed.is_answer() && placed.seconds > standing.seconds);
            resumed = warm::resume(setup, &mut self.tracker, &standing);
            self.judge.resume(setup, &standing, self.tracker.journaled.estimator.round + 1);
        }
        let past = due.iter().take_while(|placed| self.is_of_the_past(setup, placed)).count();
        let before = due.drain(..past).collect();
        self.use_anchors(setup, before, events);
        let supplied = self.supplied.take().or(resumed);
        if self.learning || self.tracker.journaled.estimator.round == 0 {
            self.tracker.begin_episode(setup, supplied);
        }
        let resets =
            due.drain(..due.iter().rposition(anchors::PlacedAnchor::resets).map_or(0, |last| last + 1)).collect();
        self.use_anchors(setup, resets, events);
        let conformal = self.tracker.journaled.estimator.conformal(setup);
        let forecast = |channel: usize| {
            let interval = |(mean, half): (f64, f64)| Interval { mean, low: mean - half, high: mean + half };
            let conformal = conformal[channel].map(interval);
            (
                setup.bias(channel, &self.marginal(channel)),
                conformal.map(|bias| bias.map(|bias| bias * observation.norms.sigma[channel])),
            )
        };
        let (forecasts, heard) = ((0..observation.channels).map(forecast).collect(), vec![false; observation.channels]);
        self.use_anchors(setup, due, events);
        if self.learning || self.rows == 0 || self.anchor_is_news {
            self.judge.review(setup, &mut self.tracker);
            self.decide(setup, if self.anchor_is_news { Reason::Anchor } else { Reason::Forecast }, events);
        }
        if !self.learning {
            self.tracker.pause(setup);
        }
        let is_suspected = |(before, now): (&Applied, &Applied)| [*before, *now] != [Applied::default(); 2];
        let suspected = corrected_before.iter().zip(&self.applier.decided).map(is_suspected).collect();
        self.episode = Some(OpenEpisode {
            rows: 0,
            off_pace: 0,
            metronome: SamplingClock::default(),
            suspected,
            forecasts,
            heard,
        });
    }

    fn refreshed(&mut self, setup: &Setup, events: &mut Vec<DeviceEvent>) {
        if let Some(episode) = &mut self.episode {
            episode.heard.iter_mut().zip(&self.tracker.screen.stale).for_each(|(heard, stale)| *heard = *stale == 0.0);
        }
        self.judge.review(setup, &mut self.tracker);
        self.decide(setup, Reason::Drift, events);
        self.watch.after_refresh(setup, &self.tracker, &self.judge, self.rows, &[], events);
    }

    /// The estimate is as it was, but more rows may have shown whose doing it is.
    fn review_block(&mut self, setup: &Setup, events: &mut Vec<DeviceEvent>) {
        let is_news = self.judge.review(setup, &mut self.tracker);
        if is_news {
            self.decide(setup, Reason::Drift, events);
        }
        if is_news || self.judge.has_suspects() {
            self.watch.after_refresh(setup, &self.tracker, &self.judge, self.rows, &[], events);
        }
    }

    /// Without an open episode, it decides for the one that is beginning.
    fn decide(&mut self, setup: &Setup, occasion: Reason, events: &mut Vec<DeviceEvent>) {
        self.anchor_is_news = false;
        for (channel, policy) in setup.policies.iter().enumerate() {
            if self.tracker.marginals[channel].is_none() {
                continue;
            }
            if let Some(episode) = &self.episode {
                // This row's step may have been taken already.
                let is_changed = || events.iter().any(|event| event.applies(channel, self.rows));
                let stepped = policy.max_step.is_finite() && (episode.rows == 0 || is_changed());
                // One value alone may be a spike, so it does not start a correction of a healthy channel.
                let hasty = setup.tuning().hasty > 0.0
                    && occasion == Reason::Drift
                    && self.tracker.screen.alone[channel]
                    && !episode.suspected[channel];
                if policy.apply == Apply::EpisodeStart || stepped || hasty {
                    continue;
                }
            }
            // Unmixing cannot be done by degrees, so a channel with bounds is only monitored while it is mixed.
            let mix = self.tracker.mix(channel);
            let corrects =
                policy.corrects && (mix.is_none() || policy.max_step.min(policy.max_correction).is_infinite());
            self.applier.mix(channel, mix.filter(|_| corrects));
            let policy = &Policy { corrects: corrects && !self.tracker.is_broken(setup, channel), ..*policy };
            let next = self.applier.decided[channel].next(
                self.judge.drift(channel),
                policy,
                setup.observation().norms.reach[channel],
                occasion,
            );
            self.applier.decide(setup, channel, next, self.rows, events);
        }
    }

    pub fn end_episode(&mut self, setup: &Setup, events: &mut Vec<DeviceEvent>) {
        let Some(&OpenEpisode { rows, off_pace, .. }) = self.episode.as_ref() else { return };
        let (earlier, last_row) = (events.len(), self.rows - 1);
        self.tracker.pause(setup);
        self.judge.review(setup, &mut self.tracker);
        self.watch.after_refresh(setup, &self.tracker, &self.judge, last_row, &[], events);
        let journaled = &self.tracker.journaled;
        let spreads = journaled.estimator.spreads(setup, journaled.now.moment);
        let report = EpisodeReport {
            rows,
            off_pace,
            posteriors: self.posteriors(setup),
            heard: (0..setup.places.len()).map(|channel| self.has_heard(setup, channel)).collect(),
            joints: setup
                .covariance
                .then(|| [&spreads, &journaled.estimator.forecast()].map(|of| report::joint(setup, of))),
            process_changed: self.is_changed(),
            misfit: self.tracker.misfit,
            novelty: self.tracker.strangeness.overall,
            fit: journaled.estimator.fit(&spreads),
            diagnostics: self.tracker.smc.as_mut().and_then(|smc| smc.diagnostics.take()),
        };
        self.watch.after_episode(setup, report.in_conformal_set(), last_row, events);
        events.push(DeviceEvent::Episode(Box::new(report)));
        self.hand_on(events, earlier, last_row);
        self.episode = None;
    }

    pub fn marginal(&self, channel: usize) -> std::borrow::Cow<'_, Marginal> {
        self.tracker.marginals[channel]
            .as_ref()
            .map_or_else(|| std::borrow::Cow::Owned(Marginal::ignorant()), std::borrow::Cow::Borrowed)
    }

    fn is_changed(&self) -> bool {
        self.tracker.abstaining || self.judge.moved.is_some()
    }

    fn has_heard(&self, setup: &Setup, channel: usize) -> bool {
        let heard = self.learning && self.episode.as_ref().is_some_and(|episode| episode.heard[channel]);
        let heard = heard || self.episode.is_none() && self.anchor_is_news;
        heard && !self.tracker.is_broken(setup, channel) && self.tracker.marginals[channel].is_some()
    }

    pub fn posteriors(&self, setup: &Setup) -> Vec<Posterior> {
        let posterior = |channel: usize| {
            let (forecast, conformal) = self.episode.as_ref().map(|episode| episode.forecasts[channel]).unzip();
            let known = PosteriorContext {
                is_changed: self.is_changed(),
                heard: self.has_heard(setup, channel),
                holds_off: self.judge.holds_off(setup, channel),
                cause: self.judge.cause(channel),
                alarm: self.watch.has_drifted(channel),
                forecast,
                conformal: conformal.flatten(),
            };
            report::posterior(setup, channel, &self.marginal(channel), known)
        };
        let mut posteriors: Vec<Posterior> = (0..setup.observation().channels).map(posterior).collect();
        self.restate_mixed(setup, &mut posteriors);
        posteriors
    }
}
