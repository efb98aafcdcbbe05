//! A stream up to its present end, kept in a temporary file so that it can be read like a log.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::path::Path;
use std::time::Duration;

use super::Chunks;
use crate::context::IoContext;
use crate::message::decoder::Decoder;
use crate::message::layout::{LayoutHints, LayoutInference, StreamLayout};
use crate::message::{BATCH_BYTES, Envelope, Messages, Stream};
use undrift_core::error::{Error, Result};

const BATCH_MESSAGES: usize = 8192;

/// Gives `take` every message, in batches.
pub fn drain(
    stream: &mut dyn Stream,
    connector: &IoContext,
    mut take: impl FnMut(Messages) -> Result<()>,
) -> Result<()> {
    while !stream.has_ended() {
        let mut messages = Messages::default();
        stream.poll(&mut messages, BATCH_MESSAGES)?;
        if messages.is_empty() {
            connector.halt.wait_for("the input", Duration::from_millis(1))?
        } else {
            take(messages)?
        }
    }
    Ok(())
}

pub fn write(
    name: &str,
    stream: &mut dyn Stream,
    hints: LayoutHints,
    connector: &IoContext,
) -> Result<(tempfile::NamedTempFile, StreamLayout)> {
    let unwritable = |cause: &dyn std::fmt::Display| Error::writing(&std::env::temp_dir(), cause);
    let mut file = BufWriter::new(tempfile::NamedTempFile::new().map_err(|cause| unwritable(&cause))?);
    // The stream ends, so as with a file, all of it decides the columns.
    let mut sampler = LayoutInference::new(hints, connector)?;
    drain(stream, connector, |messages| {
        sampler.start_over();
        sampler.look_at(&messages)?;
        for message in messages.iter() {
            let head = postcard::to_stdvec(message.envelope).map_err(|cause| unwritable(&cause))?;
            for part in [&head, message.key, message.payload] {
                let length = (part.len() as u32).to_le_bytes();
                file.write_all(&length).and_then(|()| file.write_all(part)).map_err(|cause| unwritable(&cause))?;
            }
        }
        Ok(())
    })?;
    if !sampler.has_rows() {
        return Err(sampler.failure(name));
    }
    let ((layout, notes), file) = (sampler.layout(), file.into_inner().map_err(|cause| unwritable(cause.error()))?);
    notes.iter().for_each(|note| connector.progress.note(note));
    Ok((file, layout))
}

pub fn read(path: &Path, layout: &StreamLayout, connector: &IoContext) -> Result<Chunks> {
    let mut file = BufReader::new(File::open(path).map_err(|cause| Error::reading(path, cause))?);
    let (mut decoder, path) = (Decoder::new(layout.clone(), connector)?, path.to_owned());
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
