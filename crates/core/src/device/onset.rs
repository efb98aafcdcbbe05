//! Estimates when a channel's departure began.

use super::decider::Decider;
use super::setup::Setup;
use super::tracker::Tracker;

/// It began at a jump that came just before it showed or since; or where its ramp leads back to zero; or else with the
/// segment in which it first showed.
pub fn of_departure(setup: &Setup, tracker: &Tracker, decider: &Decider, channel: usize) -> f64 {
    let now = tracker.journaled.now;
    let spacing = setup.observation().spacing;
    let episode = spacing * tracker.journaled.estimator.usual_gap();
    let shown = decider.favoured_since(channel).unwrap_or(tracker.segment_began());
    let jumped = tracker.jumped_at.get(channel).copied().flatten().filter(|&time| time > shown - episode);
    let ramp_age = tracker.marginals[channel].as_ref().and_then(|marginal| marginal.ramp_age());
    let ramp_began = ramp_age.map(|episodes| now.seconds - (episodes * episode).min(now.time.age * spacing));
    jumped.unwrap_or(ramp_began.map_or(shown, |began| began.min(shown)))
}
