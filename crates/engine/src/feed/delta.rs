//! Adds to the results of a Delta table. Its files are replaced as it is compacted, so a new file need not hold new rows.

use std::collections::HashSet;
use std::sync::Arc;

use super::file_entry::FileEntry;
use undrift_connectors::files::lake::delta::{DeltaFile, DeltaTable, StoredDeltaFile};
use undrift_connectors::files::listing::ListedFile;
use undrift_core::error::Result;

fn member_of<'a>(file: &'a ListedFile, table: &DeltaTable) -> Option<&'a DeltaFile> {
    file.member.as_ref().filter(|member| member.table.id == table.id)
}

fn stored_of<'a>(entry: &'a FileEntry, table: &DeltaTable) -> Option<&'a StoredDeltaFile> {
    entry.stored.as_ref().filter(|stored| stored.table == table.id)
}

/// Where files that were read have left their table, puts the files that are still to be read in the table's place.
pub fn follow(done: &[FileEntry], current: &[FileEntry], mut files: Vec<ListedFile>) -> Result<Vec<ListedFile>> {
    let mut ids = HashSet::new();
    let tables = files.iter().filter_map(|file| Some(file.member.as_ref()?.table.clone()));
    for table in Vec::from_iter(tables.filter(|table| ids.insert(table.id.clone()))) {
        if let Some(unread) = unread(done, current, &table, &files)? {
            files.retain(|file| member_of(file, &table).is_none());
            files.extend(unread.into_iter().map(ListedFile::of_member));
        }
    }
    Ok(files)
}

fn unread(
    done: &[FileEntry],
    current: &[FileEntry],
    table: &Arc<DeltaTable>,
    files: &[ListedFile],
) -> Result<Option<Vec<DeltaFile>>> {
    let known = || done.iter().chain(current);
    let prefix = table.root.whole_prefix();
    // A file may have been read as a plain one, before its folder became a table.
    let path_within = |entry: &FileEntry| match &entry.stored {
        Some(_) => Some(stored_of(entry, table)?.file.path.clone()),
        None => Some(entry.path.strip_prefix(&prefix).filter(|path| path.ends_with(".parquet"))?.replace('\\', "/")),
    };
    if table.has_all(&known().filter_map(path_within).collect()) {
        return Ok(None);
    }
    let is_whole = files.iter().filter_map(|file| member_of(file, table)).any(|member| member.is_of_whole);
    let version = known().filter_map(|entry| stored_of(entry, table)?.version).max();
    let (true, Some(version)) = (is_whole, version) else {
        return Err(
            table.cannot_follow("files that were read have been replaced, and they were not read as the whole table")
        );
    };
    let unfinished = current.iter().filter_map(|entry| stored_of(entry, table));
    let mut unread = Vec::from_iter(unfinished.map(|stored| table.member(stored.file.clone(), true)));
    unread.extend(table.files_since(version)?);
    Ok(Some(unread))
}
