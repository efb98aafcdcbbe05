//! A group's stories as they are kept between measurements. Most looks weigh only the leader, so
//! each is unpacked when it is needed.

use serde::{Deserialize, Serialize};

use super::gaussian::Gaussian;
use super::readout::REPORTED;
use super::story::{BIAS, Story, Turn, entries};
use super::wander::STEPS;
use crate::compact::{Packed, PackedCovariance};

#[derive(Clone, Serialize, Deserialize)]
pub struct Beam {
    /// Each with its place among the states.
    stories: Vec<Story<usize>>,
    states: Vec<State>,
    /// The first story's mean, which the others mostly share: they differ in a channel or two.
    base: Packed,
    entries: usize,
    /// What the stories that wander have yet to add to their state. Most devices share the fleet's.
    step: Option<PackedCovariance>,
    /// For each story after the first: what its greater uncertainty cost it at an earlier look, in log evidence.
    pub handicaps: Vec<f32>,
}

#[derive(Clone, Serialize, Deserialize)]
struct State {
    mean: Packed,
    free: Box<[u16]>,
    covariance: PackedCovariance,
}

impl Beam {
    pub fn new(stories: &[Story]) -> Self {
        let base = stories.first().map_or(&[][..], |first| &first.state.mean);
        let pack = |Story { state, .. }: &Story| State {
            mean: Packed::changes(&state.mean, base),
            free: state.free.iter().map(|&entry| entry as u16).collect(),
            covariance: PackedCovariance::new(&state.covariance),
        };
        Self {
            stories: stories.iter().enumerate().map(|(place, story)| story.with_state(place)).collect(),
            states: stories.iter().map(pack).collect(),
            base: Packed::new(base),
            entries: base.len(),
            step: None,
            handicaps: Vec::new(),
        }
    }

    /// The story that is about to take a step of this covariance becomes one for each size of step.
    pub fn with_step(mut self, step: PackedCovariance) -> Self {
        let Some(at) = self.stories.iter().position(|story| story.turn == Turn::Step) else { return self };
        let story = self.stories.remove(at);
        self.stories.reserve_exact(STEPS.len());
        self.stories.extend(STEPS.map(|(turn, chance, _)| Story {
            weight: story.weight * chance,
            turn,
            ..story.clone()
        }));
        self.stories.sort_by(|a, b| b.weight.total_cmp(&a.weight));
        Self { step: Some(step), ..self }
    }

    pub fn normalised(mut self) -> Self {
        let total: f64 = self.stories.iter().map(|story| story.weight).sum();
        self.stories.iter_mut().for_each(|story| story.weight /= total);
        self
    }

    /// The stories without their states.
    pub fn outlines(&self) -> &[Story<usize>] {
        &self.stories
    }

    /// How many entries of a story's state are uncertain.
    pub fn uncertain(&self, outline: &Story<usize>) -> usize {
        self.states[outline.state].free.len()
    }

    pub fn mean(&self, outline: &Story<usize>) -> Vec<f64> {
        self.states[outline.state].mean.over(self.base.unpack(self.entries))
    }

    pub fn story(&self, outline: &Story<usize>) -> Story {
        let State { free, covariance, .. } = &self.states[outline.state];
        let free = free.iter().map(|&entry| entry.into()).collect();
        let mut story =
            outline.with_state(Gaussian { mean: self.mean(outline), free, covariance: covariance.unpack() });
        if let (Some(step), Some(&(.., scale))) = (&self.step, STEPS.iter().find(|(turn, ..)| *turn == story.turn)) {
            story.state.add_noise(&entries(story.channels(), BIAS), &step.unpack(), scale);
        }
        story
    }

    pub fn stories(&self) -> Vec<Story> {
        self.stories.iter().map(|outline| self.story(outline)).collect()
    }

    /// The stories that are likely enough to show in the posterior.
    pub fn reported(&self) -> Vec<Story> {
        self.stories.iter().filter(|outline| outline.weight >= REPORTED).map(|outline| self.story(outline)).collect()
    }

    pub fn change_each(&mut self, change: impl Fn(&mut Story)) {
        let mut stories = self.stories();
        stories.iter_mut().for_each(change);
        *self = Self::new(&stories);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numeric::Matrix;

    #[test]
    fn each_size_of_step_is_added_to_the_one_state_even_after_saving() {
        let (drifts, step) = (entries(2, BIAS), Matrix::identity(4, 4) + Matrix::repeat(4, 4, 0.25));
        let mut wanders = Story { weight: 0.4, turn: Turn::Step, ..Story::healthy(2) };
        wanders.state.release(drifts.clone());
        wanders.state.mean[drifts[1]] = 0.5;
        let beam = Beam::new(&[Story { weight: 0.6, ..Story::healthy(2) }, wanders]);
        let saved = postcard::to_stdvec(&beam.with_step(PackedCovariance::new(&step))).unwrap();
        let stories = postcard::from_bytes::<Beam>(&saved).unwrap().stories();
        assert!(stories.len() == 3 && stories[0].state.free.is_empty());
        for (story, (turn, chance, scale)) in stories[1..].iter().zip(STEPS) {
            let drift = story.state.block(&drifts);
            assert_eq!((story.turn, story.weight, drift.mean[1]), (turn, 0.4 * chance, 0.5));
            assert!((drift.covariance - scale * &step).amax() < 1e-5);
        }
    }
}
