//! Cuts the ordered rows into epochs, at places that do not depend on how the files are laid out.

use arrow::array::RecordBatch;

use crate::error::Result;
use crate::io::source::Batches;

/// What the fleet learns takes some epochs to come back. So they start this small, and double after
/// so many, which keeps the delay to about a tenth of the rows so far.
const FIRST_ROWS: usize = 128;
const EPOCHS_OF_A_SIZE: u64 = 32;

pub struct Epochs {
    batches: Batches,
    rest: Option<RecordBatch>,
    rows: usize,
    most_rows: usize,
    /// The number of the epoch that [`Epochs::take`] gives next.
    pub next: u64,
}

impl Epochs {
    pub fn new(batches: Batches, most_rows: usize) -> Self {
        Self { batches, rest: None, rows: FIRST_ROWS.min(most_rows), most_rows, next: 0 }
    }

    /// The next epoch's rows; none at the end of the input.
    pub fn take(&mut self) -> Result<Vec<RecordBatch>> {
        let (mut taken, mut wanted) = (Vec::new(), self.rows);
        while wanted > 0 {
            let Some(batch) = self.rest.take().map(Ok).or_else(|| self.batches.next()).transpose()? else { break };
            let rows = batch.num_rows().min(wanted);
            self.rest = (rows < batch.num_rows()).then(|| batch.slice(rows, batch.num_rows() - rows));
            taken.push(batch.slice(0, rows));
            wanted -= rows;
        }
        self.next += 1;
        // The first size lasts twice as long, so that later epochs line up with the batches.
        let doubles = self.next > EPOCHS_OF_A_SIZE && self.next.is_multiple_of(EPOCHS_OF_A_SIZE);
        self.rows = (self.rows << u32::from(doubles)).min(self.most_rows);
        Ok(taken)
    }
}
