//! A stored value: a signature, its format's version, a SHA-256 of the rest, and the value in postcard's encoding.

use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use crate::error::{Error, Result};

pub type Checksum = [u8; 32];

pub struct Seal {
    pub signature: &'static [u8; 8],
    pub version: u32,
}

pub enum Flaw {
    Foreign,
    Damaged,
    Newer(u32),
}

impl Seal {
    pub fn close(&self, value: &impl Serialize) -> Result<(Vec<u8>, Checksum)> {
        let body = postcard::to_stdvec(value).map_err(|cause| Error::from_panic(&cause.to_string()))?;
        let checksum: Checksum = Sha256::digest(&body).into();
        Ok(([self.signature.as_slice(), &self.version.to_le_bytes(), &checksum, &body].concat(), checksum))
    }

    pub fn open<T: DeserializeOwned>(&self, bytes: &[u8]) -> std::result::Result<(T, Checksum), Flaw> {
        let (version, rest) =
            bytes.strip_prefix(self.signature).ok_or(Flaw::Foreign)?.split_first_chunk().ok_or(Flaw::Damaged)?;
        let version = u32::from_le_bytes(*version);
        if version > self.version {
            return Err(Flaw::Newer(version));
        }
        let (checksum, body) = rest.split_first_chunk().ok_or(Flaw::Damaged)?;
        if version != self.version || Sha256::digest(body).as_slice() != checksum {
            return Err(Flaw::Damaged);
        }
        Ok((postcard::from_bytes(body).map_err(|_| Flaw::Damaged)?, *checksum))
    }
}
