//! Splits one record of delimited text into cells.

use memchr::{memchr, memchr_iter, memchr2, memchr3};

use super::grid::{CellSpan, Cells};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Separator {
    Byte(u8),
    /// At least so many blanks. With `joins_times`, a time of day belongs to the date before it.
    Blanks {
        least: usize,
        joins_times: bool,
    },
}

pub enum SplitResult {
    /// Its bytes end at `end`, the next one's begin at `next`, and it holds so many line ends.
    Record {
        end: usize,
        next: usize,
        breaks: u64,
    },
    /// The text ends before the record does.
    Unfinished,
    NeverClosed,
}

#[inline(always)]
fn trimmed(text: &[u8], mut from: usize, mut until: usize) -> CellSpan {
    while from < until && text[from] <= b' ' {
        from += 1;
    }
    while from < until && text[until - 1] <= b' ' {
        until -= 1;
    }
    [from as u32, until as u32]
}

const BLOCK: usize = u64::BITS as usize;

/// A bit for each of the first block's bytes that is `wanted`. Cells are too short for a search each.
#[inline(always)]
fn places_of(wanted: u8, text: &[u8]) -> u64 {
    const EACH: u64 = u64::MAX / 255;
    let Some(block) = text.first_chunk::<BLOCK>() else {
        return text.iter().rfold(0, |places, &byte| places << 1 | u64::from(byte == wanted));
    };
    block.as_chunks::<8>().0.iter().rfold(0, |places, &eight| {
        let apart = u64::from_le_bytes(eight) ^ (EACH * u64::from(wanted));
        // Only a byte that is zero gets no top bit from this sum. The product gathers those bits in the top byte.
        let zeros = !(((apart & (0x7f * EACH)) + 0x7f * EACH) | apart) & (0x80 * EACH);
        places << 8 | (zeros >> 7).wrapping_mul(0x0102_0408_1020_4080) >> 56
    })
}

fn is_line_end(byte: u8) -> bool {
    byte == b'\n' || byte == b'\r'
}

fn ended(text: &[u8], end: usize, breaks: u64, is_last: bool) -> SplitResult {
    match text[end..] {
        [] | [b'\r'] if !is_last => SplitResult::Unfinished,
        [] => SplitResult::Record { end, next: end, breaks },
        [b'\r', b'\n', ..] => SplitResult::Record { end, next: end + 2, breaks },
        // Python's csv module on Windows writes this.
        [b'\r', b'\r', b'\n', ..] => SplitResult::Record { end, next: end + 3, breaks },
        _ => SplitResult::Record { end, next: end + 1, breaks },
    }
}

impl Separator {
    /// Adds the cells of the record at `from`, or at least the first `most`. No more text follows if it `is_last`.
    #[inline]
    pub fn split(self, text: &[u8], from: usize, is_last: bool, most: usize, cells: &mut Cells) -> SplitResult {
        let end = memchr3(b'\n', b'\r', b'"', &text[from..]).map_or(text.len(), |at| from + at);
        let (Self::Byte(separator), false) = (self, text.get(end) == Some(&b'"')) else {
            return self.split_with_care(text, from, is_last, cells);
        };
        let (mut start, first) = (from, cells.spans.len());
        for (block, at) in text[from..end].chunks(BLOCK).zip((from..).step_by(BLOCK)) {
            let mut places = places_of(separator, &text[at..]) & (u64::MAX >> (BLOCK - block.len()));
            while places != 0 && cells.spans.len() - first < most {
                let until = at + places.trailing_zeros() as usize;
                cells.spans.push(trimmed(text, start, until));
                (start, places) = (until + 1, places & (places - 1));
            }
            if cells.spans.len() - first == most {
                break;
            }
        }
        cells.spans.push(trimmed(text, start, end));
        ended(text, end, 0, is_last)
    }

    fn is_padding(self, byte: u8) -> bool {
        (byte == b' ' || byte == b'\t') && self != Self::Byte(byte)
    }

    /// Whether a cell that began at `from` ends at `at`.
    fn ends_cell(self, text: &[u8], from: usize, at: usize) -> bool {
        match (text.get(at).filter(|&&byte| !is_line_end(byte)), self) {
            (None, _) => true,
            (Some(&byte), Self::Byte(separator)) => byte == separator,
            (Some(&byte), Self::Blanks { least, joins_times }) => {
                let is_clock = matches!(text[at + 1..], [b'0'..=b'9', b':', ..] | [b'0'..=b'9', _, b':', ..]);
                let is_joined = joins_times && is_clock && at - from <= 11 && !text[from..at].contains(&b':');
                byte == b'\t' || !is_joined && text[at..].iter().take(least).all(|&byte| self.is_padding(byte))
            }
        }
    }

    fn split_with_care(self, text: &[u8], mut at: usize, is_last: bool, cells: &mut Cells) -> SplitResult {
        let past_padding = |at: usize| at + text[at..].iter().take_while(|&&byte| self.is_padding(byte)).count();
        let mut breaks = 0;
        loop {
            at = past_padding(at);
            let mut quoted = None;
            if text.get(at) == Some(&b'"') {
                let close = closing_quote(text, at + 1);
                let inside = &text[at + 1..close.unwrap_or(text.len())];
                let spans_lines = memchr2(b'\n', b'\r', inside).is_some();
                let ends_there = |close: &usize| {
                    [close + 1, past_padding(close + 1)].iter().any(|&end| self.ends_cell(text, at, end))
                };
                match close.filter(ends_there) {
                    Some(close) if close + 1 < text.len() || is_last => quoted = Some((close, inside)),
                    _ if !is_last && close.is_none_or(|close| close + 1 == text.len()) => {
                        return SplitResult::Unfinished;
                    }
                    _ if spans_lines || close.is_none() => return SplitResult::NeverClosed,
                    // A quote with more after it, as in `"5" pipe`, is part of the cell.
                    _ => {}
                }
            }
            let end = match quoted {
                Some((close, inside)) => {
                    breaks += memchr_iter(b'\n', inside).count() as u64;
                    let is_plain = memchr(b'"', inside).is_none();
                    let span = if is_plain {
                        trimmed(text, at + 1, close)
                    } else {
                        cells.keep(unescaped(inside).trim_ascii())
                    };
                    cells.spans.push(span);
                    close + 1
                }
                None => {
                    let end = (at..text.len()).find(|&end| self.ends_cell(text, at, end)).unwrap_or(text.len());
                    cells.spans.push(trimmed(text, at, end));
                    end
                }
            };
            at = past_padding(end);
            if text.get(at).is_none_or(|&byte| is_line_end(byte)) {
                return ended(text, at, breaks, is_last);
            }
            at += usize::from(matches!(self, Self::Byte(_)));
        }
    }
}

fn closing_quote(text: &[u8], mut from: usize) -> Option<usize> {
    loop {
        let quote = from + memchr(b'"', &text[from..])?;
        if text.get(quote + 1) != Some(&b'"') {
            return Some(quote);
        }
        from = quote + 2;
    }
}

fn unescaped(inside: &[u8]) -> Vec<u8> {
    let mut is_second = true;
    let is_kept = |byte: &u8| {
        is_second ^= *byte == b'"';
        *byte != b'"' || is_second
    };
    inside.iter().copied().filter(is_kept).collect()
}

impl std::fmt::Display for Separator {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Byte(b',') => "commas".fmt(formatter),
            Self::Byte(b';') => "semicolons".fmt(formatter),
            Self::Byte(b'\t') => "tabs".fmt(formatter),
            Self::Byte(0) => "line ends".fmt(formatter),
            &Self::Byte(other) => write!(formatter, "`{}`", char::from(other)),
            Self::Blanks { .. } => "spaces".fmt(formatter),
        }
    }
}
