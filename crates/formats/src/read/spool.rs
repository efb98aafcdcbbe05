//! A stream up to its present end, kept in a temporary file so that it can be read like a log.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::path::Path;

use tempfile::NamedTempFile;

use super::chunk::Chunks;
use super::local::no_room;
use crate::context::IoContext;
use crate::message::batch::{BATCH_BYTES, Envelope, Messages};
use crate::message::decoder::Decoder;
use crate::message::inference::{LayoutHints, LayoutInference};
use crate::message::layout::StreamLayout;
use undrift_core::error::{Error, Result};

pub const BATCH_MESSAGES: usize = 8192;

/// Writes each message as its envelope, its key and its payload, each after its length.
pub struct SpoolWriter {
    file: BufWriter<NamedTempFile>,
    /// The stream ends, so all its messages decide the columns, as a file's rows do.
    pub inference: LayoutInference,
}

impl SpoolWriter {
    pub fn new(hints: LayoutHints, io: &IoContext) -> Result<Self> {
        let file = BufWriter::new(NamedTempFile::new().map_err(no_room)?);
        Ok(Self { file, inference: LayoutInference::new(hints, io)? })
    }

    pub fn write(&mut self, messages: &Messages) -> Result<()> {
        self.inference.start_over();
        self.inference.add_messages(messages)?;
        for message in messages.iter() {
            let head = postcard::to_stdvec(message.envelope).map_err(no_room)?;
            for part in [&head, message.key, message.payload] {
                self.file.write_all(&(part.len() as u32).to_le_bytes()).map_err(no_room)?;
                self.file.write_all(part).map_err(no_room)?;
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Result<NamedTempFile> {
        self.file.into_inner().map_err(|cause| no_room(cause.error()))
    }
}

pub fn read(path: &Path, layout: &StreamLayout, io: &IoContext) -> Result<Chunks> {
    let mut file = BufReader::new(File::open(path).map_err(|cause| Error::reading(path, cause))?);
    let mut decoder = Decoder::new(layout.clone(), io)?;
    let path = path.to_owned();
    Ok(Box::new(std::iter::from_fn(move || match next_batch(&mut file) {
        Ok(messages) => (!messages.is_empty()).then(|| decoder.decode(messages)),
        Err(cause) => Some(Err(Error::reading(&path, cause))),
    })))
}

fn next_batch(file: &mut BufReader<File>) -> std::io::Result<Messages> {
    let (mut messages, mut parts) = (Messages::default(), <[Vec<u8>; 3]>::default());
    while messages.len() < BATCH_MESSAGES && messages.bytes() < BATCH_BYTES && !file.fill_buf()?.is_empty() {
        for part in &mut parts {
            let mut length = [0; 4];
            file.read_exact(&mut length)?;
            part.resize(u32::from_le_bytes(length) as usize, 0);
            file.read_exact(part)?;
        }
        messages.push(
            postcard::from_bytes::<Envelope>(&parts[0]).map_err(std::io::Error::other)?,
            &parts[1],
            &parts[2],
        );
    }
    Ok(messages)
}
