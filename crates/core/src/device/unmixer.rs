//! What happens to a row before it is evidence, where a [coupling](Coupling) is declared: saturated
//! readings are filled in, and mixed channels are unmixed. Gains and offsets are then found as usual.

use serde::{Deserialize, Serialize};

use crate::calibration::Drift;
use crate::estimate::censored;
use crate::estimate::mixing::{Unmixing, UnmixingProblem};
use crate::numeric::{Matrix, Vector, seeded};
use crate::observation::coupling::{AcceptanceThreshold, Coupling, MixingTerm, RecentRows, RowScatter};

/// The share of the earlier episodes' rows that still counts after one more.
const KEPT: f64 = 0.8;
/// A channel that is saturated for this many consecutive rows is left as it reads, and so found to be stuck.
const LONGEST_SATURATION: u32 = 500;
/// A matrix is dropped once it has gone unconfirmed for this many times the rows of the longest test.
const PATIENCE: usize = 4;

/// How one channel is unmixed, in the channels' own units: `Σ weight × observed + constant`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct UnmixingRow {
    pub weights: Vec<(usize, f64)>,
    pub constant: f64,
}

impl UnmixingRow {
    /// The weighted sum of a row, without the constant.
    pub fn of(&self, row: &[f64]) -> f64 {
        self.weights.iter().map(|&(channel, weight)| weight * row[channel]).sum()
    }

    pub fn complaint(&self, name: &str) -> String {
        match self.is_reversal() {
            true => format!("{name} falls when it should rise. Check how the sensor is wired and mounted."),
            false => format!("{name} reads a mixture of channels. Check the sensor's alignment and shielding."),
        }
    }

    pub fn is_reversal(&self) -> bool {
        self.weights.len() == 1
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Unmixer {
    pub found: StoredUnmixer,
    recent: RecentRows,
    /// The scatter of this episode's rows, and the pooled one of earlier episodes that had the current matrix.
    own: RowScatter,
    pooled: RowScatter,
    saturated: Vec<u32>,
    /// The rows since the matrix last restored the fit.
    unconfirmed: usize,
}

/// What an [`Unmixer`] has found, without its running sums.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StoredUnmixer {
    /// The matrix in sigmas, and its parts; `None` while nothing is mixed.
    current: Option<(Matrix, Vec<MixingTerm>)>,
    /// For each channel that is mixed.
    mixes: Vec<(usize, UnmixingRow)>,
}

impl Unmixer {
    pub fn new(coupling: &Coupling) -> Self {
        let none = || RowScatter::new(if coupling.parts.is_empty() { 0 } else { coupling.columns.len() });
        Self {
            found: StoredUnmixer::default(),
            recent: RecentRows::default(),
            own: none(),
            pooled: none(),
            saturated: vec![0; coupling.channels],
            unconfirmed: 0,
        }
    }

    pub fn mix(&self, channel: usize) -> Option<&UnmixingRow> {
        self.found.mixes.iter().find(|(mixed, _)| *mixed == channel).map(|(_, mix)| mix)
    }

    /// `observed = this × unmixed`, in sigmas, over the coupling's channels.
    pub fn mixing(&self) -> Option<Matrix> {
        self.found.current.as_ref()?.0.clone().try_inverse()
    }

    /// The next row does not follow on from the last.
    pub fn interrupt(&mut self) {
        self.recent.clear();
    }

    /// Learns from a row, and fills in its saturated readings. Returns whether the mixing has changed.
    pub fn observe(
        &mut self,
        coupling: &Coupling,
        row: &mut [f64],
        drift: impl Fn(usize) -> Drift,
        number: u64,
    ) -> bool {
        for (place, rows) in self.saturated.iter_mut().enumerate() {
            *rows = if coupling.saturation(place, row).is_some() { rows.saturating_add(1) } else { 0 };
        }
        self.unconfirmed += usize::from(self.found.current.is_some());
        if coupling.bars.last().is_some_and(|longest| self.unconfirmed > PATIENCE * longest.rows) {
            *self = Self::new(coupling);
            return true;
        }
        let is_saturated = self.saturated.iter().any(|&rows| rows > 0);
        if is_saturated {
            let mut filled = row.to_vec();
            censored::fill(coupling, &self.recent, &mut filled, drift, &mut seeded(0, number));
            let columns = coupling.columns.iter().zip(&self.saturated);
            for (&column, _) in columns.filter(|(_, rows)| (1..LONGEST_SATURATION).contains(*rows)) {
                // The distribution is of unmixed rows, so it cannot say what a mixed one would have read.
                row[column] = if self.found.current.is_none() { filled[column] } else { f64::NAN };
            }
        }
        let rows = self.recent.push(&coupling.scaled(row), &coupling.step_limit);
        let (Some(rows), false) = (rows, coupling.parts.is_empty()) else { return false };
        self.own.add(rows);
        let Some(at) = coupling.bars.iter().position(|threshold| threshold.rows as f64 == self.own.count) else {
            return false;
        };
        let has_changed = self.refit(coupling, coupling.bars[at]);
        if at + 1 == coupling.bars.len() {
            self.pool();
        }
        has_changed
    }

    /// Replaces the matrix only if a new fit is clearly better. Returns whether it did.
    fn refit(&mut self, coupling: &Coupling, threshold: AcceptanceThreshold) -> bool {
        let problem = UnmixingProblem::new(coupling, &self.own);
        let fresh = problem.select(threshold.gain);
        let kept = self.found.current.as_ref().map(|(matrix, parts)| problem.rescaled(matrix, parts));
        let restores = |unmixing: &Unmixing| problem.misfit(unmixing) < threshold.misfit;
        let is_better = match (&kept, fresh.parts.is_empty()) {
            (Some(kept), true) => fresh.cost < kept.cost,
            (Some(kept), false) => restores(&fresh) && fresh.cost < kept.cost - threshold.gain,
            (None, is_plain) => !is_plain && restores(&fresh),
        };
        if is_better || kept.is_some_and(|kept| restores(&kept) || !fresh.parts.is_empty() && restores(&fresh)) {
            self.unconfirmed = 0;
        }
        if is_better {
            // These rows may be from before and after the change, so the next test starts without them.
            self.own = RowScatter::new(coupling.columns.len());
            self.pooled = RowScatter::new(coupling.columns.len());
            self.adopt(coupling, fresh, None);
        }
        is_better
    }

    fn pool(&mut self) {
        let columns = self.own.mean.len() / crate::observation::coupling::ROWS;
        let own = std::mem::replace(&mut self.own, RowScatter::new(columns));
        if self.found.current.is_some() {
            self.pooled.pool(KEPT, &own);
        }
    }

    /// Refines the matrix with all the rows that have had it.
    pub fn begin_episode(&mut self, coupling: &Coupling) {
        self.interrupt();
        self.pool();
        let threshold = coupling.bars.iter().rfind(|threshold| self.pooled.count >= threshold.rows as f64);
        if let Some(((matrix, parts), threshold)) = self.found.current.clone().zip(threshold) {
            let problem = UnmixingProblem::new(coupling, &self.pooled);
            let refined = problem.fit(&parts, &matrix);
            if problem.misfit(&refined) < threshold.misfit {
                self.adopt(coupling, refined, Some(&matrix));
            }
        }
    }

    /// A row that mixes nothing keeps only its sign, since its gain is found as usual. The others keep the
    /// lengths that they had `before`, so that the gains found for them stay true.
    fn adopt(&mut self, coupling: &Coupling, Unmixing { mut matrix, parts, .. }: Unmixing, before: Option<&Matrix>) {
        self.found.mixes.clear();
        for (place, mut row) in matrix.row_iter_mut().enumerate() {
            let is_alone = row.iter().filter(|&&entry| entry != 0.0).count() == 1;
            let length = if is_alone { 1.0 } else { before.map_or(row.norm(), |before| before.row(place).norm()) };
            row /= row.norm() / length;
            if is_alone && row[place] > 0.0 {
                continue;
            }
            let in_units =
                Vector::from_fn(row.len(), |other, _| row[other] * (coupling.sigma[place] / coupling.sigma[other]));
            let constant = coupling.mean[place]
                - in_units.iter().zip(&coupling.mean).map(|(weight, mean)| weight * mean).sum::<f64>();
            let weights =
                coupling.columns.iter().copied().zip(in_units.iter().copied()).filter(|(_, weight)| *weight != 0.0);
            self.found.mixes.push((coupling.columns[place], UnmixingRow { weights: weights.collect(), constant }));
        }
        self.found.current = (!self.found.mixes.is_empty()).then_some((matrix, parts));
    }

    pub fn unmix(&self, row: &mut [f64]) {
        let unmixed: Vec<f64> = self.found.mixes.iter().map(|(_, mix)| mix.of(row) + mix.constant).collect();
        self.found.mixes.iter().zip(unmixed).for_each(|((channel, _), value)| row[*channel] = value);
    }
}
