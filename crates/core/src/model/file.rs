//! The model's file, which is [framed](crate::store::sealed) with a signature and a checksum.

use std::borrow::Cow;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::contents::ModelContents;
use super::features::{self, FeatureConstants};
use crate::error::{Error, Result};
use crate::store::sealed::{FrameError, Framing};
use crate::store::{VERSION, version1};
use crate::text::hex;

const FRAMING: Framing = Framing { signature: b"UNDRIFT\0", upgrade: version1::model };
/// The model's hash is this many bytes of the checksum.
const HASH_BYTES: usize = 8;

/// Fails if saving a model there would replace a file of another kind.
pub fn check_replaceable(path: &Path) -> Result<()> {
    crate::files::check_replaceable(path, FRAMING.signature, "model")
}

#[derive(Serialize, Deserialize)]
struct StoredModel<'a> {
    features: FeatureConstants,
    contents: Cow<'a, ModelContents>,
}

/// A model's bytes. Copies are made of these, since encoding an older model anew would change its hash.
#[derive(Default)]
pub struct ModelBytes {
    pub bytes: Vec<u8>,
    pub hash: String,
}

pub fn encode(contents: &ModelContents) -> Result<ModelBytes> {
    let stored = StoredModel { features: features::compiled(), contents: Cow::Borrowed(contents) };
    FRAMING.close(&stored).map(|(bytes, checksum)| ModelBytes { bytes, hash: hex(&checksum[..HASH_BYTES]) })
}

/// `name` is what error messages call the model.
pub fn decode(bytes: Vec<u8>, name: &str) -> Result<(ModelContents, ModelBytes)> {
    let why = |error: FrameError| match error {
        FrameError::Foreign => {
            "is not an undrift model, or is damaged. Give the file that `undrift train --model` wrote.".to_owned()
        }
        FrameError::Damaged => "is damaged or cut short. Copy it again, or run `undrift train` again.".to_owned(),
        FrameError::Newer(version) => format!(
            "has format version {version}, and this undrift reads up to {VERSION}. It is from a newer release: upgrade undrift, or train again with this one."
        ),
        FrameError::Unreadable(cause) => {
            format!("is damaged, or from a newer release: {cause}. Upgrade undrift, or train again with this one.")
        }
    };
    let (stored, checksum): (StoredModel<'_>, _) =
        FRAMING.open(&bytes).map_err(|error| Error::failure(format!("{name} {}", why(error))))?;
    if let Some(mismatch) = features::mismatch(&stored.features) {
        return Err(Error::failure(format!(
            "{name} was trained on other features than this undrift computes: {mismatch}. Run `undrift train` again."
        )));
    }
    let contents = &stored.contents;
    if let Some(place) = contents.observation.norms.sigma.iter().position(|sigma| sigma.is_infinite()) {
        let column = contents.roles.values().nth(place).map_or("", String::as_str);
        return Err(Error::failure(format!(
            "{name} was trained on values of `{column}` that were too large to compute with. Run `undrift train` again."
        )));
    }
    Ok((stored.contents.into_owned(), ModelBytes { bytes, hash: hex(&checksum[..HASH_BYTES]) }))
}

pub fn read(path: &Path) -> Result<(ModelContents, ModelBytes)> {
    let name = format!("the model {}", path.display());
    let unreadable = |cause| {
        Error::failure(format!("{name} cannot be read: {cause}. Give the file that `undrift train --model` wrote."))
    };
    let mut file = std::fs::File::open(path).map_err(unreadable)?;
    let mut bytes = Vec::new();
    // A log that was given by mistake may be vast.
    file.by_ref().take(FRAMING.signature.len() as u64).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes == FRAMING.signature {
        file.read_to_end(&mut bytes).map_err(unreadable)?;
    }
    decode(bytes, &name)
}
