//! Derives the estimator's fingerprint from this crate's code, so that nobody has to remember to change it.
//! See `src/store/cache.rs`.

use std::path::Path;

/// Appends the code under a folder, without comment lines, indentation or files of tests.
fn gather(folder: &Path, code: &mut String) -> std::io::Result<()> {
    let mut paths = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    paths.sort();
    for path in paths {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if path.is_dir() {
            gather(&path, code)?;
        } else if name.ends_with(".rs") && !name.ends_with("tests.rs") && !name.starts_with('.') {
            code.extend(std::fs::read_to_string(&path)?.lines().map(str::trim).filter(|line| !line.starts_with("//")));
        }
    }
    Ok(())
}

fn main() -> std::io::Result<()> {
    let mut code = String::new();
    gather(Path::new("src"), &mut code)?;
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-env=UNDRIFT_FINGERPRINT={:016x}", twox_hash::XxHash3_64::oneshot(code.as_bytes()));
    Ok(())
}
