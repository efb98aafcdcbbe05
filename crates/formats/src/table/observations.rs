//! A batch's values as the estimator takes them, and which of them may be learned from.

use std::ops::Range;

use arrow_array::cast::AsArray;
use arrow_array::{Array, BinaryArray, RecordBatch};
use arrow_buffer::ScalarBuffer;

use super::cells::floats;
use super::columns::{Columns, MUTED};
use undrift_core::error::Result;
use undrift_core::model::special_values::SpecialValues;

/// In a cell of [`MUTED`], the first byte says that the machine is off, and the second is the row's [`Placement`].
/// Each of the others says that the row has no new reading of that value.
pub const OFF: usize = 0;
pub const PLACEMENT: usize = 1;
pub const FIRST_VALUE: usize = 2;

/// A long table's estimates rest on the rows of its grid. The others only carry readings that the grid has no room for.
#[derive(Clone, Copy, PartialEq)]
pub enum Placement {
    OnGrid,
    /// The row is corrected with the current calibration, and the estimator does not see it.
    Between,
    /// As `Between`, but the first row after a gap. An episode may begin there, so the estimator sees its time.
    AfterGap,
}

pub struct Observations {
    /// A column for each value, in the order in which the estimator takes them.
    pub values: Vec<ScalarBuffer<f64>>,
    learn: Option<ScalarBuffer<f64>>,
    muted: Option<BinaryArray>,
}

impl Observations {
    pub fn new(batch: &RecordBatch, columns: &Columns) -> Result<Self> {
        Ok(Self {
            values: columns.values.iter().map(|&place| floats(batch.column(place))).collect::<Result<_>>()?,
            learn: columns.learn.map(|place| floats(batch.column(place))).transpose()?,
            muted: batch.column(MUTED).as_binary_opt().cloned(),
        })
    }

    #[inline(always)]
    fn flags(&self, row: usize) -> &[u8] {
        self.muted.as_ref().filter(|muted| muted.is_valid(row)).map_or(&[], |muted| muted.value(row))
    }

    #[inline(always)]
    pub fn learns(&self, row: usize) -> bool {
        self.learn.as_ref().is_none_or(|learn| learn[row] != 0.0) && self.flags(row).get(OFF) != Some(&1)
    }

    /// Whether the row is learned from, is on the grid, and has a new reading of every value.
    #[inline(always)]
    pub fn is_fully_observed(&self, row: usize) -> bool {
        self.learns(row) && !self.flags(row).contains(&1)
    }

    #[inline(always)]
    pub fn placement(&self, row: usize) -> Placement {
        match self.flags(row).get(PLACEMENT) {
            Some(1) => Placement::Between,
            Some(2) => Placement::AfterGap,
            _ => Placement::OnGrid,
        }
    }

    pub fn is_new(&self, row: usize, value: usize) -> bool {
        self.flags(row).get(FIRST_VALUE + value) != Some(&1)
    }

    /// Copies rows into `values`, one after another, including held values. It reads a column at a time, since many
    /// columns that are read a row at a time evict one another from the cache.
    #[inline(always)]
    pub fn copy_rows(&self, rows: Range<usize>, special_values: &SpecialValues, values: &mut [f64]) {
        let width = self.values.len().max(1);
        for (place, column) in self.values.iter().enumerate() {
            values.chunks_exact_mut(width).zip(&column[rows.clone()]).for_each(|(row, value)| row[place] = *value);
        }
        values.chunks_exact_mut(width).take(rows.len()).for_each(|row| special_values.prepare(row));
    }

    /// The row with NaN for each sensor value that is only held. A held action stays, since it is still in force.
    #[inline(always)]
    pub fn without_held<'a>(
        &self,
        row: usize,
        columns: &Columns,
        values: &'a [f64],
        buffer: &'a mut Vec<f64>,
    ) -> &'a [f64] {
        if self.flags(row).len() <= FIRST_VALUE {
            return values;
        }
        values.clone_into(buffer);
        columns.roles.sensors().filter(|&value| !self.is_new(row, value)).for_each(|value| buffer[value] = f64::NAN);
        buffer
    }
}
