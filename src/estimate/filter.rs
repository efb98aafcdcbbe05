//! Carries one group's stories through one device's segments.

use serde::{Deserialize, Serialize};

use super::attribution::blame;
use super::marginal::{Marginal, Part};
use super::measurement::Measurement;
use super::story::{BIAS, Fault, LOG_GAIN, MEMORY, SLOTS, Story, drift_in, entry, merge};
use super::update::Update;
use super::{births, sequels};
use crate::belief::features::{LAST_LEVEL, LEVEL, LOG_ROUGH, MEMORIES, USUAL_LEVEL, USUAL_ROUGH, VIEWS, memorable, memory_rates};
use crate::belief::jumps::Jump;
use crate::belief::norms::Norms;
use crate::belief::summary::Shape;
use crate::belief::{Group, Stage};
use crate::calibration::Drift;
use crate::forecast::{FRESH_SIZE, History, Regime};
use crate::numeric::{Matrix, Vector, add_columns, softmax};
use crate::tune;

/// A story with less of the weight than this is dropped.
const FORGOTTEN: f64 = 1e-6;
/// A story with less of the weight than this is left out of what is reported.
const REPORTED: f64 = 1e-3;
/// How many channels may jump at one moment in a sparse story.
const JUMPS_AT_ONCE: usize = 3;

#[derive(Clone, Serialize, Deserialize)]
pub struct Filter {
    /// The prior for the current segment, or between segments the posterior. Likeliest first.
    stories: Vec<Story>,
    history: History,
    /// How many episodes' worth of rows each channel's memories rest on.
    seen: Vec<f64>,
    segments: u64,
    ceilings: births::Ceilings,
}

pub enum Boundary<'a> {
    /// A new episode, or a whole episode's worth of an endless one.
    Episode,
    /// A step in mid-episode, of these channels in this group.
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

/// A story, old or newly proposed, and what the measurement makes of it.
struct Weighed {
    story: usize,
    update: Update,
    log_weight: f64,
}

impl Filter {
    pub fn new(channels: usize) -> Self {
        Self { stories: vec![Story::healthy(channels)], history: History::default(), seen: vec![0.0; channels], segments: 0, ceilings: births::Ceilings::default() }
    }

    pub fn predict(&mut self, group: &Group, boundary: &Boundary<'_>) {
        let stories = self.settled_stories();
        self.stories = match boundary {
            Boundary::Episode => sequels::next_episode(stories, group, &self.history, self.segments == 0),
            Boundary::Jump(jumps) => sequels::after_jump(stories, group, jumps),
        };
        let total: f64 = self.stories.iter().map(|story| story.weight).sum();
        self.stories.iter_mut().for_each(|story| story.weight /= total);
        self.segments += 1;
        self.ceilings = births::Ceilings::default();
    }

    /// Takes the stories, less what mattered in the last segment only, and the unlikely ones.
    fn settled_stories(&mut self) -> Vec<Story> {
        let mut stories = std::mem::take(&mut self.stories);
        for story in &mut stories {
            let passed: Vec<usize> = story.faults.iter().filter(|(_, fault)| !fault.is_drift()).map(|&(channel, _)| channel).collect();
            if !passed.is_empty() {
                story.heal(|channel| passed.contains(&channel));
                story.state.pin(|entry| passed.contains(&(entry / SLOTS)));
                story.faults.retain(|(_, fault)| fault.is_drift());
            }
            story.stride = 0.0;
        }
        let mut stories = merge(stories);
        stories.retain(|story| story.weight > FORGOTTEN);
        stories.truncate(self.seen.len() + tune("BEAM", 8.0) as usize);
        stories
    }

    /// What is believed without a new measurement.
    pub fn belief(&self, group: &Group, doubt: f64) -> Vec<Marginal> {
        let mut marginals = unseen(group, |_| doubt);
        for story in &self.stories {
            let variance = |entry: usize| story.state.place(entry).map_or(0.0, |at| story.state.covariance[(at, at)].max(0.0));
            add_parts(&mut marginals, group, story, story.weight, &story.state.mean, variance, |_| doubt);
        }
        marginals
    }

    /// The posterior given the segment so far. With `last`, the segment ends here and is learned.
    pub fn measure(&mut self, group: &Group, reading: &Reading<'_>, last: bool) -> (Vec<Marginal>, f64) {
        let seen = Measurement::new(group, reading.stage, reading.norms, reading.shapes, &self.seen);
        let carried = self.stories.len();
        let weighed = self.weigh(&seen, last);
        let mut shares: Vec<f64> = weighed.iter().map(|one| one.log_weight).collect();
        softmax(&mut shares);
        let doubts: Vec<f64> = (0..self.seen.len()).map(|channel| reading.doubt + seen.blindness(channel)).collect();
        // A channel that is absent now is still known from before.
        let doubt = |channel: usize| if seen.observed[channel].shape.present { doubts[channel] } else { reading.doubt };
        let mut marginals = unseen(group, |channel| doubts[channel]);
        let mut misfit = 0.0;
        for (Weighed { story, update, .. }, &share) in weighed.iter().zip(&shares) {
            let story = &self.stories[*story];
            add_parts(&mut marginals, group, story, share, &update.mean, |entry| update.variance(&story.state, entry), doubt);
            misfit += share * update.best().solved.noise;
        }
        if tune("DBG", 0.0) > 0.0 && marginals.iter().any(|m| m.p_drift() > 0.5) || tune("DBG", 0.0) > 1.0 {
            let mut o: Vec<usize> = (0..shares.len()).collect(); o.sort_by(|a, b| shares[*b].total_cmp(&shares[*a]));
            print!("   s{:.3} n{} h{:.1?}", reading.stage.share, weighed.len(), weighed[0].update.fits.iter().map(|f| (f.log_evidence, f.solved.noise)).collect::<Vec<_>>());
            for &k in o.iter().take(2) { let (w, st) = (&weighed[k], &self.stories[weighed[k].story]); print!(" | {:.2} {:?} ev {:.1} r{} n{:.1} {:.2?}", shares[k], st.regime, w.update.log_evidence, w.update.best().rival, w.update.best().solved.noise, st.faults.iter().take(4).map(|f| (f.0, f.1, w.update.mean[entry(f.0, BIAS)], w.update.mean[entry(f.0, LOG_GAIN)])).collect::<Vec<_>>()); }
            println!();
        }
        if last {
            self.learn(&seen, &weighed, &shares);
        } else {
            self.stories.truncate(carried);
            if self.stories[0].regime == Regime::Sparse {
                self.ceilings.lower(&weighed[0].update, &seen);
            }
        }
        (marginals, misfit)
    }

    /// Weighs the stories that could matter, and appends the new ones that a surprise calls for.
    fn weigh(&mut self, seen: &Measurement<'_>, last: bool) -> Vec<Weighed> {
        let weigh = |stories: &[Story], story: usize, consider: &dyn Fn(usize) -> bool| {
            let update = Update::new(&stories[story].state, seen, consider);
            Weighed { story, log_weight: stories[story].weight.ln() + update.log_evidence, update }
        };
        let best = |weighed: &[Weighed]| weighed.iter().map(|one| one.log_weight).fold(f64::MIN, f64::max);
        let margin = if last { tune("MARGINL", 4.0) } else { tune("MARGIN", 1.5) };
        let mut weighed = vec![weigh(&self.stories, 0, &|_| true)];
        let lead = &weighed[0].update;
        let hope = lead.hope(seen);
        let calm = hope - lead.log_evidence < tune("CALM", 4.0);
        let suited: Vec<bool> = lead.fits.iter().map(|fit| fit.share > tune("SUIT", 0.1)).collect();
        for index in 1..self.stories.len() {
            let story = &self.stories[index];
            let sparse = story.regime == Regime::Sparse;
            // A slow creep gathers its evidence over many episodes, from a small start.
            if last && sparse && story.faults.len() < seen.group.layout.channels.max(4) || story.weight.ln() + hope + margin > best(&weighed) {
                weighed.push(weigh(&self.stories, index, &|rival| !calm || !sparse || suited[rival]));
            }
        }
        let mut parents: Vec<usize> = (0..weighed.len()).filter(|&at| self.stories[weighed[at].story].regime == Regime::Sparse).collect();
        // The story that led before the measurement, and the sparse one that leads after it.
        let heaviest = |among: &[usize], weighed: &[Weighed]| among.iter().copied().max_by(|&a, &b| weighed[a].log_weight.total_cmp(&weighed[b].log_weight));
        parents = parents.first().copied().into_iter().chain(heaviest(&parents, &weighed)).collect();
        parents.dedup();
        for _ in 0..JUMPS_AT_ONCE {
            let (worthwhile, born_from) = (best(&weighed) - margin, weighed.len());
            for &parent in &parents {
                let Weighed { story, update, log_weight } = &weighed[parent];
                let story = &self.stories[*story];
                if story.weight.ln() + hope + margin < worthwhile {
                    continue;
                }
                let bar = worthwhile.min(log_weight + tune("STEPUP", 5.0));
                for (born, suited) in births::propose(story, update, seen, &self.ceilings, self.segments == 1, bar) {
                    self.stories.push(born);
                    weighed.push(weigh(&self.stories, self.stories.len() - 1, &|rival| suited.contains(&rival)));
                }
            }
            let improved = |&at: &usize| parents.iter().all(|&parent| weighed[at].log_weight > weighed[parent].log_weight);
            parents = heaviest(&(born_from..weighed.len()).collect::<Vec<_>>(), &weighed).filter(improved).into_iter().collect();
        }
        weighed
    }

    fn learn(&mut self, seen: &Measurement<'_>, weighed: &[Weighed], shares: &[f64]) {
        let mut priors: Vec<Option<Story>> = std::mem::take(&mut self.stories).into_iter().map(Some).collect();
        let mut moves = [[0.0; 4]; 4];
        let wander = self.history.wander(self.seen.len());
        for (Weighed { story, update, .. }, &share) in weighed.iter().zip(shares) {
            let Some(mut story) = priors[*story].take().filter(|_| share > FORGOTTEN) else { continue };
            (0..4).for_each(|from| moves[from][story.regime as usize] += share * story.origin[from]);
            if story.stride > 0.0 && share > REPORTED {
                let places = |slot: usize| (0..self.seen.len()).filter_map(|channel| story.state.place(entry(channel, slot))).collect::<Vec<_>>();
                let (solved, gains) = (&update.best().solved, places(LOG_GAIN));
                let bias = solved.second_moment_of_step(&places(BIAS), &(&wander.bias_step * story.stride)) / story.stride.powf(tune("SP", 1.0));
                let gain = solved.second_moment_of_step(&gains, &(Matrix::identity(gains.len(), gains.len()) * wander.gain_step));
                self.history.count_step(share, &bias, gain.trace() / gains.len().max(1) as f64);
            }
            update.apply(&mut story.state);
            story.weight = share;
            remember(&mut story, seen, &self.seen);
            self.stories.push(story);
        }
        self.history.count_moves(&moves);
        for (seen_so_far, observed) in self.seen.iter_mut().zip(&seen.observed) {
            *seen_so_far += if observed.shape.present { seen.stage.share } else { 0.0 };
        }
    }

    /// The mean and covariance of the mixture, with each story's drift as far as it is blamed on
    /// the sensors.
    pub fn covariance(&self, group: &Group, doubt: f64) -> Matrix {
        let channels = self.seen.len();
        let (mut mean, mut second) = (Vector::zeros(2 * channels), Matrix::zeros(2 * channels, 2 * channels));
        for story in self.stories.iter().filter(|story| story.weight > REPORTED) {
            let blamed = blames(group, story, &story.state.mean, |_| doubt);
            let parts = || blamed.iter().flat_map(|&(channel, blame)| [(channel, entry(channel, BIAS), blame), (channels + channel, entry(channel, LOG_GAIN), blame)]);
            for (row, first, blame) in parts() {
                mean[row] += story.weight * blame * story.state.mean[first];
                for (column, other, other_blame) in parts() {
                    let places = story.state.place(first).zip(story.state.place(other));
                    let product = story.state.mean[first] * story.state.mean[other] + places.map_or(0.0, |at| story.state.covariance[at]);
                    second[(row, column)] += story.weight * blame.min(other_blame) * product;
                }
            }
        }
        second.ger(-1.0, &mean, &mean, 1.0);
        for channel in 0..channels {
            let error = group.lasting.error(channel);
            second[(channel, channel)] += (error.bias.powi(2) + doubt).min(FRESH_SIZE.bias.powi(2));
            second[(channels + channel, channels + channel)] += f64::from(group.free_gain[channel]) * error.log_gain.min(FRESH_SIZE.log_gain).powi(2);
        }
        second.fill_upper_triangle_with_lower_triangle();
        second
    }
}

/// Moves a story's memories toward the true values of the segment, as the story sees them.
fn remember(story: &mut Story, seen: &Measurement<'_>, seen_so_far: &[f64]) {
    let (channels, hint) = (story.channels(), &seen.group.hint);
    if seen.stage.share == 0.0 {
        return;
    }
    let mut views: Vec<f64> = seen.raw.iter().flat_map(|column| column.views).collect();
    for channel in story.drifted().collect::<Vec<_>>().into_iter().filter(|&channel| seen.observed[channel].shape.present) {
        let undone = seen.observed[channel].undo(drift_in(&story.state.mean, channel));
        views[channel * VIEWS..][..VIEWS].copy_from_slice(&undone.views);
        let rates = memory_rates(seen_so_far[channel], seen.stage.share);
        let uncertain = [(LAST_LEVEL, LEVEL), (USUAL_LEVEL, LEVEL), (USUAL_ROUGH, LOG_ROUGH)];
        story.state.release(uncertain.map(|(memory, _)| entry(channel, MEMORY + memory)));
        for (memory, view) in uncertain {
            let (rate, by_bias) = (rates[memory], if view == LEVEL { undone.level_by_bias } else { 0.0 });
            let sources = [(entry(channel, BIAS), rate * by_bias), (entry(channel, LOG_GAIN), rate * undone.by_log_gain[view])];
            story.state.mix_covariance(entry(channel, MEMORY + memory), 1.0 - rate, &sources);
        }
    }
    let mut hints = vec![0.0; channels];
    add_columns(&mut hints, hint.as_slice(), &views);
    for channel in (0..channels).filter(|&channel| seen.observed[channel].shape.present) {
        let (rates, targets) = (memory_rates(seen_so_far[channel], seen.stage.share), memorable(&views[channel * VIEWS..], hints[channel]));
        for memory in (0..MEMORIES).filter(|&memory| memory != USUAL_ROUGH || seen.observed[channel].has(LOG_ROUGH)) {
            let held = &mut story.state.mean[entry(channel, MEMORY + memory)];
            *held += rates[memory] * (targets[memory] - *held);
        }
    }
}

/// For each channel that a story holds to be off, the chance that the sensor is to blame.
fn blames(group: &Group, story: &Story, mean: &[f64], doubt: impl Fn(usize) -> f64) -> Vec<(usize, f64)> {
    let drifts: Vec<(usize, Drift)> = story.drifted().map(|channel| (channel, drift_in(mean, channel))).collect();
    let sudden = |one: &(usize, Drift)| story.fault(one.0) == Some(Fault::Jumped);
    let together = blame(&group.lasting, &drifts, drifts.iter().any(sudden), &doubt);
    let alone = |one: &(usize, Drift)| if story.regime == Regime::Sparse { blame(&group.lasting, &[*one], sudden(one), &doubt) } else { 1.0 };
    drifts.iter().map(|one| (one.0, together.min(alone(one)))).collect()
}

fn unseen(group: &Group, doubt: impl Fn(usize) -> f64) -> Vec<Marginal> {
    let marginal = |channel: usize| {
        let error = group.lasting.error(channel);
        let hidden = |variance: f64, prior: f64| (1.0 / variance + 1.0 / (prior * prior)).sqrt().recip();
        let share = tune("UNSEEN", 1.0);
        let log_gain = if group.free_gain[channel] { hidden(share * error.log_gain.powi(2) + doubt(channel), FRESH_SIZE.log_gain) } else { 0.0 };
        Marginal { parts: Vec::new(), unseen: Drift { bias: hidden(share * error.bias.powi(2) + doubt(channel), FRESH_SIZE.bias), log_gain } }
    };
    (0..group.layout.channels).map(marginal).collect()
}

fn add_parts(marginals: &mut [Marginal], group: &Group, story: &Story, weight: f64, mean: &[f64], variance: impl Fn(usize) -> f64, doubt: impl Fn(usize) -> f64) {
    if weight < REPORTED {
        return;
    }
    for (channel, blame) in blames(group, story, mean, doubt) {
        let Marginal { parts, unseen } = &mut marginals[channel];
        let share = tune("LASTVAR", 0.7);
        let deviation = |slot: usize, lasting: f64| (variance(entry(channel, slot)) + share * lasting * lasting).sqrt();
        let deviation = Drift { bias: deviation(BIAS, unseen.bias), log_gain: deviation(LOG_GAIN, unseen.log_gain) };
        parts.push(Part { weight, blame, mean: drift_in(mean, channel), deviation });
    }
}
