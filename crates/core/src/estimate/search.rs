//! Decides which hypotheses a measurement is weighed against. Most segments hold no surprise, and
//! then the leading hypothesis alone is enough.

use super::beam::Beam;
use super::gaussian::Gaussian;
use super::hypothesis::Hypothesis;
use super::measurement::Measurement;
use super::network::NetworkLikelihood;
use super::proposals::{self, JumpFits, ProposalPrior};
use super::update::{Candidates, Update};
use crate::forecast::Regime;

/// How many channels may jump at one moment in a sparse hypothesis.
const JUMPS_AT_ONCE: usize = 3;
/// At a segment's end, hypotheses are weighed even if they can only come this near to the best, in
/// log weight. Before that, only those that might lead.
const LAST_MARGIN: f64 = 3.0;
/// The leader is unsurprised if its log evidence is this near to an ordinary one.
const CALM: f64 = 4.0;
/// Its near relatives then try only the candidates to which it gave this share.
const SUITED: f64 = 0.15;
/// A jump that raises its parent's log weight by this much is always weighed.
const STEP_UP: f64 = 5.0;
/// More rows raise the cost of uncertainty, as a rule. This share of an earlier look's is counted on.
const HANDICAP_KEPT: f64 = 0.7;

/// The most uncertain entries that two faults add to a hypothesis.
const TWO_FAULTS: usize = 18;

/// A hypothesis, carried or newly born, and what the measurement makes of it.
pub struct WeightedHypothesis {
    pub hypothesis: Hypothesis,
    pub update: Update,
    pub log_weight: f64,
    /// With a network likelihood: the state after `update`, and its own update by that. A network likelihood may have several
    /// modes, so it comes last.
    by_network: Option<(Gaussian, Update)>,
}

impl WeightedHypothesis {
    fn last(&self) -> (&Gaussian, &Update) {
        self.by_network.as_ref().map_or((&self.hypothesis.state, &self.update), |(state, update)| (state, update))
    }

    /// Of the posterior.
    pub fn mean(&self) -> &[f64] {
        &self.last().1.mean
    }

    pub fn variance(&self, entry: usize) -> f64 {
        self.last().1.variance(self.last().0, entry)
    }

    pub fn into_posterior(self, weight: f64) -> Hypothesis {
        let (mut state, update) = self.by_network.unwrap_or((self.hypothesis.state, self.update));
        update.apply(&mut state);
        Hypothesis { state, weight, ..self.hypothesis }
    }

    fn network_evidence(&self) -> f64 {
        self.by_network.as_ref().map_or(0.0, |(_, update)| update.log_evidence)
    }
}

pub struct HypothesisSearch<'a> {
    /// The likeliest first.
    pub beam: &'a mut Beam,
    pub seen: &'a Measurement<'a>,
    pub network: Option<&'a NetworkLikelihood>,

    pub odds: ProposalPrior<'a>,
    /// The segment ends here, so a hypothesis that is passed over is lost.
    pub last: bool,
}

impl HypothesisSearch<'_> {
    pub fn run(self) -> Vec<WeightedHypothesis> {
        let usual = if self.last { Candidates::All } else { Candidates::UntilOneFits };
        let mut handicaps = std::mem::take(&mut self.beam.handicaps);
        let Some((leader, others)) = self.beam.outlines().split_first() else { return Vec::new() };
        let mut weighed = vec![self.weigh(self.beam.hypothesis(leader), &usual)];
        let lead = &weighed[0].update;
        let (linear_hope, margin) = (lead.hope(self.seen), if self.last { LAST_MARGIN } else { 0.0 });
        let suited =
            Candidates::Only(lead.fits.iter().filter(|fit| fit.share > SUITED).map(|fit| fit.candidate).collect());
        let calm = linear_hope - lead.log_evidence < CALM;
        let hope = linear_hope + self.network.map_or(0.0, |network| network.hope().max(weighed[0].network_evidence()));
        handicaps.resize(others.len(), 0.0);
        for (place, hypothesis) in others.iter().enumerate() {
            let handicap = if self.last { 0.0 } else { f64::from(handicaps[place]) };
            // It differs from the leader in a channel or two, so it is cheap to weigh.
            let few = hypothesis.regime == Regime::Sparse
                && self.beam.uncertain(hypothesis) <= self.beam.uncertain(leader) + TWO_FAULTS;
            let alike =
                hypothesis.regime != Regime::Sparse && leader.regime != Regime::Sparse && hypothesis.weight < 0.1;
            // A slow creep gathers its evidence over many episodes, from a small start.
            if self.last && few || hypothesis.weight.ln() + hope - handicap + margin > heaviest(&weighed) {
                let is_suited = calm && (few || alike);
                let one = self.weigh(self.beam.hypothesis(hypothesis), if is_suited { &suited } else { &usual });
                if !is_suited {
                    handicaps[place] = (HANDICAP_KEPT * (linear_hope - one.update.hope(self.seen))).max(0.0) as f32;
                }
                weighed.push(one);
            }
        }
        self.beam.handicaps = handicaps;
        self.propose(&mut weighed, hope, margin, &suited);
        weighed
    }

    fn weigh(&self, mut hypothesis: Hypothesis, candidates: &Candidates) -> WeightedHypothesis {
        if self.seen.group.shares_gain {
            hypothesis.share_gain(self.seen.group);
        }
        let update = Update::new(&hypothesis.state, self.seen, candidates);
        let by_network = self.network.filter(|_| update.log_evidence.is_finite()).map(|network| {
            let mut state = hypothesis.state.clone();
            update.apply(&mut state);
            let update = Update::by_network(&state, network, self.seen.group.tuning.least_noise);
            (state, update)
        });
        let weighed = WeightedHypothesis {
            log_weight: hypothesis.weight.ln() + update.log_evidence,
            hypothesis,
            update,
            by_network,
        };
        WeightedHypothesis { log_weight: weighed.log_weight + weighed.network_evidence(), ..weighed }
    }

    fn screen_network(&self, weighed: &WeightedHypothesis) -> Option<JumpFits> {
        Some(JumpFits::by_network(&weighed.by_network.as_ref()?.1, self.seen, self.network?))
    }

    /// The jumps that either measurement calls for, and that might reach a log weight of `bar`.
    fn jumps(&self, parent: &WeightedHypothesis, screened: &JumpFits, bar: f64) -> Vec<(Hypothesis, Candidates)> {
        let by = |screened: &JumpFits, other_evidence: f64| {
            proposals::jumps(&parent.hypothesis, screened, self.seen, self.odds, bar - other_evidence)
        };
        let mut born = by(screened, parent.network_evidence());
        if let Some(screened) = self.screen_network(parent) {
            // A jump that restores one fit may well restore the other.
            for (hypothesis, _) in by(&screened, parent.update.hope(self.seen)) {
                born.retain(|(other, _)| {
                    (&other.faults, other.transition) != (&hypothesis.faults, hypothesis.transition)
                });
                born.push((hypothesis, if self.last { Candidates::All } else { Candidates::UntilOneFits }));
            }
        }
        born
    }

    /// Jumps are tried on the sparse hypotheses that led before and after the measurement, and then
    /// on whichever new hypothesis beat its parents.
    fn propose(&self, weighed: &mut Vec<WeightedHypothesis>, hope: f64, margin: f64, suited: &Candidates) {
        let sparse: Vec<usize> =
            (0..weighed.len()).filter(|&at| weighed[at].hypothesis.regime == Regime::Sparse).collect();
        let mut parents: Vec<usize> =
            sparse.first().copied().into_iter().chain(best_of(sparse.iter().copied(), weighed)).collect();
        parents.dedup();
        let mut lead_screen = None;
        for _ in 0..JUMPS_AT_ONCE {
            let (worthwhile, born_from) = (heaviest(weighed) - margin, weighed.len());
            for &parent in &parents {
                let WeightedHypothesis { hypothesis, update, log_weight, .. } = &weighed[parent];
                if parent > 0 && hypothesis.weight.ln() + hope + margin < worthwhile {
                    continue;
                }
                let screened = JumpFits::new(update, self.seen);
                // A jump that explains much is worth having, though it takes another to catch up.
                let bar = worthwhile.min(log_weight + STEP_UP);
                for (born, candidates) in self.jumps(&weighed[parent], &screened, bar) {
                    weighed.push(self.weigh(born, &candidates));
                }
                lead_screen = lead_screen.or((parent == 0).then_some(screened));
            }
            let improved =
                |&at: &usize| parents.iter().all(|&parent| weighed[at].log_weight > weighed[parent].log_weight);
            parents = best_of(born_from..weighed.len(), weighed).filter(improved).into_iter().collect();
        }
        let Some(screened) = lead_screen else { return };
        if self.last {
            let screens = [screened].into_iter().chain(self.screen_network(&weighed[0]));
            let mut born: Vec<Hypothesis> = Vec::new();
            for screened in screens {
                let more = proposals::creeps(&weighed[0].hypothesis, &screened, self.seen.group, self.odds);
                born.retain(|hypothesis| more.iter().all(|other| other.faults != hypothesis.faults));
                born.extend(more);
            }
            weighed.extend(born.into_iter().map(|hypothesis| self.weigh(hypothesis, suited)));
        }
    }
}

fn heaviest(weighed: &[WeightedHypothesis]) -> f64 {
    weighed.iter().map(|one| one.log_weight).fold(f64::MIN, f64::max)
}

fn best_of(among: impl Iterator<Item = usize>, weighed: &[WeightedHypothesis]) -> Option<usize> {
    among.max_by(|&a, &b| weighed[a].log_weight.total_cmp(&weighed[b].log_weight))
}
