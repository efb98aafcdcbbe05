//! Cuts the ordered rows into epochs, at places that do not depend on how the files are laid out.

use arrow_array::RecordBatch;
use serde::{Deserialize, Serialize};

use undrift_connectors::files::ordered::batch_rows;
use undrift_core::device::setup::Setup;
use undrift_core::error::{Error, Result};
use undrift_formats::order::sort::Batches;
use undrift_formats::table::columns::{Columns, stamps};

/// What the fleet learns takes some epochs to come back. So epochs start at `FIRST_ROWS` and double after every
/// `EPOCHS_OF_A_SIZE`, which keeps the delay to about a tenth of the rows so far.
const FIRST_ROWS: usize = 128;
const EPOCHS_OF_A_SIZE: u64 = 32;
/// An epoch holds at most this many episodes' worth of rows, so that the fleet keeps up with change.
const MOST_EPISODES: usize = 24;
/// Rows that share a time have no order, so they stay in one epoch, up to this many batches of them.
const MOST_TIED_BATCHES: usize = 4;

#[derive(Clone, Copy)]
pub struct EpochSizes {
    most_rows: usize,
    most_tied: usize,
}

impl EpochSizes {
    pub fn new(setup: &Setup, columns: &Columns) -> Self {
        let batch_rows = batch_rows(columns);
        let episode_rows = setup.observation().whole_episode() as usize;
        let most_rows = if setup.learns_fleet {
            (MOST_EPISODES * episode_rows).max(4 * FIRST_ROWS).min(batch_rows)
        } else {
            batch_rows
        };
        Self { most_rows, most_tied: MOST_TIED_BATCHES * batch_rows }
    }
}

/// How many epochs of rows there have been, which decides the next one's size.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct EpochCounter(u64);

impl EpochCounter {
    pub fn rows(self, sizes: EpochSizes) -> usize {
        (FIRST_ROWS << (self.0 / EPOCHS_OF_A_SIZE).saturating_sub(1).min(16)).min(sizes.most_rows)
    }

    pub fn advance(&mut self) {
        self.0 += 1;
    }
}

pub struct Epochs {
    batches: Batches,
    rest: Option<RecordBatch>,
    sizes: EpochSizes,
}

impl Epochs {
    /// Passes over the rows that an earlier start has taken.
    pub fn after(mut taken: u64, batches: Batches, sizes: EpochSizes) -> Result<Self> {
        let (mut batches, mut rest): (Batches, _) = (Box::new(batches.fuse()), None);
        while taken > 0 {
            let why = "the input has fewer rows than the checkpoint has taken from it. Start again with --overwrite.";
            let batch = batches.next().ok_or_else(|| Error::failure(why))??;
            let passed = batch.num_rows().min(usize::try_from(taken).unwrap_or(usize::MAX));
            (taken, rest) = (taken - passed as u64, Some(batch.slice(passed, batch.num_rows() - passed)));
        }
        Ok(Self { batches, rest, sizes })
    }

    /// The next epoch's rows; none at the end of the input.
    pub fn take(&mut self, epoch_counter: &mut EpochCounter) -> Result<Vec<RecordBatch>> {
        let size = epoch_counter.rows(self.sizes);
        let mut taken = Vec::new();
        let mut count = 0;
        let mut last = None;
        while let Some(batch) = self.rest.take().map(Ok).or_else(|| self.batches.next()).transpose()? {
            let stamps = stamps(&batch);
            let wanted = size.saturating_sub(count).min(batch.num_rows());
            last = stamps[..wanted].last().copied().or(last);
            let room = (size + self.sizes.most_tied - count - wanted).min(stamps.len() - wanted);
            let rows = wanted + stamps[wanted..][..room].iter().take_while(|&&stamp| Some(stamp) == last).count();
            taken.extend((rows > 0).then(|| batch.slice(0, rows)));
            count += rows;
            if rows < batch.num_rows() {
                self.rest = Some(batch.slice(rows, batch.num_rows() - rows));
                break;
            }
        }
        if count > 0 {
            epoch_counter.advance();
        }
        Ok(taken)
    }
}
