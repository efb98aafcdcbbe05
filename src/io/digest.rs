//! A quick checksum of a file's contents.

use std::fs::File;
use std::hash::Hasher;
use std::io::{BufRead, BufReader};
use std::path::Path;

use twox_hash::XxHash3_64;

pub fn of_file(path: &Path) -> std::io::Result<u64> {
    Ok(of_beginnings(path, [u64::MAX])?[0])
}

/// Of the file's first so many bytes, for each of some rising lengths.
pub fn of_beginnings(path: &Path, lengths: impl IntoIterator<Item = u64>) -> std::io::Result<Vec<u64>> {
    let (mut file, mut hasher, mut done) = (BufReader::with_capacity(1 << 18, File::open(path)?), XxHash3_64::new(), 0);
    let up_to = |length: u64| loop {
        let block = file.fill_buf()?;
        let taken = block.len().min(usize::try_from(length - done).unwrap_or(usize::MAX));
        if taken == 0 {
            return Ok(hasher.finish());
        }
        hasher.write(&block[..taken]);
        file.consume(taken);
        done += taken as u64;
    };
    lengths.into_iter().map(up_to).collect()
}

/// Of anything that postcard can write, which leaves out only sequences of unknown length.
pub fn of_value(value: &impl serde::Serialize) -> u64 {
    XxHash3_64::oneshot(&postcard::to_stdvec(value).unwrap_or_default())
}
