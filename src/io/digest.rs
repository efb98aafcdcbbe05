//! A quick checksum of a file's contents.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use twox_hash::XxHash3_64;

pub fn of_file(path: &Path) -> std::io::Result<u64> {
    let (mut file, mut hasher, mut block) = (File::open(path)?, XxHash3_64::new(), vec![0; 1 << 18]);
    loop {
        match file.read(&mut block)? {
            0 => return Ok(std::hash::Hasher::finish(&hasher)),
            length => std::hash::Hasher::write(&mut hasher, &block[..length]),
        }
    }
}

/// Of anything that postcard can write, which leaves out only sequences of unknown length.
pub fn of_value(value: &impl serde::Serialize) -> u64 {
    XxHash3_64::oneshot(&postcard::to_stdvec(value).unwrap_or_default())
}
