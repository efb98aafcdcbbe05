//! Turns one device's rows into segments, and keeps the posterior up to date as they grow.

mod batch;
mod cutting;
mod smc;

use serde::{Deserialize, Serialize};

use super::crossing::BreakCrossing;
use super::estimator::FilterOp;
use super::journaled::JournaledFilter;
use super::setup::Setup;
use super::unmixer::{Unmixer, UnmixingRow};
use crate::calibration::Drift;
use crate::estimate::filter::Filter;
use crate::estimate::marginal::Marginal;
use crate::estimate::network::NetworkLikelihoods;
use crate::forecast::supplied::SuppliedForecast;
use crate::observation::breaks::BreakKind;
use crate::observation::jumps::BlockMeans;
use crate::observation::norms::RowWeight;
use crate::observation::novelty::NoveltyScore;
use crate::observation::screen::Screen;
use crate::observation::summary::{PackedStats, Summary, SummaryStats};
use crate::observation::{ObservationModel, SegmentStart, TELLING_SHARE};
use crate::tuning::Tuning;
use smc::SmcStates;

/// Only so many stages can show that an opening began late.
const FIRST_STAGES: usize = 3;
/// The share by which one segment moves the running measure of extrapolation.
const EXTRAPOLATION_RATE: f64 = 0.25;
/// The share of that which counts if the segments before were familiar.
const ODD_SEGMENT_SHARE: f64 = 0.2;

#[derive(Clone, Serialize, Deserialize)]
pub struct Tracker {
    pub screen: Screen,
    /// The posterior of each channel; empty for one that is in no group.
    pub marginals: Vec<Option<Marginal>>,
    /// How often they have been replaced, in this process.
    #[serde(skip)]
    pub revision: u64,
    /// The process has changed, so nothing is learned.
    pub process_changed: bool,
    /// The last measurement, if only a first glimpse, was too strange to use.
    pub abstaining: bool,
    /// The variance of the last residual, as a multiple of the reference's.
    pub misfit: f64,
    pub strangeness: NoveltyScore,
    /// How many measurements there have been, and whether the last was more than a glimpse.
    pub looks: u64,
    pub telling: bool,
    /// For how many looks each column's roughness has said nothing about its gain.
    noisy: Vec<u32>,
    pub journaled: JournaledFilter,
    pub crossing: Option<BreakCrossing>,
    pub unmixer: Option<Box<Unmixer>>,
    pub smc: Option<Box<SmcStates>>,
    summary: Summary,
    blocks: BlockMeans,
    segment: Option<OpenSegment>,
    /// Typical rows since the calibration was last given a chance to move.
    since_prediction: f64,
    /// The steps seen in that time.
    jumps: u32,
    /// How far beyond the reference the inputs have been of late.
    extrapolation: Option<f64>,
}

#[derive(Clone, Serialize, Deserialize)]
struct OpenSegment {
    start: SegmentStart,
    /// The next stage to reach.
    stage: usize,
    /// The shapes and network likelihoods at the last two stages, since a jump is noticed late and may spoil the newest.
    measured: Vec<(usize, PackedStats, NetworkLikelihoods)>,
}

impl Tracker {
    pub fn new(setup: &Setup, seed: u64) -> Self {
        let observation = setup.observation();
        Self {
            screen: Screen::new(observation.norms.mean.len()),
            marginals: vec![None; observation.channels],
            revision: 0,
            process_changed: false,
            abstaining: false,
            misfit: 1.0,
            strangeness: NoveltyScore::default(),
            noisy: vec![0; observation.norms.mean.len()],
            looks: 0,
            telling: false,
            journaled: JournaledFilter::new(setup, seed),
            crossing: None,
            unmixer: observation.coupling.as_ref().map(|coupling| Box::new(Unmixer::new(coupling))),
            smc: SmcStates::new(setup, seed),
            summary: Summary::default(),
            blocks: BlockMeans::default(),
            segment: None,
            since_prediction: 0.0,
            jumps: 0,
            extrapolation: None,
        }
    }

    /// Leaves the forecast in `marginals`.
    pub fn begin_episode(&mut self, setup: &Setup, supplied: Option<SuppliedForecast>) {
        self.pause(setup);
        self.journaled.make(setup, FilterOp::Round(supplied));
        (self.since_prediction, self.jumps) = (0.0, 0);
        self.open(setup, SegmentStart::Opening);
        self.adopt_prior(setup.observation());
    }

    /// Forgets all drift, and the open segment, and goes on from mid-episode.
    pub fn begin_anew(&mut self, setup: &Setup) {
        (self.segment, self.crossing, self.process_changed, self.abstaining) = (None, None, false, false);
        self.noisy.fill(0);
        self.journaled.make(setup, FilterOp::Forget);
        self.begin_episode(setup, None);
        self.open(setup, SegmentStart::Window);
    }

    /// How a channel is unmixed, if it is.
    pub fn mix(&self, channel: usize) -> Option<&UnmixingRow> {
        self.unmixer.as_ref()?.mix(channel)
    }

    /// How the unit itself differs from the reference's in each channel, as far as anchors have shown.
    pub fn normals(&self, setup: &Setup) -> Vec<Drift> {
        let by_group = Vec::from_iter(self.journaled.estimator.filters.iter().map(Filter::normals));
        setup.places.iter().map(|place| place.map_or(Drift::NONE, |(group, place)| by_group[group][place])).collect()
    }

    pub fn is_supplied(&self, setup: &Setup, channel: usize) -> bool {
        setup.places[channel].is_some_and(|(group, place)| self.journaled.estimator.filters[group].is_supplied(place))
    }

    /// In typical rows.
    pub fn rows_in_round(&self) -> f64 {
        self.since_prediction
    }

    /// The next row comes after a break of this kind.
    pub fn cross(&mut self, observation: &ObservationModel, kind: BreakKind) {
        let now = self.journaled.now;
        self.crossing = BreakCrossing::new(observation, kind, &self.screen, now.row, now.seconds);
    }

    /// A sensor is about to be reset, so the rows so far are of another calibration than the next.
    pub fn break_segment(&mut self, setup: &Setup) {
        if self.segment.is_none() || self.summary.length > 0.0 {
            self.pause(setup);
            self.go_on(setup);
        }
    }

    /// Reads the posterior again after an anchor.
    pub fn reconsider(&mut self, setup: &Setup) {
        match self.latest() {
            Some((start, stage, shapes)) => drop(self.measure(setup, (start, stage), &shapes, self.networks(), false)),
            None => self.adopt_prior(setup.observation()),
        }
    }

    /// What the linear belief last measured of the open segment.
    fn latest(&self) -> Option<(SegmentStart, usize, Vec<SummaryStats>)> {
        let segment = self.segment.as_ref()?;
        segment.measured.first().map(|(stage, shapes, _)| (segment.start, *stage, shapes.unpack()))
    }

    /// Networks look more often than the linear belief does. Returns whether the posterior was refreshed.
    fn look_between_stages(&mut self, setup: &Setup) -> bool {
        let Some((start, stage, shapes)) = self.latest() else { return false };
        self.sound(setup, start, stage, &shapes);
        self.measure(setup, (start, stage), &shapes, self.networks(), false);
        true
    }

    /// Learns what the open segment showed. The next row will not follow on from the last.
    pub fn pause(&mut self, setup: &Setup) {
        self.close(setup, 0.0);
        self.screen.interrupt();
        self.restart_blocks(setup.observation());
    }

    /// Returns whether the posterior was refreshed. [`Tracker::push_batch`] must stay in step with this.
    #[inline(always)]
    pub fn observe(&mut self, setup: &Setup, row: &[f64], tick: RowWeight) -> bool {
        let observation = setup.observation();
        self.screen.take(&observation.norms, row, tick);
        let finished = self.blocks.add(&self.screen);
        if let Some(recorder) = &mut self.journaled.recorder {
            recorder.see(observation, &self.screen, &self.blocks, finished, self.journaled.now);
        }
        let jumped =
            finished > 0 && self.jumps < setup.tuning().most_jumps as u32 && self.watch_for_jumps(setup, finished);
        if self.segment.is_none() {
            self.go_on(setup);
        }
        let crossed = self.crossing.is_some() && self.finish_crossing(setup, row);
        self.summary.add(&observation.norms, &self.screen, tick);
        let scouted = self.smc.is_some() && self.scout(setup, tick);
        self.since_prediction += tick.weight;
        let due = self.next_stage(observation).is_some_and(|length| self.summary.length >= length);
        if due {
            self.reach_stage(setup);
        }
        due || scouted && self.look_between_stages(setup) || jumped || crossed
    }

    /// The length at which the open segment is next measured.
    #[inline(always)]
    fn next_stage(&self, observation: &ObservationModel) -> Option<f64> {
        let segment = self.segment.as_ref()?;
        observation.schedule(segment.start).lengths.get(segment.stage).map(|&length| length as f64)
    }

    /// Whether a channel has long been unlike itself in a way that no gain and offset undo.
    pub fn is_broken(&self, setup: &Setup, channel: usize) -> bool {
        self.noisy[channel] >= setup.tuning().broken_looks as u32
    }

    /// Starts a segment in mid-episode. An episode that outlasts the reference's is given the
    /// same chances to drift as a run of ordinary ones.
    fn go_on(&mut self, setup: &Setup) {
        let observation = setup.observation();
        let whole = observation.whole_episode();
        let overdue = self.since_prediction >= if observation.seamless { whole } else { 2.0 * whole };
        self.journaled.make(setup, if overdue { FilterOp::Round(None) } else { FilterOp::Seam });
        if overdue {
            (self.since_prediction, self.jumps) = (0.0, 0);
        }
        self.open(setup, if observation.seamless { SegmentStart::Opening } else { SegmentStart::Window });
    }

    fn open(&mut self, setup: &Setup, start: SegmentStart) {
        let observation = setup.observation();
        self.summary.restart(observation.norms.mean.len());
        self.smc.iter_mut().for_each(|smc| smc.restart(observation));
        let too_soon = |&length: &usize| {
            start == SegmentStart::Window && (length as f64) < observation.whole_episode() / setup.tuning().patience
        };
        let stage = observation.schedule(start).lengths.partition_point(too_soon);
        self.segment = Some(OpenSegment { start, stage, measured: Vec::with_capacity(2) });
    }

    fn restart_blocks(&mut self, observation: &ObservationModel) {
        let sizes = observation.groups.iter().map(|group| group.jumps.len()).max().unwrap_or(0);
        self.blocks.restart(observation.norms.mean.len(), sizes);
    }

    fn reach_stage(&mut self, setup: &Setup) {
        let observation = setup.observation();
        let Some(mut segment) = self.segment.take() else { return };
        let lengths = &observation.schedule(segment.start).lengths;
        let stage = lengths.partition_point(|&length| length as f64 <= self.summary.length) - 1;
        let (shapes, last) = (self.summary.shapes(&observation.norms), stage + 1 == lengths.len());
        // Only the first rows can show that logging began late, and windows share their lengths.
        let may_be_late =
            segment.start == SegmentStart::Opening && stage < FIRST_STAGES.min(observation.windows.lengths.len() - 1);
        let is_strange_as =
            |start: SegmentStart| is_strange(observation.schedule(start).novelty[stage].judge(&shapes), setup.tuning());
        if may_be_late && is_strange_as(SegmentStart::Opening) && !is_strange_as(SegmentStart::Window) {
            segment.start = SegmentStart::Window;
        }
        self.sound(setup, segment.start, stage, &shapes);
        if self.measure(setup, (segment.start, stage), &shapes, self.networks(), last) > setup.tuning().late_start
            && may_be_late
        {
            segment.start = SegmentStart::Window;
        }
        self.looks += 1;
        if !last {
            segment.stage = stage + 1;
            segment.measured.truncate(1);
            segment.measured.insert(0, (stage, PackedStats::new(&shapes), self.networks()));
            self.segment = Some(segment);
        }
    }

    /// Ends the segment with its last stage that lies at least `spoiled` rows back.
    fn close(&mut self, setup: &Setup, spoiled: f64) {
        let observation = setup.observation();
        let Some(OpenSegment { start, measured, .. }) = self.segment.take() else { return };
        let sound = |stage: usize| observation.schedule(start).lengths[stage] as f64 <= self.summary.length - spoiled;
        if let Some((stage, shapes, networks)) = measured.into_iter().find(|(stage, ..)| sound(*stage)) {
            let networks = if spoiled == 0.0 { self.networks() } else { networks };
            self.measure(setup, (start, stage), &shapes.unpack(), networks, true);
        }
    }

    /// Returns the chance that an opening began late.
    fn measure(
        &mut self,
        setup: &Setup,
        (start, stage): (SegmentStart, usize),
        shapes: &[SummaryStats],
        networks: NetworkLikelihoods,
        last: bool,
    ) -> f64 {
        let observation = setup.observation();
        let schedule = observation.schedule(start);
        self.strangeness = schedule.novelty[stage].judge(shapes);
        self.telling = schedule.lengths[stage] as f64 >= TELLING_SHARE * observation.whole_episode();
        if self.telling {
            self.process_changed = self.strangeness.overall > setup.tuning().most_novelty;
            schedule.novelty[stage].mark_noisy(shapes, &mut self.noisy);
        }
        self.abstaining = self.process_changed || !self.telling && is_strange(self.strangeness, setup.tuning());
        let mut began_late = 0f64;
        if self.abstaining {
            self.adopt_prior(observation);
        } else {
            (self.journaled.now.moment.extra_variance, self.misfit) = (self.extrapolation_error(setup), 0.0);
            let heard = |(shape, &noisy): (&SummaryStats, &u32)| SummaryStats {
                present: shape.present && noisy < setup.tuning().broken_looks as u32,
                rough: shape.rough.filter(|_| noisy == 0),
                ..*shape
            };
            let shapes: Vec<SummaryStats> = shapes.iter().zip(&self.noisy).map(heard).collect();
            let measured = match last {
                true => self.journaled.make(setup, FilterOp::Learn { start, stage, shapes, networks }),
                false => self.journaled.estimator.measure(
                    setup,
                    (start, stage),
                    &shapes,
                    &networks,
                    self.journaled.now.moment,
                    false,
                ),
            };
            self.revision += 1;
            for (measured, group) in measured.into_iter().zip(&observation.groups) {
                (self.misfit, began_late) = (self.misfit.max(measured.misfit), began_late.max(measured.began_late));
                adopt(&mut self.marginals, &mut self.screen, group.channels(), measured.marginals);
            }
        }
        if last {
            self.smc.iter_mut().for_each(|smc| smc.rest());
            let lately = self.extrapolation.get_or_insert(self.strangeness.extrapolation);
            *lately += EXTRAPOLATION_RATE * (self.strangeness.extrapolation - *lately);
        }
        began_late
    }

    /// The variance of the model error that comes of running beyond the reference. One odd
    /// segment is mostly let off.
    fn extrapolation_error(&self, setup: &Setup) -> f64 {
        let now = self.strangeness.extrapolation;
        setup.tuning().extrapolation_error.powi(2)
            * now.min(self.extrapolation.unwrap_or(now)).max(now * ODD_SEGMENT_SHARE)
    }

    fn adopt_prior(&mut self, observation: &ObservationModel) {
        self.revision += 1;
        for (filter, group) in self.journaled.estimator.filters.iter().zip(&observation.groups) {
            adopt(
                &mut self.marginals,
                &mut self.screen,
                group.channels(),
                filter.prior_marginals(group, self.journaled.now.moment),
            );
        }
    }
}

fn is_strange(strangeness: NoveltyScore, tuning: &Tuning) -> bool {
    strangeness.overall > tuning.most_novelty || strangeness.extrapolation > tuning.strange_start
}

fn adopt(all: &mut [Option<Marginal>], screen: &mut Screen, channels: &[usize], marginals: Vec<Marginal>) {
    for (&channel, mut marginal) in channels.iter().zip(marginals) {
        marginal.parts.shrink_to_fit();
        screen.gain[channel] = marginal.mean().log_gain.exp();
        all[channel] = Some(marginal);
    }
}
