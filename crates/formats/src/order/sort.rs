//! A stable sort of more rows than fit in memory: sorted runs go to disk and are merged.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::Seek;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::StreamWriter;
use arrow_select::interleave::interleave_record_batch;

use super::{RowOrder, SortKey};
use crate::read::chunk::sliced;
use crate::table::columns::{DEVICE, EPISODE, STAMP};
use undrift_core::error::{Error, Result};
use undrift_runtime::halt::locked;

pub type Batches = Box<dyn Iterator<Item = Result<RecordBatch>> + Send>;

/// How many runs are merged at once.
const FAN_IN: usize = 32;

pub struct Sorter {
    pub order: Arc<Mutex<RowOrder>>,
    /// The folder for runs. Their files have no names, so nothing is left behind.
    pub scratch: PathBuf,
    /// The most bytes of rows that are sorted at once.
    pub run_bytes: usize,
    /// Rows per batch of the result.
    pub batch_rows: usize,
}

impl Sorter {
    pub fn sort(self, unsorted: Batches) -> Result<Batches> {
        // Later rows are always in later runs, which keeps the sort stable.
        let mut runs: Vec<SpilledRun> = Vec::new();
        let (mut held, mut bytes) = (Vec::new(), 0);
        for batch in unsorted {
            let batch = batch?;
            let size = |column: &arrow_array::ArrayRef| {
                column.to_data().get_slice_memory_size().unwrap_or(column.get_array_memory_size())
            };
            bytes += batch.columns().iter().map(size).sum::<usize>()
                + batch.num_rows() * size_of::<(SortKey, usize, usize)>();
            held.push(batch);
            if bytes >= self.run_bytes {
                runs.push(SpilledRun { merges: 0, file: self.spill(self.sort_in_memory(std::mem::take(&mut held))?)? });
                bytes = 0;
            }
            while let Some(first) =
                runs.len().checked_sub(FAN_IN).filter(|&first| runs[first].merges == runs[runs.len() - 1].merges)
            {
                let merges = runs[first].merges + 1;
                let merged = self.merge(runs.split_off(first), None)?;
                runs.push(SpilledRun { merges, file: self.spill(merged)? });
            }
        }
        let last = self.sort_in_memory(held)?;
        if runs.is_empty() { Ok(last) } else { self.merge(runs, Some(last)) }
    }

    fn keys(order: &Mutex<RowOrder>, batch: &RecordBatch) -> Result<Vec<SortKey>> {
        locked(order).keys(batch.column(DEVICE), batch.column(EPISODE), batch.column(STAMP).as_primitive::<Int64Type>())
    }

    fn sort_in_memory(&self, batches: Vec<RecordBatch>) -> Result<Batches> {
        let mut places: Vec<(SortKey, usize, usize)> =
            Vec::with_capacity(batches.iter().map(RecordBatch::num_rows).sum());
        for (index, batch) in batches.iter().enumerate() {
            places.extend(Self::keys(&self.order, batch)?.into_iter().enumerate().map(|(row, key)| (key, index, row)));
        }
        if locked(&self.order).is_reversed {
            places.sort_unstable_by_key(|&(key, batch, row)| (key, Reverse((batch, row))));
        } else {
            places.sort_unstable();
        }
        // Small batches, since a merge holds one of every run.
        let batch_rows = self.batch_rows.div_ceil(8);
        Ok(Box::new((0..places.len()).step_by(batch_rows).map(move |from| {
            let picks: Vec<(usize, usize)> =
                places[from..].iter().take(batch_rows).map(|&(_, batch, row)| (batch, row)).collect();
            Ok(interleave_record_batch(&batches.iter().collect::<Vec<_>>(), &picks)?)
        })))
    }

    fn spill(&self, mut sorted: Batches) -> Result<File> {
        let full = |cause: &dyn std::fmt::Display| {
            let folder = self.scratch.display();
            Error::failure(format!(
                "cannot sort the input in {folder}: {cause}. Make room there, or give the rows in time order."
            ))
        };
        let mut file = tempfile::tempfile_in(&self.scratch).map_err(|cause| full(&cause))?;
        let Some(first) = sorted.next().transpose()? else { return Ok(file) };
        let mut writer = StreamWriter::try_new_buffered(&mut file, first.schema_ref()).map_err(|cause| full(&cause))?;
        for batch in [Ok(first)].into_iter().chain(sorted).flat_map(|batch| sliced(batch, self.batch_rows.div_ceil(8)))
        {
            writer.write(&batch?).map_err(|cause| full(&cause))?;
        }
        writer.finish().map_err(|cause| full(&cause))?;
        drop(writer);
        file.rewind().map_err(|cause| full(&cause))?;
        Ok(file)
    }

    fn merge(&self, runs: Vec<SpilledRun>, last: Option<Batches>) -> Result<Batches> {
        let order = self.order.clone();
        let mut merge = Merge { order, runs: Vec::new(), heads: BinaryHeap::new(), batch_rows: self.batch_rows };
        let reopen = |run: SpilledRun| -> Result<Batches> {
            Ok(Box::new(StreamReader::try_new_buffered(run.file, None)?.map(|batch| Ok(batch?))))
        };
        let mut runs = Vec::from_iter(runs.into_iter().map(reopen).chain(last.map(Ok)));
        if locked(&self.order).is_reversed {
            runs.reverse();
        }
        for batches in runs {
            merge.runs.push(SortedRun { batches: batches?, batch: None, keys: Vec::new(), row: 0 });
            merge.refill(merge.runs.len() - 1)?;
        }
        Ok(Box::new(std::iter::from_fn(move || merge.next().transpose())))
    }
}

struct SpilledRun {
    /// How many merges its rows have been through. Only runs with the same count are merged early.
    merges: usize,
    file: File,
}

struct SortedRun {
    batches: Batches,
    batch: Option<RecordBatch>,
    keys: Vec<SortKey>,
    row: usize,
}

struct Merge {
    order: Arc<Mutex<RowOrder>>,
    runs: Vec<SortedRun>,
    /// The next key of each run that has one. Of equal keys, the earlier run's goes first.
    heads: BinaryHeap<Reverse<(SortKey, usize)>>,
    batch_rows: usize,
}

impl Merge {
    fn refill(&mut self, index: usize) -> Result<()> {
        let run = &mut self.runs[index];
        run.batch = run.batches.next().transpose()?;
        if let Some(batch) = &run.batch {
            run.keys = Sorter::keys(&self.order, batch)?;
            run.row = 0;
            self.heads.extend(run.keys.first().map(|&key| Reverse((key, index))));
        }
        Ok(())
    }

    fn next(&mut self) -> Result<Option<RecordBatch>> {
        let (mut sources, mut picks) = (Vec::new(), Vec::new());
        let mut source_of: Vec<Option<usize>> = vec![None; self.runs.len()];
        while picks.len() < self.batch_rows {
            let Some(Reverse((_, index))) = self.heads.pop() else { break };
            let run = &mut self.runs[index];
            let source = *source_of[index].get_or_insert_with(|| {
                sources.extend(run.batch.clone());
                sources.len() - 1
            });
            picks.push((source, run.row));
            run.row += 1;
            match run.keys.get(run.row) {
                Some(&key) => self.heads.push(Reverse((key, index))),
                None => {
                    source_of[index] = None;
                    self.refill(index)?;
                }
            }
        }
        if picks.is_empty() {
            return Ok(None);
        }
        Ok(Some(interleave_record_batch(&sources.iter().collect::<Vec<_>>(), &picks)?))
    }
}

#[cfg(test)]
mod tests {
    use arrow_array::{ArrayRef, Int64Array};

    use super::*;
    use undrift_core::numeric::stable_hash;

    #[test]
    fn sorting_through_disk_is_a_stable_sort() {
        let stamps: Vec<i64> = (0..30_000u64).map(|row| (stable_hash(&row.to_le_bytes(), 0) % 5000) as i64).collect();
        let mut expected: Vec<i64> = (0..30_000).collect();
        expected.sort_by_key(|&row| stamps[row as usize]);
        let numbers = |values: Vec<i64>| Arc::new(Int64Array::from(values)) as ArrayRef;
        let columns = [("row", (0..30_000).collect()), ("episode", vec![0; 30_000]), ("time", stamps)];
        let all = RecordBatch::try_from_iter(columns.map(|(name, values)| (name, numbers(values)))).unwrap();
        // In memory; a few runs; and so many that they are merged in stages.
        for run_bytes in [usize::MAX, 300_000, 10_000] {
            let (scratch, all) = (tempfile::tempdir().unwrap(), all.clone());
            let sorter =
                Sorter { order: Arc::default(), scratch: scratch.path().to_owned(), run_bytes, batch_rows: 700 };
            let sorted =
                sorter.sort(Box::new((0..30_000).step_by(250).map(move |from| Ok(all.slice(from, 250))))).unwrap();
            let rows: Vec<i64> = sorted
                .flat_map(|batch| batch.unwrap().column(0).as_primitive::<Int64Type>().values().to_vec())
                .collect();
            assert_eq!(rows, expected);
            assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
        }
    }
}
