//! The connection on which two processes tell one another that they are alive, and how they end.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::shared::JobSpec;
use crate::summary::RunSummary;
use undrift_core::error::{Error, Result};
use undrift_runtime::halt::{Halt, locked};

const BEAT: Duration = Duration::from_millis(250);
/// A peer that says nothing for so long is taken to be frozen.
const SILENCE: Duration = Duration::from_secs(10);
/// A process that exits with words unread resets the connection, which may lose its own last one.
const FAREWELL: Duration = Duration::from_secs(2);
const MOST_BYTES: u32 = 1 << 30;

#[derive(Serialize, Deserialize)]
pub enum ControlMessage {
    Alive,
    /// This process has been asked to stop.
    Stop,
    Brief(Box<JobSpec>),
    Done(Box<RunSummary>),
    Failed(String),
}

pub struct ControlChannel {
    socket: Arc<Mutex<TcpStream>>,
    listener: JoinHandle<()>,
}

fn say(socket: &Mutex<TcpStream>, word: &ControlMessage) -> std::io::Result<()> {
    let bytes = postcard::to_stdvec(word).map_err(std::io::Error::other)?;
    locked(socket).write_all(&[&(bytes.len() as u32).to_le_bytes()[..], &bytes].concat())
}

fn hear(mut socket: &TcpStream) -> std::io::Result<ControlMessage> {
    let (mut length, mut bytes) = ([0; 4], Vec::new());
    socket.read_exact(&mut length)?;
    socket.take(u32::from_le_bytes(length).min(MOST_BYTES).into()).read_to_end(&mut bytes)?;
    postcard::from_bytes(&bytes).map_err(std::io::Error::other)
}

impl ControlChannel {
    /// Whatever goes wrong with the `peer` from now on fails this run.
    pub fn open(socket: TcpStream, peer: String, heard: Sender<ControlMessage>, halt: &Halt) -> Result<Self> {
        let reading = socket
            .set_read_timeout(Some(SILENCE))
            .and_then(|()| socket.set_write_timeout(Some(SILENCE)))
            .and_then(|()| socket.try_clone());
        let reading = reading.map_err(|cause| {
            Error::failure(format!("the connection to {peer} cannot be used: {cause}. Start all processes again."))
        })?;
        let socket = Arc::new(Mutex::new(socket));
        let (beating, run, halt) = (socket.clone(), halt.clone(), halt.clone());
        std::thread::spawn(move || {
            while say(&beating, if run.is_asked() { &ControlMessage::Stop } else { &ControlMessage::Alive }).is_ok() {
                std::thread::sleep(BEAT);
            }
        });
        let listener = std::thread::spawn(move || {
            let trouble = loop {
                match hear(&reading) {
                    Ok(ControlMessage::Alive) => {}
                    Ok(ControlMessage::Stop) => halt.ask(),
                    Ok(word @ ControlMessage::Brief(_)) => _ = heard.send(word),
                    Ok(word @ ControlMessage::Done(_)) => return drop(heard.send(word)),
                    Ok(ControlMessage::Failed(why)) => {
                        return halt.fail(Error::failure(format!("{peer} has stopped: {why}")));
                    }
                    Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                    Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => {
                        break format!("has said nothing for {} s, so it is frozen or cut off", SILENCE.as_secs());
                    }
                    Err(_) => break "has gone away".to_owned(),
                }
            };
            halt.fail(Error::failure(format!("{peer} {trouble}. Nothing is lost: end it, and start all processes again to go on from the last checkpoint.")));
        });
        Ok(Self { socket, listener })
    }

    /// If the peer has gone, the listener says so.
    pub fn say(&self, word: &ControlMessage) {
        let _ = say(&self.socket, word);
    }

    pub fn close(self) {
        let began = Instant::now();
        while !self.listener.is_finished() && began.elapsed() < FAREWELL {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}
