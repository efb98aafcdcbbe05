//! A file whose bytes are on this machine, with what its source knows about it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tempfile::TempPath;

use crate::message::layout::StreamLayout;
use crate::table::header::Header;

pub struct LocalFile {
    pub path: PathBuf,
    /// What messages and the `rejected` table call it.
    pub name: String,
    /// The temporary copy of standard input, a pipe or an object, which is deleted when this is dropped.
    pub spooled: Option<TempPath>,
    /// `Some` if the file holds a stream's messages.
    pub layout: Option<StreamLayout>,
    /// For a file of a Delta table: the partition columns, whose values are in the table's log.
    pub partition_values: Vec<PartitionValue>,
    /// The columns of the earlier results that its rows are added to.
    pub earlier: Option<Arc<Header>>,
}

pub struct PartitionValue {
    pub name: String,
    pub value: Option<String>,
    pub is_whole_number: bool,
}

impl LocalFile {
    pub fn at(path: &Path) -> Self {
        let name = path.display().to_string();
        Self { path: path.to_owned(), name, spooled: None, layout: None, partition_values: Vec::new(), earlier: None }
    }
}
