//! Finds the encoding of a text, and decodes it to UTF-8.

use std::io::Read;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;

use undrift_core::error::{Error, Result};

pub const BOM: &[u8] = "\u{feff}".as_bytes();
const SAMPLED_WORDS: usize = 4096;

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
    // chardetng does not detect UTF-16. Without a mark it shows in the high bytes, which are zero for ASCII.
    let zeros = |from: usize| head.iter().skip(from).step_by(2).filter(|&&byte| byte == 0).count();
    let is_high = |byte: usize| 4 * zeros(byte) > head.len() && 16 * zeros(1 - byte) < head.len();
    let unmarked = is_high(1).then_some(UTF_16LE).or(is_high(0).then_some(UTF_16BE));
    Ok(Encoding::for_bom(head).map(|(marked, _)| marked).or(asked).or(unmarked))
}

/// Guesses from the first words that are not ASCII.
pub fn guess(sample: &[u8]) -> &'static Encoding {
    let words = sample.split(|&byte| byte < b'@').filter(|word| !word.is_ascii()).take(SAMPLED_WORDS);
    // One damaged byte makes chardetng rule out UTF-8, so it sees only the words of the more common kind.
    let (valid, invalid): (Vec<_>, Vec<_>) = words.partition(|word| str::from_utf8(word).is_ok());
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(&if valid.len() >= invalid.len() { valid } else { invalid }.join(&b' '), true);
    // Even with a Western domain as its hint, it takes `µm` for Big5. So other legacy encodings need the setting.
    if detector.guess(None, Utf8Detection::Allow) == UTF_8 { UTF_8 } else { WINDOWS_1252 }
}

/// UTF-8 passes through with its mark and its invalid bytes, so that a damaged line can be rejected as it is.
pub fn decode(bytes: impl Read + Send + 'static, encoding: Option<&'static Encoding>) -> Bytes {
    match encoding {
        Some(other) if other != UTF_8 => Box::new(DecodeReaderBytesBuilder::new().encoding(encoding).build(bytes)),
        _ => Box::new(bytes),
    }
}
