//! The model file, which is [sealed](crate::sealed). Postcard has no field names, so any change to what
//! [`Contents`] holds needs a new version, and a reader for the old one.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use super::Contents;
use crate::error::{Error, Result};
use crate::sealed::{Flaw, Seal};
use crate::text::hex;

const SEAL: Seal = Seal { signature: b"UNDRIFT\0", version: 1 };
/// The model's hash is this many bytes of the checksum.
const HASH_BYTES: usize = 8;

/// With the model's hash.
pub fn encode(contents: &Contents) -> Result<(Vec<u8>, String)> {
    SEAL.close(contents).map(|(bytes, checksum)| (bytes, hex(&checksum[..HASH_BYTES])))
}

/// Messages call it `name`.
pub fn decode(bytes: &[u8], name: &str) -> Result<(Contents, String)> {
    let why = |flaw: Flaw| match flaw {
        Flaw::Foreign => {
            "is not an undrift model, or is damaged. Give the file that `undrift train --model` wrote.".to_owned()
        }
        Flaw::Damaged => "is damaged or cut short. Copy it again, or run `undrift train` again.".to_owned(),
        Flaw::Newer(version) => format!(
            "has format version {version}, and this undrift reads up to {}. It is from a newer release: upgrade undrift, or train again with this one.",
            SEAL.version
        ),
    };
    let (contents, checksum) = SEAL.open(bytes).map_err(|flaw| Error::failure(format!("{name} {}", why(flaw))))?;
    Ok((contents, hex(&checksum[..HASH_BYTES])))
}

/// Replaces the file in one step, and returns the model's hash.
pub fn write(contents: &Contents, path: &Path) -> Result<String> {
    let (bytes, hash) = encode(contents)?;
    crate::files::replace(path, |file| file.write_all(&bytes)).map(|()| hash)
}

pub fn read(path: &Path) -> Result<(Contents, String)> {
    let (name, mut bytes) = (format!("the model {}", path.display()), Vec::new());
    let unreadable = |cause| {
        Error::failure(format!("{name} cannot be read: {cause}. Give the file that `undrift train --model` wrote."))
    };
    let mut file = File::open(path).map_err(unreadable)?;
    // A log that was given by mistake may be vast.
    Read::by_ref(&mut file).take(SEAL.signature.len() as u64).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes == SEAL.signature {
        file.read_to_end(&mut bytes).map_err(unreadable)?;
    }
    decode(&bytes, &name)
}
