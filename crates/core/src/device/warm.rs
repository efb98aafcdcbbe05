//! Carries how a device stands from the end of one run to the start of another.

use super::anchors::AnchorQueue;
use super::decider::Decider;
use super::estimator::FilterOp;
use super::setup::Setup;
use super::tracker::Tracker;
use crate::calibration::Drift;
use crate::decision::Cause;
use crate::estimate::anchoring::AnchorObservation;
use crate::forecast::supplied::SuppliedForecast;
use crate::model::warm_start::{ChannelSummary, DeviceSummary};
use crate::numeric::{Matrix, Vector};

pub fn standing(setup: &Setup, tracker: &Tracker, judge: &Decider, anchors: &AnchorQueue) -> DeviceSummary {
    let normals = tracker.normals(setup);
    let of = |channel: usize| {
        let marginal = tracker.marginals[channel].as_ref()?;
        // The next run applies what it is handed, so a departure that is held back must be found again.
        let drift = (judge.drift(channel) != Drift::NONE).then(|| (judge.drift(channel), marginal.deviation()));
        let normal = normals[channel];
        (drift.is_some() || normal != Drift::NONE).then_some(ChannelSummary {
            channel,
            drift,
            vouched: judge.anchored(tracker, channel).is_some() || judge.cause(channel) == Cause::Confirmed,
            normal,
        })
    };
    let seconds = tracker.journaled.now.seconds;
    DeviceSummary {
        seconds,
        anchors: anchors.digests(setup, seconds),
        doubt: judge.doubt,
        recurrence: judge.recurrence.evidence,
        channels: (0..setup.places.len()).filter_map(of).collect(),
    }
}

/// For a device that has had no row yet. Returns the forecast for its first episode.
pub fn resume(setup: &Setup, tracker: &mut Tracker, standing: &DeviceSummary) -> Option<SuppliedForecast> {
    let (journaled, mut drifted) = (&mut tracker.journaled, Vec::new());
    for &ChannelSummary { channel, drift, vouched, normal } in &standing.channels {
        let Some((group, place)) = setup.places[channel] else { continue };
        drifted.extend(drift.map(|drift| (channel, drift)));
        if let Some((drift, deviation)) = drift.filter(|_| vouched) {
            journaled.recall(
                setup,
                channel,
                AnchorObservation::Measured { drift, error: deviation.bias.min(drift.size() / 4.0) },
            );
        }
        if normal != Drift::NONE {
            journaled.make(setup, FilterOp::Normal { group, place, normal });
        }
    }
    let stacked = |of: fn(&(Drift, Drift)) -> Drift| {
        let (biases, gains) =
            (drifted.iter().map(|one| of(&one.1).bias), drifted.iter().map(|one| of(&one.1).log_gain));
        Vector::from_iterator(2 * drifted.len(), biases.chain(gains))
    };
    (!drifted.is_empty()).then(|| SuppliedForecast {
        channels: drifted.iter().map(|one| one.0).collect(),
        mean: stacked(|drift| drift.0),
        covariance: Matrix::from_diagonal(&stacked(|drift| drift.1.map(|deviation| deviation * deviation))),
    })
}
