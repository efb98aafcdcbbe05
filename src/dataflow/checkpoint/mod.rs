//! Checkpoints: the one commit that makes a run's work count.
//!
//! A [ledger] says how far the input has been read, which [blobs](blob) hold the devices and the
//! fleet, and which staged files belong to the results. Writing it to the [store] is the commit. Only
//! then are files published, and [recovery] repeats that. The [keeper] does these in their order.

mod blob;
mod keeper;
mod ledger;
mod opening;
mod recovery;
mod snapshot;
mod store;

pub use blob::{Blob, BlobWriter};
pub use keeper::Keeper;
pub use ledger::{Ledger, Reading, Understanding};
pub use snapshot::Snapshot;
pub use store::Store;

use std::path::Path;

use crate::error::Error;
use crate::store::sealed::Seal;
use crate::store::version1;

/// Every file of a checkpoint begins with this signature and the format's version.
const SEAL: Seal = Seal { signature: b"UNDRIFTC", upgrade: version1::ledger };

fn damaged(path: &Path, why: impl std::fmt::Display) -> Error {
    Error::failure(format!(
        "the checkpoint's file {} is damaged or missing: {why}. Restore it; or give an earlier .checkpoint file to --from-checkpoint, with a new --out; or start again with --overwrite.",
        path.display()
    ))
}
