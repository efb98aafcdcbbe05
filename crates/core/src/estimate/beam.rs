//! A group's hypotheses, packed between updates. Most updates need only the leader, so each is unpacked on demand.

use serde::{Deserialize, Serialize};

use super::autoregression::STEPS;
use super::gaussian::Gaussian;
use super::hypothesis::{BIAS, Hypothesis, Transition, entries};
use super::readout::REPORTED;
use crate::packed::{PackedCovariance, PackedFloats};

#[derive(Clone, Serialize, Deserialize)]
pub struct Beam {
    /// Likeliest first. Each holds the index of its state.
    hypotheses: Vec<Hypothesis<usize>>,
    states: Vec<PackedState>,
    /// The first hypothesis's mean, which the others mostly share: they differ in a channel or two.
    base: PackedFloats,
    entries: usize,
    /// The noise that the autoregressive hypotheses have yet to add to their state. Most devices share the fleet's.
    step: Option<PackedCovariance>,
    /// For each hypothesis after the first, the log evidence that its greater uncertainty cost it at an earlier update.
    pub handicaps: Vec<f32>,
}

#[derive(Clone, Serialize, Deserialize)]
struct PackedState {
    mean: PackedFloats,
    free: Box<[u16]>,
    covariance: PackedCovariance,
}

impl Beam {
    pub fn new(hypotheses: &[Hypothesis]) -> Self {
        let base = hypotheses.first().map_or(&[][..], |first| &first.state.mean);
        let pack = |Hypothesis { state, .. }: &Hypothesis| PackedState {
            mean: PackedFloats::changes(&state.mean, base),
            free: state.free.iter().map(|&entry| entry as u16).collect(),
            covariance: PackedCovariance::new(&state.covariance),
        };
        Self {
            hypotheses: hypotheses.iter().enumerate().map(|(place, hypothesis)| hypothesis.with_state(place)).collect(),
            states: hypotheses.iter().map(pack).collect(),
            base: PackedFloats::new(base),
            entries: base.len(),
            step: None,
            handicaps: Vec::new(),
        }
    }

    /// Splits the hypothesis that is about to take a step of this covariance into one for each size of step.
    pub fn with_step(mut self, step: PackedCovariance) -> Self {
        let Some(at) = self.hypotheses.iter().position(|hypothesis| hypothesis.transition == Transition::Step) else {
            return self;
        };
        let hypothesis = self.hypotheses.remove(at);
        self.hypotheses.reserve_exact(STEPS.len());
        for (transition, probability, _) in STEPS {
            self.hypotheses.push(Hypothesis { transition, ..hypothesis.clone().scaled(probability) });
        }
        self.hypotheses.sort_by(|a, b| b.weight.total_cmp(&a.weight));
        Self { step: Some(step), ..self }
    }

    pub fn normalised(mut self) -> Self {
        let total: f64 = self.hypotheses.iter().map(|hypothesis| hypothesis.weight).sum();
        self.hypotheses.iter_mut().for_each(|hypothesis| hypothesis.weight /= total);
        self
    }

    /// The hypotheses without their states.
    pub fn outlines(&self) -> &[Hypothesis<usize>] {
        &self.hypotheses
    }

    /// How many entries of a hypothesis's state are uncertain.
    pub fn uncertain(&self, outline: &Hypothesis<usize>) -> usize {
        self.states[outline.state].free.len()
    }

    pub fn mean(&self, outline: &Hypothesis<usize>) -> Vec<f64> {
        self.states[outline.state].mean.over(self.base.unpack(self.entries))
    }

    pub fn hypothesis(&self, outline: &Hypothesis<usize>) -> Hypothesis {
        let PackedState { free, covariance, .. } = &self.states[outline.state];
        let free = free.iter().map(|&entry| entry.into()).collect();
        let state = Gaussian { mean: self.mean(outline), free, covariance: covariance.unpack() };
        let mut hypothesis = outline.with_state(state);
        if let Some(step) = &self.step
            && let Some(&(.., scale)) = STEPS.iter().find(|(transition, ..)| *transition == outline.transition)
        {
            hypothesis.state.add_noise(&entries(hypothesis.channels(), BIAS), &step.unpack(), scale);
        }
        hypothesis
    }

    pub fn hypotheses(&self) -> Vec<Hypothesis> {
        self.hypotheses.iter().map(|outline| self.hypothesis(outline)).collect()
    }

    /// The hypotheses that are likely enough to show in the posterior.
    pub fn reported(&self) -> Vec<Hypothesis> {
        let likely = self.hypotheses.iter().filter(|outline| outline.weight >= REPORTED);
        likely.map(|outline| self.hypothesis(outline)).collect()
    }

    pub fn change_each(&mut self, change: impl Fn(&mut Hypothesis)) {
        let mut hypotheses = self.hypotheses();
        hypotheses.iter_mut().for_each(change);
        *self = Self::new(&hypotheses);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numeric::Matrix;

    #[test]
    fn each_size_of_step_is_added_to_the_one_state_even_after_saving() {
        let drifts = entries(2, BIAS);
        let step = Matrix::identity(4, 4) + Matrix::repeat(4, 4, 0.25);
        let mut stepping = Hypothesis { weight: 0.4, transition: Transition::Step, ..Hypothesis::healthy(2) };
        stepping.state.augment(drifts.clone());
        stepping.state.mean[drifts[1]] = 0.5;
        let beam = Beam::new(&[Hypothesis { weight: 0.6, ..Hypothesis::healthy(2) }, stepping]);
        let saved = postcard::to_stdvec(&beam.with_step(PackedCovariance::new(&step))).unwrap();
        let hypotheses = postcard::from_bytes::<Beam>(&saved).unwrap().hypotheses();
        assert!(hypotheses.len() == 3 && hypotheses[0].state.free.is_empty());
        for (hypothesis, (transition, probability, scale)) in hypotheses[1..].iter().zip(STEPS) {
            let drift = hypothesis.state.block(&drifts);
            assert_eq!((hypothesis.transition, hypothesis.weight, drift.mean[1]), (transition, 0.4 * probability, 0.5));
            assert!((drift.covariance - scale * &step).amax() < 1e-5);
        }
    }
}
