//! Splits a text into cells on a separate thread, while the caller types or parses the earlier cells.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, sync_channel};

use super::grid::CellGrid;
use undrift_core::error::{Error, Result};

const WAITING_GRIDS: usize = 4;

/// The thread ends at the end of the text, at an error, or when the receiver is dropped.
pub fn prefetch(
    mut next: impl FnMut() -> Result<Option<CellGrid>> + Send + 'static,
) -> Result<Receiver<Result<CellGrid>>> {
    let (sender, grids) = sync_channel(WAITING_GRIDS);
    // A panic is sent as an error, so that it is not mistaken for the end of the text.
    let mut next =
        move || catch_unwind(AssertUnwindSafe(&mut next)).unwrap_or_else(|panic| Err(Error::from_panic(&*panic)));
    let split = move || {
        while let Some(grid) = next().transpose() {
            let has_failed = grid.is_err();
            if sender.send(grid).is_err() || has_failed {
                break;
            }
        }
    };
    let refused = |cause| Error::failure(format!("cannot start a thread: {cause}. Try fewer --workers."));
    std::thread::Builder::new().spawn(split).map_err(refused)?;
    Ok(grids)
}
