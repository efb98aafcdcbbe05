//! Carries one group's stories through one device's segments.

use serde::{Deserialize, Serialize};

use super::births::Ceilings;
use super::marginal::Marginal;
use super::measurement::Measurement;
use super::memory::Remembering;
use super::readout::{self, Account, REPORTED};
use super::search::{Search, Weighed};
use super::sequels;
use super::story::{BIAS, LOG_GAIN, SLOTS, Story, entry, merge};
use super::update::Update;
use crate::belief::jumps::Jump;
use crate::belief::norms::Norms;
use crate::belief::summary::Shape;
use crate::belief::{Group, Stage};
use crate::forecast::History;
use crate::numeric::{Matrix, softmax};

/// A story with less of the weight than this is dropped.
const FORGOTTEN: f64 = 1e-6;
/// The same for a story of single faults, which is cheap to propose again.
const FORGOTTEN_FAULT: f64 = 1e-4;
/// The most stories that outlive a segment.
const BEAM: usize = 10;

#[derive(Clone, Serialize, Deserialize)]
pub struct Filter {
    /// The prior for the current segment, likeliest first; or between segments, the posterior.
    stories: Vec<Story>,
    history: History,
    /// How many episodes' worth of rows each channel's memories rest on.
    seen: Vec<f64>,
    segments: u64,
    ceilings: Ceilings,
}

/// What lies between two segments.
#[derive(Clone, Copy)]
pub enum Boundary<'a> {
    /// A new episode, or a whole episode's worth of an endless one.
    Episode,
    /// Nothing: the episode goes on.
    Seam,
    /// A step in mid-episode, of one of these channels.
    Jump(&'a [Jump]),
}

/// A segment so far.
pub struct Reading<'a> {
    pub stage: &'a Stage,
    pub norms: &'a Norms,
    pub shapes: &'a [Shape],
    /// Extra variance of the lasting model error.
    pub doubt: f64,
}

pub struct Measured {
    pub marginals: Vec<Marginal>,
    /// The variance left unexplained, as a multiple of the reference's.
    pub misfit: f64,
    /// The chance that the segment is no opening after all.
    pub began_late: f64,
}

impl Filter {
    pub fn new(channels: usize) -> Self {
        Self {
            stories: vec![Story::healthy(channels)],
            history: History::default(),
            seen: vec![0.0; channels],
            segments: 0,
            ceilings: Ceilings::default(),
        }
    }

    pub fn predict(&mut self, group: &Group, boundary: Boundary<'_>) {
        let stories = self.settled_stories();
        self.stories = match boundary {
            Boundary::Episode => sequels::next_episode(stories, group, &self.history, self.segments == 0),
            Boundary::Seam => stories,
            Boundary::Jump(jumps) => {
                merge(jumps.iter().flat_map(|&jump| sequels::after_jump(&stories, group, jump)).collect())
            }
        };
        let total: f64 = self.stories.iter().map(|story| story.weight).sum();
        self.stories.iter_mut().for_each(|story| story.weight /= total);
        (self.segments, self.ceilings) = (self.segments + 1, Ceilings::default());
    }

    /// Takes the stories, less what mattered in the last segment only, and the unlikely ones.
    fn settled_stories(&mut self) -> Vec<Story> {
        let mut stories = std::mem::take(&mut self.stories);
        for story in &mut stories {
            let passed: Vec<usize> =
                story.faults.iter().filter(|(_, fault)| !fault.is_drift()).map(|&(channel, _)| channel).collect();
            if !passed.is_empty() {
                story.heal(|channel| passed.contains(&channel));
                story.state.pin(|entry| passed.contains(&(entry / SLOTS)));
                story.faults.retain(|(_, fault)| fault.is_drift());
            }
            (story.stride, story.origin) = (0.0, [0.0; 4]);
        }
        let mut stories = merge(stories);
        stories.retain(|story| story.weight > if story.faults.is_empty() { FORGOTTEN } else { FORGOTTEN_FAULT });
        stories.truncate(BEAM);
        stories
    }

    /// What is believed without a new measurement.
    pub fn belief(&self, group: &Group, doubt: f64) -> Vec<Marginal> {
        let mut marginals = readout::healthy(group, |_| doubt);
        for story in &self.stories {
            let variance = &|entry: usize| story.state.covariance_of(entry, entry).max(0.0);
            Account { story, weight: story.weight, mean: &story.state.mean, variance }.add_to(
                &mut marginals,
                group,
                |_| doubt,
            );
        }
        marginals
    }

    pub fn covariance(&self, group: &Group, doubt: f64) -> Matrix {
        readout::covariance(&self.stories, group, doubt)
    }

    /// The posterior given the segment so far. With `last`, the segment ends here and is learned.
    pub fn measure(&mut self, group: &Group, reading: &Reading<'_>, last: bool) -> Measured {
        let seen = Measurement::new(group, reading.stage, reading.norms, reading.shapes, &self.seen);
        let carried = self.stories.len();
        let search = Search {
            stories: &mut self.stories,
            seen: &seen,
            ceilings: &mut self.ceilings,
            first: self.segments == 1,
            last,
        };
        let mut weighed = search.run();
        // A story whose arithmetic has broken down is no evidence, and must not spoil the others.
        weighed.retain(|one| one.log_weight.is_finite() && one.update.mean.iter().all(|value| value.is_finite()));
        if weighed.is_empty() {
            self.stories.truncate(carried);
            return Measured { marginals: self.belief(group, reading.doubt), misfit: f64::MAX, began_late: 0.0 };
        }
        let mut shares: Vec<f64> = weighed.iter().map(|one| one.log_weight).collect();
        softmax(&mut shares);
        let doubts: Vec<f64> = (0..self.seen.len()).map(|channel| reading.doubt + seen.blindness(channel)).collect();
        // A channel that is absent now is still known from before.
        let doubt = |channel: usize| if seen.observed[channel].shape.present { doubts[channel] } else { reading.doubt };
        let mut marginals = readout::healthy(group, |channel| doubts[channel]);
        let (mut misfit, mut began_late) = (0.0, 0.0);
        for (Weighed { story, update, .. }, &weight) in weighed.iter().zip(&shares) {
            let story = &self.stories[*story];
            Account { story, weight, mean: &update.mean, variance: &|entry| update.variance(&story.state, entry) }
                .add_to(&mut marginals, group, doubt);
            let late = update.fits.iter().filter(|fit| seen.rivals[fit.rival].relation.began_late);
            began_late += weight * late.map(|fit| fit.share).sum::<f64>();
            misfit += weight * update.best().solved.noise;
        }
        if last {
            self.learn(&seen, &weighed, &shares);
        } else {
            self.stories.truncate(carried);
        }
        Measured { marginals, misfit, began_late }
    }

    fn learn(&mut self, seen: &Measurement<'_>, weighed: &[Weighed], shares: &[f64]) {
        let mut priors: Vec<Option<Story>> = std::mem::take(&mut self.stories).into_iter().map(Some).collect();
        let (remembering, before) = (Remembering::new(seen, &self.seen), self.history.clone());
        let mut moves = [[0.0; 4]; 4];
        for (Weighed { story, update, .. }, &share) in weighed.iter().zip(shares) {
            let Some(mut story) = priors[*story].take().filter(|_| share > FORGOTTEN) else { continue };
            (0..4).for_each(|from| moves[from][story.regime as usize] += share * story.origin[from]);
            if story.stride > 0.0 && share > REPORTED {
                let (bias, log_gain) = squared_step(&story, update, &before);
                self.history.count_step(share, &bias, log_gain);
            }
            update.apply(&mut story.state);
            story.weight = share;
            remembering.update(&mut story);
            self.stories.push(story);
        }
        self.history.count_moves(&moves);
        for (so_far, observed) in self.seen.iter_mut().zip(&seen.observed) {
            *so_far += if observed.shape.present { seen.stage.share } else { 0.0 };
        }
    }
}

/// The posterior second moments of the step by which a wandering story got here.
fn squared_step(story: &Story, update: &Update, history: &History) -> (Matrix, f64) {
    let places = |slot: usize| {
        (0..story.channels()).filter_map(|channel| story.state.place(entry(channel, slot))).collect::<Vec<_>>()
    };
    let (wander, solved, gains) = (history.wander(story.channels()), &update.best().solved, places(LOG_GAIN));
    let bias = solved.second_moment_of_step(&places(BIAS), &(wander.bias_step * story.stride)) / story.stride;
    let log_gain =
        solved.second_moment_of_step(&gains, &(Matrix::identity(gains.len(), gains.len()) * wander.gain_step));
    (bias, log_gain.trace() / gains.len().max(1) as f64)
}
