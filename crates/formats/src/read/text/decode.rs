//! Brings text to UTF-8.

use std::io::{BufRead, BufReader};

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::read::unpack::{FileContents, no_room};
use undrift_core::error::{Error, Result};

pub const MARK: &[u8] = "\u{feff}".as_bytes();

/// A byte-order mark beats the setting. A UTF-8 file keeps its own.
pub fn to_utf8(contents: FileContents, name: &str, label: Option<&str>) -> Result<(FileContents, &'static Encoding)> {
    let unknown = |label: &str| {
        Error::usage(format!("input.encoding `{label}` is not known. Give a name such as windows-1252 or utf-16le."))
    };
    let asked = label.map(|label| Encoding::for_label(label.as_bytes()).ok_or_else(|| unknown(label))).transpose()?;
    let head = contents.head(1024)?;
    if let [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] = head[..] {
        return Err(Error::failure(format!("{name} is in UTF-32, which undrift does not read. Save it as UTF-8.")));
    }
    let encoding = match Encoding::for_bom(&head).map(|(marked, _)| marked).or(asked).or_else(|| wide(&head)) {
        Some(encoding) => encoding,
        None => narrow(&contents)?,
    };
    if encoding == UTF_8 {
        return Ok((contents, encoding));
    }
    let mut text = DecodeReaderBytesBuilder::new().encoding(Some(encoding)).strip_bom(true).build(contents.open()?);
    Ok((FileContents::written(|copy| std::io::copy(&mut text, copy).map(drop).map_err(no_room))?, encoding))
}

/// In UTF-16, every other byte of plain text is zero.
fn wide(head: &[u8]) -> Option<&'static Encoding> {
    let zeros = |from: usize| head.iter().skip(from).step_by(2).filter(|&&byte| byte == 0).count();
    let is_it = |high: usize| 4 * zeros(high) > head.len() && 16 * zeros(1 - high) < head.len();
    [(1, UTF_16LE), (0, UTF_16BE)].into_iter().find(|(high, _)| is_it(*high)).map(|(_, encoding)| encoding)
}

/// The first letter beyond ASCII may come anywhere, so the whole file decides.
fn narrow(contents: &FileContents) -> Result<&'static Encoding> {
    let (mut file, mut balance) = (BufReader::with_capacity(1 << 18, contents.open()?), 0i64);
    loop {
        let block = file.fill_buf().map_err(|cause| Error::reading(&contents.path, cause))?;
        let length = block.len();
        if length == 0 {
            return Ok(if balance < 0 { WINDOWS_1252 } else { UTF_8 });
        }
        if !block.is_ascii() {
            // A letter that the block's ends cut in two counts for neither.
            let is_cut = |byte: &&u8| length == 1 << 18 && !byte.is_ascii();
            let from = block.iter().take(3).take_while(|&&byte| byte & 0xc0 == 0x80).count();
            let until = length - block[from..].iter().rev().take(3).take_while(is_cut).count();
            for piece in block[from..until].utf8_chunks() {
                balance += piece.valid().chars().filter(|mark| !mark.is_ascii()).count() as i64;
                balance -= i64::from(!piece.invalid().is_empty());
            }
        }
        file.consume(length);
    }
}
