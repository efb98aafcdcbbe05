//! The folder of a table, on a disk or in a bucket, and the format that its contents show.

use std::fs::File;
use std::io::Seek;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::s3::{Bucket, Object, S3Error};
use undrift_core::error::{Error, Result};
use undrift_formats::read::local::no_room;

pub const DELTA_LOG: &str = "_delta_log";
const HUDI_RECORD: &str = ".hoodie";
const ICEBERG_RECORD: &str = "metadata";

/// A folder on a disk or in a bucket.
#[derive(Clone)]
pub enum TableRoot {
    Disk(PathBuf),
    /// The prefix is empty or ends in `/`.
    Bucket(Arc<Bucket>, String),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum TableFormat {
    /// A Delta table may have the others' records too, as copies of its own.
    Delta,
    Iceberg,
    Hudi,
}

pub enum FileLocation {
    Disk(PathBuf),
    Object(Object),
}

impl FileLocation {
    pub fn name(&self) -> String {
        match self {
            Self::Disk(path) => path.display().to_string(),
            Self::Object(object) => object.address(),
        }
    }

    /// An object is first copied to a temporary file.
    pub fn open(&self) -> Result<File> {
        match self {
            Self::Disk(path) => File::open(path).map_err(|cause| Error::reading(path, cause)),
            Self::Object(object) => {
                let mut copy = tempfile::tempfile().map_err(no_room)?;
                object.copy(&mut copy).map_err(|error| error.at(&object.address()))?;
                copy.rewind().map_err(no_room)?;
                Ok(copy)
            }
        }
    }
}

impl TableFormat {
    /// What a file at this path within a folder makes of the folder.
    pub fn shown_by(path: &str) -> Option<Self> {
        match path.split_once('/')? {
            (DELTA_LOG, name) if name.starts_with(|first: char| first.is_ascii_digit()) => Some(Self::Delta),
            (HUDI_RECORD, "hoodie.properties") => Some(Self::Hudi),
            (ICEBERG_RECORD, name) if name.trim_end_matches(".gz").ends_with(".metadata.json") => Some(Self::Iceberg),
            _ => None,
        }
    }

    /// Fails for every format but Delta.
    pub fn check_readable(self, root: &TableRoot) -> Result<()> {
        let name = match self {
            Self::Delta => return Ok(()),
            Self::Iceberg => "an Iceberg",
            Self::Hudi => "a Hudi",
        };
        Err(Error::failure(format!(
            "{} is {name} table, which undrift does not read: its files may hold rows twice, or rows that were deleted. Export the table to Parquet or Delta.",
            root.name()
        )))
    }
}

impl TableRoot {
    pub fn name(&self) -> String {
        match self {
            Self::Disk(path) => path.display().to_string(),
            Self::Bucket(bucket, prefix) => bucket.address(prefix.trim_end_matches('/')),
        }
    }

    /// What its files' whole paths begin with.
    pub fn whole_prefix(&self) -> String {
        match self {
            Self::Disk(path) => path.canonicalize().unwrap_or_else(|_| path.clone()).join("").display().to_string(),
            Self::Bucket(bucket, prefix) => bucket.address(prefix),
        }
    }

    /// The folder that holds this one, and this one's name.
    pub fn split(&self) -> Option<(Self, String)> {
        match self {
            Self::Disk(path) => {
                let path = if path.file_name().is_some() { path.clone() } else { path.canonicalize().ok()? };
                Some((Self::holding(&path), path.file_name()?.to_string_lossy().into_owned()))
            }
            Self::Bucket(bucket, prefix) => Some(Self::holding_key(bucket, prefix.strip_suffix('/')?)),
        }
    }

    /// The folder that holds this key, and the key's last part.
    pub fn holding_key(bucket: &Arc<Bucket>, key: &str) -> (Self, String) {
        let (prefix, name) = key.split_at(key.rfind('/').map_or(0, |slash| slash + 1));
        (Self::Bucket(bucket.clone(), prefix.to_owned()), name.to_owned())
    }

    pub fn holding(path: &Path) -> Self {
        Self::Disk(path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new(".")).to_owned())
    }

    pub fn file(&self, path: &str, bytes: u64) -> FileLocation {
        match self {
            Self::Disk(root) => FileLocation::Disk(root.join(path)),
            Self::Bucket(bucket, prefix) => {
                FileLocation::Object(Object { bucket: bucket.clone(), key: prefix.clone() + path, bytes, etag: None })
            }
        }
    }

    /// The names and sizes of what a folder within this one holds. A store that denies it is taken to have none.
    pub fn entries(&self, folder: &str) -> Result<Vec<(String, u64)>> {
        match self {
            Self::Disk(root) if !root.join(folder).is_dir() => Ok(Vec::new()),
            Self::Disk(root) => {
                let path = root.join(folder);
                let described = |entry: std::io::Result<std::fs::DirEntry>| {
                    let entry = entry?;
                    Ok((entry.file_name().to_string_lossy().into_owned(), entry.metadata().map_or(0, |it| it.len())))
                };
                let entries = std::fs::read_dir(&path).and_then(|entries| entries.map(described).collect());
                entries.map_err(|cause| Error::reading(&path, cause))
            }
            Self::Bucket(bucket, prefix) => {
                let prefix = format!("{prefix}{folder}/");
                let described = |object: Object| Some((object.key.strip_prefix(&prefix)?.to_owned(), object.bytes));
                match bucket.list(&prefix) {
                    Ok(objects) => Ok(objects.into_iter().filter_map(described).collect()),
                    Err(S3Error::Denied(_)) => Ok(Vec::new()),
                    Err(error) => Err(error.at(&bucket.address(&prefix))),
                }
            }
        }
    }

    /// The kind of table that this folder is the root of.
    pub fn kind(&self) -> Result<Option<TableFormat>> {
        for folder in [DELTA_LOG, ICEBERG_RECORD, HUDI_RECORD] {
            // Only a Delta log must be readable: any folder above an input may have one called `metadata`.
            let entries =
                self.entries(folder).or_else(|error| if folder == DELTA_LOG { Err(error) } else { Ok(Vec::new()) })?;
            if let Some(kind) = entries.iter().find_map(|(name, _)| TableFormat::shown_by(&format!("{folder}/{name}")))
            {
                return Ok(Some(kind));
            }
        }
        Ok(None)
    }
}
