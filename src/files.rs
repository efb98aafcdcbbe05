//! Writing a file so that no reader ever sees half of it.

use std::fs::{self, File};
use std::path::Path;

use crate::error::{Error, Result};

/// Writes beside `path` and then renames. Creates the folder if need be.
pub fn replace(path: &Path, fill: impl FnOnce(&mut File) -> std::io::Result<()>) -> Result<()> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let draft = path.with_file_name(format!(".{name}.{}.tmp", std::process::id()));
    let write = || {
        draft.parent().map(fs::create_dir_all).transpose()?;
        let mut file = File::create(&draft)?;
        fill(&mut file)?;
        file.sync_all()?;
        fs::rename(&draft, path)
    };
    write().map_err(|cause| {
        let _ = fs::remove_file(&draft);
        Error::writing(path, cause)
    })
}
