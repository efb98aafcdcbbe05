//! The stored formats: models, checkpoints and saved correctors.
//!
//! What must outlast a release is CBOR with field names. A field that is added needs `#[serde(default)]`, one that
//! is renamed keeps its stored name by `#[serde(rename)]`, and one that is removed goes into the list in
//! `retired.rs`. The estimator's working state is only a [cache], and may change freely.
//! [`version1`] turns the files of the first format into the same named values.

pub mod cache;
pub mod floats;
mod retired;
pub mod sealed;
pub mod version1;

use ciborium::Value;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::Error;

/// The version of the format that is written.
pub const VERSION: u32 = 2;

/// Why some bytes are not the value that they should be.
pub type DecodeError = Box<dyn std::error::Error>;

/// Appends a value to some bytes.
pub fn encode(value: &impl Serialize, bytes: &mut Vec<u8>) -> Result<(), Error> {
    ciborium::into_writer(value, bytes).map_err(|cause| Error::from_panic(&cause.to_string()))
}

/// `upgrade` is the function of [`version1`] for this kind of value.
pub fn decode<T: Serialize + DeserializeOwned>(
    version: u32,
    bytes: &[u8],
    upgrade: impl FnOnce(&[u8]) -> Result<Value, DecodeError>,
) -> Result<T, DecodeError> {
    if version == VERSION {
        return Ok(ciborium::from_reader(bytes)?);
    }
    let stored = upgrade(bytes)?;
    let value = stored.deserialized()?;
    debug_assert_eq!(
        retired::first_unread(&stored, &Value::serialized(&value)?),
        None,
        "a stored field is no longer read. Keep its stored name with serde(rename), or list it in store/retired.rs."
    );
    Ok(value)
}
