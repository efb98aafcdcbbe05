//! From reference episodes to a model's contents.

use rayon::prelude::*;

use crate::group::{self, GroupColumns};
use crate::grouping::{ChannelSurvey, Correlations, FEWEST_SEGMENTS, twins};
use crate::networks::{self, MethodChoice};
use crate::plan::{SegmentPlan, plan};
use crate::replay::{EpisodeSummary, ReferenceEpisode, replay};
use crate::settings::FitSettings;
use crate::suspects::CleanedReference;
use crate::{baseline, breaks, drifted, norms, spikes, validate};
use undrift_core::decision::baseline::Baseline;
use undrift_core::model::roles::{EpisodeLimits, Roles};
use undrift_core::model::{Caveat, ChannelCard, ModelContents};
use undrift_core::numeric::{Moments, stable_hash};
use undrift_core::observation::coupling::Coupling;
use undrift_core::observation::norms::ColumnNorms;
use undrift_core::observation::novelty::Novelty;
use undrift_core::observation::summary::SummaryStats;
use undrift_core::observation::{Group, ObservationModel, Schedule};
use undrift_core::tuning::Tuning;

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
pub struct TrainingSet<'a> {
    pub roles: &'a Roles,
    pub cuts: EpisodeLimits,
    pub shares_gain: bool,
    pub norms: ColumnNorms,
    pub plan: SegmentPlan<'a>,
    pub replayed: Vec<EpisodeSummary>,
    pub groups: Vec<GroupColumns>,
    pub tuning: Tuning,
}

/// `moments` are each column's, over the whole reference.
pub fn fit<'a>(
    episodes: &[ReferenceEpisode<'a>],
    moments: &[Moments],
    roles: &'a Roles,
    cuts: EpisodeLimits,
    coupling: Option<Coupling>,
    settings: &FitSettings<'_>,
) -> (ModelContents, CleanedReference<'a>, Vec<MethodChoice>) {
    let mut plan = plan(episodes);
    plan.segments = thinned(&plan.segments, MOST_SEGMENTS.min(MOST_SHAPES / moments.len()));
    let mut cleaning = CleanedReference::new(episodes, plan, moments);
    let prepared = |cleaning: &CleanedReference<'a>| prepare(cleaning, roles, cuts, settings);
    if !settings.keep_all {
        cleaning.leave_out(spikes::find(&cleaning.plan.segments, roles));
    }
    let (mut recipe, mut cards) = prepared(&cleaning);
    if !settings.keep_all && cleaning.leave_out(drifted::find(&recipe)) {
        drop(recipe);
        (recipe, cards) = prepared(&cleaning);
    }
    distrust_if_scarce(&recipe, episodes, &mut cards);
    let every: Vec<usize> = (0..recipe.replayed.len()).collect();
    let (mut observation, trials) = rayon::join(|| recipe.observation(&every), || validate::trials(&recipe, &cards));
    let (choices, of_networks) = networks::choose(&recipe, &mut observation, &cards, settings.belief);
    validate::conclude(&trials.into_iter().chain(of_networks).collect::<Vec<_>>(), &mut cards);
    let contents = recipe.contents(cards, ObservationModel { coupling, ..observation }, baseline::fit(&recipe, &every));
    (contents, cleaning, choices)
}

fn prepare<'a>(
    cleaning: &CleanedReference<'a>,
    roles: &'a Roles,
    cuts: EpisodeLimits,
    settings: &FitSettings<'_>,
) -> (TrainingSet<'a>, Vec<ChannelCard>) {
    let CleanedReference { episodes, moments, plan, .. } = cleaning;
    let norms = norms::measure(episodes, moments, roles);
    let replayed: Vec<EpisodeSummary> =
        plan.segments.par_iter().map(|&segment| replay(segment, &norms, &plan.lengths)).collect();
    let survey = ChannelSurvey {
        roles,
        moments,
        correlations: Correlations::new(&plan.segments, &norms),
        twins: twins(roles, settings.channels),
    };
    let cards = survey.cards(settings.channels, &replayed, plan.lengths.openings.len());
    (
        TrainingSet {
            roles,
            cuts,
            shares_gain: settings.shares_gain,
            norms,
            plan: plan.clone(),
            replayed,
            groups: survey.groups(&cards),
            tuning: Tuning::default().with(settings.tuning).unwrap_or_default(),
        },
        cards,
    )
}

/// With fewer episodes than a group has channels, there are directions in which the reference never
/// showed the process move. With too few to hold some out, nothing shows that correcting is safe: pieces
/// of one episode are too alike to stand for new ones. Such channels are still estimated, but not corrected.
fn distrust_if_scarce(recipe: &TrainingSet<'_>, episodes: &[ReferenceEpisode<'_>], cards: &mut [ChannelCard]) {
    let worth: usize = episodes.iter().map(|episode| (episode.seconds.len() / ROWS_PER_EPISODE).max(1)).sum();
    for members in recipe.groups.iter().filter(|members| worth < members.free_gain.len().max(FEWEST_EPISODES)) {
        for &channel in &members.columns[..members.free_gain.len()] {
            (cards[channel].caveat, cards[channel].corrects) = (Some(Caveat::TooLittleData), false);
        }
    }
}

impl TrainingSet<'_> {
    pub fn contents(
        &self,
        cards: Vec<ChannelCard>,
        observation: ObservationModel,
        baseline: Baseline,
    ) -> ModelContents {
        let tuning = self.tuning.clone();
        ModelContents {
            baseline: Some(baseline),
            tuning,
            ..ModelContents::new(self.roles, self.cuts, cards, observation)
        }
    }

    pub fn observation(&self, chosen: &[usize]) -> ObservationModel {
        let (channels, lengths) = (self.roles.channels.len(), &self.plan.lengths);
        let episodes: Vec<&EpisodeSummary> = chosen.iter().map(|&index| &self.replayed[index]).collect();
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
        let schedule = |lengths: &[usize], pick: fn(&EpisodeSummary) -> &[Vec<SummaryStats>]| {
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
fn thinned<'a>(segments: &[ReferenceEpisode<'a>], most: usize) -> Vec<ReferenceEpisode<'a>> {
    let mut runs: Vec<usize> = (0..segments.len().div_ceil(RUN)).collect();
    runs.sort_by_key(|run| stable_hash(&(*run as u64).to_le_bytes(), 0));
    runs.truncate(most.div_ceil(RUN));
    runs.sort_unstable();
    let mut kept = Vec::new();
    for (rank, &run) in runs.iter().enumerate() {
        let first = kept.len();
        kept.extend(segments.iter().skip(run * RUN).take(RUN).copied());
        let first: &mut ReferenceEpisode<'a> = &mut kept[first];
        first.follows &= rank > 0 && runs[rank - 1] + 1 == run;
    }
    kept
}
