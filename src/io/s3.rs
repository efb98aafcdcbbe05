//! Objects in S3 or a store like it. The usual `AWS_*` variables say where it is, and who asks.

use std::io::Write;
use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, RetryConfig};
use tokio::runtime::Runtime;

use crate::error::{Error, Result};

pub const SCHEME: &str = "s3://";
/// Each request fetches so much, which is held in memory.
const PIECE_BYTES: u64 = 16 << 20;
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Bucket {
    name: String,
    /// An object, a folder or a glob.
    key: String,
    store: AmazonS3,
    runtime: Runtime,
}

fn trouble(address: &str, cause: impl std::fmt::Display) -> Error {
    Error::failure(format!(
        "cannot read {address}: {}. Check the address, and AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT; plain HTTP needs AWS_ALLOW_HTTP=true, and a public bucket AWS_SKIP_SIGNATURE=true.",
        cause.to_string().lines().next().unwrap_or("")
    ))
}

impl Bucket {
    pub fn connect(address: &str) -> Result<Self> {
        let rest = address.strip_prefix(SCHEME).unwrap_or(address);
        let (name, key) = rest.split_once('/').unwrap_or((rest, ""));
        if name.is_empty() {
            return Err(Error::usage(format!("{address} names no bucket. Write it as s3://BUCKET/KEY.")));
        }
        let retry = RetryConfig { max_retries: 4, retry_timeout: PATIENCE, ..RetryConfig::default() };
        let store = AmazonS3Builder::from_env().with_bucket_name(name).with_retry(retry).build();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        Ok(Self {
            name: name.to_owned(),
            key: key.trim_end_matches('/').to_owned(),
            store: store.map_err(|cause| trouble(address, cause))?,
            runtime: runtime.map_err(|cause| trouble(address, cause))?,
        })
    }

    pub fn address(&self, key: impl std::fmt::Display) -> String {
        format!("{SCHEME}{}/{key}", self.name)
    }

    /// In order of their keys, each with whether it was named and not just found in a folder.
    pub fn list(&self) -> Result<Vec<(ObjectMeta, bool)>> {
        let failed = |cause: &dyn std::fmt::Display| trouble(&self.address(&self.key), cause);
        let wild = self.key.find(['*', '?', '[']);
        let fixed = wild.map_or(&self.key[..], |at| self.key[..at].rsplit_once('/').map_or("", |(folder, _)| folder));
        let root = Path::parse(fixed).map_err(|cause| failed(&cause))?;
        if wild.is_none() && !fixed.is_empty() {
            match self.runtime.block_on(self.store.head(&root)) {
                Ok(object) if object.size > 0 => return Ok(vec![(object, true)]),
                Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                Err(cause) => return Err(failed(&cause)),
            }
        }
        let pattern = wild.map(|_| glob::Pattern::new(&self.key)).transpose().map_err(|cause| failed(&cause))?;
        let options = glob::MatchOptions { require_literal_separator: true, ..glob::MatchOptions::new() };
        let matches = |key: &Path| pattern.as_ref().is_some_and(|pattern| pattern.matches_with(key.as_ref(), options));
        let is_shown = |key: &Path| !key.filename().is_some_and(|name| name.starts_with(['.', '_']));
        let (mut found, mut folders) = (Vec::new(), vec![(root, pattern.is_none())]);
        while let Some((folder, is_wanted)) = folders.pop() {
            let listed = self.runtime.block_on(self.store.list_with_delimiter(Some(&folder)));
            let listed = listed.map_err(|cause| failed(&cause))?;
            let inner = listed.common_prefixes.into_iter().filter(|inner| is_shown(inner) && *inner != folder);
            folders.extend(inner.map(|inner| (inner.clone(), is_wanted || matches(&inner))));
            let objects = listed.objects.into_iter().map(|object| (matches(&object.location), object));
            let objects = objects.filter(|(is_named, object)| *is_named || is_wanted && is_shown(&object.location));
            found.extend(objects.map(|(is_named, object)| (object, is_named)));
        }
        found.sort_by(|a, b| a.0.location.cmp(&b.0.location));
        Ok(found)
    }

    /// Fails if the object is replaced meanwhile.
    pub fn copy(&self, object: &ObjectMeta, into: &mut impl Write) -> Result<()> {
        for from in (0..object.size).step_by(PIECE_BYTES as usize) {
            let range = Some((from..object.size.min(from + PIECE_BYTES)).into());
            let options = GetOptions { range, if_match: object.e_tag.clone(), ..GetOptions::default() };
            let piece =
                self.runtime.block_on(async { self.store.get_opts(&object.location, options).await?.bytes().await });
            let piece = piece.map_err(|cause| trouble(&self.address(&object.location), cause))?;
            into.write_all(&piece).map_err(|cause| Error::writing(&std::env::temp_dir(), cause))?;
        }
        Ok(())
    }
}
