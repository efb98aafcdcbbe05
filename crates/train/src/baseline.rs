//! Measures how a healthy machine's moving statistics vary, and which channels vouch for one another.

use rayon::prelude::*;

use crate::fit::TrainingSet;
use crate::group::GroupColumns;
use crate::replay::screen_rows;
use undrift_core::calibration::Drift;
use undrift_core::decision::baseline::{
    Baseline, ColumnBaseline, GroupBaseline, LEVEL_FLOOR, MarginalPoint, SecondMoments, SplitNormal, scatter,
};
use undrift_core::decision::moving::{MovingStats, StepStats, TEXTURES, TimeScales};
use undrift_core::numeric::kernels::{Whitener, gram};
use undrift_core::numeric::{Matrix, Moments, quantile};

/// No texture is taken to be steadier than this. The first is the roughness, which has the gain's error in it.
const TEXTURE_FLOORS: [f64; TEXTURES] = [0.2, 0.08, 0.08, 0.08, 0.08];
/// The same for a level when it is evidence for a sensor,
const FINE_FLOOR: f64 = 0.015;
/// for a column's activity, and for the change of its moving level.
const ACTIVITY_FLOOR: f64 = 0.03;
const CHANGE_FLOOR: f64 = 0.03;
/// And for the scatter of single rows.
const SCATTER_FLOOR: f64 = 0.2;
/// A level may also move by this share of the rows' own covariance, in directions that no span showed.
const ROW_SHARE: f64 = 0.02;
/// The ridge on a regression of changes, as a share of each variance.
const RIDGE: f64 = 0.01;
/// The range of a column leaves out this share of its values at each end.
const RANGE_TAIL: f64 = 0.002;
const FOLDS: usize = 5;
/// Tables are thinned to about so many rows.
const MOST_ROWS: usize = 20_000;

/// The moving statistics at the end of one block.
struct BlockStats {
    /// Numbers the runs of segments that follow on from one another.
    run: usize,
    /// The block's last row; NaN where it was stale.
    row: Vec<f64>,
    level: Vec<f64>,
    motion: Vec<StepStats>,
}

/// From the `chosen` segments of the recipe.
pub fn fit(recipe: &TrainingSet<'_>, chosen: &[usize]) -> Baseline {
    let width = recipe.norms.mean.len();
    let scales = TimeScales::new(recipe.plan.lengths.openings.last().map_or(1.0, |&rows| rows as f64));
    // With next to no span, each snapshot holds its own block's means.
    let blocks = replay(recipe, chosen, TimeScales { span: 1e-3, ..scales }, &vec![StepStats::default(); width]);
    let mean = |column: usize| {
        let add = |sum: StepStats, block: &BlockStats| {
            sum.zip(block.motion[column], |sum, own| sum + own / blocks.len() as f64)
        };
        blocks.iter().fold(StepStats::default(), add)
    };
    let usual = Vec::from_iter((0..width).map(mean));
    let snapshots = replay(recipe, chosen, scales, &usual);
    let segments = Vec::from_iter(chosen.iter().map(|&at| recipe.replayed[at].screened.as_slice()));
    let stride = (segments.iter().map(|values| values.len() / width).sum::<usize>() / MOST_ROWS) | 1;
    let rows = Vec::from_iter(segments.iter().flat_map(|values| values.chunks_exact(width)).step_by(stride));
    let columns = (0..width).into_par_iter().map(|at| column(at, usual[at], &snapshots, &rows)).collect();
    let group = |members: &GroupColumns| {
        let columns = members.columns.as_slice();
        let levels = table(snapshots.len(), columns, |row, column| snapshots[row].level[column]);
        let activities =
            table(snapshots.len(), columns, |row, column| snapshots[row].motion[column].activity(usual[column]));
        let singles = table(rows.len(), columns, |row, column| rows[row][column]);
        let added = ROW_SHARE * moments(&singles, 0.0);
        let of_rows = SecondMoments::new(moments(&singles, LEVEL_FLOOR));
        let slow = slow_coupling(&snapshots, columns, scales);
        let fast = fast_coupling(&segments, width, columns, scales, stride);
        GroupBaseline {
            level: SecondMoments::new(moments(&levels, LEVEL_FLOOR) + &added),
            fine: SecondMoments::new(moments(&levels, FINE_FLOOR) + &added),
            activity: Some(SecondMoments::new(moments(&activities, ACTIVITY_FLOOR))),
            rows: scatter_band(&of_rows, &snapshots, members, scales).map(|band| (of_rows, band)),
            far: held_out_distance(&levels, &added),
            coupling: (0..members.free_gain.len()).map(|channel| slow[channel].max(fast[channel])).collect(),
        }
    };
    Baseline { scales, columns, groups: recipe.groups.par_iter().map(group).collect() }
}

fn replay(recipe: &TrainingSet<'_>, chosen: &[usize], scales: TimeScales, usual: &[StepStats]) -> Vec<BlockStats> {
    let mut snapshots = Vec::new();
    let runs = chosen.chunk_by(|&before, &next| before + 1 == next && recipe.replayed[next].follows);
    for (run, segments) in runs.enumerate() {
        let mut moving = MovingStats::new(usual);
        for &segment in segments {
            screen_rows(recipe.plan.segments[segment], &recipe.norms, |_, screen, tick| {
                moving.add(scales, &recipe.norms, screen, tick);
                if moving.room(scales) == 0 {
                    moving.fold(scales, |_| Drift::NONE);
                    let fresh = |(&value, &stale): (&f64, &f64)| if stale > 0.0 { f64::NAN } else { value };
                    let row = screen.value.iter().zip(&screen.stale).map(fresh).collect();
                    snapshots.push(BlockStats { run, row, level: moving.level.clone(), motion: moving.motion.clone() });
                }
            });
        }
    }
    snapshots
}

fn column(column: usize, usual: StepStats, snapshots: &[BlockStats], rows: &[&[f64]]) -> ColumnBaseline {
    let textures = Vec::from_iter(snapshots.iter().map(|snapshot| snapshot.motion[column].textures(usual)));
    let band = |texture: usize| band(textures.iter().map(|all| all[texture]).collect(), TEXTURE_FLOORS[texture]);
    let mut values = Vec::from_iter(rows.iter().map(|row| row[column]).filter(|value| value.is_finite()));
    ColumnBaseline {
        usual,
        textures: std::array::from_fn(band),
        low: quantile(&mut values, RANGE_TAIL).unwrap_or(0.0),
        high: quantile(&mut values, 1.0 - RANGE_TAIL).unwrap_or(0.0),
    }
}

fn band(mut values: Vec<f64>, floor: f64) -> Option<SplitNormal> {
    let middle = quantile(&mut values, 0.5)?;
    // A Gaussian's outer half percent begins 2.6 standard deviations out.
    let mut side = |share: f64| Some(((quantile(&mut values, share)? - middle) / 2.6).hypot(floor));
    Some(SplitNormal { middle, below: side(0.005)?, above: side(0.995)? })
}

fn scatter_band(
    law: &SecondMoments,
    snapshots: &[BlockStats],
    members: &GroupColumns,
    scales: TimeScales,
) -> Option<SplitNormal> {
    let of = |snapshot: &BlockStats| {
        let value = |at: usize| snapshot.row[members.columns[at]];
        let row = (0..members.columns.len()).map(|at| if value(at).is_nan() { 0.0 } else { value(at) }).collect();
        scatter(law, row, members.free_gain.len(), |at| value(at).is_nan())
    };
    let each = Vec::from_iter(snapshots.iter().map(of));
    let mut mean = each.iter().copied().collect::<Moments>().mean;
    let rate = scales.rate(scales.block.into());
    let moving = |own: &f64| {
        mean += rate * (own - mean);
        mean
    };
    band(each.iter().map(moving).collect(), SCATTER_FLOOR)
}

/// A missing value counts as zero, which weakens its column's relations.
fn table(rows: usize, columns: &[usize], value: impl Fn(usize, usize) -> f64) -> Matrix {
    Matrix::from_fn(rows, columns.len(), |row, at| {
        Some(value(row, columns[at])).filter(|value| value.is_finite()).unwrap_or(0.0)
    })
}

/// The second moments about zero, with `floor²` added to each variance.
fn moments(table: &Matrix, floor: f64) -> Matrix {
    gram(table) / table.nrows().max(1) as f64 + Matrix::identity(table.ncols(), table.ncols()) * floor * floor
}

fn centred(mut table: Matrix) -> Matrix {
    for mut column in table.column_iter_mut() {
        column.add_scalar_mut(-column.iter().copied().collect::<Moments>().mean);
    }
    table
}

/// The 95% point of the squared distance of each fifth of the levels, under the law of the other four.
fn held_out_distance(levels: &Matrix, added: &Matrix) -> f64 {
    let count = levels.nrows();
    let mut distances = Vec::new();
    for fold in 0..FOLDS {
        let held_out = fold * count / FOLDS..(fold + 1) * count / FOLDS;
        let kept = levels.clone().remove_rows(held_out.start, held_out.len());
        let law = SecondMoments::new(moments(&kept, LEVEL_FLOOR) + added);
        distances.extend(
            held_out.map(|row| MarginalPoint::new(&law, levels.row(row).iter().copied().collect()).squared_distance()),
        );
    }
    quantile(&mut distances, 0.95).unwrap_or(0.0).max(1.0)
}

/// A coupling, less what so many regressors gain by chance from so many independent cases.
fn adjusted(coupling: f64, regressors: usize, cases: f64) -> f64 {
    (coupling + 0.5 * (1.0 - regressors as f64 / cases).max(f64::MIN_POSITIVE).ln()).max(0.0)
}

/// Each column's coupling in the changes of the moving levels over one span.
fn slow_coupling(snapshots: &[BlockStats], columns: &[usize], scales: TimeScales) -> Vec<f64> {
    let gap = (scales.span / f64::from(scales.block)).round() as usize;
    let pairs =
        Vec::from_iter(snapshots.iter().zip(snapshots.iter().skip(gap)).filter(|(from, to)| from.run == to.run));
    let changes = table(pairs.len(), columns, |row, column| pairs[row].1.level[column] - pairs[row].0.level[column]);
    let law = SecondMoments::new(moments(&centred(changes), CHANGE_FLOOR));
    (0..columns.len()).map(|at| adjusted(law.coupling(at), columns.len() - 1, (pairs.len() / gap) as f64)).collect()
}

/// Each column's coupling in its change over a few rows. The others' changes one row earlier and one row
/// later are regressors too, so that a position and its velocity vouch for one another.
fn fast_coupling(segments: &[&[f64]], width: usize, columns: &[usize], scales: TimeScales, stride: usize) -> Vec<f64> {
    let lag = scales.lag as usize;
    let size = columns.len();
    let stretches = segments.iter().flat_map(|values| values.windows((lag + 3) * width).step_by(width));
    let stretches = Vec::from_iter(stretches.step_by(stride));
    // The change about the middle row, and by how much it differs one row later and one row earlier.
    let term = |row: usize, term: usize| {
        let value = |at: usize| stretches[row][at * width + columns[term % size]];
        let change = |from: usize| value(from + lag) - value(from);
        [change(1), change(2) - change(1), change(1) - change(0)][term / size]
    };
    let mut covariance = moments(&centred(table(stretches.len(), &Vec::from_iter(0..3 * size), term)), 1e-5);
    covariance.set_diagonal(&(covariance.diagonal() * (1.0 + RIDGE)));
    let law = SecondMoments::new(covariance);
    let cases = (stretches.len() * stride.min(lag) / lag) as f64;
    let of = |at: usize| {
        let own = [at, size + at, 2 * size + at];
        let given_others = Whitener::new(law.precision.select_rows(&own).select_columns(&own)).precision();
        adjusted(0.5 * (law.covariance[(at, at)] / given_others[(0, 0)]).ln(), 3 * (size - 1), cases)
    };
    (0..size).map(of).collect()
}
