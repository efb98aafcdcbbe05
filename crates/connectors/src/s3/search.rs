//! The objects that an `s3://` address stands for. Rights are often given for one prefix, or for reading
//! alone, so a request that is denied is an error only if no other finds anything.

use std::sync::Arc;

use super::{Bucket, Object, S3Error, S3Result, SCHEME};
use undrift_core::error::{Error, Result};

const WILD: [char; 3] = ['*', '?', '['];

/// An object that the address names, or all that lie in a folder that it names.
pub enum Match {
    Object(Object),
    /// Its prefix, which is empty or ends in `/`.
    Folder(Arc<Bucket>, String, Vec<Object>),
}

/// Consoles and Hadoop show an empty folder by an empty object: `NAME/`, `NAME_$folder$`, or `NAME` itself.
fn without_markers(mut objects: Vec<Object>) -> Vec<Object> {
    let keys = Vec::from_iter(objects.iter().map(|object| object.key.clone()));
    let has_contents = |folder: String| {
        keys.get(keys.partition_point(|key| *key < folder)).is_some_and(|key| key.starts_with(&folder))
    };
    objects.retain(|Object { key, bytes, .. }| {
        !(key.ends_with('/') || key.ends_with("_$folder$") || *bytes == 0 && has_contents(format!("{key}/")))
    });
    objects
}

/// `None` if the key does not exist or access is denied. The first denial is kept in `denial`.
fn allowed<T>(outcome: S3Result<T>, denial: &mut Option<S3Error>) -> S3Result<Option<T>> {
    match outcome {
        Ok(found) => Ok(Some(found)),
        Err(S3Error::NoSuchKey) => Ok(None),
        Err(denied @ S3Error::Denied(_)) => {
            denial.get_or_insert(denied);
            Ok(None)
        }
        Err(other) => Err(other),
    }
}

fn matching(bucket: &Arc<Bucket>, pattern: &glob::Pattern, objects: Vec<Object>) -> Vec<Match> {
    let options = glob::MatchOptions {
        require_literal_separator: true,
        require_literal_leading_dot: true,
        ..glob::MatchOptions::new()
    };
    let mut found = Vec::new();
    for object in objects {
        let mut ends = object.key.match_indices('/').map(|(end, _)| end);
        match ends.find(|&end| pattern.matches_with(&object.key[..end], options)) {
            Some(end) => match found.last_mut() {
                Some(Match::Folder(_, prefix, inner)) if **prefix == object.key[..=end] => inner.push(object),
                _ => found.push(Match::Folder(bucket.clone(), object.key[..=end].to_owned(), vec![object])),
            },
            None if pattern.matches_with(&object.key, options) => found.push(Match::Object(object)),
            None => {}
        }
    }
    found
}

/// Tries the key as a folder, then as an object, and only then as a glob, as for a path on a disk.
fn search(bucket: &Arc<Bucket>, key: &str) -> S3Result<Vec<Match>> {
    let is_folder = key.is_empty() || key.ends_with('/');
    let prefix = if is_folder { key.to_owned() } else { format!("{key}/") };
    let mut denial = None;
    let listed = allowed(bucket.list(&prefix), &mut denial)?;
    if let Some(objects) = listed.filter(|objects| !objects.is_empty()) {
        return Ok(vec![Match::Folder(bucket.clone(), prefix, without_markers(objects))]);
    }
    if !is_folder && let Some(object) = allowed(bucket.object(key), &mut denial)? {
        return Ok(vec![Match::Object(object)]);
    }
    match (key.find(WILD), glob::Pattern::new(key.trim_end_matches('/'))) {
        (Some(wild), Ok(pattern)) => Ok(matching(bucket, &pattern, without_markers(bucket.list(&key[..wild])?))),
        _ => denial.map_or(Ok(Vec::new()), Err),
    }
}

pub fn find(address: &str) -> Result<Vec<Match>> {
    let rest = address.strip_prefix(SCHEME).unwrap_or(address);
    let (name, key) = rest.split_once('/').unwrap_or((rest, ""));
    if name.is_empty() {
        return Err(Error::usage(format!("{address} names no bucket. Write it as s3://BUCKET/KEY.")));
    }
    search(&Bucket::connect(name)?, key).map_err(|error| error.at(address))
}
