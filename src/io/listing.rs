//! Turns the inputs that the user named into a list of files.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempPath;

use super::message::layout::Layout;
use crate::error::{Error, Result};
use crate::text::listed;

/// What is read from a folder. A file that is named by itself may end in anything.
const ENDINGS: [&str; 9] = ["parquet", "pq", "arrow", "arrows", "ipc", "feather", "csv", "tsv", "parq"];

pub struct InputFile {
    pub path: PathBuf,
    /// What messages and the `rejected` table call it.
    pub name: String,
    /// Holds standard input or a pipe, since every input is read more than once.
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
            for path in expand(input)? {
                listing.add(&path)?;
            }
            if listing.reached == before {
                let others = if listing.ignored.is_empty() {
                    String::new()
                } else {
                    format!(" It holds {}.", listed(&listing.ignored))
                };
                return Err(Error::failure(format!(
                    "{input} holds no Parquet, Arrow IPC or CSV file.{others} Name the files, or a folder that has some."
                )));
            }
        }
        Ok(listing)
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        let name = path.display().to_string();
        if name == "-" {
            return self.spool("standard input".into(), &mut std::io::stdin().lock());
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
            return self.spool(name, &mut fs::File::open(path).map_err(unreadable)?);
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
        for entry in entries
            .iter()
            .filter(|entry| !entry.file_name().is_some_and(|name| name.to_string_lossy().starts_with(['.', '_'])))
        {
            let ending = entry.extension().unwrap_or_default().to_string_lossy().to_lowercase();
            let is_blank = ending.ends_with("sv") && entry.metadata().is_ok_and(|facts| facts.len() == 0);
            if entry.is_dir() || ENDINGS.contains(&ending.as_str()) && !is_blank {
                self.add(entry)?;
            } else {
                self.ignored.push(entry.display().to_string());
            }
        }
        Ok(())
    }

    fn spool(&mut self, name: String, from: &mut dyn std::io::Read) -> Result<()> {
        let unwritable = |cause| Error::writing(&std::env::temp_dir(), cause);
        let mut copy = tempfile::NamedTempFile::new().map_err(unwritable)?;
        self.reached += 1;
        std::io::copy(from, &mut copy).map_err(unwritable)?;
        self.files.push(InputFile {
            path: copy.path().to_owned(),
            name,
            spooled: Some(copy.into_temp_path()),
            layout: None,
        });
        Ok(())
    }
}

fn expand(input: &str) -> Result<Vec<PathBuf>> {
    if Path::new(input).exists() || !input.contains(['*', '?', '[']) && !input.contains("://") {
        return Ok(vec![input.into()]);
    }
    if let Some((scheme, _)) = input.split_once("://") {
        return Err(Error::usage(format!(
            "{scheme}:// is not supported here. Give a file, a folder, a glob, - for standard input, or for logs and anchors kafka://HOST:PORT/TOPIC."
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
