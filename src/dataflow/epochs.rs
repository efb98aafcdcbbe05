//! Cuts the ordered rows into epochs, at places that do not depend on how the files are laid out.

use arrow::array::RecordBatch;

use crate::error::Result;
use crate::io::columns::stamps;
use crate::io::source::Batches;

/// What the fleet learns takes some epochs to come back. So they start this small, and double after
/// so many, which keeps the delay to about a tenth of the rows so far.
const FIRST_ROWS: usize = 128;
const EPOCHS_OF_A_SIZE: u64 = 32;
/// Nor do they grow beyond this many episodes' worth of rows, so that the fleet keeps up with change.
const MOST_EPISODES: usize = 24;
/// Rows that share a time have no order, so they stay in one epoch, up to so many batches of them.
const MOST_TIED_BATCHES: usize = 4;

pub struct Epochs {
    batches: Batches,
    rest: Option<RecordBatch>,
    rows: usize,
    most_rows: usize,
    most_tied: usize,
    /// The number of the epoch that [`Epochs::take`] gives next.
    pub next: u64,
}

impl Epochs {
    /// `episode_rows` is the usual length of an episode, if the fleet is learned from.
    pub fn new(batches: Batches, batch_rows: usize, episode_rows: Option<usize>) -> Self {
        let most_rows =
            episode_rows.map_or(batch_rows, |rows| (MOST_EPISODES * rows).max(4 * FIRST_ROWS).min(batch_rows));
        Self {
            batches,
            rest: None,
            rows: FIRST_ROWS.min(most_rows),
            most_rows,
            most_tied: MOST_TIED_BATCHES * batch_rows,
            next: 0,
        }
    }

    /// The next epoch's rows; none at the end of the input.
    pub fn take(&mut self) -> Result<Vec<RecordBatch>> {
        let (mut taken, mut count, mut last) = (Vec::new(), 0, None);
        while let Some(batch) = self.rest.take().map(Ok).or_else(|| self.batches.next()).transpose()? {
            let (stamps, wanted) = (stamps(&batch), self.rows.saturating_sub(count).min(batch.num_rows()));
            last = stamps[..wanted].last().copied().or(last);
            let room = (self.rows + self.most_tied - count - wanted).min(stamps.len() - wanted);
            let rows = wanted + stamps[wanted..][..room].iter().take_while(|&&stamp| Some(stamp) == last).count();
            taken.extend((rows > 0).then(|| batch.slice(0, rows)));
            count += rows;
            if rows < batch.num_rows() {
                self.rest = Some(batch.slice(rows, batch.num_rows() - rows));
                break;
            }
        }
        self.next += 1;
        let doubles = self.next > EPOCHS_OF_A_SIZE && self.next.is_multiple_of(EPOCHS_OF_A_SIZE);
        self.rows = (self.rows << u32::from(doubles)).min(self.most_rows);
        Ok(taken)
    }
}
