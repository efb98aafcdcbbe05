//! Fits the [`Coupling`], a linear Gaussian model of a row given the two rows before it. Only declared matrices,
//! reversible signs and saturations need it.

use rayon::prelude::*;

use crate::replay::ReferenceEpisode;
use undrift_core::calibration::Drift;
use undrift_core::device::settings::SettingsByChannel;
use undrift_core::error::{Error, Result};
use undrift_core::estimate::censored;
use undrift_core::estimate::mixing::UnmixingProblem;
use undrift_core::model::roles::Roles;
use undrift_core::numeric::kernels::Whitener;
use undrift_core::numeric::{Matrix, Moments, Vector, quantile, seeded};
use undrift_core::observation::coupling::{
    AcceptanceThreshold, Coupling, GainSettings, MixingTerm, ROWS, RecentRows, RowScatter,
};
use undrift_core::text::{short, unknown_name};

/// The most channels that a coupling covers. A fit's cost grows with the sixth power of their number.
const MOST_CHANNELS: usize = 24;
/// The fewest and the most rows at which a matrix is estimated. Each update has twice the rows of the last.
const FIRST_UPDATE: usize = 32;
const LAST_UPDATE: usize = 4096;
const MOST_EPISODES: usize = 48;
/// A mixing term is accepted if it lowers the cost by `MARGIN × most on the reference + LEAST_GAIN / rows`.
const MARGIN: f64 = 2.0;
const LEAST_GAIN: f64 = 20.0;
/// A matrix may leave this much more misfit for each channel than the worst on the reference.
const MORE_MISFIT: f64 = 0.1;
/// A step is a spike if it is this many times the 99.9% quantile of the reference's steps.
const SPIKE: f64 = 5.0;
/// How many times saturated readings are imputed and the regression is fitted again.
const REFITS: usize = 3;

/// The channels that the settings name, and the terms that may mix them. Terms hold indices into the first list.
fn declared(roles: &Roles, gains: &GainSettings, own: &SettingsByChannel) -> Result<(Vec<usize>, Vec<MixingTerm>)> {
    let (mut members, mut terms) = (Vec::new(), Vec::new());
    let mut place = |name: &String| {
        let unknown =
            || Error::usage(format!("the setting `gains.blocks`: {}", unknown_name("channel", name, &roles.channels)));
        let channel = roles.channels.iter().position(|channel| channel == name).ok_or_else(unknown)?;
        if !members.contains(&channel) {
            members.push(channel);
        }
        Ok::<_, Error>(members.iter().position(|&member| member == channel).unwrap_or(0))
    };
    for block in &gains.blocks {
        let mut places: Vec<usize> = block.iter().map(&mut place).collect::<Result<_>>()?;
        places.sort_unstable();
        if places.len() < 2 || places.windows(2).any(|pair| pair[0] == pair[1]) {
            return Err(Error::usage(
                "each of `gains.blocks` must name two or more different channels, such as [[\"x\", \"y\", \"z\"]].",
            ));
        }
        terms.push(MixingTerm::Block(places));
    }
    for name in &roles.channels {
        let own = own.get(name).cloned().unwrap_or_default();
        if own.reversible {
            terms.push(MixingTerm::Reversal(place(name)?));
        } else if own.saturates_low.or(own.saturates_high).is_some() || gains.cross_talk > 0 {
            place(name)?;
        }
    }
    if gains.cross_talk > 0 {
        terms.push(MixingTerm::CrossTalk { rank: gains.cross_talk });
    }
    if members.len() > MOST_CHANNELS {
        return Err(Error::usage(format!(
            "blocks, cross-talk, reversible signs and saturations can cover {MOST_CHANNELS} channels, and these settings cover {}. Declare fewer, or train a model for each part of the machine.",
            members.len()
        )));
    }
    if 2 * gains.cross_talk >= members.len().max(1) {
        return Err(Error::usage(
            "the setting `gains.cross_talk` must be below half the number of channels. For a full matrix, use `gains.blocks`.",
        ));
    }
    Ok((members, terms))
}

/// Adds the channels that are most correlated with a member, up to `MOST_CHANNELS`.
fn add_predictors(members: &mut Vec<usize>, episodes: &[ReferenceEpisode<'_>], moments: &[Moments], channels: usize) {
    let scaled = |row: &[f64], column: usize| (row[column] - moments[column].mean) / moments[column].std_dev();
    let strength = |other: usize| {
        let with = |&member: &usize| {
            let rows = episodes.iter().take(MOST_EPISODES).flat_map(|episode| episode.rows());
            rows.map(|row| scaled(row, member) * scaled(row, other)).collect::<Moments>().mean.abs()
        };
        members.iter().map(with).fold(0.0, f64::max)
    };
    let is_whole =
        |other: usize| moments[other].count >= 0.9 * moments[members[0]].count && moments[other].std_dev() > 0.0;
    let candidates = (0..channels).filter(|other| !members.contains(other) && is_whole(*other));
    let mut others = Vec::from_iter(candidates.map(|other| (other, strength(other))));
    others.sort_by(|a, b| b.1.total_cmp(&a.1));
    members.extend(others.into_iter().take(MOST_CHANNELS - members.len()).map(|(other, _)| other));
}

/// Returns the coupling, if anything is declared, and each episode's values with saturated readings imputed. The second
/// is empty if no reading is saturated.
pub fn fit(
    episodes: &[ReferenceEpisode<'_>],
    moments: &[Moments],
    roles: &Roles,
    gains: &GainSettings,
    settings: &SettingsByChannel,
) -> Result<(Option<Coupling>, Vec<Vec<f64>>)> {
    let (mut members, terms) = declared(roles, gains, settings)?;
    if members.is_empty() {
        return Ok((None, Vec::new()));
    }
    add_predictors(&mut members, episodes, moments, roles.channels.len());
    let limit = |&channel: &usize| {
        let own = settings.get(&roles.channels[channel]).cloned().unwrap_or_default();
        [own.saturates_low.unwrap_or(f64::NEG_INFINITY), own.saturates_high.unwrap_or(f64::INFINITY)]
    };
    let columns: Vec<usize> = members.iter().copied().chain(roles.channels.len()..moments.len()).collect();
    let sigma = |&column: &usize| Some(moments[column].std_dev()).filter(|&sigma| sigma > 0.0).unwrap_or(1.0);
    let step_limit = |column: &usize| {
        let pairs = episodes.iter().flat_map(|episode| episode.rows().zip(episode.rows().skip(1)));
        let steps = pairs.map(|(before, now)| (now[*column] - before[*column]).abs());
        let mut steps: Vec<f64> = steps.filter(|&step| step > 0.0).collect();
        quantile(&mut steps, 0.999).map_or(f64::MAX, |step| SPIKE * step / sigma(column))
    };
    let mut coupling = Coupling {
        channels: members.len(),
        mean: columns.iter().map(|&column| moments[column].mean).collect(),
        sigma: columns.iter().map(sigma).collect(),
        weights: Matrix::zeros(0, 0),
        centre: Vector::zeros(0),
        step_limit: columns.iter().map(step_limit).collect(),
        limits: members.iter().map(limit).collect(),
        parts: terms,
        bars: Vec::new(),
        columns,
    };
    for (place, &channel) in members.iter().enumerate() {
        let rows = || episodes.iter().flat_map(|episode| episode.rows()).filter(|row| row[channel].is_finite());
        if 2 * rows().filter(|row| coupling.saturation(place, row).is_some()).count() > rows().count() {
            return Err(Error::usage(format!(
                "most of the reference's readings of `{}`, whose mean is {}, lie beyond its `saturates_low` or `saturates_high`. Give the readings at which the sensor stops, in its own units.",
                roles.channels[channel],
                short(moments[channel].mean)
            )));
        }
    }
    let saturates = |row: &[f64]| (0..members.len()).any(|place| coupling.saturation(place, row).is_some());
    let refits = if episodes.iter().any(|episode| episode.rows().any(saturates)) { REFITS } else { 0 };
    let mut filled: Vec<Vec<f64>> = Vec::new();
    regress(&mut coupling, episodes)?;
    for _ in 0..refits {
        filled = episodes.iter().zip(0..).map(|(episode, number)| fill(&coupling, episode, number)).collect();
        regress(&mut coupling, &with_values(episodes, &filled))?;
    }
    coupling.bars = thresholds(&coupling, &with_values(episodes, &filled));
    if coupling.bars.is_empty() && !coupling.parts.is_empty() {
        return Err(Error::failure(format!(
            "matrices and signs are found from {} or more whole rows of one episode, and too few of the reference's episodes have that many. Use longer episodes, or leave those settings out.",
            first_update(&coupling)
        )));
    }
    Ok((Some(coupling), filled))
}

/// The episodes with these values in place of their own; or unchanged, if `values` is empty.
pub fn with_values<'a>(episodes: &[ReferenceEpisode<'a>], values: &'a [Vec<f64>]) -> Vec<ReferenceEpisode<'a>> {
    let of = |(at, episode): (usize, &ReferenceEpisode<'a>)| ReferenceEpisode {
        values: values.get(at).map_or(episode.values, Vec::as_slice),
        ..*episode
    };
    episodes.iter().enumerate().map(of).collect()
}

/// The episode's values, with each saturated reading replaced by a draw from its conditional distribution.
fn fill(coupling: &Coupling, episode: &ReferenceEpisode<'_>, number: u64) -> Vec<f64> {
    let mut values = episode.values.to_vec();
    let mut recent = RecentRows::default();
    let mut random = seeded(0, number);
    for row in values.chunks_exact_mut(episode.values.len() / episode.seconds.len()) {
        if (0..coupling.channels).any(|place| coupling.saturation(place, row).is_some()) {
            censored::fill(coupling, &recent, row, |_| Drift::NONE, &mut random);
        }
        recent.push(&coupling.scaled(row), &coupling.step_limit);
    }
    values
}

/// Adds the episode's rows to `scatter`, and calls `after` each time that it grows.
fn accumulate(
    coupling: &Coupling,
    episode: &ReferenceEpisode<'_>,
    scatter: &mut RowScatter,
    mut after: impl FnMut(&RowScatter),
) {
    let mut recent = RecentRows::default();
    for row in episode.rows() {
        if let Some(rows) = recent.push(&coupling.scaled(row), &coupling.step_limit) {
            scatter.add(rows);
            after(scatter);
        }
    }
}

/// Least squares of the channels on the other terms: `weights = Σ^(−½) [I, −slopes]` gives whitened residuals.
fn regress(coupling: &mut Coupling, episodes: &[ReferenceEpisode<'_>]) -> Result<()> {
    let size = coupling.channels;
    let all = ROWS * coupling.columns.len();
    let mut scatter = RowScatter::new(coupling.columns.len());
    episodes.iter().for_each(|episode| accumulate(coupling, episode, &mut scatter, |_| ()));
    if scatter.count < 10.0 * all as f64 {
        return Err(Error::failure(format!(
            "matrices, signs and saturations are learned from whole rows that follow two others, and the reference has {} of the {} that it takes. Add logs, or leave those settings out.",
            scatter.count,
            10 * all
        )));
    }
    let (slopes, covariance) = scatter.regress(size);
    let errors = Matrix::from_fn(size, all, |row, column| {
        column.checked_sub(size).map_or(f64::from(row == column), |at| -slopes[(row, at)])
    });
    coupling.weights = Whitener::new(covariance).inverse_root * errors;
    coupling.centre = &coupling.weights * scatter.mean;
    Ok(())
}

/// The first update refits the regression on its own rows, so it needs twice as many rows as there are slopes.
fn first_update(coupling: &Coupling) -> usize {
    (2 * (ROWS * coupling.columns.len() - coupling.channels)).max(FIRST_UPDATE)
}

/// How one healthy episode scores at one length.
struct Scores {
    /// How much the best mixing term lowers the cost.
    gain: f64,
    misfit: f64,
}

/// A threshold for each length that at least half of the episodes reach.
fn thresholds(coupling: &Coupling, episodes: &[ReferenceEpisode<'_>]) -> Vec<AcceptanceThreshold> {
    let lengths = std::iter::successors(Some(first_update(coupling)), |rows| Some(2 * rows));
    let lengths: Vec<usize> = lengths.take_while(|&rows| rows <= LAST_UPDATE && !coupling.parts.is_empty()).collect();
    let updates = |episode: &ReferenceEpisode<'_>| {
        let mut updates = Vec::new();
        accumulate(coupling, episode, &mut RowScatter::new(coupling.columns.len()), |scatter| {
            if lengths.contains(&(scatter.count as usize)) {
                let problem = UnmixingProblem::new(coupling, scatter);
                let plain = problem.plain();
                let gain = problem.extended(&plain).map_or(0.0, |best| plain.cost - best.cost);
                updates.push(Scores { gain, misfit: problem.misfit(&plain) });
            }
        });
        updates
    };
    let found: Vec<_> = episodes.par_iter().step_by(episodes.len().div_ceil(MOST_EPISODES)).map(updates).collect();
    let threshold = |(update, &rows): (usize, &usize)| {
        let seen = || found.iter().filter_map(|updates| updates.get(update));
        let worst = |of: fn(&Scores) -> f64| seen().map(of).fold(0.0, f64::max);
        (2 * seen().count() >= found.len()).then(|| AcceptanceThreshold {
            rows,
            gain: MARGIN * worst(|scores| scores.gain) + LEAST_GAIN / rows as f64,
            misfit: worst(|scores| scores.misfit) + MORE_MISFIT * coupling.channels as f64,
        })
    };
    lengths.iter().enumerate().map_while(threshold).collect()
}
