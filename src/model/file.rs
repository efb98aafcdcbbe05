//! The model file: a signature, the format's version, a SHA-256 of the rest, and the contents in
//! postcard's encoding. Postcard has no field names, so any change to what [`Contents`] holds
//! needs a new version, and a reader for the old one.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use sha2::{Digest, Sha256};

use super::Contents;
use crate::error::{Error, Result};
use crate::text::hex;

const SIGNATURE: &[u8; 8] = b"UNDRIFT\0";
const VERSION: u32 = 1;
/// The model's hash is this many bytes of the checksum.
const HASH_BYTES: usize = 8;

/// Replaces the file in one step, and returns the model's hash.
pub fn write(contents: &Contents, path: &Path) -> Result<String> {
    let body = postcard::to_stdvec(contents).map_err(|cause| Error::writing(path, cause))?;
    let checksum = Sha256::digest(&body);
    crate::files::replace(path, |file| {
        [SIGNATURE.as_slice(), &VERSION.to_le_bytes(), &checksum, &body]
            .iter()
            .try_for_each(|part| file.write_all(part))
    })?;
    Ok(hex(&checksum[..HASH_BYTES]))
}

pub fn read(path: &Path) -> Result<(Contents, String)> {
    let refuse = |why: &str| Error::failure(format!("the model {} {why}", path.display()));
    let damaged = || refuse("is damaged or cut short. Copy it again, or run `undrift train` again.");
    let unreadable =
        |cause| refuse(&format!("cannot be read: {cause}. Give the file that `undrift train --model` wrote."));
    let mut file = File::open(path).map_err(unreadable)?;
    let mut bytes = Vec::new();
    Read::by_ref(&mut file).take(SIGNATURE.len() as u64).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes != SIGNATURE {
        return Err(refuse(
            "is not an undrift model, or is damaged. Give the file that `undrift train --model` wrote.",
        ));
    }
    bytes.clear();
    file.read_to_end(&mut bytes).map_err(unreadable)?;
    let (version, rest) = bytes.split_first_chunk().ok_or_else(damaged)?;
    let version = u32::from_le_bytes(*version);
    if version > VERSION {
        return Err(refuse(&format!(
            "has format version {version}, and this undrift reads up to {VERSION}. It is from a newer release: upgrade undrift, or train again with this one."
        )));
    }
    let (checksum, body) = rest.split_first_chunk::<32>().ok_or_else(damaged)?;
    if version != VERSION || Sha256::digest(body).as_slice() != checksum {
        return Err(damaged());
    }
    Ok((postcard::from_bytes(body).map_err(|_| damaged())?, hex(&checksum[..HASH_BYTES])))
}
