//! Carries one group's hypotheses through one device's segments.

use serde::{Deserialize, Serialize};

use super::anchor_filter::AnchorFilter;
use super::anchor_state::AnchorState;
use super::anchoring::{AnchorObservation, AnchorUpdate};
use super::beam::Beam;
use super::forecasting::{EpisodePrior, ForecastState};
use super::hypothesis::{
    BIAS, Hypothesis, LAST_BIAS, LAST_GAIN, MEMORY, NORMAL_BIAS, SLOTS, Transition, entries, entry, merge, pair_in,
};
use super::marginal::Marginal;
use super::measurement::Measurement;
use super::memory::MemoryUpdate;
use super::network::NetworkLikelihood;
use super::predict;
use super::proposals::ProposalPrior;
use super::readout::{AnchorPrior, Readout, healthy};
use super::search::{HypothesisSearch, WeightedHypothesis};
use super::smoother::{SmootherLink, links};
use super::update::{Candidates, Update};
use crate::calibration::{Drift, FRESH_SIZE};
use crate::forecast::Regime;
use crate::forecast::conformal::MvNormal;
use crate::forecast::history::History;
use crate::numeric::softmax;
use crate::observation::breaks::BreakStep;
use crate::observation::jumps::Jump;
use crate::observation::norms::ColumnNorms;
use crate::observation::summary::SummaryStats;
use crate::observation::{Group, Stage, TELLING_SHARE};
use crate::packed::PerChannel;

/// A hypothesis with less of the weight than this is dropped.
const FORGOTTEN: f64 = 1e-6;
/// The same for a hypothesis of single faults, which is cheap to propose again.
const FORGOTTEN_FAULT: f64 = 1e-4;
/// The most hypotheses that outlive a segment.
const BEAM: usize = 10;
/// An anchor from so many episodes before a device's first row no longer vouches for that row: drift
/// since then is likelier than a unit that differs.
pub const STALE_EPISODES: f64 = 2.0;
/// And one from so many says nothing at all: the sensor has likely been serviced since.
const FORGOTTEN_EPISODES: f64 = 100.0;

/// What is unexpected is looked for this much more widely than is usual, before the rows and after them.
const UNEXPECTED: f64 = 1.4;

#[derive(Clone, Serialize, Deserialize)]
pub struct Filter {
    /// The prior for the current segment, likeliest first; or between segments, the posterior.
    beam: Beam,
    forecasting: ForecastState,
    /// How many episodes' worth of rows each channel's memories rest on.
    seen: Vec<f64>,
    segments: u64,

    outside: PerChannel<AnchorState>,
    /// The channels whose drift an anchor has settled for this segment, and those that it found healthy.
    anchored: Vec<bool>,
    cleared: Vec<bool>,
    /// Every hypothesis keeps the drift of the segment before, for hindsight.
    linked: bool,
    /// The group has a network, but the last segment was learned without it.
    unaided: bool,
    /// An anchor, in this run or an earlier one, may have shown a normal.
    has_normals: bool,
}

/// What lies between two segments.
#[derive(Clone, Copy)]
pub enum Boundary<'a> {
    /// A new episode, or a whole episode's worth of an endless one.
    Episode(EpisodePrior<'a>),
    /// Nothing: the episode goes on.
    Seam,
    /// A step in mid-episode, of one of these channels.
    Jump(&'a [Jump]),
}

/// When a posterior is read, and how far the model can be trusted then.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct ReadoutTime {
    /// In usual episodes since the device's first row.
    pub age: f64,
    /// Extra variance of the lasting model error.
    pub extra_variance: f64,
}

/// A segment so far.
pub struct SegmentInput<'a> {
    pub stage: &'a Stage,
    pub norms: &'a ColumnNorms,
    pub shapes: &'a [SummaryStats],
    pub network: Option<&'a NetworkLikelihood>,
    pub moment: ReadoutTime,
}

pub struct SegmentPosterior {
    pub marginals: Vec<Marginal>,
    /// The variance left unexplained, as a multiple of the reference's.
    pub misfit: f64,
    /// The chance that the segment is no opening after all.
    pub began_late: f64,
}

/// The variance that a channel's lasting error regains while its group's network is silent.
fn unaided(group: &Group, channel: usize, is_silent: bool) -> f64 {
    group.nonlinear.as_ref().filter(|_| is_silent).map_or(0.0, |nonlinear| nonlinear.unaided[channel])
}

impl Filter {
    pub fn new(channels: usize, linked: bool) -> Self {
        Self {
            beam: Beam::new(&[Hypothesis::healthy(channels)]),
            forecasting: ForecastState::new(channels),
            seen: vec![0.0; channels],
            segments: 0,

            outside: PerChannel::default(),
            anchored: vec![false; channels],
            cleared: vec![false; channels],
            linked,
            unaided: false,
            has_normals: false,
        }
    }

    pub fn predict(&mut self, group: &Group, boundary: Boundary<'_>) {
        let hypotheses = self.settled_hypotheses();
        let beam = match boundary {
            Boundary::Episode(outlook) => {
                self.forecasting.predict(hypotheses, group, outlook, self.segments == 0, self.linked)
            }
            Boundary::Seam => Beam::new(&hypotheses),
            Boundary::Jump(jumps) => Beam::new(&merge(
                jumps.iter().flat_map(|&jump| predict::after_jump(&hypotheses, group, jump)).collect(),
            )),
        };
        self.beam = beam.normalised();
        self.segments += 1;
        if !matches!(boundary, Boundary::Seam) {
            self.anchored.fill(false);
            self.cleared.fill(false);
        }
    }

    /// Truncates the prior, which leaves this share of its variance. Shocks, fresh calibrations and
    /// new jumps are the safety component, and stay whole.
    pub fn confine(&mut self, variance_left: f64) {
        self.beam.change_each(|hypothesis| {
            if hypothesis.transition != Transition::Shock && hypothesis.regime != Regime::Redraw {
                for entry in entries(hypothesis.channels(), BIAS) {
                    hypothesis.state.mix_covariance(entry, variance_left.sqrt(), &[]);
                }
            }
        });
    }

    /// How the unit itself differs from the reference's in a channel, as far as anchors have shown.
    pub fn normal(&self, channel: usize) -> Drift {
        let share = |hypothesis: &Hypothesis<usize>| {
            pair_in(&self.beam.mean(hypothesis), channel, NORMAL_BIAS) * hypothesis.weight
        };
        self.beam.outlines().iter().fold(Drift::NONE, |sum, hypothesis| sum + share(hypothesis))
    }

    /// [`Filter::normal`] of every channel, with each hypothesis unpacked once.
    pub fn normals(&self) -> Vec<Drift> {
        let mut normals = vec![Drift::NONE; self.seen.len()];
        if !self.has_normals {
            return normals;
        }
        for hypothesis in self.beam.outlines() {
            let mean = self.beam.mean(hypothesis);
            for (channel, normal) in normals.iter_mut().enumerate() {
                *normal = *normal + pair_in(&mean, channel, NORMAL_BIAS) * hypothesis.weight;
            }
        }
        normals
    }

    /// Takes up a normal that an earlier run learned.
    pub fn set_normal(&mut self, group: &Group, channel: usize, normal: Drift) {
        self.has_normals = true;
        self.beam.change_each(|hypothesis| {
            hypothesis.add_process_noise(group, channel, NORMAL_BIAS, healthy(group, channel, 0.0, None).unseen);
            hypothesis.state.mean[entry(channel, NORMAL_BIAS)..][..2].copy_from_slice(&[normal.bias, normal.log_gain]);
        });
    }

    /// The hypotheses, less what mattered in the last segment only, and the unlikely ones.
    fn settled_hypotheses(&self) -> Vec<Hypothesis> {
        let mut hypotheses = self.beam.hypotheses();
        for hypothesis in &mut hypotheses {
            let passed: Vec<usize> =
                hypothesis.faults.iter().filter(|(_, fault)| !fault.is_drift()).map(|&(channel, _)| channel).collect();
            if !passed.is_empty() {
                hypothesis.reset(|channel| passed.contains(&channel));
                hypothesis.state.fix_at_mean(|entry| entry % SLOTS >= MEMORY && passed.contains(&(entry / SLOTS)));
                hypothesis.faults.retain(|(_, fault)| fault.is_drift());
            }
            hypothesis.state.clear(|entry| matches!(entry % SLOTS, LAST_BIAS | LAST_GAIN));
            (hypothesis.transition, hypothesis.origin) = (Transition::Plain, [0.0; 4]);
        }
        let mut hypotheses = merge(hypotheses);
        hypotheses.retain(|hypothesis| {
            hypothesis.weight > if hypothesis.faults.is_empty() { FORGOTTEN } else { FORGOTTEN_FAULT }
        });
        hypotheses.truncate(BEAM);
        hypotheses.iter_mut().filter(|_| self.linked).for_each(Hypothesis::keep_last);
        hypotheses
    }

    pub fn anchor(
        &mut self,
        group: &Group,
        channel: usize,
        anchor_observation: AnchorObservation,
        moment: ReadoutTime,
    ) {
        if moment.age < -FORGOTTEN_EPISODES {
            return;
        }
        let known = self.anchor_prior_of(channel, moment.age);
        // The lasting error may have moved the unit's normal since the last anchor, unless that was just now.
        let normal = healthy(group, channel, moment.extra_variance, known).unseen;
        if group.tuning.track > 0.0 {
            self.outside.change(channel, |outside| outside.anchor(moment.age, anchor_observation));
        }
        if moment.age < -STALE_EPISODES {
            return;
        }
        (self.anchored[channel], self.cleared[channel]) = (true, anchor_observation.finds_healthy());
        if anchor_observation.resets() {
            self.forecasting.forget(channel, anchor_observation == AnchorObservation::Reset { replaced: true });
        }
        self.has_normals = true;
        let anchoring =
            AnchorUpdate { group, channel, anchor_observation, normal, all_healthy: !self.cleared.contains(&false) };
        self.beam = Beam::new(&anchoring.apply(self.beam.hypotheses()));
    }

    /// Takes one channel's step across a break in the rows.
    pub fn cross(&mut self, channel: usize, age: f64, step: BreakStep) {
        self.outside.change(channel, |outside| outside.cross(age, step));
    }

    pub fn is_supplied(&self, channel: usize) -> bool {
        self.forecasting.is_supplied(channel)
    }

    pub fn track(&self, channel: usize) -> Option<&AnchorFilter> {
        self.outside.get(channel)?.track()
    }

    /// Takes what the segments since the last call have taught.
    pub fn take_lesson(&mut self) -> History {
        self.forecasting.take_lesson()
    }

    fn anchor_prior_of(&self, channel: usize, age: f64) -> Option<AnchorPrior> {
        self.outside.get(channel)?.anchor_prior(age)
    }

    fn anchor_priors(&self, age: f64) -> Vec<Option<AnchorPrior>> {
        let of = |channel: usize| {
            let anchors = self.anchor_prior_of(channel, age);
            self.forecasting.supplied(channel).filter(|_| !self.anchored[channel]).or(anchors)
        };
        (0..self.seen.len()).map(of).collect()
    }

    fn read<T>(&self, group: &Group, moment: ReadoutTime, read: impl FnOnce(Readout<'_>) -> T) -> T {
        read(Readout {
            group,
            extra_variances: &(0..self.seen.len())
                .map(|channel| [moment.extra_variance + unaided(group, channel, self.unaided); 2])
                .collect::<Vec<_>>(),
            anchor_priors: &self.anchor_priors(moment.age),
            seen: &self.seen,
            prior_odds: self.forecasting.expected.prior_odds(&group.tuning),
        })
    }

    /// What is believed without a new measurement.
    pub fn prior_marginals(&self, group: &Group, moment: ReadoutTime) -> Vec<Marginal> {
        self.read(group, moment, |readout| {
            let mut marginals = readout.healthy();
            for hypothesis @ Hypothesis { weight, state, .. } in &self.beam.reported() {
                readout.add(&mut marginals, hypothesis, *weight, &state.mean, |entry| {
                    state.covariance_of(entry, entry).max(0.0)
                });
            }
            marginals
        })
    }

    pub fn spread(&self, group: &Group, moment: ReadoutTime) -> MvNormal {
        self.read(group, moment, |readout| readout.spread(&self.beam.reported()))
    }

    pub fn links(&self, group: &Group, moment: ReadoutTime) -> Vec<(usize, SmootherLink)> {
        self.read(group, moment, |readout| links(&self.beam.reported(), readout))
    }

    /// The posterior given the segment so far. With `last`, the segment ends here and is learned.
    pub fn measure(&mut self, group: &Group, reading: &SegmentInput<'_>, last: bool) -> SegmentPosterior {
        let seen = Measurement::new(group, reading.stage, reading.norms, reading.shapes, &self.seen);
        let ReadoutTime { age, extra_variance } = reading.moment;
        let odds =
            ProposalPrior { expected: &self.forecasting.expected, first: self.segments == 1, anchored: &self.anchored };
        let network = reading.network;
        let mut weighed = HypothesisSearch { beam: &mut self.beam, seen: &seen, network, odds, last }.run();
        // A hypothesis whose arithmetic has broken down is no evidence, and must not spoil the others.
        weighed.retain(|one| one.log_weight.is_finite() && one.mean().iter().all(|value| value.is_finite()));
        if weighed.is_empty() {
            return SegmentPosterior {
                marginals: self.prior_marginals(group, reading.moment),
                misfit: f64::MAX,
                began_late: 0.0,
            };
        }
        let mut shares: Vec<f64> = weighed.iter().map(|one| one.log_weight).collect();
        softmax(&mut shares);
        let extra_variances = |channel: usize| {
            let extra_variance = extra_variance + unaided(group, channel, network.is_none());
            let blind = extra_variance + seen.blindness(channel);
            // A channel that is absent now is still known from before.
            [if seen.observed[channel].shape.present { blind } else { extra_variance }, blind]
        };
        if (last || reading.stage.share >= TELLING_SHARE) && group.tuning.leaps > 0.0 {
            self.judge_leaps(&seen, reading.moment, last);
        }
        let (extra_variances, anchor_priors) =
            ((0..self.seen.len()).map(extra_variances).collect::<Vec<_>>(), self.anchor_priors(age));
        let episodes = self.seen.clone();
        let readout = Readout {
            group,
            extra_variances: &extra_variances,
            anchor_priors: &anchor_priors,
            seen: &episodes,
            prior_odds: self.forecasting.expected.prior_odds(&group.tuning),
        };
        let (mut marginals, mut misfit, mut began_late) = (readout.healthy(), 0.0, 0.0);
        marginals
            .iter_mut()
            .filter(|_| network.is_some())
            .for_each(|marginal| marginal.scale *= group.tuning.network_variance);
        for (one @ WeightedHypothesis { hypothesis, update, .. }, &weight) in weighed.iter().zip(&shares) {
            readout.add(&mut marginals, hypothesis, weight, one.mean(), |entry| one.variance(entry));
            let late = update.fits.iter().filter(|fit| seen.candidates[fit.candidate].trained.began_late);
            began_late += weight * late.map(|fit| fit.share).sum::<f64>();
            misfit += weight * update.best().solved.noise;
        }
        if last {
            let hypotheses = self.learn(&seen, weighed, &shares);
            self.forecasting.learn(&hypotheses, Readout { prior_odds: 1.0, ..readout });
            self.beam = Beam::new(&hypotheses);
            self.anchored.fill(false);
            self.unaided = network.is_none();
        }
        SegmentPosterior { marginals, misfit, began_late }
    }

    /// The linear posterior if every channel had just taken a fresh calibration, whatever was expected.
    pub fn unexpected(&self, group: &Group, reading: &SegmentInput<'_>) -> Option<MvNormal> {
        let seen = Measurement::new(group, reading.stage, reading.norms, reading.shapes, &self.seen);
        let mut hypothesis =
            predict::fresh(self.beam.hypothesis(self.beam.outlines().first()?), group, FRESH_SIZE * UNEXPECTED);
        Update::new(&hypothesis.state, &seen, &Candidates::All).apply(&mut hypothesis.state);
        let MvNormal { mean, covariance } = hypothesis.state.block(&entries(hypothesis.channels(), BIAS));
        Some(MvNormal { mean, covariance: covariance * UNEXPECTED * UNEXPECTED })
            .filter(|spread| spread.covariance.iter().chain(&spread.mean).all(|value| value.is_finite()))
    }

    fn judge_leaps(&mut self, seen: &Measurement<'_>, ReadoutTime { age, extra_variance }: ReadoutTime, last: bool) {
        let leapt: Vec<usize> =
            self.outside.iter().filter(|(_, outside)| outside.needs_level()).map(|(channel, _)| channel).collect();
        if leapt.is_empty() {
            return;
        }
        let bias = |(channel, outside): (usize, &AnchorState)| Some((channel, outside.anchor_prior(age)?.mean?.bias));
        let known: Vec<(usize, f64)> = self.outside.iter().filter_map(bias).collect();
        for channel in leapt {
            let discrepancy = &seen.group.discrepancy;
            let error = (discrepancy.error(channel).bias.powi(2) + extra_variance + seen.blindness(channel)).sqrt();
            if let Some(level) = seen.level(channel, &known) {
                self.outside.change(channel, |outside| outside.judge(age, level, error, last));
            }
        }
    }

    /// Returns the posterior.
    fn learn(&mut self, seen: &Measurement<'_>, weighed: Vec<WeightedHypothesis>, shares: &[f64]) -> Vec<Hypothesis> {
        let remembering = MemoryUpdate::new(seen, &self.seen);
        let posterior = |(weighed, &share): (WeightedHypothesis, &f64)| {
            let mut hypothesis = weighed.into_posterior(share);
            remembering.update(&mut hypothesis);
            hypothesis
        };
        let hypotheses =
            weighed.into_iter().zip(shares).filter(|(_, share)| **share > FORGOTTEN).map(posterior).collect();
        for (so_far, observed) in self.seen.iter_mut().zip(&seen.observed) {
            *so_far += if observed.shape.present { seen.stage.share } else { 0.0 };
        }
        hypotheses
    }
}
