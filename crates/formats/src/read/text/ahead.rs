//! Splits a text into cells on a thread of its own, while the last ones are typed or parsed.

use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::{Builder, JoinHandle};

use super::TextRows;
use super::grid::CellGrid;
use undrift_core::error::{Error, Result};

const WAITING_GRIDS: usize = 4;

/// The thread ends with the text, at an error, or when this is dropped.
pub(super) struct Prefetcher {
    grids: Receiver<Result<CellGrid>>,
    thread: Option<JoinHandle<TextRows>>,
    /// They come back once the text has ended.
    pub rows: Option<TextRows>,
}

impl Prefetcher {
    pub fn new(mut rows: TextRows, most_rows: usize) -> Result<Self> {
        let (sender, grids) = sync_channel(WAITING_GRIDS);
        let split = move || {
            while let Some(grid) = rows.next(most_rows).transpose() {
                let has_failed = grid.is_err();
                if sender.send(grid).is_err() || has_failed {
                    break;
                }
            }
            rows
        };
        let refused = |cause| Error::failure(format!("cannot start a thread: {cause}. Try fewer --workers."));
        Ok(Self { grids, thread: Some(Builder::new().spawn(split).map_err(refused)?), rows: None })
    }
}

impl Iterator for Prefetcher {
    type Item = Result<CellGrid>;

    fn next(&mut self) -> Option<Result<CellGrid>> {
        self.grids.recv().ok().or_else(|| {
            // A panic must not pass for the end of the text.
            let ended = self.thread.take()?.join().map(|rows| self.rows = Some(rows));
            ended.err().map(|panic| Err(Error::from_panic(&*panic)))
        })
    }
}
