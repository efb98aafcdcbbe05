//! One device over time: its episodes, what is applied to its channels, and its alarms.
//!
//! A [`Device`] is a state machine that takes a row at a time. It knows nothing of Arrow or
//! timely, so a file, a stream and the library give the same values.

mod alarms;
mod applied;
pub mod settings;
mod setup;
mod steps;
mod tracker;
mod watch;

use serde::{Deserialize, Serialize};

pub use alarms::{Alarm, AlarmKind};
pub use applied::Reason;
pub use setup::Setup;

use crate::belief::norms::{Metronome, Tick};
use crate::calibration::{Calibration, Interval, Posterior, Verdict};
use crate::estimate::Marginal;
use applied::{Applied, LIKELY};
use settings::{Apply, Policy};
use tracker::Tracker;
use watch::Watch;

/// A channel is called healthy only if a bias past its tolerance is less likely than this.
const RULED_OUT: f64 = 0.05;

/// What a row or the end of an episode gave rise to.
#[derive(Clone)]
pub enum Event {
    /// From the device's row `from_row` on, this is applied to the channel.
    Applied {
        channel: usize,
        from_row: u64,
        calibration: Calibration,
        reason: Reason,
    },
    Alarm(Alarm),
    Episode(Box<EpisodeReport>),
}

#[derive(Clone)]
pub struct EpisodeReport {
    pub rows: u64,
    /// The rows that did not follow the last at the reference's pace.
    pub off_pace: u64,
    pub posteriors: Vec<Posterior>,
    /// Row by row, over each channel's bias in its own units and then each one's log gain.
    pub covariance: Option<Vec<f64>>,
    pub process_changed: bool,
    /// The residual's variance as a multiple of the reference's.
    pub misfit: f64,
    /// Above one, the episode is unlike the reference.
    pub novelty: f64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Device {
    tracker: Tracker,
    watch: Watch,
    episode: Option<OpenEpisode>,
    /// What was decided for each channel, and what is in force; a wild reading can part them.
    decided: Vec<Applied>,
    in_force: Vec<Applied>,
    /// The channels that are being corrected, and how.
    corrections: Vec<(usize, Calibration)>,
    rows: u64,
    last_seconds: Option<f64>,
    learning: bool,
}

#[derive(Clone, Serialize, Deserialize)]
struct OpenEpisode {
    rows: u64,
    off_pace: u64,
    metronome: Metronome,
    /// The channels that were being corrected when it began.
    suspected: Vec<bool>,
    forecasts: Vec<Interval>,
    /// The channels that have given evidence.
    heard: Vec<bool>,
}

impl Device {
    pub fn new(setup: &Setup) -> Self {
        let belief = setup.belief();
        Self {
            tracker: Tracker::new(belief),
            watch: Watch::new(belief.channels, belief.norms.mean.len()),
            episode: None,
            decided: vec![Applied::default(); belief.channels],
            in_force: vec![Applied::default(); belief.channels],
            corrections: Vec::new(),
            rows: 0,
            last_seconds: None,
            learning: true,
        }
    }

    pub fn corrections(&self) -> &[(usize, Calibration)] {
        &self.corrections
    }

    pub fn open_alarms(&self) -> Vec<(AlarmKind, Option<usize>)> {
        self.watch.open()
    }

    /// The error that the uncertain calibration leaves in one reading, in the channel's units.
    pub fn standard_error(&self, setup: &Setup, channel: usize, reading: f64) -> f64 {
        let (norms, marginal) = (&setup.belief().norms, self.marginal(channel));
        let (mean, deviation) = (marginal.mean(), marginal.deviation());
        let shrink = (-mean.log_gain).exp();
        let true_value = ((reading - norms.mean[channel]) / norms.sigma[channel] - mean.bias) * shrink;
        (deviation.bias * shrink).hypot(deviation.log_gain * true_value) * norms.sigma[channel]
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

    /// Takes the next row, which is not late. Afterwards [`Device::corrections`] are for that row.
    #[inline(always)]
    pub fn push(&mut self, setup: &Setup, seconds: f64, row: &[f64], learn: bool, events: &mut Vec<Event>) {
        let belief = setup.belief();
        let tick = match (&mut self.episode, self.last_seconds) {
            (Some(episode), Some(last)) if self.learning => episode.metronome.tick(belief.norms.pace, seconds - last),
            _ => Some(Tick::REGULAR),
        };
        if self.episode.is_none() || learn != self.learning || tick.is_none() {
            self.change_course(setup, learn, events);
        }
        if learn {
            if self.tracker.observe(belief, row, tick.unwrap_or(Tick::REGULAR)) {
                self.refreshed(setup, events);
            }
            self.watch.after_row(setup, &self.tracker, self.rows, events);
        }
        self.bound(setup, row, events);
        if let Some(episode) = &mut self.episode {
            episode.rows += 1;
            episode.off_pace += u64::from(!tick.is_some_and(|tick| tick.regular));
        }
        (self.rows, self.last_seconds) = (self.rows + 1, Some(seconds));
    }

    /// Keeps [`Device::corrections`] within their bounds for this row.
    #[inline(always)]
    pub fn bound(&mut self, setup: &Setup, row: &[f64], events: &mut Vec<Event>) {
        let norms = &setup.belief().norms;
        for &channel in &setup.bounded {
            let scaled = (row[channel] - norms.mean[channel]) / norms.sigma[channel];
            let applied = self.decided[channel].for_reading(scaled, &setup.policies[channel]);
            self.enforce(setup, channel, applied, Reason::Bounded, events);
        }
    }

    /// Takes the next row's time as it comes, since the clock has been set back.
    pub fn forget_clock(&mut self, setup: &Setup) {
        self.tracker.pause(setup.belief());
        self.last_seconds = None;
    }

    /// Begins an episode, crosses a hole, or stops or resumes learning. While learning is stopped, nothing moves.
    fn change_course(&mut self, setup: &Setup, learn: bool, events: &mut Vec<Event>) {
        let belief = setup.belief();
        self.learning = learn;
        if self.episode.is_some() {
            return self.tracker.pause(belief);
        }
        let suspected = self.decided.iter().map(|&applied| applied != Applied::default()).collect();
        if learn || self.rows == 0 {
            self.tracker.begin_episode(belief);
            self.decide(setup, Reason::Forecast, events);
        }
        if !learn {
            self.tracker.pause(belief);
        }
        let forecasts = (0..belief.channels).map(|channel| setup.bias(channel, &self.marginal(channel))).collect();
        self.episode = Some(OpenEpisode {
            rows: 0,
            off_pace: 0,
            metronome: Metronome::default(),
            suspected,
            forecasts,
            heard: vec![false; belief.channels],
        });
    }

    fn refreshed(&mut self, setup: &Setup, events: &mut Vec<Event>) {
        if let Some(episode) = &mut self.episode {
            episode.heard.iter_mut().zip(&self.tracker.screen.stale).for_each(|(heard, stale)| *heard = *stale == 0.0);
        }
        self.decide(setup, Reason::Drift, events);
        self.watch.after_refresh(setup, &self.tracker, self.rows, events);
    }

    fn decide(&mut self, setup: &Setup, occasion: Reason, events: &mut Vec<Event>) {
        for (channel, policy) in setup.policies.iter().enumerate() {
            let Some(marginal) = &self.tracker.marginals[channel] else { continue };
            // The forecast has taken this row's step already.
            let stepped = policy.max_step.is_finite() && self.episode.as_ref().is_some_and(|episode| episode.rows == 0);
            // One value alone may be a spike, so it does not start a correction of a healthy channel.
            let hasty = self.tracker.screen.alone[channel]
                && self.episode.as_ref().is_some_and(|episode| !episode.suspected[channel]);
            if occasion != Reason::Forecast && (policy.apply == Apply::EpisodeStart || stepped || hasty) {
                continue;
            }
            let policy = &Policy { corrects: policy.corrects && !self.tracker.is_broken(channel), ..*policy };
            let (applied, bounded) = self.decided[channel].next(marginal, policy, setup.belief().norms.reach[channel]);
            let reason = match applied {
                _ if bounded => Reason::Bounded,
                _ if applied == Applied::default() => Reason::Cleared,
                _ => occasion,
            };
            self.decided[channel] = applied;
            self.enforce(setup, channel, applied, reason, events);
        }
    }

    fn enforce(&mut self, setup: &Setup, channel: usize, applied: Applied, reason: Reason, events: &mut Vec<Event>) {
        if std::mem::replace(&mut self.in_force[channel], applied) == applied {
            return;
        }
        let norms = &setup.belief().norms;
        let calibration = applied.drift().in_units(norms.mean[channel], norms.sigma[channel]);
        self.corrections.retain(|(corrected, _)| *corrected != channel);
        if calibration != Calibration::EXACT {
            self.corrections.push((channel, calibration));
        }
        // The audit trail has one row for a channel and a row, however often it changed there.
        let is_this = |event: &Event| matches!(event, Event::Applied { channel: other, from_row, .. } if (*other, *from_row) == (channel, self.rows));
        events.retain(|event| !is_this(event));
        events.push(Event::Applied { channel, from_row: self.rows, calibration, reason });
    }

    pub fn end_episode(&mut self, setup: &Setup, events: &mut Vec<Event>) {
        let Some(&OpenEpisode { rows, off_pace, .. }) = self.episode.as_ref() else { return };
        self.tracker.pause(setup.belief());
        self.watch.after_refresh(setup, &self.tracker, self.rows - 1, events);
        events.push(Event::Episode(Box::new(EpisodeReport {
            rows,
            off_pace,
            posteriors: self.posteriors(setup),
            covariance: setup.covariance.then(|| self.tracker.covariance(setup.belief())),
            process_changed: self.tracker.abstaining,
            misfit: self.tracker.misfit,
            novelty: self.tracker.strangeness.overall,
        })));
        self.episode = None;
    }

    pub fn marginal(&self, channel: usize) -> std::borrow::Cow<'_, Marginal> {
        self.tracker.marginals[channel]
            .as_ref()
            .map_or_else(|| std::borrow::Cow::Owned(Marginal::ignorant()), std::borrow::Cow::Borrowed)
    }

    pub fn posteriors(&self, setup: &Setup) -> Vec<Posterior> {
        let posterior = |channel: usize| {
            let marginal = self.marginal(channel);
            let ((bias, gain), p_drift) = (setup.intervals(channel, &marginal), marginal.p_drift());
            let heard = self.learning && self.episode.as_ref().is_some_and(|episode| episode.heard[channel]);
            let verdict = match () {
                () if self.tracker.abstaining => Verdict::ProcessChange,
                () if !heard || self.tracker.is_broken(channel) || self.tracker.marginals[channel].is_none() => {
                    Verdict::Unknown
                }
                () if p_drift > LIKELY => Verdict::Drifted,
                () if marginal.may_be_beyond(setup.policies[channel].tolerance) < RULED_OUT => Verdict::Healthy,
                () => Verdict::Unknown,
            };
            let offset = bias.mean - (gain.mean - 1.0) * setup.belief().norms.mean[channel];
            let forecast = self.episode.as_ref().map_or(bias, |episode| episode.forecasts[channel]);
            Posterior { gain, offset, bias, p_drift, verdict, alarm: self.watch.has_drifted(channel), forecast }
        };
        (0..setup.belief().channels).map(posterior).collect()
    }
}
