//! The estimator's working state, as it lies in memory. Postcard has no field names, which makes a cache
//! small and quick, and readable only by the code that wrote it. So whatever holds caches also records
//! the [`FINGERPRINT`], and under any other they are dropped.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::DecodeError;
use crate::error::Error;

/// A hash of the estimator's code, from `build.rs`.
pub const FINGERPRINT: &str = env!("UNDRIFT_FINGERPRINT");

#[derive(Default, Serialize, Deserialize)]
pub struct Cache(#[serde(with = "serde_bytes")] Vec<u8>);

impl Cache {
    pub fn new(state: &impl Serialize) -> Result<Self, Error> {
        postcard::to_stdvec(state).map(Self).map_err(|cause| Error::from_panic(&cause.to_string()))
    }

    /// Only for a cache that was written under this [`FINGERPRINT`].
    pub fn open<T: DeserializeOwned>(&self) -> Result<T, DecodeError> {
        Ok(postcard::from_bytes(&self.0)?)
    }
}
