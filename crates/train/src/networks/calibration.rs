//! Measures what a network's evidence is worth, on healthy stretches that it did not learn from.
//!
//! Whatever drift they show is error. The temperature is set so that the energy which that false drift
//! gains is what a true log likelihood would gain by chance: half a unit for each direction.

use rayon::prelude::*;

use super::examples::ScreenedSegment;
use crate::scatter;
use undrift_core::estimate::particles::newton::{LocalMaximum, NewtonOptimiser};
use undrift_core::estimate::particles::potential::Potential;
use undrift_core::estimate::particles::proposal::{InitialProposal, fresh, fresh_sizes};
use undrift_core::estimate::particles::selector::AforlSelector;
use undrift_core::estimate::particles::settings::{AforlSettings, ParticleSettings};
use undrift_core::estimate::particles::windows::WindowSample;
use undrift_core::forecast::conformal::MvNormal;
use undrift_core::numeric::kernels::Whitener;
use undrift_core::numeric::{Matrix, Vector, quantile, seeded};
use undrift_core::observation::Group;
use undrift_core::observation::network::{CalibratedNetwork, LengthCalibration, Method, Network};

/// With fewer stretches than this, more are begun in mid-episode.
const ENOUGH: usize = 24;
const MOST: usize = 120;
/// A rung rests on at least this many.
const FEWEST: usize = 8;
const CLIMB_STEPS: usize = 8;
/// No network is trusted beyond this, in sigmas.
const FINEST: f64 = 0.005;
/// The least leeway of a fit's energy, for each channel.
const LEAST_LEEWAY: f64 = 0.15;
/// Held-out episodes are few, so at least this share of the error is taken to last.
const LEAST_LASTING: f64 = 0.3;

/// The choices for a rung's law. The scatter was fitted to these same errors, so it would take all of the
/// credit if it could.
const WIDENINGS: [f64; 2] = [1.0, 2.0];
const SHARES: [f64; 6] = [0.001, 0.01, 0.05, 0.2, 0.5, 1.0];
const FREEDOMS: [f64; 3] = [3.0, 5.0, 8.0];

pub struct NetworkCalibration {
    pub nonlinear: CalibratedNetwork,
    /// The covariance of the error that lasts.
    pub discrepancy: Matrix,
    /// The scatter of the error that whole episodes show.
    pub whole: Matrix,
}

/// One stretch, as far as it has been followed.
struct SegmentCursor<'a> {
    network: &'a Network,
    stretch: ScreenedSegment<'a>,
    trail: WindowSample,
    rows: usize,
    selector: AforlSelector,
    seed: u64,
}

impl SegmentCursor<'_> {
    /// Returns the rows that the trail had before.
    fn reach(&mut self, rows: usize) -> u64 {
        undrift_runtime::interrupt::point();
        let (network, before) = (self.network, self.trail.rows);
        for row in std::mem::replace(&mut self.rows, rows)..rows {
            let age = (self.stretch.age + row) as f64;
            self.trail.push(network, self.stretch.row(row), age, ParticleSettings::default().windows);
        }
        before
    }

    /// The peak nearest to the truth, and the energy that it gains.
    fn climb(&self, worth: f64, sizes: &Vector) -> Option<(LocalMaximum, f64)> {
        let (potential, truth) = (Potential::new(self.network, &self.trail.glimpses, 1.0), sizes * 0.0);
        let peak = NewtonOptimiser { potential: &potential, worth, sizes }.climb(&truth, CLIMB_STEPS)?;
        let gained = potential.expand(&truth).energy - peak.energy;
        // Each fold's network has energies of its own level.
        Some((LocalMaximum { energy: peak.energy - f64::from(self.network.ordinary), ..peak }, gained))
    }

    /// AFORL's estimate, under a prior that is off by as much as it says.
    fn select(&mut self, from: u64, free_gain: &[bool]) -> Option<Vector> {
        let (network, broad) = (self.network, fresh(Vector::zeros(2 * free_gain.len()), free_gain));
        let expected = MvNormal { covariance: &broad.covariance * 0.25, ..broad.clone() };
        let prior = InitialProposal::new(
            &MvNormal { mean: expected.draw(self.seed), ..expected },
            &broad,
            ParticleSettings::default().safety,
        );
        let mut random = seeded(self.seed, from);
        for glimpse in self.trail.glimpses.iter().filter(|glimpse| glimpse.row >= from) {
            self.selector.select(network, glimpse, (&prior, free_gain), &AforlSettings::default(), &mut random);
        }
        self.selector.estimate()
    }
}

/// How much of the error a peak's own covariance explains, and how much a share of the `scatter` of all:
/// the factor on each, and the tails, that make the errors likeliest. `rescale` puts the peaks at the
/// temperature that was measured.
fn apportion(climbs: &[(LocalMaximum, f64)], rescale: f64, scatter: &Matrix) -> (f64, f64, f64) {
    let size = scatter.nrows() as f64;
    let judge = |(widening, share): (f64, f64)| {
        let of = |(peak, _): &(LocalMaximum, f64)| {
            let whitener = Whitener::new(&peak.covariance * (widening * rescale) + scatter * share);
            ((whitener.inverse_root * &peak.drift).norm_squared(), whitener.half_log_det)
        };
        let each: Vec<(f64, f64)> = climbs.iter().map(of).collect();
        FREEDOMS.map(|freedom| {
            let constant =
                libm::lgamma(0.5 * (freedom + size)) - libm::lgamma(0.5 * freedom) - 0.5 * size * freedom.ln();
            let fit = |(distance, volume): &(f64, f64)| {
                constant - volume - 0.5 * (freedom + size) * (distance / freedom).ln_1p()
            };
            (each.iter().map(fit).sum::<f64>(), (widening, share, freedom))
        })
    };
    let pairs: Vec<(f64, f64)> =
        WIDENINGS.into_iter().flat_map(|widening| SHARES.map(|share| (widening, share))).collect();
    let fits = pairs.into_par_iter().flat_map_iter(judge);
    fits.max_by(|a, b| a.0.total_cmp(&b.0)).map_or((1.0, 1.0, FREEDOMS[0]), |best| best.1)
}

/// The linear stages' lengths, and one between each two.
pub fn lengths(stages: &[usize]) -> Vec<usize> {
    let between = stages.windows(2).map(|pair| ((pair[0] * pair[1]) as f64).sqrt().round() as usize);
    let mut lengths: Vec<usize> = stages.iter().copied().chain(between).collect();
    lengths.sort_unstable();
    lengths.dedup();
    lengths
}

/// Each of the `folds` is a network and the stretches that were held out from it; the first network is the
/// one that is kept. `None` if too few stretches give a finite result.
pub fn measure(
    folds: &[(Network, &[ScreenedSegment<'_>])],
    method: Method,
    group: &Group,
    lengths: &[usize],
) -> Option<NetworkCalibration> {
    let network = &folds.first()?.0;
    let held_out = || {
        folds
            .iter()
            .flat_map(|(network, stretches)| stretches.iter().map(move |&stretch| (network, stretch)))
            .take(MOST)
    };
    let starts = ENOUGH.div_ceil(held_out().count().max(1));
    let stretches = (0..starts).flat_map(|start| {
        held_out().map(move |(network, stretch)| (network, stretch.from(start * stretch.len() / (2 * starts))))
    });
    let journaled = |((network, stretch), seed)| SegmentCursor {
        network,
        stretch,
        trail: WindowSample::default(),
        rows: 0,
        selector: AforlSelector::default(),
        seed,
    };
    let mut followers: Vec<SegmentCursor<'_>> = stretches.zip(0..).map(journaled).collect();
    let (sizes, channels) = (fresh_sizes(&group.free_gain), group.free_gain.len());
    let (mut ladder, mut scatters, mut errors): (Vec<LengthCalibration>, Vec<Matrix>, _) =
        (Vec::new(), Vec::new(), Matrix::zeros(0, 0));
    for &rows in lengths {
        followers.retain(|journaled| journaled.stretch.len() >= rows);
        let assumed = ladder.last().map_or(1.0, |rung| rung.worth);
        let look = |journaled: &mut SegmentCursor<'_>| match journaled.reach(rows) {
            _ if journaled.trail.glimpses.is_empty() => None,
            from if method == Method::Aforl => Some((journaled.select(from, &group.free_gain)?, None)),
            _ => journaled.climb(assumed, &sizes).map(|(peak, gained)| (peak.drift.clone(), Some((peak, gained)))),
        };
        let (drifts, climbs): (Vec<Vector>, Vec<_>) = followers.par_iter_mut().filter_map(look).unzip();
        if drifts.len() < FEWEST {
            continue;
        }
        errors = Matrix::from_columns(&drifts).transpose();
        let law = scatter::fit(&errors, &vec![FINEST; 2 * channels], scatter::WHOLE);
        let climbs: Vec<(LocalMaximum, f64)> = climbs.into_iter().flatten().collect();
        let total = |of: &dyn Fn(&(LocalMaximum, f64)) -> f64| climbs.iter().map(of).sum::<f64>().max(1e-9);
        let worth = 0.5 * total(&|climb| (2 * channels - climb.0.flat) as f64) / total(&|climb| climb.1);
        let mut misfits: Vec<f64> = climbs.iter().map(|climb| climb.0.misfit()).collect();
        let [usual, poor] =
            [0.5, 0.9].map(|share| quantile(&mut misfits, share).unwrap_or(0.0) + f64::from(network.ordinary));
        let measured = worth.clamp(1e-3, rows as f64);
        let (widening, share, degrees_of_freedom) = match method {
            Method::Aforl => (1.0, 1.0, law.degrees_of_freedom),
            _ => apportion(&climbs, assumed / measured, &law.matrix),
        };
        scatters.push(law.matrix.clone());
        ladder.push(LengthCalibration {
            rows: rows as f64,
            worth: measured,
            widening,
            error: law.matrix * share,
            degrees_of_freedom,
            usual,
            leeway: (poor - usual).max(LEAST_LEEWAY * channels as f64),
        });
    }
    let whole = scatters.last().filter(|whole| whole.iter().all(|value| value.is_finite()))?;
    let pulls = &errors * Whitener::new(whole.clone()).precision();
    let count = errors.nrows();
    let persistence = pulls.rows(1, count - 1).dot(&errors.rows(0, count - 1)) / pulls.dot(&errors).max(1e-12);
    let discrepancy = whole * persistence.clamp(LEAST_LASTING, 1.0);
    let unaided = (0..channels).map(|channel| group.discrepancy.error(channel).bias.powi(2)).collect();
    Some(NetworkCalibration {
        nonlinear: CalibratedNetwork {
            method,
            network: network.clone(),
            ladder,
            has_several_modes: method == Method::BayesForl,
            unaided,
        },
        discrepancy,
        whole: whole.clone(),
    })
}
