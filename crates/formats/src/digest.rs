//! Fast, non-cryptographic digests of files and values.

use std::fs::File;
use std::hash::Hasher;
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::path::Path;

use rayon::prelude::*;
use twox_hash::XxHash3_64;

/// A file's digest chains the hashes of its pieces, so that threads can share the work. Checkpoints store
/// digests, so this size is part of their format.
const PIECE: u64 = 32 << 20;

pub fn of_file(path: &Path) -> std::io::Result<u64> {
    Ok(of_beginnings(path, [u64::MAX])?[0])
}

/// The digest of the file's first `length` bytes, for each of the `lengths`, which must not decrease.
pub fn of_beginnings(path: &Path, lengths: impl IntoIterator<Item = u64>) -> std::io::Result<Vec<u64>> {
    let size = path.metadata()?.len();
    let lengths = Vec::from_iter(lengths.into_iter().map(|length| length.min(size)));
    let Some(&longest) = lengths.last() else { return Ok(Vec::new()) };
    let of_piece = |piece: u64| {
        let within = lengths.iter().copied().filter(|length| length / PIECE == piece);
        of_stretches(path, piece * PIECE, within.chain([longest.min((piece + 1) * PIECE)]))
    };
    // Outside a pool, rayon would start its global one, which does not survive a fork of Python.
    let pieces: Vec<std::io::Result<Vec<u64>>> = match rayon::current_thread_index() {
        Some(_) => (0..=longest / PIECE).into_par_iter().map(of_piece).collect(),
        None => (0..=longest / PIECE).map(of_piece).collect(),
    };
    let mut earlier = 0;
    let mut digests = Vec::new();
    for piece in pieces {
        digests.extend(piece?.into_iter().map(|own| of_value(&(earlier, own))));
        earlier = digests.pop().unwrap_or(earlier);
    }
    Ok(digests)
}

/// The hash of the bytes from `from` to each of the `ends`.
fn of_stretches(path: &Path, from: u64, ends: impl Iterator<Item = u64>) -> std::io::Result<Vec<u64>> {
    let mut file = BufReader::with_capacity(1 << 18, File::open(path)?);
    let mut hasher = XxHash3_64::new();
    let mut done = file.seek(SeekFrom::Start(from))?;
    let up_to = |end: u64| loop {
        let block = file.fill_buf()?;
        let taken = block.len().min(usize::try_from(end - done).unwrap_or(usize::MAX));
        if taken == 0 {
            return Ok(hasher.finish());
        }
        hasher.write(&block[..taken]);
        file.consume(taken);
        done += taken as u64;
    };
    ends.map(up_to).collect()
}

/// Computes what [`of_file`] does, from bytes that are being read anyway.
#[derive(Default)]
pub(crate) struct Digester {
    /// The digest of the whole pieces so far.
    earlier: u64,
    piece: XxHash3_64,
    piece_bytes: u64,
}

impl Digester {
    pub fn update(&mut self, bytes: &[u8]) {
        let (now, later) = bytes.split_at(bytes.len().min((PIECE - self.piece_bytes) as usize));
        self.piece.write(now);
        self.piece_bytes += now.len() as u64;
        if self.piece_bytes == PIECE {
            *self = Self { earlier: self.finish(), ..Self::default() };
            self.update(later);
        }
    }

    pub fn finish(&self) -> u64 {
        of_value(&(self.earlier, self.piece.finish()))
    }
}

/// The value must be one that postcard can write, which excludes only sequences of unknown length.
pub fn of_value(value: &impl serde::Serialize) -> u64 {
    XxHash3_64::oneshot(&postcard::to_stdvec(value).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_beginning_has_the_checksum_of_a_file_that_ends_there_and_every_piece_counts() {
        let (file, lengths) =
            (tempfile::NamedTempFile::new().unwrap(), [0, 9, PIECE - 1, PIECE, PIECE + 1, 2 * PIECE + 5]);
        let of = |first: u8, length: u64| {
            std::fs::write(file.path(), [first; 5]).and_then(|()| file.as_file().set_len(length)).unwrap();
            of_file(file.path()).unwrap()
        };
        let (others, wholes) = (lengths.map(|length| of(2, length)), lengths.map(|length| of(1, length)));
        let pool = rayon::ThreadPoolBuilder::new().num_threads(2).build().unwrap();
        assert_eq!(pool.install(|| of_beginnings(file.path(), lengths)).unwrap(), wholes);
        assert_eq!(wholes[5], 13_436_535_324_138_295_343, "stored checksums must stay the same");
        let mut digester = Digester::default();
        std::fs::read(file.path()).unwrap().chunks(1_000_003).for_each(|bytes| digester.update(bytes));
        assert_eq!(digester.finish(), wholes[5]);
        let distinct = std::collections::HashSet::<&u64>::from_iter(wholes.iter().chain(&others[1..]));
        assert_eq!(distinct.len(), 2 * lengths.len() - 1);
    }
}
