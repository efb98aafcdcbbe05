//! The reference's windows, as a network learns from them.

use rand::RngExt;

use undrift_core::numeric::{quantile, seeded};
use undrift_core::observation::network::settings::BeliefSettings;
use undrift_core::observation::network::window::{RowWindow, Windowing};

/// More numbers than this add little, and take memory.
const MOST_NUMBERS: usize = 16_000_000;
/// In the field a window also starts again in mid-episode, after a hole or a jump; here that has this chance per row.
const RESTART: f64 = 0.004;
/// A step has little signal if it is among this share of the smallest.
const LOW_SIGNAL: f64 = 0.05;
const LEAST_STEP: f64 = 1e-4;
/// The domain leaves out this share of the targets at each end, so that no lone outlier widens it.
const OUTLYING: f64 = 1e-4;

/// One segment's screened rows.
#[derive(Clone, Copy)]
pub struct ScreenedSegment<'a> {
    /// Of all columns, NaN where stale.
    pub values: &'a [f64],
    pub width: usize,
    /// The group's.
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

pub fn windowing(
    stretches: &[ScreenedSegment<'_>],
    channels: usize,
    whole: f64,
    settings: &BeliefSettings,
) -> Windowing {
    let of = |channel: usize| {
        let steps = stretches.iter().flat_map(|stretch| {
            let values = || stretch.values.iter().skip(stretch.columns[channel]).step_by(stretch.width);
            values().zip(values().skip(1)).map(|(before, now)| (now - before).abs())
        });
        let mut sizes: Vec<f64> = steps.filter(|&size| size > 0.0).collect();
        let mean = sizes.iter().sum::<f64>() / sizes.len().max(1) as f64;
        (mean.max(LEAST_STEP), quantile(&mut sizes, LOW_SIGNAL).unwrap_or(0.0).max(0.01 * LEAST_STEP))
    };
    let (steps, floors) = (0..channels).map(of).unzip();
    // A window that is most of an episode would hardly ever be full.
    let lags = Windowing::ladder(settings.window.min(whole as usize / 2).max(3));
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
    pub fn new(stretches: &[ScreenedSegment<'_>], windowing: &Windowing) -> Self {
        let numbers = stretches.iter().map(|stretch| stretch.len() * stretch.columns.len()).sum::<usize>();
        let share = MOST_NUMBERS as f64 / (numbers * (windowing.lags.len() + 2)) as f64;
        let (mut examples, mut random) = (Self::default(), seeded(0, 0));
        for stretch in stretches {
            let mut window = RowWindow::default();
            for row in 0..stretch.len() {
                if random.random_bool(RESTART) {
                    window.clear();
                }
                if window.push(windowing, stretch.row(row)) && random.random::<f64>() < share {
                    let split = windowing.split(&window, (stretch.age + row) as f64);
                    examples.features.extend(split.features);
                    examples.targets.extend(split.target);
                    examples.count += 1;
                }
            }
        }
        examples
    }

    /// Of the features and of the target.
    pub fn sizes(&self) -> (usize, usize) {
        (self.features.len() / self.count.max(1), self.targets.len() / self.count.max(1))
    }

    pub fn domain(&self) -> Vec<[f32; 2]> {
        let size = self.sizes().1;
        let ends = |axis: usize| {
            let mut values: Vec<f64> =
                self.targets.iter().skip(axis).step_by(size).map(|&value| value.into()).collect();
            [OUTLYING, 1.0 - OUTLYING].map(|share| quantile(&mut values, share).unwrap_or(0.0) as f32)
        };
        (0..size).map(ends).collect()
    }
}
