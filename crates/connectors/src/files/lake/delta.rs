//! Delta tables. The log has a commit for each version, which adds and removes files, and now and then a
//! checkpoint of all files so far. The table's files are found by replaying the commits after the last checkpoint.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use arrow_schema::DataType;
use serde::{Deserialize, Serialize};

use super::actions::{Action, DataFile, DeltaMetadata, FileAction, Protocol, read};
use super::root::{DELTA_LOG, FileLocation, TableRoot};
use undrift_core::error::{Error, Result};
use undrift_formats::read::local::PartitionValue;
use undrift_formats::table::header::Column;

/// The reader features that a table may list. The first two are refused if the table actually uses them.
const FEATURES: [&str; 6] =
    ["columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "variantType"];
const NEWEST_READER_VERSION: u32 = 3;
const WHOLE_NUMBERS: [&str; 4] = ["byte", "short", "integer", "long"];

/// The log's files.
#[derive(Default)]
struct DeltaLog {
    commits: BTreeMap<u64, FileLocation>,
    /// By version and number of parts.
    checkpoints: BTreeMap<(u64, usize), Vec<FileLocation>>,
}

/// Files by their decoded paths.
type LiveFiles = BTreeMap<String, FileAction>;

pub struct DeltaTable {
    pub root: TableRoot,
    /// It stays the same when the table is moved.
    pub id: String,
    version: u64,
    partition_columns: Vec<Column>,
    files: LiveFiles,
    log: DeltaLog,
}

/// A file of a table.
#[derive(Clone)]
pub struct DeltaFile {
    pub table: Arc<DeltaTable>,
    pub file: DataFile,
    /// Whether the input names the whole table, and not just some of its files.
    pub is_of_whole: bool,
}

/// What a run's checkpoint remembers of a [`DeltaFile`].
#[derive(Clone, Serialize, Deserialize)]
pub struct StoredDeltaFile {
    pub table: String,
    /// If the whole table was read: the version up to which the run has all its rows.
    pub version: Option<u64>,
    pub file: DataFile,
}

fn decoded(path: &str) -> String {
    percent_encoding::percent_decode_str(path).decode_utf8_lossy().into_owned()
}

impl DeltaLog {
    fn list(root: &TableRoot) -> Result<Self> {
        let mut log = Self::default();
        for (name, bytes) in root.entries(DELTA_LOG)? {
            let parts = Vec::from_iter(name.split('.'));
            let Ok(version) = parts[0].parse() else { continue };
            let file = root.file(&format!("{DELTA_LOG}/{name}"), bytes);
            let count = match parts[1..] {
                ["json"] => {
                    log.commits.insert(version, file);
                    continue;
                }
                ["checkpoint", "parquet"] | ["checkpoint", _, "json" | "parquet"] => 1,
                ["checkpoint", _, count, "parquet"] => count.parse().unwrap_or(usize::MAX),
                _ => continue,
            };
            if bytes > 0 {
                log.checkpoints.entry((version, count)).or_default().push(file);
            }
        }
        // A checkpoint that lacks parts is still being written, or its writer has died.
        log.checkpoints.retain(|(_, count), parts| parts.len() >= *count);
        Ok(log)
    }
}

/// The state of a table while its log is replayed.
#[derive(Default)]
struct LogReplay {
    files: LiveFiles,
    metadata: Option<DeltaMetadata>,
    protocol: Option<Protocol>,
}

impl LogReplay {
    /// Applies removals first, since a commit's actions are unordered and may remove a file and add it again.
    fn apply(&mut self, actions: Vec<Action>) {
        for gone in actions.iter().filter_map(|action| action.remove.as_ref()) {
            self.files.remove(&decoded(&gone.path));
        }
        for Action { add, meta_data, protocol, .. } in actions {
            self.files.extend(add.map(|add| (decoded(&add.path), add)));
            self.metadata = meta_data.or(self.metadata.take());
            self.protocol = protocol.or(self.protocol.take());
        }
    }

    fn start_from(&mut self, root: &TableRoot, part: &FileLocation) -> Result<()> {
        let mut actions = read(part)?;
        for sidecar in Vec::from_iter(actions.iter_mut().filter_map(|action| action.sidecar.take())) {
            let path = decoded(sidecar.path.rsplit('/').next().unwrap_or(""));
            actions.extend(read(&root.file(&format!("{DELTA_LOG}/_sidecars/{path}"), sidecar.size_in_bytes))?);
        }
        self.apply(actions);
        Ok(())
    }
}

fn unsupported(root: &TableRoot, what: &str, remedy: &str) -> Error {
    Error::failure(format!(
        "{} is a Delta table with {what}, which undrift does not read. {remedy} the table to Parquet.",
        root.name()
    ))
}

fn check_protocol(root: &TableRoot, protocol: &Protocol, metadata: &DeltaMetadata) -> Result<()> {
    if protocol.min_reader_version > NEWEST_READER_VERSION {
        return Err(unsupported(root, &format!("reader version {}", protocol.min_reader_version), "Export"));
    }
    if let Some(feature) = protocol.reader_features.iter().flatten().find(|it| !FEATURES.contains(&it.as_str())) {
        return Err(unsupported(root, &format!("the reader feature `{feature}`"), "Export"));
    }
    let mapping = metadata.configuration.as_ref().and_then(|all| all.get("delta.columnMapping.mode")?.as_deref());
    if protocol.min_reader_version > 1 && mapping.is_some_and(|mode| !mode.eq_ignore_ascii_case("none")) {
        return Err(unsupported(root, "column mapping", "Export"));
    }
    Ok(())
}

impl DeltaTable {
    pub fn open(root: TableRoot) -> Result<Self> {
        let log = DeltaLog::list(&root)?;
        let lacks = |what: &str| {
            Error::failure(format!(
                "the log of the Delta table {} lacks {what}. Restore its {DELTA_LOG} folder, or copy the table again.",
                root.name()
            ))
        };
        let checkpoint = log.checkpoints.last_key_value();
        let saved = checkpoint.map(|((version, _), _)| *version);
        let version = log.commits.keys().next_back().copied().max(saved).unwrap_or(0);
        let mut replay = LogReplay::default();
        if let Some(((_, count), parts)) = checkpoint {
            parts[..*count].iter().try_for_each(|part| replay.start_from(&root, part))?;
        }
        for next in saved.map_or(0, |saved| saved.saturating_add(1))..=version {
            let commit = log.commits.get(&next).ok_or_else(|| lacks(&format!("version {next}")))?;
            replay.apply(read(commit)?);
        }
        let metadata = replay.metadata.ok_or_else(|| lacks("the table's schema"))?;
        check_protocol(&root, &replay.protocol.ok_or_else(|| lacks("the table's protocol"))?, &metadata)?;
        let schema: serde_json::Value = serde_json::from_str(&metadata.schema_string).unwrap_or_default();
        let typed = |name: String| {
            let field = schema["fields"].as_array().into_iter().flatten().find(|field| field["name"] == name);
            let is_whole = field.and_then(|field| field["type"].as_str()).is_some_and(|it| WHOLE_NUMBERS.contains(&it));
            Column::new(&name, if is_whole { DataType::Int64 } else { DataType::Utf8 })
        };
        let partition_columns = metadata.partition_columns.into_iter().map(typed).collect();
        Ok(Self { root, id: metadata.id, version, partition_columns, files: replay.files, log })
    }

    pub fn member(self: &Arc<Self>, file: DataFile, is_of_whole: bool) -> DeltaFile {
        DeltaFile { table: self.clone(), file, is_of_whole }
    }

    /// Checks that these files can be read, and returns them in the order in which they were written.
    fn members<'a>(
        self: &Arc<Self>,
        files: impl Iterator<Item = (&'a String, &'a FileAction)>,
        is_of_whole: bool,
    ) -> Result<Vec<DeltaFile>> {
        let mut files = Vec::from_iter(files);
        files.sort_by_key(|(_, add)| add.modification_time);
        let member = |(path, add): (&String, &FileAction)| {
            if add.deletion_vector.is_some() {
                let remedy = "Run REORG TABLE with APPLY (PURGE), or export";
                return Err(unsupported(&self.root, "deletion vectors", remedy));
            }
            if add.path.starts_with('/') || add.path.contains(":/") {
                return Err(unsupported(&self.root, "files outside its folder, as a shallow clone has", "Export"));
            }
            let partition = add.partition_values.clone().unwrap_or_default();
            Ok(self.member(DataFile { path: path.clone(), bytes: add.size.unwrap_or(0), partition }, is_of_whole))
        };
        files.into_iter().map(member).collect()
    }

    /// The table's files at this path, or in this folder if it is empty or ends in `/`.
    pub fn files_at(self: &Arc<Self>, within: &str) -> Result<Vec<DeltaFile>> {
        let is_folder = within.is_empty() || within.ends_with('/');
        let is_there = |path: &str| if is_folder { path.starts_with(within) } else { path == within };
        let files = self.files.range(within.to_owned()..).take_while(|(path, _)| is_there(path));
        self.members(files, within.is_empty())
    }

    /// Whether the table still has all these files. If so, none of their rows can be in another file too.
    pub fn has_all(&self, paths: &HashSet<String>) -> bool {
        paths.iter().all(|path| self.files.contains_key(path))
    }

    /// The error for a table whose new rows cannot be told from those that were read before.
    pub fn cannot_follow(&self, why: &str) -> Error {
        Error::failure(format!(
            "the new rows of the Delta table {} cannot be told from those that are in the results: {why}. Start again with --overwrite, or choose another --out.",
            self.root.name()
        ))
    }

    /// The files that hold the rows which were added after a version, and no others. Where a compaction has
    /// mixed new rows with old ones, these are the files that it replaced.
    pub fn files_since(self: &Arc<Self>, version: u64) -> Result<Vec<DeltaFile>> {
        if version > self.version {
            return Err(self.cannot_follow(&format!("they are of version {version}, which its log no longer reaches")));
        }
        let mut new = LogReplay::default();
        for next in version + 1..=self.version {
            let commit = self.log.commits.get(&next);
            let commit = commit.ok_or_else(|| self.cannot_follow(&format!("its log no longer has version {next}")))?;
            let actions = read(commit)?;
            let removed = || actions.iter().filter_map(|action| action.remove.as_ref());
            let added = || actions.iter().filter_map(|action| action.add.as_ref());
            let touches_old = removed().any(|gone| !new.files.contains_key(&decoded(&gone.path)));
            let adds_rows = added().any(|add| add.data_change);
            if touches_old && adds_rows {
                return Err(self.cannot_follow(&format!("version {next} rewrote some of them")));
            }
            // A commit is skipped if it only compacts old rows, or only rewrites the metadata of some files.
            if adds_rows || added().count() == 0 || removed().count() > 0 && !touches_old {
                new.apply(actions);
            }
        }
        self.members(new.files.iter(), true)
    }
}

impl StoredDeltaFile {
    /// Identifies the file, even after its table has been moved.
    pub fn key(&self) -> String {
        format!("{}/{}", self.table, self.file.path)
    }
}

impl DeltaFile {
    pub fn stored(&self) -> StoredDeltaFile {
        let version = self.is_of_whole.then_some(self.table.version);
        StoredDeltaFile { table: self.table.id.clone(), version, file: self.file.clone() }
    }

    /// The partition values come from the log, whatever the file's folders are called. Empty text is a missing value.
    pub fn partition_values(&self) -> impl Iterator<Item = PartitionValue> {
        self.table.partition_columns.iter().map(|Column { name, data_type, .. }| PartitionValue {
            name: name.clone(),
            value: self.file.partition.get(name).cloned().flatten().filter(|value| !value.is_empty()),
            data_type: data_type.clone(),
        })
    }

    pub fn gone(&self) -> Error {
        Error::failure(format!(
            "the Delta table {} no longer has {}, whose rows have yet to be read. VACUUM may have removed it. Restore it, or start again with --overwrite.",
            self.table.root.name(),
            self.file.path
        ))
    }
}
