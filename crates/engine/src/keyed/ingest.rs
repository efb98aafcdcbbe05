//! The hot loop: one device's rows of a parcel, in order.

use std::ops::Range;

use super::{DeviceState, OutputRecords};
use crate::rows::BatchRows;
use crate::shared::Shared;
use undrift_core::device::lateness::RowArrival;
use undrift_core::forecast::fleet_stats::FleetStats;
use undrift_formats::observations::Placement;

/// So many rows are turned from columns into rows at a time.
const TILE_ROWS: usize = 64;
/// Fewer are quicker taken one by one.
const FEWEST_BATCHED: usize = 6;

/// Working memory, which all of a worker's devices share.
#[derive(Default)]
pub struct Scratch {
    tile: Vec<f64>,
    spare: Vec<f64>,
}

/// What a device's rows are taken with, and what they give.
pub struct IngestContext<'a> {
    pub rows: &'a mut BatchRows,
    pub shared: &'a Shared,
    pub fleet_stats: &'a mut FleetStats,
    pub records: &'a mut OutputRecords,
}

/// The code for a row is inlined here, so that it is compiled for the widest vectors.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512vl+avx512dq", "x86_64+avx2"))]
pub fn take_rows(
    state: &mut DeviceState,
    range: Range<usize>,
    mut taking: IngestContext<'_>,
    Scratch { tile, spare }: &mut Scratch,
) {
    let Shared { setup, schemas, .. } = taking.shared;
    let (width, to_seconds) = (schemas.columns.values.len(), schemas.columns.clock.to_seconds());
    let mut seconds = [0.0; TILE_ROWS];
    tile.resize(width * TILE_ROWS, 0.0);
    for start in range.clone().step_by(TILE_ROWS) {
        let (end, mut row) = (range.end.min(start + TILE_ROWS), start);
        taking.rows.evidence.show(start..end, setup.model.quirks(), tile);
        tile.chunks_exact_mut(width).take(end - start).for_each(|row| setup.domains.screen(row));
        seconds.iter_mut().zip(&taking.rows.stamps.values()[start..end]).for_each(|(to, &at)| *to = to_seconds(at));
        while row < end {
            row += taking.push_batch(
                state,
                row,
                &seconds[row - start..end - start],
                &tile[(row - start) * width..],
                spare,
            );
            if row < end {
                taking.take(state, row, seconds[row - start], &tile[(row - start) * width..][..width], spare);
                row += 1;
            }
        }
    }
}

impl IngestContext<'_> {
    /// Does what [`IngestContext::take`] would for the rows from `first` on, as long as they are [ordinary](undrift_core::device::Device::push_batch).
    /// Returns how many were.
    #[inline(always)]
    fn push_batch(
        &mut self,
        state: &mut DeviceState,
        first: usize,
        seconds: &[f64],
        tile: &[f64],
        spare: &mut Vec<f64>,
    ) -> usize {
        let (setup, Self { rows, shared, .. }) = (&self.shared.setup, self);
        let (Some(open), Some(device)) = (&mut state.episode, state.machine.device()) else { return 0 };
        if seconds.len() < FEWEST_BATCHED || shared.dedupe || !open.is_open || !open.written || !device.may_batch(setup)
        {
            return 0;
        }
        let mut last = open.span[1];
        let width = shared.schemas.columns.values.len();
        let goes_on = |&row: &usize| {
            let stamp = rows.stamps.value(row);
            let is_same = rows.episodes.as_ref().is_none_or(|ids| ids.is(row, &open.id));
            let is_next = std::mem::replace(&mut last, stamp) <= stamp && shared.period.contains(&stamp);
            is_same
                && is_next
                && rows.evidence.is_whole(row)
                && !setup.model.quirks().is_off(&tile[(row - first) * width..])
        };
        let ordinary = (first..first + seconds.len()).take_while(goes_on).count();
        let taken = device.push_batch(setup, &seconds[..ordinary], tile, spare);
        let values = tile.chunks_exact(width);
        for ((row, &seconds), values) in (first..first + taken).zip(seconds).zip(values) {
            state.lateness.admit(seconds, false);
            open.span[1] = rows.stamps.value(row);
            rows.number(row, state.opened - 1);
            rows.correct(row, values, &state.machine, setup);
        }
        taken
    }

    /// Takes any row. [`IngestContext::push_batch`] must stay in step with this.
    #[inline(always)]
    fn take(&mut self, state: &mut DeviceState, row: usize, seconds: f64, values: &[f64], spare: &mut Vec<f64>) {
        let Self { rows, shared, fleet_stats, records } = self;
        let (setup, columns, stamp) = (&shared.setup, &shared.schemas.columns, rows.stamps.value(row));
        let learn = rows.evidence.learns(row) && !setup.model.quirks().is_off(values);
        let written = shared.period.contains(&stamp);
        let is_same =
            state.episode.as_ref().is_some_and(|last| rows.episodes.as_ref().is_none_or(|ids| ids.is(row, &last.id)));
        // A count may start again in each episode.
        let starts_again = || {
            columns.clock.is_numeric()
                && !is_same
                && rows.episodes.as_ref().is_some_and(|ids| !state.parts.has(&ids.get(row)))
        };
        let is_behind = state.episode.as_ref().is_some_and(|last| stamp < last.span[1]) && !starts_again();
        let repeats =
            shared.dedupe && state.repeats.get_or_insert_default().has_seen(stamp, values, is_behind, is_same);
        if repeats || !written {
            rows.left_out.push(row);
            rows.unselected += usize::from(!written);
        }
        if repeats {
            return;
        }
        let arrival = state.lateness.admit(seconds, is_behind);
        let is_between = rows.evidence.placement(row) == Placement::Between && !is_behind && is_same && state.is_open();
        if arrival == RowArrival::Late || is_between {
            state.take_late(values, shared, records);
        } else {
            if let (RowArrival::ClockReset, Some(device)) = (arrival, state.machine.device()) {
                device.forget_clock(setup);
            }
            if let Some(last) = &state.episode {
                state.presence.add_pause(seconds - columns.clock.to_seconds()(last.span[1]), seconds, &setup.silence);
            }
            if !is_same || !state.is_open() || rows.episodes.is_none() && state.machine.is_cut(setup, seconds) {
                state.close(setup, shared, records);
                state.open(rows, row, shared, fleet_stats, records);
            }
            let heard = rows.evidence.heard(row, columns, values, spare);
            state.machine.push(setup, seconds, heard, learn, written, &mut records.events);
            if let Some(open) = &mut state.episode {
                (open.span, open.written) = ([open.span[0].min(stamp), stamp], open.written || written);
            }
            if !records.events.is_empty() {
                state.file(shared, records);
            }
        }
        rows.number(row, state.opened - 1);
        if written {
            rows.correct(row, values, &state.machine, setup);
        }
        if arrival == RowArrival::Late {
            rows.mark_late(row);
        }
    }
}
