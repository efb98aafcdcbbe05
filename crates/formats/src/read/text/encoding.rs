//! Finds the encoding of a text, and decodes it to UTF-8.

use std::io::Read;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;

use undrift_core::error::{Error, Result};

pub const BOM: &[u8] = "\u{feff}".as_bytes();

pub type Bytes = Box<dyn Read + Send>;

/// The encoding that a file's first bytes or the setting `label` give. A byte-order mark overrides the setting.
pub fn declared(head: &[u8], name: &str, label: Option<&str>) -> Result<Option<&'static Encoding>> {
    let unknown = |label: &str| {
        Error::usage(format!("input.encoding `{label}` is not known. Give a name such as windows-1252 or utf-16le."))
    };
    let asked = label.map(|label| Encoding::for_label(label.as_bytes()).ok_or_else(|| unknown(label))).transpose()?;
    if let [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] = head {
        return Err(Error::failure(format!("{name} is in UTF-32, which undrift does not read. Save it as UTF-8.")));
    }
    // Without a mark, UTF-16 shows in the high bytes, which are zero for ASCII.
    let zeros = |from: usize| head.iter().skip(from).step_by(2).filter(|&&byte| byte == 0).count();
    let is_high = |byte: usize| 4 * zeros(byte) > head.len() && 16 * zeros(1 - byte) < head.len();
    let unmarked = is_high(1).then_some(UTF_16LE).or(is_high(0).then_some(UTF_16BE));
    Ok(Encoding::for_bom(head).map(|(marked, _)| marked).or(asked).or(unmarked))
}

/// Counts the valid UTF-8 characters beyond ASCII, less the invalid sequences, so that one damaged byte does not decide.
/// A statistical detector cannot do this job on logs, which have few words: chardetng reads `µm,µm` as Big5 even
/// with a Western hint, and one damaged byte makes both it and CED take UTF-8 for Windows-1252.
#[derive(Default)]
pub struct Utf8Vote {
    balance: i64,
    /// The invalid bytes at the end of the last block, which the next may complete.
    pending: Vec<u8>,
}

impl Utf8Vote {
    pub fn add(&mut self, block: &[u8]) -> &Self {
        if self.pending.is_empty() && block.is_ascii() {
            return self;
        }
        for piece in [&std::mem::take(&mut self.pending), block].concat().utf8_chunks() {
            self.balance += piece.valid().chars().filter(|letter| !letter.is_ascii()).count() as i64;
            self.balance -= i64::from(!self.pending.is_empty());
            piece.invalid().clone_into(&mut self.pending);
        }
        self
    }

    pub fn winner(&self) -> &'static Encoding {
        if self.balance < i64::from(!self.pending.is_empty()) { WINDOWS_1252 } else { UTF_8 }
    }
}

/// UTF-8 passes through with its mark and its invalid bytes, so that a damaged line can be rejected as it is.
pub fn decode(bytes: impl Read + Send + 'static, encoding: Option<&'static Encoding>) -> Bytes {
    match encoding {
        Some(other) if other != UTF_8 => Box::new(DecodeReaderBytesBuilder::new().encoding(encoding).build(bytes)),
        _ => Box::new(bytes),
    }
}
