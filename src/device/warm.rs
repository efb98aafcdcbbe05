//! Carries how a device stands from the end of one run to the start of another.

use super::Setup;
use super::anchors::Anchors;
use super::applied::LIKELY;
use super::estimator::Move;
use super::tracker::Tracker;
use crate::calibration::Drift;
use crate::estimate::Sighting;
use crate::forecast::supplied::Supplied;
use crate::model::{Standing, StandingChannel};
use crate::numeric::{Matrix, Vector};

pub fn standing(setup: &Setup, tracker: &Tracker, anchors: &Anchors) -> Standing {
    let of = |channel: usize| {
        let ((group, place), marginal) = (setup.places[channel]?, tracker.marginals[channel].as_ref()?);
        let drift = (marginal.p_drift() > LIKELY).then(|| (marginal.mean(), marginal.deviation()));
        let normal = tracker.follower.estimator.filters[group].normal(place);
        (drift.is_some() || normal != Drift::NONE).then_some(StandingChannel {
            channel,
            drift,
            vouched: marginal.vouched,
            normal,
        })
    };
    let seconds = tracker.follower.now.seconds;
    Standing {
        seconds,
        anchors: anchors.digests(setup, seconds),
        // A mixed channel's drift is of its unmixed values, and the next run must find the matrix anew.
        channels: (0..setup.places.len()).filter(|&channel| tracker.mix(channel).is_none()).filter_map(of).collect(),
    }
}

/// For a device that has had no row yet. Returns the forecast for its first episode.
pub fn resume(setup: &Setup, tracker: &mut Tracker, standing: &Standing) -> Option<Supplied> {
    let (follower, mut drifted) = (&mut tracker.follower, Vec::new());
    for &StandingChannel { channel, drift, vouched, normal } in &standing.channels {
        let Some((group, place)) = setup.places[channel] else { continue };
        drifted.extend(drift.map(|drift| (channel, drift)));
        if let Some((drift, deviation)) = drift.filter(|_| vouched) {
            follower.recall(
                setup,
                channel,
                Sighting::Measured { drift, error: deviation.bias.min(drift.size() / 4.0) },
            );
        }
        if normal != Drift::NONE {
            follower.make(setup, Move::Normal { group, place, normal });
        }
    }
    let stacked = |of: fn(&(Drift, Drift)) -> Drift| {
        let (biases, gains) =
            (drifted.iter().map(|one| of(&one.1).bias), drifted.iter().map(|one| of(&one.1).log_gain));
        Vector::from_iterator(2 * drifted.len(), biases.chain(gains))
    };
    (!drifted.is_empty()).then(|| Supplied {
        channels: drifted.iter().map(|one| one.0).collect(),
        mean: stacked(|drift| drift.0),
        covariance: Matrix::from_diagonal(&stacked(|drift| drift.1.map(|deviation| deviation * deviation))),
    })
}
