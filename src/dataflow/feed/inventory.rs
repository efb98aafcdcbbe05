//! Which files a run has read, so that a later start reads only the others.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::Read;
use std::path::Path;
use std::time::UNIX_EPOCH;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::io::connector::Connector;
use crate::io::digest;
use crate::io::listing::InputFile;

const HEAD_BYTES: u64 = 1 << 16;

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    /// Its whole path, or the name of a pipe or a topic.
    path: String,
    bytes: u64,
    /// In nanoseconds since 1970. While this and the size stand, the file is not read again.
    modified: Option<u128>,
    digest: u64,
    /// A header alone is the beginning of every later file.
    has_lines: bool,
}

pub type Listed = Vec<(Entry, InputFile)>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Inventory {
    /// As the user named them.
    inputs: Vec<String>,
    pub done: Vec<Entry>,
    /// Those that are being read, as one ordered log.
    pub current: Vec<Entry>,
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
fn first_grown<'a>(gained: &'a Listed, known: &HashMap<&str, &Entry>) -> Result<Option<&'a InputFile>> {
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

impl Entry {
    fn of(file: &InputFile, known: &HashMap<&str, &Self>) -> Result<Self> {
        let unreadable = |cause| Error::reading(&file.path, cause);
        let (facts, is_spooled) = (file.path.metadata().map_err(unreadable)?, file.spooled.is_some());
        let modified = facts
            .modified()
            .ok()
            .filter(|_| !is_spooled)
            .and_then(|time| Some(time.duration_since(UNIX_EPOCH).ok()?.as_nanos()));
        let (path, bytes) = (if is_spooled { file.name.clone() } else { whole_path(&file.path) }, facts.len());
        let same =
            known.get(path.as_str()).filter(|old| modified.is_some() && (old.bytes, old.modified) == (bytes, modified));
        let digest = same.map_or_else(|| digest::of_file(&file.path), |old| Ok(old.digest)).map_err(unreadable)?;
        let has_lines = same.map_or_else(|| has_lines(&file.path), |old| Ok(old.has_lines)).map_err(unreadable)?;
        Ok(Self { path, bytes, modified, digest, has_lines })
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
        files: Vec<InputFile>,
        Connector { input, progress, .. }: &Connector,
    ) -> Result<[Listed; 2]> {
        let (inputs, paths_matter) =
            (&input.paths, input.path_pattern.as_ref().is_some_and(|pattern| !pattern.is_empty()));
        let known: HashMap<&str, &Entry> =
            self.done.iter().chain(&self.current).map(|entry| (entry.path.as_str(), entry)).collect();
        let listed: Listed =
            files.into_par_iter().map(|file| Ok((Entry::of(&file, &known)?, file))).collect::<Result<_>>()?;
        let in_place = |entry: &Entry| known.get(entry.path.as_str()).is_some_and(|old| old.digest == entry.digest);
        let staying: HashSet<&str> =
            listed.iter().filter(|(entry, _)| in_place(entry)).map(|(entry, _)| entry.path.as_str()).collect();
        let mut away: HashMap<u64, &Entry> =
            known.values().filter(|old| !staying.contains(old.path.as_str())).map(|old| (old.digest, *old)).collect();
        let (mut found, mut gained, mut moved) = (HashMap::new(), Listed::new(), Vec::new());
        let read: HashSet<_> = known.values().map(|old| old.rows(paths_matter)).collect();
        for (entry, file) in listed {
            let earlier =
                if in_place(&entry) { known.get(entry.path.as_str()).copied() } else { away.remove(&entry.digest) };
            match earlier {
                Some(old) => {
                    moved.extend((old.path != entry.path).then(|| file.name.clone()));
                    found.insert(old.path.clone(), (entry, file));
                }
                None if read.contains(&entry.rows(paths_matter)) => moved.push(file.name),
                None => gained.push((entry, file)),
            }
        }
        // A name may be used again once its file has been moved on, as when logs are rotated.
        let has_changed = |entry: &Entry| known.contains_key(entry.path.as_str()) && !found.contains_key(&entry.path);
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
            progress
                .note(&format!("Read before under another name, and not read again: {}.", crate::text::listed(&moved)));
        }
        let lost = |old: &Entry| {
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
