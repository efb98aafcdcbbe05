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
        fs::rename(&draft, path).inspect(|()| path.parent().into_iter().for_each(sync_folder))
    };
    write().map_err(|cause| {
        let _ = fs::remove_file(&draft);
        Error::writing(path, cause)
    })
}

pub fn copy(from: &Path, to: &Path) -> Result<()> {
    let mut source = File::open(from).map_err(|cause| Error::reading(from, cause))?;
    replace(to, |file| std::io::copy(&mut source, file).map(drop))
}

/// Returns once the file is on disk.
pub fn sync(path: &Path) -> Result<()> {
    File::options()
        .append(true)
        .open(path)
        .and_then(|file| file.sync_all())
        .map_err(|cause| Error::writing(path, cause))
}

/// Makes new names outlast a power cut, where the system lets a folder be opened.
pub fn sync_folder(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}
