//! Which files a run has read, so that a later start reads only the others.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::Read;
use std::path::Path;
use std::time::UNIX_EPOCH;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use undrift_connectors::files::lake::delta::{DeltaFile, StoredDeltaFile};
use undrift_connectors::files::listing::ListedFile;
use undrift_core::error::{Error, Result};
use undrift_formats::context::IoContext;
use undrift_formats::digest;

const HEAD_BYTES: u64 = 1 << 16;

#[derive(Clone, Serialize, Deserialize)]
pub struct FileEntry {
    /// Its whole path, or the name of a pipe or a topic.
    pub(super) path: String,
    bytes: u64,
    /// In nanoseconds since 1970. While this and the size stand, the file is not read again.
    modified: Option<u128>,
    digest: u64,
    /// A header alone is the beginning of every later file.
    has_lines: bool,
    /// An object's. While this and the size stand, it is not fetched again.
    #[serde(default)]
    etag: Option<String>,
    /// Of a file that was read as part of a Delta table. Such a file never changes.
    #[serde(default)]
    pub(super) receipt: Option<StoredDeltaFile>,
}

pub type ListedFiles = Vec<(FileEntry, ListedFile)>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Inventory {
    /// As the user named them.
    inputs: Vec<String>,
    pub done: Vec<FileEntry>,
    /// Those that are being read, as one ordered log.
    pub current: Vec<FileEntry>,
}

fn whole_path(path: &Path) -> String {
    path.canonicalize().or_else(|_| std::path::absolute(path)).unwrap_or_else(|_| path.to_owned()).display().to_string()
}

fn has_lines(path: &Path) -> std::io::Result<bool> {
    let mut head = Vec::new();
    std::fs::File::open(path)?.take(HEAD_BYTES).read_to_end(&mut head)?;
    Ok(head.len() as u64 == HEAD_BYTES || head.trim_ascii().contains(&b'\n'))
}

/// The first of the new files that begins with all of a known one, as a log does that grew and was then rotated.
fn first_grown<'a>(gained: &'a ListedFiles, known: &HashMap<&str, &FileEntry>) -> Result<Option<&'a ListedFile>> {
    let wholes = BTreeSet::from_iter(known.values().filter(|old| old.has_lines).map(|old| (old.bytes, old.digest)));
    for (entry, file) in gained {
        let shorter = Vec::from_iter(wholes.range(..(entry.bytes, 0)));
        let found = digest::of_beginnings(&file.path, shorter.iter().map(|old| old.0))
            .map_err(|cause| Error::reading(&file.path, cause))?;
        if shorter.iter().zip(found).any(|(old, digest)| old.1 == digest) {
            return Ok(Some(file));
        }
    }
    Ok(None)
}

impl FileEntry {
    fn of(file: &mut ListedFile, known: &HashMap<&str, &Self>) -> Result<Self> {
        let is_on_disk = file.spooled.is_none() && file.context.object.is_none();
        let path = if is_on_disk { whole_path(&file.path) } else { file.name.clone() };
        let etag = file.context.object.as_ref().and_then(|object| object.etag.clone());
        let old = known.get(path.as_str()).copied();
        if let (Some(object), Some(old)) = (&file.context.object, old) {
            let is_same = etag.is_some() && old.etag == etag || file.context.member.is_some();
            if is_same && old.bytes == object.bytes {
                return Ok(old.clone());
            }
        }
        file.fetch()?;
        let unreadable = |cause| Error::reading(&file.path, cause);
        let facts = file.path.metadata().map_err(unreadable)?;
        let bytes = facts.len();
        let modified = if is_on_disk { facts.modified().ok() } else { None };
        let modified = modified.and_then(|time| Some(time.duration_since(UNIX_EPOCH).ok()?.as_nanos()));
        let same = old.filter(|old| modified.is_some() && (old.bytes, old.modified) == (bytes, modified));
        let digest = same.map_or_else(|| digest::of_file(&file.path), |old| Ok(old.digest)).map_err(unreadable)?;
        let has_lines = same.map_or_else(|| has_lines(&file.path), |old| Ok(old.has_lines)).map_err(unreadable)?;
        let receipt = file.context.member.as_ref().map(DeltaFile::receipt);
        Ok(Self { path, bytes, modified, digest, has_lines, etag, receipt })
    }

    /// Folders such as `device=7` give equal files different rows, and so does any name if `paths_matter`.
    fn rows(&self, paths_matter: bool) -> (u64, Vec<&str>) {
        let parts = self.path.rsplit(std::path::is_separator).skip(usize::from(!paths_matter));
        (self.digest, parts.filter(|folder| paths_matter || folder.contains('=')).collect())
    }
}

impl Inventory {
    pub fn is_empty(&self) -> bool {
        self.done.is_empty() && self.current.is_empty()
    }

    /// Sorts the input's files into those that were being read, in their order, and the new ones.
    pub fn sort(
        &mut self,
        files: Vec<ListedFile>,
        IoContext { input, progress, .. }: &IoContext,
    ) -> Result<[ListedFiles; 2]> {
        let (inputs, paths_matter) =
            (&input.paths, input.path_pattern.as_ref().is_some_and(|pattern| !pattern.is_empty()));
        let known: HashMap<&str, &FileEntry> =
            self.done.iter().chain(&self.current).map(|entry| (entry.path.as_str(), entry)).collect();
        let files = super::delta::follow(self, files)?.into_par_iter();
        let listed: ListedFiles =
            files.map(|mut file| Ok((FileEntry::of(&mut file, &known)?, file))).collect::<Result<_>>()?;
        let in_place = |entry: &FileEntry| known.get(entry.path.as_str()).is_some_and(|old| old.digest == entry.digest);
        let staying: HashSet<&str> =
            listed.iter().filter(|(entry, _)| in_place(entry)).map(|(entry, _)| entry.path.as_str()).collect();
        let mut away: HashMap<u64, &FileEntry> =
            known.values().filter(|old| !staying.contains(old.path.as_str())).map(|old| (old.digest, *old)).collect();
        let (mut found, mut gained, mut moved) = (HashMap::new(), ListedFiles::new(), Vec::new());
        let read: HashSet<_> = known.values().map(|old| old.rows(paths_matter)).collect();
        let members: HashMap<_, &FileEntry> =
            known.values().filter_map(|old| Some((old.receipt.as_ref()?.key(), *old))).collect();
        for (entry, file) in listed {
            let earlier = match &entry.receipt {
                _ if in_place(&entry) => known.get(entry.path.as_str()).copied(),
                // A table's log tells its files apart, even where they are equal.
                Some(receipt) if !members.is_empty() => members.get(&receipt.key()).copied(),
                _ => away.remove(&entry.digest),
            };
            match earlier {
                Some(old) => {
                    moved.extend((old.path != entry.path).then(|| file.name.clone()));
                    // Its receipt says how far the table had got when it was read, and not how far it is now.
                    found.insert(old.path.clone(), (FileEntry { receipt: old.receipt.clone(), ..entry }, file));
                }
                None if entry.receipt.is_none() && read.contains(&entry.rows(paths_matter)) => moved.push(file.name),
                None => gained.push((entry, file)),
            }
        }
        // A name may be used again once its file has been moved on, as when logs are rotated.
        let has_changed =
            |entry: &FileEntry| known.contains_key(entry.path.as_str()) && !found.contains_key(&entry.path);
        let changed = gained.iter().find(|(entry, _)| has_changed(entry)).map(|(_, file)| (file, "changed"));
        if let Some((file, how)) = first_grown(&gained, &known)?.map(|file| (file, "grown")).or(changed) {
            return Err(Error::failure(format!(
                "{} has {how} since these results were made from it, under this name or another. Put only the new rows in a file of a new name; or start again with --overwrite.",
                file.name
            )));
        }
        let inputs = Vec::from_iter(inputs.iter().map(|input| whole_path(Path::new(input))));
        if !known.is_empty() && found.is_empty() && !inputs.iter().any(|input| self.inputs.contains(input)) {
            return Err(Error::failure(
                "the folder holds the results of another input. To add to them, name the earlier input as well; or choose another --out, or replace them with --overwrite.",
            ));
        }
        if !moved.is_empty() {
            progress.note(&format!(
                "Read before under another name, and not read again: {}.",
                undrift_core::text::listed(&moved)
            ));
        }
        let lost = |old: &FileEntry| {
            Error::failure(format!(
                "the unfinished run was reading {}, which the input no longer has. Put it back, or start again with --overwrite.",
                old.path
            ))
        };
        let current =
            self.current.iter().map(|old| found.remove(&old.path).ok_or_else(|| lost(old))).collect::<Result<_>>()?;
        self.done.iter_mut().for_each(|old| found.remove(&old.path).into_iter().for_each(|(entry, _)| *old = entry));
        self.inputs = inputs;
        Ok([current, gained])
    }
}
