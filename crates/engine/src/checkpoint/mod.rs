//! Checkpoints: the one commit that makes a run's work count.
//!
//! A [manifest] says how far the input has been read, which [blobs](blob) hold the devices and the fleet, and which
//! staged files belong to the results. Writing it to the [store] is the commit. Only then are files published, and
//! recovery repeats that step. The [committer] does all this in order.

pub mod blob;
pub mod committer;
pub mod manifest;
mod opening;
mod recovery;
pub mod snapshot;
pub mod store;

use std::path::Path;

use undrift_core::error::Error;
use undrift_core::store::sealed::Framing;
use undrift_core::store::version1;

/// Every file of a checkpoint begins with this signature and the format's version.
const SEAL: Framing = Framing { signature: b"UNDRIFTC", upgrade: version1::manifest };

fn damaged(path: &Path, why: impl std::fmt::Display) -> Error {
    Error::failure(format!(
        "the checkpoint's file {} is damaged or missing: {why}. Restore it; or give an earlier .checkpoint file to --from-checkpoint, with a new --out; or start again with --overwrite.",
        path.display()
    ))
}
