//! Whether a file that lacks its last line end was cut within its last cell.

use super::source::{SAMPLE_BYTES, TextSource};
use super::split::Separator;
use crate::values::text::is_digits;
use undrift_core::error::Result;

const TAIL_BYTES: usize = 1 << 18;
/// The bounds on the number of earlier lines that the last line is compared with.
const MOST_LINES: usize = 200;
const FEWEST_LINES: usize = 8;

/// `sample` is the start of the text, in which the rows begin at the byte `from`.
pub fn is_cut(source: &TextSource, sample: &[u8], from: usize, separator: Separator) -> Result<bool> {
    let is_whole = sample.len() < SAMPLE_BYTES;
    let tail = if is_whole {
        &sample[sample.len().saturating_sub(TAIL_BYTES).max(from)..]
    } else {
        &source.tail(TAIL_BYTES)?
    };
    let tail = String::from_utf8_lossy(tail);
    // A file may be padded with zero bytes after a loss of power.
    let tail = tail.trim_end_matches('\0');
    if tail.ends_with(['\n', '\r', '"']) {
        return Ok(false);
    }
    let is_separator = |mark: char| match separator {
        Separator::Byte(byte) => mark == char::from(byte),
        Separator::Blanks { .. } => mark.is_whitespace(),
    };
    let lines = tail.rsplit(['\n', '\r']).map(|line| line.trim_end_matches(' ')).filter(|line| !line.is_empty());
    let cells =
        Vec::from_iter(lines.take(1 + MOST_LINES).filter_map(|line| Some(line.rsplit(is_separator).next()?.trim())));
    Ok(cells.split_first().is_some_and(|(last, others)| others.len() >= FEWEST_LINES && falls_short(last, others)))
}

/// The number of digits after the decimal mark, if the cell is a plain number.
fn decimals(cell: &str) -> Option<usize> {
    let (whole, fraction) = cell.split_once(['.', ',']).unwrap_or((cell, ""));
    (is_digits(whole.trim_start_matches('-')) && (fraction.is_empty() || is_digits(fraction))).then_some(fraction.len())
}

/// Whether `last` lacks something that all the `others` have. If their decimals vary, it must have far fewer.
fn falls_short(last: &str, others: &[&str]) -> bool {
    // An empty cell is read as missing, which is right either way.
    if last.is_empty() {
        return false;
    }
    let lengths = || others.iter().map(|other| other.len());
    let theirs = Vec::from_iter(others.iter().filter_map(|other| decimals(other)));
    match (decimals(last), theirs.iter().min().zip(theirs.iter().max())) {
        (Some(own), Some((&least, &most))) if most > 0 => {
            let is_zero = last.bytes().all(|byte| b"0.,".contains(&byte));
            own < least && (least == most || 2 * own < least && !is_zero)
        }
        _ if last.starts_with(|mark: char| mark.is_ascii_digit()) => {
            lengths().min() == lengths().max()
                && lengths().all(|length| length > last.len())
                && others.iter().any(|other| other.as_bytes()[0] == last.as_bytes()[0])
        }
        _ => !others.contains(&last) && others.iter().any(|other| other.starts_with(last)) && last.len() > 1,
    }
}
