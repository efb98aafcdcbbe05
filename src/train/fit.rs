//! From reference episodes to a model's contents.

use rayon::prelude::*;

use super::group::{self, Members};
use super::grouping::{Correlations, FEWEST_SEGMENTS, Survey, twins};
use super::networks::{self, Choice};
use super::plan::{Plan, plan};
use super::replay::{Episode, Replayed, replay};
use super::suspects::Cleaning;
use super::{baseline, breaks, drifted, norms, spikes, validate};
use crate::decision::baseline::Baseline;
use crate::model::{Card, Caveat, Contents, Cuts, Roles};
use crate::numeric::{Moments, stable_hash};
use crate::observation::coupling::Coupling;
use crate::observation::norms::Norms;
use crate::observation::novelty::Novelty;
use crate::observation::summary::SummaryStats;
use crate::observation::{Group, ObservationModel, Schedule};
use crate::pipeline::Pipeline;
use crate::tuning::Tuning;

/// More segments than this add little to regressions of a dozen weights.
const MOST_SEGMENTS: usize = 900;
/// Segments times columns are kept below this, to bound memory.
const MOST_SHAPES: usize = 80_000;
/// Segments are left out in runs of this many, so that those kept have their predecessors.
const RUN: usize = 30;

/// A long episode is worth one more for each so many rows.
const ROWS_PER_EPISODE: usize = 100;
/// Validation holds out a quarter of the episodes, and must be left with enough to fit to.
const FEWEST_EPISODES: usize = (4 * FEWEST_SEGMENTS).div_ceil(3);

/// Everything that fitting a belief needs, apart from which segments to use.
pub struct Recipe<'a> {
    pub roles: &'a Roles,
    pub cuts: Cuts,
    pub shares_gain: bool,
    pub norms: Norms,
    pub plan: Plan<'a>,
    pub replayed: Vec<Replayed>,
    pub groups: Vec<Members>,
    pub tuning: Tuning,
}

/// `moments` are each column's, over the whole reference.
pub fn fit<'a>(
    episodes: &[Episode<'a>],
    moments: &[Moments],
    roles: &'a Roles,
    cuts: Cuts,
    coupling: Option<Coupling>,
    pipeline: &Pipeline,
) -> (Contents, Cleaning<'a>, Vec<Choice>) {
    let mut plan = plan(episodes);
    plan.segments = thinned(&plan.segments, MOST_SEGMENTS.min(MOST_SHAPES / moments.len()));
    let mut cleaning = Cleaning::new(episodes, plan, moments);
    let prepared = |cleaning: &Cleaning<'a>| prepare(cleaning, roles, cuts, pipeline);
    if !pipeline.train.keep_all {
        cleaning.leave_out(spikes::find(&cleaning.plan.segments, roles));
    }
    let (mut recipe, mut cards) = prepared(&cleaning);
    if !pipeline.train.keep_all && cleaning.leave_out(drifted::find(&recipe)) {
        drop(recipe);
        (recipe, cards) = prepared(&cleaning);
    }
    distrust_if_scarce(&recipe, episodes, &mut cards);
    let every: Vec<usize> = (0..recipe.replayed.len()).collect();
    let (mut observation, trials) = rayon::join(|| recipe.observation(&every), || validate::trials(&recipe, &cards));
    let (choices, of_networks) = networks::choose(&recipe, &mut observation, &cards, &pipeline.belief);
    validate::conclude(&trials.into_iter().chain(of_networks).collect::<Vec<_>>(), &mut cards);
    let contents = recipe.contents(cards, ObservationModel { coupling, ..observation }, baseline::fit(&recipe, &every));
    (contents, cleaning, choices)
}

fn prepare<'a>(cleaning: &Cleaning<'a>, roles: &'a Roles, cuts: Cuts, pipeline: &Pipeline) -> (Recipe<'a>, Vec<Card>) {
    let (Cleaning { episodes, moments, plan, .. }, settings) = (cleaning, &pipeline.channels);
    let norms = norms::measure(episodes, moments, roles);
    let replayed: Vec<Replayed> =
        plan.segments.par_iter().map(|&segment| replay(segment, &norms, &plan.lengths)).collect();
    let survey = Survey {
        roles,
        moments,
        correlations: Correlations::new(&plan.segments, &norms),
        twins: twins(roles, settings),
    };
    let cards = survey.cards(settings, &replayed, plan.lengths.openings.len());
    (
        Recipe {
            roles,
            cuts,
            shares_gain: pipeline.gains.shared,
            norms,
            plan: plan.clone(),
            replayed,
            groups: survey.groups(&cards),
            tuning: Tuning::default().with(&pipeline.tuning).unwrap_or_default(),
        },
        cards,
    )
}

/// With fewer episodes than a group has channels, there are directions in which the reference never
/// showed the process move. With too few to hold some out, nothing shows that correcting is safe: pieces
/// of one episode are too alike to stand for new ones. Such channels are still estimated, but not corrected.
fn distrust_if_scarce(recipe: &Recipe<'_>, episodes: &[Episode<'_>], cards: &mut [Card]) {
    let worth: usize = episodes.iter().map(|episode| (episode.seconds.len() / ROWS_PER_EPISODE).max(1)).sum();
    for members in recipe.groups.iter().filter(|members| worth < members.free_gain.len().max(FEWEST_EPISODES)) {
        for &channel in &members.columns[..members.free_gain.len()] {
            (cards[channel].caveat, cards[channel].corrects) = (Some(Caveat::TooLittleData), false);
        }
    }
}

impl Recipe<'_> {
    pub fn contents(&self, cards: Vec<Card>, observation: ObservationModel, baseline: Baseline) -> Contents {
        let tuning = self.tuning.clone();
        Contents { baseline: Some(baseline), tuning, ..Contents::new(self.roles, self.cuts, cards, observation) }
    }

    pub fn observation(&self, chosen: &[usize]) -> ObservationModel {
        let (channels, lengths) = (self.roles.channels.len(), &self.plan.lengths);
        let episodes: Vec<&Replayed> = chosen.iter().map(|&index| &self.replayed[index]).collect();
        let groups = self
            .groups
            .par_iter()
            .map(|members| Group {
                shares_gain: self.shares_gain,
                ..group::fit(&episodes, members, &self.norms, lengths)
            })
            .collect();
        let judged: Vec<usize> =
            self.groups.iter().flat_map(|members| &members.columns[..members.free_gain.len()]).copied().collect();
        let inputs: Vec<usize> = (channels..self.norms.mean.len()).collect();
        let schedule = |lengths: &[usize], pick: fn(&Replayed) -> &[Vec<SummaryStats>]| {
            let reached = |stage: usize| {
                episodes.iter().filter_map(|episode| Some(pick(episode).get(stage)?.as_slice())).collect::<Vec<_>>()
            };
            Schedule {
                lengths: lengths.to_vec(),
                novelty: Novelty::fit_all((0..lengths.len()).map(reached), &judged, &inputs),
            }
        };
        ObservationModel {
            norms: self.norms.clone(),
            channels,
            openings: schedule(&lengths.openings, |episode| &episode.openings),
            windows: schedule(&lengths.windows, |episode| &episode.windows),
            seamless: self.plan.seamless,
            groups,
            spacing: breaks::spacing(&self.plan.segments),
            breaks: breaks::measure(&self.plan.segments, &self.norms, channels),
            coupling: None,
        }
    }
}

/// At most about `most` segments, in runs chosen at random.
fn thinned<'a>(segments: &[Episode<'a>], most: usize) -> Vec<Episode<'a>> {
    let mut runs: Vec<usize> = (0..segments.len().div_ceil(RUN)).collect();
    runs.sort_by_key(|run| stable_hash(&(*run as u64).to_le_bytes(), 0));
    runs.truncate(most.div_ceil(RUN));
    runs.sort_unstable();
    let mut kept = Vec::new();
    for (rank, &run) in runs.iter().enumerate() {
        let first = kept.len();
        kept.extend(segments.iter().skip(run * RUN).take(RUN).copied());
        let first: &mut Episode<'a> = &mut kept[first];
        first.follows &= rank > 0 && runs[rank - 1] + 1 == run;
    }
    kept
}
