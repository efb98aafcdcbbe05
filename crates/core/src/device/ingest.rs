//! The one path by which rows reach a device, from the engine and from the library alike.
//!
//! [`push_batch`] holds the rules: which values are measurements, which rows are late or not learned from, and
//! where episodes end. A [`RowHost`] only says what its input states about each row, and stores the results.

use super::Device;
use super::event::DeviceEvent;
use super::hindsight::backfill::Backfill;
use super::lateness::{Lateness, RowArrival};
use super::setup::Setup;

/// Fewer rows than this are quicker to push one by one than to accumulate.
const FEWEST_ACCUMULATED: usize = 6;

/// What the input states about one row.
#[derive(Clone, Copy, PartialEq)]
pub struct RowInfo {
    /// Its time is earlier than that of the last row that was pushed.
    pub is_behind: bool,
    /// An episode is open, and the row does not name another.
    pub continues_episode: bool,
    /// It lies between the rows of a long table's grid.
    pub is_between: bool,
    pub learn: bool,
    pub is_written: bool,
    /// [`RowHost::accept`] would keep it, and [`RowHost::evidence`] would return it as it is.
    pub is_whole: bool,
}

impl RowInfo {
    pub const ORDINARY: Self = Self {
        is_behind: false,
        continues_episode: true,
        is_between: false,
        learn: true,
        is_written: true,
        is_whole: true,
    };
}

#[derive(Clone, Copy, PartialEq)]
pub enum RowOutcome {
    Pushed,
    /// Like a late row, it is corrected with what is in force, and the estimator does not see it.
    Between,
    Late,
}

/// What takes the rows: the estimator, or the plan that hindsight's second pass follows.
pub enum RowConsumer<'a> {
    Causal(&'a mut Device),
    Backfill(&'a mut Backfill),
}

/// The state that rows change, lent by its owner.
pub struct RowTarget<'a> {
    pub consumer: RowConsumer<'a>,
    pub lateness: &'a mut Lateness,
    pub events: &'a mut Vec<DeviceEvent>,
}

/// The owner of a device and of a batch of its rows. `row` is an index into that batch.
pub trait RowHost {
    fn target(&mut self) -> RowTarget<'_>;

    /// With `after`, describes the row as if that earlier row had just been pushed to the open episode.
    fn describe(&self, row: usize, after: Option<usize>) -> RowInfo;

    /// Returns false to drop the row, as for a duplicate.
    fn accept(&mut self, _row: usize, _values: &[f64], _info: RowInfo) -> bool {
        true
    }

    /// With `begins_episode`, the host must end the episode that is open, if one is.
    fn before_push(&mut self, row: usize, seconds: f64, begins_episode: bool);

    /// The row's values with NaN in place of those that are no new reading.
    fn evidence<'a>(&self, _row: usize, values: &'a [f64], _scratch: &'a mut Vec<f64>) -> &'a [f64] {
        values
    }

    /// Drains the row's events, and writes it with the corrections that are now in force.
    fn finish(&mut self, row: usize, values: &[f64], info: RowInfo, outcome: RowOutcome);
}

/// Takes a device's next rows, which lie one after another in `rows` and are [prepared](Setup::prepare) in place.
/// The results do not depend on how the rows are divided into batches.
#[inline(always)]
pub fn push_batch(host: &mut impl RowHost, setup: &Setup, seconds: &[f64], rows: &mut [f64], scratch: &mut Vec<f64>) {
    let width = setup.observation().norms.mean.len();
    rows.chunks_exact_mut(width).for_each(|row| setup.prepare(row));
    let values = |row: usize| &rows[row * width..][..width];
    let mut next = 0;
    while next < seconds.len() {
        // A run of ordinary rows only adds to the estimator's sums, which is quicker done for all of it at once.
        let may_accumulate = seconds.len() - next >= FEWEST_ACCUMULATED
            && matches!(host.target().consumer, RowConsumer::Causal(device) if device.may_accumulate(setup));
        let mut end = next;
        while may_accumulate
            && end < seconds.len()
            && classify(host, setup, end, (end > next).then(|| end - 1), values(end)) == RowInfo::ORDINARY
        {
            end += 1;
        }
        if end > next
            && let RowConsumer::Causal(device) = host.target().consumer
        {
            for _ in 0..device.accumulate(setup, &seconds[next..end], &rows[next * width..], scratch) {
                host.target().lateness.admit(seconds[next], false);
                host.finish(next, values(next), RowInfo::ORDINARY, RowOutcome::Pushed);
                next += 1;
            }
        }
        if next < seconds.len() {
            push_row(host, setup, next, seconds[next], values(next), scratch);
            next += 1;
        }
    }
}

#[inline(always)]
fn classify(host: &impl RowHost, setup: &Setup, row: usize, after: Option<usize>, values: &[f64]) -> RowInfo {
    let info = host.describe(row, after);
    RowInfo { learn: info.learn && !setup.model.special_values().is_off(values), ..info }
}

#[inline(always)]
fn push_row(host: &mut impl RowHost, setup: &Setup, row: usize, seconds: f64, values: &[f64], scratch: &mut Vec<f64>) {
    let info = classify(host, setup, row, None, values);
    if !host.accept(row, values, info) {
        return;
    }
    let RowTarget { consumer, lateness, events } = host.target();
    let arrival = lateness.admit(seconds, info.is_behind);
    let is_late = arrival == RowArrival::Late;
    if is_late || info.is_between && !info.is_behind && info.continues_episode {
        if let RowConsumer::Causal(device) = consumer {
            device.bound(setup, values, events);
        }
        return host.finish(row, values, info, if is_late { RowOutcome::Late } else { RowOutcome::Between });
    }
    let is_cut = match consumer {
        RowConsumer::Causal(device) => {
            if arrival == RowArrival::ClockReset {
                device.forget_clock(setup);
            }
            device.is_cut(setup, seconds)
        }
        RowConsumer::Backfill(plan) => setup.episode_limits.is_some() && plan.is_cut(),
    };
    host.before_push(row, seconds, is_cut || !info.continues_episode);
    let evidence = host.evidence(row, values, scratch);
    let RowTarget { consumer, events, .. } = host.target();
    match consumer {
        RowConsumer::Causal(device) => device.push(setup, seconds, evidence, info.learn, events),
        RowConsumer::Backfill(plan) => plan.push(setup, evidence, info.is_written, events),
    }
    host.finish(row, values, info, RowOutcome::Pushed);
}
