//! Turns the inputs that the user named into a list of files.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use tempfile::{NamedTempFile, TempPath};

use super::message::layout::Layout;
use super::s3::{self, Bucket};
use crate::error::{Error, Result};
use crate::text::listed;

/// What is read from a folder. A file that is named by itself may end in anything.
const BINARY_ENDINGS: [&str; 8] = ["parquet", "pq", "parq", "arrow", "arrows", "ipc", "feather", "xlsx"];
const TEXT_ENDINGS: [&str; 6] = ["csv", "tsv", "psv", "jsonl", "ndjson", "lvm"];
/// Notes and settings end so too, so these are read only from a folder that has none of the others.
const VAGUE_ENDINGS: [&str; 4] = ["json", "txt", "dat", "log"];

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Promise {
    None,
    Vague,
    Table,
}

fn promise(name: &str, bytes: u64) -> Promise {
    let name = name.to_lowercase();
    let ending = name.trim_end_matches(".gz").trim_end_matches(".zst").rsplit('.').next().unwrap_or("");
    match () {
        // Excel's lock on an open workbook.
        () if name
            .rsplit(['/', '\\'])
            .next()
            .is_some_and(|file| file.starts_with("~$") || file.starts_with("readme")) =>
        {
            Promise::None
        }
        () if BINARY_ENDINGS.contains(&ending) || bytes > 0 && TEXT_ENDINGS.contains(&ending) => Promise::Table,
        () if bytes > 0 && VAGUE_ENDINGS.contains(&ending) => Promise::Vague,
        () => Promise::None,
    }
}

/// Which of a folder's files are read.
fn is_read(promises: &[Promise]) -> impl Iterator<Item = bool> {
    let least = if promises.contains(&Promise::Table) { Promise::Table } else { Promise::Vague };
    promises.iter().map(move |promise| *promise >= least)
}

pub struct InputFile {
    pub path: PathBuf,
    /// What messages and the `rejected` table call it.
    pub name: String,
    /// Holds standard input, a pipe or an object, since every input is read more than once.
    pub spooled: Option<TempPath>,
    /// If the file holds a stream's messages.
    pub layout: Option<Layout>,
}

#[derive(Default)]
pub struct Listing {
    pub files: Vec<InputFile>,
    /// Files in folders that were left out for their ending, or as empty text.
    pub ignored: Vec<String>,
    seen: HashSet<PathBuf>,
    /// How many files have been reached, counting repeats.
    reached: usize,
}

impl Listing {
    /// A file that is reached twice is listed once. Nothing inside `output` is found in a folder.
    pub fn new(inputs: &[String], output: Option<&Path>) -> Result<Self> {
        let mut listing = Self::default();
        let output = output.and_then(|folder| folder.canonicalize().ok());
        if let Some(input) =
            inputs.iter().find(|input| output.is_some() && Path::new(input).canonicalize().ok() == output)
        {
            return Err(Error::usage(format!("{input} is both an input and the output folder. Choose another --out.")));
        }
        listing.seen.extend(output);
        for input in inputs {
            let before = listing.reached;
            if input.starts_with(s3::SCHEME) {
                listing.fetch(&Bucket::connect(input)?)?;
            } else {
                expand(input)?.iter().try_for_each(|path| listing.add(path))?;
            }
            if listing.reached == before {
                let others = if listing.ignored.is_empty() {
                    String::new()
                } else {
                    format!(" It holds {}.", listed(&listing.ignored))
                };
                return Err(Error::failure(format!(
                    "{input} holds no file of a kind that undrift reads.{others} Name the files, or a folder that has some."
                )));
            }
        }
        Ok(listing)
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        let name = path.display().to_string();
        if name == "-" {
            return self.spool("standard input".into(), |copy| piped(&mut std::io::stdin().lock(), copy));
        }
        let unreadable = |cause| Error::reading(path, cause);
        let is_topic = name
            .split_once('/')
            .and_then(|(host, _)| host.rsplit_once(':'))
            .is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        if is_topic && !path.exists() {
            return Err(Error::usage(format!("there is no file {name}. For a topic, write kafka://{name}.")));
        }
        let kind = fs::metadata(path).map_err(unreadable)?;
        if !kind.is_file() && !kind.is_dir() {
            return self.spool(name, |copy| piped(&mut fs::File::open(path).map_err(unreadable)?, copy));
        }
        let is_new = self.seen.insert(path.canonicalize().map_err(unreadable)?);
        self.reached += usize::from(kind.is_file() || !is_new && !self.files.is_empty());
        if !is_new {
            return Ok(());
        }
        if kind.is_file() {
            self.files.push(InputFile { path: path.to_owned(), name, spooled: None, layout: None });
            return Ok(());
        }
        let entries = fs::read_dir(path).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut entries: Vec<PathBuf> = entries.map_err(unreadable)?;
        entries.sort();
        entries.retain(|entry| !entry.file_name().is_some_and(|name| name.to_string_lossy().starts_with(['.', '_'])));
        let of_entry =
            |entry: &PathBuf| promise(&entry.to_string_lossy(), entry.metadata().map_or(1, |facts| facts.len()));
        for (entry, is_read) in entries.iter().zip(is_read(&Vec::from_iter(entries.iter().map(of_entry)))) {
            // A results folder's own record is no log, and neither is a note beside folders of logs.
            let is_aside = of_entry(entry) == Promise::Vague && entries.iter().any(|other| other.is_dir());
            if entry.is_dir() || is_read && !is_aside {
                self.add(entry)?;
            } else {
                self.ignored.push(entry.display().to_string());
            }
        }
        Ok(())
    }

    fn fetch(&mut self, bucket: &Bucket) -> Result<()> {
        let objects = bucket.list()?;
        let promises = Vec::from_iter(objects.iter().map(|(object, _)| promise(object.location.as_ref(), object.size)));
        for ((object, is_named), is_read) in objects.iter().zip(is_read(&promises)) {
            let name = bucket.address(&object.location);
            if !is_read && !is_named {
                self.ignored.push(name);
            } else if self.seen.insert(name.clone().into()) {
                self.spool(name, |copy| bucket.copy(object, copy))?;
            } else {
                self.reached += 1;
            }
        }
        Ok(())
    }

    fn spool(&mut self, name: String, fill: impl FnOnce(&mut NamedTempFile) -> Result<()>) -> Result<()> {
        let mut copy = NamedTempFile::new().map_err(|cause| Error::writing(&std::env::temp_dir(), cause))?;
        self.reached += 1;
        fill(&mut copy)?;
        self.files.push(InputFile {
            path: copy.path().to_owned(),
            name,
            spooled: Some(copy.into_temp_path()),
            layout: None,
        });
        Ok(())
    }
}

fn piped(from: &mut impl std::io::Read, copy: &mut NamedTempFile) -> Result<()> {
    std::io::copy(from, copy).map(drop).map_err(|cause| Error::writing(&std::env::temp_dir(), cause))
}

fn expand(input: &str) -> Result<Vec<PathBuf>> {
    if Path::new(input).exists() || !input.contains(['*', '?', '[']) && !input.contains("://") {
        return Ok(vec![input.into()]);
    }
    if let Some((scheme, _)) = input.split_once("://") {
        return Err(Error::usage(format!(
            "{scheme}:// is not supported here. Give a file, a folder, a glob, s3://BUCKET/KEY, - for standard input, or for logs and anchors kafka://HOST:PORT/TOPIC."
        )));
    }
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let found = glob::glob_with(input, options)
        .map_err(|cause| Error::usage(format!("{input} is no file, and no valid glob: {}.", cause.msg)))?;
    let paths = found
        .map(|path| path.map_err(|cause| Error::reading(cause.path(), cause.error())))
        .collect::<Result<Vec<_>>>()?;
    if paths.is_empty() {
        return Err(Error::failure(format!("no file matches {input}. Check the pattern.")));
    }
    Ok(paths)
}
