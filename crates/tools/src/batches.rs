//! One pass over an input's rows, in order.

use arrow_array::RecordBatch;

use undrift_connectors::files::ordered::OrderedInput;
use undrift_core::error::{Error, Result};
use undrift_formats::table::rejects::RowCounts;
use undrift_runtime::progress::Progress;

/// The memory for sorting an input that is out of order.
const SORT_BYTES: usize = 128 << 20;

/// Notes which of the `selected` devices had no rows, and fails if too many rows were rejected.
pub fn for_each_batch(
    source: OrderedInput,
    selected: &[String],
    progress: &Progress,
    mut take: impl FnMut(&RecordBatch) -> Result<()>,
) -> Result<RowCounts> {
    progress.begin("Reading", source.rows());
    let (batches, counts) = source.read(&std::env::temp_dir(), SORT_BYTES, |_, _| Ok(()))?;
    for batch in batches {
        let batch = batch?;
        take(&batch)?;
        progress.advance(batch.num_rows());
    }
    let counts = counts.get();
    if let Some(note) = counts.absent_devices(selected) {
        progress.note(&note);
    }
    counts.failure().map_or(Ok(counts), |why| Err(Error::failure(why)))
}
