//! Fits one stage's residual models: `W × features − centre ~ Student-t`, with the scatter of held-out residuals.

use crate::design::{DeclaredChannels, Design, designs};
use crate::modes::OperatingModes;
use crate::regress::{FINEST, cluster_means, regress};
use crate::scatter;
use undrift_core::calibration::Drift;
use undrift_core::numeric::kernels::{Whitener, gram};
use undrift_core::numeric::{Matrix, Moments, Vector};
use undrift_core::observation::Stage;
use undrift_core::observation::features::{FeatureLayout, LEVEL};
use undrift_core::observation::residual::ResidualModel;

/// The factor on the variance of the models without modes.
const WIDER: f64 = 1.5;
/// A regulated level's effect is only learned if its standard deviation between segments is this many sigmas.
const LEAST_EXCITED: f64 = 0.3;
const FOLDS: usize = 6;
/// The least standard deviation of a residual of log roughness.
const FINEST_LOG: f64 = 0.02;
/// Memories and modes are only used with this many segments to learn them from.
const ENOUGH: usize = 15;
/// A transient's size is the root mean square of this share of a channel's worst residuals.
const TRANSIENT_SHARE: f64 = 0.025;

/// One of a stage's residual models. Those with operating modes fit usual episodes tightly; the others cover the rest.
#[derive(Clone, Copy)]
pub struct Candidate {
    remembers: bool,
    modal: bool,
    probability: f64,
}

impl Candidate {
    pub const PLAIN: Self = Self { remembers: false, modal: false, probability: 0.04 };
    const ALL: [Self; 4] = [
        Self { remembers: true, modal: true, probability: 0.6 },
        Self { remembers: true, modal: false, probability: 0.3 },
        Self { remembers: false, modal: true, probability: 0.06 },
        Self::PLAIN,
    ];
}

/// The reference segments of one stage, device by device and in time order.
pub struct StageSamples {
    /// A row per segment.
    pub features: Matrix,
    /// The rows whose memories rest on an earlier episode.
    pub remembering: Vec<usize>,
}

pub struct Fitter<'a> {
    pub layout: FeatureLayout,
    pub hint: &'a Matrix,
    pub declared: &'a DeclaredChannels,
}

/// `weights × features − centre` are the residuals, before whitening.
pub struct LinearFit {
    pub weights: Matrix,
    /// A row per mode.
    pub centres: Matrix,
    shares: Vec<f64>,
    modes: OperatingModes,
}

/// A design's targets, own regressors and shared regressors, evaluated on every segment.
struct DesignMatrix {
    design: Design,
    values: [Matrix; 3],
}

/// Each row's fold. Folds are runs of consecutive rows, so that held-out residuals include the error that lasts.
pub fn in_runs(count: usize) -> Vec<usize> {
    (0..count).map(|row| row * FOLDS / count).collect()
}

impl Fitter<'_> {
    pub fn stage(&self, table: &StageSamples, share: f64) -> Stage {
        let remembering = table.features.select_rows(&table.remembering);
        let mut models = Vec::new();
        let mut transient = Vec::new();
        for candidate @ Candidate { remembers, modal, probability } in Candidate::ALL {
            let features = if remembers { &remembering } else { &table.features };
            let count = features.nrows();
            // Modes would bring back the usual level of a regulated channel.
            if (remembers || modal) && count < ENOUGH || modal && !self.declared.regulated.is_empty() {
                continue;
            }
            // A mode may have been visited only once, so its folds are short runs taken in turn.
            let folds =
                if modal { (0..count).map(|row| row / (1 + count / 60) % FOLDS).collect() } else { in_runs(count) };
            let (linear, errors) = self.validated(features, &folds, candidate);
            let student = scatter::fit(&errors, &self.floors(), if modal { scatter::CORE } else { scatter::WHOLE });
            let whitener = Whitener::new(student.matrix * if modal { 1.0 } else { WIDER });
            if !modal && transient.is_empty() {
                transient = self.transients(&errors);
            }
            models.push(ResidualModel {
                weights: &whitener.inverse_root * linear.weights,
                centres: &whitener.inverse_root * linear.centres.transpose(),
                log_mode_shares: linear.shares.iter().map(|share| share.ln()).collect(),
                half_log_det: whitener.half_log_det,
                degrees_of_freedom: student.degrees_of_freedom,
                prior_weight: probability,
                remembers,
                began_late: false,
            });
        }
        let moments: Vec<Moments> = table.features.column_iter().map(|one| one.iter().copied().collect()).collect();
        let usual = Vector::from_iterator(moments.len(), moments.iter().map(|moments| moments.mean));
        let spread = Vector::from_iterator(moments.len(), moments.iter().map(Moments::std_dev));
        Stage { share, models, usual, spread, transient }
    }

    pub fn floors(&self) -> Vec<f64> {
        [FINEST, FINEST_LOG].into_iter().flat_map(|floor| vec![floor; self.layout.channels]).collect()
    }

    /// The fit on all rows, and each row's residuals under the fit that left its fold out.
    pub fn validated(&self, features: &Matrix, folds: &[usize], candidate: Candidate) -> (LinearFit, Matrix) {
        let Candidate { remembers, modal, .. } = candidate;
        let evaluate = |design: Design| DesignMatrix {
            values: [&design.targets, &design.own, &design.shared].map(|columns| features * columns),
            design,
        };
        let designs = designs(self.layout, self.hint, self.declared, remembers).map(evaluate);
        let columns = Vec::from_iter((0..self.layout.channels).map(|channel| self.layout.feature(channel, LEVEL)));
        let levels = features.select_columns(&columns);
        let mut errors = Matrix::zeros(features.nrows(), 2 * self.layout.channels);
        let every: Vec<usize> = (0..features.nrows()).collect();
        for fold in 0..FOLDS {
            let (held_out, kept): (Vec<usize>, Vec<usize>) = every.iter().partition(|&&row| folds[row] == fold);
            if held_out.is_empty() || kept.is_empty() {
                continue;
            }
            let linear = self.linear(features, &designs, &levels, &kept, modal);
            let centres = linear.centres.select_rows(&linear.modes.assign(&levels.select_rows(&held_out)));
            let found = features.select_rows(&held_out) * linear.weights.transpose() - centres;
            held_out.iter().zip(found.row_iter()).for_each(|(&row, error)| errors.set_row(row, &error));
        }
        let mut linear = self.linear(features, &designs, &levels, &every, modal);
        self.hide_regulated_levels(&levels, &mut linear, &mut errors);
        (linear, errors)
    }

    fn linear(
        &self,
        features: &Matrix,
        designs: &[DesignMatrix; 2],
        levels: &Matrix,
        rows: &[usize],
        modal: bool,
    ) -> LinearFit {
        let channels = self.layout.channels;
        let levels = levels.select_rows(rows);
        let modes = if modal { OperatingModes::find(&levels) } else { OperatingModes::single(channels) };
        let mode = modes.assign(&levels);
        let mut shares = vec![0.0; modes.count()];
        mode.iter().for_each(|&mode| shares[mode] += 1.0 / rows.len() as f64);
        let mut weights = Matrix::zeros(2 * channels, self.layout.size());
        let mut centres = Matrix::zeros(shares.len(), 2 * channels);
        let features = features.select_rows(rows);
        for (half, DesignMatrix { design, values }) in designs.iter().enumerate() {
            let [targets, own, shared] = values.each_ref().map(|values| values.select_rows(rows));
            let fit = regress(&targets, &own, &shared, &mode);
            let errors = &design.targets
                - &design.own * fit.weights.rows(0, own.ncols())
                - &design.shared * fit.weights.rows(own.ncols(), shared.ncols());
            let means = cluster_means(&(&features * &errors), &mode, &fit.row_weights);
            centres.view_mut((0, half * channels), means.shape()).copy_from(&means);
            weights.rows_mut(half * channels, channels).tr_copy_from(&errors);
        }
        LinearFit { weights, centres, shares, modes }
    }

    /// A controller holds a regulated reading at its usual level whatever the bias. So the residuals are regressed on
    /// that level and the fitted part is removed, which leaves what the inputs and the other channels say.
    fn hide_regulated_levels(&self, levels: &Matrix, linear: &mut LinearFit, errors: &mut Matrix) {
        if self.declared.regulated.is_empty() {
            return;
        }
        let mut hidden = levels.select_columns(&self.declared.regulated);
        let mean = hidden.row_mean();
        hidden.row_iter_mut().for_each(|mut row| row -= &mean);
        let mut slopes = Whitener::new(gram(&hidden)).precision() * hidden.tr_mul(errors);
        // If the set point never moved, the reference cannot show what another level would do.
        for (k, &channel) in self.declared.regulated.iter().enumerate() {
            if hidden.column(k).variance() < LEAST_EXCITED.powi(2) {
                slopes.row_mut(k).tr_copy_from(&linear.weights.column(self.layout.feature(channel, LEVEL)));
            }
        }
        *errors -= &hidden * &slopes;
        linear.centres -= mean * &slopes;
        for (&channel, slope) in self.declared.regulated.iter().zip(slopes.row_iter()) {
            linear.weights.column_mut(self.layout.feature(channel, LEVEL)).axpy(-1.0, &slope.transpose(), 1.0);
        }
    }

    /// Sizes transients from each residual given the others, `(Λ e)ₖ / Λₖₖ` for the precision `Λ`.
    fn transients(&self, errors: &Matrix) -> Vec<Drift> {
        let floors = self.floors();
        let channels = self.layout.channels;
        let precision = Whitener::new(scatter::fit(errors, &floors, scatter::WHOLE).matrix).precision();
        let pulls = errors * &precision;
        let size = |k: usize| {
            let mut alone: Vec<f64> = pulls.column(k).iter().map(|pull| (pull / precision[(k, k)]).powi(2)).collect();
            alone.sort_by(|a, b| b.total_cmp(a));
            let worst = &alone[..=(alone.len() as f64 * TRANSIENT_SHARE) as usize];
            (worst.iter().sum::<f64>() / worst.len() as f64 + floors[k] * floors[k]).sqrt()
        };
        (0..channels).map(|at| Drift { bias: size(at), log_gain: size(channels + at).min(1.0) }).collect()
    }
}
