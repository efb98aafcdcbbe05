//! JSON Lines on standard input, as a stream.

use std::io::{BufRead, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, TryRecvError, sync_channel};

use twox_hash::XxHash3_64;

use undrift_core::error::{Error, Result};
use undrift_formats::message::{Envelope, LinesRead, MOST_BYTES, Messages, Stream, StreamPosition};
use undrift_formats::time::now;
use undrift_runtime::halt::Halt;

pub const NAME: &str = "standard input";
/// A program may always begin with the same banner, so it takes this many lines to know an earlier input.
const OPENING_LINES: usize = 16;
const MOST_OPENINGS: usize = 4096;
const BLOCK_BYTES: usize = 1 << 18;

/// Waits for the first bytes, which stay to be read.
pub fn is_json() -> bool {
    let has_object = |head: &[u8]| {
        let head = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(head).trim_ascii_start();
        // A line of text may come first.
        let is_indented =
            head.strip_prefix(b"{").is_some_and(|rest| rest.starts_with(b"\n") || rest.starts_with(b"\r\n"));
        head.starts_with(b"{") && !is_indented
            || head
                .split(|&byte| byte == b'\n')
                .nth(1)
                .is_some_and(|line| line.starts_with(b"{\"") && !head.starts_with(b"["))
    };
    std::io::stdin().lock().fill_buf().is_ok_and(has_object)
}

pub struct LineStream {
    blocks: Receiver<std::io::Result<Vec<u8>>>,
    /// The reader has a block that it has yet to hand over.
    reading: Arc<AtomicBool>,
    block: Vec<u8>,
    used: usize,
    line: Vec<u8>,
    read: LinesRead,
    /// What an earlier run took, until these lines have either passed it or proved to be others.
    earlier: Option<LinesRead>,
    /// The opening lines, while they are the same as that run's.
    doubtful: Messages,
    ended: bool,
    drained_at: Option<i64>,
    halt: Halt,
    /// The run is stopping, and all that was read has been given.
    emptied: bool,
}

impl LineStream {
    pub fn open(earlier: &StreamPosition, halt: &Halt) -> Self {
        let ((sender, blocks), reading) = (sync_channel(1), Arc::new(AtomicBool::new(false)));
        let (busy, run) = (reading.clone(), halt.clone());
        std::thread::spawn(move || {
            let mut buffer = vec![0; BLOCK_BYTES];
            while !run.is_asked() {
                let block = std::io::stdin().read(&mut buffer).map(|length| buffer[..length].to_vec());
                busy.store(true, Ordering::SeqCst);
                let is_last = !block.as_ref().is_ok_and(|block| !block.is_empty());
                let is_unwanted = sender.send(block).is_err();
                busy.store(false, Ordering::SeqCst);
                run.wake();
                if is_last || is_unwanted {
                    break;
                }
            }
        });
        let read = LinesRead {
            earlier_openings: earlier.lines.iter().flat_map(|lines| lines.earlier_openings.clone()).collect(),
            ..LinesRead::default()
        };
        let (block, used, line, doubtful, ended, drained_at, emptied) = Default::default();
        Self {
            blocks,
            reading,
            block,
            used,
            line,
            read,
            doubtful,
            earlier: earlier.lines.clone(),
            ended,
            drained_at,
            halt: halt.clone(),
            emptied,
        }
    }

    fn end_line(&mut self, into: &mut Messages) -> Result<()> {
        let line = self.line.strip_suffix(b"\r").unwrap_or(&self.line);
        let all = XxHash3_64::oneshot_with_seed(self.read.all, line);
        (self.read.count, self.read.all) = (self.read.count + 1, all);
        let (envelope, place) =
            (Envelope { partition: None, offset: self.read.count, timestamp: Some(now()) }, self.read.opening.len());
        if place < OPENING_LINES {
            self.read.opening.push(all);
            if let Some(other) = self.earlier.take_if(|earlier| earlier.opening.get(place) != Some(&all)) {
                self.read.earlier_openings.extend(other.opening.get(OPENING_LINES - 1));
                self.read.earlier_openings.drain(..self.read.earlier_openings.len().saturating_sub(MOST_OPENINGS));
                std::mem::take(&mut self.doubtful)
                    .iter()
                    .for_each(|line| into.push(line.envelope.clone(), &[], line.payload));
            }
            if self.read.earlier_openings.contains(&all) {
                return Err(changed());
            }
        }
        match &self.earlier {
            None => into.push(envelope, &[], line),
            Some(earlier) if earlier.count > self.read.count => (place < OPENING_LINES)
                .then_some(envelope)
                .into_iter()
                .for_each(|envelope| self.doubtful.push(envelope, &[], line)),
            Some(earlier) if earlier.all == all => self.earlier = None,
            Some(_) => return Err(changed()),
        }
        self.line.clear();
        Ok(())
    }
}

fn changed() -> Error {
    Error::failure(format!(
        "{NAME} begins as in an earlier start, but does not go on with the lines of the last one. Send only the new ones, or start again with --overwrite."
    ))
}

impl Stream for LineStream {
    fn poll(&mut self, into: &mut Messages, most: usize) -> Result<()> {
        while into.len() < most && into.bytes() < undrift_formats::message::BATCH_BYTES && !self.ended {
            let rest = &self.block[self.used..];
            let length = rest.iter().position(|&byte| byte == b'\n');
            let piece = &rest[..length.unwrap_or(rest.len())];
            // One byte too many marks a line as too long, and the rest of it is not kept.
            self.line.extend_from_slice(&piece[..piece.len().min(MOST_BYTES + 2 - self.line.len())]);
            self.used += piece.len() + usize::from(length.is_some());
            if length.is_some() {
                self.end_line(into)?;
                continue;
            }
            let is_quiet = self.halt.is_asked() && !self.reading.load(Ordering::SeqCst);
            match self.blocks.try_recv() {
                Ok(Ok(block)) => (self.ended, self.block, self.used) = (block.is_empty(), block, 0),
                Ok(Err(cause)) => {
                    return Err(Error::failure(format!("cannot read {NAME}: {cause}. Check what feeds it.")));
                }
                Err(TryRecvError::Empty | TryRecvError::Disconnected) => {
                    (self.drained_at, self.emptied) = (Some(now()), is_quiet);
                    break;
                }
            }
            if self.ended && !self.line.is_empty() {
                self.end_line(into)?;
            }
            if self.ended && self.earlier.is_some() && self.read.count > 0 {
                return Err(changed());
            }
        }
        Ok(())
    }

    fn has_ended(&self) -> bool {
        self.ended
    }

    fn is_holding(&self) -> bool {
        !self.ended && !self.emptied
    }

    fn complete_until(&self) -> Option<i64> {
        self.drained_at
    }

    fn position(&self) -> StreamPosition {
        StreamPosition {
            lines: self.earlier.clone().or(Some(self.read.clone()).filter(|read| read.count > 0)),
            ..StreamPosition::default()
        }
    }
}
