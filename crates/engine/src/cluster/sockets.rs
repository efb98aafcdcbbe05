//! Who the processes are, and how they find one another. The later of two calls the earlier.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use backon::BlockingRetryable;

use crate::pipeline::operation::ClusterSettings;
use undrift_core::error::{Error, Result};
use undrift_runtime::halt::Halt;

/// timely's default port.
const FIRST_PORT: usize = 2101;
/// All processes must be started within this time.
const GATHERING: Duration = Duration::from_secs(60);
const GREETING: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(20);
const START_ALL: &str = "Start all processes within a minute, with the same --hosts.";

#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    Line,
    Rows,
}

pub struct Roster {
    pub hosts: Vec<String>,
    pub own: usize,
}

impl Roster {
    /// Without hosts, all are on this machine's loopback.
    pub fn new(ClusterSettings { processes, process, hosts }: &ClusterSettings) -> Result<Option<Self>> {
        let count = processes.unwrap_or(hosts.len().max(1));
        if !hosts.is_empty() && hosts.len() != count {
            return Err(Error::usage(format!(
                "--processes is {count}, but --hosts names {}. Give one HOST:PORT for each.",
                hosts.len()
            )));
        }
        let own = process.or((count == 1).then_some(0)).filter(|&own| own < count).ok_or_else(|| {
            Error::usage(format!("--process must say which of the {count} processes this is, from 0 to {}. Their number is given by --processes or --hosts.", count - 1))
        })?;
        let local = || (0..count).map(|process| format!("127.0.0.1:{}", FIRST_PORT + process)).collect();
        Ok((count > 1).then(|| Self { hosts: if hosts.is_empty() { local() } else { hosts.clone() }, own }))
    }

    pub fn name(&self, process: usize) -> String {
        format!("process {process} ({})", self.hosts[process])
    }

    fn greeting(&self, process: usize, purpose: Purpose) -> String {
        format!("undrift {} process {process} of {} {purpose:?}\n", env!("CARGO_PKG_VERSION"), self.hosts.len())
    }

    pub fn listen(&self) -> Result<TcpListener> {
        let address = &self.hosts[self.own];
        TcpListener::bind(address).and_then(|listener| listener.set_nonblocking(true).map(|()| listener)).map_err(|cause| {
            Error::failure(format!("cannot listen on {address}: {cause}. In --hosts, give this process a free HOST:PORT of this machine."))
        })
    }

    pub fn call(&self, peer: usize, purpose: Purpose, halt: &Halt) -> Result<TcpStream> {
        let attempt = || {
            let mut answers =
                self.hosts[peer].to_socket_addrs()?.map(|address| TcpStream::connect_timeout(&address, GREETING));
            let first = answers.next().unwrap_or_else(|| Err(std::io::Error::other("the name has no address")));
            let mut socket = first.or_else(|cause| answers.flatten().next().ok_or(cause))?;
            socket.set_nodelay(true)?;
            socket.write_all(self.greeting(self.own, purpose).as_bytes()).map(|()| socket)
        };
        let name = self.name(peer);
        let began = Instant::now();
        let may_retry = |_: &std::io::Error| began.elapsed() <= GATHERING && halt.check_outage(&name).is_ok();
        attempt.retry(std::iter::repeat(PAUSE)).when(may_retry).call().or_else(|cause| {
            halt.check_outage(&name)?;
            Err(Error::failure(format!("cannot reach {name}: {cause}. {START_ALL}")))
        })
    }

    /// Gives `take` the connection from each later process. Other connections are dropped.
    pub fn accept(
        &self,
        listener: &TcpListener,
        purpose: Purpose,
        halt: &Halt,
        mut take: impl FnMut(usize, TcpStream) -> Result<()>,
    ) -> Result<()> {
        let began = Instant::now();
        let mut missing = Vec::from_iter(self.own + 1..self.hosts.len());
        while let Some(&first) = missing.first() {
            let call = listener.accept().and_then(|(socket, _)| Ok((greeting_on(&socket)?, socket)));
            let Ok((greeting, socket)) = call else {
                if began.elapsed() > GATHERING {
                    return Err(Error::failure(format!("{} has not called. {START_ALL}", self.name(first))));
                }
                halt.wait_for(&self.name(first), PAUSE)?;
                continue;
            };
            match missing.iter().position(|&peer| self.greeting(peer, purpose) == greeting) {
                Some(place) => take(missing.remove(place), socket)?,
                None if greeting.starts_with("undrift ") => {
                    return Err(Error::failure(format!(
                        "a call came from `{}`, where `{}` was expected. Give each process its own --process, the same --hosts and the same release of undrift.",
                        greeting.trim_end(),
                        self.greeting(first, purpose).trim_end()
                    )));
                }
                None => {}
            }
        }
        Ok(())
    }
}

/// Reads the greeting one byte at a time, so that nothing after it is consumed.
fn greeting_on(socket: &TcpStream) -> std::io::Result<String> {
    let mut greeting = String::new();
    socket.set_nonblocking(false)?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(GREETING))?;
    BufReader::with_capacity(1, socket.take(100)).read_line(&mut greeting)?;
    socket.set_read_timeout(None).map(|()| greeting)
}
