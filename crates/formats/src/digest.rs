//! A quick checksum of a file's contents.

use std::fs::File;
use std::hash::Hasher;
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::path::Path;

use rayon::prelude::*;
use twox_hash::XxHash3_64;

/// A file's checksum chains those of its pieces, which a pool of threads can share out. Checkpoints store
/// checksums, so this size is part of their format.
const PIECE: u64 = 32 << 20;

pub fn of_file(path: &Path) -> std::io::Result<u64> {
    Ok(of_beginnings(path, [u64::MAX])?[0])
}

/// Of the file's first so many bytes, for each of some rising lengths.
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
    let (mut earlier, mut digests) = (0, Vec::new());
    for piece in pieces {
        digests.extend(piece?.into_iter().map(|own| of_value(&(earlier, own))));
        earlier = digests.pop().unwrap_or(earlier);
    }
    Ok(digests)
}

/// From one place in the file to each of some later ones.
fn of_stretches(path: &Path, from: u64, ends: impl Iterator<Item = u64>) -> std::io::Result<Vec<u64>> {
    let (mut file, mut hasher) = (BufReader::with_capacity(1 << 18, File::open(path)?), XxHash3_64::new());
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

/// Of anything that postcard can write, which leaves out only sequences of unknown length.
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
        let distinct = std::collections::HashSet::<&u64>::from_iter(wholes.iter().chain(&others[1..]));
        assert_eq!(distinct.len(), 2 * lengths.len() - 1);
    }
}
