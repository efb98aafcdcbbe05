//! Writes one worker's rows to staged files, by table and date. A table without rows gets no file.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Array, RecordBatch, UInt32Array};
use arrow_cast::cast;
use arrow_schema::DataType;
use arrow_select::concat::concat_batches;
use arrow_select::take::take_record_batch;
use chrono::{Datelike, NaiveDate};

use super::pending::StagedFile;
use undrift_core::error::{Error, Result};
use undrift_formats::settings::FileFormat;
use undrift_formats::time::{Clock, now};
use undrift_formats::write::file::TableFile;
use undrift_formats::write::style::OutputStyle;
use undrift_formats::write::tables::{OutputTable, TABLES};

/// A live stream's batches are tiny, and each write has a fixed cost. So they are gathered up to this many rows or
/// batches.
const GATHERED_ROWS: usize = 2048;
const GATHERED_BATCHES: usize = 64;
/// At most this many dates of a table have an open file.
const MOST_OPEN: usize = 8;
/// If more than `MOST_OPEN` dates come between two checkpoints, and they average fewer rows than this, the rows are
/// filed by year.
const ROWS_OF_A_DATE: usize = 8192;

/// How a run's files are made.
#[derive(Clone)]
pub struct RollingPolicy {
    pub staging: PathBuf,
    /// This start's random name. It keeps its files apart from those of an earlier process that is still running.
    pub attempt: String,
    pub format: FileFormat,
    pub by_date: bool,
    pub style: OutputStyle,
    pub roll_bytes: u64,
    pub group_bytes: usize,
}

/// The dates and the number of a table's rows since the last checkpoint.
#[derive(Default)]
struct DateSpread {
    days: BTreeSet<i64>,
    rows: usize,
    /// Whether the dates have too few rows for a file each. Once set, it stays set.
    is_thin: bool,
}

impl DateSpread {
    fn add(&mut self, days: &Days) {
        self.days.extend(days.keys().flatten());
        self.rows += days.values().map(Vec::len).sum::<usize>();
        self.is_thin |= self.days.len() > MOST_OPEN && self.rows < ROWS_OF_A_DATE * self.days.len();
    }
}

#[derive(Default)]
pub struct StagingWriter {
    /// `None` where the run has no folder.
    rolling: Option<RollingPolicy>,
    writer: String,
    made: u64,
    gathered: [Vec<RecordBatch>; TABLES.len()],
    /// Each table's open files, the most recently written last.
    open: [Vec<(StagedFile, TableFile)>; TABLES.len()],
    closed: Vec<StagedFile>,
    spreads: [DateSpread; TABLES.len()],
}

impl StagingWriter {
    pub fn new(rolling: Option<RollingPolicy>, writer: impl ToString) -> Self {
        Self { rolling, writer: writer.to_string(), ..Self::default() }
    }

    pub fn write(&mut self, table: OutputTable, batch: &RecordBatch) -> Result<()> {
        if batch.num_rows() == 0 || self.rolling.is_none() {
            return Ok(());
        }
        if batch.num_rows() >= GATHERED_ROWS {
            return self.flush(table).and_then(|()| self.file(table, batch));
        }
        let gathered = &mut self.gathered[table as usize];
        gathered.push(batch.clone());
        let is_enough = gathered.len() == GATHERED_BATCHES
            || gathered.iter().map(RecordBatch::num_rows).sum::<usize>() >= GATHERED_ROWS;
        if is_enough { self.flush(table) } else { Ok(()) }
    }

    fn flush(&mut self, table: OutputTable) -> Result<()> {
        let gathered = std::mem::take(&mut self.gathered[table as usize]);
        gathered.first().map_or(Ok(()), |first| self.file(table, &concat_batches(first.schema_ref(), &gathered)?))
    }

    fn file(&mut self, table: OutputTable, batch: &RecordBatch) -> Result<()> {
        let Some(rolling) = self.rolling.clone() else { return Ok(()) };
        let batch = &rolling.style.apply(table, batch)?;
        let column = if rolling.by_date { table.time_column() } else { None };
        let mut days = rows_by_day(batch, column)?;
        let spread = &mut self.spreads[table as usize];
        spread.add(&days);
        let is_year = rolling.style.gathers_dates && spread.is_thin;
        if is_year {
            days = by_year(days);
        }
        let is_whole = days.len() == 1;
        for (day, rows) in days {
            let rows = if is_whole { batch.clone() } else { take_record_batch(batch, &UInt32Array::from(rows))? };
            let open = &mut self.open[table as usize];
            let place = open.iter().position(|(staged, _)| staged.day == day && staged.is_year == is_year);
            let (staged_file, mut file) = match place {
                Some(place) => open.remove(place),
                None => {
                    self.made += 1;
                    let name = format!("{}-{}-{}.tmp", rolling.attempt, self.writer, self.made);
                    let path = rolling.staging.join(&name);
                    let format = rolling.format.for_table(table);
                    let file = TableFile::with_group_bytes(&path, rows.schema(), format, rolling.group_bytes)?;
                    (StagedFile { table, day, is_year, name, bytes: 0, begun: now(), checksum: None }, file)
                }
            };
            file.write(&rows)?;
            let is_full = file.bytes() >= rolling.roll_bytes;
            open.push((staged_file, file));
            if is_full || open.len() > MOST_OPEN {
                let done = open.remove(if is_full { open.len() - 1 } else { 0 });
                self.closed.push(finish(done, &rolling)?);
            }
            share_memory(open, rolling.group_bytes)?;
        }
        Ok(())
    }

    /// Closes and returns all files written since the last call. They have not been synced.
    pub fn close(&mut self) -> Result<Vec<StagedFile>> {
        TABLES.into_iter().try_for_each(|table| self.flush(table))?;
        if let Some(rolling) = &self.rolling {
            for file in self.open.iter_mut().flat_map(std::mem::take) {
                self.closed.push(finish(file, rolling)?);
            }
        }
        self.spreads = Default::default();
        Ok(std::mem::take(&mut self.closed))
    }
}

/// Limits the bytes that a table's open files buffer together to `room`. The least recently written are flushed first.
fn share_memory(open: &mut [(StagedFile, TableFile)], mut room: usize) -> Result<()> {
    for (_, file) in open.iter_mut().rev() {
        if let TableFile::Parquet(file) = file {
            match room.checked_sub(file.buffered_bytes()) {
                Some(left) => room = left,
                None => file.end_group()?,
            }
        }
    }
    Ok(())
}

fn finish((staged_file, file): (StagedFile, TableFile), rolling: &RollingPolicy) -> Result<StagedFile> {
    let path = rolling.staging.join(&staged_file.name);
    file.close()?;
    Ok(StagedFile { bytes: path.metadata().map_err(|cause| Error::writing(&path, cause))?.len(), ..staged_file })
}

/// The numbers of each day's rows. Days count from 1970, and a numeric time has none.
type Days = BTreeMap<Option<i64>, Vec<u32>>;

/// Regroups the rows under the first day of each year, in their original order.
fn by_year(days: Days) -> Days {
    let first_of_year = |day: i64| {
        let date = i32::try_from(day).ok().and_then(NaiveDate::from_epoch_days);
        day - date.map_or(0, |date| i64::from(date.ordinal0()))
    };
    let mut years = Days::new();
    days.into_iter().for_each(|(day, rows)| years.entry(day.map(first_of_year)).or_default().extend(rows));
    years.values_mut().for_each(|rows| rows.sort_unstable());
    years
}

fn rows_by_day(batch: &RecordBatch, column: Option<&str>) -> Result<Days> {
    let all_under = |day: Option<i64>| Days::from([(day, Vec::from_iter(0..batch.num_rows() as u32))]);
    let times = column.and_then(|name| batch.column_by_name(name));
    let Some(times) = times.filter(|times| matches!(times.data_type(), DataType::Timestamp(..))) else {
        return Ok(all_under(None));
    };
    let ticks = Clock::plain(times.data_type().clone()).ticks_per_second();
    let stamps = cast(times, &DataType::Int64)?;
    let day_of = |stamp: i64| stamp.div_euclid(86_400 * ticks);
    let stamps = stamps.as_primitive::<Int64Type>();
    let first = stamps.iter().flatten().min().map(day_of);
    let last = stamps.iter().flatten().max().map(day_of);
    if first == last {
        return Ok(all_under(first));
    }
    let mut days = Days::new();
    stamps.values().iter().zip(0..).for_each(|(&stamp, row)| days.entry(Some(day_of(stamp))).or_default().push(row));
    Ok(days)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::{ArrayRef, Float64Array, TimestampSecondArray};

    use super::*;

    #[test]
    fn the_files_of_past_dates_do_not_pile_up_in_memory() {
        let (folder, group_bytes, rows) = (tempfile::tempdir().unwrap(), 1 << 20, 50_000);
        let (staging, attempt, format) = (folder.path().to_owned(), String::new(), FileFormat::Parquet);
        let (style, roll_bytes) = (OutputStyle::default(), u64::MAX);
        let rolling = RollingPolicy { staging, attempt, format, by_date: true, style, roll_bytes, group_bytes };
        let mut sink = StagingWriter::new(Some(rolling), 0);
        for day in 0..6 {
            let times: ArrayRef = Arc::new(TimestampSecondArray::from(vec![86_400 * day; rows]));
            let values = Arc::new(Float64Array::from_iter_values((0..rows).map(|row| (row as f64).sin())));
            let batch = RecordBatch::try_from_iter([("time", times), ("value", values)]).unwrap();
            sink.write(OutputTable::Corrected, &batch).unwrap();
        }
        let held =
            |(_, file): &(_, TableFile)| if let TableFile::Parquet(file) = file { file.buffered_bytes() } else { 0 };
        let held = Vec::from_iter(sink.open[OutputTable::Corrected as usize].iter().map(held).map(|bytes| bytes > 0));
        assert_eq!(held, [false, false, false, false, true, true]);
        assert!(sink.close().unwrap().iter().all(|staged_file| staged_file.bytes > 8 * rows as u64));
    }
}
