//! Which files a run has read, so that a later start reads only the others.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::file_entry::{FileEntry, whole_path};
use undrift_connectors::files::listing::ListedFile;
use undrift_core::error::{Error, Result};
use undrift_formats::context::IoContext;
use undrift_formats::digest;

pub type ListedFiles = Vec<(FileEntry, ListedFile)>;

pub struct UnreadFiles {
    /// Those that were being read, in their order.
    pub current: ListedFiles,
    pub gained: ListedFiles,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Inventory {
    /// The inputs that the user named, as whole paths.
    inputs: Vec<String>,
    pub done: Vec<FileEntry>,
    /// The files that are being read, as one ordered log.
    pub current: Vec<FileEntry>,
}

/// The first of the new files that begins with all of a known one, as a log does that grew and was then rotated.
fn first_grown<'a>(gained: &'a ListedFiles, known: &HashMap<&str, &FileEntry>) -> Result<Option<&'a ListedFile>> {
    let wholes = BTreeSet::from_iter(known.values().filter(|old| old.has_lines).map(|old| (old.bytes, old.digest)));
    for (entry, file) in gained {
        let shorter = Vec::from_iter(wholes.range(..(entry.bytes, None)));
        let found = digest::of_beginnings(&file.path, shorter.iter().map(|old| old.0))
            .map_err(|cause| Error::reading(&file.path, cause))?;
        if shorter.iter().zip(found).any(|(old, digest)| old.1 == Some(digest)) {
            return Ok(Some(file));
        }
    }
    Ok(None)
}

impl Inventory {
    pub fn is_empty(&self) -> bool {
        self.done.is_empty() && self.current.is_empty()
    }

    /// Finds the files that have not been read to their end, and follows those that have been moved.
    pub fn sort(&mut self, files: Vec<ListedFile>, io: &IoContext) -> Result<UnreadFiles> {
        let IoContext { input, progress, .. } = io;
        let paths_matter = input.path_pattern.as_ref().is_some_and(|pattern| !pattern.is_empty());
        let known: HashMap<&str, &FileEntry> =
            self.done.iter().chain(&self.current).map(|entry| (entry.path.as_str(), entry)).collect();
        let files = super::delta::follow(&self.done, &self.current, files)?.into_par_iter();
        let listed: ListedFiles =
            files.map(|mut file| Ok((FileEntry::of(&mut file, &known)?, file))).collect::<Result<_>>()?;
        let in_place = |entry: &FileEntry| known.get(entry.path.as_str()).is_some_and(|old| old.digest == entry.digest);
        let staying: HashSet<&str> =
            listed.iter().filter(|(entry, _)| in_place(entry)).map(|(entry, _)| entry.path.as_str()).collect();
        let mut away: HashMap<_, &FileEntry> =
            known.values().filter(|old| !staying.contains(old.path.as_str())).map(|old| (old.digest, *old)).collect();
        let mut found = HashMap::new();
        let mut gained = ListedFiles::new();
        let mut moved = Vec::new();
        let read: HashSet<_> = known.values().map(|old| old.rows(paths_matter)).collect();
        let members: HashMap<_, &FileEntry> =
            known.values().filter_map(|old| Some((old.stored.as_ref()?.key(), *old))).collect();
        for (entry, file) in listed {
            let earlier = match &entry.stored {
                _ if in_place(&entry) => known.get(entry.path.as_str()).copied(),
                // A table's log tells its files apart, even where they are equal.
                Some(stored) if !members.is_empty() => members.get(&stored.key()).copied(),
                _ => away.remove(&entry.digest),
            };
            match earlier {
                Some(old) => {
                    moved.extend((old.path != entry.path).then(|| file.name.clone()));
                    // The stored version stays, since it says how far the table had got when the file was read.
                    found.insert(old.path.clone(), (FileEntry { stored: old.stored.clone(), ..entry }, file));
                }
                None if entry.stored.is_none() && read.contains(&entry.rows(paths_matter)) => {
                    moved.push(file.local.name)
                }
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
        let inputs = Vec::from_iter(input.paths.iter().map(|input| whole_path(Path::new(input))));
        if !known.is_empty() && found.is_empty() && !inputs.iter().any(|input| self.inputs.contains(input)) {
            return Err(Error::failure(
                "the folder holds the results of another input. To add to them, name the earlier input as well; or choose another --out, or replace them with --overwrite.",
            ));
        }
        if !moved.is_empty() {
            let moved = undrift_core::text::listed(&moved);
            progress.note(&format!("Read before under another name, and not read again: {moved}."));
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
        Ok(UnreadFiles { current, gained })
    }
}
