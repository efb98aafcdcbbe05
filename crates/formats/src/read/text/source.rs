//! Reads a text file as blocks of UTF-8. The first pass over it also finds its encoding, and may digest it.

use std::fs::File;
use std::io::{self, Cursor, Read, Seek, SeekFrom};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use encoding_rs::{Encoding, UTF_8};

use super::encoding::{self, Bytes, Utf8Vote};
use crate::digest::Digester;
use crate::read::unpack::FileContents;
use undrift_core::error::{Error, Result};
use undrift_runtime::halt::locked;

/// Small enough for the processor's cache, since each column is a pass over the block.
pub const BLOCK_BYTES: usize = 1 << 19;
/// The layout of a file is detected from this many of its first bytes.
pub const SAMPLE_BYTES: usize = 2 << 20;
pub const LONGEST_ROW: usize = 1 << 20;
pub const NEVER_CLOSED: &str = "a quote is opened and never closed";
pub const TOO_LONG: &str = "the row is longer than the limit of 1 MiB, or has a quote that is never closed";

/// A byte offset in the decoded text, and the number of the line that it is on.
#[derive(Clone, Copy)]
pub struct TextPosition {
    pub offset: usize,
    pub line: u64,
}

pub struct TextSource {
    pub name: String,
    pub contents: FileContents,
    /// Unless it is declared, it is unset while all the text so far is ASCII.
    encoding: Mutex<Option<&'static Encoding>>,
    /// The first pass feeds the whole file to these two. There is no vote if the encoding is declared.
    vote: Option<Mutex<Utf8Vote>>,
    digester: Option<Mutex<Digester>>,
    has_been_opened: AtomicBool,
    #[cfg(test)]
    pub bytes_read: std::sync::atomic::AtomicUsize,
}

impl TextSource {
    /// `label` is the name of the encoding, if the user gave one.
    pub fn new(contents: FileContents, name: &str, label: Option<&str>, wants_digest: bool) -> Result<Arc<Self>> {
        let declared = encoding::declared(&contents.head(1024)?, name, label)?;
        Ok(Arc::new(Self {
            name: name.to_owned(),
            contents,
            encoding: declared.into(),
            vote: declared.is_none().then(Mutex::default),
            digester: wants_digest.then(Mutex::default),
            has_been_opened: false.into(),
            #[cfg(test)]
            bytes_read: 0.into(),
        }))
    }

    pub fn encoding(&self) -> &'static Encoding {
        locked(&self.encoding).unwrap_or(UTF_8)
    }

    /// The first pass decodes by a guess from the first text that is not ASCII. Afterwards the whole file decides.
    /// Returns whether it overrules the guess.
    pub fn revise_encoding(&self) -> bool {
        let Some(winner) = self.vote.as_ref().map(|vote| locked(vote).winner()) else { return false };
        locked(&self.encoding).replace(winner).unwrap_or(UTF_8) != winner
    }

    /// It is complete after the first pass.
    pub fn digest(&self) -> Option<u64> {
        self.digester.as_ref().map(|digester| locked(digester).finish())
    }

    /// The text of the file's last `bytes`, for a file that is longer than that.
    pub fn tail(&self, bytes: usize) -> Result<Vec<u8>> {
        let mut file = self.contents.open()?;
        let mut tail = Vec::new();
        // An even offset keeps UTF-16 aligned.
        let start = file.metadata().map(|facts| facts.len().saturating_sub(bytes as u64) & !1);
        start
            .and_then(|start| file.seek(SeekFrom::Start(start)))
            .and_then(|_| encoding::decode(file, Some(self.encoding())).read_to_end(&mut tail))
            .map_err(|cause| Error::reading(&self.contents.path, cause))?;
        Ok(tail)
    }
}

/// The file's bytes before they are decoded.
struct RawFile {
    file: File,
    source: Arc<TextSource>,
    is_first_pass: bool,
}

impl Read for RawFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        #[cfg(test)]
        self.source.bytes_read.fetch_add(count, Ordering::Relaxed);
        if self.is_first_pass {
            if let Some(digester) = &self.source.digester {
                locked(digester).update(&buffer[..count]);
            }
            if let Some(vote) = &self.source.vote {
                locked(vote).add(&buffer[..count]);
            }
        }
        Ok(count)
    }
}

pub struct TextBlocks {
    pub source: Arc<TextSource>,
    input: Bytes,
    is_decoded: bool,
    /// The unused end of the last block, which begins the next.
    pub rest: Vec<u8>,
    pub has_ended: bool,
}

impl TextBlocks {
    /// Returns the first [`SAMPLE_BYTES`] of the text.
    pub fn sample(source: &Arc<TextSource>) -> Result<Vec<u8>> {
        Self::new(source, false)?.read(Vec::new(), SAMPLE_BYTES)
    }

    pub fn open(source: &Arc<TextSource>, offset: usize) -> Result<Self> {
        let mut blocks = Self::new(source, !source.has_been_opened.swap(true, Ordering::Relaxed))?;
        blocks.read(Vec::new(), offset)?;
        Ok(blocks)
    }

    fn new(source: &Arc<TextSource>, is_first_pass: bool) -> Result<Self> {
        let known = *locked(&source.encoding);
        let input =
            encoding::decode(RawFile { file: source.contents.open()?, source: source.clone(), is_first_pass }, known);
        Ok(Self { source: source.clone(), input, is_decoded: known.is_some(), rest: Vec::new(), has_ended: false })
    }

    /// Appends up to `bytes` of UTF-8 to `text`.
    fn read(&mut self, mut text: Vec<u8>, bytes: usize) -> Result<Vec<u8>> {
        let unreadable = |cause| Error::reading(self.source.name.as_ref(), cause);
        let from = text.len();
        text.reserve(bytes);
        self.has_ended = (&mut self.input).take(bytes as u64).read_to_end(&mut text).map_err(unreadable)? < bytes;
        if self.is_decoded || text[from..].is_ascii() {
            return Ok(text);
        }
        // The text so far was ASCII, which is the same in every encoding that can be guessed. Decoding starts here.
        let mut raw = text.split_off(from);
        (&mut self.input).take(LONGEST_ROW as u64).read_to_end(&mut raw).map_err(unreadable)?;
        let guessed = *locked(&self.source.encoding).get_or_insert_with(|| Utf8Vote::default().add(&raw).winner());
        let later = std::mem::replace(&mut self.input, Box::new(io::empty()));
        self.input = encoding::decode(Cursor::new(raw).chain(later), Some(guessed));
        self.is_decoded = true;
        self.read(text, bytes)
    }

    /// The next block, which begins on `line`. If the caller `is_stuck`, the last block held no whole row.
    pub fn next(&mut self, line: u64, is_stuck: bool) -> Result<Vec<u8>> {
        let text = std::mem::take(&mut self.rest);
        if is_stuck && text.len() > LONGEST_ROW {
            return Err(self.broken(line, TOO_LONG));
        }
        if !self.has_ended && (is_stuck || text.len() < BLOCK_BYTES) { self.read(text, BLOCK_BYTES) } else { Ok(text) }
    }

    pub fn broken(&self, line: u64, cause: &str) -> Error {
        Error::failure(format!("{}:{line}: {cause}. Mend that line.", self.source.name))
    }
}
