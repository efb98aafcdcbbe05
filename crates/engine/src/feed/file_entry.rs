//! What a checkpoint stores about one input file, by which a later start recognises it.

use std::collections::HashMap;
use std::io::Read;
use std::path::Path;
use std::time::UNIX_EPOCH;

use serde::{Deserialize, Serialize};

use undrift_connectors::files::lake::delta::{DeltaFile, StoredDeltaFile};
use undrift_connectors::files::listing::ListedFile;
use undrift_core::error::{Error, Result};
use undrift_formats::digest;
use undrift_formats::read::InputTable;

const HEAD_BYTES: u64 = 1 << 16;

#[derive(Clone, Serialize, Deserialize)]
pub struct FileEntry {
    /// Its whole path, or the name of a pipe or a topic.
    pub(super) path: String,
    pub(super) bytes: u64,
    /// In nanoseconds since 1970. While this and the size stand, the file is not read again.
    pub(super) modified: Option<u128>,
    /// A first run has no entries to compare with, so it leaves this to [`FileEntry::complete`].
    pub(crate) digest: Option<u64>,
    /// Whether it has more than one line. A file of only a header is a prefix of every later file, and proves no
    /// growth.
    pub(super) has_lines: bool,
    /// An object's ETag. While this and the size are unchanged, the object is not fetched again.
    #[serde(default)]
    pub(super) etag: Option<String>,
    /// Set if the file was read as part of a Delta table. Such a file never changes.
    #[serde(default, rename = "receipt")]
    pub(super) stored: Option<StoredDeltaFile>,
}

pub fn whole_path(path: &Path) -> String {
    path.canonicalize().or_else(|_| std::path::absolute(path)).unwrap_or_else(|_| path.to_owned()).display().to_string()
}

fn has_lines(path: &Path) -> std::io::Result<bool> {
    let mut head = Vec::new();
    std::fs::File::open(path)?.take(HEAD_BYTES).read_to_end(&mut head)?;
    Ok(head.len() as u64 == HEAD_BYTES || head.trim_ascii().contains(&b'\n'))
}

impl FileEntry {
    pub(super) fn of(file: &mut ListedFile, known: &HashMap<&str, &Self>) -> Result<Self> {
        let is_on_disk = file.spooled.is_none() && file.object.is_none();
        let path = if is_on_disk { whole_path(&file.path) } else { file.name.clone() };
        let etag = file.object.as_ref().and_then(|object| object.etag.clone());
        let old = known.get(path.as_str()).copied();
        if let (Some(object), Some(old)) = (&file.object, old) {
            let is_same = etag.is_some() && old.etag == etag || file.member.is_some();
            if is_same && old.bytes == object.bytes {
                return Ok(old.clone());
            }
        }
        file.fetch()?;
        let unreadable = |cause| Error::reading(&file.path, cause);
        let metadata = file.path.metadata().map_err(unreadable)?;
        let bytes = metadata.len();
        let modified = if is_on_disk { metadata.modified().ok() } else { None };
        let modified = modified.and_then(|time| Some(time.duration_since(UNIX_EPOCH).ok()?.as_nanos()));
        let same = old.filter(|old| modified.is_some() && (old.bytes, old.modified) == (bytes, modified));
        let digest = match same {
            Some(old) => old.digest,
            None if known.is_empty() => None,
            None => Some(digest::of_file(&file.path).map_err(unreadable)?),
        };
        let has_lines = same.map_or_else(|| has_lines(&file.path), |old| Ok(old.has_lines)).map_err(unreadable)?;
        let stored = file.member.as_ref().map(DeltaFile::stored);
        Ok(Self { path, bytes, modified, digest, has_lines, etag, stored })
    }

    /// Fills in a digest that is lacking, once the file has been opened. The scan of plain text has found it already,
    /// unless the file has grown since its size was noted.
    pub fn complete(&mut self, table: &InputTable) -> Result<()> {
        if self.digest.is_none() {
            let path = &table.file.path;
            let unreadable = |cause| Error::reading(path, cause);
            self.digest = match table.digest() {
                Some(digest) if path.metadata().map_err(unreadable)?.len() == self.bytes => Some(digest),
                _ => Some(digest::of_beginnings(path, [self.bytes]).map_err(unreadable)?[0]),
            };
        }
        Ok(())
    }

    /// A key that is equal for files with the same rows. Folders such as `device=7` give equal files different rows,
    /// and so does any part of the path if `paths_matter`.
    pub(super) fn rows(&self, paths_matter: bool) -> (Option<u64>, Vec<&str>) {
        let parts = self.path.rsplit(std::path::is_separator).skip(usize::from(!paths_matter));
        (self.digest, parts.filter(|folder| paths_matter || folder.contains('=')).collect())
    }
}
