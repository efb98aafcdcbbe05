//! Tests whether a column's labels split a log into regular series that run at the same time. Such a column names
//! machines or tags, so the rows must not be read as one log. Wide and long tables share this test.

use rustc_hash::FxHashMap;

use undrift_core::numeric::quantile;

/// Two steps are alike if they differ by at most this fraction.
const JITTER: f64 = 0.25;
/// A series is regular if at least this fraction of its steps are alike, and at least `FEWEST_STEPS` of them.
const REGULAR_SHARE: f64 = 0.7;
const FEWEST_STEPS: usize = 3;

#[derive(Clone, Copy)]
pub struct SeriesPoint {
    pub seconds: f64,
    pub value: f64,
}

fn are_alike(step: f64, other: f64) -> bool {
    step > 0.0 && (step - other).abs() <= JITTER * other
}

fn mean_change<'a>(pairs: impl Iterator<Item = [&'a SeriesPoint; 2]>) -> f64 {
    let changes = pairs.map(|[from, to]| (to.value - from.value).abs()).filter(|change| change.is_finite());
    let (sum, count) = changes.fold((0.0, 0.0), |(sum, count), change| (sum + change, count + 1.0));
    sum / count
}

/// Whether at least two series, with half of all points, keep an even step while others' rows come between their own. A
/// state that comes and goes fails this. A label that cycles through one regular log, such as the weekday, passes; so
/// if the merged log is regular, values must also change twice as much between series as within one.
pub fn runs_in_parallel<Label>(split: &FxHashMap<Label, Vec<SeriesPoint>>) -> bool {
    let mut all = Vec::from_iter(
        split.values().zip(0usize..).flat_map(|(own, series)| own.iter().zip(std::iter::repeat(series))),
    );
    all.sort_by(|a, b| a.0.seconds.total_cmp(&b.0.seconds));
    let mut ranks = vec![Vec::<usize>::new(); split.len()];
    all.iter().enumerate().for_each(|(rank, &(_, series))| ranks[series].push(rank));
    let step = |from: usize, to: usize| all[to].0.seconds - all[from].0.seconds;
    let keeps_pace = |own: &&Vec<usize>| {
        let crossed = Vec::from_iter(own.windows(3).filter(|three| three[2] > three[1] + 1));
        let even = crossed.iter().filter(|three| are_alike(step(three[1], three[2]), step(three[0], three[1]))).count();
        even >= FEWEST_STEPS && even as f64 >= REGULAR_SHARE * crossed.len() as f64
    };
    let parallel = Vec::from_iter(ranks.iter().filter(keeps_pace).map(Vec::len));
    if parallel.len() < 2 || 2 * parallel.iter().sum::<usize>() < all.len() {
        return false;
    }
    let mut steps = Vec::from_iter((1..all.len()).map(|rank| step(rank - 1, rank)));
    let usual = quantile(&mut steps, 0.5).unwrap_or(0.0);
    let even = steps.iter().filter(|&&step| are_alike(step, usual)).count();
    let across = mean_change(all.windows(2).filter(|two| two[0].1 != two[1].1).map(|two| [two[0].0, two[1].0]));
    let within = mean_change(ranks.iter().flat_map(|own| own.windows(2)).map(|two| [all[two[0]].0, all[two[1]].0]));
    (even as f64) < REGULAR_SHARE * steps.len() as f64 || across > 2.0 * within
}
