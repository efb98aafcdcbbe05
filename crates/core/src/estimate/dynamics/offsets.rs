//! The filter's prior for the blind channels' offsets.
//!
//! The steps resolve all other drift far more finely than the places resolve these offsets. So where only the offsets
//! drift, a dense hypothesis would lose most of its evidence for expecting the rest to move too. Each one therefore has
//! a twin that is *confined* to the offsets.

use super::cloud::PriorComponent;
use crate::estimate::hypothesis::{BIAS, ChannelFault, Hypothesis, NORMAL_BIAS, Transition, entry};
use crate::estimate::likelihood::Likelihood;
use crate::estimate::proposals::LARGER;
use crate::estimate::update::{Candidates, Update};
use crate::forecast::Regime;
use crate::forecast::conformal::MvNormal;
use crate::forecast::transitions::{Rate, TransitionPrior};
use crate::numeric::softmax;
use crate::observation::Group;

/// The probability that a device changes from one segment to the next between confined and unconfined drift.
const SWITCH: f64 = 0.01;
/// A hypothesis with less of the weight than this gets no particles.
const NEGLIGIBLE: f64 = 1e-6;

pub(in crate::estimate) fn with_confined(hypotheses: Vec<Hypothesis>, blind: &[usize], share: f64) -> Vec<Hypothesis> {
    let mut branches = Vec::new();
    for hypothesis in hypotheses {
        if hypothesis.regime == Regime::Sparse {
            branches.push(hypothesis);
        } else {
            branches.extend([hypothesis.clone().confined_to(blind).scaled(share), hypothesis.scaled(1.0 - share)]);
        }
    }
    branches.sort_by(|a, b| b.weight.total_cmp(&a.weight));
    branches
}

/// The next segment's share of confined twins, from this one's posterior. A sparse hypothesis leaves it at even odds.
pub(in crate::estimate) fn confined_share(posterior: &[Hypothesis]) -> f64 {
    let share = |one: &Hypothesis| if one.regime == Regime::Sparse { 0.5 } else { f64::from(!one.faults.is_empty()) };
    posterior.iter().map(|one| one.weight * share(one)).sum::<f64>().clamp(SWITCH, 1.0 - SWITCH)
}

/// The jumps of one of these channels, in a size class, that the filter may propose from its likeliest sparse hypothesis.
pub(in crate::estimate) fn jumps(
    prior: &[Hypothesis],
    group: &Group,
    channels: &[usize],
    class: i32,
    transitions: &TransitionPrior,
) -> Vec<Hypothesis> {
    let Some(parent) = prior.iter().find(|hypothesis| hypothesis.regime == Regime::Sparse) else { return Vec::new() };
    let jump = |&channel: &usize| {
        let probability = transitions.probability(Rate::Jump) * transitions.jump_shares[channel];
        let mut jumped = parent.clone().scaled(probability / group.tuning.size_class_rarity.powi(class));
        jumped.set_fault(channel, ChannelFault::Jumped);
        jumped.add_process_noise(group, channel, BIAS, transitions.size(Rate::JumpSize) * LARGER.powi(class));
        Hypothesis { transition: Transition::Jump(channel), ..jumped }
    };
    channels.iter().map(jump).collect()
}

/// Updates the hypotheses by the steps, and returns their mixture over the blind channels' apparent biases.
pub(in crate::estimate) fn prior(
    mut hypotheses: Vec<Hypothesis>,
    group: &Group,
    steps: &dyn Likelihood,
) -> Vec<PriorComponent> {
    let update = |hypothesis: &mut Hypothesis| {
        let update = Update::new(&hypothesis.state, steps, &Candidates::All, &group.tuning);
        update.apply(&mut hypothesis.state);
        if update.log_evidence.is_finite() { hypothesis.weight.ln() + update.log_evidence } else { f64::MIN }
    };
    let mut weights = Vec::from_iter(hypotheses.iter_mut().map(update));
    softmax(&mut weights);
    let [biases, normals] =
        [BIAS, NORMAL_BIAS].map(|slot| Vec::from_iter(group.blind().iter().map(|&at| entry(at, slot))));
    let mut components: Vec<PriorComponent> = Vec::new();
    for (Hypothesis { state, .. }, weight) in hypotheses.iter().zip(weights).filter(|(_, weight)| *weight > NEGLIGIBLE)
    {
        let mut normal = state.block(&biases);
        normal.mean += state.block(&normals).mean;
        let is_same = |known: &MvNormal| {
            (&known.mean - &normal.mean).amax() < 1e-3 && (&known.covariance - &normal.covariance).amax() < 1e-5
        };
        match components.iter_mut().find(|known| is_same(&known.normal)) {
            Some(known) => known.weight += weight,
            None => components.push(PriorComponent { weight, normal }),
        }
    }
    components
}
