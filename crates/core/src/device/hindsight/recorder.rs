//! What the causal pass keeps of one device for hindsight.

use serde::{Deserialize, Serialize};

use super::change_point::{ChangePoint, ChangePointSearch};
use super::visits::{CandidateJump, Visit};
use crate::calibration::Drift;
use crate::decision::Cause;
use crate::device::DeviceEvent;
use crate::device::alarms::Alarm;
use crate::device::estimator::Estimator;
use crate::device::journaled::DeviceClock;
use crate::device::report::EpisodeReport;
use crate::device::setup::Setup;
use crate::estimate::anchoring::AnchorObservation;
use crate::estimate::smoother::SmootherLink;
use crate::observation::ObservationModel;
use crate::observation::breaks::BreakStep;
use crate::observation::jumps::BlockMeans;
use crate::observation::screen::Screen;

/// The rows from one prediction to the next.
#[derive(Clone, Serialize, Deserialize)]
pub struct RecordedSegment {
    pub rows: std::ops::Range<u64>,
    /// At its first row and at its last.
    pub ages: [f64; 2],
    pub extra_variance: f64,
    /// Each by rising channel.
    pub links: Vec<(usize, SmootherLink)>,
    pub steps: Vec<(usize, ChangePoint)>,
    /// The unit's own normal, where anchors have shown one.
    pub normals: Vec<(usize, Drift)>,
    /// It was ended by a step, so its estimate is of the rows before that.
    pub cut_short: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Recorder {
    pub stretches: Vec<RecordedSegment>,
    /// By channel.
    pub visits: Vec<Vec<Visit>>,
    pub breaks: Vec<Vec<CandidateJump>>,
    /// The rows at which the decision changed, and to what.
    pub causes: Vec<Vec<(u64, Cause)>>,
    /// Each with its row.
    pub alarms: Vec<(u64, Alarm)>,
    pub episodes: Vec<EpisodeReport>,
    locator: ChangePointSearch,
    began: Option<DeviceClock>,
    last_age: f64,
}

impl Recorder {
    pub fn new(setup: &Setup) -> Self {
        let channels = setup.places.len();
        let (stretches, alarms, episodes) = Default::default();
        let (visits, breaks) = (vec![Vec::new(); channels], vec![Vec::new(); channels]);
        Self {
            stretches,
            visits,
            breaks,
            causes: vec![Vec::new(); channels],
            alarms,
            episodes,
            locator: ChangePointSearch::new(channels),
            began: None,
            last_age: 0.0,
        }
    }

    pub fn see(
        &mut self,
        observation: &ObservationModel,
        screen: &Screen,
        blocks: &BlockMeans,
        finished: usize,
        now: DeviceClock,
    ) {
        self.last_age = now.moment.age;
        self.locator.see(observation, screen, blocks, finished, now.row, now.moment.age);
    }

    /// The row at `now` is the next stretch's first.
    pub fn end_stretch(&mut self, setup: &Setup, estimator: &Estimator, now: DeviceClock, cut_short: bool) {
        let Some(began) = self.began.replace(now) else { return };
        let mut links = Vec::new();
        for (filter, group) in estimator.filters.iter().zip(&setup.observation().groups) {
            links.extend(filter.links(group, now.moment).into_iter().map(|(place, link)| (group.columns[place], link)));
        }
        links.sort_by_key(|(channel, _)| *channel);
        let normal = |(channel, place): (usize, &Option<(usize, usize)>)| {
            let (group, place) = place.filter(|_| !self.visits[channel].is_empty())?;
            Some((channel, estimator.filters[group].normal(place)))
        };
        let normals = setup.places.iter().enumerate().filter_map(normal).collect();
        let (ages, steps) = ([began.moment.age, self.last_age.max(began.moment.age)], self.locator.take());
        self.stretches.push(RecordedSegment {
            rows: began.row..now.row,
            ages,
            extra_variance: now.moment.extra_variance,
            links,
            steps,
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
        // A step well within the process's own places nothing.
        steps
            .iter()
            .filter(|(_, step)| step.size.abs() > 2.0 * step.law.scale)
            .for_each(|&(channel, step)| self.breaks[channel].push(CandidateJump { row, age, step, at_break: true }));
    }

    /// `estimator` has just used the anchor.
    pub fn visit(
        &mut self,
        setup: &Setup,
        estimator: &Estimator,
        channel: usize,
        anchor_observation: AnchorObservation,
        row: u64,
        age: f64,
    ) {
        let track = setup.places[channel].and_then(|(group, place)| estimator.filters[group].track(place));
        self.visits[channel].extend(track.map(|track| Visit {
            row,
            age,
            found: track.anchor_prior(age),
            resets: anchor_observation.resets(),
        }));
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
