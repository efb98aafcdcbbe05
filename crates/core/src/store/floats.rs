//! For `#[serde(with)]`: many numbers as one string of little-endian doubles. CBOR takes several times
//! as long over them one by one.

use std::collections::VecDeque;

use serde::{Deserialize, Deserializer, Serializer};

pub fn serialize<To: Serializer>(values: &VecDeque<f64>, serializer: To) -> Result<To::Ok, To::Error> {
    serializer.serialize_bytes(Vec::from_iter(values.iter().map(|value| value.to_le_bytes())).as_flattened())
}

pub fn deserialize<'de, From: Deserializer<'de>>(deserializer: From) -> Result<VecDeque<f64>, From::Error> {
    let bytes = serde_bytes::ByteBuf::deserialize(deserializer)?;
    Ok(bytes.as_chunks().0.iter().copied().map(f64::from_le_bytes).collect())
}
