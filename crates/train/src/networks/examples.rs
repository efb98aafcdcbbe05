//! Turns the reference's rows into a network's training examples: a window's features, and a target.

use rand::RngExt;

use undrift_core::numeric::{quantile, seeded};
use undrift_core::observation::network::settings::BeliefSettings;
use undrift_core::observation::network::window::{RowWindow, Windowing};

/// More numbers than this add little, and take memory.
const MOST_NUMBERS: usize = 16_000_000;
/// The probability per row of restarting the window, as a run does after a gap or a jump.
const RESTART: f64 = 0.004;
/// This quantile of a channel's steps is the floor under its scale.
const LOW_SIGNAL: f64 = 0.05;
const LEAST_STEP: f64 = 1e-4;
/// The domain leaves out this share of the targets at each end, so that no lone outlier widens it.
const OUTLYING: f64 = 1e-4;

/// One segment's screened rows, restricted to one group's columns.
#[derive(Clone, Copy)]
pub struct ScreenedSegment<'a> {
    /// Of all columns, NaN where stale.
    pub values: &'a [f64],
    pub width: usize,
    /// The group's columns.
    pub columns: &'a [usize],
    /// How many rows of the episode came before.
    pub age: usize,
}

impl ScreenedSegment<'_> {
    pub fn len(&self) -> usize {
        self.values.len() / self.width
    }

    pub fn row(&self, row: usize) -> impl Iterator<Item = f64> {
        self.columns.iter().map(move |column| self.values[row * self.width + column])
    }

    pub fn from(self, row: usize) -> Self {
        Self { values: &self.values[row * self.width..], age: self.age + row, ..self }
    }
}

/// Chooses the windows' lags, and each channel's scale. `whole` is the rows in a whole episode.
pub fn windowing(
    segments: &[ScreenedSegment<'_>],
    channels: usize,
    whole: f64,
    settings: &BeliefSettings,
) -> Windowing {
    let of = |channel: usize| {
        let steps = segments.iter().flat_map(|segment| {
            let values = || segment.values.iter().skip(segment.columns[channel]).step_by(segment.width);
            values().zip(values().skip(1)).map(|(before, now)| (now - before).abs())
        });
        let mut sizes: Vec<f64> = steps.filter(|&size| size > 0.0).collect();
        let mean = sizes.iter().sum::<f64>() / sizes.len().max(1) as f64;
        (mean.max(LEAST_STEP), quantile(&mut sizes, LOW_SIGNAL).unwrap_or(0.0).max(0.01 * LEAST_STEP))
    };
    let (steps, floors) = (0..channels).map(of).unzip();
    // A window that is most of an episode would hardly ever be full.
    let lags = Windowing::geometric_lags(settings.window.min(whole as usize / 2).max(3));
    Windowing { encoding: settings.encoding(), lags, steps, floors, whole }
}

#[derive(Default)]
pub struct Examples {
    /// Example after example.
    pub features: Vec<f32>,
    pub targets: Vec<f32>,
    pub count: usize,
}

impl Examples {
    pub fn new(segments: &[ScreenedSegment<'_>], windowing: &Windowing) -> Self {
        let numbers = segments.iter().map(|segment| segment.len() * segment.columns.len()).sum::<usize>();
        let share = MOST_NUMBERS as f64 / (numbers * (windowing.lags.len() + 2)) as f64;
        let mut examples = Self::default();
        let mut random = seeded(0, 0);
        for segment in segments {
            let mut window = RowWindow::default();
            for row in 0..segment.len() {
                if random.random_bool(RESTART) {
                    window.clear();
                }
                if window.push(windowing, segment.row(row)) && random.random::<f64>() < share {
                    let split = windowing.split(&window, (segment.age + row) as f64);
                    examples.features.extend(split.features);
                    examples.targets.extend(split.target);
                    examples.count += 1;
                }
            }
        }
        examples
    }

    pub fn feature_size(&self) -> usize {
        self.features.len() / self.count.max(1)
    }

    pub fn target_size(&self) -> usize {
        self.targets.len() / self.count.max(1)
    }

    /// The range of each axis of the targets.
    pub fn domain(&self) -> Vec<[f32; 2]> {
        let size = self.target_size();
        let ends = |axis: usize| {
            let mut values = Vec::from_iter(self.targets.iter().skip(axis).step_by(size).copied().map(f64::from));
            [OUTLYING, 1.0 - OUTLYING].map(|share| quantile(&mut values, share).unwrap_or(0.0) as f32)
        };
        (0..size).map(ends).collect()
    }
}
