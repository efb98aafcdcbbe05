//! The output folder. Files are written in a hidden staging folder and then renamed into their
//! tables, so a reader never sees half of one. `run.json` says which run the results are of.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use arrow::array::RecordBatch;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::parquet::ParquetFile;
use super::tables::{Schemas, TABLES, Table};
use crate::error::{Error, Result};

const MANIFEST: &str = "run.json";
const MANIFEST_VERSION: u32 = 1;
const STAGING: &str = ".staging";

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u32,
    identity: Identity,
    /// Null until all results are in place.
    summary: Option<Value>,
    /// The run stopped with an error, so there is nothing to keep or resume.
    failed: bool,
}

/// What decides a run's results.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub model: String,
    pub settings: Value,
    /// `None` for a pipe, which is never the same twice.
    pub inputs: Vec<Option<FileIdentity>>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct FileIdentity {
    path: String,
    bytes: u64,
    modified: Option<std::time::SystemTime>,
}

impl FileIdentity {
    pub fn of(path: &Path) -> Result<Self> {
        let describe = || {
            let facts = fs::metadata(path)?;
            let modified = facts.modified().ok().filter(|time| *time >= std::time::UNIX_EPOCH);
            Ok(Self { path: path.canonicalize()?.display().to_string(), bytes: facts.len(), modified })
        };
        describe().map_err(|cause: std::io::Error| Error::reading(path, cause))
    }
}

/// Holds the folder's lock until it is dropped.
pub struct Folder {
    root: PathBuf,
    identity: Identity,
    /// The tables have been emptied, and not yet filled.
    under_way: bool,
    _lock: File,
}

pub enum Claim {
    Ready(Folder),
    /// The folder holds this very run's results, with this summary.
    Finished(Value),
}

impl Folder {
    pub fn claim(root: &Path, identity: Identity, overwrite: bool) -> Result<Claim> {
        let unwritable = |cause| Error::writing(root, cause);
        fs::create_dir_all(root).map_err(unwritable)?;
        let lock = File::create(root.join(".lock")).map_err(unwritable)?;
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            return Err(Error::failure(format!(
                "another run is writing to {}. Wait for it, or choose another --out.",
                root.display()
            )));
        }
        let folder = Self { root: root.to_owned(), identity, under_way: false, _lock: lock };
        folder.protect_inputs()?;
        folder.protect_strangers()?;
        let refuse = |what: &str| {
            Err(Error::failure(format!(
                "{} holds {what}. Choose another --out, or replace them with --overwrite.",
                root.display()
            )))
        };
        let manifest =
            fs::read(root.join(MANIFEST)).ok().and_then(|bytes| serde_json::from_slice::<Manifest>(&bytes).ok());
        let filled =
            |table: &Table| fs::read_dir(root.join(table.name())).is_ok_and(|mut entries| entries.next().is_some());
        match manifest.filter(|manifest| manifest.version == MANIFEST_VERSION) {
            _ if overwrite => {}
            Some(Manifest { failed: true, .. }) => {}
            Some(Manifest { identity, summary: None, .. }) if identity == folder.identity => {}
            Some(Manifest { summary: None, .. }) => return refuse("an unfinished run with other inputs or settings"),
            Some(Manifest { identity, .. }) if identity.model != folder.identity.model => {
                return refuse("the results of another model");
            }
            Some(Manifest { identity, .. }) if identity.settings != folder.identity.settings => {
                return refuse("results made with other settings");
            }
            Some(Manifest { identity, .. })
                if identity.inputs != folder.identity.inputs || identity.inputs.contains(&None) =>
            {
                return refuse("the results of other input files, or of files that have changed since");
            }
            Some(Manifest { summary: Some(summary), .. }) if TABLES.iter().all(filled) => {
                return Ok(Claim::Finished(summary));
            }
            Some(_) => return refuse("results of which a table has been removed"),
            None if TABLES.iter().any(filled) || root.join(MANIFEST).exists() => {
                return refuse("files that this undrift did not write");
            }
            None => {}
        }
        Ok(Claim::Ready(folder))
    }

    fn protect_inputs(&self) -> Result<()> {
        let root = self.root.canonicalize().map_err(|cause| Error::writing(&self.root, cause))?;
        let inside = |input: &&FileIdentity| {
            TABLES.iter().any(|table| Path::new(&input.path).starts_with(root.join(table.name())))
        };
        match self.identity.inputs.iter().flatten().find(inside) {
            Some(input) => Err(Error::usage(format!(
                "the input {} lies where the results would go. Choose another --out.",
                input.path
            ))),
            None => Ok(()),
        }
    }

    /// Not even `--overwrite` removes a file that undrift did not write.
    fn protect_strangers(&self) -> Result<()> {
        let entries = TABLES.iter().flat_map(|table| fs::read_dir(self.root.join(table.name()))).flatten().flatten();
        let is_ours = |name: &str| {
            name.starts_with('.')
                || name
                    .strip_prefix("part-")
                    .and_then(|rest| rest.strip_suffix(".parquet"))
                    .is_some_and(|number| number.parse::<u32>().is_ok())
        };
        match entries.into_iter().find(|entry| !is_ours(&entry.file_name().to_string_lossy())) {
            Some(entry) => Err(Error::failure(format!(
                "{} is not undrift's, and lies where the results would go, so --overwrite does not replace it. Move it, or choose another --out.",
                entry.path().display()
            ))),
            None => Ok(()),
        }
    }

    pub fn staging(&self) -> PathBuf {
        self.root.join(STAGING)
    }

    /// Leaves each table with one file of no rows, so that readers find its schema at once.
    pub fn begin(&mut self, schemas: &Schemas) -> Result<()> {
        self.record(None, false)?;
        self.under_way = true;
        for folder in TABLES.iter().map(|table| self.root.join(table.name())).chain([self.staging()]) {
            let emptied = if folder.exists() { fs::remove_dir_all(&folder) } else { Ok(()) };
            emptied.and_then(|()| fs::create_dir(&folder)).map_err(|cause| Error::writing(&folder, cause))?;
        }
        for table in TABLES {
            let draft = staged_path(&self.staging(), table, 0);
            ParquetFile::create(&draft, schemas.of(table))?.close()?;
            self.publish(table, &[draft])?;
        }
        Ok(())
    }

    /// The first file takes the place of the empty one.
    pub fn publish(&self, table: Table, staged: &[PathBuf]) -> Result<()> {
        let folder = self.root.join(table.name());
        for (part, draft) in staged.iter().enumerate() {
            fs::rename(draft, folder.join(format!("part-{part:05}.parquet")))
                .map_err(|cause| Error::writing(&folder, cause))?;
        }
        // Makes the renames outlast a power cut, where the system lets a folder be opened.
        let _ = File::open(&folder).and_then(|folder| folder.sync_all());
        Ok(())
    }

    pub fn finish(mut self, summary: Value) -> Result<()> {
        self.record(Some(summary), false)?;
        self.under_way = false;
        Ok(())
    }

    fn record(&self, summary: Option<Value>, failed: bool) -> Result<()> {
        let manifest = Manifest { version: MANIFEST_VERSION, identity: self.identity.clone(), summary, failed };
        crate::files::replace(&self.root.join(MANIFEST), |file| file.write_all(&serde_json::to_vec_pretty(&manifest)?))
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(self.staging());
        if self.under_way {
            let _ = self.record(None, true);
        }
    }
}

fn staged_path(staging: &Path, table: Table, writer: usize) -> PathBuf {
    staging.join(format!("{}-{writer}.tmp", table.name()))
}

/// One writer's staged files. A table that gets no rows gets no file.
pub struct Sink {
    staging: PathBuf,
    writer: usize,
    files: Vec<(Table, ParquetFile)>,
}

impl Sink {
    pub fn new(staging: &Path, writer: usize) -> Self {
        Self { staging: staging.to_owned(), writer, files: Vec::new() }
    }

    pub fn write(&mut self, table: Table, batch: &RecordBatch) -> Result<()> {
        if batch.num_rows() == 0 {
            return Ok(());
        }
        if let Some((_, file)) = self.files.iter_mut().find(|(other, _)| *other == table) {
            return file.write(batch);
        }
        let mut file = ParquetFile::create(&staged_path(&self.staging, table, self.writer), batch.schema())?;
        file.write(batch)?;
        self.files.push((table, file));
        Ok(())
    }

    pub fn close(&mut self) -> Result<Vec<(Table, PathBuf)>> {
        self.files
            .drain(..)
            .map(|(table, file)| file.close().map(|()| (table, staged_path(&self.staging, table, self.writer))))
            .collect()
    }
}
