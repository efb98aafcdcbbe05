//! The targets and regressors of a group's regressions, each as a linear combination of the features.

use undrift_core::numeric::{Matrix, Vector};
use undrift_core::observation::features::{
    FeatureLayout, LAST_HINT, LAST_LEVEL, LEVEL, LOG_ROUGH, LOG_SPREAD, TREND, USUAL_HINT, USUAL_LEVEL, USUAL_ROUGH,
};

/// What the user declared about a group's channels, by their indices in the group.
#[derive(Clone, Default)]
pub struct DeclaredChannels {
    pub regulated: Vec<usize>,
    /// A channel, and the earlier one that measures the same thing.
    pub twins: Vec<(usize, usize)>,
}

/// One regression; each matrix has a row per feature. `own` regressors serve one target each, and `shared` serve all.
pub struct Design {
    pub targets: Matrix,
    pub own: Matrix,
    pub shared: Matrix,
}

/// The regression of the channels' levels, and that of their log roughness.
pub fn designs(layout: FeatureLayout, hint: &Matrix, declared: &DeclaredChannels, remembers: bool) -> [Design; 2] {
    let unit = |feature: usize| Vector::from_fn(layout.size(), |row, _| f64::from(row == feature));
    let feature = |column: usize, feature: usize| unit(layout.feature(column, feature));
    let memories = |channel: usize, which: &[usize]| {
        let which = if remembers { which } else { &[] };
        Vec::from_iter(which.iter().map(|&memory| unit(layout.memory(channel, memory))))
    };
    // The first of each list is the target.
    let level = |channel: usize| {
        let mut list: Vec<Vector> = (LEVEL..TREND).map(|which| feature(channel, which)).collect();
        list.push(hint.row(channel).transpose().resize_vertically(layout.size(), 0.0));
        let past = memories(channel, &[LAST_LEVEL, USUAL_LEVEL, LAST_HINT, USUAL_HINT, USUAL_ROUGH]);
        // A controller hides a bias in a regulated channel's past levels too, so they are not used.
        list.extend(past.into_iter().map(|memory| memory * f64::from(!declared.regulated.contains(&channel))));
        list
    };
    let roughness = |channel: usize| {
        let mut list = vec![feature(channel, LOG_ROUGH), feature(channel, LOG_SPREAD) - feature(channel, LOG_ROUGH)];
        list.extend(memories(channel, &[USUAL_ROUGH, LAST_LEVEL]));
        list
    };
    let inputs = (layout.channels..layout.columns).flat_map(|input| [feature(input, LEVEL), feature(input, LOG_ROUGH)]);
    let shared = as_columns(layout, inputs.collect());
    [&level as &dyn Fn(usize) -> Vec<Vector>, &roughness].map(|list_of| {
        let (mut targets, mut own) = (Vec::new(), Vec::new());
        for channel in 0..layout.channels {
            let mut list = list_of(channel);
            // Twins are modelled by their difference, so no shrinkage can blur their agreement.
            if let Some(&(_, twin)) = declared.twins.iter().find(|(copy, _)| *copy == channel) {
                list.iter_mut().zip(list_of(twin)).for_each(|(mine, theirs)| *mine -= theirs);
            }
            targets.push(list.remove(0));
            own.extend(list);
        }
        Design { targets: as_columns(layout, targets), own: as_columns(layout, own), shared: shared.clone() }
    })
}

fn as_columns(layout: FeatureLayout, columns: Vec<Vector>) -> Matrix {
    Matrix::from_fn(layout.size(), columns.len(), |row, column| columns[column][row])
}
