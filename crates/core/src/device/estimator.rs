//! All of a device's filters, and the moves that advance them. Nothing else changes them, so a list
//! of moves can be played again with an anchor added or taken out.

use serde::{Deserialize, Serialize};

use super::setup::Setup;
use crate::calibration::Drift;
use crate::estimate::anchoring::AnchorObservation;
use crate::estimate::filter::{Boundary, Filter, ReadoutTime, SegmentInput, SegmentPosterior};
use crate::estimate::forecasting::EpisodePrior;
use crate::estimate::network::NetworkLikelihoods;
use crate::forecast::conformal::{ConformalScores, MvNormal, PackedNormal, truncated_variance};
use crate::forecast::prior::CohortPrior;
use crate::forecast::sufficient_stats::SufficientStats;
use crate::forecast::supplied::SuppliedForecast;
use crate::observation::SegmentStart;
use crate::observation::breaks::BreakStep;
use crate::observation::jumps::Jump;
use crate::observation::summary::SummaryStats;

/// The time between episodes counts as no more than this many of the usual.
const LONGEST_GAP: f64 = 64.0;
/// The least share by which one gap moves the device's usual one.
const GAP_RATE: f64 = 0.1;

#[derive(Clone, Serialize, Deserialize)]
pub enum FilterOp {
    /// An episode begins, or an endless one has lasted for another's worth.
    Round(Option<SuppliedForecast>),
    Seam,
    /// The channels are unmixed otherwise from now on, so all that was learned of their drift is void.
    Forget,
    Jump {
        group: usize,
        jumps: Vec<Jump>,
    },
    /// A segment has ended.
    Learn {
        start: SegmentStart,
        stage: usize,
        shapes: Vec<SummaryStats>,
        networks: NetworkLikelihoods,
    },
    /// Some channels' steps across a break.
    Cross(Vec<(usize, BreakStep)>),
    Anchor {
        id: Option<String>,
        channel: usize,
        anchor_observation: AnchorObservation,
    },
    /// A unit's own normal, as an earlier run learned it.
    Normal {
        group: usize,
        place: usize,
        normal: Drift,
    },
}

/// How an episode's estimate stands to the forecast that was made before it.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct ForecastScore {
    /// Mahalanobis's distance of the estimate, and the conformal set's; that may be infinite.
    pub score: f64,
    pub radius: f64,
    /// The geometric mean of the set's half axes, in sigmas.
    pub size: f64,
    pub log_density: f64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Estimator {
    pub filters: Vec<Filter>,
    pub round: u64,
    seed: u64,
    /// When this round began, and the logarithm of the usual time between rounds.
    began: f64,
    log_gap: f64,
    /// This round's forecast, and the radii of the sets round it.
    forecast: Vec<PackedNormal>,
    radii: Vec<f64>,
    /// Someone has reset a sensor in this round, which no forecast could know.
    disturbed: bool,
    taught: bool,
}

impl Estimator {
    pub fn new(setup: &Setup, seed: u64) -> Self {
        let filters = setup
            .observation()
            .groups
            .iter()
            .map(|group| Filter::new(group.layout.channels, setup.hindsight))
            .collect();
        let (forecast, radii) = Default::default();
        Self { filters, round: 0, seed, began: 0.0, log_gap: 0.0, forecast, radii, disturbed: false, taught: true }
    }

    /// The device's usual time between episodes, as a multiple of the reference's.
    pub fn usual_gap(&self) -> f64 {
        self.log_gap.exp()
    }

    /// Returns what each group measured, if the move is to learn.
    pub fn make(
        &mut self,
        setup: &Setup,
        prior: &CohortPrior,
        made: &FilterOp,
        moment: ReadoutTime,
        lessons: &mut Vec<SufficientStats>,
    ) -> Vec<SegmentPosterior> {
        let groups = &setup.observation().groups;
        match made {
            FilterOp::Round(supplied) => self.begin_round(setup, prior, supplied.as_ref(), moment, lessons),
            FilterOp::Forget => (self.filters, self.disturbed) = (Self::new(setup, self.seed).filters, true),
            FilterOp::Seam | FilterOp::Jump { .. } => {
                for (index, (filter, members)) in self.filters.iter_mut().zip(groups).enumerate() {
                    let boundary = match made {
                        FilterOp::Jump { group, jumps } if *group == index => Boundary::Jump(jumps),
                        _ => Boundary::Seam,
                    };
                    filter.predict(members, boundary);
                }
            }
            FilterOp::Learn { start, stage, shapes, networks } => {
                let measured = self.measure(setup, (*start, *stage), shapes, networks, moment, true);
                // What later segments of the round teach goes with the next one's lesson.
                if !std::mem::replace(&mut self.taught, true) {
                    let mut taught: Vec<_> = self.filters.iter_mut().map(Filter::take_lesson).collect();
                    lessons.extend(setup.teaches.then(|| SufficientStats::of_moves(self.round, &mut taught)));
                }
                return measured;
            }
            FilterOp::Cross(steps) => {
                for ((group, place), step) in
                    steps.iter().filter_map(|&(channel, step)| Some((setup.places[channel]?, step)))
                {
                    self.filters[group].cross(place, moment.age, step);
                }
            }
            &FilterOp::Normal { group, place, normal } => self.filters[group].set_normal(&groups[group], place, normal),
            &FilterOp::Anchor { channel, anchor_observation, .. } => {
                self.disturbed |= anchor_observation.resets();
                setup.places[channel].inspect(|&(group, place)| {
                    self.filters[group].anchor(&groups[group], place, anchor_observation, moment)
                });
            }
        }
        Vec::new()
    }

    pub fn measure(
        &mut self,
        setup: &Setup,
        (start, stage): (SegmentStart, usize),
        shapes: &[SummaryStats],
        networks: &NetworkLikelihoods,
        moment: ReadoutTime,
        last: bool,
    ) -> Vec<SegmentPosterior> {
        let observation = setup.observation();
        let measure = |(index, (filter, group)): (usize, (&mut Filter, &crate::observation::Group))| {
            let (stage, network) = (&group.stages(start)[stage], networks.get(index).and_then(Option::as_ref));
            filter.measure(group, &SegmentInput { stage, norms: &observation.norms, shapes, network, moment }, last)
        };
        self.filters.iter_mut().zip(&observation.groups).enumerate().map(measure).collect()
    }

    fn begin_round(
        &mut self,
        setup: &Setup,
        prior: &CohortPrior,
        supplied: Option<&SuppliedForecast>,
        moment: ReadoutTime,
        lessons: &mut Vec<SufficientStats>,
    ) {
        let mut gap = 1.0;
        if self.round > 0 {
            let passed = (moment.age - self.began).max(1e-9).ln() - self.log_gap;
            // One long stop does not change what is usual, but the reference's pace is only a guess.
            let limit = if self.round == 1 { f64::MAX } else { setup.tuning().unusual_gap.ln() };
            self.log_gap += GAP_RATE.max(1.0 / self.round as f64) * passed.clamp(-limit, limit);
            if passed.abs() > setup.tuning().unusual_gap.ln() && self.round > 1 {
                gap = passed.exp().clamp(LONGEST_GAP.recip(), LONGEST_GAP);
            }
            if setup.teaches {
                let scores = (self.taught && !self.disturbed).then(|| self.scores(setup, moment));
                lessons.push(SufficientStats::of_scores(self.round, scores.as_ref()));
            }
        }
        let (groups, settings) = (&setup.observation().groups, &setup.fleet);
        let judged = groups.iter().map(|group| group.layout.channels).sum();
        let truncation = if settings.truncate { truncated_variance(judged, prior.radii[0]) } else { 1.0 };
        for ((filter, group), prior) in self.filters.iter_mut().zip(groups).zip(&prior.groups) {
            filter.predict(group, Boundary::Episode(EpisodePrior { prior, settings, gap, supplied }));
        }
        self.forecast = self.spreads(setup, moment).iter().map(PackedNormal::new).collect();
        self.filters.iter_mut().filter(|_| truncation < 1.0).for_each(|filter| filter.confine(truncation));
        self.radii = prior.radii.clone();
        (self.round, self.began, self.disturbed, self.taught) = (self.round + 1, moment.age, false, false);
    }

    /// This round's, by group.
    pub fn forecast(&self) -> Vec<MvNormal> {
        self.forecast.iter().map(PackedNormal::unpack).collect()
    }

    /// One group's forecast, and the radius of the conformal set if that is bounded.
    pub fn set(&self, group: usize) -> Option<(MvNormal, f64)> {
        Some((self.forecast.get(group)?.unpack(), *self.radii.first().filter(|radius| radius.is_finite())?))
    }

    /// The posterior of each group.
    pub fn spreads(&self, setup: &Setup, moment: ReadoutTime) -> Vec<MvNormal> {
        self.filters
            .iter()
            .zip(&setup.observation().groups)
            .map(|(filter, group)| filter.spread(group, moment))
            .collect()
    }

    /// `moment` is when the next round begins.
    fn scores(&self, setup: &Setup, moment: ReadoutTime) -> ConformalScores {
        let (mut joint, mut channels) = (0.0, vec![None; setup.places.len()]);
        let posteriors = self.spreads(setup, ReadoutTime { age: self.began, ..moment });
        for ((forecast, posterior), group) in self.forecast().iter().zip(posteriors).zip(&setup.observation().groups) {
            let truth = posterior.draw(self.seed ^ (self.round << 16) ^ group.columns[0] as u64);
            joint += forecast.distance(&truth).0;
            for (place, &channel) in group.channels().iter().enumerate() {
                channels[channel] = Some((truth[place] - forecast.mean[place]).abs() / forecast.deviation(place));
            }
        }
        ConformalScores { joint: joint.sqrt(), channels }
    }

    pub fn fit(&self, posteriors: &[MvNormal]) -> ForecastScore {
        let (mut squares, mut half_log_det, mut size) = (0.0, 0.0, 0.0);
        for (forecast, posterior) in self.forecast().iter().zip(posteriors) {
            let (distance, volume) = forecast.distance(&posterior.mean);
            (squares, half_log_det, size) =
                (squares + distance, half_log_det + volume, size + forecast.mean.len() as f64);
        }
        let radius = self.radii.first().copied().unwrap_or(f64::INFINITY);
        let log_density = -0.5 * (squares + size * std::f64::consts::TAU.ln()) - half_log_det;
        ForecastScore {
            score: squares.sqrt(),
            radius,
            size: radius * (half_log_det / size.max(1.0)).exp(),
            log_density,
        }
    }

    /// The centre and half the width of each channel's conformal interval, if it is bounded.
    pub fn conformal(&self, setup: &Setup) -> Vec<Option<(f64, f64)>> {
        let forecast = self.forecast();
        let of = |channel: usize| {
            let (group, place) = setup.places[channel]?;
            let radius = self.radii.get(channel + 1).filter(|radius| radius.is_finite())?;
            Some((forecast[group].mean[place], radius * forecast[group].deviation(place)))
        };
        (0..setup.places.len()).map(of).collect()
    }
}
