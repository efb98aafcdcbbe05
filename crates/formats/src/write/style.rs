//! The choices that the first run in a folder makes about its files. Later runs keep them, so the files form one table.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{TimestampMicrosecondType, TimestampNanosecondType};
use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::{DataType, Schema, TimeUnit};
use serde::{Deserialize, Serialize};

use super::tables::{ONSET, OutputTable};
use crate::read;
use crate::settings::input::InputSettings;
use crate::table::header::Header;
use crate::time::{self, Clock};
use undrift_core::error::Result;

/// This many rows of each file are checked for nanoseconds. A clock that has them shows them in nearly every row.
const FIRST_ROWS: usize = 1024;

/// The default is the style of a folder whose checkpoints record none.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct OutputStyle {
    /// Times are written in microseconds in place of nanoseconds, which Spark does not read.
    pub microseconds: bool,
    /// If there are many dates with few rows each, they share one folder for each year.
    pub gathers_dates: bool,
    /// The alarms have the column `onset`.
    #[serde(default)]
    pub has_onset: bool,
}

impl OutputStyle {
    /// Leaves out what the folder's table lacks, and converts undrift's own time columns to the style's unit.
    pub fn apply(self, table: OutputTable, batch: &RecordBatch) -> Result<RecordBatch> {
        let mut batch = batch.clone();
        if table == OutputTable::Alarms && !self.has_onset {
            batch.remove_column(batch.schema_ref().index_of(ONSET)?);
        }
        if !self.microseconds {
            return Ok(batch);
        }
        let mut fields = batch.schema_ref().fields().to_vec();
        let mut columns = batch.columns().to_vec();
        for (field, column) in fields.iter_mut().zip(&mut columns) {
            let is_time =
                if table == OutputTable::Corrected { field.name() == "time" } else { field.name() != "episode" };
            if is_time && *field.data_type() == time::utc(TimeUnit::Nanosecond) {
                let times = column.as_primitive::<TimestampNanosecondType>();
                let times = times.unary::<_, TimestampMicrosecondType>(|time| time.div_euclid(1000));
                *column = Arc::new(times.with_timezone("UTC")) as ArrayRef;
                *field = Arc::new(field.as_ref().clone().with_data_type(column.data_type().clone()));
            }
        }
        Ok(RecordBatch::try_new(Arc::new(Schema::new(fields)), columns)?)
    }
}

fn clock(header: &Header, time: &str, settings: &InputSettings) -> Result<Clock> {
    Ok(Clock { parts: time::parts::parts(time, |name| header.column(name).is_some()), ..Clock::dated(settings)? })
}

/// Whether the time of any of these rows, read as a date, has digits below the microsecond.
pub fn has_nanoseconds(rows: &RecordBatch, header: &Header, time: &str, settings: &InputSettings) -> Result<bool> {
    let clock = clock(header, time, settings)?;
    let Some(times) = clock.written(rows)? else { return Ok(false) };
    let decimal_comma = clock.parts.first().is_some_and(|name| header.decimal_comma(name));
    Ok(clock.stamps(&times, decimal_comma)?.iter().flatten().any(|stamp| stamp % 1000 != 0))
}

/// Whether a file's time has the type of nanoseconds, or shows them in its first rows.
pub fn needs_nanoseconds(tables: &[read::InputTable], time: &str, settings: &InputSettings) -> Result<bool> {
    for table in tables {
        let column = table.header.column(time).map(|column| &column.data_type);
        if matches!(column, Some(DataType::Timestamp(TimeUnit::Nanosecond, _))) {
            return Ok(true);
        }
        let parts = clock(&table.header, time, settings)?.parts;
        if let Some(chunk) = table.skim(&parts, FIRST_ROWS)?.next()
            && has_nanoseconds(&chunk?.batch, &table.header, time, settings)?
        {
            return Ok(true);
        }
    }
    Ok(false)
}
