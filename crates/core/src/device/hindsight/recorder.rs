//! What the causal pass keeps of one device for hindsight.

use serde::{Deserialize, Serialize};

use super::change_point::{ChangePoint, ChangePointSearch};
use super::visits::{CandidateJump, Visit};
use crate::calibration::Drift;
use crate::decision::Cause;
use crate::device::alarms::Alarm;
use crate::device::clock::DeviceClock;
use crate::device::estimator::Estimator;
use crate::device::event::DeviceEvent;
use crate::device::report::EpisodeReport;
use crate::device::setup::Setup;
use crate::estimate::anchoring::AnchorObservation;
use crate::estimate::smoother::SmootherLink;
use crate::observation::Group;
use crate::observation::breaks::BreakStep;
use crate::observation::jumps::BlockMeans;
use crate::observation::screen::Screen;

/// The rows from one prediction to the next.
#[derive(Clone, Serialize, Deserialize)]
pub struct RecordedSegment {
    pub rows: std::ops::Range<u64>,
    /// The device's age at the first row and at the last.
    pub first_age: f64,
    pub last_age: f64,
    pub extra_variance: f64,
    /// These lists are sorted by channel.
    pub links: Vec<(usize, SmootherLink)>,
    pub steps: Vec<(usize, ChangePoint)>,
    /// The unit's own normal, where anchors have shown one.
    pub normals: Vec<(usize, Drift)>,
    /// It was ended by a step, so its estimate is of the rows before that.
    pub cut_short: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Recorder {
    pub segments: Vec<RecordedSegment>,
    /// By channel.
    pub visits: Vec<Vec<Visit>>,
    pub breaks: Vec<Vec<CandidateJump>>,
    /// The rows at which the decision changed, and to what.
    pub causes: Vec<Vec<(u64, Cause)>>,
    /// Each with its row.
    pub alarms: Vec<(u64, Alarm)>,
    pub episodes: Vec<EpisodeReport>,
    change_points: ChangePointSearch,
    began: Option<DeviceClock>,
    last_age: f64,
}

impl Recorder {
    pub fn new(setup: &Setup) -> Self {
        let channels = setup.places.len();
        Self {
            visits: vec![Vec::new(); channels],
            breaks: vec![Vec::new(); channels],
            causes: vec![Vec::new(); channels],
            change_points: ChangePointSearch::new(channels),
            ..Self::default()
        }
    }

    pub fn see(&mut self, groups: &[Group], screen: &Screen, blocks: &BlockMeans, finished: usize, now: DeviceClock) {
        self.last_age = now.time.age;
        self.change_points.see(groups, screen, blocks, finished, now);
    }

    /// Ends the open segment. The row at `now` is the next one's first.
    pub fn end_segment(&mut self, setup: &Setup, estimator: &Estimator, now: DeviceClock, cut_short: bool) {
        let Some(began) = self.began.replace(now) else { return };
        let mut links = Vec::new();
        for (filter, group) in estimator.filters.iter().zip(&setup.observation().groups) {
            links.extend(filter.links(group, now.time).into_iter().map(|(place, link)| (group.columns[place], link)));
        }
        links.sort_by_key(|(channel, _)| *channel);
        let normal = |(channel, place): (usize, &Option<(usize, usize)>)| {
            let (group, place) = (*place)?;
            (!self.visits[channel].is_empty()).then(|| (channel, estimator.filters[group].normal(place)))
        };
        let normals = setup.places.iter().enumerate().filter_map(normal).collect();
        self.segments.push(RecordedSegment {
            rows: began.row..now.row,
            first_age: began.time.age,
            last_age: self.last_age.max(began.time.age),
            extra_variance: now.time.extra_variance,
            links,
            steps: self.change_points.take(),
            normals,
            cut_short,
        });
    }

    pub fn decide(&mut self, channel: usize, row: u64, cause: Cause) {
        if self.causes[channel].last().map_or(Cause::None, |last| last.1) != cause {
            self.causes[channel].push((row, cause));
        }
    }

    pub fn cross(&mut self, steps: &[(usize, BreakStep)], row: u64, age: f64) {
        // A step within the process's own scatter is no evidence of a jump.
        for &(channel, step) in steps.iter().filter(|(_, step)| step.size.abs() > 2.0 * step.distribution.scale) {
            self.breaks[channel].push(CandidateJump { row, age, step, at_break: !step.is_sharp });
        }
    }

    /// Records an anchor that `estimator` has just used.
    pub fn visit(
        &mut self,
        setup: &Setup,
        estimator: &Estimator,
        channel: usize,
        anchor_observation: AnchorObservation,
        row: u64,
        age: f64,
    ) {
        let Some((group, place)) = setup.places[channel] else { return };
        let Some(found) = estimator.filters[group].anchor_prior_of(place, age) else { return };
        let resets = anchor_observation.resets();
        self.visits[channel].push(Visit { row, age, found, resets });
    }

    pub fn keep<'a>(&mut self, events: impl Iterator<Item = &'a DeviceEvent>, row: u64) {
        for event in events {
            match event {
                DeviceEvent::Alarm(alarm) => self.alarms.push((row, alarm.clone())),
                DeviceEvent::Episode(report) => self.episodes.push(EpisodeReport::clone(report)),
                _ => {}
            }
        }
    }
}
