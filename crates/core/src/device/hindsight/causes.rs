//! Decides which pieces of a channel's smoothed drift are corrected. Each takes the decision that stood at its end,
//! unless the machine was changed during it. A departure later shown to be the sensor's counts so from its start.

use super::plan::Piece;
use crate::calibration::Drift;
use crate::decision::Cause;
use crate::device::setup::Setup;

/// For each piece, its cause and the drift that may be applied. `decided` are the rows at which the first
/// pass changed its decision, and `presumed` is whether the sensor is known to drift by the end of the log.
pub fn settle(
    setup: &Setup,
    channel: usize,
    pieces: &[Piece],
    decided: &[(u64, Cause)],
    presumed: bool,
) -> Vec<(Cause, Drift)> {
    let tolerance = setup.policies[channel].tolerance;
    let mut estimates: Vec<Drift> = Vec::with_capacity(pieces.len());
    for Piece { marginal, .. } in pieces {
        let goes_on = estimates.last().is_some_and(|&last| last != Drift::NONE);
        estimates.push(marginal.worth_undoing(setup.tuning(), setup.least_correction(channel), goes_on, presumed));
    }
    let mut settled = Vec::with_capacity(pieces.len());
    let mut later = Cause::None;
    for (at, (Piece { row: start, marginal }, &estimate)) in pieces.iter().zip(&estimates).enumerate().rev() {
        let end = pieces.get(at + 1).map_or(u64::MAX, |next| next.row);
        let first = decided.partition_point(|&(row, _)| row <= *start).saturating_sub(1);
        let during = &decided[..decided.partition_point(|&(row, _)| row < end)];
        let was_changed = during.iter().skip(first).any(|&(_, cause)| cause == Cause::Machine);
        let then = if was_changed { Cause::Machine } else { during.last().map_or(Cause::None, |last| last.1) };
        let supported = estimate.supported_by(marginal.anchored, tolerance);
        let can_be_undone = marginal.can_be_undone(setup.tuning());
        later = match then {
            _ if estimate == supported => Cause::None,
            _ if !can_be_undone => Cause::Unexplained,
            Cause::None | Cause::Uncorroborated | Cause::Unexplained if later == Cause::Confirmed => later,
            Cause::None | Cause::Uncorroborated if presumed || later == Cause::Sensor => Cause::Sensor,
            Cause::None => Cause::Uncorroborated,
            then => then,
        };
        let drift = match later {
            _ if later != Cause::Confirmed && setup.policies[channel].needs_anchors => {
                estimate.within(marginal.anchored.unwrap_or_default())
            }
            _ if later.is_sensor() => estimate,
            _ => supported,
        };
        settled.push((later, if can_be_undone && !setup.tuning().is_dead(drift) { drift } else { Drift::NONE }));
    }
    settled.reverse();
    settled
}
