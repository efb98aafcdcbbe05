//! A file of one value: a signature, the format's version, a SHA-256 of the rest, and the value.

use ciborium::Value;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use super::{DecodeError, VERSION};
use crate::error::Error;

pub type Checksum = [u8; 32];

pub struct Framing {
    pub signature: &'static [u8; 8],
    /// Reads the value of a file of version 1.
    pub upgrade: fn(&[u8]) -> Result<Value, DecodeError>,
}

pub enum FrameError {
    Foreign,
    Damaged,
    Newer(u32),
    /// The checksum is right, but the contents are not what this release expects.
    Unreadable(DecodeError),
}

impl Framing {
    pub fn close(&self, value: &impl Serialize) -> Result<(Vec<u8>, Checksum), Error> {
        let mut body = Vec::new();
        super::encode(value, &mut body)?;
        let checksum: Checksum = Sha256::digest(&body).into();
        Ok(([self.signature.as_slice(), &VERSION.to_le_bytes(), &checksum, &body].concat(), checksum))
    }

    pub fn open<T: Serialize + DeserializeOwned>(&self, bytes: &[u8]) -> Result<(T, Checksum), FrameError> {
        let rest = bytes.strip_prefix(self.signature).ok_or(FrameError::Foreign)?;
        let (version, rest) = rest.split_first_chunk().ok_or(FrameError::Damaged)?;
        let version = u32::from_le_bytes(*version);
        if version > VERSION {
            return Err(FrameError::Newer(version));
        }
        let (checksum, body) = rest.split_first_chunk().ok_or(FrameError::Damaged)?;
        if version == 0 || Sha256::digest(body).as_slice() != checksum {
            return Err(FrameError::Damaged);
        }
        Ok((super::decode(version, body, self.upgrade).map_err(FrameError::Unreadable)?, *checksum))
    }
}
