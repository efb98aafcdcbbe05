//! Temporary copies of files that are compressed, or in a form that cannot be read in place.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use tempfile::{NamedTempFile, TempPath};

use super::local::no_room;
use crate::settings::input::InputSettings;
use undrift_core::error::{Error, Result};

/// By default a file may unpack to `MOST_GROWTH` times its size, or to `LEAST_LIMIT_MB` if that is more.
const MOST_GROWTH: u64 = 200;
const LEAST_LIMIT_MB: u64 = 256;

/// The file itself, or a temporary copy that is deleted when this is dropped.
pub struct FileContents {
    pub path: PathBuf,
    _copy: Option<TempPath>,
}

pub fn damaged(name: &str, cause: impl std::fmt::Display) -> Error {
    Error::failure(format!(
        "{name} is truncated or damaged ({cause}). Copy or export it again; if it is still being written, wait until it is closed."
    ))
}

impl FileContents {
    pub fn at(path: &Path) -> Self {
        Self { path: path.to_owned(), _copy: None }
    }

    pub fn written(write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<Self> {
        let mut file = BufWriter::new(NamedTempFile::new().map_err(no_room)?);
        write(&mut file)?;
        Self::of_copy(file)
    }

    pub fn of_copy(file: BufWriter<NamedTempFile>) -> Result<Self> {
        let (file, copy) = file.into_inner().map_err(|cause| no_room(cause.error()))?.into_parts();
        undrift_core::files::close(file).map_err(no_room)?;
        Ok(Self { path: copy.to_path_buf(), _copy: Some(copy) })
    }

    pub fn open(&self) -> Result<File> {
        File::open(&self.path).map_err(|cause| Error::reading(&self.path, cause))
    }

    pub fn head(&self, bytes: usize) -> Result<Vec<u8>> {
        let mut head = Vec::new();
        self.open()?.take(bytes as u64).read_to_end(&mut head).map_err(|cause| Error::reading(&self.path, cause))?;
        Ok(head)
    }

    /// Unpacks gzip and zstd to a temporary copy, and returns anything else as it is.
    pub fn unpacked(self, name: &str, limit: UnpackLimit) -> Result<Self> {
        let unpacker: Box<dyn Read> = match self.head(4)?[..] {
            [0x1f, 0x8b, ..] => Box::new(flate2::read::MultiGzDecoder::new(self.open()?)),
            [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
                Box::new(zstd::Decoder::new(self.open()?).map_err(|cause| damaged(name, cause))?)
            }
            _ => return Ok(self),
        };
        Self::written(|copy| limit.copy(name, unpacker, copy).map(drop))
    }
}

/// The most bytes that a file may unpack to.
#[derive(Clone, Copy)]
pub struct UnpackLimit(u64);

impl UnpackLimit {
    pub fn of(path: &Path, settings: &InputSettings) -> Self {
        let usual =
            path.metadata().map_or(0, |facts| facts.len().saturating_mul(MOST_GROWTH)).max(LEAST_LIMIT_MB << 20);
        Self(settings.unpacked_mb.map_or(usual, |megabytes| megabytes.saturating_mul(1 << 20)))
    }

    pub fn check(self, name: &str, bytes: u64) -> Result<()> {
        if bytes > self.0 {
            return Err(Error::failure(format!(
                "{name} unpacks to more than the limit of {} MB. If it truly holds so much, raise input.unpacked_mb.",
                self.0 >> 20
            )));
        }
        Ok(())
    }

    /// Returns the count of bytes.
    pub fn copy(self, name: &str, from: impl Read, to: &mut dyn Write) -> Result<u64> {
        let mut from = BufReader::with_capacity(1 << 18, from);
        let mut bytes = 0;
        loop {
            let block = from.fill_buf().map_err(|cause| damaged(name, cause))?;
            let length = block.len();
            if length == 0 {
                return Ok(bytes);
            }
            bytes += length as u64;
            self.check(name, bytes)?;
            to.write_all(block).map_err(no_room)?;
            from.consume(length);
        }
    }
}
